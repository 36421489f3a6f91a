//! Gemma 4's tower: layers like its language model's, and then the mean of each token's patches.

use std::io;

use anyhow::ensure;
use bulkhead_ops::{AttentionLayer, Batch, Coordinates, FullBackend, Gating, Halt, Output, PostNorm, Region, Use};
use serde_json::Value;

use super::layers::{Attention, Features, Layers, Shared, run, run_on_rows};
use super::padding::{PaddedMatrix, matrix, pick, places, unpadded};
use super::processor::{ImageProcessor, Sizing, read_scaling};
use super::shape::{Family, Vision, padded};
use crate::architecture::Spec;
use crate::config::{layers, only, optional, size};
use crate::linear::Linear;
use crate::weights::Loader;
use crate::{known_keys, rope};

const STEM: &str = "model.vision_tower";
const KEYS: &str = "patch_size pooling_kernel_size position_embedding_size standardize use_clipped_linears \
    hidden_activation global_head_dim default_output_length";
const NORMS: [&str; 4] = ["input", "post_attention", "pre_feedforward", "post_feedforward"];
const POSITIONS: &str = "patch_embedder.position_embedding_table";

pub fn read(config: &Value, settings: &Value, most_tokens: Option<usize>) -> anyhow::Result<Vision> {
    let own = &config["vision_config"];
    known_keys::check_model(own, KEYS)?;
    only(own, "hidden_activation", "gelu_pytorch_tanh")?;
    only(own, "use_clipped_linears", false)?;
    let (patch, merge) = (size(own, "patch_size", Some(16))?, size(own, "pooling_kernel_size", Some(3))?);
    only(settings, "patch_size", patch)?;
    only(settings, "pooling_kernel_size", merge)?;
    let [factors, offsets] = read_scaling(settings, None)?;
    let id = |key, usual| anyhow::Ok(optional(config, key)?.unwrap_or(usual));
    let processor = ImageProcessor {
        patch,
        merge,
        sizing: Sizing::Fill,
        most_tokens: most_tokens.map_or_else(|| size(settings, "max_soft_tokens", Some(280)), Ok)?,
        // The tower itself takes them from -1 to 1.
        factors: factors.map(|factor| 2.0 * factor),
        offsets: offsets.map(|offset| 2.0 * offset - 1.0),
        token: id("image_token_id", 258_880)?,
        delimiters: [id("boi_token_id", 255_999)?, id("eoi_token_id", 258_882)?],
        template_has_delimiters: false,
        is_bidirectional: config["use_bidirectional_attention"] == "vision",
    };
    let heads = size(own, "num_attention_heads", Some(12))?;
    ensure!(size(own, "num_key_value_heads", Some(12))? == heads, "its KV heads are fewer than its heads");
    let standardises = optional(own, "standardize")?.unwrap_or(false);
    let mut vision = Vision {
        processor,
        family: Family::Gemma { standardises },
        layers: if own["num_hidden_layers"].is_null() { 16 } else { layers(own)? },
        hidden: size(own, "hidden_size", Some(768))?,
        intermediate: size(own, "intermediate_size", Some(3072))?,
        heads,
        head_size: size(own, "head_dim", Some(64))?,
        rope_theta: rope::theta(own)?.unwrap_or(100.0),
        epsilon: optional(own, "rms_norm_eps")?.unwrap_or(1e-6),
        positions: size(own, "position_embedding_size", Some(10_240))?,
        output: size(config, "hidden_size", None)?,
        tensors: Vec::new(),
    };
    vision.tensors = tensors(&vision, standardises);
    Ok(vision)
}

fn layer_modules(&Vision { hidden, intermediate, heads, head_size, .. }: &Vision, layer: usize) -> [Linear; 7] {
    let attended = heads * head_size;
    let sizes = [
        ("self_attn.q", attended, hidden),
        ("self_attn.k", attended, hidden),
        ("self_attn.v", attended, hidden),
        ("self_attn.o", hidden, attended),
        ("mlp.gate", intermediate, hidden),
        ("mlp.up", intermediate, hidden),
        ("mlp.down", hidden, intermediate),
    ];
    sizes.map(|(name, outputs, inputs)| {
        Linear::new(in_layer(layer, &format!("{name}_proj.linear")), outputs, inputs).unquantized()
    })
}

fn in_layer(layer: usize, name: &str) -> String {
    format!("{STEM}.encoder.layers.{layer}.{name}")
}

