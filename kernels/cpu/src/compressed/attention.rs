//! A row attends to its window and then to its entries, in blocks at fixed places of that list.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bulkhead_ops::{Context, Precision, Window};

use super::product::{TILE, add_products, transpose};
use super::rotary::Turn;
use super::rows::Rows;
use crate::Cpu;
use crate::pool::Pool;
use crate::simd::math::{exp2, round_to_bf16};
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor, Vector};

const BLOCK: usize = 2 * TILE;

pub(super) fn attend(path: Path, pool: &Pool, rows: Rows, queries: &Tensor, context: &Context<Cpu>, out: &mut Tensor) {
    out.set_rows(queries.rows());
    let out = out.split();
    let count = queries.columns() / context.size;
    thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
    pool.run(count.div_ceil(LANES) * rows.batch.rows(), &|task| {
        let row = task % rows.batch.rows();
        let first = task / rows.batch.rows() * LANES;
        let heads = first..count.min(first + LANES);
        SCRATCH.with_borrow_mut(|scratch| path.run(Task { rows, row, heads, queries, context, out, scratch }));
    });
    let Some(Window { latest, ring: window, .. }) = context.window else { return };
    pool.run(rows.batch.spans.len(), &|span| {
        for (offset, position) in rows.batch.spans[span].kept().enumerate().rev().take(window.rows) {
            // SAFETY: each state is one task's.
            unsafe { rows.in_ring(span, window, position).write(latest.row(rows.batch.first_rows[span] + offset)) };
        }
    });
}

#[derive(Default)]
struct Scratch {
    queries: Vec<Vector>,
    sums: Vec<Vector>,
    block: Vec<f32>,
}

struct Task<'a> {
    rows: Rows<'a>,
    row: usize,
    heads: Range<usize>,
    queries: &'a Tensor,
    context: &'a Context<'a, Cpu>,
    out: Split<'a>,
    scratch: &'a mut Scratch,
}

/// All that one row attends to.
struct List<'a> {
    rows: Rows<'a>,
    context: &'a Context<'a, Cpu>,
    span: usize,
    window: Range<usize>,
    selected: Option<&'a [u32]>,
    length: usize,
}

impl<'a> List<'a> {
    fn new(rows: Rows<'a>, row: usize, context: &'a Context<Cpu>) -> Self {
        let end = rows.batch.position(row) + 1;
        let window = context
            .window
            .as_ref()
            .map_or(0..0, |window| window.seen(end - 1, &rows.batch.spans[rows.batch.span_of(row)]));
        let selected = context.selection.map(|selection| &*selection.entries[row]);
        let entries = selected.map_or(context.entries.map_or(0, |entries| end / entries.ratio), <[_]>::len);
        Self { rows, context, span: rows.batch.span_of(row), length: window.len() + entries, window, selected }
    }

    #[inline(always)]
    fn read(&self, index: usize, out: &mut [f32]) {
        let Self { rows, context, span, .. } = *self;
        let stored = match (index.checked_sub(self.window.len()).zip(context.entries), &context.window) {
            (Some((index, entries)), _) => {
                rows.entry(span, entries, self.selected.map_or(index, |selected| selected[index] as usize))
            }
            (None, Some(Window { latest, ring, .. })) => {
                let position = self.window.start + index;
                if let Some(row) = rows.batch.row_at(span, position) {
                    // As it will come back from the window.
                    let is_rounded = ring.precision == Precision::Bf16;
                    for (out, value) in out.iter_mut().zip(latest.row(row)) {
                        *out = if is_rounded { round_to_bf16(*value) } else { *value };
                    }
                    return;
                }
                rows.in_ring(span, *ring, position)
            }
            (None, None) => unreachable!("the list has only the window and the entries"),
        };
        // SAFETY: the entries have been written, and the window will be only when every task is over.
        unsafe { stored.read(out) };
    }
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { rows, row, heads, context, scratch: Scratch { queries, sums, block }, .. } = self;
        let &Context { size, value_size, .. } = context;
        let list = List::new(rows, row, context);
        queries.clear();
        transpose(&self.queries.values(row, heads.start * size..heads.end * size), 0..heads.len(), size, queries);
        sums.clear();
        sums.resize(value_size, [0.0; LANES]);
        block.resize(BLOCK * size, 0.0);

        // With no sink, the one that stands in for it is too low to weigh anything.
        let mut sinks = [-1e30; LANES];
        if let Some(given) = context.sinks {
            sinks[..heads.len()].copy_from_slice(&given[heads.clone()]);
        }
        let mut largest = simd.mul(simd.load(&sinks), simd.splat(LOG2_E));
        let mut total = simd.splat(1.0);
        let scale = simd.splat(LOG2_E / context.score_divisor);
        for first in (0..list.length).step_by(BLOCK) {
            for (index, out) in (first..list.length).zip(block.chunks_exact_mut(size)) {
                list.read(index, out);
            }
            let mut scores = [[0.0; LANES]; BLOCK];
            add_products(simd, block, (size, 1), queries, &mut scores);
            let scores = &mut scores[..BLOCK.min(list.length - first)];
            let before = largest;
            for score in &*scores {
                largest = simd.max(simd.mul(simd.load(score), scale), largest);
            }
            let kept = exp2(simd, simd.sub(before, largest));
            total = simd.mul(total, kept);
            for score in &mut *scores {
                let weight = exp2(simd, simd.sub(simd.mul(simd.load(score), scale), largest));
                *score = simd.store(weight);
                total = simd.add(total, weight);
            }
            for sum in &mut *sums {
                *sum = simd.store(simd.mul(simd.load(sum), kept));
            }
            add_products(simd, block, (1, size), scores, sums);
        }

        let totals = simd.store(total);
        let turn = context.rotation.map(|rotation| Turn::new(rotation, rows.batch.position(row)).back());
        let width = value_size / LANES;
        for (lane, head) in heads.enumerate() {
            // SAFETY: each head of each row belongs to one task.
            let out = unsafe { self.out.part(row, head * width..(head + 1) * width) }.as_flattened_mut();
            out.iter_mut().zip(&*sums).for_each(|(out, sum)| *out = sum[lane] / totals[lane]);
            turn.iter().for_each(|turn| turn.apply(out));
        }
    }
}
