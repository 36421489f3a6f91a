//! A hold on one sequence's pages, and how it offers them to others.

use std::ops::Range;

use super::swap::{Purpose, Swap};
use super::{PagePool, PoolState, Prefix};
use crate::PageId;
use crate::kv::tier::Age;
use crate::kv::tree::{Copies, NodeId, Parent};

#[derive(Debug)]
pub struct Pages {
    /// In the order of the sequence's positions.
    pub(super) ids: Vec<PageId>,
    pub(super) state: Vec<PageId>,
    /// The state checkpoint from which its first step will fill `state`.
    pub(super) origin: Vec<PageId>,
    published: u32,
    /// The node of the last page that was published. It is pinned.
    tip: Option<NodeId>,
    checkpoints: Vec<Checkpoint>,
    is_for_a_copy: bool,
    page_pool: PagePool,
}

/// A state checkpoint that a sequence has left, or started from.
#[derive(Debug)]
struct Checkpoint {
    pages: u32,
    last_page: NodeId,
    /// One that was there already may last for someone else.
    is_own: bool,
}

impl Pages {
    pub(super) fn new(page_pool: PagePool) -> Self {
        let (ids, state, origin, checkpoints) = Default::default();
        Self { ids, state, origin, published: 0, tip: None, checkpoints, is_for_a_copy: false, page_pool }
    }

    pub fn pool(&self) -> usize {
        self.page_pool.index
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
        let pool_state = &mut *self.page_pool.pool_state();
        let has_room = missing <= pool_state.available();
        let state_pages = pool_state.config.layout.state_pages as usize;
        for page in (0..missing).filter(|_| has_room).filter_map(|_| pool_state.take_page()) {
            if self.state.len() < state_pages { &mut self.state } else { &mut self.ids }.push(PageId(page));
        }
        has_room
    }

    /// A second hold on some of them, followed by `more`, which is its state or its origin.
    pub fn share(&self, pages: Range<u32>, more: &[PageId]) -> Self {
        let mut share = self.page_pool.no_pages();
        share.ids = [&self.ids[pages.start as usize..pages.end as usize], more].concat();
        let mut pool_state = self.page_pool.pool_state();
        share.ids.iter().for_each(|page| pool_state.device.hold(page.0));
        share
    }

    /// Marks it as a hold that will end in a moment, so that no stream is preempted for its pages.
    pub fn for_a_copy(mut self) -> Self {
        self.is_for_a_copy = true;
        self.page_pool.pool_state().swaps += 1;
        self
    }

    /// It will start from the other's state.
    pub fn replace_origin(&mut self, mut other: Self) {
        std::mem::swap(&mut self.origin, &mut other.state);
    }

    pub fn take_origin(&mut self) -> Option<Self> {
        let mut taken = (!self.origin.is_empty()).then(|| self.page_pool.no_pages())?;
        taken.ids = std::mem::take(&mut self.origin);
        Some(taken)
    }

    /// Offers others the whole pages of these tokens, whose KV every rank has finished writing.
    pub fn publish(&mut self, computed: Prefix) -> Option<Swap> {
        let pool_state = &mut *self.page_pool.pool_state();
        let whole = computed.pages(pool_state.config.layout.page_tokens);
        let new = self.published as usize..whole.len();
        self.published = self.published.max(new.end as u32);
        if new.is_empty() || !pool_state.config.keeps_prefixes {
            return None;
        }
        for (page, labels) in self.ids[new.clone()].iter().zip(whole.skip(new.start)) {
            let node = pool_state.tree.pin_page(self.tip.map_or(Parent::Root(computed.salt), Parent::Node), labels);
            self.tip.replace(node).into_iter().for_each(|parent| pool_state.tree.unpin(parent));
            pool_state.offer(*page, node);
        }
        write_through(&self.page_pool, pool_state, &self.ids[new])
    }

    /// Offers others `state`, as the state checkpoint after the pages that are published. It takes the place of this
    /// sequence's last one, unless that `lasts`.
    pub fn publish_checkpoint(&mut self, state: &[PageId], lasts: impl Fn(u32) -> bool) -> Option<Swap> {
        let tip = self.tip?;
        let pool_state = &mut *self.page_pool.pool_state();
        if let Some(passed) =
            self.checkpoints.pop_if(|checkpoint| !lasts(checkpoint.pages)).filter(|checkpoint| checkpoint.is_own)
        {
            pool_state.checkpoint(passed.last_page).into_iter().for_each(|node| pool_state.forget(node));
        }
        // Nothing holds them, and a long answer must not outlive the checkpoint from which the next turn starts.
        self.checkpoints.iter().for_each(|checkpoint| pool_state.touch_checkpoint(checkpoint.last_page));
        self.checkpoints.push(Checkpoint {
            pages: self.published,
            last_page: tip,
            is_own: pool_state.checkpoint(tip).len() < state.len(),
        });
        for (index, page) in (0..).zip(state) {
            let node = pool_state.tree.pin_state(tip, index);
            pool_state.offer(*page, node);
            pool_state.tree.unpin(node);
        }
        write_through(&self.page_pool, pool_state, state)
    }
}

fn write_through(page_pool: &PagePool, pool_state: &mut PoolState, pages: &[PageId]) -> Option<Swap> {
    let pages = pool_state.config.writes_through.then(|| pages.iter().map(|page| page.0).collect())?;
    Swap::store(page_pool, pool_state, Purpose::WriteThrough, pages)
}

impl PoolState {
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

    fn touch_checkpoint(&mut self, page: NodeId) {
        self.checkpoint(page).into_iter().for_each(|node| self.touch(self.tree.copies(node)));
    }

    /// What is left of the state checkpoint after this page.
    fn checkpoint(&self, page: NodeId) -> Vec<NodeId> {
        (0..self.config.layout.state_pages).filter_map(|index| self.tree.state(page, index)).collect()
    }
}

impl Drop for Pages {
    /// The last page first, and a state checkpoint just before its page, so that a prefix outlives what follows it.
    fn drop(&mut self) {
        let pool_state = &mut *self.page_pool.pool_state();
        pool_state.swaps -= u32::from(self.is_for_a_copy);
        self.state.iter().chain(&self.origin).for_each(|page| pool_state.device.release(page.0, Age::Newest));
        for (index, page) in self.ids.iter().enumerate().rev() {
            while let Some(checkpoint) = self.checkpoints.pop_if(|checkpoint| checkpoint.pages as usize > index) {
                pool_state.touch_checkpoint(checkpoint.last_page);
            }
            let PoolState { tree, device, host, .. } = pool_state;
            device.node(page.0).and_then(|node| tree.copies(node).host).into_iter().for_each(|slot| host.touch(slot));
            device.release(page.0, Age::Newest);
        }
        self.tip.into_iter().for_each(|node| pool_state.tree.unpin(node));
    }
}
