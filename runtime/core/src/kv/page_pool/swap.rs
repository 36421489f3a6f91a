//! A copy between the device and the host. Both ends are held until every rank has made it, and only then does the
//! tree learn of a page on the host. So one that was half written at a crash is never served.

use super::{PagePool, PoolState};
use crate::PageId;
use crate::kv::tier::Age;
use crate::protocol::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Load,
    WriteThrough,
    /// The pages are about to be evicted, and go back to the head of that line.
    WriteBack,
}

#[derive(Debug)]
pub struct Swap {
    purpose: Purpose,
    /// A page, and its slot on the host.
    pairs: Vec<(PageId, u32)>,
    page_pool: PagePool,
}

impl Swap {
    /// It takes over a hold on both ends of each pair.
    pub(super) fn new(
        page_pool: &PagePool,
        pool_state: &mut PoolState,
        purpose: Purpose,
        pairs: Vec<(PageId, u32)>,
    ) -> Option<Self> {
        if pairs.is_empty() {
            return None;
        }
        pool_state.swaps += 1;
        pool_state.write_backs += u32::from(purpose == Purpose::WriteBack);
        Some(Self { purpose, pairs, page_pool: page_pool.clone() })
    }

    /// For those of `pages` that are in the tree and not on the host, as far as the host has room.
    pub(super) fn store(
        page_pool: &PagePool,
        pool_state: &mut PoolState,
        purpose: Purpose,
        pages: Vec<u32>,
    ) -> Option<Self> {
        let PoolState { tree, device, host, written, .. } = pool_state;
        let mut pairs = Vec::new();
        for page in pages {
            if written[page as usize] || device.node(page).is_none_or(|node| tree.copies(node).host.is_some()) {
                continue;
            }
            let Some((slot, evicted)) = host.take() else { break };
            evicted.into_iter().for_each(|node| tree.change(node, |copies| copies.host = None));
            device.hold(page);
            written[page as usize] = true;
            pairs.push((PageId(page), slot));
        }
        Self::new(page_pool, pool_state, purpose, pairs)
    }

    pub fn pool(&self) -> usize {
        self.page_pool.index
    }

    pub fn command(&self, copy_id: u64) -> Command {
        let (pages, slots) = self.pairs.iter().copied().unzip();
        Command::Copy { copy_id, to_host: self.purpose != Purpose::Load, pages, slots }
    }

    /// Every rank has made the copy.
    pub fn complete(self) {
        let PoolState { tree, device, host, .. } = &mut *self.page_pool.pool_state();
        for &(page, slot) in self.pairs.iter().filter(|_| self.purpose != Purpose::Load) {
            if let Some(node) = device.node(page.0).filter(|node| tree.copies(*node).host.is_none()) {
                host.attach(slot, Some(node));
                tree.change(node, |copies| copies.host = Some(slot));
            }
        }
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        let pool_state = &mut *self.page_pool.pool_state();
        let is_write_back = self.purpose == Purpose::WriteBack;
        pool_state.swaps -= 1;
        pool_state.write_backs -= u32::from(is_write_back);
        // A write-back lists later pages first, and the others list them last. On both tiers they are to go first.
        for index in 0..self.pairs.len() {
            let forwards = self.pairs[index];
            let backwards = self.pairs[self.pairs.len() - 1 - index];
            pool_state.device.release(backwards.0.0, if is_write_back { Age::Oldest } else { Age::Newest });
            pool_state.host.release(if is_write_back { forwards.1 } else { backwards.1 }, Age::Newest);
        }
    }
}
