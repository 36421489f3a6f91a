//! Root-mean-square normalisation.

use bulkhead_ops::PostNorm;

use crate::pool::Pool;
use crate::simd::math::sum_lanes;
use crate::simd::{Kernel, Path, Simd};
use crate::tensor::{Form, Tensor, Vector};

pub fn rms_norm(path: Path, pool: &Pool, x: &Tensor, weight: &[f32], epsilon: f32, out: &mut Tensor) {
    let (weight, []) = weight.as_chunks() else { panic!("a normalised row must be whole vectors") };
    assert_eq!(weight.len(), x.width(), "the weights do not fit the activations");
    let form = out.form;
    out.fill_rows(pool, x.rows(), |row, out| path.run(Row { x: x.row_vectors(row), weight, epsilon, form, out }));
}

pub fn post_norm(path: Path, pool: &Pool, x: &Tensor, norm: &PostNorm<Vec<f32>>, sum: &mut Tensor) {
    assert_eq!(norm.weights.len(), x.columns(), "the weights do not fit the activations");
    sum.fill_rows(pool, x.rows(), |row, sum| path.run(IntoSum { x: x.row_vectors(row), norm, sum }));
}

#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, x: &[Vector], epsilon: f32) -> S::Floats {
    let mean = sum_of_squares(simd, x) / x.as_flattened().len() as f32;
    simd.splat(1.0 / (mean + epsilon).sqrt())
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, x: &[Vector]) -> f32 {
    let mut squares = simd.splat(0.0);
    for x in x {
        squares = simd.mul_add(simd.load(x), simd.load(x), squares);
    }
    sum_lanes(simd, squares)
}

#[inline(always)]
pub fn subtract_mean<S: Simd>(simd: S, x: &mut [Vector]) {
    let mut sum = simd.splat(0.0);
    for x in &*x {
        sum = simd.add(sum, simd.load(x));
    }
    let mean = sum_lanes(simd, sum) / x.as_flattened().len() as f32;
    x.as_flattened_mut().iter_mut().for_each(|x| *x -= mean);
}

#[inline(always)]
pub fn scale_in_place<S: Simd>(simd: S, x: &mut [Vector], scale: S::Floats, weights: Option<&[Vector]>) {
    for (index, x) in x.iter_mut().enumerate() {
        *x = simd.store(match weights {
            Some(weights) => scaled(simd, x, scale, &weights[index]),
            None => simd.mul(simd.load(x), scale),
        });
    }
}

#[inline(always)]
fn scaled<S: Simd>(simd: S, x: &Vector, scale: S::Floats, weight: &Vector) -> S::Floats {
    simd.mul(simd.mul(simd.load(x), scale), simd.load(weight))
}

struct Row<'a> {
    x: &'a [Vector],
    weight: &'a [Vector],
    epsilon: f32,
    form: Form,
    out: &'a mut [Vector],
}

impl Kernel for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let scale = inverse_rms(simd, self.x, self.epsilon);
        if S::BF16_DOT && self.form == Form::Bf16 {
            for ((out, x), weight) in self.out.iter_mut().zip(self.x.chunks(2)).zip(self.weight.chunks(2)) {
                let second = scaled(simd, &x[x.len() - 1], scale, &weight[weight.len() - 1]);
                *out = simd.store(simd.round_to_pairs(scaled(simd, &x[0], scale, &weight[0]), second));
            }
        } else {
            for ((out, x), weight) in self.out.iter_mut().zip(self.x).zip(self.weight) {
                *out = simd.store(scaled(simd, x, scale, weight));
            }
        }
    }
}

struct IntoSum<'a> {
    x: &'a [Vector],
    norm: &'a PostNorm<Vec<f32>>,
    sum: &'a mut [Vector],
}

impl Kernel for IntoSum<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { x, norm, sum } = self;
        let scale = inverse_rms(simd, x, norm.epsilon);
        for ((sum, x), weight) in sum.iter_mut().zip(x).zip(norm.weights.as_chunks().0) {
            let so_far = if norm.adds { simd.load(sum) } else { simd.splat(0.0) };
            *sum = simd.store(simd.mul(simd.add(so_far, scaled(simd, x, scale, weight)), simd.splat(norm.scale)));
        }
    }
}
