//! Which of a group's pages are held and which are cached, on the device and on the host.
//!
//! Places are released by ownership: one is held exactly while a [`Pages`] or a [`Swap`] names it. No path through
//! a cancellation or a failure can forget to give one back, and free + cached + used = total on each tier.

mod pages;
mod swap;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use pages::Pages;
use swap::Purpose;
pub use swap::Swap;

use super::CacheLayout;
use super::prefix::Prefix;
use super::tier::Tier;
use super::tree::{Copies, Tree};
use crate::PageId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheConfig {
    pub layout: CacheLayout,
    pub device_pages: u32,
    pub host_pages: u32,
    /// Whether finished pages are kept for other requests at all.
    pub keeps_prefixes: bool,
    /// Each page is copied to the host as soon as it is finished. Otherwise that waits until it is near eviction.
    pub writes_through: bool,
}

/// The scheduler calls it directly, so that planning a step never waits for a message. Pages return to it from wherever
/// they are dropped.
#[derive(Clone, Debug)]
pub struct PagePool {
    state: Arc<Mutex<PoolState>>,
    /// Among its group's.
    index: usize,
}

#[derive(Debug)]
pub(super) struct PoolState {
    config: CacheConfig,
    pub tree: Tree,
    pub device: Tier,
    pub host: Tier,
    /// Device pages that were copied out since they were last wanted. Once is enough, even if the host has lost it.
    pub written: Vec<bool>,
    pub swaps: u32,
    pub write_backs: u32,
}

/// In pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub used: u32,
    pub cached: u32,
    /// Free or cached.
    pub available: u32,
    pub on_host: u32,
    /// Some pages are held only until a copy between the tiers is over.
    pub is_copying: bool,
}

/// How many of some tokens' leading pages need not be computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub pages: u32,
    /// As many or more. Those after the last state checkpoint are of no use yet, but show where prompts part ways.
    pub matched: u32,
    /// The pages of the state checkpoint that it would start from.
    pub origin: u32,
    /// Of `pages` and `origin`.
    pub on_device: u32,
    /// Those on the device that are held already, so that taking them uses up no room.
    pub held: u32,
}

/// What a prefix has in the tree, as far as that can be used.
struct Hit {
    pages: Vec<Copies>,
    matched: u32,
    /// The pages of a state checkpoint that is yet to be handed over have no copy.
    origin: Vec<Copies>,
}

impl PagePool {
    pub fn new(config: CacheConfig, index: usize) -> Self {
        Self::with_host(config, index, Tree::default(), Tier::new(config.host_pages))
    }

    /// The next epoch's page pool. It has what is whole on the host, and nothing else.
    pub fn successor(&self) -> Self {
        match self.state.lock() {
            Ok(pool_state) => Self::with_host(
                pool_state.config,
                self.index,
                pool_state.tree.host_part(),
                pool_state.host.without_holds(),
            ),
            // A panic came in the middle of a change.
            Err(poisoned) => Self::new(poisoned.into_inner().config, self.index),
        }
    }

