//! An encoder's sizes, from its config.json, and what follows from them.

use std::ops::Range;

use anyhow::ensure;
use bulkhead_ops::{CacheSpec, Heads, Mask};
use serde_json::Value;

use crate::Shard;
use crate::architecture::{Architecture, AttentionCost, CachePrecision, Spec};
use crate::config::{layers, only, optional, size, width};
use crate::linear::Linear;

pub const KEYS: &str = "type_vocab_size layer_norm_eps position_embedding_type output_past directionality \
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type";
pub const TABLES: [&str; 3] = [
    "embeddings.word_embeddings.weight",
    "embeddings.position_embeddings.weight",
    "embeddings.token_type_embeddings.weight",
];
pub const FIRST_NORM: &str = "embeddings.LayerNorm";

pub fn layer_tensor(layer: usize, part: &str) -> String {
    format!("encoder.layer.{layer}.{part}")
}

/// Checkpoints with a head put the family's name in front, and old ones have TensorFlow's names for a norm.
pub fn usual_name(name: &str) -> String {
    let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
    name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub segments: usize,
    /// The rows of the table that are used.
    pub positions: Range<usize>,
    pub epsilon: f32,
}

impl Shape {
    pub fn bert(config: &Value) -> anyhow::Result<Self> {
        only(config, "hidden_act", "gelu")?;
        only(config, "position_embedding_type", "absolute")?;
        only(config, "is_decoder", false)?;
        ensure!(config["quantization_config"].is_null(), "a quantized encoder is not supported");
        let hidden = width(config, "hidden_size", None)?;
        let heads = size(config, "num_attention_heads", None)?;
        ensure!(hidden.is_multiple_of(heads), "num_attention_heads does not divide hidden_size");
        Ok(Self {
            layers: layers(config)?,
            hidden,
            intermediate: width(config, "intermediate_size", None)?,
            heads,
            head_size: width(&Value::Null, "a head's size", Some(hidden / heads))?,
            vocabulary: size(config, "vocab_size", None)?,
            segments: size(config, "type_vocab_size", Some(2))?,
            positions: 0..size(config, "max_position_embeddings", Some(512))?,
            epsilon: optional(config, "layer_norm_eps")?.unwrap_or(1e-12),
        })
    }

    /// Its positions start after the id of its padding.
    pub fn roberta(config: &Value) -> anyhow::Result<Self> {
        let bert = Self::bert(config)?;
        let positions =
            optional::<u16>(config, "pad_token_id")?.map_or(2, |id| usize::from(id) + 1)..bert.positions.end;
        ensure!(!positions.is_empty(), "pad_token_id leaves none of max_position_embeddings");
        Ok(Self { positions, ..bert })
    }

    pub fn heads(&self, shard: Shard) -> Heads {
        Heads { mask: Mask::Bidirectional, ..Heads::plain(shard.share(self.heads), 1, self.head_size) }
    }

    fn norm_tensors(&self, name: &str) -> [Spec; 2] {
        ["weight", "bias"].map(|kind| Spec::vector(format!("{name}.{kind}"), &[self.hidden]))
    }

    fn layer_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let Self { hidden, intermediate, .. } = *self;
        let own_heads = self.heads(shard).query.len() * self.head_size;
        let mut all = Vec::new();
        for (part, shape, own_rows) in [
            ("attention.self.query", [hidden, hidden], own_heads),
            ("attention.self.key", [hidden, hidden], own_heads),
            ("attention.self.value", [hidden, hidden], own_heads),
            ("attention.output.dense", [hidden, hidden], shard.columns(hidden).len()),
            ("intermediate.dense", [intermediate, hidden], shard.columns(intermediate).len()),
            ("output.dense", [hidden, intermediate], shard.columns(hidden).len()),
        ] {
            all.extend(
                Linear::new(layer_tensor(layer, part), shape[0], shape[1]).with_bias(true).tensors(own_rows, 1.0),
            );
        }
        let norms = ["attention.output.LayerNorm", "output.LayerNorm"];
        all.extend(norms.iter().flat_map(|norm| self.norm_tensors(&layer_tensor(layer, norm))));
        all
    }
}

impl Architecture for Shape {
    fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    fn context(&self) -> u32 {
        self.positions.len() as u32
    }

    fn most_ranks(&self) -> (usize, &'static str) {
        (self.heads, "heads")
    }

    fn stage_edges(&self) -> Vec<usize> {
        vec![0, self.layers]
    }

    fn expert_rows(&self) -> Option<(usize, usize)> {
        None
    }

    fn widths(&self) -> Vec<usize> {
        vec![self.head_size, self.hidden, self.intermediate]
    }

    fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let tables = TABLES.into_iter().zip([self.vocabulary, self.positions.end, self.segments]);
        let tables = tables.map(|(name, rows)| Spec::vector(name.into(), &[rows, self.hidden]));
        let layers = (0..self.layers).flat_map(|layer| self.layer_tensors(layer, shard));
        tables.chain(self.norm_tensors(FIRST_NORM)).chain(layers).collect()
    }

    /// Heads that were for training, and buffers that old checkpoints keep.
    fn ignores(&self, tensor: &str) -> bool {
        ["pooler.", "cls.", "lm_head."].iter().any(|start| tensor.starts_with(start)) || tensor.ends_with("_ids")
    }

    fn cache_heads(&self, shard: Shard) -> Range<usize> {
        self.heads(shard).kv()
    }

    /// No layer's keys are needed once it has attended, so all layers use the same place.
    fn cache(&self, shard: Shard, precision: CachePrecision) -> CacheSpec {
        CacheSpec::attention(1, &self.heads(shard), precision.values)
    }

    fn activations(&self) -> usize {
        8 * self.hidden + 2 * self.intermediate
    }

    fn attention_cost(&self) -> AttentionCost {
        // Twice a decoder's, since each token also sees those after it.
        let products = (4 * self.layers * self.hidden) as f64;
        AttentionCost { fixed: 0.0, products, reads: products / 2.0 }
    }
}
