//! fp8 and fp4. A code's fields fit into those of an f16, which one instruction widens, subnormals too.

use bulkhead_ops::Encoding;

use super::Format;
use crate::simd::{LANES, Simd};

/// Makes a line of each feature's word of codes: 16 bits for each with those of its even inputs, the first in the
/// highest bits, and then the same for the odd inputs.
pub fn arrange(words: [u32; LANES], bits: usize) -> [u32; LANES] {
    let every_other = |codes: u32| {
        let [a, b, c, d] = codes.to_le_bytes();
        u16::from_be_bytes(if bits == 8 { [a, c] } else { [a << 4 | b & 0xf, c << 4 | d & 0xf] })
    };
    bytemuck::cast([words.map(every_other), words.map(|codes| every_other(codes >> bits))])
}

/// A slab has one f32 as its scale.
pub struct Fp8<S: Simd>(S::Floats);

impl<S: Simd> Format<S> for Fp8<S> {
    const ENCODING: Encoding = Encoding::Fp8;

    #[inline(always)]
    fn new(simd: S, scales: &[u32], _: usize) -> Self {
        Self(simd.splat(f32::from_bits(scales[0]) * f16_factor(4)))
    }

    #[inline(always)]
    fn widen(&self, simd: S, codes: &[u32; LANES], pair: usize) -> S::Floats {
        let [first, second] = scaled::<S, 8, 4>(simd, codes, pair, self.0);
        simd.pair_lanes(first, second)
    }
}

/// A slab has an exponent for each feature.
pub struct Fp4<S: Simd>(S::Floats);

impl<S: Simd> Format<S> for Fp4<S> {
    const ENCODING: Encoding = Encoding::Fp4;

    #[inline(always)]
    fn new(simd: S, scales: &[u32], _: usize) -> Self {
        let exponents: &[u8] = bytemuck::cast_slice(scales);
        let mut powers = [0.0; LANES];
        for lane in 0..LANES {
            powers[lane] = f32::from_bits(u32::from(exponents[lane]) << 23);
        }
        Self(simd.mul(simd.load(&powers), simd.splat(f16_factor(2))))
    }

    /// An fp4 value times a power of two, or times an fp8 value, needs no rounding.
    #[inline(always)]
    fn widen(&self, simd: S, codes: &[u32; LANES], pair: usize) -> S::Floats {
        let [first, second] = scaled::<S, 4, 2>(simd, codes, pair, self.0);
        let (mut pairs, second) = (simd.store(first), simd.store(second));
        for lane in 0..LANES {
            pairs[lane] = f32::from_bits(pairs[lane].to_bits() >> 16 | second[lane].to_bits());
        }
        simd.load(&pairs)
    }
}

/// A slab has a byte for each feature's first half, and then one for each one's second.
pub struct Nvfp4<S: Simd>(Fp4<S>);

impl<S: Simd> Format<S> for Nvfp4<S> {
    const ENCODING: Encoding = Encoding::Nvfp4;

    #[inline(always)]
    fn new(simd: S, scales: &[u32], half: usize) -> Self {
        let bytes = &bytemuck::cast_slice::<u32, [u8; LANES]>(scales)[half];
        let mut codes = [0; LANES];
        for lane in 0..LANES {
            codes[lane] = u16::from(bytes[lane]) << 8;
        }
        Self(Fp4(simd.mul(as_f16::<S, 8, 4>(simd, &codes, 0), simd.splat(f16_factor(4) * f16_factor(2)))))
    }

    #[inline(always)]
    fn widen(&self, simd: S, codes: &[u32; LANES], pair: usize) -> S::Floats {
        self.0.widen(simd, codes, pair)
    }
}

#[inline(always)]
fn scaled<S: Simd, const BITS: usize, const EXPONENT_BITS: usize>(
    simd: S,
    codes: &[u32; LANES],
    pair: usize,
    scales: S::Floats,
) -> [S::Floats; 2] {
    let [even, odd]: &[[u16; LANES]; 2] = bytemuck::cast_ref(codes);
    let first = as_f16::<S, BITS, EXPONENT_BITS>(simd, even, pair);
    let second = as_f16::<S, BITS, EXPONENT_BITS>(simd, odd, pair);
    [simd.mul(first, scales), simd.mul(second, scales)]
}

/// The code with this index in each lane, divided by its [`f16_factor`].
#[inline(always)]
fn as_f16<S: Simd, const BITS: usize, const EXPONENT_BITS: usize>(
    simd: S,
    codes: &[u16; LANES],
    index: usize,
) -> S::Floats {
    let magnitude: u16 = ((1 << (BITS - 1)) - 1) << (11 + EXPONENT_BITS - BITS);
    let mut values = [0; LANES];
    for lane in 0..LANES {
        let code = (codes[lane] << (BITS * index)).cast_signed();
        values[lane] = (code >> (5 - EXPONENT_BITS)).cast_unsigned() & (0x8000 | magnitude);
    }
    simd.widen_f16(&values)
}

/// It makes up for the difference between the exponents' biases.
const fn f16_factor(exponent_bits: usize) -> f32 {
    (1 << (16 - (1 << (exponent_bits - 1)))) as f32
}
