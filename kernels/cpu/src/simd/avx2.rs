//! AVX2 with FMA and F16C: the sixteen lanes are two registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, LANES, Simd};
use super::{Lines, MAX_ROWS};

#[derive(Clone, Copy)]
pub struct Avx2(());

type Floats = [__m256; 2];

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_all =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        has_all.then_some(Self(()))
    }
}

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) = $instruction:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Floats),+) -> Floats {
            // SAFETY: `self` proves that the processor has the instruction.
            unsafe { [$instruction($($operand[0]),+), $instruction($($operand[1]),+)] }
        }
    )+};
}

impl Simd for Avx2 {
    type Floats = Floats;
    const WIDE: bool = false;
    /// Zen 3 reads up to a tenth more slowly at the usual distance.
    const LONE_ROW_FETCH_BYTES: usize = 384;

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn with_avx2<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { with_avx2(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        // SAFETY: `self` proves that the processor has the instruction.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        // SAFETY: the reference covers both loads, and `self` proves that the processor has the instruction.
        unsafe { [_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values.as_ptr().add(8))] }
    }

    #[inline(always)]
    fn store(self, values: Floats) -> [f32; LANES] {
        // SAFETY: both types are sixteen f32.
        unsafe { transmute(values) }
    }

    #[inline(always)]
    unsafe fn widen<const SECOND: bool>(self, pairs: *const u32) -> Floats {
        // SAFETY: the caller promises 16 readable words.
        unsafe {
            let [low, high] = pairs.cast::<[__m256i; 2]>().read_unaligned();
            let mask = _mm256_set1_epi32(0xffff_0000_u32 as i32);
            transmute(match SECOND {
                true => [_mm256_and_si256(mask, low), _mm256_and_si256(mask, high)],
                false => [_mm256_slli_epi32::<16>(low), _mm256_slli_epi32::<16>(high)],
            })
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        // SAFETY: both types are sixteen u16, and `self` proves that the processor has the instruction.
        unsafe {
            let [low, high] = transmute::<[u16; LANES], [__m128i; 2]>(*values);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    unsafe fn add_lines<const ROWS: usize, const WIDTH: usize>(
        self,
        lines: Lines<WIDTH>,
        sums: &mut [[Floats; WIDTH]; ROWS],
    ) {
        // SAFETY: the caller's promise is the same, and `self` proves that the processor has the instructions.
        unsafe { if WIDTH == 1 { add_lines_of_one_panel(lines, sums) } else { lines.add_to(self, sums) } }
    }

    lanewise! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        div(a, b) = _mm256_div_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
        shift_into_exponent(a) = shift_into_exponent;
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self, [a, b]: Floats) -> Floats {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match DISTANCE {
                8 => [b, a],
                4 => [_mm256_permute2f128_ps::<1>(a, a), _mm256_permute2f128_ps::<1>(b, b)],
                2 => [_mm256_permute_ps::<0b01_00_11_10>(a), _mm256_permute_ps::<0b01_00_11_10>(b)],
                _ => [_mm256_permute_ps::<0b10_11_00_01>(a), _mm256_permute_ps::<0b10_11_00_01>(b)],
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, line: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn shift_into_exponent(a: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
}

/// [`Lines::add_to`], written out. It needs all sixteen registers, and the compiler's own schedule spills the sums.
///
/// Reading two bytes early puts each first half on top, so a mask does for both halves. A mask can run beside the
/// multipliers, where a shift competes with them. But few rows wait for memory, and those two bytes cost a line.
#[target_feature(enable = "avx2,fma")]
#[inline]
unsafe fn add_lines_of_one_panel<const ROWS: usize, const WIDTH: usize>(
    lines: Lines<WIDTH>,
    sums: &mut [[Floats; WIDTH]; ROWS],
) {
    let mut all = [[_mm256_setzero_ps(); 2]; MAX_ROWS];
    for row in 0..ROWS {
        all[row] = sums[row][0];
    }
    macro_rules! half {
        ($pair:literal, $input:literal: $($row:literal $at:literal $low:literal $high:literal)+) => {
            concat!(
                ".if {rows} > 4 || ", $input, "\n",
                "vpand {low}, {mask}, [{line} + ", $pair, "]\n",
                "vpand {high}, {mask}, [{line} + 32 + ", $pair, "]\n",
                ".else\n",
                "vmovaps {low}, [{line}]\n", "vpslld {low}, {low}, 16\n",
                "vmovaps {high}, [{line} + 32]\n", "vpslld {high}, {high}, 16\n",
                ".endif\n",
                $(
                    ".if {rows} > ", $row, "\n",
                    "vbroadcastss {input}, [", $at, " + ", $input, "]\n",
                    "vfmadd231ps ", $low, ", {input}, {low}\n",
                    "vfmadd231ps ", $high, ", {input}, {high}\n",
                    ".endif\n",
                )+
            )
        };
        ($pair:literal, $input:literal) => {
            half!($pair, $input:
                0 "{x0}" "{0}" "{1}"  1 "{x0} + {stride}" "{2}" "{3}"  2 "{x0} + 2 * {stride}" "{4}" "{5}"
                3 "{x3}" "{6}" "{7}"  4 "{x3} + {stride}" "{8}" "{9}"  5 "{x3} + 2 * {stride}" "{10}" "{11}")
        };
    }
    // SAFETY: it reads what `Lines::add_to` reads, which the caller promises, and `count` is not zero.
    unsafe {
        std::arch::asm!(
            ".p2align 5",
            "2:",
            half!("-2", 0),
            half!(0, 4),
            "prefetcht1 [{fetch}]",
            "add {fetch}, {fetch_step}",
            "add {line}, 64",
            "add {x0}, 8",
            "add {x3}, 8",
            "dec {count}",
            "jnz 2b",
            inout(ymm_reg) all[0][0], inout(ymm_reg) all[0][1], inout(ymm_reg) all[1][0], inout(ymm_reg) all[1][1],
            inout(ymm_reg) all[2][0], inout(ymm_reg) all[2][1], inout(ymm_reg) all[3][0], inout(ymm_reg) all[3][1],
            inout(ymm_reg) all[4][0], inout(ymm_reg) all[4][1], inout(ymm_reg) all[5][0], inout(ymm_reg) all[5][1],
            rows = const ROWS,
            mask = in(ymm_reg) _mm256_set1_epi32(0xffff_0000_u32 as i32),
            low = out(ymm_reg) _,
            high = out(ymm_reg) _,
            input = out(ymm_reg) _,
            x0 = inout(reg) lines.x => _,
            x3 = inout(reg) lines.x.wrapping_add(3 * lines.x_stride) => _,
            stride = in(reg) 4 * lines.x_stride,
            line = inout(reg) lines.starts[0] => _,
            fetch = inout(reg) lines.fetch[0] => _,
            fetch_step = in(reg) lines.fetch_step,
            count = inout(reg) lines.count => _,
            options(nostack, readonly),
        );
    }
    for row in 0..ROWS {
        sums[row][0] = all[row];
    }
}
