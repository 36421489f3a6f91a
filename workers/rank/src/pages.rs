//! A rank's KV cache, on whichever device, as a hand-off sees it.

use std::sync::Arc;

use bulkhead_core::PageId;
use bulkhead_core::rank::PagePart;
use bulkhead_cpu::KvPages;
use bulkhead_cuda::{DevicePages, TransferBuffer};
use bulkhead_ops::{CacheShape, Halt};
use bytes::Bytes;

#[derive(Clone)]
pub enum Pages {
    Cpu(Arc<KvPages>),
    Cuda(Arc<DevicePages>),
}

/// A chunk's KV.
pub enum Payload {
    Bytes(Bytes),
    TransferBuffer(TransferBuffer),
}

impl Payload {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::TransferBuffer(transfer_buffer) => transfer_buffer.bytes,
        }
    }
}

impl Pages {
    pub fn shape(&self) -> CacheShape {
        match self {
            Self::Cpu(pool) => pool.shape(),
            Self::Cuda(pool) => pool.shape(),
        }
    }

    /// Those in this process, with this one.
    pub fn holders(&self) -> usize {
        match self {
            Self::Cpu(pool) => Arc::strong_count(pool),
            Self::Cuda(pool) => Arc::strong_count(pool),
        }
    }

    /// The copy stays on the card if that is `wanted` and there is room.
    ///
    /// # Safety
    /// Nothing may be writing to the pages.
    pub unsafe fn read(&self, pages: &[PageId], part: &PagePart, wanted: bool) -> Result<Payload, Halt> {
        let bytes = pages.len() * part.size();
        match self {
            Self::Cpu(pool) => {
                let mut data = Vec::with_capacity(bytes);
                // SAFETY: the caller rules out a writer.
                heads_of(pages, part)
                    .for_each(|(page, head)| unsafe { pool.read(page, head, part.bytes.clone(), &mut data) });
                Ok(Payload::Bytes(data.into()))
            }
            Self::Cuda(pool) => match pool.transfer_buffer(bytes).filter(|_| wanted) {
                Some(transfer_buffer) => pool
                    .gather(&numbers(pages), ranges(part), &transfer_buffer)
                    .map(|()| Payload::TransferBuffer(transfer_buffer)),
                None => pool.read(&numbers(pages), ranges(part)).map(|data| Payload::Bytes(data.into())),
            },
        }
    }

    /// # Safety
    /// Nothing else may be using the pages.
    pub unsafe fn write(&self, pages: &[PageId], part: &PagePart, payload: &Payload) -> Result<(), Halt> {
        match (self, payload) {
            (Self::Cpu(pool), Payload::Bytes(data)) => {
                for ((page, head), bytes) in heads_of(pages, part).zip(data.chunks_exact(part.bytes.len())) {
                    // SAFETY: the caller has the pages alone.
                    unsafe { pool.write(page, head, part.bytes.start, bytes) };
                }
                Ok(())
            }
            (Self::Cuda(pool), Payload::Bytes(data)) => pool.write(&numbers(pages), ranges(part), data),
            (Self::Cuda(pool), Payload::TransferBuffer(transfer_buffer)) => {
                pool.scatter(&numbers(pages), ranges(part), transfer_buffer)
            }
            (Self::Cpu(_), Payload::TransferBuffer(_)) => {
                unreachable!("a transfer buffer comes from the pool that it is for")
            }
        }
    }

    /// For pages that a hand-off is about to fill. It does not wait.
    pub fn make_ready(&self, pages: &[PageId]) {
        if let Self::Cpu(pool) = self {
            let pool = Arc::clone(pool);
            let pages = numbers(pages);
            tokio::task::spawn_blocking(move || pages.into_iter().for_each(|page| pool.populate(page)));
        }
    }

    /// Gives host memory back. A card's pool keeps its own.
    ///
    /// # Safety
    /// Nothing may be using the pages.
    pub unsafe fn discard(&self, pages: &[PageId]) {
        let Self::Cpu(pool) = self else { return };
        for run in pages.chunk_by(|a, b| a.0 + 1 == b.0) {
            // SAFETY: the caller says that they are unused.
            unsafe { pool.discard(run[0].0..run[run.len() - 1].0 + 1) };
        }
    }
}

fn numbers(pages: &[PageId]) -> Vec<u32> {
    pages.iter().map(|page| page.0).collect()
}

fn heads_of(pages: &[PageId], part: &PagePart) -> impl Iterator<Item = (u32, usize)> {
    pages.iter().flat_map(|page| part.heads.clone().map(|head| (page.0, head)))
}

fn ranges(part: &PagePart) -> [std::ops::Range<usize>; 2] {
    [part.heads.clone(), part.bytes.clone()]
}