    fn with_host(config: CacheConfig, index: usize, tree: Tree, host: Tier) -> Self {
        let device = Tier::new(config.device_pages);
        let written = vec![false; config.device_pages as usize];
        let state = PoolState { config, tree, device, host, written, swaps: 0, write_backs: 0 };
        Self { state: Arc::new(Mutex::new(state)), index }
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn config(&self) -> CacheConfig {
        self.pool_state().config
    }

    pub fn usage(&self) -> Usage {
        let PoolState { device, host, swaps, .. } = &*self.pool_state();
        let cached = device.cached();
        let available = device.free() + device.cached();
        let on_host = host.total() - host.free();
        Usage { used: device.total() - available, cached, available, on_host, is_copying: *swaps > 0 }
    }

    pub fn no_pages(&self) -> Pages {
        Pages::new(self.clone())
    }

    /// What it finds becomes the last to be evicted, since it is about to be wanted. An import brings its own state.
    pub fn find(&self, prefix: Prefix, is_import: bool) -> Found {
        let pool_state = &mut *self.pool_state();
        let Hit { pages, matched, origin } = pool_state.look_up(prefix, is_import);
        let mut found = Found { pages: pages.len() as u32, matched, origin: origin.len() as u32, ..Found::default() };
        for copies in pages.into_iter().chain(origin).rev() {
            found.on_device += u32::from(copies.device.is_some());
            found.held += u32::from(copies.device.is_some_and(|page| pool_state.device.is_held(page)));
            pool_state.touch(copies);
        }
        found
    }

    /// Takes `count` pages, of which the first are those found for `prefix`, and their origin. Any that are only on
    /// the host are not readable until the swap is over. There must be room, by [`Self::find`] and [`Self::usage`].
    pub fn admission_mode(&self, prefix: Prefix, is_import: bool, count: u32) -> (Pages, u32, Option<Swap>) {
        let mut pages = self.no_pages();
        let mut loads = Vec::new();
        let pool_state = &mut *self.pool_state();
        let hit = pool_state.look_up(prefix, is_import);
        let state_pages = pool_state.config.layout.state_pages;
        // All that was found is held before anything is evicted.
        for copies in hit.pages.iter().chain(&hit.origin) {
            match *copies {
                Copies { device: Some(page), .. } => pool_state.device.hold(page),
                Copies { host, .. } => host.into_iter().for_each(|slot| pool_state.host.hold(slot)),
            }
        }
        let mut take = |found: &[Copies], count: u32| {
            let take_one = |index| {
                let Copies { device, host } = found.get(index).copied().unwrap_or_default();
                let page = device.or_else(|| pool_state.take_page()).expect("the caller counted the room");
                if let (None, Some(slot)) = (device, host) {
                    pool_state.device.hold(page);
                    loads.push((PageId(page), slot));
                }
                pool_state.written[page as usize] = false;
                PageId(page)
            };
            (0..count as usize).map(take_one).collect()
        };
        pages.ids = take(&hit.pages, count - state_pages);
        pages.origin = take(&hit.origin, hit.origin.len() as u32);
        pages.state = take(&[], state_pages);
        (pages, hit.pages.len() as u32, Swap::new(self, pool_state, Purpose::Load, loads))
    }

    /// Starts saving whatever would be lost if `count` pages were taken now.
    pub fn write_back(&self, count: u32) -> Option<Swap> {
        let pool_state = &mut *self.pool_state();
        let doomed = if pool_state.config.host_pages == 0 { 0 } else { count.saturating_sub(pool_state.device.free()) };
        let victims = pool_state.device.oldest_first().take(doomed as usize).collect();
        Swap::store(self, pool_state, Purpose::WriteBack, victims)
    }

    pub fn is_writing_back(&self) -> bool {
        self.pool_state().write_backs > 0
    }

    /// Forgets every prefix, on both tiers. Whoever holds a page keeps it.
    pub fn flush(&self) {
        let PoolState { tree, device, host, .. } = &mut *self.pool_state();
        let forgets: [fn(&mut Copies); 2] = [|copies| copies.device = None, |copies| copies.host = None];
        for (tier, forget) in [device, host].into_iter().zip(forgets) {
            for index in 0..tier.total() {
                if let Some(node) = tier.node(index) {
                    tier.attach(index, None);
                    tree.change(node, forget);
                }
            }
        }
    }

    /// Whether any free page still takes up memory.
    pub fn needs_rest(&self) -> bool {
        self.pool_state().device.needs_rest()
    }

    /// Lists the free pages that take up memory, in order, and counts them as untouched again.
    pub fn release_memory(&self) -> Vec<PageId> {
        self.pool_state().device.release_memory().map(PageId).collect()
    }

    /// Checks each tier, and that the tiers and the tree agree.
    pub fn audit(&self) -> bool {
        let PoolState { tree, device, host, .. } = &*self.pool_state();
        let Some(nodes) = tree.audit().collect::<Option<Vec<_>>>() else { return false };
        let agrees = |tier: &Tier, slot: fn(&Copies) -> Option<u32>| {
            let mut placed = nodes.iter().filter_map(|(node, copies)| Some((*node, slot(copies)?)));
            placed.clone().count() == (0..tier.total()).filter_map(|index| tier.node(index)).count()
                && placed.all(|(node, index)| tier.node(index) == Some(node))
        };
        device.audit() && host.audit() && agrees(device, |copies| copies.device) && agrees(host, |copies| copies.host)
    }

    pub(super) fn pool_state(&self) -> MutexGuard<'_, PoolState> {
        // A panic ends the epoch and this page pool with it, but unwinding still drops pages.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PoolState {
    fn look_up(&self, prefix: Prefix, is_import: bool) -> Hit {
        let tree = &self.tree;
        let CacheLayout { page_tokens, state_pages } = self.config.layout;
        let mut pages: Vec<_> = tree.search(prefix, page_tokens).collect();
        let matched = pages.len() as u32;
        let state = |page| (0..state_pages).map(move |index| tree.state(page, index));
        let origin = if is_import {
            vec![Copies::default(); state_pages as usize]
        } else {
            while pages.pop_if(|last| state(*last).any(|node| node.is_none())).is_some() {}
            pages.last().into_iter().flat_map(|last| state(*last)).flatten().map(|node| tree.copies(node)).collect()
        };
        Hit { pages: pages.into_iter().map(|node| tree.copies(node)).collect(), matched, origin }
    }

    fn touch(&mut self, Copies { device, host }: Copies) {
        device.into_iter().for_each(|page| self.device.touch(page));
        host.into_iter().for_each(|slot| self.host.touch(slot));
    }

    fn available(&self) -> u32 {
        self.device.free() + self.device.cached()
    }

    fn take_page(&mut self) -> Option<u32> {
        let (page, evicted) = self.device.take()?;
        evicted.into_iter().for_each(|node| self.tree.change(node, |copies| copies.device = None));
        self.written[page as usize] = false;
        Some(page)
    }
}

#[cfg(test)]
mod tests;
