//! fp8 and fp4 weights. A product widens a few slabs at a time into bf16 panels that stay in the first-level cache.
//!
//! A panel's slab is lines of 16 words, one word for each feature, and then its scales: one f32 for fp8, and for fp4
//! an exponent for each feature.

use std::array::from_fn;

use bulkhead_ops::{Encoding, SLAB_INPUTS};

use crate::simd::math::bf16_pair;
use crate::simd::{Kernel, LANES, Simd};

pub const SLAB_LINES: usize = SLAB_INPUTS / 2;
const FETCH_BYTES: usize = 1024;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line(pub [u32; LANES]);

pub const fn slab_words(encoding: Encoding) -> usize {
    LANES * encoding.slab_words() + if matches!(encoding, Encoding::Fp8) { 1 } else { LANES / 4 }
}

/// `rows` has [`LANES`] rows as they are loaded.
pub fn pack(encoding: Encoding, rows: &[u32], panel: &mut [u32]) {
    let row_words = rows.len() / LANES;
    let words = encoding.slab_words();
    for (index, slab) in panel.chunks_exact_mut(slab_words(encoding)).enumerate() {
        let given = |feature: usize, word: usize| rows[feature * row_words + index * (words + 1) + word];
        let (codes, scales) = slab.split_at_mut(LANES * words);
        codes.iter_mut().enumerate().for_each(|(at, code)| *code = given(at % LANES, at / LANES));
        if encoding == Encoding::Fp8 {
            scales[0] = given(0, words);
        } else {
            let exponents: [u8; LANES] = from_fn(|feature| (given(feature, words) >> 23) as u8);
            bytemuck::cast_slice_mut(scales).copy_from_slice(&exponents);
        }
    }
}

pub struct Widen<'a> {
    pub encoding: Encoding,
    pub slabs: &'a [u32],
    pub out: &'a mut [Line],
}

impl Kernel for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let slabs = self.slabs.chunks_exact(slab_words(self.encoding));
        for (slab, out) in slabs.zip(self.out.as_chunks_mut().0) {
            let (codes, scales) = slab.as_chunks();
            if self.encoding == Encoding::Fp8 {
                widen::<S, 8, 4>(simd, codes, [f32::from_bits(scales[0]); LANES], out);
            } else {
                let exponents: [u8; LANES] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(scales));
                let mut scales = [0.0; LANES];
                for lane in 0..LANES {
                    scales[lane] = f32::from_bits(u32::from(exponents[lane]) << 23);
                }
                widen::<S, 4, 2>(simd, codes, scales, out);
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, const BITS: usize, const EXPONENT_BITS: usize>(
    simd: S,
    codes: &[[u32; LANES]],
    scales: [f32; LANES],
    out: &mut [Line; SLAB_LINES],
) {
    for (words, lines) in codes.iter().zip(out.chunks_exact_mut(16 / BITS)) {
        simd.prefetch(words.as_ptr().cast::<u8>().wrapping_add(FETCH_BYTES));
        for (pair, line) in lines.iter_mut().enumerate() {
            let shift = 32 - 2 * BITS * (pair + 1);
            for lane in 0..LANES {
                let first = value::<BITS, EXPONENT_BITS>(words[lane] << (shift + BITS)) * scales[lane];
                let second = value::<BITS, EXPONENT_BITS>(words[lane] << shift) * scales[lane];
                // An fp4 value times a power of two needs no rounding.
                line.0[lane] =
                    if BITS == 4 { first.to_bits() >> 16 | second.to_bits() } else { bf16_pair(first, second) };
            }
        }
    }
}

/// Of the code in the highest bits. It goes through no subnormal f32, over which some processors are very slow.
#[inline(always)]
fn value<const BITS: usize, const EXPONENT_BITS: usize>(code: u32) -> f32 {
    const SIGN: u32 = 1 << 31;
    let bias = (1 << (EXPONENT_BITS - 1)) - 1;
    let magnitude = (code & (SIGN - (1 << (32 - BITS)))) >> (8 - EXPONENT_BITS);
    let if_normal = f32::from_bits(magnitude + ((127 - bias) << 23));
    let if_subnormal = if_normal + if_normal - f32::from_bits((128 - bias) << 23);
    f32::from_bits(if if_subnormal < if_normal { if_subnormal } else { if_normal }.to_bits() | code & SIGN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_the_values_of_the_microscaling_specification() {
        let fp4 = Vec::from_iter((0..16).map(|code| value::<4, 2>(code << 28 | 0x0fff_ffff)));
        assert_eq!(fp4, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]);
        let fp8 = [0x00, 0x01, 0x07, 0x08, 0x38, 0xb9, 0x7e].map(|code| value::<8, 4>(code << 24 | 0xff_ffff));
        assert_eq!(fp8, [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 448.0]);
    }
}
