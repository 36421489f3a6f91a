//! How a matrix's weights are stored. They stay so in memory, and codes are widened to bf16 as they are multiplied.

use serde::{Deserialize, Serialize};

/// The inputs that have one word of scales.
pub const SLAB_INPUTS: usize = 32;
/// An integer encoding's scale is an f32, whose lowest bits give way to the zero point.
pub const ZERO_POINT_MASK: u32 = 0x1ff;

/// A word's first code is in its lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Encoding {
    Bf16,
    /// E4M3, with an f32 scale. Each [`crate::COLUMN_UNIT`] features have the same scales.
    Fp8,
    /// E2M1, with an f32 scale that is a power of two.
    Fp4,
    /// E2M1, with an E4M3 scale for each half of a slab, in the word's two lowest bytes.
    Nvfp4,
    /// A weight is its code less the zero point, times the scale.
    Uint4,
    Uint8,
    /// Its rows are read as bf16, and the back end quantizes them. Only the CPU's does.
    Int8,
}

impl Encoding {
    /// Those that a checkpoint may have.
    pub const STORED: [Self; 6] = [Self::Bf16, Self::Fp8, Self::Fp4, Self::Nvfp4, Self::Uint4, Self::Uint8];

    /// The bits of a code, which are also the words that one feature's codes for one slab fill.
    pub const fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Fp8 | Self::Uint8 | Self::Int8 => 8,
            Self::Fp4 | Self::Nvfp4 | Self::Uint4 => 4,
        }
    }

    pub const fn is_packed(self) -> bool {
        !matches!(self, Self::Bf16 | Self::Int8)
    }

    /// What one feature's scales for one slab take in memory, on the back end that needs most.
    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Fp8 | Self::Fp4 | Self::Int8 => 1,
            Self::Nvfp4 => 2,
            Self::Uint4 | Self::Uint8 => 4,
        }
    }

    /// In a row that is being loaded, a word of scales follows each packed slab.
    pub fn row_words(self, inputs: usize) -> usize {
        if self.is_packed() { inputs / SLAB_INPUTS * (self.bits() + 1) } else { inputs / 2 }
    }

    /// With the scales.
    pub fn bytes(self, weights: u64) -> u64 {
        weights * (4 * self.bits() + self.scale_bytes()) as u64 / SLAB_INPUTS as u64
    }

    /// The weights of rows that are being loaded. It is slow.
    pub fn values(self, rows: &[u32]) -> Vec<f32> {
        if !self.is_packed() {
            return rows.iter().flat_map(|pair| [pair << 16, pair & 0xffff_0000].map(f32::from_bits)).collect();
        }
        let bits = self.bits();
        let value = |slab: &[u32], input: usize| {
            let code = slab[input * bits / 32] >> (input * bits % 32) & ((1 << bits) - 1);
            let scale = slab[bits];
            match self {
                Self::Fp8 => minifloat::<8, 4>(code << 24) * f32::from_bits(scale),
                Self::Fp4 => minifloat::<4, 2>(code << 28) * f32::from_bits(scale),
                Self::Nvfp4 => minifloat::<4, 2>(code << 28) * minifloat::<8, 4>(scale >> (input / 16 * 8) << 24),
                _ => (code as f32 - (scale & ZERO_POINT_MASK) as f32) * f32::from_bits(scale & !ZERO_POINT_MASK),
            }
        };
        rows.chunks_exact(bits + 1).flat_map(|slab| (0..SLAB_INPUTS).map(move |input| value(slab, input))).collect()
    }

    pub fn can_take_fp8_inputs(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp4)
    }
}

