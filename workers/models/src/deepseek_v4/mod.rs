//! DeepSeek-V4: compressed attention and a mixture of experts in turn, each reading and writing several streams.

mod attention;
mod cache;
mod shape;
mod tensors;

use std::io;
use std::ops::Range;

use attention::Attention;
use bulkhead_ops::{Aborted, Connection, FullBackend, Model, Output, Step, Use};
use cache::LayerCache;
pub use shape::{KEYS, Shape};

use crate::Shard;
use crate::architecture::CachePrecision;
use crate::embedding_and_head::EmbeddingAndHead;
use crate::experts::Mixture;
use crate::shard::Shares;
use crate::weights::Loader;

/// The later checkpoints, which have a `dspark` drafter, know one more level of reasoning effort.
pub fn chat_template(config: &serde_json::Value) -> String {
    let is_later = config.as_object().is_some_and(|keys| keys.keys().any(|key| key.starts_with("dspark_")));
    format!("{{% set has_three_efforts = {is_later} %}}{}", include_str!("chat.jinja"))
}

pub struct DeepSeekV4<B: FullBackend> {
    shape: Shape,
    embedding_and_head: EmbeddingAndHead<B>,
    layers: Vec<Layer<B>>,
    last_connection: Connection<B::Vector>,
    attention: Attention<B>,
    residual: Residual<B>,
}

struct Layer<B: FullBackend> {
    to_attention: Inlet<B>,
    attention: attention::Weights<B>,
    to_experts: Inlet<B>,
    experts: Mixture<B>,
}

/// How half a layer reads the streams.
struct Inlet<B: FullBackend> {
    connection: Connection<B::Vector>,
    norm: B::Vector,
}

struct Residual<B: FullBackend> {
    hidden: Shares,
    epsilon: f32,
    streams: B::Tensor,
    streams_kept: B::Tensor,
    gates: B::Tensor,
    /// What half a layer reads, and then what it makes.
    single: B::Tensor,
    normed: B::Tensor,
}

impl<B: FullBackend> DeepSeekV4<B> {
    pub fn load(shape: &Shape, precision: CachePrecision, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let backend = loader.backend;
        let caches: Vec<_> =
            cache::declare(shape, precision).map().layers.iter().map(|it| LayerCache::new(it)).collect();
        let connection = |stem: &str| {
            let [weights, biases, scales] =
                ["fn", "base", "scale"].map(|it| loader.whole_vector(&format!("{stem}_{it}")));
            let Shape { streams, sinkhorn_rounds, epsilon: norm_epsilon, stream_epsilon: epsilon, .. } = *shape;
            let weights = weights?;
            let biases = biases?;
            let scales = scales?;
            io::Result::Ok(Connection { streams, weights, biases, scales, sinkhorn_rounds, norm_epsilon, epsilon })
        };
        let load_layer = |(layer, cache): (usize, &LayerCache)| {
            let name = |part: &str| format!("layers.{layer}.{part}");
            let inlet = |half| {
                let norm = loader.whole_vector(&name(&format!("{half}_norm.weight")))?;
                connection(&name(&format!("hc_{half}"))).map(|connection| Inlet { connection, norm })
            };
            Ok(Layer {
                to_attention: inlet("attn")?,
                attention: attention::Weights::load(shape, layer, cache, loader, shard)?,
                to_experts: inlet("ffn")?,
                experts: Mixture::load(&shape.experts_of(layer), &name("ffn"), loader, shard)?,
            })
        };
        Ok(Self {
            shape: shape.clone(),
            embedding_and_head: EmbeddingAndHead::load(&shape.embedding_and_head, loader, shard)?,
            layers: caches.iter().enumerate().map(load_layer).collect::<io::Result<_>>()?,
            last_connection: connection("hc_head")?,
            attention: Attention::new(loader, shape, shard)?,
            residual: Residual {
                hidden: Shares::even(shard, shape.hidden),
                epsilon: shape.epsilon,
                streams: backend.tensor(1, shape.streams * shape.hidden, Use::Exact)?,
                streams_kept: backend.tensor(1, shape.streams * shape.hidden, Use::Exact)?,
                gates: backend.tensor(1, shape.gates(), Use::Exact)?,
                single: backend.tensor(1, shape.hidden, Use::Exact)?,
                normed: backend.tensor(1, shape.hidden, Use::Operand)?,
            },
        })
    }
}

impl<B: FullBackend> Residual<B> {
    /// Runs half a layer, which makes this rank's columns of its second tensor from its first.
    fn through(
        &mut self,
        backend: &B,
        inlet: &Inlet<B>,
        half: impl FnOnce(&B::Tensor, &mut B::Tensor) -> Result<(), Aborted>,
    ) -> Result<(), Aborted> {
        backend.read_streams(&self.streams, &inlet.connection, &mut self.gates, &mut self.single);
        backend.rms_norm(&self.single, &inlet.norm, self.epsilon, &mut self.normed);
        half(&self.normed, &mut self.single)?;
        backend.gather_columns(&mut self.single, &self.hidden.all)?;
        backend.write_streams(&self.single, Some(&self.gates), &mut self.streams);
        Ok(())
    }
}

impl<B: FullBackend> Model<B> for DeepSeekV4<B> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let Self { shape, embedding_and_head, residual, .. } = self;
        let batch = backend.locate(step);
        embedding_and_head.embed(backend, step, &mut residual.single)?;
        backend.write_streams(&residual.single, None, &mut residual.streams);
        for (layer, kind) in self.layers.iter().zip(&shape.layers) {
            residual.through(backend, &layer.to_attention, |x, out| {
                self.attention.run(backend, x, (&layer.attention, kind.reach), &batch, out)
            })?;
            residual.through(backend, &layer.to_experts, |x, out| {
                layer.experts.route(backend, x, step);
                layer.experts.run(backend, x, Output::Store, out)
            })?;
        }
        if step.wants_logits() {
            backend.select_wanted(&residual.streams, step, &mut residual.streams_kept);
            backend.read_streams(
                &residual.streams_kept,
                &self.last_connection,
                &mut residual.gates,
                &mut residual.single,
            );
            embedding_and_head.keep(backend, &residual.single);
        }
        Ok(())
    }

    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        self.embedding_and_head.logits(backend, rows)
    }
}
