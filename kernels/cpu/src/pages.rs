//! The memory of a rank's KV cache.
//!
//! A page holds each cache head's rows of every layer. A head's share of a page is contiguous, so a hand-off between
//! groups of different sizes is a plain copy.

use std::io;
use std::ops::Range;

use bulkhead_ops::CacheShape;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

/// Steps and transfers use it from different threads. The scheduler's page pool keeps them on different pages.
pub struct KvPages {
    memory: MmapRaw,
    /// Padding before the first page, which [`crate::tile::Panels`] asks for.
    lead: usize,
    shape: CacheShape,
    count: usize,
}

impl KvPages {
    /// Reserves address space. A page takes real memory only once it is written.
    pub fn new(shape: CacheShape, count: usize) -> io::Result<Self> {
        let lead = bulkhead_platform::page_bytes();
        let memory = MmapOptions::new().len(lead + count * shape.page_bytes()).no_reserve_swap().map_anon()?;
        // Attention reads a few kilobytes from each of many pages.
        bulkhead_platform::prefer_huge_pages(&memory);
        Ok(Self { memory: memory.into(), lead, shape, count })
    }

    pub fn shape(&self) -> CacheShape {
        self.shape
    }

    /// Appends these bytes of one head's share of a page to `out`.
    ///
    /// # Safety
    /// Nothing may be writing to the page.
    pub unsafe fn read(&self, page: u32, head: usize, bytes: Range<usize>, out: &mut Vec<u8>) {
        let length = bytes.len();
        // SAFETY: `bytes` checked the bounds, and the caller rules out a writer.
        out.extend_from_slice(unsafe { std::slice::from_raw_parts(self.bytes(page, head, bytes), length) });
    }

    /// Replaces one head's share of a page, from its byte `first` on.
    ///
    /// # Safety
    /// Nothing else may be using those bytes.
    pub unsafe fn write(&self, page: u32, head: usize, first: usize, bytes: &[u8]) {
        let start = self.bytes(page, head, first..first + bytes.len());
        // SAFETY: `bytes` checked the bounds, and the caller has them alone.
        unsafe { std::slice::from_raw_parts_mut(start, bytes.len()) }.copy_from_slice(bytes);
    }

    /// Copies a whole page to `other`, or from it.
    ///
    /// # Safety
    /// `other` must have room for a page. Nothing may be writing to the source, or using the target.
    pub unsafe fn exchange(&self, page: u32, other: *mut u8, outwards: bool) {
        let (own, length) = self.locate(page, 0..self.shape.heads);
        let (from, to) = if outwards { (own, other) } else { (other, own) };
        // SAFETY: `locate` checked the bounds of one end, and the caller promises the rest.
        unsafe { to.copy_from_nonoverlapping(from, length) };
    }

    /// So that whoever first writes to the page does not have to wait for its memory.
    pub fn populate(&self, page: u32) {
        let start = self.lead + page as usize * self.shape.page_bytes();
        bulkhead_platform::populate(&self.memory, start..start + self.shape.page_bytes());
    }

    /// Gives these pages' memory back to the system. Their contents are lost.
    ///
    /// # Safety
    /// Nothing may be using the pages.
    pub unsafe fn discard(&self, pages: Range<u32>) {
        assert!(pages.end as usize <= self.count, "page {} is outside the pool", pages.end);
        let unit = bulkhead_platform::page_bytes();
        let bytes = self.shape.page_bytes();
        let start = (pages.start as usize * bytes).next_multiple_of(unit);
        let end = pages.end as usize * bytes / unit * unit;
        if start < end {
            // SAFETY: the range lies inside these pages, which the caller says are unused. If the system
            // declines, the memory merely stays.
            let _ = unsafe {
                self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, self.lead + start, end - start)
            };
        }
    }

    /// # Safety
    /// Nothing may be writing to the source, or using the target.
    pub(crate) unsafe fn copy(&self, from: u32, to: u32) {
        // SAFETY: `locate` checked the bounds, and the caller promises the rest.
        unsafe { self.exchange(from, self.locate(to, 0..self.shape.heads).0, true) };
    }

    #[inline(always)]
    pub(crate) fn bytes(&self, page: u32, head: usize, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.end <= self.shape.head_bytes, "the model does not fit the cache");
        self.locate(page, head..head + 1).0.wrapping_add(bytes.start)
    }

    #[inline(always)]
    fn locate(&self, page: u32, heads: Range<usize>) -> (*mut u8, usize) {
        assert!((page as usize) < self.count && heads.end <= self.shape.heads, "page {page} is outside the pool");
        let offset = self.lead + page as usize * self.shape.page_bytes() + heads.start * self.shape.head_bytes;
        (self.memory.as_mut_ptr().wrapping_add(offset), heads.len() * self.shape.head_bytes)
    }
}
