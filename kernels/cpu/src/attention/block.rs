//! One head's subpages for one layer and one block of positions, as the panels of two products.

use std::cell::RefCell;

use bulkhead_ops::{Precision, SUBPAGE_TOKENS, minifloat};

use super::cache::LayerCache;
use super::jobs::{AttentionJob, JobKind};
use super::{BLOCK_SUBPAGES, BLOCK_TOKENS};
use crate::packed::Line;
use crate::simd::{LANES, Simd};
use crate::tile::Panels;

const SUBPAGE_LINES: usize = SUBPAGE_TOKENS / 2;

pub struct Block {
    keys: [*const u32; BLOCK_SUBPAGES],
    /// For each subpage, the keys to prefetch with its values.
    later_keys: [*const u32; BLOCK_SUBPAGES],
    /// Values are read a panel at a time, and not a subpage at a time.
    is_narrow: bool,
    /// Of its first subpage that any of the job's queries sees.
    pub start: usize,
    pub end: usize,
    /// Those that the queries at hand can see.
    pub tokens: usize,
    pub size: usize,
    /// Each key and value is the sum of this many bf16 terms.
    pub terms: usize,
}

impl Block {
    #[inline(always)]
    pub fn new<S: Simd>(cache: LayerCache, job: &AttentionJob, index: usize, next: Option<&AttentionJob>) -> Self {
        let own = (cache.head(job.piece, job.kv_head), job.subpages(cache));
        let next = next.map(|next| (cache.head(next.piece, next.kv_head), next.subpages(cache)));
        let wanted = own.1.start.max(index * BLOCK_SUBPAGES)..own.1.end.min((index + 1) * BLOCK_SUBPAGES);
        let ahead = own.1.len().min(BLOCK_SUBPAGES);
        let mut keys = [std::ptr::null(); BLOCK_SUBPAGES];
        let mut later_keys = [std::ptr::null(); BLOCK_SUBPAGES];
        for (at, (keys, later_keys)) in wanted.clone().zip(keys.iter_mut().zip(&mut later_keys)) {
            *keys = own.0.subpage(at).cast_const();
            *later_keys = match ((at + ahead).checked_sub(own.1.end), &next) {
                (None, _) => own.0.subpage(at + ahead),
                (Some(beyond), Some((head, all))) if beyond < all.len() => head.subpage(all.start + beyond),
                _ => *keys,
            };
        }
        let size = cache.heads.size;
        if cache.pages.shape().precision == Precision::Fp8 && !matches!(job.kind, JobKind::Merge(_)) {
            widen(&mut keys[..wanted.len()], size);
        }
        let terms = cache.pages.shape().precision.bf16_terms();
        Self {
            keys,
            later_keys,
            is_narrow: !S::WIDE,
            start: wanted.start * SUBPAGE_TOKENS,
            end: (index + 1) * BLOCK_TOKENS,
            tokens: 0,
            size,
            terms,
        }
    }

    #[inline(always)]
    pub fn subpages(&self) -> usize {
        self.tokens.div_ceil(SUBPAGE_TOKENS)
    }

    #[inline(always)]
    fn keys(&self, subpage: usize, term: usize) -> *const u32 {
        self.keys[subpage].wrapping_add(2 * term * self.size * SUBPAGE_LINES)
    }

    #[inline(always)]
    fn values(&self, subpage: usize, term: usize) -> *const u32 {
        self.keys(subpage, term).wrapping_add(self.size * SUBPAGE_LINES)
    }
}

/// Points each fp8 subpage to a copy in bf16, which lasts until this thread's next block.
#[inline(always)]
fn widen(subpages: &mut [*const u32], size: usize) {
    thread_local!(static WIDENED: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
    let words = SUBPAGE_TOKENS * size;
    // The first line is padding.
    let mut lines = WIDENED.take();
    lines.resize(lines.len().max(1 + BLOCK_SUBPAGES * size), Line::default());
    for (subpage, out) in subpages.iter_mut().zip(lines[1..].chunks_exact_mut(size)) {
        // SAFETY: its bounds were checked, and it has a pair of bytes for each word.
        let pairs = unsafe { std::slice::from_raw_parts(subpage.cast::<u16>(), words) };
        for (Line(out), pairs) in out.iter_mut().zip(pairs.as_chunks::<LANES>().0) {
            for (word, pair) in out.iter_mut().zip(pairs.map(u32::from)) {
                *word = minifloat::<8, 4>(pair << 24).to_bits() >> 16 | minifloat::<8, 4>(pair << 16).to_bits();
            }
        }
        *subpage = out.as_ptr().cast();
    }
    WIDENED.set(lines);
}

/// One term's, with a panel for each subpage.
#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Block, pub usize);

// SAFETY: the pointers come from `HeadCache::subpage`, which checks them, and the pool and the overflow are padded in front.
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
    fn start(&self, subpage: usize, _: usize) -> *const u32 {
        self.0.keys(subpage, self.1)
    }

    #[inline(always)]
    fn upcoming(&self, subpage: usize, _: usize) -> *const u8 {
        self.0.values(subpage, self.1).cast()
    }
}

/// One term's: a panel for each 16 dimensions, with a run in each subpage.
#[derive(Clone, Copy)]
pub struct Values<'a>(pub &'a Block, pub usize);

// SAFETY: a subpage's values follow its keys, and no run is longer than a subpage.
unsafe impl Panels for Values<'_> {
    #[inline(always)]
    fn runs(&self) -> usize {
        self.0.subpages()
    }

    #[inline(always)]
    fn lines(&self, subpage: usize) -> usize {
        (self.0.tokens.div_ceil(2) - subpage * SUBPAGE_LINES).min(SUBPAGE_LINES)
    }

    #[inline(always)]
    fn start(&self, panel: usize, subpage: usize) -> *const u32 {
        self.0.values(subpage, self.1).wrapping_add(panel * SUBPAGE_LINES * LANES)
    }

    /// Memory gives most when one subpage's keys are fetched together, in whatever order the values are read.
    #[inline(always)]
    fn upcoming(&self, panel: usize, subpage: usize) -> *const u8 {
        let turn = (panel * self.0.subpages() + subpage) as u32;
        let panels = (self.0.size / LANES) as u32;
        let (subpage, part) =
            if self.0.is_narrow { ((turn / panels) as usize, (turn % panels) as usize) } else { (subpage, panel) };
        self.0.later_keys[subpage].wrapping_add(part * SUBPAGE_LINES * LANES).cast()
    }
}
