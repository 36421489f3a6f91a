//! The innermost loop of a product, for every instruction set that does not have one of its own.

use super::{LANES, Simd};

/// Six rows of sums leave just enough registers for the operands.
pub const MAX_ROWS: usize = 6;
pub const LINE_BYTES: usize = LANES * 4;

/// One run of a tile's work.
#[derive(Clone, Copy)]
pub struct Lines<const WIDTH: usize> {
    pub x: *const u32,
    pub x_stride: usize,
    /// At least one.
    pub count: usize,
    pub starts: [*const u32; WIDTH],
    /// Where to prefetch from, and how far to move on with each line.
    pub fetch: [*const u8; WIDTH],
    pub fetch_step: usize,
}

impl<const WIDTH: usize> Lines<WIDTH> {
    /// # Safety
    /// Each start must be as [`crate::tile::Panels`] promises, and `x` must have an input for every line in each of
    /// `ROWS` rows.
    #[inline(always)]
    pub unsafe fn add_to<S: Simd, const ROWS: usize>(self, simd: S, sums: &mut [[S::Floats; WIDTH]; ROWS]) {
        let Self { mut x, x_stride, count, starts: mut line, mut fetch, fetch_step } = self;
        for _ in 0..count {
            // SAFETY: the caller promises these lines and inputs.
            unsafe {
                if S::BF16_DOT {
                    add_pairs(simd, sums, x, x_stride, line);
                    x = x.add(1);
                } else {
                    add_halves::<S, ROWS, WIDTH, false>(simd, sums, x, x_stride, line);
                    add_halves::<S, ROWS, WIDTH, true>(simd, sums, x.add(1), x_stride, line);
                    x = x.add(2);
                }
            }
            for column in 0..WIDTH {
                simd.prefetch(fetch[column]);
                fetch[column] = fetch[column].wrapping_add(fetch_step);
                line[column] = line[column].wrapping_add(LANES);
            }
        }
    }
}

#[inline(always)]
unsafe fn add_halves<S: Simd, const ROWS: usize, const WIDTH: usize, const SECOND: bool>(
    simd: S,
    sums: &mut [[S::Floats; WIDTH]; ROWS],
    x: *const u32,
    x_stride: usize,
    line: [*const u32; WIDTH],
) {
    let mut weights = [simd.splat(0.0); WIDTH];
    for column in 0..WIDTH {
        // SAFETY: the caller promises a line at each pointer.
        weights[column] = unsafe { simd.widen::<SECOND>(line[column]) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller promises an input in each row.
        let input = simd.splat(unsafe { x.add(row * x_stride).cast::<f32>().read() });
        for column in 0..WIDTH {
            sums[column] = simd.mul_add(input, weights[column], sums[column]);
        }
        pin_all(simd, sums);
    }
}

#[inline(always)]
unsafe fn add_pairs<S: Simd, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    sums: &mut [[S::Floats; WIDTH]; ROWS],
    x: *const u32,
    x_stride: usize,
    line: [*const u32; WIDTH],
) {
    let mut weights = [simd.splat(0.0); WIDTH];
    for column in 0..WIDTH {
        // SAFETY: the caller promises a line at each pointer.
        weights[column] = simd.pin(simd.load(unsafe { &*line[column].cast() }));
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller promises an input in each row.
        let input = simd.pin(simd.splat(unsafe { x.add(row * x_stride).cast::<f32>().read() }));
        for column in 0..WIDTH {
            sums[column] = simd.dot(input, weights[column], sums[column]);
        }
        pin_all(simd, sums);
    }
}

#[inline(always)]
fn pin_all<S: Simd>(simd: S, sums: &mut [S::Floats]) {
    for sum in sums {
        *sum = simd.pin(*sum);
    }
}
