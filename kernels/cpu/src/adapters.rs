//! Adds each row's low-rank update to a product. A few rows that share an adapter read its weights once, in the order of
//! their addresses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use bulkhead_ops::{AdaptedRows, Adapters, Gating, Halt, LowRank, LowRankPanel};
use memmap2::MmapMut;

use crate::simd::math::{gated, sum_lanes};
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::{Split, Vector, Vectors};
use crate::{Cpu, Tensor};

const FETCH_AHEAD_LINES: usize = 32;
const ROWS_PER_TASK: usize = 16;

/// Sixteen pairs of bf16.
type Line = [u32; LANES];

pub struct Adapter {
    /// Every product's lines, in the order of their use, on huge pages.
    memory: MmapMut,
    updates: Vec<Update>,
}

/// One product's part of an adapter.
struct Update {
    /// The way down, and then the way up. A line of the first has 32 inputs, each paired with the one 16 further on.
    lines: Range<usize>,
    lines_in_a_row: usize,
    scales: Vec<f32>,
    panels: Vec<LowRankPanel>,
}

impl Update {
    fn append(LowRank { down, scales, panels, up }: &LowRank, all: &mut Vec<Line>) -> Self {
        let inputs = (down.len() / scales.len().max(1)).max(1);
        let pair = |first: u16, second: u16| u32::from(first) | u32::from(second) << 16;
        let line_down = |weights: &[u16]| {
            let weight = |input| weights.get(input).copied().unwrap_or(0);
            std::array::from_fn(|lane| pair(weight(lane), weight(LANES + lane)))
        };
        let line_up = |weights: &[[u16; 2]; LANES]| weights.map(|[first, second]| pair(first, second));
        let lines = down.chunks(inputs).flat_map(|row| row.chunks(2 * LANES).map(line_down));
        let start = all.len();
        all.extend(lines.chain(up.as_chunks().0.iter().map(line_up)));
        Self {
            lines: start..all.len(),
            lines_in_a_row: inputs.div_ceil(2 * LANES),
            scales: scales.clone(),
            panels: panels.clone(),
        }
    }
}

#[derive(Clone, Copy)]
struct AddToRows<'a> {
    x: &'a Tensor,
    rows: &'a [usize],
    update: &'a Update,
    lines: &'a [Line],
    out: Split<'a>,
}

#[inline(always)]
fn widen<S: Simd>(simd: S, line: &Line) -> [S::Floats; 2] {
    simd.prefetch(std::ptr::from_ref(line).wrapping_add(FETCH_AHEAD_LINES).cast());
    // SAFETY: a line has 16 words.
    unsafe { [simd.widen::<false>(line.as_ptr()), simd.widen::<true>(line.as_ptr())] }
}

#[derive(Default)]
struct Scratch {
    inputs: Vectors,
    /// For each pair of hidden values, each row's.
    hidden: Vec<[f32; 2]>,
}

impl Kernel for AddToRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        self.lines.iter().take(FETCH_AHEAD_LINES).for_each(|line| simd.prefetch(line.as_ptr().cast()));
        let (mut scratch, mut rows) = (SCRATCH.take(), self.rows);
        while let Some(&row) = rows.first() {
            let done = match *rows {
                [a, b, c, d, ..] if S::WIDE => self.add(simd, [a, b, c, d], &mut scratch),
                [a, b, ..] if S::WIDE => self.add(simd, [a, b], &mut scratch),
                _ => self.add(simd, [row], &mut scratch),
            };
            rows = &rows[done..];
        }
        SCRATCH.set(scratch);
    }
}

