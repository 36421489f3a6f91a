//! A checkpoint that has been checked in full, with none of its weights read yet.

mod drafter;
mod layout;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, ensure};
use bulkhead_core::scheduler::CostShape;
use bulkhead_ops::{Affine, AllOperations, Encoding, FullBackend, Heads, Model, Precision};
pub use drafter::{DRAFTER_ROWS, DrafterSource};

use crate::architecture::{Architecture, AttentionCost, CachePrecision, Kind, Spec};
use crate::checkpoint::Checkpoint;
use crate::decoder::{self, Body, Decoder};
use crate::deepseek_v4::{DeepSeekV4, Version};
use crate::encoder::{self, Encoder};
use crate::families::{Shape, check_folder, shape_of, tokenizer_files};
use crate::quantization::Quantization;
use crate::vision::{self, ImageEncoder, Tower, Vision};
use crate::weights::Loader;
use crate::workspace::Workspace;
use crate::{Adapter, Pooler, Pooling, Shard, Weights};

pub struct ModelConfig {
    checkpoint: Checkpoint,
    config: serde_json::Value,
    shape: Shape,
    pooling: Option<Pooling>,
    vision: Option<Vision>,
    pub precision: CachePrecision,
    is_int8: bool,
    has_fp8_activations: bool,
    has_hints: bool,
}

