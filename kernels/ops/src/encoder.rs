//! What BERT and vision towers have beyond a decoder's operations.

use std::io;

use crate::{Backend, Use};

/// Three tables, each with rows as wide as the model.
pub struct Embeddings<Vector> {
    pub words: Vector,
    /// A position past its end takes the last row. Only a warm-up or a benchmark goes so far.
    pub positions: Vector,
    /// A token of segment `s` has the id `s * vocabulary + word`, so that its tokens say all there is to a request.
    pub segments: Vector,
}

pub struct LayerNorm<Vector> {
    /// That of the product before. It is added first.
    pub input_bias: Option<Vector>,
    pub weights: Vector,
    pub biases: Vector,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    Erf,
    /// See [`crate::Gating::GELU`].
    Tanh,
}

pub trait EncoderLayers: Backend {
    /// One that never has more than these rows, however large a step may be.
    fn tensor_of(&self, rows: usize, columns: usize, usage: Use) -> io::Result<Self::Tensor>;

    /// The sum of each token's word, segment and position.
    fn add_embeddings(&self, tables: &Embeddings<Self::Vector>, step: &Self::Step, out: &mut Self::Tensor);

    /// Normalises `x` in place, and copies it to `out` for the product that follows.
    fn layer_norm(&self, x: &mut Self::Tensor, norm: &LayerNorm<Self::Vector>, out: &mut Self::Tensor);

    fn gelu(&self, x: &Self::Tensor, kind: Gelu, out: &mut Self::Tensor);
}
