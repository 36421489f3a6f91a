//! What BERT and its kin have beyond a decoder's operations.

use crate::Backend;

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

pub trait EncoderLayers: Backend {
    /// The sum of each token's word, segment and position.
    fn add_embeddings(&self, tables: &Embeddings<Self::Vector>, step: &Self::Step, out: &mut Self::Tensor);

    /// Normalises `x` in place, and copies it to `out` for the product that follows.
    fn layer_norm(&self, x: &mut Self::Tensor, norm: &LayerNorm<Self::Vector>, out: &mut Self::Tensor);

    /// The GELU of `x + bias`, by the error function.
    fn gelu(&self, x: &Self::Tensor, bias: &Self::Vector, out: &mut Self::Tensor);
}
