//! How a matrix's weights are stored. They stay so in memory. fp8 and fp4 are widened to bf16 as they are multiplied.

/// The inputs that share a scale, at the least.
pub const SLAB_INPUTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Bf16,
    /// E4M3. Each [`crate::COLUMN_UNIT`] features have the same scales.
    Fp8,
    /// E2M1, with the first of two in the low half of a byte. The scales are powers of two.
    Fp4,
    /// Its rows are read as bf16, and the back end quantizes them. Only the CPU's does.
    Int8,
}

impl Encoding {
    /// Those that one feature's weights for one slab fill.
    pub const fn slab_words(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Fp8 | Self::Int8 => 8,
            Self::Fp4 => 4,
        }
    }

    /// In a row that is being loaded, an f32 scale follows each packed slab.
    pub fn row_words(self, inputs: usize) -> usize {
        if matches!(self, Self::Bf16 | Self::Int8) {
            inputs / 2
        } else {
            inputs / SLAB_INPUTS * (self.slab_words() + 1)
        }
    }

    /// With the scales, on the back end that needs most.
    pub fn bytes(self, weights: u64) -> u64 {
        match self {
            Self::Bf16 => 2 * weights,
            Self::Fp8 | Self::Int8 => weights + weights / 32,
            Self::Fp4 => weights / 2 + weights / 32,
        }
    }
}
