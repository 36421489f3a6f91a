//! A hold on one sequence's pages, and how it offers them to others.

use std::ops::Range;

use super::transit::{Purpose, Transit};
use super::{Accounts, Ledger, Prefix};
use crate::PageId;
use crate::kv::tier::Age;
use crate::kv::tree::{Copies, NodeId, Parent};

#[derive(Debug)]
pub struct Pages {
    /// In the order of the sequence's positions.
    pub(super) ids: Vec<PageId>,
    pub(super) state: Vec<PageId>,
    /// The resume point from which its first step will fill `state`.
    pub(super) origin: Vec<PageId>,
    published: u32,
    /// The node of the last page that was published. It is pinned.
    tip: Option<NodeId>,
    points: Vec<Point>,
    ledger: Ledger,
}

/// A resume point that a sequence has left, or started from.
#[derive(Debug)]
struct Point {
    pages: u32,
    last_page: NodeId,
    /// One that was there already may last for someone else.
    is_own: bool,
}

impl Pages {
    pub(super) fn new(ledger: Ledger) -> Self {
        let (ids, state, origin, points) = Default::default();
        Self { ids, state, origin, published: 0, tip: None, points, ledger }
    }

    pub fn ids(&self) -> &[PageId] {
        &self.ids
    }

    pub fn state(&self) -> &[PageId] {
        &self.state
    }

    pub fn origin(&self) -> &[PageId] {
        &self.origin
    }

    /// With its state.
    pub fn count(&self) -> u32 {
        (self.ids.len() + self.state.len()) as u32
    }

    pub fn published(&self) -> u32 {
        self.published
    }

    /// Takes what it lacks of `count` pages, its state's first, or takes none and returns false.
    #[must_use]
    pub fn grow_to(&mut self, count: u32) -> bool {
        let Some(missing @ 1..) = count.checked_sub(self.count()) else { return true };
        let accounts = &mut *self.ledger.accounts();
        let (has_room, state_pages) = (missing <= accounts.available(), accounts.config.layout.state_pages as usize);
        for page in (0..missing).filter(|_| has_room).filter_map(|_| accounts.take_page()) {
            if self.state.len() < state_pages { &mut self.state } else { &mut self.ids }.push(PageId(page));
        }
        has_room
    }

    /// A second hold on some of them, followed by `more`, which is its state or its origin.
    pub fn share(&self, pages: Range<u32>, more: &[PageId]) -> Self {
        let mut share = self.ledger.no_pages();
        share.ids = [&self.ids[pages.start as usize..pages.end as usize], more].concat();
        let mut accounts = self.ledger.accounts();
        share.ids.iter().for_each(|page| accounts.device.hold(page.0));
        share
    }

    pub fn take_origin(&mut self) -> Option<Self> {
        let mut taken = (!self.origin.is_empty()).then(|| self.ledger.no_pages())?;
        taken.ids = std::mem::take(&mut self.origin);
        Some(taken)
    }

    /// Offers others the whole pages of these tokens, whose KV every rank has finished writing.
    pub fn publish(&mut self, computed: Prefix) -> Option<Transit> {
        let accounts = &mut *self.ledger.accounts();
        let whole = computed.tokens.chunks_exact(accounts.config.layout.page_tokens as usize);
        let new = self.published as usize..whole.len();
        self.published = self.published.max(new.end as u32);
        if new.is_empty() || !accounts.config.keeps_prefixes {
            return None;
        }
        for (page, tokens) in self.ids[new.clone()].iter().zip(whole.skip(new.start)) {
            let node = accounts.tree.pin_page(self.tip.map_or(Parent::Root(computed.salt), Parent::Node), tokens);
            self.tip.replace(node).into_iter().for_each(|parent| accounts.tree.unpin(parent));
            accounts.offer(*page, node);
        }
        write_through(&self.ledger, accounts, &self.ids[new])
    }

    /// Offers others `state`, as the resume point after the pages that are published. It takes the place of this
    /// sequence's last one, unless that `lasts`.
    pub fn publish_point(&mut self, state: &[PageId], lasts: impl Fn(u32) -> bool) -> Option<Transit> {
        let (tip, accounts) = (self.tip?, &mut *self.ledger.accounts());
        if let Some(passed) = self.points.pop_if(|point| !lasts(point.pages)).filter(|point| point.is_own) {
            accounts.point(passed.last_page).into_iter().for_each(|node| accounts.forget(node));
        }
        // Nothing holds them, and a long answer must not outlive the point from which the next turn starts.
        self.points.iter().for_each(|point| accounts.touch_point(point.last_page));
        self.points.push(Point {
            pages: self.published,
            last_page: tip,
            is_own: accounts.point(tip).len() < state.len(),
        });
        for (index, page) in (0..).zip(state) {
            let node = accounts.tree.pin_state(tip, index);
            accounts.offer(*page, node);
            accounts.tree.unpin(node);
        }
        write_through(&self.ledger, accounts, state)
    }
}

fn write_through(ledger: &Ledger, accounts: &mut Accounts, pages: &[PageId]) -> Option<Transit> {
    let pages = accounts.config.writes_through.then(|| pages.iter().map(|page| page.0).collect())?;
    Transit::store(ledger, accounts, Purpose::WriteThrough, pages)
}

impl Accounts {
    /// Someone else may have computed the same meanwhile, and then theirs stays.
    fn offer(&mut self, PageId(page): PageId, node: NodeId) {
        if self.tree.copies(node).device.is_none() {
            self.device.attach(page, Some(node));
            self.tree.change(node, |copies| copies.device = Some(page));
        }
    }

    fn forget(&mut self, node: NodeId) {
        let Copies { device, host } = self.tree.copies(node);
        device.into_iter().for_each(|page| self.device.attach(page, None));
        host.into_iter().for_each(|slot| self.host.attach(slot, None));
        self.tree.change(node, |copies| *copies = Copies::default());
    }

    fn touch_point(&mut self, page: NodeId) {
        self.point(page).into_iter().for_each(|node| self.touch(self.tree.copies(node)));
    }

    /// What is left of the resume point after this page.
    fn point(&self, page: NodeId) -> Vec<NodeId> {
        (0..self.config.layout.state_pages).filter_map(|index| self.tree.state(page, index)).collect()
    }
}

impl Drop for Pages {
    /// The last page first, and a resume point just before its page, so that a prefix outlives what follows it.
    fn drop(&mut self) {
        let accounts = &mut *self.ledger.accounts();
        self.state.iter().chain(&self.origin).for_each(|page| accounts.device.release(page.0, Age::Newest));
        for (index, page) in self.ids.iter().enumerate().rev() {
            while let Some(point) = self.points.pop_if(|point| point.pages as usize > index) {
                accounts.touch_point(point.last_page);
            }
            let Accounts { tree, device, host, .. } = accounts;
            device.node(page.0).and_then(|node| tree.copies(node).host).into_iter().for_each(|slot| host.touch(slot));
            device.release(page.0, Age::Newest);
        }
        self.tip.into_iter().for_each(|node| accounts.tree.unpin(node));
    }
}
