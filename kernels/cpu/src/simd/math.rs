//! Functions built from [`Simd`]'s exact operations, so that they too give the same bits everywhere.

use std::f32::consts::LN_2;

use bulkhead_ops::Gating;

use super::{LANES, Simd};

/// `2^x` for `x <= 127`, within 2 units in the last place. It is exactly 0 from -127 down, and exactly 1 at 0.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    exp2_of_each(simd, [x])[0]
}

/// Each is one long chain of operations, and a processor overlaps few of them unless they come interleaved.
#[inline(always)]
fn exp2_of_each<S: Simd, const N: usize>(simd: S, x: [S::Floats; N]) -> [S::Floats; N] {
    // Adding this rounds to an integer and leaves it, biased as an exponent, in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // A minimax fit of 2^f on [-1/2, 1/2], highest power first.
    const POLYNOMIAL: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2, 1.0];
    let mut fractions = x;
    let mut rounded = x;
    let mut powers = [simd.splat(POLYNOMIAL[0]); N];
    for (x, rounded) in fractions.iter_mut().zip(&mut rounded) {
        *x = simd.max(*x, simd.splat(-127.0));
        *rounded = simd.pin(simd.add(*x, simd.splat(ROUNDER)));
    }
    for (x, rounded) in fractions.iter_mut().zip(rounded) {
        *x = simd.pin(simd.sub(*x, simd.sub(rounded, simd.splat(ROUNDER))));
    }
    for coefficient in &POLYNOMIAL[1..] {
        for (power, fraction) in powers.iter_mut().zip(fractions) {
            *power = simd.pin(simd.mul_add(*power, fraction, simd.splat(*coefficient)));
        }
    }
    for (power, rounded) in powers.iter_mut().zip(rounded) {
        *power = simd.mul(*power, simd.shift_into_exponent(rounded));
    }
    powers
}

/// What is not a number stays so.
#[inline(always)]
pub fn gated<S: Simd>(simd: S, gate: S::Floats, up: S::Floats, gating: Gating) -> S::Floats {
    let Gating { limit, slope, curve, offset } = gating;
    let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), up));
    let gate = simd.min(simd.splat(limit), gate);
    let steepness = simd.mul_add(simd.mul(gate, simd.splat(curve)), gate, simd.splat(slope));
    simd.mul(times_sigmoid(simd, gate, simd.mul(gate, steepness)), simd.add(up, simd.splat(offset)))
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    times_sigmoid(simd, x, x)
}

/// `x / (1 + e^-gate)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, x: S::Floats, gate: S::Floats) -> S::Floats {
    let exponent = simd.mul(simd.max(gate, simd.splat(-87.0)), simd.splat(-std::f32::consts::LOG2_E));
    simd.div(x, simd.add(simd.splat(1.0), exp2(simd, exponent)))
}

/// `limit * tanh(x / limit)`. What is not a number stays so.
#[inline(always)]
pub fn capped<S: Simd>(simd: S, x: S::Floats, limit: f32) -> S::Floats {
    let twice = simd.mul_add(x, simd.splat(0.0), simd.splat(2.0 * limit));
    simd.sub(times_sigmoid(simd, twice, simd.mul(x, simd.splat(2.0 / limit))), simd.splat(limit))
}

/// In f64, so that rounding hides any difference between one maths library and another.
pub fn scalar_sigmoid(x: f32) -> f32 {
    (1.0 + f64::from(-x).exp()).recip() as f32
}

/// The same.
pub fn scalar_softplus(x: f32) -> f64 {
    let x = f64::from(x);
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `x` times the normal distribution's share below it, by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const STRETCH: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
    const POLYNOMIAL: [f32; 6] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let size = simd.max(x, simd.sub(simd.splat(0.0), x));
    let t = simd.div(simd.splat(1.0), simd.mul_add(size, simd.splat(STRETCH), simd.splat(1.0)));
    let mut tail = simd.splat(POLYNOMIAL[0]);
    for coefficient in &POLYNOMIAL[1..] {
        tail = simd.mul_add(tail, t, simd.splat(*coefficient));
    }
    let density = exp2(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5 * std::f32::consts::LOG2_E)));
    simd.mul_add(simd.mul(size, simd.splat(-0.5)), simd.mul(tail, density), simd.max(simd.splat(0.0), x))
}

/// The sum of the lanes, in one fixed tree.
#[inline(always)]
pub fn sum_lanes<S: Simd>(simd: S, mut values: S::Floats) -> f32 {
    values = simd.add(values, simd.swap_lanes::<8>(values));
    values = simd.add(values, simd.swap_lanes::<4>(values));
    values = simd.add(values, simd.swap_lanes::<2>(values));
    simd.store(simd.add(values, simd.swap_lanes::<1>(values)))[0]
}

