//! Reads the keys of a config.json that most families have in common, for each to build its layers from.

use anyhow::{Context, bail, ensure};
use bulkhead_ops::{HeadNorms, Rotation};
use serde_json::Value;

use super::{Attention, Block, Body, Shape};
use crate::config::{self, optional, size, width};
use crate::embedding_and_head::{EMBEDDING, EmbeddingAndHeadShape, HEAD};
use crate::mlp::Mlp;
use crate::{Pooling, rope};

const MAX_WINDOW: usize = 1 << 20;

pub struct Plain<'a> {
    config: &'a Value,
    pub hidden: usize,
    pub query_heads: usize,
    pub layers: usize,
    /// The longest that its positions allow.
    pub context: u32,
}

impl<'a> Plain<'a> {
    pub fn read(config: &'a Value) -> anyhow::Result<Self> {
        Ok(Self {
            config,
            hidden: width(config, "hidden_size", None)?,
            query_heads: size(config, "num_attention_heads", None)?,
            layers: config::plain_layers(config)?,
            context: size(config, "max_position_embeddings", None)? as u32,
        })
    }

    /// With none of the options, and no rotation.
    pub fn unrotated_attention(&self, config: &Value) -> anyhow::Result<Attention> {
        let kv_heads = size(config, "num_key_value_heads", Some(self.query_heads))?;
        ensure!(self.query_heads.is_multiple_of(kv_heads), "num_key_value_heads does not divide num_attention_heads");
        Ok(Attention {
            kv_heads,
            head_size: width(config, "head_dim", Some(self.hidden / self.query_heads))?,
            rotation: Rotation::NONE,
            window: None,
            norms: HeadNorms::None,
            qkv_bias: false,
            output_bias: false,
            is_gated: false,
            has_sinks: false,
            sees_whole_images: false,
            values_are_keys: false,
            scales_scores: true,
        })
    }

    /// With none of the options.
    pub fn attention(&mut self) -> anyhow::Result<Attention> {
        let unrotated = self.unrotated_attention(self.config)?;
        Ok(Attention { rotation: self.rotation(self.config, unrotated.head_size)?, ..unrotated })
    }

    /// The same, but only as much of a head is rotated as `partial_rotary_factor` says.
    pub fn partly_rotated_attention(&mut self) -> anyhow::Result<Attention> {
        let unrotated = self.unrotated_attention(self.config)?;
        let (config, rotated) = rope::take_partial(self.config, unrotated.head_size)?;
        Ok(Attention { rotation: self.rotation(&config, rotated)?, ..unrotated })
    }

    /// Of so many dimensions. It may lengthen the context.
    pub fn rotation(&mut self, config: &Value, dimensions: usize) -> anyhow::Result<Rotation> {
        let rotation;
        (rotation, self.context) = rope::rotation(config, dimensions, self.context as usize)?;
        Ok(rotation)
    }

    /// `sliding_window`, unless no context is longer.
    pub fn window(&self) -> anyhow::Result<Option<usize>> {
        let Some(tokens) = optional(self.config, "sliding_window")?.filter(|it| *it < self.context as usize) else {
            return Ok(None);
        };
        ensure!((1..=MAX_WINDOW).contains(&tokens), "sliding_window is {tokens}, and must be from 1 to {MAX_WINDOW}");
        Ok(Some(tokens))
    }

    /// For each layer, whether it has the window.
    pub fn sliding_layers(&self, by_default: impl Fn(usize) -> bool) -> anyhow::Result<Vec<bool>> {
        layer_types(
            self.config,
            ("layer_types", self.layers),
            &[("sliding_attention", true), ("full_attention", false)],
            by_default,
        )
    }

    /// As wide as this key says.
    pub fn mlp(&self, key: &str) -> anyhow::Result<Mlp> {
        Ok(Mlp::swiglu(self.hidden, width(self.config, key, None)?))
    }

    /// A mixer and then an MLP or experts in each layer, under Llama's names.
    pub fn in_pairs(&self, pair: impl Fn(usize) -> (Body, Body)) -> anyhow::Result<Shape> {
        self.in_blocks(|layer| {
            let (mixer, feed_forward) = pair(layer);
            vec![
                Block::new("input_layernorm", "self_attn", mixer),
                Block::new("post_attention_layernorm", "mlp", feed_forward),
            ]
        })
    }

    pub fn in_blocks(&self, blocks: impl Fn(usize) -> Vec<Block>) -> anyhow::Result<Shape> {
        let config = self.config;
        let layers = Vec::from_iter((0..self.layers).map(blocks));
        ensure!(
            layers.iter().flatten().any(|block| block.body.is_mixer()),
            "none of its layers has attention or a state"
        );
        let is_pooled = Pooling::of(config)?.is_some();
        let drafts = optional::<u8>(config, "num_nextn_predict_layers")?.or(optional(config, "num_mtp_modules")?);
        Ok(Shape {
            embedding_and_head: EmbeddingAndHeadShape {
                head: (optional(config, "tie_word_embeddings")? != Some(true) && !is_pooled).then_some(HEAD),
                is_pooled,
                ..EmbeddingAndHeadShape::new(
                    size(config, "vocab_size", None)?,
                    self.hidden,
                    optional(config, "rms_norm_eps")?.unwrap_or(1e-6),
                    [EMBEDDING, "model.norm.weight"],
                )
            },
            query_heads: self.query_heads,
            context: self.context,
            layers,
            draft_layers: self.layers..self.layers + usize::from(drafts.unwrap_or(0)),
            interleaves_gates_and_ups: false,
            join: None,
            exposed: None,
        })
    }
}

/// What each of so many layers is, by a key that lists their names.
pub fn layer_types<T: Copy>(
    config: &Value,
    (key, layers): (&str, usize),
    known: &[(&str, T)],
    by_default: impl Fn(usize) -> T,
) -> anyhow::Result<Vec<T>> {
    let Some(names) = optional::<Vec<String>>(config, key)? else { return Ok((0..layers).map(by_default).collect()) };
    let kind = |name: &String| match known.iter().find(|(known, _)| known == name) {
        Some((_, kind)) => Ok(*kind),
        None => bail!("{key} has {name:?}, which is not supported"),
    };
    let kinds: Vec<T> = names.iter().map(kind).collect::<anyhow::Result<_>>()?;
    Ok(kinds.get(..layers).with_context(|| format!("{key} is shorter than num_hidden_layers"))?.into())
}
