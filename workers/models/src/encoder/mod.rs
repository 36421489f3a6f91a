//! The encoder that BERT and RoBERTa share: attention over the whole input and an MLP in turn, each before a norm.

mod shape;

use std::io;
use std::ops::Range;

use bulkhead_ops::{
    Aborted, AttentionLayer, Backend, Embeddings, EncoderLayers, Gelu, LayerNorm, Model, Output, Rotation, Use,
};
use shape::{FIRST_NORM, TABLES, layer_tensor};
pub use shape::{KEYS, Shape, usual_name};

use crate::Shard;
use crate::architecture::{Architecture, CachePrecision};
use crate::linear::Linear;
use crate::shard::Shares;
use crate::weights::Loader;

pub struct Encoder<B: Backend> {
    attention: AttentionLayer<B::Vector>,
    /// None, since positions are in the embeddings.
    rotation: Rotation<B::Vector>,
    shares: AllShares,
    embeddings: Embeddings<B::Vector>,
    first_norm: LayerNorm<B::Vector>,
    layers: Vec<Layer<B>>,
    work: Workspace<B>,
}

struct AllShares {
    attended: Shares,
    hidden: Shares,
    intermediate: Shares,
}

struct Layer<B: Backend> {
    qkv: B::Matrix,
    attention_out: B::Matrix,
    attention_norm: LayerNorm<B::Vector>,
    up: B::Matrix,
    down: B::Matrix,
    mlp_norm: LayerNorm<B::Vector>,
}

struct Workspace<B: Backend> {
    residual: B::Tensor,
    residual_kept: B::Tensor,
    normed: B::Tensor,
    qkv: B::Tensor,
    attended: B::Tensor,
    attended_kept: B::Tensor,
    up: B::Tensor,
    activated: B::Tensor,
    states: B::Tensor,
}

impl<B: EncoderLayers> Encoder<B> {
    pub fn load(shape: &Shape, precision: CachePrecision, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let heads = shape.heads(shard);
        let scaled = |range: Range<usize>, by: usize| range.start * by..range.end * by;
        let shares = AllShares {
            attended: Shares::new(shard, |shard| scaled(shape.heads(shard).query, shape.head_size)),
            hidden: Shares::even(shard, shape.hidden),
            intermediate: Shares::even(shard, shape.intermediate),
        };
        let load_norm = |name: &str, input_bias: Option<&str>| {
            io::Result::Ok(LayerNorm {
                input_bias: input_bias.map(|name| loader.whole_vector(name)).transpose()?,
                weights: loader.whole_vector(&format!("{name}.weight"))?,
                biases: loader.whole_vector(&format!("{name}.bias"))?,
                epsilon: shape.epsilon,
            })
        };
        let load_layer = |layer| {
            let name = |part: &str| layer_tensor(layer, part);
            let Shape { hidden, intermediate, .. } = *shape;
            let qkv = ["query", "key", "value"].map(|it| {
                Linear::new(name(&format!("attention.self.{it}")), hidden, hidden)
                    .with_bias(true)
                    .rows(shares.attended.own())
            });
            let matrix = |part, outputs, inputs| loader.matrix(&Linear::new(name(part), outputs, inputs).share(shard));
            Ok(Layer {
                qkv: loader.matrix(&qkv.into_iter().collect())?,
                attention_out: matrix("attention.output.dense", hidden, hidden)?,
                attention_norm: load_norm(
                    &name("attention.output.LayerNorm"),
                    Some(&name("attention.output.dense.bias")),
                )?,
                up: loader.matrix(
                    &Linear::new(name("intermediate.dense"), intermediate, hidden).with_bias(true).share(shard),
                )?,
                down: matrix("output.dense", hidden, intermediate)?,
                mlp_norm: load_norm(&name("output.LayerNorm"), Some(&name("output.dense.bias")))?,
            })
        };
        let [words, positions, segments] = TABLES;
        let tensor = |columns, usage| loader.backend.tensor(1, columns, usage);
        Ok(Self {
            embeddings: Embeddings {
                words: loader.whole_vector(words)?,
                positions: loader.vector(positions, scaled(shape.positions.clone(), shape.hidden))?,
                segments: loader.whole_vector(segments)?,
            },
            first_norm: load_norm(FIRST_NORM, None)?,
            layers: (0..shape.layers).map(load_layer).collect::<io::Result<_>>()?,
            work: Workspace {
                residual: tensor(shape.hidden, Use::Exact)?,
                residual_kept: tensor(shape.hidden, Use::Exact)?,
                normed: tensor(shape.hidden, Use::Operand)?,
                qkv: tensor(heads.columns().width, Use::Exact)?,
                attended: tensor(shape.hidden, Use::Operand)?,
                attended_kept: tensor(shape.hidden, Use::Operand)?,
                up: tensor(shape.intermediate, Use::Exact)?,
                activated: tensor(shape.intermediate, Use::Operand)?,
                states: tensor(shape.hidden, Use::Logits)?,
            },
            rotation: loader.rotation(&Rotation::NONE)?,
            attention: AttentionLayer::plain(heads, shape.cache(shard, precision).map().layers[0][0]),
            shares,
        })
    }
}

impl<B: EncoderLayers> Model<B> for Encoder<B> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let Self { attention, shares, work, .. } = self;
        let batch = backend.prepare(step, &self.rotation);
        backend.add_embeddings(&self.embeddings, step, &mut work.residual);
        backend.layer_norm(&mut work.residual, &self.first_norm, &mut work.normed);
        for (index, layer) in self.layers.iter().enumerate() {
            backend.linear(&work.normed, &layer.qkv, Output::Store(0), &mut work.qkv);
            backend.rotate_and_cache(&mut work.qkv, attention, &batch);
            backend.attend(&work.qkv, attention, &batch, &mut work.attended);
            let (residual, attended) = if index + 1 == self.layers.len() {
                backend.select_wanted(&work.residual, step, &mut work.residual_kept);
                backend.select_wanted(&work.attended, step, &mut work.attended_kept);
                (&mut work.residual_kept, &mut work.attended_kept)
            } else {
                (&mut work.residual, &mut work.attended)
            };
            let add = Output::Add(shares.hidden.own().start);
            backend.gather_columns(attended, &shares.attended.all)?;
            backend.linear(attended, &layer.attention_out, add, residual);
            backend.gather_columns(residual, &shares.hidden.all)?;
            backend.layer_norm(residual, &layer.attention_norm, &mut work.normed);

            backend.linear(&work.normed, &layer.up, Output::Store(shares.intermediate.own().start), &mut work.up);
            backend.gather_columns(&mut work.up, &shares.intermediate.all)?;
            backend.gelu(&work.up, Gelu::Erf, &mut work.activated);
            backend.linear(&work.activated, &layer.down, add, residual);
            backend.gather_columns(residual, &shares.hidden.all)?;
            backend.layer_norm(residual, &layer.mlp_norm, &mut work.normed);
        }
        Ok(())
    }

    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        backend.slice_rows(&self.work.residual_kept, rows, &mut self.work.states);
        Ok(&self.work.states)
    }
}