impl AddToRows<'_> {
    /// A row's sums are the same for any `ROWS`, which it returns.
    #[inline(always)]
    fn add<S: Simd, const ROWS: usize>(&self, simd: S, rows: [usize; ROWS], scratch: &mut Scratch) -> usize {
        let Update { lines_in_a_row, scales, panels, .. } = self.update;
        let (down, mut up) = self.lines.split_at(scales.len() * lines_in_a_row);
        scratch.inputs.grow_to(ROWS * 2 * lines_in_a_row);
        for (row, own) in rows.into_iter().zip(scratch.inputs.chunks_mut(2 * lines_in_a_row)) {
            let (values, padding) = own.as_flattened_mut().split_at_mut(self.x.columns());
            self.x.copy_values(row, values);
            padding.fill(0.0);
        }
        let inputs: [&[[Vector; 2]]; ROWS] =
            std::array::from_fn(|row| &scratch.inputs.as_chunks().0[row * lines_in_a_row..][..*lines_in_a_row]);
        scratch.hidden.clear();
        for (two_rows, scales) in down.chunks_exact(2 * lines_in_a_row).zip(scales.as_chunks::<2>().0) {
            let (first, second) = two_rows.split_at(*lines_in_a_row);
            let mut sums = [[[simd.splat(0.0); 2]; 2]; ROWS];
            for (index, (first, second)) in first.iter().zip(second).enumerate() {
                let weights = [widen(simd, first), widen(simd, second)];
                for (sums, x) in sums.iter_mut().zip(inputs) {
                    let x = [simd.load(&x[index][0]), simd.load(&x[index][1])];
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        *sums = [simd.mul_add(x[0], weights[0], sums[0]), simd.mul_add(x[1], weights[1], sums[1])];
                    }
                }
            }
            for [first, second] in sums {
                let sums = [simd.add(first[0], first[1]), simd.add(second[0], second[1])];
                scratch.hidden.push([scales[0] * sum_lanes(simd, sums[0]), scales[1] * sum_lanes(simd, sums[1])]);
            }
        }
        let hidden = scratch.hidden.as_chunks::<ROWS>().0;
        for LowRankPanel { column, pairs } in panels {
            let own = up.split_off(..pairs.len()).expect("each panel has its lines");
            let mut sums = [[simd.splat(0.0); 2]; ROWS];
            for (values, line) in hidden[pairs.clone()].iter().zip(own) {
                let weights = widen(simd, line);
                for (sums, values) in sums.iter_mut().zip(values) {
                    sums[0] = simd.mul_add(simd.splat(values[0]), weights[0], sums[0]);
                    sums[1] = simd.mul_add(simd.splat(values[1]), weights[1], sums[1]);
                }
            }
            for (row, sums) in rows.into_iter().zip(sums) {
                // SAFETY: each row belongs to one task.
                let out = unsafe { &mut self.out.part(row, column / LANES..column / LANES + 1)[0] };
                *out = simd.store(simd.add(simd.load(out), simd.add(sums[0], sums[1])));
            }
        }
        ROWS
    }
}

struct GateRow<'a> {
    products: &'a [Vector],
    gating: Gating,
    row: usize,
    column: usize,
    out: Split<'a>,
}

impl Kernel for GateRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (index, [gate, up]) in (self.column / LANES..).zip(self.products.as_chunks().0) {
            let values = gated(simd, simd.load(gate), simd.load(up), self.gating);
            // SAFETY: each row belongs to one task.
            unsafe { self.out.write(simd, self.row, index, values) };
        }
    }
}

impl Adapters for Cpu {
    type Adapter = Adapter;

    fn load_adapter(&self, products: &[LowRank]) -> io::Result<Adapter> {
        let mut lines = Vec::new();
        let updates = products.iter().map(|product| Update::append(product, &mut lines)).collect();
        let bytes: &[u8] = bytemuck::cast_slice(&lines);
        let mut memory = MmapMut::map_anon(bytes.len().max(size_of::<Line>()))?;
        bulkhead_platform::prefer_huge_pages(&memory);
        memory[..bytes.len()].copy_from_slice(bytes);
        Ok(Adapter { memory, updates })
    }

    fn assign_adapters(&self, _: &[AdaptedRows<Rc<Adapter>>]) -> Result<(), Halt> {
        Ok(())
    }

    fn add_low_rank(
        &self,
        x: &Tensor,
        all: &[AdaptedRows<Rc<Adapter>>],
        product: usize,
        is_only_wanted: bool,
        out: &mut Tensor,
    ) {
        let mut by_adapter = BTreeMap::<_, (&Adapter, Vec<usize>)>::new();
        for own in all.iter().filter(|own| !own.adapter.updates[product].panels.is_empty()) {
            let (_, rows) = by_adapter.entry(Rc::as_ptr(&own.adapter)).or_insert((&own.adapter, Vec::new()));
            rows.extend(if is_only_wanted { &own.wanted } else { &own.rows }.clone());
        }
        let (path, out, mut tasks) = (self.path, out.split(), Vec::new());
        for (Adapter { memory, updates }, rows) in by_adapter.values() {
            let update = &updates[product];
            let lines = &bytemuck::cast_slice(memory)[update.lines.clone()];
            tasks.extend(rows.chunks(ROWS_PER_TASK).map(|rows| AddToRows { x, rows, update, lines, out }));
        }
        self.pool.run(tasks.len(), &|task| path.run(tasks[task]));
    }

    fn gate(&self, products: &Tensor, gating: Gating, column: usize, out: &mut Tensor) {
        let out = self.for_products(out);
        out.set_rows(products.rows());
        let (path, out) = (self.path, out.split());
        let gate_row = |row| path.run(GateRow { products: products.row_vectors(row), gating, row, column, out });
        self.pool.run(products.rows(), &gate_row);
    }
}
