//! Copies pages to and from the host tier, on a thread of its own, so that no step waits for one.
//!
//! The tier's memory is the node supervisor's. A rank that takes a dead one's place finds it as that left it.
//! Ranks with the same heads share theirs, and one of them, its writer, writes to it for all.

use std::sync::{Arc, mpsc};

use bulkhead_core::{Epoch, PageId};
use bulkhead_cuda::HostCopier;
use bulkhead_ops::Halt;
use bulkhead_platform::SharedMemory;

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
    copies: mpsc::Sender<HostCopy>,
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
        let mover = mover(memory, pages)?;
        let (copies, queue) = mpsc::channel::<HostCopy>();
        let tier = Self { copies, status: Arc::clone(&status) };
        std::thread::Builder::new().name("host-tier".into()).spawn(move || {
            for HostCopy { epoch, after, to_host, pairs, done } in queue {
                after.wait();
                done(pairs.chunks(PAGES_AT_ONCE).try_for_each(|pairs| {
                    status.check_epoch(epoch)?;
                    status.progress.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                    if to_host && !is_writer { Ok(()) } else { mover(pairs, to_host) }
                }));
                status.job_done();
            }
        })?;
        Ok(tier)
    }

    pub fn give(&self, host_copy: HostCopy) {
        self.status.job_given();
        let _ = self.copies.send(host_copy);
    }

    /// Returns when every copy so far is over, so that none from an old epoch can touch a new one's pages.
    pub fn drain(&self) {
        let (done, is_over) = mpsc::channel();
        let done = Box::new(move |_| _ = done.send(()));
        self.give(HostCopy {
            epoch: Epoch::default(),
            after: Fence::default(),
            to_host: false,
            pairs: Vec::new(),
            done,
        });
        let _ = is_over.recv();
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
            Box::new(move |pairs, to_host| {
                let _mapped = &memory;
                copier.copy(pairs.iter().map(|(page, slot)| (page.0, *slot)), to_host)
            })
        }
    })
}
