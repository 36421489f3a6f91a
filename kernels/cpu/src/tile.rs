//! The floating-point multiply kernel: a few rows of activations times a few panels of bf16.
//!
//! A panel is 16 output features. It is stored as lines of 16 words, each holding one feature's weights for two
//! consecutive inputs. Weights, keys and values are all kept this way.

use std::ops::Range;

use crate::simd::{Kernel, LINE_BYTES, Lines, MAX_ROWS, Simd};
use crate::tensor::Vector;

/// The right-hand side of a product. Each panel's lines come in one or more runs.
///
/// # Safety
/// For each panel that is multiplied and each run, `start` must be readable for `lines(run)` lines and for the two
/// bytes before them, and be aligned to a line. No run is empty.
pub unsafe trait Panels: Copy {
    fn runs(&self) -> usize;
    fn lines(&self, run: usize) -> usize;
    fn start(&self, panel: usize, run: usize) -> *const u32;
    /// What will be read after this run, and is worth fetching meanwhile.
    fn upcoming(&self, panel: usize, run: usize) -> *const u8;
}

/// `out[row][panel] = x[row] · panels[panel]`, for up to [`MAX_ROWS`] rows.
#[derive(Clone, Copy)]
pub struct Product<P> {
    /// f32 values, or pairs of bf16 on a path that has [`Simd::BF16_DOT`].
    pub x: *const u32,
    pub x_stride: usize,
    pub rows: usize,
    pub panels: P,
    pub out: *mut Vector,
    pub out_stride: usize,
    /// Which of how many passes over these panels this is. Each pass fetches its share of the upcoming lines, so
    /// that memory stays busy for as long as the arithmetic does.
    pub pass: (usize, usize),
    /// The sums start from what `out` has. A product in several parts then has the bits of one that is whole.
    pub continues: bool,
}

impl<P: Panels> Product<P> {
    /// # Safety
    /// `x` must hold `rows` rows with an input for every line of the panels, and `out` must be writable for `rows`
    /// rows up to `panels.end`, and filled that far if it `continues`.
    #[inline(always)]
    pub unsafe fn compute<S: Simd>(self, simd: S, panels: Range<usize>) {
        let mut panel = panels.start;
        macro_rules! tiles {
            ($rows:literal x $width:literal) => {
                while panels.end - panel >= $width {
                    simd.enter(Tile::<P, $rows, $width> { product: &self, first_panel: panel });
                    panel += $width;
                }
            };
        }
        macro_rules! rows {
            ($($rows:literal)+) => {
                match self.rows {
                    $($rows => {
                        if $rows == 1 {
                            tiles!(1 x 6);
                        }
                        if S::WIDE || $rows == 1 {
                            tiles!($rows x 4);
                        }
                        if S::WIDE || $rows <= 2 {
                            tiles!($rows x 2);
                        }
                        tiles!($rows x 1);
                    })+
                    _ => unreachable!("a product has 1 to {MAX_ROWS} rows"),
                }
            };
        }
        rows!(1 2 3 4 5 6);
    }
}

/// Divides `rows` into the fewest tiles, as evenly as it can: 16 rows run faster as 5, 5, 6 than as 6, 6, 4.
#[inline(always)]
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = rows.div_ceil(MAX_ROWS);
    let size = rows / count.max(1);
    let larger = rows % count.max(1);
    (0..count).map(move |tile| tile * size + tile.min(larger)..(tile + 1) * size + (tile + 1).min(larger))
}

/// Only [`Product::compute`] makes one, under its caller's promises.
struct Tile<'a, P, const ROWS: usize, const WIDTH: usize> {
    product: &'a Product<P>,
    first_panel: usize,
}

impl<P: Panels, const ROWS: usize, const WIDTH: usize> Kernel for Tile<'_, P, ROWS, WIDTH> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Product { mut x, x_stride, panels, out, out_stride, pass: (pass, passes), continues, .. } = *self.product;
        let fetch_step = (LINE_BYTES as u32).div_ceil(passes as u32) as usize;
        let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
        if continues {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (column, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller of `compute` promises that these are filled.
                    *sum = simd.load(unsafe { &*out.add(row * out_stride + self.first_panel + column) });
                }
            }
        }
        for run in 0..panels.runs() {
            let count = panels.lines(run);
            let mut starts = [std::ptr::null(); WIDTH];
            let mut fetch = [std::ptr::null(); WIDTH];
            for column in 0..WIDTH {
                starts[column] = panels.start(self.first_panel + column, run);
                fetch[column] = panels.upcoming(self.first_panel + column, run).wrapping_add(pass * count * fetch_step);
            }
            let lines = Lines { x, x_stride, count, starts, fetch, fetch_step };
            // SAFETY: `Panels` vouches for the lines, and the caller of `compute` for an input to match each.
            unsafe { simd.add_lines(lines, &mut sums) };
            x = x.wrapping_add(if S::BF16_DOT { count } else { 2 * count });
        }
        for (row, sums) in sums.iter().enumerate() {
            for (column, sum) in sums.iter().enumerate() {
                // SAFETY: the caller of `compute` promises room for these rows and panels.
                unsafe { out.add(row * out_stride + self.first_panel + column).write(simd.store(*sum)) };
            }
        }
    }
}
