//! Copies pages to and from the host tier.
//!
//! The tier's memory is the node supervisor's. A rank that takes a dead one's place finds it as that left it.
//! Ranks with the same heads share theirs, and one of them, its writer, writes to it for all.

use std::sync::{Arc, Mutex};

use bulkhead_core::{Epoch, PageId};
use bulkhead_cuda::HostCopier;
use bulkhead_ops::Halt;
use bulkhead_platform::SharedMemory;

use crate::copier::Copier;
use crate::pages::Pages;
use crate::status::RankStatus;
use crate::transfers::Fence;

/// Between two looks at the epoch, and two signs of progress.
const PAGES_AT_ONCE: usize = 64;

pub struct HostCopy {
    pub epoch: Epoch,
    pub after: Fence,
    pub to_host: bool,
    /// A page and its slot.
    pub pairs: Vec<(PageId, u32)>,
    pub done: Box<dyn FnOnce(Result<(), Halt>) + Send>,
}

#[derive(Clone)]
pub struct HostTier {
    pub copier: Copier,
    mover: Arc<Mutex<Mover>>,
    is_writer: bool,
    status: Arc<RankStatus>,
}

type Mover = Box<dyn Fn(&[(PageId, u32)], bool) -> Result<(), Halt> + Send>;

impl HostTier {
    /// For a card it pins the memory, which may take a while.
    pub fn start(
        memory: SharedMemory,
        is_writer: bool,
        pages: &Pages,
        status: Arc<RankStatus>,
    ) -> anyhow::Result<Self> {
        let mover = Arc::new(Mutex::new(mover(memory, pages)?));
        Ok(Self { copier: Copier::start("host-tier", Arc::clone(&status))?, mover, is_writer, status })
    }

    pub fn give(&self, HostCopy { epoch, after, to_host, pairs, done }: HostCopy) {
        let Self { mover, is_writer, status, .. } = self.clone();
        self.copier.give(move || {
            let mover = mover.lock().expect("a panic ends the process");
            after.wait();
            done(pairs.chunks(PAGES_AT_ONCE).try_for_each(|pairs| {
                status.check_epoch(epoch)?;
                status.progress.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                if to_host && !is_writer { Ok(()) } else { mover(pairs, to_host) }
            }));
        });
    }
}

fn mover(memory: SharedMemory, pages: &Pages) -> Result<Mover, Halt> {
    let page_bytes = pages.shape().page_bytes();
    Ok(match pages {
        Pages::Cpu(pool) => {
            let pool = Arc::clone(pool);
            Box::new(move |pairs, to_host| {
                for &(page, slot) in pairs {
                    // SAFETY: the slot lies in the segment, and the page pool holds both ends for this copy alone.
                    unsafe { pool.exchange(page.0, memory.range(slot as usize * page_bytes, page_bytes), to_host) };
                }
                Ok(())
            })
        }
        Pages::Cuda(pool) => {
            // SAFETY: the closure keeps the segment mapped, and only this thread uses it in this process.
            let copier = unsafe { HostCopier::new(Arc::clone(pool), memory.range(0, memory.bytes()), memory.bytes()) }?;
            // In this order, so that the memory is unpinned before it is unmapped.
            let both = (copier, memory);
            Box::new(move |pairs, to_host| {
                let (copier, _) = &both;
                copier.copy(pairs.iter().map(|(page, slot)| (page.0, *slot)), to_host)
            })
        }
    })
}
