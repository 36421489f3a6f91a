//! The decoder that Llama and its kin share: attention and an MLP in turn, each after a norm.

mod shape;

use std::io;
use std::ops::Range;

use bulkhead_ops::{Aborted, Adjustment, Backend, Heads, Model, Output, Rotation, Routing, Step, Use};
use shape::layer_tensor;
pub use shape::{Experts, Shape, usual_name};

use crate::Shard;
use crate::embedding_and_head::EmbeddingAndHead;
use crate::mlp::{Dense, Mixture, Mlps};
use crate::shard::Shares;
use crate::weights::Loader;

pub struct Decoder<B: Backend> {
    shape: Shape,
    heads: Heads,
    rotation: Rotation<B::Vector>,
    shares: AllShares,
    embedding_and_head: EmbeddingAndHead<B>,
    layers: Vec<Layer<B>>,
    dense: Dense<B>,
    mixture: Option<Mixture<B>>,
    work: Workspace<B>,
}

struct AllShares {
    attended: Shares,
    hidden: Shares,
}

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    qkv: B::Matrix,
    adjustment: Option<Adjustment<B::Vector>>,
    attention_out: B::Matrix,
    mlp_norm: B::Vector,
    router: Option<B::Matrix>,
    mlps: Mlps<B>,
}

struct Workspace<B: Backend> {
    residual: B::Tensor,
    residual_kept: B::Tensor,
    normed: B::Tensor,
    qkv: B::Tensor,
    attended: B::Tensor,
    attended_kept: B::Tensor,
}

impl<B: Backend> Decoder<B> {
    pub fn load(shape: &Shape, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let heads = shape.heads(shard);
        let columns = |heads: Range<usize>| heads.start * shape.head_size..heads.end * shape.head_size;
        let shares = AllShares {
            attended: Shares::new(shard, |shard| columns(shape.heads(shard).query)),
            hidden: Shares::even(shard, shape.hidden),
        };
        let load_layer = |layer| {
            let name = |part: &str| layer_tensor(layer, part);
            let [weights, biases] =
                ["weight", "bias"].map(|kind| ["q", "k", "v"].map(|it| name(&format!("self_attn.{it}_proj.{kind}"))));
            let [weights, biases] = [&weights, &biases]
                .map(|[q, k, v]| [(&**q, shares.attended.own()), (k, columns(heads.kv())), (v, columns(heads.kv()))]);
            let norms = ["self_attn.q_norm.weight", "self_attn.k_norm.weight"].map(name);
            let norms = norms.each_ref().map(|name| (&**name, 0..shape.head_size));
            let adjustment = Adjustment {
                bias: shape.qkv_bias.then(|| loader.vector(&biases)).transpose()?,
                norms: shape.head_norms.then(|| loader.vector(&norms)).transpose()?,
                epsilon: shape.epsilon,
            };
            Ok(Layer {
                attention_norm: loader.whole_vector(&name("input_layernorm.weight"))?,
                qkv: loader.stacked(&weights)?,
                adjustment: (shape.qkv_bias || shape.head_norms).then_some(adjustment),
                attention_out: loader.stacked(&[(&name("self_attn.o_proj.weight"), shares.hidden.own())])?,
                mlp_norm: loader.whole_vector(&name("post_attention_layernorm.weight"))?,
                router: shape
                    .experts_of(layer)
                    .map(|_| loader.whole_matrix(&[&name("mlp.gate.weight")]))
                    .transpose()?,
                mlps: Mlps::load(shape.mlps(layer), |it| shape.mlp_names(layer, it), loader, shard)?,
            })
        };
        let tensor = |columns, usage| loader.backend.tensor(1, columns, usage);
        Ok(Self {
            layers: (0..shape.layers).map(load_layer).collect::<io::Result<_>>()?,
            embedding_and_head: EmbeddingAndHead::load(&shape.embedding_and_head, loader, shard)?,
            dense: Dense::new(loader.backend, shape.dense, shard)?,
            mixture: shape.experts.as_ref().map(|it| Mixture::new(loader.backend, it.sizes, shard)).transpose()?,
            work: Workspace {
                residual: tensor(shape.hidden, Use::Exact)?,
                residual_kept: tensor(shape.hidden, Use::Exact)?,
                normed: tensor(shape.hidden, Use::Operand)?,
                qkv: tensor(heads.qkv_columns(), Use::Exact)?,
                attended: tensor(shape.query_heads * shape.head_size, Use::Operand)?,
                attended_kept: tensor(shape.query_heads * shape.head_size, Use::Operand)?,
            },
            rotation: loader.rotation(&shape.rotation)?,
            shape: shape.clone(),
            heads,
            shares,
        })
    }
}

impl<B: Backend> Model<B> for Decoder<B> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let Self { shape, heads, shares, work, .. } = self;
        let batch = backend.prepare(step, &self.rotation);
        self.embedding_and_head.embed(backend, step, &mut work.residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            backend.rms_norm(&work.residual, &layer.attention_norm, shape.epsilon, &mut work.normed);
            backend.linear(&work.normed, &layer.qkv, Output::Store(0), &mut work.qkv);
            backend.rotate_and_cache(&mut work.qkv, heads, layer.adjustment.as_ref(), index, &batch);

            // Once the last layer's KV is written, only the rows that will give logits still matter.
            let is_last = index + 1 == shape.layers;
            if is_last && !step.wants_logits() {
                break;
            }
            backend.attend(&work.qkv, heads, index, &batch, &mut work.attended);
            let (residual, attended) = if is_last {
                backend.select_wanted(&work.residual, step, &mut work.residual_kept);
                backend.select_wanted(&work.attended, step, &mut work.attended_kept);
                (&mut work.residual_kept, &mut work.attended_kept)
            } else {
                (&mut work.residual, &mut work.attended)
            };
            backend.gather_columns(attended, &shares.attended.all)?;
            backend.linear(attended, &layer.attention_out, Output::Add(shares.hidden.own().start), residual);
            backend.gather_columns(residual, &shares.hidden.all)?;

            backend.rms_norm(residual, &layer.mlp_norm, shape.epsilon, &mut work.normed);
            if let (Some(router), Some(mixture), Some(experts)) = (&layer.router, &mut self.mixture, &shape.experts) {
                let routing = Routing::Softmax { weights_sum_to_one: experts.weights_sum_to_one };
                mixture.add(backend, &work.normed, (router, routing), &layer.mlps, residual)?;
            } else {
                self.dense.run(backend, &work.normed, &layer.mlps, Output::Add(shares.hidden.own().start), residual)?;
            }
            backend.gather_columns(residual, &shares.hidden.all)?;
        }
        if step.wants_logits() {
            self.embedding_and_head.keep(backend, &work.residual_kept);
        }
        Ok(())
    }

    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        if self.shape.embedding_and_head.is_pooled {
            return Ok(self.embedding_and_head.states(backend, &self.work.residual_kept, rows));
        }
        self.embedding_and_head.logits(backend, rows)
    }
}
