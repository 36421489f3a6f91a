//! Scores every entry's key for each row, and keeps the best.

use std::ops::Range;

use bulkhead_ops::Entries;

use super::product::{TILE, add_products, transpose};
use super::rows::Rows;
use crate::pool::Pool;
use crate::simd::math::sum_lanes;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::Tensor;

/// Rows are scored this many at a time, which bounds the memory for their scores.
const ROWS_AT_ONCE: usize = 16;
const TASK_KEYS: usize = 1024;

pub struct Selection {
    pub(super) most: usize,
    /// Each row's, in rising order.
    pub(super) entries: Vec<Vec<u32>>,
}

impl Selection {
    pub(super) fn make(
        &mut self,
        path: Path,
        pool: &Pool,
        rows: Rows,
        queries: &Tensor,
        weights: &Tensor,
        keys: Entries,
    ) {
        let most = self.most;
        let visible = |row| (rows.batch.position(row) + 1) / keys.ratio;
        self.entries.clear();
        for first in (0..queries.rows()).step_by(ROWS_AT_ONCE) {
            let own = first..queries.rows().min(first + ROWS_AT_ONCE);
            let parts = |row| (0..visible(row)).step_by(TASK_KEYS).map(move |first| (row, first));
            let tasks: Vec<_> = own.clone().filter(|row| visible(*row) > most).flat_map(parts).collect();
            let ranks = pool.map(tasks.clone(), |(row, first)| {
                path.run(Score { rows, row, queries, weights, keys, part: first..visible(row).min(first + TASK_KEYS) })
            });
            self.entries.extend(pool.map(own.collect(), |row| {
                if visible(row) <= most {
                    return (0..visible(row) as u32).collect();
                }
                let start_of = |row| tasks.partition_point(|task| task.0 < row);
                let mut ranks = ranks[start_of(row)..start_of(row + 1)].concat();
                let mut best: Vec<_> = ranks.select_nth_unstable(most).0.iter().map(|rank| *rank as u32).collect();
                best.sort_unstable();
                best
            }));
        }
    }
}

/// Lower for a better score, and then for an earlier entry, whose number is its lower half.
#[inline(always)]
fn rank(score: f32, entry: usize) -> u64 {
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 0 { i32::MAX as u32 - bits } else { bits }) << 32 | entry as u64
}

struct Score<'a> {
    rows: Rows<'a>,
    row: usize,
    queries: &'a Tensor,
    weights: &'a Tensor,
    keys: Entries,
    part: Range<usize>,
}

impl Kernel for Score<'_> {
    type Output = Vec<u64>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<u64> {
        let Self { rows, row, queries, weights, keys, part } = self;
        let size = keys.size;
        let heads = weights.columns();
        let span = rows.batch.span_of(row);
        let mut panels = Vec::new();
        let mut panel_weights = Vec::new();
        for first in (0..heads).step_by(LANES) {
            transpose(queries.row(row), first..heads.min(first + LANES), size, &mut panels);
            transpose(weights.row(row), first..heads.min(first + LANES), 1, &mut panel_weights);
        }

        let mut ranks = Vec::with_capacity(part.len());
        let mut tile = vec![0.0; TILE * size];
        for first in part.clone().step_by(TILE) {
            for (entry, key) in (first..part.end).zip(tile.chunks_exact_mut(size)) {
                // SAFETY: entries are written only by `compress`, which is over.
                unsafe { rows.entry(span, keys, entry).read(key) };
            }
            let mut scores = [simd.splat(0.0); TILE];
            for (panel, weights) in panels.chunks_exact(size).zip(&panel_weights) {
                let mut products = [[0.0; LANES]; TILE];
                add_products(simd, &tile, (size, 1), panel, &mut products);
                for (score, product) in scores.iter_mut().zip(&products) {
                    *score = simd.mul_add(simd.max(simd.load(product), simd.splat(0.0)), simd.load(weights), *score);
                }
            }
            for (entry, score) in (first..part.end).zip(scores) {
                ranks.push(rank(sum_lanes(simd, score), entry));
            }
        }
        ranks
    }
}