/// From pixels, and to the language model.
fn end_modules(vision: &Vision) -> [Linear; 2] {
    [
        Linear::new(format!("{STEM}.patch_embedder.input_proj"), vision.hidden, vision.patch_values()).unquantized(),
        Linear::new("model.embed_vision.embedding_projection".into(), vision.output, vision.hidden).unquantized(),
    ]
}

fn tensors(vision: &Vision, standardises: bool) -> Vec<Spec> {
    let hidden = vision.hidden;
    let modules = (0..vision.layers).flat_map(|layer| layer_modules(vision, layer)).chain(end_modules(vision));
    let mut all = Vec::from_iter(modules.flat_map(|module| module.tensors(module.outputs, 1.0)));
    for layer in 0..vision.layers {
        all.extend(NORMS.map(|name| Spec::vector(in_layer(layer, &format!("{name}_layernorm.weight")), &[hidden])));
        all.extend(
            ["q", "k"].map(|name| {
                Spec::vector(in_layer(layer, &format!("self_attn.{name}_norm.weight")), &[vision.head_size])
            }),
        );
    }
    all.push(Spec::vector(format!("{STEM}.{POSITIONS}"), &[2, vision.positions, hidden]));
    all.extend(
        ["bias", "scale"]
            .map(|part| Spec::vector(format!("{STEM}.std_{part}"), &[hidden]))
            .into_iter()
            .filter(|_| standardises),
    );
    all
}

pub struct Loaded<B: FullBackend> {
    patch_embedding: B::Matrix,
    /// For columns, and for rows.
    positions: [Vec<f32>; 2],
    layers: Vec<Layer<B>>,
    /// What is taken from each mean, and what it is then multiplied by.
    standard: [Vec<f32>; 2],
    ones: B::Vector,
    projection: B::Matrix,
    features: B::Tensor,
}

struct Layer<B: FullBackend> {
    norms: [(B::Vector, PostNorm<B::Vector>); 2],
    attention: Attention<B>,
    up: B::Matrix,
    down: B::Matrix,
}

impl<B: FullBackend> Layer<B> {
    fn load(vision: &Vision, layer: usize, cache: Region, loader: &Loader<B>) -> io::Result<Self> {
        let Vision { hidden, intermediate, head_size, epsilon, .. } = *vision;
        let [queries, keys, values, output, gates, ups, down] = &layer_modules(vision, layer);
        // Each half of a head is rotated by itself. With the middle quarters swapped, they are one rotation.
        let quarter = head_size / 4;
        let rotated = places([0, 2, 1, 3].into_iter().flat_map(|part| part * quarter..(part + 1) * quarter));
        let plain = places(0..head_size);
        let mut qkv = PaddedMatrix::new(unpadded(hidden));
        for (module, order) in [(queries, &rotated), (keys, &rotated), (values, &plain)] {
            qkv.add(loader, module, &vision.head_places(0, order), 1.0)?;
        }
        // A norm over a padded head comes out too large, and the kernels divide scores by the root of its size.
        let share = vision.head_share();
        let mut head_norms = Vec::new();
        for (name, factor) in [("q", share * (padded(head_size) as f32).sqrt()), ("k", share)] {
            let weights = loader.values(&in_layer(layer, &format!("self_attn.{name}_norm.weight")))?;
            head_norms.extend(pick(&weights, &rotated).map(|weight| weight * factor));
        }
        let mut up = PaddedMatrix::new(unpadded(hidden));
        [gates, ups].into_iter().try_for_each(|module| up.add(loader, module, &places(0..intermediate), 1.0))?;
        let norm = |index: usize| loader.whole_vector(&in_layer(layer, &format!("{}_layernorm.weight", NORMS[index])));
        let both = |index| {
            io::Result::Ok((norm(index)?, PostNorm { weights: norm(index + 1)?, epsilon, adds: true, scale: 1.0 }))
        };
        Ok(Self {
            norms: [both(0)?, both(2)?],
            attention: Attention {
                qkv: qkv.load(loader)?,
                layer: AttentionLayer {
                    norm_weights: Some(loader.backend.load_vector(head_norms)?),
                    epsilon: epsilon * share * share,
                    ..AttentionLayer::plain(vision.attention_heads(), cache)
                },
                output: matrix(loader, output, [unpadded(hidden), vision.head_places(0, &plain)], share)?,
            },
            up: up.interleaved().load(loader)?,
            down: matrix(loader, down, [unpadded(hidden), places(0..intermediate)], 1.0)?,
        })
    }

