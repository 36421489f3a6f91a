//! Root-mean-square normalisation, of whole rows or of each head.

use bulkhead_ops::{Adjustment, Heads};

use crate::pool::Pool;
use crate::simd::math::sum_lanes;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Form, Tensor, Vector};

pub fn rms_norm(path: Path, pool: &Pool, x: &Tensor, weight: &[f32], epsilon: f32, out: &mut Tensor) {
    let (weight, []) = weight.as_chunks() else { panic!("a normalised row must be whole vectors") };
    assert_eq!(weight.len(), x.width(), "the weights do not fit the activations");
    let form = out.form;
    out.fill_rows(pool, x.rows(), |row, out| path.run(Row { x: x.row_vectors(row), weight, epsilon, form, out }));
}

pub fn adjust_heads(path: Path, pool: &Pool, qkv: &mut Tensor, heads: &Heads, adjustment: &Adjustment<Vec<f32>>) {
    qkv.fill_rows(pool, qkv.rows(), |_, qkv| path.run(Adjust { qkv, heads, adjustment }));
}

#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, x: &[Vector], epsilon: f32) -> S::Floats {
    let mut squares = simd.splat(0.0);
    for x in x {
        squares = simd.mul_add(simd.load(x), simd.load(x), squares);
    }
    let mean = sum_lanes(simd, squares) / x.as_flattened().len() as f32;
    simd.splat(1.0 / (mean + epsilon).sqrt())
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

struct Adjust<'a> {
    qkv: &'a mut [Vector],
    heads: &'a Heads,
    adjustment: &'a Adjustment<Vec<f32>>,
}

impl Kernel for Adjust<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Adjustment { bias, norms, epsilon } = self.adjustment;
        let heads = self.heads;
        if let Some(bias) = bias {
            self.qkv.as_flattened_mut().iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
        let Some(norms) = norms else { return };
        let width = heads.size / LANES;
        let queries = heads.query.len();
        for (index, head) in self.qkv.chunks_exact_mut(width).take(queries + heads.kv().len()).enumerate() {
            let scale = inverse_rms(simd, head, *epsilon);
            for (x, weight) in head.iter_mut().zip(&norms.as_chunks().0[usize::from(index >= queries) * width..]) {
                *x = simd.store(scaled(simd, x, scale, weight));
            }
        }
    }
}
