//! Dot products of bytes with AVX-512 VNNI, and with AVX2.

use std::arch::x86_64::*;

use super::{Dot, tile};
use crate::simd::LANES;
use crate::strip::Strip;
use crate::tensor::Vector;
use crate::tile::Product;

macro_rules! entered_with {
    ($features:literal) => {
        #[inline(always)]
        unsafe fn enter<const ROWS: usize, const WIDTH: usize>(self, product: &Product<Strip>, first_panel: usize) {
            #[target_feature(enable = $features)]
            #[inline(never)]
            unsafe fn enter<const ROWS: usize, const WIDTH: usize>(
                dot: impl Dot,
                product: &Product<Strip>,
                first: usize,
            ) {
                // SAFETY: the caller's promise is the same.
                unsafe { tile::<_, ROWS, WIDTH>(dot, product, first) }
            }
            // SAFETY: that too, and `self` proves that the processor has these features.
            unsafe { enter::<ROWS, WIDTH>(self, product, first_panel) }
        }

        #[inline(always)]
        fn prefetch(self, line: *const u8) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
        }
    };
}

#[derive(Clone, Copy)]
pub struct Vnni(());

impl Vnni {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self(()))
    }
}

impl Dot for Vnni {
    type Sums = __m512i;
    type Codes = __m512i;
    const TILE: (usize, usize) = (6, 4);

    entered_with!("avx512f,avx512vnni");

    #[inline(always)]
    fn start(self, correction: i32) -> __m512i {
        // SAFETY: `self` proves that the processor has the instruction.
        unsafe { _mm512_set1_epi32(correction) }
    }

    #[inline(always)]
    fn codes(self, line: &[u32; LANES]) -> __m512i {
        // SAFETY: the reference covers the load, and `self` proves that the processor has the instruction.
        unsafe { _mm512_loadu_si512(line.as_ptr().cast()) }
    }

    #[inline(always)]
    fn add(self, x: u32, codes: __m512i, sums: __m512i) -> __m512i {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { _mm512_dpbusd_epi32(sums, codes, _mm512_set1_epi32(x as i32)) }
    }

    #[inline(always)]
    fn settle(self, sums: __m512i, scale: f32, total: &mut Vector) {
        // SAFETY: the reference covers the load and the store, and `self` proves that the processor has the
        // instructions.
        unsafe {
            let sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), _mm512_set1_ps(scale), _mm512_loadu_ps(total.as_ptr()));
            _mm512_storeu_ps(total.as_mut_ptr(), sum);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

/// Its products are added in pairs within 16 bits, where unsigned weights would overflow. So the weights' signs are
/// moved to the activations.
impl Dot for Avx2 {
    type Sums = [__m256i; 2];
    /// For each half: the signed weights, and their magnitudes.
    type Codes = [[__m256i; 2]; 2];
    const TILE: (usize, usize) = (4, 1);

    entered_with!("avx2,fma");

    #[inline(always)]
    fn start(self, _: i32) -> Self::Sums {
        // SAFETY: `self` proves that the processor has the instruction.
        [unsafe { _mm256_setzero_si256() }; 2]
    }

    #[inline(always)]
    fn codes(self, line: &[u32; LANES]) -> Self::Codes {
        // SAFETY: the reference covers both loads, and `self` proves that the processor has the instructions.
        unsafe {
            let halves = line.as_ptr().cast::<__m256i>();
            let offset = _mm256_set1_epi8(i8::MIN);
            let low = _mm256_xor_si256(_mm256_loadu_si256(halves), offset);
            let high = _mm256_xor_si256(_mm256_loadu_si256(halves.add(1)), offset);
            [[low, _mm256_abs_epi8(low)], [high, _mm256_abs_epi8(high)]]
        }
    }

    #[inline(always)]
    fn add(self, x: u32, codes: Self::Codes, mut sums: Self::Sums) -> Self::Sums {
        for (sum, [signed, magnitudes]) in sums.iter_mut().zip(codes) {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe {
                let pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(_mm256_set1_epi32(x as i32), signed));
                *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
        sums
    }

    #[inline(always)]
    fn settle(self, sums: Self::Sums, scale: f32, total: &mut Vector) {
        for (sum, half) in sums.into_iter().zip(total.as_chunks_mut::<8>().0) {
            // SAFETY: the reference covers the load and the store, and `self` proves that the processor has the
            // instructions.
            unsafe {
                let sum =
                    _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), _mm256_set1_ps(scale), _mm256_loadu_ps(half.as_ptr()));
                _mm256_storeu_ps(half.as_mut_ptr(), sum);
            }
        }
    }
}
