//! A decoder's sizes and options, from its config.json, and what follows from them.

use std::num::NonZeroU32;
use std::ops::Range;

use anyhow::{bail, ensure};
use bulkhead_ops::{CacheSpec, Encoding, Heads, Rotation};
use serde_json::Value;

use crate::architecture::{Architecture, AttentionCost, CachePrecision, Spec};
use crate::config::{self, optional, size, width};
use crate::embedding_and_head::{EMBEDDING, EmbeddingAndHeadShape, HEAD};
use crate::mlp::{Names, Sizes};
use crate::quantization::Quantization;
use crate::{Pooling, Shard, rope};

/// A checkpoint with no head leaves out the `model.` in front.
pub fn usual_name(name: &str) -> String {
    let is_bare = ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start));
    if is_bare { format!("model.{name}") } else { name.into() }
}

pub fn layer_tensor(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}")
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub dense: Sizes,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub embedding_and_head: EmbeddingAndHeadShape,
    pub full_context: u32,
    /// Attention does not slide, so this is the longest context.
    pub window: Option<NonZeroU32>,
    pub epsilon: f32,
    pub encoding: Encoding,
    pub rotation: Rotation,
    pub qkv_bias: bool,
    pub head_norms: bool,
    pub experts: Option<Experts>,
}

#[derive(Clone, Debug)]
pub struct Experts {
    /// The others have one MLP.
    pub layers: Vec<usize>,
    pub sizes: Sizes,
    pub weights_sum_to_one: bool,
}

impl Shape {
    /// With none of the options.
    pub fn plain(config: &Value) -> anyhow::Result<Self> {
        let hidden = width(config, "hidden_size", None)?;
        let query_heads = size(config, "num_attention_heads", None)?;
        let kv_heads = size(config, "num_key_value_heads", Some(query_heads))?;
        let head_size = width(config, "head_dim", Some(hidden / query_heads))?;
        ensure!(query_heads.is_multiple_of(kv_heads), "num_key_value_heads does not divide num_attention_heads");
        let kinds: Vec<String> = optional(config, "layer_types")?.unwrap_or_default();
        if let Some(kind) = kinds.iter().find(|kind| !["full_attention", "sliding_attention"].contains(&kind.as_str()))
        {
            bail!("layer_types has {kind:?}, which is not supported");
        }
        let layers = config::plain_layers(config)?;
        let epsilon = optional(config, "rms_norm_eps")?.unwrap_or(1e-6);
        let is_pooled = Pooling::of(config)?.is_some();
        let (rotation, full_context) =
            rope::rotation(config, head_size, size(config, "max_position_embeddings", None)?)?;
        Ok(Self {
            layers,
            hidden,
            dense: Sizes::dense(hidden, width(config, "intermediate_size", None)?),
            query_heads,
            kv_heads,
            head_size,
            embedding_and_head: EmbeddingAndHeadShape {
                vocabulary: size(config, "vocab_size", None)?,
                hidden,
                epsilon,
                embedding: EMBEDDING,
                norm: "model.norm.weight",
                head: (optional(config, "tie_word_embeddings")? != Some(true) && !is_pooled).then_some(HEAD),
                is_pooled,
            },
            full_context,
            window: None,
            epsilon,
            encoding: Quantization::encoding(config)?,
            rotation,
            qkv_bias: false,
            head_norms: false,
            experts: None,
        })
    }

    pub fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| experts.layers.contains(&layer))
    }

    pub fn mlps(&self, layer: usize) -> Sizes {
        self.experts_of(layer).map_or(self.dense, |experts| experts.sizes)
    }

    pub fn mlp_names(&self, layer: usize, expert: usize) -> Names {
        let stem = self.experts_of(layer).map_or("mlp".into(), |_| format!("mlp.experts.{expert}"));
        ["gate", "up", "down"].map(|part| layer_tensor(layer, &format!("{stem}.{part}_proj.weight")))
    }

    pub fn heads(&self, shard: Shard) -> Heads {
        let queries_per_kv = self.query_heads / self.kv_heads;
        Heads { query: shard.share(self.query_heads), queries_per_kv, size: self.head_size, is_causal: true }
    }

    fn layer_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let hidden = self.hidden;
        let size = self.head_size;
        let heads = self.heads(shard);
        let name = |it: &str| layer_tensor(layer, it);
        let norms = ["input_layernorm.weight", "post_attention_layernorm.weight"];
        let mut all = Vec::from(norms.map(|norm| Spec::vector(name(norm), &[hidden])));
        let queries = (self.query_heads, heads.query.len());
        let keys = (self.kv_heads, heads.kv().len());
        for (part, (count, own)) in [("q", queries), ("k", keys), ("v", keys)] {
            let name = |rest: &str| name(&format!("self_attn.{part}_{rest}"));
            all.push(Spec::matrix(name("proj.weight"), [count * size, hidden], own * size, self.encoding));
            all.extend(self.qkv_bias.then(|| Spec::vector(name("proj.bias"), &[count * size])));
            all.extend((self.head_norms && part != "v").then(|| Spec::vector(name("norm.weight"), &[size])));
        }
        let out = [hidden, self.query_heads * size];
        let own_hidden = shard.columns(hidden).len();
        all.push(Spec::matrix(name("self_attn.o_proj.weight"), out, own_hidden, self.encoding));
        if let Some(Experts { sizes, .. }) = self.experts_of(layer) {
            all.push(Spec::matrix(name("mlp.gate.weight"), [sizes.count, hidden], sizes.count, Encoding::Bf16));
        }
        all.extend(self.mlps(layer).tensors(|expert| self.mlp_names(layer, expert), self.encoding, shard));
        all
    }
}

impl Architecture for Shape {
    fn vocabulary(&self) -> usize {
        self.embedding_and_head.vocabulary
    }

    fn context(&self) -> (u32, u32) {
        (self.window.map_or(self.full_context, |window| self.full_context.min(window.get())), self.full_context)
    }

    fn most_ranks(&self) -> (usize, &'static str) {
        (self.query_heads, "query heads")
    }

    fn widths(&self) -> Vec<usize> {
        let experts = self.experts.as_ref().map(|experts| experts.sizes.intermediate);
        [self.head_size, self.hidden, self.dense.intermediate].into_iter().chain(experts).collect()
    }

    fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let layers = (0..self.layers).flat_map(|layer| self.layer_tensors(layer, shard));
        self.embedding_and_head.tensors(shard).into_iter().chain(layers).collect()
    }

    /// Some checkpoints keep a copy of a tied head, and older ones keep the frequencies.
    fn ignores(&self, tensor: &str) -> bool {
        tensor == HEAD || tensor.ends_with("rotary_emb.inv_freq")
    }

    fn kv_heads(&self, shard: Shard) -> Range<usize> {
        self.heads(shard).kv()
    }

    fn cache(&self, shard: Shard, precision: CachePrecision) -> CacheSpec {
        CacheSpec::full_attention(self.layers, self.kv_heads(shard).len(), self.head_size, precision.values)
    }

    fn activations(&self) -> usize {
        // The residual and its four copies, the queries, keys and values, the heads' results twice, and the gated
        // features.
        let plain = 5 * self.hidden + (3 * self.query_heads + 2 * self.kv_heads) * self.head_size;
        plain + self.dense.intermediate + self.experts.as_ref().map_or(0, |experts| experts.sizes.activations())
    }

    fn attention_cost(&self) -> AttentionCost {
        let [products, reads] =
            [self.query_heads, self.kv_heads].map(|it| (it * 2 * self.layers * self.head_size) as f64);
        AttentionCost { fixed: 0.0, products, reads }
    }
}
