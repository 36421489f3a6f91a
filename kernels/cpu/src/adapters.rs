//! Adds each row's low-rank update to a product. A row reads its adapter's weights once, in the order of their addresses.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use bulkhead_ops::{AdaptedRows, Adapters, Gating, Halt, LowRank, LowRankPanel};

use crate::simd::math::{gated, sum_lanes};
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::{Aligned, Split, Vector};
use crate::{Cpu, Tensor};

const FETCH_AHEAD_LINES: usize = 32;

/// Sixteen pairs of bf16.
type Line = Aligned<[u32; LANES]>;

/// One product's part of an adapter.
pub struct Update {
    /// The way down, and then the way up. A line of the first has 32 inputs, each paired with the one 16 further on.
    lines: Vec<Line>,
    lines_in_a_row: usize,
    scales: Vec<f32>,
    panels: Vec<LowRankPanel>,
}

impl Update {
    fn new(LowRank { down, scales, panels, up }: &LowRank) -> Self {
        let inputs = (down.len() / scales.len().max(1)).max(1);
        let pair = |first: u16, second: u16| u32::from(first) | u32::from(second) << 16;
        let line_down = |weights: &[u16]| {
            let weight = |input| weights.get(input).copied().unwrap_or(0);
            Aligned(std::array::from_fn(|lane| pair(weight(lane), weight(LANES + lane))))
        };
        let line_up = |weights: &[[u16; 2]; LANES]| Aligned(weights.map(|[first, second]| pair(first, second)));
        let lines = down.chunks(inputs).flat_map(|row| row.chunks(2 * LANES).map(line_down));
        Self {
            lines: lines.chain(up.as_chunks().0.iter().map(line_up)).collect(),
            lines_in_a_row: inputs.div_ceil(2 * LANES),
            scales: scales.clone(),
            panels: panels.clone(),
        }
    }
}

struct AddToRow<'a> {
    x: &'a Tensor,
    row: usize,
    update: &'a Update,
    out: Split<'a>,
}

#[inline(always)]
fn widen<S: Simd>(simd: S, line: &Line) -> [S::Floats; 2] {
    simd.prefetch(std::ptr::from_ref(line).wrapping_add(FETCH_AHEAD_LINES).cast());
    // SAFETY: a line has 16 words.
    unsafe { [simd.widen::<false>(line.0.as_ptr()), simd.widen::<true>(line.0.as_ptr())] }
}

impl Kernel for AddToRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        thread_local!(static SCRATCH: RefCell<(Vec<f32>, Vec<[f32; 2]>)> = RefCell::default());
        let Update { lines, lines_in_a_row, scales, panels } = self.update;
        let (mut inputs, mut hidden) = SCRATCH.take();
        inputs.clear();
        inputs.extend_from_slice(&self.x.values(self.row, 0..self.x.columns()));
        inputs.resize(lines_in_a_row * 2 * LANES, 0.0);
        let halves: &[[Vector; 2]] = bytemuck::cast_slice(&inputs);
        let (down, mut up) = lines.split_at(scales.len() * lines_in_a_row);
        hidden.clear();
        for (two_rows, scales) in down.chunks_exact(2 * lines_in_a_row).zip(scales.as_chunks::<2>().0) {
            let (first, second) = two_rows.split_at(*lines_in_a_row);
            let mut sums = [[simd.splat(0.0); 2]; 2];
            for ((x, first), second) in halves.iter().zip(first).zip(second) {
                for (sums, line) in sums.iter_mut().zip([first, second]) {
                    let weights = widen(simd, line);
                    sums[0] = simd.mul_add(simd.load(&x[0]), weights[0], sums[0]);
                    sums[1] = simd.mul_add(simd.load(&x[1]), weights[1], sums[1]);
                }
            }
            hidden.push([
                scales[0] * sum_lanes(simd, simd.add(sums[0][0], sums[0][1])),
                scales[1] * sum_lanes(simd, simd.add(sums[1][0], sums[1][1])),
            ]);
        }
        for LowRankPanel { column, pairs } in panels {
            let own = up.split_off(..pairs.len()).expect("each panel has its lines");
            let mut sums = [simd.splat(0.0); 2];
            for (values, line) in hidden[pairs.clone()].iter().zip(own) {
                let weights = widen(simd, line);
                sums[0] = simd.mul_add(simd.splat(values[0]), weights[0], sums[0]);
                sums[1] = simd.mul_add(simd.splat(values[1]), weights[1], sums[1]);
            }
            // SAFETY: each row belongs to one task.
            let out = unsafe { &mut self.out.part(self.row, column / LANES..column / LANES + 1)[0] };
            *out = simd.store(simd.add(simd.load(out), simd.add(sums[0], sums[1])));
        }
        SCRATCH.set((inputs, hidden));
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
    type Adapter = Vec<Update>;

    fn load_adapter(&self, products: &[LowRank]) -> io::Result<Vec<Update>> {
        Ok(products.iter().map(Update::new).collect())
    }

    fn assign_adapters(&self, _: &[AdaptedRows<Rc<Vec<Update>>>]) -> Result<(), Halt> {
        Ok(())
    }

    fn add_low_rank(
        &self,
        x: &Tensor,
        all: &[AdaptedRows<Rc<Vec<Update>>>],
        product: usize,
        is_only_wanted: bool,
        out: &mut Tensor,
    ) {
        let mut rows = Vec::new();
        for own in all.iter().filter(|own| !own.adapter[product].panels.is_empty()) {
            let range = if is_only_wanted { &own.wanted } else { &own.rows };
            rows.extend(range.clone().map(|row| (row, &own.adapter[product])));
        }
        let (path, out) = (self.path, out.split());
        self.pool.run(rows.len(), &|task| path.run(AddToRow { x, row: rows[task].0, update: rows[task].1, out }));
    }

    fn gate(&self, products: &Tensor, gating: Gating, column: usize, out: &mut Tensor) {
        let out = self.for_products(out);
        out.set_rows(products.rows());
        let (path, out) = (self.path, out.split());
        let gate_row = |row| path.run(GateRow { products: products.row_vectors(row), gating, row, column, out });
        self.pool.run(products.rows(), &gate_row);
    }
}
