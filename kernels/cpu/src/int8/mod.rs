//! int8 weights, multiplied with integer dot products.
//!
//! A feature's weights share a scale. A row's activations are quantized too, in groups that each have their own.
//! The integer sums are exact and are added up in order, so
//! every instruction set gives the same bits, whatever else is in the batch.
//!
//! A panel is lines of 16 words, each with one feature's weights for four inputs, and then a line of scales.

mod portable;
mod quantize;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use quantize::{Quantize, pack, unpack};

use crate::simd::{LANES, Path};
use crate::simd::{LINE_BYTES, MAX_ROWS};
use crate::strip::Strip;
use crate::tensor::Vector;
use crate::tile::{Panels, Product};

const GROUP_INPUTS: usize = 64;
const GROUP_LINES: usize = GROUP_INPUTS / 4;
/// A group's codes, its scale, and what the weights' offset adds to its sums, negated.
const GROUP_WORDS: usize = GROUP_LINES + 2;
/// Weights are stored with this added, since VNNI wants one side unsigned.
const OFFSET: i32 = 128;

pub fn panel_words(inputs: usize) -> usize {
    LANES * (inputs / 4 + 1)
}

/// Of a row of activations.
pub fn row_words(inputs: usize) -> usize {
    inputs.div_ceil(GROUP_INPUTS) * GROUP_WORDS
}

/// An instruction set's dot product of bytes. A value of the type proves that this processor has it.
trait Dot: Copy {
    type Sums: Copy;
    type Codes: Copy;
    /// The most rows and panels that its registers hold at once.
    const TILE: (usize, usize);

    /// In a function of its own that is compiled for this instruction set.
    ///
    /// # Safety
    /// As for [`multiply`].
    unsafe fn enter<const ROWS: usize, const WIDTH: usize>(self, product: &Product<Strip>, first_panel: usize);

    /// Sums to which a group's products are to be added. One that takes the offset off each weight ignores this.
    fn start(self, correction: i32) -> Self::Sums;
    fn codes(self, line: &[u32; LANES]) -> Self::Codes;
    /// Adds the products of four activations with each feature's four weights.
    fn add(self, x: u32, codes: Self::Codes, sums: Self::Sums) -> Self::Sums;
    /// `total += sums * scale`, rounded once.
    fn settle(self, sums: Self::Sums, scale: f32, total: &mut Vector);
    fn prefetch(self, line: *const u8);
}

/// As [`Product::compute`], for rows that have been through [`Quantize`].
///
/// # Safety
/// The same, and the strip must be of an int8 matrix with as many inputs as the rows.
pub unsafe fn multiply(path: Path, product: Product<Strip>, panels: std::ops::Range<usize>) {
    // SAFETY: the caller's promise is the same.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match (path, x86::Vnni::detect(), x86::Avx2::detect()) {
            (Path::Avx512Bf16 | Path::Avx512, Some(vnni), _) => return in_tiles(vnni, product, panels),
            (Path::Avx512Bf16 | Path::Avx512 | Path::Avx2, _, Some(avx2)) => return in_tiles(avx2, product, panels),
            _ => {}
        }
        let _ = path;
        in_tiles(portable::Portable, product, panels);
    }
}

unsafe fn in_tiles<D: Dot>(dot: D, whole: Product<Strip>, panels: std::ops::Range<usize>) {
    let most_rows = whole.rows.div_ceil(whole.rows.div_ceil(D::TILE.0));
    for first_row in (0..whole.rows).step_by(most_rows) {
        let x = whole.x.wrapping_add(first_row * whole.x_stride);
        let out = whole.out.wrapping_add(first_row * whole.out_stride);
        let product = Product { x, out, rows: most_rows.min(whole.rows - first_row), ..whole };
        let mut panel = panels.start;
        macro_rules! tiles {
            ($($rows:literal: $($width:literal)+;)+) => {
                match product.rows {
                    $($rows => {$(
                        while $rows * $width <= D::TILE.0 * D::TILE.1 && panels.end - panel >= $width {
                            // SAFETY: these rows and panels are among those that the caller vouches for.
                            unsafe { dot.enter::<$rows, $width>(&product, panel) };
                            panel += $width;
                        }
                    )+})+
                    _ => unreachable!("a product has 1 to {MAX_ROWS} rows"),
                }
            };
        }
        tiles!(1: 6 4 2 1; 2: 4 2 1; 3: 4 2 1; 4: 4 2 1; 5: 4 2 1; 6: 4 2 1;);
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<D: Dot, const ROWS: usize, const WIDTH: usize>(dot: D, product: &Product<Strip>, first_panel: usize) {
    let Product { mut x, x_stride, panels, out, out_stride, pass: (pass, passes), .. } = *product;
    let lines = panels.lines(0) - 1;
    let fetch_step = LINE_BYTES.div_ceil(passes);
    let mut line = [std::ptr::null(); WIDTH];
    let mut fetch = [std::ptr::null(); WIDTH];
    for column in 0..WIDTH {
        line[column] = panels.start(first_panel + column, 0).cast::<[u32; LANES]>();
        fetch[column] = panels.upcoming(first_panel + column, 0).wrapping_add(pass * lines * fetch_step);
    }
    let mut totals = [[[0.0; LANES]; WIDTH]; ROWS];
    // SAFETY: the caller promises a group in each row for every `GROUP_LINES` lines, the scales after a panel's last
    // line, and room in `out`.
    unsafe {
        for first in (0..lines).step_by(GROUP_LINES) {
            let mut sums = [[dot.start(0); WIDTH]; ROWS];
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = [dot.start(x.add(row * x_stride + GROUP_LINES + 1).read() as i32); WIDTH];
            }
            for word in 0..GROUP_LINES.min(lines - first) {
                let mut codes = [dot.codes(&[0; LANES]); WIDTH];
                for column in 0..WIDTH {
                    codes[column] = dot.codes(&*line[column]);
                    dot.prefetch(fetch[column]);
                    line[column] = line[column].add(1);
                    fetch[column] = fetch[column].wrapping_add(fetch_step);
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let four = x.add(row * x_stride + word).read();
                    for column in 0..WIDTH {
                        sums[column] = dot.add(four, codes[column], sums[column]);
                    }
                }
            }
            for (row, (sums, totals)) in sums.iter().zip(&mut totals).enumerate() {
                let scale = f32::from_bits(x.add(row * x_stride + GROUP_LINES).read());
                for column in 0..WIDTH {
                    dot.settle(sums[column], scale, &mut totals[column]);
                }
            }
            x = x.wrapping_add(GROUP_WORDS);
        }
        for (row, totals) in totals.iter_mut().enumerate() {
            for (column, total) in totals.iter_mut().enumerate() {
                total.iter_mut().zip(*line[column]).for_each(|(total, scale)| *total *= f32::from_bits(scale));
                out.add(row * out_stride + first_panel + column).write(*total);
            }
        }
    }
}
