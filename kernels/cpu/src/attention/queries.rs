//! A job's queries, and what each has gathered from the blocks so far.

use std::ops::Range;

use super::block::{Block, Keys, Values};
use super::cache::{LayerCache, Piece};
use super::{BLOCK_SUBPAGES, BLOCK_TOKENS};
use crate::simd::MAX_ROWS;
use crate::simd::math::{exp2, exponentiate, exponentiate_to_pairs, max_of, round_row};
use crate::simd::{LANES, Simd};
use crate::tensor::{Aligned, Tensor, Vector, Vectors};
use crate::tile::Product;

/// Below any score, but finite, so that a block that is wholly before a query's window weighs nothing and is not NaN.
const NO_SCORE: f32 = -1e30;

/// They are its tokens' query heads, token after token.
#[derive(Default)]
pub struct Queries {
    width: usize,
    vectors: Vectors,
    /// The positions that each sees.
    seen: Vec<Range<usize>>,
    so_far: Vec<Softmax>,
    /// Each one's weighted sum of values so far, relative to its largest score.
    sums: Vectors,
    /// The rest is for one tile and one block. These are the scores, and then the weights.
    scores: Aligned<[[Vector; BLOCK_SUBPAGES]; MAX_ROWS]>,
    in_block: [Softmax; MAX_ROWS],
    block_sums: Vectors,
}

#[derive(Clone, Copy, Default)]
struct Softmax {
    largest_score: f32,
    total_weight: f32,
}

/// For each query of a tile: its sums for one block, and then a vector for its [`Softmax`].
type Kept<'a> = [&'a mut [Vector]; MAX_ROWS];

impl Queries {
    /// `heads` are the vectors of each of the piece's rows.
    #[inline(always)]
    pub fn begin<S: Simd>(
        &mut self,
        simd: S,
        qkv: &Tensor,
        (piece, cache): (&Piece, LayerCache),
        heads: Range<usize>,
        width: usize,
    ) {
        let length = piece.positions.len() * heads.len();
        self.width = width;
        self.vectors.grow_to(length);
        self.sums.grow_to(length);
        self.sums[..length].fill([0.0; LANES]);
        self.block_sums.grow_to(MAX_ROWS * width);
        self.seen.clear();
        for (row, position) in piece.rows().zip(piece.positions.clone()) {
            for query in qkv.row_vectors(row)[heads.clone()].chunks_exact(width) {
                let own = &mut self.vectors[self.seen.len() * width..][..width];
                if S::BF16_DOT {
                    round_row(simd, query, own)
                } else {
                    own.copy_from_slice(query)
                }
                self.seen.push(cache.heads.first_seen(position)..cache.end_seen_by_all(piece).max(position + 1));
            }
        }
        self.so_far.clear();
        self.so_far.resize(self.seen.len(), Softmax { largest_score: f32::NEG_INFINITY, total_weight: 0.0 });
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.seen.len()
    }

    #[inline(always)]
    fn scale(&self) -> f32 {
        std::f32::consts::LOG2_E / ((self.width * LANES) as f32).sqrt()
    }

