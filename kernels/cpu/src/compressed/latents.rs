//! Takes one latent from a row, and normalises it.

use bulkhead_ops::Latent;

use crate::norm::{inverse_rms, scale_in_place, subtract_mean};
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::Vector;

pub(super) struct Normalise<'a> {
    pub row: &'a [Vector],
    pub latent: &'a Latent<Vec<f32>>,
}

impl Kernel for Normalise<'_> {
    type Output = Vec<Vector>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<Vector> {
        let Latent { columns, weights, biases, epsilon, .. } = self.latent;
        let mut all = self.row[columns.start / LANES..columns.end / LANES].to_vec();
        let normed = &mut all[..weights.len() / LANES];
        if biases.is_some() {
            subtract_mean(simd, normed);
        }
        scale_in_place(simd, normed, inverse_rms(simd, normed, *epsilon), Some(weights.as_chunks().0));
        normed.as_flattened_mut().iter_mut().zip(biases.iter().flatten()).for_each(|(x, bias)| *x += bias);
        all
    }
}
