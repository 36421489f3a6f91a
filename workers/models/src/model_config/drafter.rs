//! What drafts a model's next tokens: a smaller model, or a trained head. Either is loaded as a model of its own.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bulkhead_core::Parallelism;
use bulkhead_ops::Use;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ModelConfig;
use crate::checkpoint::Checkpoint;
use crate::config::read_json;
use crate::decoder::{self, Body, Exposed};
use crate::embedding_and_head::{DRAFT_TO_TARGET, EMBEDDING};
use crate::families::Shape;
use crate::heads::{Head, UNUSED, deepseek_v4, eagle3, mtp};
use crate::quantization::Quantization;
use crate::{CachePrecision, DraftBlock, Shard, Weights};

/// In one of a drafter's steps.
pub const DRAFTER_ROWS: usize = 512;
/// A drafter's own KV. Streams for which that has no room go without drafts.
const MOST_POOL_BYTES: usize = 1 << 30;
const MOST_POOL_CONTEXTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DrafterSource {
    Model(PathBuf),
    /// It is in the model's own checkpoint.
    Mtp,
    Eagle3(PathBuf),
}

impl ModelConfig {
    /// `folder` is this model's own. For a head, the model then leaves the hidden states that it reads.
    pub fn open_drafter(&mut self, source: &DrafterSource, folder: &Path, weights: Weights) -> anyhow::Result<Self> {
        ensure!(self.pooling.is_none(), "model.speculation is set, and this model generates no tokens");
        match source {
            DrafterSource::Model(own) => {
                self.open_draft_model(own, folder, weights).context("model.draft_path cannot draft for this model")
            }
            DrafterSource::Mtp => self.open_mtp(folder, weights).context("model.speculation cannot be \"mtp\""),
            DrafterSource::Eagle3(own) => {
                self.open_eagle3(own, weights).with_context(|| format!("cannot use the head in {}", own.display()))
            }
        }
    }

    fn open_draft_model(&self, own: &Path, folder: &Path, weights: Weights) -> anyhow::Result<Self> {
        let is_head = eagle3::is_one(&read_json(&own.join("config.json"))?);
        ensure!(!is_head, "it is a trained head, so set model.speculation to \"eagle3\"");
        let drafter = Self::open(own, weights)?.with_image_tokens(Some(0))?;
        ensure!(drafter.pooling.is_none(), "it generates no tokens");
        let words = |folder: &Path| Some(read_json(&folder.join("tokenizer.json")).ok()?["model"]["vocab"].take());
        let differ = words(own).zip(words(folder)).is_some_and(|(own, other)| own != other);
        ensure!(!differ, "its tokenizer is another");
        let is_int8 = self.is_int8 && drafter.encodings().is_empty();
        drafter.with_int8(is_int8)
    }

    fn decoder(&self) -> anyhow::Result<&decoder::Shape> {
        let Shape::Decoder(shape) = &self.shape else { bail!("no head of {} is supported", self.config["model_type"]) };
        Ok(shape)
    }

    fn open_mtp(&mut self, folder: &Path, weights: Weights) -> anyhow::Result<Self> {
        type Rename = Box<dyn Fn(&str) -> String>;
        let (head, rename): (_, Rename) = match &self.shape {
            Shape::DeepSeekV4(shape) => (deepseek_v4::read(&self.config, shape)?, Box::new(deepseek_v4::rename)),
            _ => {
                let (head, rename) = mtp::read(&self.config, self.decoder()?)?;
                (head, Box::new(move |name| rename(&decoder::usual_name(name))))
            }
        };
        let open = || {
            let mut checkpoint = Checkpoint::open(folder, std::iter::empty(), &self.config)?;
            checkpoint.rename(rename);
            ensure!(
                checkpoint.has("model.layers.0.") || checkpoint.has("layers.0."),
                "the checkpoint has no layer for multi-token prediction"
            );
            checkpoint.split_experts(false).map(|()| checkpoint)
        };
        let checkpoint = (weights == Weights::Checkpoint).then(open).transpose()?;
        self.with_head(head, checkpoint, self.config.clone())
    }