#[inline(always)]
pub fn max_lane<S: Simd>(simd: S, mut values: S::Floats) -> f32 {
    values = simd.max(values, simd.swap_lanes::<8>(values));
    values = simd.max(values, simd.swap_lanes::<4>(values));
    values = simd.max(values, simd.swap_lanes::<2>(values));
    simd.store(simd.max(values, simd.swap_lanes::<1>(values)))[0]
}

/// The largest of `values`.
#[inline(always)]
pub fn max_of<S: Simd>(simd: S, values: &[[f32; LANES]]) -> f32 {
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for vector in values {
        largest = simd.max(simd.load(vector), largest);
    }
    max_lane(simd, largest)
}

/// Replaces each value by `2^((value - origin) * scale)`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, values: &mut [[f32; LANES]], origin: f32, scale: f32) -> f32 {
    let mut sum = simd.splat(0.0);
    let (twos, rest) = values.as_chunks_mut::<2>();
    for two in twos {
        let [first, second] = weights_of(simd, two, origin, scale, &mut sum);
        *two = [simd.store(first), simd.store(second)];
    }
    for one in rest {
        *one = simd.store(weights_of(simd, &[*one], origin, scale, &mut sum)[0]);
    }
    sum_lanes(simd, sum)
}

/// As [`exponentiate`], but it leaves them as pairs of bf16 in the first half of `values`.
#[inline(always)]
pub fn exponentiate_to_pairs<S: Simd>(simd: S, values: &mut [[f32; LANES]], origin: f32, scale: f32) -> f32 {
    const AT_ONCE: usize = 8;
    let mut sum = simd.splat(0.0);
    for group in 0..values.len() / AT_ONCE {
        let weights = weights_of(simd, &values.as_chunks::<AT_ONCE>().0[group], origin, scale, &mut sum);
        for pair in 0..AT_ONCE / 2 {
            values[group * AT_ONCE / 2 + pair] =
                simd.store(simd.round_to_pairs(weights[2 * pair], weights[2 * pair + 1]));
        }
    }
    for pair in values.len() / AT_ONCE * AT_ONCE / 2..values.len().div_ceil(2) {
        let two = [values[2 * pair], *values.get(2 * pair + 1).unwrap_or(&[f32::NEG_INFINITY; LANES])];
        let [first, second] = weights_of(simd, &two, origin, scale, &mut sum);
        values[pair] = simd.store(simd.round_to_pairs(first, second));
    }
    sum_lanes(simd, sum)
}

/// They are added to `sum` in order.
#[inline(always)]
fn weights_of<S: Simd, const N: usize>(
    simd: S,
    values: &[[f32; LANES]; N],
    origin: f32,
    scale: f32,
    sum: &mut S::Floats,
) -> [S::Floats; N] {
    let mut exponents = [*sum; N];
    for (exponent, values) in exponents.iter_mut().zip(values) {
        *exponent = simd.pin(simd.mul(simd.sub(simd.load(values), simd.splat(origin)), simd.splat(scale)));
    }
    let weights = exp2_of_each(simd, exponents);
    for weight in weights {
        *sum = simd.add(*sum, weight);
    }
    weights
}

/// Rounds `values` into the first half of `out`, for [`Simd::dot`].
#[inline(always)]
pub fn round_row<S: Simd>(simd: S, values: &[[f32; LANES]], out: &mut [[f32; LANES]]) {
    for (two, out) in values.chunks(2).zip(out) {
        *out = simd.store(simd.round_to_pairs(simd.load(&two[0]), simd.load(&two[two.len() - 1])));
    }
}

/// The nearest bf16, with ties to even.
#[inline(always)]
pub fn to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}

#[inline(always)]
pub fn round_to_bf16(value: f32) -> f32 {
    f32::from_bits(to_bf16(value) << 16)
}

#[inline(always)]
pub fn bf16_pair(first: f32, second: f32) -> u32 {
    to_bf16(first) | to_bf16(second) << 16
}

/// [`Simd::pair_lanes`], where no instruction rounds.
#[inline(always)]
pub fn pair_lanes<S: Simd>(simd: S, first: S::Floats, second: S::Floats) -> S::Floats {
    let (mut pairs, second) = (simd.store(first), simd.store(second));
    for lane in 0..LANES {
        pairs[lane] = f32::from_bits(bf16_pair(pairs[lane], second[lane]));
    }
    simd.load(&pairs)
}

/// Rounds `values` into the front of `out`, where they read as the pairs that [`Simd::dot`] takes.
#[inline(always)]
pub fn round_to_pairs(values: &[f32], out: &mut [u32]) {
    for (half, &value) in bytemuck::cast_slice_mut::<u32, u16>(out).iter_mut().zip(values) {
        *half = to_bf16(value) as u16;
    }
}
