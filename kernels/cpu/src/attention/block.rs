//! One head's pages for one layer and one block of positions, as the panels of two products.

use bulkhead_ops::PAGE_TOKENS;

use super::jobs::AttentionJob;
use super::{BLOCK_PAGES, BLOCK_TOKENS};
use crate::rotary::LayerCache;
use crate::simd::{LANES, Simd};
use crate::tile::Panels;

const PAGE_LINES: usize = PAGE_TOKENS / 2;

pub struct Block {
    keys: [*const u32; BLOCK_PAGES],
    /// For each page, the keys to prefetch with its values.
    later_keys: [*const u32; BLOCK_PAGES],
    /// Values are read a panel at a time, and not a page at a time.
    is_narrow: bool,
    pub start: usize,
    /// Those that the queries at hand can see.
    pub tokens: usize,
    pub size: usize,
    /// Each key and value is the sum of this many bf16 terms.
    pub terms: usize,
}

impl Block {
    #[inline(always)]
    pub fn new<S: Simd>(cache: LayerCache, job: &AttentionJob, index: usize, next: Option<&AttentionJob>) -> Self {
        let pages_of = |job: &AttentionJob| (job.pages(cache), job.kv_head);
        let keys_of =
            |(pages, head): (&[u32], _), at: usize| Some(cache.pages.keys(*pages.get(at)?, head, cache.layer));
        let own = pages_of(job);
        let next = next.map_or((&[][..], 0), pages_of);
        let first = (index - job.blocks.start) * BLOCK_PAGES;
        let ahead = own.0.len().min(BLOCK_PAGES);
        let mut keys = [std::ptr::null(); BLOCK_PAGES];
        let mut later_keys = [std::ptr::null(); BLOCK_PAGES];
        for (at, (keys, later_keys)) in (first..).zip(keys.iter_mut().zip(&mut later_keys)) {
            let Some(start) = keys_of(own, at) else { break };
            let later = keys_of(own, at + ahead).or_else(|| keys_of(next, at + ahead - own.0.len()));
            *keys = start;
            *later_keys = later.unwrap_or(start);
        }
        let size = cache.heads.size;
        let terms = cache.pages.shape().precision.bf16_terms();
        Self { keys, later_keys, is_narrow: !S::WIDE, start: index * BLOCK_TOKENS, tokens: 0, size, terms }
    }

    #[inline(always)]
    pub fn pages(&self) -> usize {
        self.tokens.div_ceil(PAGE_TOKENS)
    }

    #[inline(always)]
    fn keys(&self, page: usize, term: usize) -> *const u32 {
        self.keys[page].wrapping_add(2 * term * self.size * PAGE_LINES)
    }

    #[inline(always)]
    fn values(&self, page: usize, term: usize) -> *const u32 {
        self.keys(page, term).wrapping_add(self.size * PAGE_LINES)
    }
}

/// One term's, with a panel for each page.
#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Block, pub usize);

// SAFETY: the pointers come from `KvPages::keys`, which checks them, and the pool is padded in front.
unsafe impl Panels for Keys<'_> {
    #[inline(always)]
    fn runs(&self) -> usize {
        1
    }

    #[inline(always)]
    fn lines(&self, _: usize) -> usize {
        self.0.size / 2
    }

    #[inline(always)]
    fn start(&self, page: usize, _: usize) -> *const u32 {
        self.0.keys(page, self.1)
    }

    #[inline(always)]
    fn upcoming(&self, page: usize, _: usize) -> *const u8 {
        self.0.values(page, self.1).cast()
    }
}

/// One term's: a panel for each 16 dimensions, with a run in each page.
#[derive(Clone, Copy)]
pub struct Values<'a>(pub &'a Block, pub usize);

// SAFETY: a page's values follow its keys, and no run is longer than a page.
unsafe impl Panels for Values<'_> {
    #[inline(always)]
    fn runs(&self) -> usize {
        self.0.pages()
    }

    #[inline(always)]
    fn lines(&self, page: usize) -> usize {
        (self.0.tokens.div_ceil(2) - page * PAGE_LINES).min(PAGE_LINES)
    }

    #[inline(always)]
    fn start(&self, panel: usize, page: usize) -> *const u32 {
        self.0.values(page, self.1).wrapping_add(panel * PAGE_LINES * LANES)
    }

    /// Memory gives most when one page's keys are fetched together, in whatever order the values are read.
    #[inline(always)]
    fn upcoming(&self, panel: usize, page: usize) -> *const u8 {
        let turn = (panel * self.0.pages() + page) as u32;
        let panels = (self.0.size / LANES) as u32;
        let (page, part) =
            if self.0.is_narrow { ((turn / panels) as usize, (turn % panels) as usize) } else { (page, panel) };
        self.0.later_keys[page].wrapping_add(part * PAGE_LINES * LANES).cast()
    }
}
