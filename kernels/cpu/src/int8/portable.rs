//! Plain Rust: the reference, and what any processor but an x86 runs.

use std::array::from_fn;

use super::{Dot, tile};
use crate::simd::LANES;
use crate::strip::Strip;
use crate::tensor::Vector;
use crate::tile::Product;

#[derive(Clone, Copy)]
pub struct Portable;

impl Dot for Portable {
    type Sums = [i32; LANES];
    type Codes = [u32; LANES];
    const TILE: (usize, usize) = (3, 1);

    #[inline(never)]
    unsafe fn enter<const ROWS: usize, const WIDTH: usize>(self, product: &Product<Strip>, first_panel: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe { tile::<_, ROWS, WIDTH>(self, product, first_panel) }
    }

    fn start(self, correction: i32) -> Self::Sums {
        [correction; LANES]
    }

    fn codes(self, line: &[u32; LANES]) -> Self::Codes {
        *line
    }

    #[inline(always)]
    fn add(self, x: u32, codes: Self::Codes, sums: Self::Sums) -> Self::Sums {
        let product = |code: u32, shift| i32::from((x >> shift) as i8) * i32::from((code >> shift) as u8);
        from_fn(|lane| sums[lane] + [0, 8, 16, 24].map(|shift: u32| product(codes[lane], shift)).iter().sum::<i32>())
    }

    fn settle(self, sums: Self::Sums, scale: f32, total: &mut Vector) {
        *total = from_fn(|lane| (sums[lane] as f32).mul_add(scale, total[lane]));
    }

    fn prefetch(self, _: *const u8) {}
}
