//! Products of f32 with a head in each lane, so that no head's result depends on which others a rank has.

use std::ops::Range;

use crate::simd::{LANES, Simd};
use crate::tensor::Vector;

/// A product's outputs come in multiples of this.
pub(super) const TILE: usize = 8;

/// These `heads` of a row, with a vector for each dimension. Spare lanes are zero.
pub(super) fn transpose(row: &[f32], heads: Range<usize>, size: usize, out: &mut Vec<Vector>) {
    let first = out.len();
    out.resize(first + size, [0.0; LANES]);
    for (lane, head) in row[heads.start * size..heads.end * size].chunks_exact(size).enumerate() {
        out[first..].iter_mut().zip(head).for_each(|(out, value)| out[lane] = *value);
    }
}

/// `sums[i] += factors[i * across + k * along] * vectors[k]`, for each `k` in order.
#[inline(always)]
pub(super) fn add_products<S: Simd>(
    simd: S,
    factors: &[f32],
    (across, along): (usize, usize),
    vectors: &[Vector],
    sums: &mut [Vector],
) {
    assert!(sums.len().is_multiple_of(TILE) && (sums.len() - 1) * across + (vectors.len() - 1) * along < factors.len());
    // SAFETY: the last factor has just been checked.
    unsafe {
        if S::WIDE {
            add_tiles::<S, TILE>(simd, factors.as_ptr(), (across, along), vectors, sums);
        } else {
            add_tiles::<S, { TILE / 2 }>(simd, factors.as_ptr(), (across, along), vectors, sums);
        }
    }
}

#[inline(always)]
unsafe fn add_tiles<S: Simd, const COUNT: usize>(
    simd: S,
    factors: *const f32,
    (across, along): (usize, usize),
    vectors: &[Vector],
    sums: &mut [Vector],
) {
    for (tile, sums) in sums.as_chunks_mut::<COUNT>().0.iter_mut().enumerate() {
        let mut held = [simd.splat(0.0); COUNT];
        for index in 0..COUNT {
            held[index] = simd.load(&sums[index]);
        }
        for (term, vector) in vectors.iter().enumerate() {
            let vector = simd.load(vector);
            let first = factors.wrapping_add(tile * COUNT * across + term * along);
            for (index, held) in held.iter_mut().enumerate() {
                // SAFETY: the caller checked the last factor.
                *held = simd.mul_add(simd.splat(unsafe { first.add(index * across).read() }), vector, *held);
            }
        }
        for index in 0..COUNT {
            sums[index] = simd.store(held[index]);
        }
    }
}
