//! A checkpoint that has been checked in full, with none of its weights read yet.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, ensure};
use bulkhead_core::kv::CacheLayout;
use bulkhead_core::scheduler::CostShape;
use bulkhead_ops::{CacheShape, Encoding, FullBackend, Heads, Model};

use crate::architecture::{Architecture, AttentionCost, CachePrecision, Kind, Spec};
use crate::checkpoint::Checkpoint;
use crate::decoder::{self, Decoder};
use crate::deepseek_v4::{self, DeepSeekV4};
use crate::encoder::{self, Encoder};
use crate::families::{Shape, check_folder, shape_of};
use crate::quantization::Quantization;
use crate::weights::Loader;
use crate::{Pooler, Pooling, Shard, Weights};

pub struct ModelConfig {
    checkpoint: Checkpoint,
    config: serde_json::Value,
    shape: Shape,
    pooling: Option<Pooling>,
    pub precision: CachePrecision,
    is_int8: bool,
}

impl ModelConfig {
    pub fn open(folder: &Path, weights: Weights) -> anyhow::Result<Self> {
        let mut config = check_folder(folder)?;
        if weights == Weights::Random {
            return Self::random(&config);
        }
        let pooling = Pooling::of(&config)?;
        let mut checkpoint = Checkpoint::open(folder, pooling.iter().flat_map(Pooling::folders), &config)?;
        let is_tied = config["tie_word_embeddings"] == true;
        if pooling.is_some() {
            let is_encoder = matches!(shape_of(&config)?, Shape::Encoder(_));
            checkpoint.rename(if is_encoder { encoder::usual_name } else { decoder::usual_name });
        } else if is_tied {
            // As for transformers, a head that is there and is not the embedding wins over the flag.
            config["tie_word_embeddings"] = false.into();
            if let Shape::Decoder(decoder::Shape { embedding_and_head: ends, .. })
            | Shape::DeepSeekV4(deepseek_v4::Shape { embedding_and_head: ends, .. }) = shape_of(&config)?
            {
                config["tie_word_embeddings"] =
                    (!checkpoint.differ([ends.embedding, ends.head.unwrap_or_default()])?).into();
            }
        }
        let shape = shape_of(&config)?;
        let ignores = |name: &str| shape.architecture().ignores(name);
        checkpoint
            .check(all_tensors(&shape, pooling.as_ref()), ignores, Quantization::of(&config)?)
            .with_context(|| format!("cannot serve the checkpoint in {}", folder.display()))?;
        Ok(Self { checkpoint, config, shape, pooling, precision: CachePrecision::default(), is_int8: false })
    }

    /// `config` is what a config.json holds.
    pub fn random(config: &serde_json::Value) -> anyhow::Result<Self> {
        let shape = shape_of(config)?;
        let pooling = Pooling::of(config)?;
        let checkpoint = Checkpoint::random(all_tensors(&shape, pooling.as_ref()), config)?;
        let precision = CachePrecision::default();
        Ok(Self { checkpoint, config: config.clone(), shape, pooling, precision, is_int8: false })
    }

    /// Its config.json, as it is served.
    pub fn config(&self) -> &serde_json::Value {
        &self.config
    }

    /// Its matrices are then quantized as they are loaded.
    pub fn with_int8(self, is_int8: bool) -> anyhow::Result<Self> {
        let is_plain = |spec: Spec| self.checkpoint.tensor(&spec.name).encoding() == Encoding::Bf16;
        let is_plain = || self.architecture().tensors(Shard::ALONE).into_iter().all(is_plain);
        ensure!(!is_int8 || is_plain(), "model.quantize is \"int8\", and the checkpoint is quantized already");
        Ok(Self { is_int8, ..self })
    }

    /// What tells its results from those of the same checkpoint in another form.
    pub fn numerics_digest(&self) -> u64 {
        self.digest() ^ u64::from(self.is_int8)
    }

    /// The config.json of a tiny model that takes the same kernels.
    pub fn miniature_config(&self) -> serde_json::Value {
        crate::miniature::config(&self.shape)
    }

    /// With only its first layers: two or more, and among them one of each kind.
    pub fn abridged(mut self) -> Self {
        match &mut self.shape {
            Shape::Decoder(shape) => shape.layers = covering_prefix(shape.layers, |it| shape.experts_of(it).is_some()),
            Shape::Encoder(shape) => shape.layers = shape.layers.min(2),
            Shape::DeepSeekV4(shape) => {
                let kept = covering_prefix(shape.layers.len(), |layer| shape.layers[layer].reach);
                shape.layers.truncate(kept);
            }
        }
        self
    }

    fn architecture(&self) -> &dyn Architecture {
        self.shape.architecture()
    }

    /// Tells checkpoints apart without reading them whole: it covers the configuration, and each tensor's name,
    /// shape and both ends.
    pub fn digest(&self) -> u64 {
        self.checkpoint.digest()
    }

    pub fn vocabulary(&self) -> u32 {
        self.architecture().vocabulary() as u32
    }

    pub fn max_context(&self) -> u32 {
        let most = self.pooling.as_ref().and_then(|pooling| pooling.max_tokens);
        self.architecture().context().0.min(most.unwrap_or(u32::MAX))
    }

    /// `None` for a model that generates.
    pub fn pooling(&self) -> Option<&Pooling> {
        self.pooling.as_ref()
    }

    /// Otherwise each token sees the whole input, which must then be in one step.
    pub fn is_causal(&self) -> bool {
        !matches!(self.shape, Shape::Encoder(_))
    }

