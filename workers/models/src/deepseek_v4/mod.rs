//! DeepSeek-V4 and V4.1: compressed attention and a mixture of experts in turn, each reading and writing several streams.

mod attention;
mod cache;
mod engram;
mod entries;
mod exposure;
mod head;
mod layers;
mod products;
mod shape;
mod tensors;

use std::cell::Ref;
use std::io;
use std::ops::Range;

use attention::Attention;
use bulkhead_ops::{Aborted, AllOperations, Connection, HeadInput, Model, Output, Passage, ReadingGates, Step, Use};
use cache::LayerCache;
use engram::Engram;
pub use engram::KEYS as ENGRAM_KEYS;
use exposure::Exposure;
use head::Head;
pub use head::{DSpark, DraftBlock, HeadShape};
pub use layers::LayerKind;
pub use shape::{KEYS, Shape, V4_KEYS, V41_KEYS, Version};

use crate::Shard;
use crate::architecture::{Architecture, CachePrecision};
use crate::embedding_and_head::EmbeddingAndHead;
use crate::experts::Mixture;
use crate::stage::StageEdge;
use crate::weights::Loader;

/// V4's later checkpoints, which have a `dspark` drafter, know one more level of reasoning effort.
pub fn chat_template(config: &serde_json::Value) -> String {
    let is_later = config.as_object().is_some_and(|keys| keys.keys().any(|key| key.starts_with("dspark_")));
    let is_v41 = config["model_type"] != "deepseek_v4";
    format!("{{% set has_three_efforts, is_v41 = [{is_later}, {is_v41}] %}}{}", include_str!("chat.jinja"))
}

pub struct DeepSeekV4<B: AllOperations> {
    embedding_and_head: EmbeddingAndHead<B>,
    layers: Vec<Layer<B>>,
    /// Those of earlier stages.
    layers_before: usize,
    is_last_stage: bool,
    edge: Option<StageEdge<B>>,
    last_connection: Option<Connection<B::Vector>>,
    attention: Attention<B>,
    engram: Option<Engram<B>>,
    head: Option<Head<B>>,
    exposure: Option<Exposure<B>>,
    residual: Residual<B>,
}

struct Layer<B: AllOperations> {
    engram: Option<engram::Weights<B>>,
    to_attention: Inlet<B>,
    attention: attention::Weights<B>,
    to_experts: Inlet<B>,
    experts: Mixture<B>,
}

/// How half a layer reads the streams.
struct Inlet<B: AllOperations> {
    connection: Connection<B::Vector>,
    norm: B::Vector,
}

struct Residual<B: AllOperations> {
    epsilon: f32,
    streams: B::Tensor,
    /// The wanted rows of the streams in V4, and of their mixture in V4.1.
    kept: B::Tensor,
    gates: B::Tensor,
    /// Those of the last half of a layer that has run.
    last_gates: B::Tensor,
    /// As V4.1 does.
    reads_by_last_gates: bool,
    /// `single` has yet to be written to the streams. The next half does that as it reads them.
    is_unwritten: bool,
    /// What half a layer reads, and then what it makes.
    single: B::Tensor,
    normed: B::Tensor,
}

impl<B: AllOperations> DeepSeekV4<B> {
    pub fn load(shape: &Shape, precision: CachePrecision, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let backend = loader.backend;
        let is_v4 = shape.version == Version::V4;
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
            let engram = shape.engram.as_ref().zip(shape.ngram_table(layer)).zip(cache.classes);
            Ok(Layer {
                engram: engram
                    .map(|((engram, table), history)| engram::Weights::load(engram, table, history, loader, shard))
                    .transpose()?,
                to_attention: inlet("attn")?,
                attention: attention::Weights::load(shape, layer, cache, loader, shard)?,
                to_experts: inlet("ffn")?,
                experts: Mixture::load(&shape.experts_of(layer), &name("ffn"), loader, shard)?,
            })
        };
        let own = shape.layers_of(shard);
        let caches = cache::locate(shape, own.clone(), precision);
        let exposed = shape.exposed.as_ref().filter(|_| shard.is_last_stage());
        Ok(Self {
            embedding_and_head: EmbeddingAndHead::load(&shape.embedding_and_head, loader, shard)?,
            layers: own.clone().zip(&caches).map(load_layer).collect::<io::Result<_>>()?,
            layers_before: own.start,
            is_last_stage: shard.is_last_stage(),
            edge: StageEdge::new(backend, shard, shape.streams * shape.hidden)?,
            last_connection: is_v4.then(|| connection("hc_head")).transpose()?,
            attention: Attention::new(loader, shape, shard)?,
            engram: shape.engram.as_ref().map(|own| Engram::new(backend, own, shape.epsilon, shard)).transpose()?,
            head: shape.head.map(|head| Head::load(head, shape.epsilon, loader)).transpose()?,
            exposure: exposed.map(|exposed| Exposure::new(backend, shape, exposed)).transpose()?,
            residual: Residual {
                epsilon: shape.epsilon,
                streams: backend.tensor(1, shape.streams * shape.hidden, Use::Exact)?,
                kept: backend.tensor(1, if is_v4 { shape.streams } else { 1 } * shape.hidden, Use::Exact)?,
                gates: backend.tensor(1, shape.gates(), Use::Exact)?,
                last_gates: backend.tensor(1, shape.gates(), Use::Exact)?,
                reads_by_last_gates: !is_v4,
                is_unwritten: false,
                single: backend.tensor(1, shape.hidden, Use::Exact)?,
                normed: backend.tensor(1, shape.hidden, Use::Operand)?,
            },
        })
    }
}

