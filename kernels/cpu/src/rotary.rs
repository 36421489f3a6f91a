//! Rotary position embedding, fused with the write of keys and values to their pages.

use std::ops::Range;

use bulkhead_ops::{Batch, Heads, PAGE_TOKENS, Rotation, Span};

use crate::pages::KvPages;
use crate::pool::Pool;
use crate::simd::math::{bf16_pair, round_to_bf16, to_bf16};
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor};

/// A batch, cut into pieces, with its angles worked out.
pub struct Prepared {
    pub(crate) spans: Vec<Span>,
    pub(crate) pieces: Vec<Piece>,
    /// For each row: the cosines, then the sines.
    angles: Vec<f32>,
}

/// The rows of one span that fall in one page.
pub(crate) struct Piece {
    pub span: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
}

impl Piece {
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.positions.len()
    }
}

impl Prepared {
    pub(crate) fn new(batch: &Batch, Rotation { frequencies, magnitude }: &Rotation) -> Self {
        let mut pieces = Vec::new();
        let mut angles = Vec::new();
        let mut row = 0;
        for (index, span) in batch.spans.iter().enumerate() {
            let mut start = span.positions.start;
            while start < span.positions.end {
                let end = (start + 1).next_multiple_of(PAGE_TOKENS).min(span.positions.end);
                pieces.push(Piece { span: index, first_row: row, positions: start..end });
                row += end - start;
                start = end;
            }
            for position in span.positions.clone() {
                // The angle is rounded to f32 as it was in training. Its sine is taken in f64 so that rounding
                // hides any difference between one maths library and another.
                let angles_here = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
                angles.extend(angles_here.clone().map(|angle| angle.cos() as f32 * magnitude));
                angles.extend(angles_here.map(|angle| angle.sin() as f32 * magnitude));
            }
        }
        Self { spans: batch.spans.clone(), pieces, angles }
    }
}

/// One layer's view of a step.
#[derive(Clone, Copy)]
pub(crate) struct LayerCache<'a> {
    pub pages: &'a KvPages,
    pub heads: &'a Heads,
    pub layer: usize,
    pub prepared: &'a Prepared,
}

impl LayerCache<'_> {
    /// The position up to which the piece's first token sees. No other token of it sees less.
    pub fn seen_by_all(&self, piece: &Piece) -> usize {
        if self.heads.is_causal { piece.positions.start + 1 } else { self.prepared.spans[piece.span].positions.end }
    }

    pub fn seen_by_any(&self, piece: &Piece) -> usize {
        self.seen_by_all(piece).max(piece.positions.end)
    }
}

pub(crate) fn rotate_and_cache(path: Path, pool: &Pool, cache: LayerCache, qkv: &mut Tensor) {
    assert_eq!(cache.heads.size, cache.pages.shape().head_size, "the heads do not fit the cache");
    let qkv = qkv.split();
    let pieces = &cache.prepared.pieces;
    pool.run(pieces.len(), &|index| path.run(Task { cache, piece: &pieces[index], qkv }));
}

struct Task<'a> {
    cache: LayerCache<'a>,
    piece: &'a Piece,
    qkv: Split<'a>,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let LayerCache { pages, heads, layer, prepared } = self.cache;
        let size = heads.size;
        let kv_heads = heads.kv().len();
        let terms = pages.shape().precision.bf16_terms();
        let words = 2 * pages.panel_words();
        let page = prepared.spans[self.piece.span].table.pages()[self.piece.positions.start / PAGE_TOKENS];
        for (row, position) in self.piece.rows().zip(self.piece.positions.clone()) {
            // SAFETY: each row is in one piece.
            let qkv = unsafe { self.qkv.part(row, 0..heads.qkv_columns() / LANES) }.as_flattened_mut();
            let (rotated, values) = qkv.split_at_mut((heads.query.len() + kv_heads) * size);
            for head in rotated.chunks_exact_mut(size) {
                rotate(head, &prepared.angles[row * size..][..size]);
            }
            let keys = &mut rotated[heads.query.len() * size..];
            for (head, (key, value)) in keys.chunks_exact_mut(size).zip(values.chunks_exact_mut(size)).enumerate() {
                // SAFETY: `keys` checked the bounds. A page that a step writes belongs to one sequence, and so to
                // one piece.
                let panels = unsafe { std::slice::from_raw_parts_mut(pages.keys(page, head, layer), terms * words) };
                for (term, panels) in panels.chunks_exact_mut(words).enumerate() {
                    if term > 0 {
                        key.iter_mut().chain(&mut *value).for_each(|rest| *rest -= round_to_bf16(*rest));
                    }
                    store(key, value, position % PAGE_TOKENS, panels);
                }
            }
        }
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(head.len() / 2);
    let (first, second) = head.split_at_mut(head.len() / 2);
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

#[inline(always)]
fn store(key: &[f32], value: &[f32], slot: usize, panels: &mut [u32]) {
    let (keys, values) = panels.split_at_mut(panels.len() / 2);
    for (line, &[first, second]) in keys.chunks_exact_mut(LANES).zip(key.as_chunks().0) {
        line[slot] = bf16_pair(first, second);
    }
    for (panel, value) in values.chunks_exact_mut(PAGE_TOKENS / 2 * LANES).zip(value.chunks_exact(LANES)) {
        for (word, &value) in panel[slot / 2 * LANES..][..LANES].iter_mut().zip(value) {
            // The first token of a pair zeroes the second. Attention multiplies that half by 0, and whatever the
            // page's last owner left there might not be finite.
            *word = if slot.is_multiple_of(2) { to_bf16(value) } else { *word & 0xffff | to_bf16(value) << 16 };
        }
    }
}
