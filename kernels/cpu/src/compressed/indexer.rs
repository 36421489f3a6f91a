//! Scores every entry's key for each row, and keeps the best.

use std::ops::Range;

use bulkhead_ops::{Scoring, Shortlist};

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

/// The entries that a row may choose from, in rising order.
#[derive(Clone, Copy)]
struct Candidates<'a> {
    count: usize,
    /// With the entries in each. Without them, every entry is a candidate.
    blocks: Option<(&'a [u32], usize)>,
}

impl Candidates<'_> {
    #[inline(always)]
    fn entry(self, index: usize) -> usize {
        self.blocks.map_or(index, |(blocks, size)| blocks[index / size] as usize * size + index % size)
    }
}

impl Selection {
    pub(super) fn make(
        &mut self,
        path: Path,
        pool: &Pool,
        rows: Rows,
        scoring: &Scoring<Tensor>,
        shortlist: Shortlist<Self>,
    ) {
        let (given, wanted) = match shortlist {
            Shortlist::None => (None, None),
            Shortlist::Use { blocks, block_entries } => (Some((blocks, block_entries)), None),
            Shortlist::Make { blocks, block_entries } => (None, Some((blocks, block_entries))),
        };
        let candidates = |row: usize| {
            let visible = (rows.batch.position(row) + 1) / scoring.keys.ratio;
            let blocks = given.map(|(blocks, size)| (&blocks.entries[row][..], size));
            let left_out = blocks.map_or(0, |(blocks, size)| (visible.div_ceil(size) - blocks.len()) * size);
            Candidates { count: visible - left_out, blocks }
        };
        let most = self.most;
        let wanted_blocks = wanted.as_ref().map(|(blocks, size)| (blocks.most, *size));
        let mut shortlists = Vec::new();
        self.entries.clear();
        for first in (0..scoring.queries.rows()).step_by(ROWS_AT_ONCE) {
            let own = first..scoring.queries.rows().min(first + ROWS_AT_ONCE);
            let parts = |row| (0..candidates(row).count).step_by(TASK_KEYS).map(move |first| (row, first));
            let tasks: Vec<_> = own.clone().filter(|row| candidates(*row).count > most).flat_map(parts).collect();
            let ranks = pool.map(tasks.clone(), |(row, first)| {
                let candidates = candidates(row);
                path.run(Score { rows, row, scoring, candidates, part: first..candidates.count.min(first + TASK_KEYS) })
            });
            let picks = pool.map(own.collect(), |row| {
                let start_of = |row| tasks.partition_point(|task| task.0 < row);
                let ranks = ranks[start_of(row)..start_of(row + 1)].concat();
                let count = candidates(row).count;
                let blocks =
                    wanted_blocks.map(|(most, size)| best(block_ranks(&ranks, size), count.div_ceil(size), most));
                (best(ranks, count, most), blocks)
            });
            for (entries, blocks) in picks {
                self.entries.push(entries);
                shortlists.extend(blocks);
            }
        }
        if let Some((blocks, _)) = wanted {
            blocks.entries = shortlists;
        }
    }
}

/// Of `count` things, which need no ranks if all of them fit.
fn best(mut ranks: Vec<u64>, count: usize, most: usize) -> Vec<u32> {
    if ranks.is_empty() {
        return (0..count as u32).collect();
    }
    if ranks.len() > most {
        ranks.select_nth_unstable(most);
    }
    let mut best = Vec::from_iter(ranks.iter().take(most).map(|rank| *rank as u32));
    best.sort_unstable();
    best
}

/// A block ranks as its best entry does, and the newest comes first.
fn block_ranks(ranks: &[u64], size: usize) -> Vec<u64> {
    let newest = ranks.len().saturating_sub(1) / size;
    let of_block = |(block, own): (usize, &[u64])| {
        let level = if block == newest { 0 } else { own.iter().fold(u64::MAX, |least, rank| least.min(rank >> 32)) };
        level << 32 | block as u64
    };
    ranks.chunks(size).enumerate().map(of_block).collect()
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
    scoring: &'a Scoring<'a, Tensor>,
    candidates: Candidates<'a>,
    part: Range<usize>,
}

impl Kernel for Score<'_> {
    type Output = Vec<u64>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<u64> {
        let Self { rows, row, scoring: &Scoring { queries, weights, keys }, candidates, part } = self;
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
            for (index, key) in (first..part.end).zip(tile.chunks_exact_mut(size)) {
                // SAFETY: entries are written only by earlier operations.
                unsafe { rows.entry(span, keys, candidates.entry(index)).read(key) };
            }
            let mut scores = [simd.splat(0.0); TILE];
            for (panel, weights) in panels.chunks_exact(size).zip(&panel_weights) {
                let mut products = [[0.0; LANES]; TILE];
                add_products(simd, &tile, (size, 1), panel, &mut products);
                for (score, product) in scores.iter_mut().zip(&products) {
                    *score = simd.mul_add(simd.max(simd.load(product), simd.splat(0.0)), simd.load(weights), *score);
                }
            }
            for (index, score) in (first..part.end).zip(scores) {
                ranks.push(rank(sum_lanes(simd, score), candidates.entry(index)));
            }
        }
        ranks
    }
}