/// The keys of `[model]` that change how a checkpoint is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ModelOptions {
    pub is_int8: bool,
    pub is_kv_fp8: bool,
    pub has_fp8_activations: bool,
    pub max_image_tokens: Option<u32>,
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
        match shape_of(&config)? {
            Shape::Encoder(_) => checkpoint.rename(encoder::usual_name),
            Shape::Decoder(shape) => {
                checkpoint.rename(decoder::usual_name);
                checkpoint.split_experts(shape.interleaves_gates_and_ups)?;
            }
            Shape::DeepSeekV4(_) => {}
        }
        if is_tied && pooling.is_none() {
            // As for transformers, a head that is there and is not the embedding wins over the flag.
            config["tie_word_embeddings"] = false.into();
            let ends = match shape_of(&config)? {
                Shape::Decoder(shape) => shape.embedding_and_head,
                Shape::DeepSeekV4(shape) => shape.embedding_and_head,
                Shape::Encoder(_) => unreachable!("an encoder is always pooled"),
            };
            config["tie_word_embeddings"] =
                (!checkpoint.differ([ends.embedding, ends.head.unwrap_or_default()])?).into();
        }
        if Vision::of(&config).is_ok_and(|vision| !vision.tensors.iter().any(|spec| checkpoint.has(&spec.name))) {
            vision::refuse_images(&mut config, "its checkpoint has no vision tower");
        }
        let vision = Vision::of(&config).ok();
        let mut shape = shape_of(&config)?;
        if let Shape::DeepSeekV4(shape) = &mut shape
            && let Some(engram) = &mut shape.engram
        {
            engram.read_classes(&folder.join(tokenizer_files(&config)[0]))?;
            checkpoint.add_to_digest(bytemuck::cast_slice(&engram.classes));
        }
        let ignores = |name: &str| shape.architecture().ignores(name);
        let quantization = &Quantization::of(&config)?;
        checkpoint
            .check(all_tensors(&shape, pooling.as_ref(), vision.as_ref()), ignores, quantization)
            .with_context(|| format!("cannot serve the checkpoint in {}", folder.display()))?;
        Ok(Self {
            checkpoint,
            config,
            shape,
            pooling,
            vision,
            precision: CachePrecision::default(),
            is_int8: false,
            has_fp8_activations: false,
            has_hints: quantization.has_hints,
        })
    }

    /// `config` is what a config.json holds.
    pub fn random(config: &serde_json::Value) -> anyhow::Result<Self> {
        let shape = shape_of(config)?;
        let pooling = Pooling::of(config)?;
        let vision = Vision::of(config).ok();
        let quantization = &Quantization::of(config)?;
        let checkpoint =
            Checkpoint::random(all_tensors(&shape, pooling.as_ref(), vision.as_ref()), config, quantization);
        let precision = CachePrecision::default();
        Ok(Self {
            checkpoint,
            config: config.clone(),
            shape,
            pooling,
            vision,
            precision,
            is_int8: false,
            has_fp8_activations: false,
            has_hints: quantization.has_hints,
        })
    }

    /// Its config.json, as it is served.
    pub fn config(&self) -> &serde_json::Value {
        &self.config
    }

    pub fn with_options(self, options: ModelOptions) -> anyhow::Result<Self> {
        self.with_int8(options.is_int8)?
            .with_fp8_activations(options.has_fp8_activations)?
            .with_fp8_kv(options.is_kv_fp8)?
            .with_image_tokens(options.max_image_tokens)
    }

    /// Its matrices are then quantized as they are loaded.
    pub fn with_int8(self, is_int8: bool) -> anyhow::Result<Self> {
        ensure!(
            !is_int8 || self.encodings().is_empty(),
            "model.quantize is \"int8\", and the checkpoint is quantized already"
        );
        Ok(Self { is_int8, ..self })
    }

    /// `model.activations`.
    pub fn with_fp8_activations(self, has_fp8_activations: bool) -> anyhow::Result<Self> {
        ensure!(
            !has_fp8_activations || self.encodings().into_iter().any(Encoding::can_take_fp8_inputs),
            "model.activations is \"fp8\", which needs a checkpoint in fp8 or MXFP4"
        );
        Ok(Self { has_fp8_activations, ..self })
    }

    pub fn has_fp8_activations(&self) -> bool {
        self.has_fp8_activations
    }

    /// `model.kv_dtype`. Index keys and states stay as they are.
    pub fn with_fp8_kv(mut self, is_fp8: bool) -> anyhow::Result<Self> {
        ensure!(!is_fp8 || self.is_causal(), "model.kv_dtype is \"fp8\", and this model keeps no KV between steps");
        self.precision.values = if is_fp8 { Precision::Fp8 } else { Precision::Bf16 };
        Ok(self)
    }

    pub fn has_fp8_kv(&self) -> bool {
        self.precision.values == Precision::Fp8
    }

    /// That of its vision tower's keys and values.
    pub fn tower_precision(&self) -> CachePrecision {
        CachePrecision { values: self.precision.values.at_least_bf16(), ..self.precision }
    }

    /// `model.max_image_tokens`.
    pub fn with_image_tokens(mut self, most: Option<u32>) -> anyhow::Result<Self> {
        vision::limit_image_tokens(&mut self.config, None);
        let can_read = Vision::of(&self.config).is_ok();
        self.vision = None;
        vision::limit_image_tokens(&mut self.config, most);
        if most != Some(0) && (can_read || most.is_some()) {
            ensure!(can_read, "model.max_image_tokens is set, and the model reads only text");
            self.vision = Some(Vision::of(&self.config).context("model.max_image_tokens does not suit the model")?);
        }
        Ok(self)
    }

    /// `None` for a model that reads only text.
    pub fn vision(&self) -> Option<&Vision> {
        self.vision.as_ref()
    }

    /// The tokens that must be able to go into one step.
    pub fn least_chunk_tokens(&self) -> u32 {
        let image = self.vision().map(|vision| &vision.processor).filter(|processor| processor.is_bidirectional);
        if self.is_causal() { image.map_or(0, |processor| processor.most_tokens as u32) } else { self.max_context() }
    }

    /// What an image adds to each of its rows.
    pub fn feature_values(&self) -> usize {
        self.vision().map_or(0, |vision| vision.levels() * vision.output)
    }

    /// What tells its results from those of the same checkpoint in another form.
    pub fn numerics_digest(&self) -> u64 {
        // Releases that cut the context to a window laid out the same checkpoint's cache otherwise.
        let has_windows = self.plain_heads(Shard::ALONE).iter().any(|heads| heads.window().is_some());
        let options = [self.is_int8, has_windows, self.has_fp8_kv(), self.has_fp8_activations];
        self.digest() ^ options.into_iter().rfold(0, |bits, is_on| bits << 1 | u64::from(is_on))
    }

    /// The config.json of a tiny model that takes the same kernels.
    pub fn miniature_config(&self) -> serde_json::Value {
        crate::miniature::config(&self.shape, self.encodings().contains(&Encoding::Fp8))
    }

    /// Whether it has operations that its miniature lacks.
    pub fn outgrows_its_miniature(&self) -> bool {
        let is_plain = |name: &str| ["llama", "mistral", "qwen3", "qwen3_moe", "deepseek_v4"].contains(&name);
        let has_factors =
            |spec: &Spec| matches!(spec.kind, Kind::Matrix { .. }) && self.checkpoint.matrix(&spec.name).has_factors();
        !self.config["model_type"].as_str().is_some_and(is_plain)
            || self.architecture().tensors(Shard::ALONE).iter().any(has_factors)
    }

    /// Whether some of its layers look up n-grams, or read entries that others made.
    pub fn has_ngrams_or_shared_entries(&self) -> bool {
        matches!(&self.shape, Shape::DeepSeekV4(shape) if shape.version == Version::V41)
    }

    /// Those of its quantized matrices.
    pub fn encodings(&self) -> BTreeSet<Encoding> {
        self.checkpoint.encodings()
    }

    /// With only its first layers: two or more, and among them one of each kind.
    pub fn abridged(mut self) -> Self {
        match &mut self.shape {
            Shape::Decoder(shape) => {
                let kept = covering_prefix(shape.layers.len(), |layer| &shape.layers[layer]);
                shape.layers.truncate(kept);
            }
            Shape::Encoder(shape) => shape.layers = shape.layers.min(2),
            Shape::DeepSeekV4(shape) => {
                let matrices = |layer: usize| (shape.layers[layer].compressor(), shape.ngram_table(layer).is_some());
                let kept = covering_prefix(shape.layers.len(), matrices);
                shape.engram.iter_mut().for_each(|engram| engram.shrink_tables());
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
        self.architecture().context().min(most.unwrap_or(u32::MAX))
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
        let hints = self.has_hints.then(|| match self.has_fp8_kv() {
            _ if self.has_fp8_activations => {
                "any scales that it has for its activations or its KV cache are not used".into()
            }
            true => "its activations stay in bf16, and any scales that it has for its KV cache are not used".into(),
            false => "its activations and its KV cache stay in bf16, though it would have them quantized".into(),
        });
        let rounded = self.checkpoint.rounded_dtype.map(|dtype| format!("its {dtype} matrices are rounded to bf16"));
        let is_multimodal = !self.config["vision_config"].is_null();
        let images = Vision::of(&self.config).err().filter(|_| is_multimodal);
        hints.into_iter().chain(rounded).chain(images.map(|why| format!("it reads only text, since {why:#}"))).collect()
    }

    /// The weights that a token meets, in its layers and in its head.
    fn weights_in_use(&self) -> (f64, f64) {
        let mut layers = 0.0;
        let mut head = 0.0;
        for spec in self.architecture().tensors(Shard::ALONE) {
            match spec.kind {
                Kind::Matrix { traffic, .. } => layers += traffic * spec.values() as f64,
                Kind::Table { .. } if self.pooling.is_none() => head = spec.values() as f64,
                Kind::Table { .. } | Kind::Rows { .. } | Kind::Vector | Kind::Indices { .. } | Kind::Computed => {}
            }
        }
        (layers, head)
    }

    /// What a pass of this drafter takes, as a share of one of `drafted` on a single rank.
    pub fn cost_share_of(&self, drafted: &Self) -> f64 {
        let [own, other] = [self, drafted].map(Self::weights_in_use).map(|(layers, head)| layers + head);
        own / other
    }

    pub fn cost_shape(&self, drafter: f64) -> CostShape {
        let (layers, head) = self.weights_in_use();
        let AttentionCost { fixed, products, reads } = self.architecture().attention_cost();
        CostShape {
            attention: products / (layers + fixed),
            logits: head / (layers + fixed),
            context: reads / (layers + head),
            image: self.vision().map_or([0.0; 2], Vision::products).map(|products| products / (layers + fixed)),
            drafter,
        }
    }

    /// Whether that is so of a head's size and of every matrix's inputs.
    pub fn has_widths_in_units_of(&self, unit: usize) -> bool {
        self.architecture()
            .widths()
            .into_iter()
            .chain(self.vision().map(|vision| vision.hidden))
            .all(|width| width.is_multiple_of(unit))
    }

    /// Each kind that it has for plain attention.
    pub fn plain_heads(&self, shard: Shard) -> Vec<Heads> {
        match &self.shape {
            Shape::Decoder(shape) => shape.heads(shard),
            Shape::Encoder(shape) => vec![shape.heads(shard)],
            Shape::DeepSeekV4(_) => Vec::new(),
        }
    }

    /// The size of the largest head or entry that it attends to, and of the largest key of a recurrent layer.
    pub fn largest_heads(&self) -> (usize, usize) {
        let sizes = |body: &Body| match body {
            Body::Attention(own) => (own.head_size, 0),
            Body::Latent(own) => (own.entry_size(), 0),
            Body::Recurrent(own) => (0, own.key_size),
            _ => (0, 0),
        };
        match &self.shape {
            Shape::Decoder(shape) => {
                shape.kinds().into_iter().map(sizes).fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
            }
            Shape::Encoder(shape) => (shape.head_size, 0),
            Shape::DeepSeekV4(shape) => (shape.head_size, 0),
        }
    }

    /// The memory that this rank's share of the weights takes.
    pub fn weight_bytes(&self, shard: Shard) -> u64 {
        let bytes = |spec: Spec| match spec.kind {
            Kind::Vector | Kind::Indices { .. } => 4 * spec.values(),
            Kind::Rows { own_rows } => {
                4 * (own_rows * self.checkpoint.matrix(&spec.name).encoding().row_words(spec.shape[1])) as u64
            }
            Kind::Computed => Encoding::Bf16.bytes(spec.values()),
            Kind::Table { own_rows, .. } | Kind::Matrix { own_rows, .. } => {
                let matrix = self.checkpoint.matrix(&spec.name);
                let encoding = if self.is_int8 { Encoding::Int8 } else { matrix.encoding() };
                let affine = if matrix.has_factors() { own_rows * size_of::<Affine>() } else { 0 };
                encoding.bytes(own_rows as u64 * spec.shape[1] as u64) + affine as u64
            }
        };
        self.architecture().tensors(shard).into_iter().map(bytes).chain(self.vision().map(Vision::weight_bytes)).sum()
    }

    /// The memory that a rank needs for each token in a step.
    pub fn activation_bytes_per_token(&self) -> u64 {
        4 * (self.architecture().activations() + self.feature_values()) as u64
    }

    /// Reads this rank's share of the weights, adding to `progress` as it goes.
    pub fn load<B: AllOperations>(
        &self,
        backend: &B,
        shard: Shard,
        progress: Arc<AtomicU64>,
    ) -> anyhow::Result<Box<dyn Model<B>>> {
        let loader = &Loader {
            backend,
            checkpoint: &self.checkpoint,
            progress,
            is_int8: self.is_int8,
            has_fp8_activations: self.has_fp8_activations,
            workspace: Workspace::new(backend),
        };
        let model: std::io::Result<Box<dyn Model<B>>> = match &self.shape {
            Shape::Decoder(shape) => Decoder::load(shape, self.precision, loader, shard).map(|it| Box::new(it) as _),
            Shape::Encoder(shape) => Encoder::load(shape, self.precision, loader, shard).map(|it| Box::new(it) as _),
            Shape::DeepSeekV4(shape) => {
                DeepSeekV4::load(shape, self.precision, loader, shard).map(|it| Box::new(it) as _)
            }
        };
        self.checkpoint.unmap();
        model.context("cannot load the weights")
    }

    /// `backend` makes one with [`Vision::pool`], for steps of [`Vision::most_patches`] rows.
    pub fn load_tower<B: FullBackend>(
        &self,
        backend: impl FnOnce(&Vision) -> anyhow::Result<B>,
        progress: Arc<AtomicU64>,
    ) -> anyhow::Result<Option<Box<dyn ImageEncoder>>> {
        let Some(vision) = self.vision() else { return Ok(None) };
        let tower = Tower::load(vision, (&self.checkpoint, self.tower_precision()), backend(vision)?, progress);
        Ok(Some(Box::new(tower.context("cannot load the vision tower")?)))
    }

    pub fn read_adapter(&self, folder: &Path) -> anyhow::Result<Adapter> {
        let Shape::Decoder(shape) = &self.shape else { anyhow::bail!("this family of models takes no adapters") };
        let parts = shape.adaptable_products(Shard::ALONE).into_iter().flatten();
        let mut modules = Vec::from_iter(parts.map(|(linear, ..)| linear));
        modules.sort_by(|a, b| a.module.cmp(&b.module));
        modules.dedup_by(|a, b| a.module == b.module);
        Adapter::read(folder, &modules, decoder::usual_name)
    }

    /// Whether the other's weights can take the place of its own, with the same memory, cache and tokens.
    pub fn has_the_shape_of(&self, other: &Self) -> bool {
        let outline = |it: &Self| {
            let tensors = it.architecture().tensors(Shard::ALONE).into_iter().map(|spec| (spec.name, spec.shape));
            let sizes = (it.weight_bytes(Shard::ALONE), it.max_context(), it.cache_shape(Shard::ALONE));
            (Vec::from_iter(tensors), sizes)
        };
        outline(self) == outline(other)
    }

    pub fn load_pooler(&self) -> anyhow::Result<Option<Pooler>> {
        let ends = if let Shape::Decoder(shape) = &self.shape { Some(&shape.embedding_and_head) } else { None };
        let load = |pooling| {
            let norm = ends.map(|ends| ends.norm_weights(&self.checkpoint).map(|weights| (weights, ends.epsilon)));
            Pooler::load(pooling, norm.transpose()?, &self.checkpoint)
        };
        self.pooling.as_ref().map(load).transpose().context("cannot load the weights")
    }
}

fn all_tensors(shape: &Shape, pooling: Option<&Pooling>, vision: Option<&Vision>) -> Vec<Spec> {
    let mut all = shape.architecture().tensors(Shard::ALONE);
    all.extend(pooling.map(|pooling| pooling.tensors(&all)).unwrap_or_default());
    all.extend(vision.iter().flat_map(|vision| vision.tensors.clone()));
    all
}

/// How many of the first layers it takes to have one of each kind.
fn covering_prefix<Kind: PartialEq>(layers: usize, kind: impl Fn(usize) -> Kind) -> usize {
    let is_first_of_its_kind = |layer: &usize| (0..*layer).all(|earlier| kind(earlier) != kind(*layer));
    (0..layers).rfind(is_first_of_its_kind).map_or(0, |last| last + 1).max(2).min(layers)
}
