//! Packed weights. A product widens a few slabs at a time into bf16 panels that stay in the first-level cache.
//!
//! A panel's slab is lines of codes, with a word's worth for each feature in each line, and then its scales.

mod floats;
mod integers;

use std::array::from_fn;

use bulkhead_ops::{Encoding, SLAB_INPUTS};
use floats::{Fp4, Fp8, Nvfp4};
use integers::Integers;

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
        let given =
            |word| -> [u32; LANES] { from_fn(|feature| rows[feature * row_words + index * (words + 1) + word]) };
        let (codes, scales) = slab.split_at_mut(LANES * words);
        let is_float = matches!(encoding, Encoding::Fp8 | Encoding::Fp4 | Encoding::Nvfp4);
        for (word, line) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            *line = if is_float { floats::arrange(given(word), encoding.bits()) } else { given(word) };
        }
        let bytes = |shift: u32| given(words).map(|scale| (scale >> shift) as u8);
        match encoding {
            Encoding::Fp4 => bytemuck::cast_slice_mut(scales).copy_from_slice(&bytes(23)),
            Encoding::Nvfp4 => bytemuck::cast_slice_mut(scales).copy_from_slice([bytes(0), bytes(8)].as_flattened()),
            _ => scales.copy_from_slice(&given(words)[..scales.len()]),
        }
    }
}

/// An encoding, with the scales of one half of a slab.
trait Format<S: Simd> {
    const ENCODING: Encoding;

    fn new(simd: S, scales: &[u32], half: usize) -> Self;
    /// The bf16 weights of one of the pairs of inputs in a line of codes.
    fn widen(&self, simd: S, codes: &[u32; LANES], pair: usize) -> S::Floats;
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
        match self.encoding {
            Encoding::Fp8 => self.slab_by_slab::<S, Fp8<S>>(simd),
            Encoding::Fp4 => self.slab_by_slab::<S, Fp4<S>>(simd),
            Encoding::Nvfp4 => self.slab_by_slab::<S, Nvfp4<S>>(simd),
            Encoding::Uint4 => self.slab_by_slab::<S, Integers<S, 4>>(simd),
            Encoding::Uint8 => self.slab_by_slab::<S, Integers<S, 8>>(simd),
            Encoding::Bf16 | Encoding::Int8 => unreachable!("they are read in place"),
        }
    }
}

impl Widen<'_> {
    #[inline(always)]
    fn slab_by_slab<S: Simd, F: Format<S>>(self, simd: S) {
        let bits = F::ENCODING.bits();
        let slabs = self.slabs.chunks_exact(slab_words(F::ENCODING));
        for (slab, out) in slabs.zip(self.out.as_chunks_mut::<SLAB_LINES>().0) {
            let (codes, scales) = slab.split_at(LANES * bits);
            for (half, out) in out.chunks_exact_mut(SLAB_LINES / 2).enumerate() {
                let format = F::new(simd, scales, half);
                for (codes, lines) in codes.as_chunks().0[half * bits / 2..].iter().zip(out.chunks_exact_mut(16 / bits))
                {
                    simd.prefetch(codes.as_ptr().cast::<u8>().wrapping_add(FETCH_BYTES));
                    // A copy, since the compiler cannot tell that no line overwrites it.
                    let codes = *codes;
                    for (pair, line) in lines.iter_mut().enumerate() {
                        line.0 = bytemuck::cast(simd.store(format.widen(simd, &codes, pair)));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Path;
    use crate::simd::math::bf16_pair;

    #[test]
    fn every_path_widens_every_code_to_its_value() {
        const SLABS: usize = 64;
        let mut random = fastrand::Rng::with_seed(1);
        for encoding in Encoding::STORED.into_iter().filter(|encoding| encoding.is_packed()) {
            let row_words = encoding.row_words(SLABS * SLAB_INPUTS);
            let mut rows = Vec::from_iter((0..LANES * row_words).map(|_| random.u32(..)));
            for at in (encoding.bits()..rows.len()).step_by(encoding.bits() + 1) {
                let exponent = random.u32(80..150) << 23;
                rows[at] = match encoding {
                    Encoding::Fp8 if at >= row_words => rows[at % row_words],
                    Encoding::Fp4 => exponent,
                    _ => exponent | random.u32(..1 << 23),
                };
            }
            let mut slabs = vec![0; SLABS * slab_words(encoding)];
            pack(encoding, &rows, &mut slabs);
            let values = Vec::from_iter(rows.chunks(row_words).map(|row| encoding.values(row)));
            for path in Path::ALL.into_iter().filter(|path| path.is_available()) {
                let mut out = vec![Line::default(); SLABS * SLAB_LINES];
                path.run(Widen { encoding, slabs: &slabs, out: &mut out });
                for (pair, line) in out.iter().enumerate() {
                    let wanted = from_fn(|feature| bf16_pair(values[feature][2 * pair], values[feature][2 * pair + 1]));
                    assert_eq!(line.0, wanted, "{encoding} on {path}, pair {pair}");
                }
            }
        }
    }
}
