//! Copies whole pages between the card and the host tier, on a stream of its own.

use std::sync::Arc;

use crate::driver::{Stream, pin, unpin};
use crate::{DevicePages, Result};

pub struct HostCopier {
    pages: Arc<DevicePages>,
    stream: Stream,
    /// Its address and its size.
    host: (usize, usize),
}

impl HostCopier {
    /// Pins the memory, until it is dropped.
    ///
    /// # Safety
    /// It must stay mapped, and nothing else in this process may use it.
    pub unsafe fn new(pages: Arc<DevicePages>, start: *mut u8, bytes: usize) -> Result<Self> {
        // SAFETY: the caller keeps it mapped.
        unsafe { pin(pages.device(), start, bytes) }?;
        Ok(Self { stream: Stream::new(pages.device(), false)?, pages, host: (start.expose_provenance(), bytes) })
    }

    /// Each pair is a page and its slot.
    pub fn copy(&self, pairs: impl Iterator<Item = (u32, u32)>, to_host: bool) -> Result<()> {
        let bytes = self.pages.shape().page_bytes();
        for (page, slot) in pairs {
            let page = self.pages.page_address(page);
            let offset = slot as usize * bytes;
            assert!(offset + bytes <= self.host.1, "slot {slot} is outside the host tier");
            // SAFETY: the slot is inside memory that is this copier's alone, and the stream is finished below. If
            // that fails, the rank exits.
            unsafe {
                let slot =
                    std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.host.0 + offset), bytes);
                if to_host { self.stream.download(page, slot) } else { self.stream.upload(slot, page) }
            }?;
        }
        self.stream.finish()
    }
}

impl Drop for HostCopier {
    fn drop(&mut self) {
        let _ = unpin(self.pages.device(), std::ptr::with_exposed_provenance_mut(self.host.0));
    }
}
