//! Finds one layer's keys and values, a subpage at a time.
//!
//! A KV head's subpage is a panel of keys (16 tokens wide, a line per pair of dimensions) and panels of values (16
//! dimensions wide, a line per pair of tokens). Any further terms of the cache's precision follow, laid out alike.
//! In fp8 each value is a byte in the same order, and a block is widened before it is read.

use std::ops::Range;

use bulkhead_ops::{Batch, Heads, Mask, Precision, Region, Ring, Rotation, SUBPAGE_TOKENS, Span};

use crate::pages::KvPages;
use crate::pool::Pool;
use crate::tensor::Split;

/// A batch, cut into pieces, with its angles worked out.
pub struct Prepared {
    pub(crate) spans: Vec<Span>,
    pub(crate) pieces: Vec<Piece>,
    /// For each row: the cosines, then the sines.
    angles: Vec<f32>,
    pairs: usize,
}

/// The rows of one span that fall in one subpage.
pub(crate) struct Piece {
    pub span: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
}

impl Piece {
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.positions.len()
    }

    pub fn subpage(&self) -> usize {
        self.positions.start / SUBPAGE_TOKENS
    }
}

impl Prepared {
    pub(crate) fn new(batch: &Batch, Rotation { frequencies, magnitude, axes }: &Rotation) -> Self {
        let mut pieces = Vec::new();
        let mut angles = Vec::new();
        let mut row = 0;
        for (index, span) in batch.spans.iter().enumerate() {
            let mut start = span.positions.start;
            while start < span.positions.end {
                let end = (start + 1).next_multiple_of(SUBPAGE_TOKENS).min(span.positions.end);
                pieces.push(Piece { span: index, first_row: row, positions: start..end });
                row += end - start;
                start = end;
            }
        }
        for coordinates in batch.all_coordinates() {
            // The angle is rounded to f32 as it was in training. Its sine is taken in f64 so that rounding hides any
            // difference between one maths library and another.
            let angle = |(pair, frequency)| f64::from(coordinates[axes.of(pair)] as f32 * frequency);
            let angles_here = frequencies.iter().enumerate().map(angle);
            angles.extend(angles_here.clone().map(|angle| angle.cos() as f32 * magnitude));
            angles.extend(angles_here.map(|angle| angle.sin() as f32 * magnitude));
        }
        Self { spans: batch.spans.clone(), pieces, angles, pairs: frequencies.len() }
    }

    /// The cosines and the sines.
    #[inline(always)]
    pub(super) fn angles(&self, row: usize) -> (&[f32], &[f32]) {
        self.angles[2 * row * self.pairs..][..2 * self.pairs].split_at(self.pairs)
    }
}

/// One layer's view of a step.
#[derive(Clone, Copy)]
pub(crate) struct LayerCache<'a> {
    pub pages: &'a KvPages,
    pub heads: &'a Heads,
    pub region: Region,
    pub prepared: &'a Prepared,
    /// See [`bulkhead_ops::CacheGroup::attention`]. After a row of padding, it has a row for each KV head of each 16
    /// rows of the step.
    pub overflow: Split<'a>,
}

/// The words of one KV head's subpage.
pub(crate) fn subpage_words(pages: &KvPages, heads: &Heads) -> usize {
    match pages.shape().precision {
        Precision::Fp8 => SUBPAGE_TOKENS * heads.size / 2,
        precision => precision.bf16_terms() * SUBPAGE_TOKENS * heads.size,
    }
}

impl<'a> LayerCache<'a> {
    /// The position up to which the piece's first token sees. No other token of it sees less far.
    pub fn end_seen_by_all(&self, piece: &Piece) -> usize {
        let span = &self.prepared.spans[piece.span];
        let sees_all = self.heads.mask == Mask::Bidirectional || self.heads.sees_whole_images && span.is_image;
        if sees_all { span.positions.end } else { piece.positions.start + 1 }
    }

    pub fn seen_by_any(&self, piece: &Piece) -> Range<usize> {
        self.heads.first_seen(piece.positions.start)..self.end_seen_by_all(piece).max(piece.positions.end)
    }

    /// `kv_head` is counted from this rank's first.
    #[inline(always)]
    pub fn head(&'a self, piece: &Piece, kv_head: usize) -> HeadCache<'a> {
        let span = &self.prepared.spans[piece.span];
        let bytes = subpage_words(self.pages, self.heads) * size_of::<u32>();
        let together = self.heads.kv_per_cache_head;
        HeadCache {
            layer: self,
            span,
            first_row: piece.first_row - (piece.positions.start - span.positions.start),
            kv_head,
            cache_head: kv_head / together,
            within_row: kv_head % together * bytes..(kv_head % together + 1) * bytes,
            page_shift: (self.pages.shape().page_tokens / SUBPAGE_TOKENS).ilog2(),
        }
    }

    /// Moves what a window keeps of the overflow into its ring.
    pub fn keep_window(&self, pool: &Pool) {
        let Region::InState(ring) = self.region else { return };
        let is_kept = |piece: &&Piece| {
            let positions = &self.prepared.spans[piece.span].positions;
            is_in_overflow(positions, piece.subpage())
                && piece.subpage() + ring.rows > (positions.end - 1) / SUBPAGE_TOKENS
        };
        let kept = Vec::from_iter(self.prepared.pieces.iter().filter(is_kept));
        pool.run(kept.len(), &|index| {
            let subpage = kept[index].subpage();
            for head in (0..self.heads.kv().len()).map(|kv_head| self.head(kept[index], kv_head)) {
                let words = subpage_words(self.pages, self.heads);
                // SAFETY: the bounds of both ends were checked, and a span keeps one subpage for each place of its ring.
                unsafe { head.in_ring(ring, subpage).copy_from_nonoverlapping(head.subpage(subpage), words) };
            }
        });
    }
}

fn is_in_overflow(span: &Range<usize>, subpage: usize) -> bool {
    subpage > span.start / SUBPAGE_TOKENS + 1
}

/// One KV head of one span.
pub(crate) struct HeadCache<'a> {
    layer: &'a LayerCache<'a>,
    span: &'a Span,
    first_row: usize,
    kv_head: usize,
    cache_head: usize,
    within_row: Range<usize>,
    /// A page has two to the power of this many subpages.
    page_shift: u32,
}

impl HeadCache<'_> {
    /// Its bounds are checked.
    #[inline(always)]
    pub fn subpage(&self, index: usize) -> *mut u32 {
        match self.layer.region {
            Region::InPages(entries) => {
                let row_start = (index & ((1 << self.page_shift) - 1)) * entries.size * entries.precision.bytes();
                self.in_page(self.span.table.pages()[index >> self.page_shift], entries.offset_bytes + row_start)
            }
            Region::InState(_) if is_in_overflow(&self.span.positions, index) => {
                let slot = (self.first_row + index * SUBPAGE_TOKENS - self.span.positions.start) / SUBPAGE_TOKENS;
                self.layer.overflow.row_start(1 + slot * self.layer.heads.kv().len() + self.kv_head).cast()
            }
            Region::InState(ring) => self.in_ring(ring, index),
        }
    }

    fn in_ring(&self, ring: Ring, index: usize) -> *mut u32 {
        let (page, row_start) = ring.locate(index, self.layer.pages.shape().head_bytes);
        self.in_page(self.span.table.state()[page], row_start)
    }

    #[inline(always)]
    fn in_page(&self, page: u32, row_start: usize) -> *mut u32 {
        let bytes = row_start + self.within_row.start..row_start + self.within_row.end;
        self.layer.pages.bytes(page, self.cache_head, bytes).cast()
    }
}