    fn open_eagle3(&mut self, own: &Path, weights: Weights) -> anyhow::Result<Self> {
        let config = read_json(&own.join("config.json"))?;
        let head = eagle3::read(&config, self.decoder()?)?;
        let open = || {
            let mut checkpoint = Checkpoint::open(own, std::iter::empty(), &config)?;
            checkpoint.rename(eagle3::rename);
            checkpoint.borrow_if_absent(EMBEDDING, &self.checkpoint);
            anyhow::Ok(checkpoint)
        };
        let checkpoint = (weights == Weights::Checkpoint).then(open).transpose()?;
        self.with_head(head, checkpoint, config)
    }

    fn with_head(&mut self, head: Head, checkpoint: Option<Checkpoint>, config: Value) -> anyhow::Result<Self> {
        let Head { shape, exposed } = head;
        let (tensors, quantization) = (shape.architecture().tensors(Shard::ALONE), &Quantization::of(&config)?);
        let ignores =
            |name: &str| name.starts_with(UNUSED) || name == DRAFT_TO_TARGET || shape.architecture().ignores(name);
        let mut checkpoint = match checkpoint {
            Some(mut checkpoint) => checkpoint.check(tensors, ignores, quantization).map(|()| checkpoint)?,
            None => Checkpoint::random(tensors, &config, quantization),
        };
        checkpoint.add_to_digest(b"head");
        match &mut self.shape {
            Shape::Decoder(model) => model.exposed = Some(exposed),
            Shape::DeepSeekV4(model) => model.exposed = Some(exposed),
            Shape::Encoder(_) => unreachable!("no head is read for one"),
        }
        let is_int8 = self.is_int8 && checkpoint.encodings().is_empty();
        let precision = CachePrecision::default();
        Ok(Self {
            checkpoint,
            config,
            shape,
            pooling: None,
            vision: None,
            precision,
            is_int8,
            has_fp8_activations: false,
            has_hints: false,
        })
    }

    /// For a model that a head drafts for: the first layer whose input that reads, if it reads any.
    pub fn first_exposed_layer(&self) -> Option<usize> {
        let exposed = match &self.shape {
            Shape::Decoder(shape) => &shape.exposed,
            Shape::DeepSeekV4(shape) => &shape.exposed,
            Shape::Encoder(_) => &None,
        };
        if let Some(Exposed::Before(layers)) = exposed { layers.iter().copied().min() } else { None }
    }

    /// For a head: the width and the use of the hidden states that it takes.
    pub fn head_input(&self) -> Option<(usize, Use)> {
        match &self.shape {
            Shape::Decoder(shape) => shape.join.map(|join| (join.width(shape.embedding_and_head.hidden), join.usage())),
            Shape::DeepSeekV4(shape) => shape.head.map(|head| (head.parts * head.hidden, head.usage())),
            Shape::Encoder(_) => None,
        }
    }

    /// For a head that drafts all its tokens in one pass.
    pub fn draft_block(&self) -> Option<DraftBlock> {
        let Shape::DeepSeekV4(shape) = &self.shape else { return None };
        Some(shape.head?.dspark?.block)
    }

    /// For a head whose drafts depend on only so many of the last positions.
    pub fn head_window(&self) -> Option<usize> {
        if let Shape::DeepSeekV4(shape) = &self.shape { shape.head.map(|_| shape.window) } else { None }
    }

    /// Whether a token, once it is in the cache, can be taken out again only by starting afresh.
    pub fn has_irreversible_state(&self) -> bool {
        match &self.shape {
            Shape::Decoder(shape) => shape.kinds().iter().any(|body| matches!(body, Body::Recurrent(_))),
            Shape::DeepSeekV4(shape) => shape.head.is_none(),
            Shape::Encoder(_) => false,
        }
    }

    /// The size of its pool, as a drafter.
    pub fn drafter_pages(&self) -> usize {
        let for_contexts = MOST_POOL_CONTEXTS * self.layout(Parallelism::ALONE).pages(self.max_context()) as usize;
        for_contexts.min(MOST_POOL_BYTES / self.cache_shape(Shard::ALONE).page_bytes())
    }

    /// Its pool and what it works in, as a drafter.
    pub fn drafter_workspace_bytes(&self) -> u64 {
        let pool = self.drafter_pages() * self.cache_shape(Shard::ALONE).page_bytes();
        pool as u64 + DRAFTER_ROWS as u64 * (self.activation_bytes_per_token() + 4 * u64::from(self.vocabulary()))
    }
}
