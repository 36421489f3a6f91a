//! One share of a product.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use bulkhead_ops::{Encoding, Output};

use super::division::{BLOCK_ROWS, MAX_STRIP, Share};
use crate::int8;
use crate::matrix::Matrix;
use crate::packed::{Line, Widen};
use crate::simd::math::{capped, gated};
use crate::simd::{Kernel, LANES, Path, Simd, prefers_one_stream};
use crate::simd::{LINE_BYTES, MAX_ROWS};
use crate::strip::Strip;
use crate::tensor::{Aligned, Split, Vector};
use crate::tile::{Product, row_tiles};

/// The most inputs that all rows take before any takes more, so that the strip stays in the second-level cache.
const CACHED_INPUTS: usize = 2048;
/// The inputs for which a strip of packed weights is widened at once.
const WIDENED_INPUTS: usize = 128;
/// Panels lie end to end, so this reaches into the next one.
const ONE_STREAM_FETCH_BYTES: usize = 8192;

pub struct Task<'a> {
    pub path: Path,
    /// From the share's first row on.
    pub inputs: &'a [u32],
    pub stride: usize,
    pub weights: &'a Matrix,
    pub share: Share,
    pub upcoming: usize,
    pub output: Output,
    pub out: Split<'a>,
}

type Products = [MaybeUninit<Vector>; MAX_STRIP];

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        thread_local!(static WIDENED: RefCell<Vec<Line>> = RefCell::default());
        let mut products = Aligned([[MaybeUninit::<Vector>::uninit(); MAX_STRIP]; BLOCK_ROWS]);
        let weights = self.weights;
        let Share { rows, panels, skipped_panels, .. } = &self.share;
        let first_panel = skipped_panels + panels.start;
        let all = weights.inputs();
        let at_once = match weights.encoding() {
            Encoding::Bf16 if rows.len() > MAX_ROWS => all.div_ceil(all.div_ceil(CACHED_INPUTS)).next_multiple_of(2),
            Encoding::Bf16 | Encoding::Int8 => all,
            _ => WIDENED_INPUTS,
        };
        let is_packed = weights.encoding().is_packed();
        let mut widened = if is_packed { WIDENED.take() } else { Vec::new() };
        for inputs in (0..all).step_by(at_once).map(|first| first..all.min(first + at_once)) {
            let strip = match weights.encoding() {
                Encoding::Bf16 => weights.strip(first_panel).narrowed(inputs.start / 2..inputs.end / 2),
                Encoding::Int8 => weights.strip(first_panel),
                encoding => {
                    widened.resize(1 + MAX_STRIP * WIDENED_INPUTS / 2, Line::default());
                    let outs = widened[1..].chunks_exact_mut(inputs.len() / 2);
                    for (panel, out) in (first_panel..first_panel + panels.len()).zip(outs) {
                        simd.enter(Widen { encoding, slabs: weights.slabs(panel, &inputs), out });
                    }
                    Strip::of_widened(&widened, inputs.len() / 2)
                }
            };
            let upcoming = match rows.len() {
                _ if is_packed => strip.address(),
                _ if self.reads_one_stream() => strip.address() + ONE_STREAM_FETCH_BYTES,
                1 => strip.address() + S::LONE_ROW_FETCH_BYTES,
                _ if inputs.end < all => strip.address() + inputs.len() / 2 * LINE_BYTES,
                _ => self.upcoming,
            };
            self.multiply(simd, strip.fetching(upcoming), inputs, &mut products.0[..rows.len()]);
        }
        if is_packed {
            WIDENED.set(widened);
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn reads_one_stream(&self) -> bool {
        self.share.rows.len() == 1 && !self.weights.encoding().is_packed() && prefers_one_stream()
    }

    /// `strip` has these `inputs` of the share's panels. The products of the inputs before them must be made already.
    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, strip: Strip, inputs: Range<usize>, products: &mut [Products]) {
        let rows = &self.share.rows;
        let panels = self.share.panels.len();
        let columns = self.columns();
        // With few registers, all rows take one panel before the next, which keeps it in the first-level cache.
        let is_by_panel = (!S::WIDE && rows.len() > MAX_ROWS) || self.reads_one_stream();
        let tiles = row_tiles(rows.len());
        let at_once = if is_by_panel { 1 } else { panels };
        let x = &self.inputs[inputs.start / if S::BF16_DOT { 2 } else { 1 }..];
        let is_whole = at_once == panels && inputs.len() == self.weights.inputs();
        for panel in (0..panels).step_by(at_once) {
            let is_last = panel + at_once == panels && inputs.end == self.weights.inputs();
            for (pass, tile) in tiles.clone().enumerate() {
                let own_rows = rows.start + tile.start..rows.start + tile.end;
                if is_last {
                    self.out.claim(simd, own_rows.clone(), columns.clone());
                }
                // What is finished at once can stay in the same few lines.
                let products = &mut products[if is_whole { 0..tile.len() } else { tile.clone() }];
                let product = Product {
                    x: x[tile.start * self.stride..].as_ptr(),
                    x_stride: self.stride,
                    rows: tile.len(),
                    panels: strip,
                    out: products.as_mut_ptr().cast(),
                    out_stride: MAX_STRIP,
                    pass: (pass, tiles.len()),
                    continues: inputs.start > 0,
                };
                // SAFETY: `linear` checked that rows are as long as the matrix's inputs, the division kept the panels
                // inside the matrix, and `products` has a row for each of the tile's.
                unsafe {
                    match self.weights.encoding() {
                        Encoding::Int8 => int8::multiply(self.path, product, panel..panel + at_once),
                        _ => product.compute(simd, panel..panel + at_once),
                    }
                }
                if is_last {
                    for (row, products) in own_rows.zip(products) {
                        // SAFETY: this share alone has these columns of this row, and all its products are written.
                        unsafe { self.finish(simd, row, columns.clone(), products[..panels].assume_init_mut()) };
                    }
                }
            }
        }
    }

    /// The sixteens of columns that it writes in each row.
    #[inline(always)]
    fn columns(&self) -> Range<usize> {
        let first = self.output.column() / LANES;
        let per_vector = if matches!(self.output, Output::Gated { .. }) { 2 } else { 1 };
        first + self.share.panels.start / per_vector..first + self.share.panels.end / per_vector
    }

    /// # Safety
    /// Nothing else may be using these `columns` of the row.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, simd: S, row: usize, columns: Range<usize>, products: &mut [Vector]) {
        let affine = self.weights.affine(self.share.skipped_panels + self.share.panels.start);
        for (product, [factors, biases]) in products.iter_mut().zip(affine) {
            *product = simd.store(simd.mul_add(simd.load(product), simd.load(factors), simd.load(biases)));
        }
        for (index, column) in columns.enumerate() {
            let values = match self.output {
                Output::Store(_) => simd.load(&products[index]),
                Output::Add(_) => {
                    // SAFETY: the caller has it alone.
                    let so_far = unsafe { &self.out.part(row, column..column + 1)[0] };
                    simd.add(simd.load(so_far), simd.load(&products[index]))
                }
                Output::Gated { gating, .. } => {
                    gated(simd, simd.load(&products[2 * index]), simd.load(&products[2 * index + 1]), gating)
                }
                Output::SquaredRelu(_) => {
                    let positive = simd.max(simd.splat(0.0), simd.load(&products[index]));
                    simd.mul(positive, positive)
                }
                Output::Capped { limit, .. } => capped(simd, simd.load(&products[index]), limit),
            };
            // SAFETY: that too.
            unsafe { self.out.write(simd, row, column, values) };
        }
    }
}
