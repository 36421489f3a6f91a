//! Integers of 4 or 8 bits. A line has each feature's word as it was loaded, and a slab a word of scales for each.

use bulkhead_ops::{Encoding, ZERO_POINT_MASK};

use super::Format;
use crate::simd::{LANES, Simd};

pub struct Integers<S: Simd, const BITS: usize> {
    zero_points: [i32; LANES],
    scales: S::Floats,
}

impl<S: Simd, const BITS: usize> Format<S> for Integers<S, BITS> {
    const ENCODING: Encoding = if BITS == 4 { Encoding::Uint4 } else { Encoding::Uint8 };

    #[inline(always)]
    fn new(simd: S, words: &[u32], _: usize) -> Self {
        let (mut zero_points, mut scales) = ([0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            zero_points[lane] = (words[lane] & ZERO_POINT_MASK) as i32;
            scales[lane] = f32::from_bits(words[lane] & !ZERO_POINT_MASK);
        }
        Self { zero_points, scales: simd.load(&scales) }
    }

    #[inline(always)]
    fn widen(&self, simd: S, codes: &[u32; LANES], pair: usize) -> S::Floats {
        simd.pair_lanes(self.weights(simd, codes, 2 * pair), self.weights(simd, codes, 2 * pair + 1))
    }
}

impl<S: Simd, const BITS: usize> Integers<S, BITS> {
    #[inline(always)]
    fn weights(&self, simd: S, codes: &[u32; LANES], input: usize) -> S::Floats {
        let mut values = [0.0; LANES];
        for lane in 0..LANES {
            values[lane] = ((codes[lane] >> (input * BITS) & ((1 << BITS) - 1)) as i32 - self.zero_points[lane]) as f32;
        }
        simd.mul(simd.load(&values), self.scales)
    }
}
