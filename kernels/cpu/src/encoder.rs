//! An encoder's embeddings, layer norm and GELU.

use bulkhead_ops::{Batch, Embeddings, EncoderLayers, LayerNorm};

use crate::Cpu;
use crate::simd::math::{gelu, sum_lanes};
use crate::simd::{Kernel, Simd};
use crate::tensor::{Form, Tensor, Vector};

impl EncoderLayers for Cpu {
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

    fn gelu(&self, x: &Tensor, bias: &Vec<f32>, out: &mut Tensor) {
        assert_eq!(bias.len(), x.columns(), "the bias does not fit the activations");
        let path = self.path;
        out.form = Form::F32;
        out.fill_rows(&self.pool, x.rows(), |row, out| path.run(Gelu { x: x.row_vectors(row), bias, out }));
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
        let mut sum = simd.splat(0.0);
        for x in &*x {
            sum = simd.add(sum, simd.load(x));
        }
        let mean = sum_lanes(simd, sum) / norm.weights.len() as f32;
        x.as_flattened_mut().iter_mut().for_each(|x| *x -= mean);
        let scale = crate::norm::inverse_rms(simd, x, norm.epsilon);
        for ((x, weight), bias) in x.iter_mut().zip(norm.weights.as_chunks().0).zip(norm.biases.as_chunks().0) {
            *x = simd.store(simd.mul_add(simd.mul(simd.load(x), scale), simd.load(weight), simd.load(bias)));
        }
    }
}

struct Gelu<'a> {
    x: &'a [Vector],
    bias: &'a [f32],
    out: &'a mut [Vector],
}

impl Kernel for Gelu<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for ((out, x), bias) in self.out.iter_mut().zip(self.x).zip(self.bias.as_chunks().0) {
            *out = simd.store(gelu(simd, simd.add(simd.load(x), simd.load(bias))));
        }
    }
}
