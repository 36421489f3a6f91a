//! NEON, which every 64-bit Arm processor has: the sixteen lanes are four registers.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{Kernel, LANES, Simd};

#[derive(Clone, Copy)]
pub struct Neon;

type Floats = [float32x4_t; 4];

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Floats),+) -> Floats {
            std::array::from_fn(|quarter| {
                $(let $operand = $operand[quarter];)+
                // SAFETY: NEON is part of the baseline of this target.
                unsafe { $body }
            })
        }
    )+};
}

impl Simd for Neon {
    type Floats = Floats;
    const WIDE: bool = false;

    #[inline(never)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        // SAFETY: NEON is part of the baseline of this target.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        // SAFETY: both types are sixteen f32.
        unsafe { transmute(*values) }
    }

    #[inline(always)]
    fn store(self, values: Floats) -> [f32; LANES] {
        // SAFETY: both types are sixteen f32.
        unsafe { transmute(values) }
    }

    #[inline(always)]
    unsafe fn widen<const SECOND: bool>(self, pairs: *const u32) -> Floats {
        // SAFETY: the caller promises 16 readable words.
        std::array::from_fn(|quarter| unsafe {
            let pairs = vld1q_u32(pairs.add(4 * quarter));
            let mask = vdupq_n_u32(0xffff_0000);
            vreinterpretq_f32_u32(if SECOND { vandq_u32(pairs, mask) } else { vshlq_n_u32::<16>(pairs) })
        })
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        // SAFETY: the reference covers the loads, and NEON is part of the baseline of this target.
        std::array::from_fn(|quarter| unsafe {
            vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values.as_ptr().add(4 * quarter))))
        })
    }

    lanewise! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        shift_into_exponent(a) = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
    }

    #[inline(always)]
    fn prefetch(self, line: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) }
    }
}
