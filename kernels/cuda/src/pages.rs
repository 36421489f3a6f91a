//! A rank's KV cache on its card, and the transfer buffers in which pages travel.
//!
//! A page holds each head's layers together, so a range of heads is one run of bytes. Pages are gathered and
//! scattered on a stream of their own, beside the steps. The scheduler's page pool keeps the two on different pages.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_ops::{CacheShape, Precision};

use crate::Result;
use crate::driver::{Device, Memory, Pinned, Stream};
use crate::kernels::Kernels;
use crate::kernels::arguments::Rows;

/// How many can be on their way at once. More go through host memory.
const TRANSFER_BUFFERS: usize = 6;

pub struct DevicePages {
    kernels: Kernels,
    memory: Memory,
    shape: CacheShape,
    count: usize,
    spare: Arc<Mutex<Vec<Memory>>>,
    dock: Mutex<Dock>,
}

struct Dock {
    stream: Stream,
    list: Memory,
    /// For bytes on their way to or from the host.
    card: Memory,
    host: Pinned,
}

/// Some pages' bytes, on the card. Dropping it makes its room free again.
pub struct TransferBuffer {
    memory: Option<Memory>,
    pub bytes: usize,
    spare: Arc<Mutex<Vec<Memory>>>,
}

impl DevicePages {
    /// No chunk of a hand-off is larger than `transfer_buffer_bytes`.
    pub fn new(kernels: &Kernels, shape: CacheShape, count: usize, transfer_buffer_bytes: usize) -> Result<Self> {
        assert_ne!(shape.precision, Precision::F32, "only the CPU has that");
        let device = kernels.device;
        let transfer_buffer = || Memory::new(device, transfer_buffer_bytes, "hand-offs");
        let dock = Dock {
            stream: Stream::new(device, true)?,
            list: Memory::new(device, transfer_buffer_bytes / shape.head_bytes * size_of::<u32>(), "hand-offs")?,
            card: transfer_buffer()?,
            host: Pinned::new(device, transfer_buffer_bytes.max(1))?,
        };
        Ok(Self {
            kernels: kernels.clone(),
            memory: Memory::new(device, count * shape.page_bytes(), "the KV cache")?,
            shape,
            count,
            spare: Arc::new(Mutex::new((0..TRANSFER_BUFFERS).map(|_| transfer_buffer()).collect::<Result<_>>()?)),
            dock: Mutex::new(dock),
        })
    }

    pub fn shape(&self) -> CacheShape {
        self.shape
    }

    pub fn device(&self) -> Device {
        self.kernels.device
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn page_address(&self, page: u32) -> u64 {
        assert!((page as usize) < self.count, "page {page} is outside the pool");
        self.memory.address + u64::from(page) * self.shape.page_bytes() as u64
    }

    /// `None` if all are in use, or if none is that large.
    pub fn transfer_buffer(&self, bytes: usize) -> Option<TransferBuffer> {
        let memory = lock(&self.spare).pop_if(|memory| bytes <= memory.bytes)?;
        Some(TransferBuffer { memory: Some(memory), bytes, spare: Arc::clone(&self.spare) })
    }

    pub fn gather(&self, pages: &[u32], part: [Range<usize>; 2], transfer_buffer: &TransferBuffer) -> Result<()> {
        let dock = lock(&self.dock);
        self.copy(&dock, pages, part, transfer_buffer.memory(), |pool, packed| (pool, packed))?;
        dock.stream.finish()
    }

    pub fn scatter(&self, pages: &[u32], part: [Range<usize>; 2], transfer_buffer: &TransferBuffer) -> Result<()> {
        let dock = lock(&self.dock);
        self.copy(&dock, pages, part, transfer_buffer.memory(), |pool, packed| (packed, pool))?;
        dock.stream.finish()
    }

    pub fn read(&self, pages: &[u32], part: [Range<usize>; 2]) -> Result<Vec<u8>> {
        let dock = &mut *lock(&self.dock);
        let bytes = self.copy(dock, pages, part, &dock.card, |pool, packed| (pool, packed))?;
        // SAFETY: the stream is finished before the bytes are read. If that fails, the rank exits.
        unsafe { dock.stream.download(dock.card.address, &mut dock.host[..bytes]) }?;
        dock.stream.finish().map(|()| dock.host[..bytes].to_vec())
    }

    pub fn write(&self, pages: &[u32], part: [Range<usize>; 2], bytes: &[u8]) -> Result<()> {
        let dock = &mut *lock(&self.dock);
        dock.host[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the stream is finished before the dock is used again. If that fails, the rank exits.
        unsafe { dock.stream.upload(&dock.host[..bytes.len()], dock.card.address) }?;
        self.copy(dock, pages, part, &dock.card, |pool, packed| (packed, pool))?;
        dock.stream.finish()
    }

    /// Starts a copy between these bytes of these heads in the pool and `packed`, from the first that `direct` returns to the second.
    fn copy(
        &self,
        dock: &Dock,
        pages: &[u32],
        [heads, bytes]: [Range<usize>; 2],
        packed: &Memory,
        direct: fn(Rows, Rows) -> (Rows, Rows),
    ) -> Result<usize> {
        let head_bytes = self.shape.head_bytes;
        let row_bytes = heads.len() * bytes.len();
        let is_inside = heads.end <= self.shape.heads && pages.iter().all(|page| (*page as usize) < self.count);
        assert!(
            is_inside && pages.len() * row_bytes <= packed.bytes,
            "a chunk lies outside the pool or its transfer buffer"
        );
        // SAFETY: the list is not pinned.
        unsafe { dock.stream.upload(bytemuck::cast_slice(pages), dock.list.address) }?;
        let together = if bytes.len() == head_bytes { heads.len() } else { 1 };
        for (done, head) in heads.enumerate().step_by(together) {
            let pool =
                Rows::new(self.memory.address + (head * head_bytes + bytes.start) as u64, self.shape.page_bytes());
            let packed = Rows::new(packed.address + (done * bytes.len()) as u64, row_bytes);
            let (from, to) = direct(pool.listed(dock.list.pointer()), packed);
            from.copy_to(to, together * bytes.len()).launch(&self.kernels, pages.len())?.start(&dock.stream, false)?;
        }
        Ok(pages.len() * row_bytes)
    }
}

impl TransferBuffer {
    pub(crate) fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("it is taken only by `drop`")
    }
}

impl Drop for TransferBuffer {
    fn drop(&mut self) {
        lock(&self.spare).extend(self.memory.take());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
