//! Packed weights. A product widens a few slabs at a time into bf16 panels that stay in the first-level cache.
//!
//! A panel's slab is lines of 16 words, one word for each feature, and then its scales. fp8 has one f32, and fp4 an
//! exponent for each feature. NVFP4 has a byte for each feature's first half, and then one for each one's second. The
//! integers have a word for each feature.

use std::array::from_fn;

use bulkhead_ops::{Encoding, SLAB_INPUTS, ZERO_POINT_MASK, minifloat};

use crate::simd::math::bf16_pair;
use crate::simd::{Kernel, LANES, Simd};

pub const SLAB_LINES: usize = SLAB_INPUTS / 2;
const FETCH_BYTES: usize = 1024;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line(pub [u32; LANES]);

pub const fn slab_words(encoding: Encoding) -> usize {
    LANES * encoding.bits() + if matches!(encoding, Encoding::Fp8) { 1 } else { LANES * encoding.scale_bytes() / 4 }
}

/// `rows` has [`LANES`] rows as they are loaded.
pub fn pack(encoding: Encoding, rows: &[u32], panel: &mut [u32]) {
    let row_words = rows.len() / LANES;
    let words = encoding.bits();
    for (index, slab) in panel.chunks_exact_mut(slab_words(encoding)).enumerate() {
        let given = |feature: usize, word: usize| rows[feature * row_words + index * (words + 1) + word];
        let (codes, scales) = slab.split_at_mut(LANES * words);
        codes.iter_mut().enumerate().for_each(|(at, code)| *code = given(at % LANES, at / LANES));
        let bytes = |shift: u32| -> [u8; LANES] { from_fn(|feature| (given(feature, words) >> shift) as u8) };
        match encoding {
            Encoding::Fp4 => bytemuck::cast_slice_mut(scales).copy_from_slice(&bytes(23)),
            Encoding::Nvfp4 => bytemuck::cast_slice_mut(scales).copy_from_slice([bytes(0), bytes(8)].as_flattened()),
            _ => scales.iter_mut().enumerate().for_each(|(feature, scale)| *scale = given(feature, words)),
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
        for (slab, out) in slabs.zip(self.out.as_chunks_mut::<SLAB_LINES>().0) {
            let (codes, scales) = slab.split_at(LANES * self.encoding.bits());
            let codes = codes.as_chunks().0;
            let bytes = bytemuck::cast_slice::<_, u8>(scales).as_chunks::<LANES>().0;
            let mut own = [0.0; LANES];
            match self.encoding {
                Encoding::Fp8 => widen::<S, 8, 4>(simd, codes, [f32::from_bits(scales[0]); LANES], out),
                Encoding::Fp4 => {
                    for lane in 0..LANES {
                        own[lane] = f32::from_bits(u32::from(bytes[0][lane]) << 23);
                    }
                    widen::<S, 4, 2>(simd, codes, own, out);
                }
                Encoding::Nvfp4 => {
                    for (half, out) in out.chunks_exact_mut(SLAB_LINES / 2).enumerate() {
                        for lane in 0..LANES {
                            own[lane] = minifloat::<8, 4>(u32::from(bytes[half][lane]) << 24);
                        }
                        widen::<S, 4, 2>(simd, &codes[2 * half..][..2], own, out);
                    }
                }
                Encoding::Uint4 => widen_integers::<S, 4>(simd, codes, &scales.as_chunks().0[0], out),
                Encoding::Uint8 => widen_integers::<S, 8>(simd, codes, &scales.as_chunks().0[0], out),
                Encoding::Bf16 | Encoding::Int8 => unreachable!("they are read in place"),
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, const BITS: usize, const EXPONENT_BITS: usize>(
    simd: S,
    codes: &[[u32; LANES]],
    scales: [f32; LANES],
    out: &mut [Line],
) {
    for (words, lines) in codes.iter().zip(out.chunks_exact_mut(16 / BITS)) {
        simd.prefetch(words.as_ptr().cast::<u8>().wrapping_add(FETCH_BYTES));
        for (pair, line) in lines.iter_mut().enumerate() {
            let shift = 32 - 2 * BITS * (pair + 1);
            for lane in 0..LANES {
                let first = minifloat::<BITS, EXPONENT_BITS>(words[lane] << (shift + BITS)) * scales[lane];
                let second = minifloat::<BITS, EXPONENT_BITS>(words[lane] << shift) * scales[lane];
                // An fp4 value times a power of two, or times an fp8 value, needs no rounding.
                line.0[lane] =
                    if BITS == 4 { first.to_bits() >> 16 | second.to_bits() } else { bf16_pair(first, second) };
            }
        }
    }
}

#[inline(always)]
fn widen_integers<S: Simd, const BITS: usize>(
    simd: S,
    codes: &[[u32; LANES]],
    scales: &[u32; LANES],
    out: &mut [Line],
) {
    for (words, lines) in codes.iter().zip(out.chunks_exact_mut(16 / BITS)) {
        simd.prefetch(words.as_ptr().cast::<u8>().wrapping_add(FETCH_BYTES));
        for (pair, line) in lines.iter_mut().enumerate() {
            for lane in 0..LANES {
                let zero = (scales[lane] & ZERO_POINT_MASK) as i32;
                let scale = f32::from_bits(scales[lane] & !ZERO_POINT_MASK);
                let first = (words[lane] >> (2 * pair * BITS) & ((1 << BITS) - 1)) as i32 - zero;
                let second = (words[lane] >> ((2 * pair + 1) * BITS) & ((1 << BITS) - 1)) as i32 - zero;
                line.0[lane] = bf16_pair(first as f32 * scale, second as f32 * scale);
            }
        }
    }
}
