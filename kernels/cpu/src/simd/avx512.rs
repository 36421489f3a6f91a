//! AVX-512, with or without its bf16 dot product: the sixteen lanes are one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, LANES, Simd, math};
use super::{LINE_BYTES, Lines, MAX_ROWS};

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let has_bf16 = || is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16");
        (is_x86_feature_detected!("avx512f") && (!BF16 || has_bf16())).then_some(Self(()))
    }
}

const UNROLLED: usize = 4;

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) = $instruction:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($operand: __m512),+) -> __m512 {
            // SAFETY: `self` proves that the processor has the instruction.
            unsafe { $instruction($($operand),+) }
        }
    )+};
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Floats = __m512;
    const WIDE: bool = true;
    const BF16_DOT: bool = BF16;

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f")]
        #[inline(never)]
        unsafe fn with_avx512<K: Kernel>(simd: Avx512<false>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        #[inline(never)]
        unsafe fn with_bf16<K: Kernel>(simd: Avx512<true>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` proves that the processor has the features of the branch that is taken.
        unsafe { if BF16 { with_bf16(Avx512(()), kernel) } else { with_avx512(Avx512(()), kernel) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves that the processor has the instruction.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        // SAFETY: the reference covers the load, and `self` proves that the processor has the instruction.
        unsafe { _mm512_loadu_ps(values.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, values: __m512) -> [f32; LANES] {
        // SAFETY: both types are sixteen f32.
        unsafe { transmute(values) }
    }

    #[inline(always)]
    unsafe fn widen<const SECOND: bool>(self, pairs: *const u32) -> __m512 {
        // SAFETY: the caller promises 16 readable words.
        unsafe {
            // Volatile, so that each half is loaded afresh: keeping the raw pairs would spill the sums.
            let pairs = pairs.cast::<__m512i>().read_volatile();
            let mask = _mm512_set1_epi32(0xffff_0000_u32 as i32);
            _mm512_castsi512_ps(if SECOND { _mm512_and_si512(pairs, mask) } else { _mm512_slli_epi32::<16>(pairs) })
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> __m512 {
        // SAFETY: the reference covers the load, and `self` proves that the processor has the instructions.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast())) }
    }

    #[inline(always)]
    fn pair_lanes(self, first: __m512, second: __m512) -> __m512 {
        const INTERLEAVED: [u16; 2 * LANES] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
            30, 15, 31,
        ];
        if !BF16 {
            return math::pair_lanes(self, first, second);
        }
        // SAFETY: the reference covers the load, and `self` proves that the processor has the instructions.
        unsafe {
            let rounded = _mm512_castps_si512(self.round_to_pairs(first, second));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_loadu_si512(INTERLEAVED.as_ptr().cast()), rounded))
        }
    }

    #[inline(always)]
    fn dot(self, x: __m512, weights: __m512, sum: __m512) -> __m512 {
        assert!(BF16, "this path has no bf16 dot product");
        // SAFETY: any bits are valid in both types, and `self` proves that the processor has the instruction.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(weights), transmute::<__m512, __m512bh>(x)) }
    }

    #[inline(always)]
    fn round_to_pairs(self, first: __m512, second: __m512) -> __m512 {
        assert!(BF16, "this path has no bf16 conversion");
        // SAFETY: any bits are valid in both types, and `self` proves that the processor has the instruction.
        unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second, first)) }
    }

    #[inline(always)]
    unsafe fn add_lines<const ROWS: usize, const WIDTH: usize>(
        self,
        mut lines: Lines<WIDTH>,
        sums: &mut [[__m512; WIDTH]; ROWS],
    ) {
        // SAFETY: the caller's promise is the same, and `self` proves that the processor has the instructions.
        unsafe {
            if BF16 && WIDTH == 4 && ROWS > 2 && lines.count >= UNROLLED {
                add_lines_of_four_panels(&mut lines, sums);
            }
            lines.add_to(self, sums);
        }
    }

    lanewise! {
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        mul_add(a, b, c) = _mm512_fmadd_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: __m512) -> __m512 {
        // SAFETY: `self` proves that the processor has the instruction.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a))) }
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self, a: __m512) -> __m512 {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match DISTANCE {
                8 => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                _ => _mm512_permute_ps::<0b10_11_00_01>(a),
            }
        }
    }

    #[inline(always)]
    fn pin(self, values: __m512) -> __m512 {
        #[target_feature(enable = "avx512f")]
        #[inline]
        fn pin(mut values: __m512) -> __m512 {
            // SAFETY: it is only a comment.
            unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) values, options(nostack, preserves_flags)) };
            values
        }
        // SAFETY: `self` proves that the processor has these registers.
        unsafe { pin(values) }
    }

    #[inline(always)]
    fn prefetch(self, line: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }
}

/// [`Lines::add_to`] for bf16 dot products, written out, since the compiler's loop spends a fifth of its time on
/// addresses. It leaves fewer than [`UNROLLED`] in `lines`.
#[target_feature(enable = "avx512f,avx512bf16")]
#[inline]
unsafe fn add_lines_of_four_panels<const ROWS: usize, const WIDTH: usize>(
    lines: &mut Lines<WIDTH>,
    sums: &mut [[__m512; WIDTH]; ROWS],
) {
    let mut all = [[_mm512_setzero_ps(); 4]; MAX_ROWS];
    for row in 0..ROWS {
        all[row].copy_from_slice(&sums[row]);
    }
    let rounds = lines.count / UNROLLED;
    lines.count %= UNROLLED;
    // With few passes, each line's turn brings in a new one. With many, once a round is enough.
    let is_eager = UNROLLED * lines.fetch_step > LINE_BYTES;
    let ([line0, line1, line2, line3], [fetch0, fetch1, fetch2, fetch3]) =
        (&mut lines.starts[..], &mut lines.fetch[..])
    else {
        unreachable!("it is only for four panels")
    };
    macro_rules! line {
        ($index:literal: $($row:literal $at:literal $a:literal $b:literal $c:literal $d:literal)+) => {
            concat!(
                "vmovaps {w0}, [{line0} + 64 * ", $index, "]\n",
                "vmovaps {w1}, [{line1} + 64 * ", $index, "]\n",
                "vmovaps {w2}, [{line2} + 64 * ", $index, "]\n",
                "vmovaps {w3}, [{line3} + 64 * ", $index, "]\n",
                $(
                    ".if {rows} > ", $row, "\n",
                    "vbroadcastss {input}, [", $at, " + 4 * ", $index, "]\n",
                    "vdpbf16ps ", $a, ", {w0}, {input}\n",
                    "vdpbf16ps ", $b, ", {w1}, {input}\n",
                    "vdpbf16ps ", $c, ", {w2}, {input}\n",
                    "vdpbf16ps ", $d, ", {w3}, {input}\n",
                    ".endif\n",
                )+
                ".if {eager} || ", $index, " == 0\n",
                "prefetcht1 [{fetch0}]\n", "prefetcht1 [{fetch1}]\n", "prefetcht1 [{fetch2}]\n", "prefetcht1 [{fetch3}]\n",
                "add {fetch0}, {step}\n", "add {fetch1}, {step}\n", "add {fetch2}, {step}\n", "add {fetch3}, {step}\n",
                ".endif\n",
            )
        };
        ($index:literal) => {
            line!($index:
                0 "{x0}" "{0}" "{1}" "{2}" "{3}"
                1 "{x0} + {stride}" "{4}" "{5}" "{6}" "{7}"
                2 "{x0} + 2 * {stride}" "{8}" "{9}" "{10}" "{11}"
                3 "{x3}" "{12}" "{13}" "{14}" "{15}"
                4 "{x3} + {stride}" "{16}" "{17}" "{18}" "{19}"
                5 "{x3} + 2 * {stride}" "{20}" "{21}" "{22}" "{23}")
        };
    }
    macro_rules! rounds {
        ($eager:literal, $step:expr, $($row:literal)+) => {
            std::arch::asm!(
                ".p2align 5",
                "2:",
                line!(0), line!(1), line!(2), line!(3),
                "add {line0}, 256", "add {line1}, 256", "add {line2}, 256", "add {line3}, 256",
                "add {x0}, 16", "add {x3}, 16",
                "dec {rounds}",
                "jnz 2b",
                $(inout(zmm_reg) all[$row][0], inout(zmm_reg) all[$row][1], inout(zmm_reg) all[$row][2], inout(zmm_reg) all[$row][3],)+
                rows = const ROWS,
                eager = const $eager,
                w0 = out(zmm_reg) _, w1 = out(zmm_reg) _, w2 = out(zmm_reg) _, w3 = out(zmm_reg) _, input = out(zmm_reg) _,
                x3 = inout(reg) lines.x.wrapping_add(3 * lines.x_stride) => _,
                x0 = inout(reg) lines.x,
                stride = in(reg) 4 * lines.x_stride,
                line0 = inout(reg) *line0, line1 = inout(reg) *line1, line2 = inout(reg) *line2, line3 = inout(reg) *line3,
                fetch0 = inout(reg) *fetch0, fetch1 = inout(reg) *fetch1, fetch2 = inout(reg) *fetch2, fetch3 = inout(reg) *fetch3,
                step = in(reg) $step,
                rounds = inout(reg) rounds => _,
                options(nostack, readonly),
            )
        };
    }
    // SAFETY: it reads what `Lines::add_to` reads, which the caller promises, and there is at least one round.
    unsafe {
        if is_eager {
            rounds!(1, lines.fetch_step, 0 1 2 3 4 5)
        } else {
            rounds!(0, UNROLLED * lines.fetch_step, 0 1 2 3 4 5)
        }
    }
    for row in 0..ROWS {
        sums[row].copy_from_slice(&all[row][..WIDTH.min(4)]);
    }
}
