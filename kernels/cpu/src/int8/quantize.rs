//! Rounds weights and activations to bytes.
//!
//! Each group of both goes through a Hadamard transform first. That leaves their dot product as it is, and spreads
//! the few huge activations that every model has, which would otherwise leave their neighbours no precision.

use super::{GROUP_INPUTS, GROUP_LINES, GROUP_WORDS, OFFSET};
use crate::simd::math::max_lane;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::Vector;

const LARGEST_CODE: f32 = 127.0;
const GROUP_VECTORS: usize = GROUP_INPUTS / LANES;

/// In a group that is cut short, each vector is transformed by itself. Doing it twice multiplies by the size, which is
/// returned too.
#[inline(always)]
fn transform<S: Simd>(simd: S, group: &[Vector]) -> ([S::Floats; GROUP_VECTORS], f32) {
    let mut all = [simd.splat(0.0); GROUP_VECTORS];
    for (index, out) in all.iter_mut().enumerate() {
        let values = butterfly::<S, 1>(simd, simd.load(group.get(index).unwrap_or(&[0.0; LANES])));
        *out = butterfly::<S, 8>(simd, butterfly::<S, 4>(simd, butterfly::<S, 2>(simd, values)));
    }
    if group.len() < GROUP_VECTORS {
        return (all, LANES as f32);
    }
    let [a, b, c, d] = all;
    let [a, b, c, d] = [simd.add(a, b), simd.sub(a, b), simd.add(c, d), simd.sub(c, d)];
    ([simd.add(a, c), simd.add(b, d), simd.sub(a, c), simd.sub(b, d)], GROUP_INPUTS as f32)
}

#[inline(always)]
fn butterfly<S: Simd, const DISTANCE: usize>(simd: S, values: S::Floats) -> S::Floats {
    let signs: Vector = std::array::from_fn(|lane| if lane & DISTANCE == 0 { 1.0 } else { -1.0 });
    simd.mul_add(values, simd.load(&signs), simd.swap_lanes::<DISTANCE>(values))
}

#[inline(always)]
fn larger_magnitude<S: Simd>(simd: S, values: S::Floats, largest: S::Floats) -> S::Floats {
    simd.max(simd.max(values, simd.sub(simd.splat(0.0), values)), largest)
}

#[inline(always)]
fn scale_and_inverse(largest: f32) -> (f32, f32) {
    if largest < 1e-30 { (0.0, 0.0) } else { (largest / LARGEST_CODE, LARGEST_CODE / largest) }
}

/// The nearest integer, with ties to even.
#[inline(always)]
fn nearest(value: f32) -> i32 {
    const ROUNDER: f32 = 12_582_912.0;
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// One feature's weights, in place. It returns the largest magnitude.
struct Transform<'a> {
    row: &'a mut [Vector],
    divides: bool,
}

impl Kernel for Transform<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let mut largest = simd.splat(0.0);
        for group in self.row.chunks_mut(GROUP_VECTORS) {
            let (transformed, size) = transform(simd, group);
            for (out, values) in group.iter_mut().zip(transformed) {
                let values = simd.mul(values, simd.splat(if self.divides { 1.0 / size } else { 1.0 }));
                *out = simd.store(values);
                largest = larger_magnitude(simd, values, largest);
            }
        }
        max_lane(simd, largest)
    }
}

/// `rows` has [`LANES`] rows of bf16.
pub fn pack(path: Path, rows: &[u32], panel: &mut [u32]) {
    let (codes, scales) = panel.split_at_mut(panel.len() - LANES);
    for (feature, row) in rows.chunks_exact(rows.len() / LANES).enumerate() {
        let halves: &[u16] = bytemuck::cast_slice(row);
        let mut row: Vec<_> = halves.iter().map(|half| f32::from_bits(u32::from(*half) << 16)).collect();
        let (scale, inverse) = scale_and_inverse(path.run(Transform { row: row.as_chunks_mut().0, divides: true }));
        for (line, four) in codes.chunks_exact_mut(LANES).zip(row.as_chunks::<4>().0) {
            line[feature] = u32::from_le_bytes(four.map(|weight| (nearest(weight * inverse) + OFFSET) as u8));
        }
        scales[feature] = scale.to_bits();
    }
}

pub fn unpack(path: Path, panel: &[u32], feature: usize, out: &mut [f32]) {
    let scale = f32::from_bits(panel[panel.len() - LANES + feature]);
    for (line, four) in panel.chunks_exact(LANES).zip(out.as_chunks_mut::<4>().0) {
        *four = line[feature].to_le_bytes().map(|code| (i32::from(code) - OFFSET) as f32 * scale);
    }
    path.run(Transform { row: out.as_chunks_mut().0, divides: false });
}

/// One row of activations.
pub struct Quantize<'a>(pub &'a [Vector], pub &'a mut [u32]);

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (group, out) in self.0.chunks(GROUP_VECTORS).zip(self.1.as_chunks_mut::<GROUP_WORDS>().0) {
            let (transformed, _) = transform(simd, group);
            let mut largest = simd.splat(0.0);
            for values in transformed {
                largest = larger_magnitude(simd, values, largest);
            }
            let (scale, inverse) = scale_and_inverse(max_lane(simd, largest));
            let mut sum = 0;
            let mut scaled = [[0.0; LANES]; GROUP_VECTORS];
            for (scaled, values) in scaled.iter_mut().zip(transformed) {
                *scaled = simd.store(simd.mul(values, simd.splat(inverse)));
            }
            for (code, value) in bytemuck::cast_slice_mut::<_, i8>(out).iter_mut().zip(scaled.as_flattened()) {
                *code = nearest(*value) as i8;
                sum += i32::from(*code);
            }
            out[GROUP_LINES] = scale.to_bits();
            out[GROUP_LINES + 1] = (-OFFSET * sum) as u32;
        }
    }
}