    fn run(&self, backend: &B, shared: &mut Shared<B>, prepared: &B::Prepared) {
        let [(before_attention, after_attention), (before_mlp, after_mlp)] = &self.norms;
        backend.rms_norm(&shared.residual, before_attention, after_attention.epsilon, &mut shared.normed);
        shared.attend(backend, &self.attention, prepared);
        let Shared { residual, spare, normed, attended, activated, .. } = shared;
        backend.linear(attended, &self.attention.output, Output::Store(0), spare);
        backend.post_norm(spare, after_attention, residual, Some((before_mlp, normed)));
        backend.linear(normed, &self.up, Output::Gated { column: 0, gating: Gating::GELU }, activated);
        backend.linear(activated, &self.down, Output::Store(0), spare);
        backend.post_norm(spare, after_mlp, residual, None);
    }
}

impl<B: FullBackend> Loaded<B> {
    pub fn load(vision: &Vision, standardises: bool, cache: Region, loader: &Loader<B>) -> io::Result<Self> {
        let Vision { hidden, processor: ImageProcessor { most_tokens, merge, .. }, .. } = *vision;
        let [pixels, projection] = &end_modules(vision);
        let table = loader.checkpoint.tensor(&format!("{STEM}.{POSITIONS}"));
        let positions = |first: usize| table.read_values(first * hidden..(first + most_tokens * merge) * hidden);
        let standard = |part, neutral| {
            if standardises { loader.values(&format!("{STEM}.std_{part}")) } else { Ok(vec![neutral; hidden]) }
        };
        Ok(Self {
            patch_embedding: matrix(loader, pixels, [unpadded(hidden), places(0..pixels.inputs)], 1.0)?,
            positions: [positions(0)?, positions(vision.positions)?],
            layers: (0..vision.layers)
                .map(|layer| Layer::load(vision, layer, cache, loader))
                .collect::<io::Result<_>>()?,
            standard: [standard("bias", 0.0)?, standard("scale", 1.0)?],
            ones: loader.backend.load_vector(vec![1.0; hidden])?,
            projection: loader.matrix(&projection.whole())?,
            features: loader.backend.tensor_of(most_tokens, vision.output, Use::Exact)?,
        })
    }
}

impl<B: FullBackend> Layers<B> for Loaded<B> {
    fn position_embeddings(&self, patches: &[Coordinates], _: [u32; 2]) -> Vec<f32> {
        let hidden = self.standard[0].len();
        let of = |axis: usize, index: u32| &self.positions[axis][index as usize * hidden..][..hidden];
        patches.iter().flat_map(|&[_, row, column]| of(0, column).iter().zip(of(1, row)).map(|(x, y)| x + y)).collect()
    }

    fn run(&mut self, backend: &mut B, shared: &mut Shared<B>, batch: &Batch) -> Result<Features, Halt> {
        run(backend, batch, |backend, step| {
            let prepared = &shared.prepare(backend, step);
            backend.linear(&shared.pixels, &self.patch_embedding, Output::Add(0), &mut shared.residual);
            self.layers.iter().for_each(|layer| layer.run(backend, shared, prepared));
        })?;
        let Vision { hidden, epsilon, .. } = shared.vision;
        let each = shared.vision.patches_per_token();
        let [biases, scales] = &self.standard;
        let pool = |patches: &[f32], column: usize| {
            let mean = patches[column..].iter().step_by(hidden).sum::<f32>() / each as f32;
            (mean * (hidden as f32).sqrt() - biases[column]) * scales[column]
        };
        let patches = backend.values(&shared.residual, batch.tokens.len())?;
        let pooled =
            patches.chunks_exact(each * hidden).flat_map(|own| (0..hidden).map(move |column| pool(own, column)));
        backend.fill(&Vec::from_iter(pooled), &mut shared.spare)?;
        run_on_rows(backend, |backend| {
            backend.rms_norm(&shared.spare, &self.ones, epsilon, &mut shared.normed);
            backend.linear(&shared.normed, &self.projection, Output::Store(0), &mut self.features);
        })?;
        Ok(vec![backend.values(&self.features, batch.tokens.len() / each)?])
    }
}