    /// Takes a softmax over one block. A piece lies in one subpage, so every query of the `tile` sees at least one
    /// token of the block's last subpage.
    #[inline(always)]
    pub fn weigh<S: Simd>(&mut self, simd: S, block: &mut Block, tile: Range<usize>, pass: (usize, usize)) {
        block.tokens = self.seen[tile.end - 1].end.min(block.end) - block.start;
        let width = self.width;
        let subpages = block.subpages();
        let scale = self.scale();
        let scoring = Product {
            x: self.vectors[tile.start * width..tile.end * width].as_ptr().cast(),
            x_stride: block.size,
            rows: tile.len(),
            panels: Keys(block, 0),
            out: self.scores.0.as_mut_ptr().cast(),
            out_stride: BLOCK_SUBPAGES,
            pass,
            continues: false,
        };
        for term in 0..block.terms {
            // SAFETY: each query has an input for every line of a key panel, and `scores` has room for a whole block.
            unsafe { Product { panels: Keys(block, term), continues: term > 0, ..scoring }.compute(simd, 0..subpages) };
        }

        // In a loop of their own, so that the queries' waits for them overlap.
        for (index, seen) in self.seen[tile.clone()].iter().enumerate() {
            let scores = &mut self.scores.0[index][..subpages];
            if let Some(future) = scores.as_flattened_mut().get_mut(seen.end - block.start..) {
                future.fill(f32::NEG_INFINITY);
            }
            scores.as_flattened_mut()[..seen.start.saturating_sub(block.start).min(block.tokens)]
                .fill(f32::NEG_INFINITY);
            self.in_block[index].largest_score = max_of(simd, scores).max(NO_SCORE);
        }
        for (scores, softmax) in self.scores.0.iter_mut().zip(&mut self.in_block[..tile.len()]) {
            softmax.total_weight = match S::BF16_DOT {
                true => exponentiate_to_pairs(simd, &mut scores[..subpages], softmax.largest_score, scale),
                false => exponentiate(simd, &mut scores[..subpages], softmax.largest_score, scale),
            };
        }

        let mixing = Product {
            x: self.scores.0.as_ptr().cast(),
            x_stride: BLOCK_TOKENS,
            rows: tile.len(),
            panels: Values(block, 0),
            out: self.block_sums.as_mut_ptr(),
            out_stride: width,
            pass,
            continues: false,
        };
        for term in 0..block.terms {
            // SAFETY: each query has a weight for every token of the block's subpages, and `block_sums` has room for a
            // tile.
            unsafe { Product { panels: Values(block, term), continues: term > 0, ..mixing }.compute(simd, 0..width) };
        }
    }

    /// Adds the block that was last weighed or restored to those before it.
    #[inline(always)]
    pub fn merge<S: Simd>(&mut self, simd: S, tile: Range<usize>) {
        let width = self.width;
        let scale = self.scale();
        // Lane `i` will rescale query `i`'s sums so far, and lane `LANES / 2 + i` its sums for this block.
        let mut exponents = [0.0; LANES];
        for (index, (so_far, in_block)) in self.so_far[tile.clone()].iter_mut().zip(self.in_block).enumerate() {
            let largest = so_far.largest_score.max(in_block.largest_score);
            exponents[index] = (so_far.largest_score - largest) * scale;
            exponents[LANES / 2 + index] = (in_block.largest_score - largest) * scale;
            so_far.largest_score = largest;
        }
        let factors = simd.store(exp2(simd, simd.load(&exponents)));
        for (index, query) in tile.enumerate() {
            let old = factors[index];
            let new = factors[LANES / 2 + index];
            let total = &mut self.so_far[query].total_weight;
            *total = *total * old + self.in_block[index].total_weight * new;
            for (sum, added) in self.sums[query * width..][..width].iter_mut().zip(&self.block_sums[index * width..]) {
                let kept = simd.mul(simd.load(sum), simd.splat(old));
                *sum = simd.store(simd.mul_add(simd.load(added), simd.splat(new), kept));
            }
        }
    }

    #[inline(always)]
    pub fn save(&self, kept: Kept) {
        for (index, row) in kept.into_iter().enumerate() {
            let Some((last, sums)) = row.split_last_mut() else { break };
            sums.copy_from_slice(&self.block_sums[index * self.width..][..self.width]);
            last[0] = self.in_block[index].largest_score;
            last[1] = self.in_block[index].total_weight;
        }
    }

    #[inline(always)]
    pub fn restore(&mut self, kept: &Kept) {
        for (index, row) in kept.iter().enumerate() {
            let Some((last, sums)) = row.split_last() else { break };
            self.block_sums[index * self.width..][..self.width].copy_from_slice(sums);
            self.in_block[index] = Softmax { largest_score: last[0], total_weight: last[1] };
        }
    }

    /// Once the query's blocks are all merged.
    #[inline(always)]
    pub fn add_sink<S: Simd>(&mut self, simd: S, query: usize, sink: f32) {
        let exponent = sink * std::f32::consts::LOG2_E - self.so_far[query].largest_score * self.scale();
        self.so_far[query].total_weight += simd.store(exp2(simd, simd.splat(exponent.min(126.0))))[0];
    }

    #[inline(always)]
    pub fn result<S: Simd>(&self, simd: S, query: usize, vector: usize) -> S::Floats {
        simd.div(simd.load(&self.sums[query * self.width + vector]), simd.splat(self.so_far[query].total_weight))
    }
}