impl std::fmt::Display for Encoding {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The value of the code in the highest bits. It goes through no subnormal f32, over which some processors are very slow.
#[inline(always)]
pub fn minifloat<const BITS: usize, const EXPONENT_BITS: usize>(code: u32) -> f32 {
    const SIGN: u32 = 1 << 31;
    let bias = (1 << (EXPONENT_BITS - 1)) - 1;
    let magnitude = (code & (SIGN - (1 << (32 - BITS)))) >> (8 - EXPONENT_BITS);
    let if_normal = f32::from_bits(magnitude + ((127 - bias) << 23));
    let if_subnormal = if_normal + if_normal - f32::from_bits((128 - bias) << 23);
    f32::from_bits(if if_subnormal < if_normal { if_subnormal } else { if_normal }.to_bits() | code & SIGN)
}

pub fn has_bf16_nan(values: &[u16]) -> bool {
    const INFINITY: i16 = 0x7f80;
    values.iter().fold(0, |largest, value| (value & 0x7fff).cast_signed().max(largest)) > INFINITY
}

/// The nearest E4M3 code, with ties going to the even one. A larger value, or a NaN, gets the largest.
#[inline(always)]
pub fn to_fp8(value: f32) -> u8 {
    let size = value.abs().min(448.0);
    let bits = size.to_bits();
    let code = match size < 1.0 / 64.0 {
        true => (size * 512.0).round_ties_even() as u32,
        false => ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3),
    };
    (code | value.to_bits() >> 31 << 7) as u8
}

/// Rounds a slab of a product's inputs to E4M3, at the least power of two that is a scale for all of them.
pub fn round_to_fp8(slab: &mut [f32]) {
    let largest = slab.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    // The largest code is 1.75 times 2^8.
    let exponent = ((largest.to_bits() + 0x1f_ffff) >> 23).max(9) - 8;
    let [scale, inverse] = [exponent, 254 - exponent].map(|biased| f32::from_bits(biased << 23));
    slab.iter_mut().for_each(|value| *value = minifloat::<8, 4>(u32::from(to_fp8(*value * inverse)) << 24) * scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_rounded_to_the_nearest_fp8_code() {
        let value = |code: u32| minifloat::<8, 4>(code << 24);
        for code in 0..0x7e {
            let middle = value(code).midpoint(value(code + 1));
            let got = [value(code), middle.next_down(), middle, middle.next_up(), -value(code)].map(to_fp8);
            assert_eq!(got.map(u32::from), [code, code, code + code % 2, code + 1, code | 0x80]);
        }
        assert_eq!([448.0, 1e9, f32::NEG_INFINITY].map(to_fp8), [0x7e, 0x7e, 0xfe]);
    }

    /// DeepSeek-V4's reference code has one power of two for each 128 inputs.
    #[test]
    fn no_input_is_rounded_further_than_by_deepseeks_reference() {
        for block in 0..2000_u64 {
            let value = |index: u64| {
                let bits = crate::mix(block << 8 | index);
                (bits as i16 as f32) * 2.0_f32.powi((bits >> 32) as i32 % (1 + block as i32 % 24))
            };
            let exact = Vec::from_iter((0..128).map(value));
            let largest = exact.iter().fold(1e-4_f32, |largest, value| largest.max(value.abs()));
            let scale = (f64::from(largest) / 448.0).log2().ceil().exp2() as f32;
            let mut own = exact.clone();
            own.chunks_mut(SLAB_INPUTS).for_each(round_to_fp8);
            for (exact, own) in exact.into_iter().zip(own) {
                let theirs = minifloat::<8, 4>(u32::from(to_fp8(exact / scale)) << 24) * scale;
                assert!((own - exact).abs() <= (theirs - exact).abs(), "{exact} became {own}, and there {theirs}");
            }
        }
    }

    #[test]
    fn codes_have_the_values_of_the_microscaling_specification() {
        let fp4 = Vec::from_iter((0..16).map(|code| minifloat::<4, 2>(code << 28 | 0x0fff_ffff)));
        assert_eq!(fp4, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]);
        let fp8 = [0x00, 0x01, 0x07, 0x08, 0x38, 0xb9, 0x7e].map(|code| minifloat::<8, 4>(code << 24 | 0xff_ffff));
        assert_eq!(fp8, [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 448.0]);
    }
}
