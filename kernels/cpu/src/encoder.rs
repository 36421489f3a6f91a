//! An encoder's embeddings, layer norm and GELU.

use std::io;

use bulkhead_ops::{Batch, Embeddings, EncoderLayers, Gating, Gelu, LayerNorm, Use};

use crate::Cpu;
use crate::norm::{inverse_rms, subtract_mean};
use crate::simd::math::{gelu, times_sigmoid};
use crate::simd::{Kernel, Simd};
use crate::tensor::{Form, Tensor, Vector};

impl EncoderLayers for Cpu {
    fn tensor_of(&self, _: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        Ok(Tensor::new(columns, usage))
    }

    fn add_embeddings(&self, tables: &Embeddings<Vec<f32>>, batch: &Batch, out: &mut Tensor) {
        let columns = out.columns();
        let vocabulary = tables.words.len() / columns;
        let positions = Vec::from_iter(batch.spans.iter().flat_map(|span| span.positions.clone()));
        out.fill_rows(&self.pool, batch.tokens.len(), |row, out| {
            let token = batch.tokens[row] as usize;
            let word = row_or_last(&tables.words, token % vocabulary, columns);
            let segment = row_or_last(&tables.segments, token / vocabulary, columns);
            let position = row_or_last(&tables.positions, positions[row], columns);
            for (((out, word), segment), position) in
                out.as_flattened_mut().iter_mut().zip(word).zip(segment).zip(position)
            {
                *out = word + segment + position;
            }
        });
    }

    fn layer_norm(&self, x: &mut Tensor, norm: &LayerNorm<Vec<f32>>, out: &mut Tensor) {
        assert_eq!(norm.weights.len(), x.columns(), "the weights do not fit the activations");
        let path = self.path;
        let (rows, width) = (x.rows(), x.width());
        let all = x.split();
        out.form = Form::F32;
        out.fill_rows(&self.pool, rows, |row, out| {
            // SAFETY: each row is filled once.
            let x = unsafe { all.part(row, 0..width) };
            path.run(Normalise { x, norm });
            out.copy_from_slice(x);
        });
    }

    fn gelu(&self, x: &Tensor, kind: Gelu, out: &mut Tensor) {
        let path = self.path;
        out.form = Form::F32;
        out.fill_rows(&self.pool, x.rows(), |row, out| path.run(Activate { x: x.row_vectors(row), kind, out }));
    }
}

fn row_or_last(table: &[f32], row: usize, columns: usize) -> &[f32] {
    &table[(row * columns).min(table.len() - columns)..][..columns]
}

struct Normalise<'a> {
    x: &'a mut [Vector],
    norm: &'a LayerNorm<Vec<f32>>,
}

impl Kernel for Normalise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { x, norm } = self;
        if let Some(bias) = &norm.input_bias {
            x.as_flattened_mut().iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
        subtract_mean(simd, x);
        let scale = inverse_rms(simd, x, norm.epsilon);
        for ((x, weight), bias) in x.iter_mut().zip(norm.weights.as_chunks().0).zip(norm.biases.as_chunks().0) {
            *x = simd.store(simd.mul_add(simd.mul(simd.load(x), scale), simd.load(weight), simd.load(bias)));
        }
    }
}

struct Activate<'a> {
    x: &'a [Vector],
    kind: Gelu,
    out: &'a mut [Vector],
}

impl Kernel for Activate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Gating { slope, curve, .. } = Gating::GELU;
        for (out, x) in self.out.iter_mut().zip(self.x) {
            let x = simd.load(x);
            *out = simd.store(match self.kind {
                Gelu::Erf => gelu(simd, x),
                Gelu::Tanh => times_sigmoid(
                    simd,
                    x,
                    simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(curve), simd.splat(slope))),
                ),
            });
        }
    }
}