impl<B: AllOperations> Residual<B> {
    /// Runs half a layer, which makes its second tensor from its first.
    fn through(
        &mut self,
        backend: &B,
        inlet: &Inlet<B>,
        is_first: bool,
        half: impl FnOnce(&B::Tensor, &mut B::Tensor) -> Result<(), Aborted>,
    ) -> Result<(), Aborted> {
        let last_gates = (!is_first).then_some(&self.last_gates);
        let passage = Passage {
            single: &mut self.single,
            written_by: last_gates.filter(|_| self.is_unwritten),
            read_by: if self.reads_by_last_gates { ReadingGates::Given(last_gates) } else { ReadingGates::New },
            norm: &inlet.norm,
            epsilon: self.epsilon,
            out: &mut self.normed,
        };
        backend.pass_streams(&mut self.streams, &inlet.connection, &mut self.gates, passage);
        std::mem::swap(&mut self.last_gates, &mut self.gates);
        self.is_unwritten = true;
        half(&self.normed, &mut self.single)
    }

    fn written_streams(&mut self, backend: &B) -> &mut B::Tensor {
        if std::mem::take(&mut self.is_unwritten) {
            backend.write_streams(&self.single, Some(&self.last_gates), &mut self.streams);
        }
        &mut self.streams
    }

    /// One stream for each wanted row.
    fn finish(&mut self, backend: &B, connection: Option<&Connection<B::Vector>>, step: &B::Step) -> &B::Tensor {
        self.written_streams(backend);
        let Some(connection) = connection else {
            backend.read_streams(&self.streams, Some(&self.last_gates), &mut self.single);
            backend.select_wanted(&self.single, step, &mut self.kept);
            return &self.kept;
        };
        backend.select_wanted(&self.streams, step, &mut self.kept);
        backend.gate_streams(&self.kept, connection, &mut self.gates);
        backend.read_streams(&self.kept, Some(&self.gates), &mut self.single);
        &self.single
    }
}

impl<B: AllOperations> Model<B> for DeepSeekV4<B> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let Self { embedding_and_head, residual, .. } = self;
        let batch = backend.locate(step);
        residual.is_unwritten = false;
        let mut context = None;
        if let Some(edge) = self.edge.as_mut().filter(|_| self.layers_before > 0) {
            edge.enter(backend, step, &mut residual.streams)?;
            backend.fit_to_step(step, &mut residual.last_gates);
        } else {
            embedding_and_head.embed(backend, step, &mut residual.single)?;
            match &mut self.head {
                Some(head) => context = head.begin(backend, step, &residual.single, &mut residual.streams),
                None => backend.write_streams(&residual.single, None, &mut residual.streams),
            }
        }
        let mut expose = |layer, residual: &mut Residual<B>| {
            if let Some(exposure) = self.exposure.as_mut().filter(|exposure| exposure.reads_before(layer)) {
                exposure.before(backend, layer, residual.written_streams(backend));
            }
        };
        for (index, layer) in (self.layers_before..).zip(&self.layers) {
            if let Some((engram, own)) = self.engram.as_mut().zip(layer.engram.as_ref()) {
                engram.run(backend, own, step, residual.written_streams(backend))?;
            }
            expose(index, residual);
            residual.through(backend, &layer.to_attention, index == 0, |x, out| {
                self.attention.run(backend, (x, context), &layer.attention, (step, &batch), out)
            })?;
            residual.through(backend, &layer.to_experts, false, |x, out| {
                layer.experts.route(backend, x, step);
                layer.experts.run(backend, (x, step), Output::Store, out)
            })?;
        }
        expose(self.layers_before + self.layers.len(), residual);
        if let Some(edge) = self.edge.as_mut().filter(|_| !self.is_last_stage) {
            edge.leave(backend, residual.written_streams(backend));
        } else if step.wants_logits() {
            embedding_and_head.keep(backend, residual.finish(backend, self.last_connection.as_ref(), step));
            self.head.iter_mut().for_each(|head| head.finish(backend, embedding_and_head));
        }
        Ok(())
    }

    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        let Some(head) = self.head.as_mut().filter(|head| head.drafts_blocks()) else {
            return self.embedding_and_head.logits(backend, rows);
        };
        let logits = self.embedding_and_head.logits_mut();
        head.block_logits(backend, rows.len(), logits);
        Ok(logits)
    }

    fn hidden_states(&self) -> Option<Ref<'_, B::Tensor>> {
        self.exposure.as_ref().map(Exposure::states)
    }

    fn stage_tensors(&mut self) -> Vec<&mut B::Tensor> {
        self.edge.as_mut().map(|edge| vec![&mut edge.carried, &mut self.residual.last_gates]).unwrap_or_default()
    }

    fn follow(&mut self, backend: &B, input: HeadInput<B::Tensor>) {
        if let Some(head) = &mut self.head {
            head.follow(backend, input, &self.residual.kept);
        }
    }
}