    /// Whether the KV of a prefix is all that is needed of it.
    pub fn can_reuse_prefixes(&self) -> bool {
        self.is_causal() && self.pooling.as_ref().is_none_or(Pooling::reads_only_the_last_token)
    }

    /// Where it is served otherwise than its files say.
    pub fn caveats(&self) -> Vec<String> {
        let (context, full) = self.architecture().context();
        let window = (context < full).then(|| {
            format!(
                "its context is cut from {full} tokens to its sliding window of {context}, within which it is exact"
            )
        });
        let rounded = self.checkpoint.rounded_dtype.map(|dtype| format!("its {dtype} matrices are rounded to bf16"));
        window.into_iter().chain(rounded).collect()
    }

    pub fn cost_shape(&self) -> CostShape {
        let mut layers = 0.0;
        let mut head = 0.0;
        for spec in self.architecture().tensors(Shard::ALONE) {
            match spec.kind {
                Kind::Matrix { traffic, .. } => layers += traffic * spec.values() as f64,
                Kind::Table { .. } if self.pooling.is_none() => head = spec.values() as f64,
                Kind::Table { .. } | Kind::Vector | Kind::Indices { .. } => {}
            }
        }
        let AttentionCost { fixed, products, reads } = self.architecture().attention_cost();
        CostShape {
            attention: products / (layers + fixed),
            logits: head / (layers + fixed),
            context: reads / (layers + head),
        }
    }

    pub fn check_ranks(&self, ranks: usize) -> anyhow::Result<()> {
        let (most, what) = self.architecture().most_ranks();
        ensure!(ranks <= most, "tp = {ranks} is more than the model's {most} {what}");
        Ok(())
    }

    /// Whether that is so of a head's size and of every matrix's inputs.
    pub fn has_widths_in_units_of(&self, unit: usize) -> bool {
        self.architecture().widths().iter().all(|width| width.is_multiple_of(unit))
    }

    /// `None` for a model with no plain attention.
    pub fn plain_heads(&self, shard: Shard) -> Option<Heads> {
        match &self.shape {
            Shape::Decoder(shape) => Some(shape.heads(shard)),
            Shape::Encoder(shape) => Some(shape.heads(shard)),
            Shape::DeepSeekV4(_) => None,
        }
    }

    pub fn kv_heads(&self, shard: Shard) -> Range<u32> {
        let heads = self.architecture().kv_heads(shard);
        heads.start as u32..heads.end as u32
    }

    pub fn cache_shape(&self, shard: Shard) -> CacheShape {
        self.architecture().cache(shard, self.precision).map().shape
    }

    pub fn layout(&self) -> CacheLayout {
        let CacheShape { page_tokens, state_pages, .. } = self.cache_shape(Shard::ALONE);
        CacheLayout { page_tokens: page_tokens as u32, state_pages: state_pages as u32 }
    }

    /// The memory that this rank's share of the weights takes.
    pub fn weight_bytes(&self, shard: Shard) -> u64 {
        let bytes = |spec: Spec| match spec.kind {
            Kind::Vector | Kind::Indices { .. } => 4 * spec.values(),
            Kind::Table { own_rows } | Kind::Matrix { own_rows, .. } => {
                let encoding =
                    if self.is_int8 { Encoding::Int8 } else { self.checkpoint.tensor(&spec.name).encoding() };
                encoding.bytes(own_rows as u64 * spec.shape[1] as u64)
            }
        };
        self.architecture().tensors(shard).into_iter().map(bytes).sum()
    }

    /// The memory that a rank needs for each token in a step.
    pub fn activation_bytes_per_token(&self) -> u64 {
        4 * self.architecture().activations() as u64
    }

    /// Reads this rank's share of the weights, adding to `progress` as it goes.
    pub fn load<B: FullBackend>(
        &self,
        backend: &B,
        shard: Shard,
        progress: Arc<AtomicU64>,
    ) -> anyhow::Result<Box<dyn Model<B>>> {
        let loader = &Loader { backend, checkpoint: &self.checkpoint, progress, is_int8: self.is_int8 };
        let model: std::io::Result<Box<dyn Model<B>>> = match &self.shape {
            Shape::Decoder(shape) => Decoder::load(shape, loader, shard).map(|it| Box::new(it) as _),
            Shape::Encoder(shape) => Encoder::load(shape, loader, shard).map(|it| Box::new(it) as _),
            Shape::DeepSeekV4(shape) => {
                DeepSeekV4::load(shape, self.precision, loader, shard).map(|it| Box::new(it) as _)
            }
        };
        model.context("cannot load the weights")
    }

    pub fn load_pooler(&self) -> anyhow::Result<Option<Pooler>> {
        let norm =
            if let Shape::Decoder(it) = &self.shape { Some((it.embedding_and_head.norm, it.epsilon)) } else { None };
        let load = |pooling| Pooler::load(pooling, norm, &self.checkpoint);
        self.pooling.as_ref().map(load).transpose().context("cannot load the weights")
    }
}

fn all_tensors(shape: &Shape, pooling: Option<&Pooling>) -> Vec<Spec> {
    let mut all = shape.architecture().tensors(Shard::ALONE);
    all.extend(pooling.map(|pooling| pooling.tensors(&all)).unwrap_or_default());
    all
}

/// How many of the first layers it takes to have one of each kind.
fn covering_prefix<Kind: PartialEq>(layers: usize, kind: impl Fn(usize) -> Kind) -> usize {
    let is_first_of_its_kind = |layer: &usize| (0..*layer).all(|earlier| kind(earlier) != kind(*layer));
    (0..layers).rfind(is_first_of_its_kind).map_or(0, |last| last + 1).max(2).min(layers)
}
