//! The tower of Qwen3-VL and Qwen3.5: layer norms, biases throughout, and mergers that join a token's patches.

use std::io;

use anyhow::ensure;
use bulkhead_ops::{AttentionLayer, Batch, Coordinates, FullBackend, Gelu, Halt, LayerNorm, Output, Region, Use};
use serde_json::Value;

use super::layers::{Attention, Features, Layers, Shared, run, run_on_rows};
use super::padding::{PaddedMatrix, matrix, places, unpadded};
use super::processor::{ImageProcessor, MAX_TOKENS, Sizing, read_scaling};
use super::shape::{Family, Vision, padded};
use crate::architecture::Spec;
use crate::config::{layers, only, optional, size};
use crate::linear::Linear;
use crate::weights::Loader;
use crate::{known_keys, rope};

const STEM: &str = "model.visual";
const KEYS: &str = "depth num_heads in_channels num_position_embeddings out_hidden_size patch_size spatial_merge_size \
    temporal_patch_size deepstack_visual_indexes";
/// The mean and the deviation of CLIP's images.
const NORMALISATION: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];
/// The tokens that a merger takes at a time.
const MERGER_ROWS: usize = 512;

pub fn read(config: &Value, settings: &Value, most_tokens: Option<usize>) -> anyhow::Result<Vision> {
    let own = &config["vision_config"];
    known_keys::check_model(own, KEYS)?;
    only(own, "hidden_act", "gelu_pytorch_tanh")?;
    only(own, "in_channels", 3)?;
    let [patch, merge, frames] = [("patch_size", 16), ("spatial_merge_size", 2), ("temporal_patch_size", 2)]
        .map(|(key, usual)| size(own, key, Some(usual)));
    let (patch, merge, frames) = (patch?, merge?, frames?);
    for (key, value) in [("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", frames)] {
        only(settings, key, value)?;
    }
    let token_pixels = (patch as f64 * merge as f64).powi(2);
    let bound = |older, newer, usual: f64| {
        anyhow::Ok(optional(settings, older)?.or(optional(&settings["size"], newer)?).unwrap_or(usual))
    };
    let stated = bound("max_pixels", "longest_edge", 28.0 * 28.0 * 1280.0)?.min(MAX_TOKENS as f64 * token_pixels);
    let most = most_tokens.map_or(stated, |tokens| tokens as f64 * token_pixels);
    // Sides are rounded up to reach the least, which must leave room for that.
    let least = bound("min_pixels", "shortest_edge", 56.0 * 56.0)?.min(if most < stated { most / 4.0 } else { most });
    let [factors, offsets] = read_scaling(settings, Some(NORMALISATION))?;
    let is_vl = config["model_type"].as_str().is_some_and(|it| it.starts_with("qwen3_vl"));
    let ids = if is_vl { [151_655, 151_652, 151_653] } else { [248_056, 248_053, 248_054] };
    let id = |key, usual| anyhow::Ok(optional(config, key)?.unwrap_or(usual));
    let processor = ImageProcessor {
        patch,
        merge,
        sizing: Sizing::Within { least, most },
        most_tokens: (most / token_pixels) as usize,
        factors,
        offsets,
        token: id("image_token_id", ids[0])?,
        delimiters: [id("vision_start_token_id", ids[1])?, id("vision_end_token_id", ids[2])?],
        template_has_delimiters: true,
        is_bidirectional: false,
    };
    let (hidden, heads, depth) =
        (size(own, "hidden_size", Some(1152))?, size(own, "num_heads", Some(16))?, size(own, "depth", Some(27))?);
    let deepstack = optional(own, "deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]);
    let deepstack: Vec<usize> = if is_vl { deepstack } else { Vec::new() };
    let is_rising = deepstack.is_sorted_by(|one, next| one < next) && deepstack.iter().all(|layer| *layer < depth);
    ensure!(is_rising && deepstack.len() <= layers(config)?, "deepstack_visual_indexes does not fit the layers");
    let output = size(config, "hidden_size", None)?;
    only(own, "out_hidden_size", output)?;
    ensure!(hidden.is_multiple_of(heads) && depth <= 1024, "num_heads or depth makes no sense");
    let mut vision = Vision {
        processor,
        layers: depth,
        hidden,
        intermediate: size(own, "intermediate_size", Some(4304))?,
        heads,
        head_size: hidden / heads,
        rope_theta: rope::theta(own)?.unwrap_or(10_000.0),
        epsilon: 1e-6,
        positions: size(own, "num_position_embeddings", Some(2304))?,
        output,
        tensors: Vec::new(),
        family: Family::Qwen { frames, deepstack },
    };
    vision.tensors = tensors(&vision, frames);
    Ok(vision)
}

fn linear(name: String, outputs: usize, inputs: usize) -> Linear {
    Linear::new(format!("{STEM}.{name}"), outputs, inputs).with_bias(true).unquantized()
}

fn block_modules(&Vision { hidden, intermediate, .. }: &Vision, layer: usize) -> [Linear; 4] {
    let sizes = [
        ("attn.qkv", 3 * hidden, hidden),
        ("attn.proj", hidden, hidden),
        ("mlp.linear_fc1", intermediate, hidden),
        ("mlp.linear_fc2", hidden, intermediate),
    ];
    sizes.map(|(name, outputs, inputs)| linear(format!("blocks.{layer}.{name}"), outputs, inputs))
}

/// The first level's merger has its norm before the patches are joined, and the others after.
fn merger_modules(vision: &Vision, level: usize) -> ((String, usize), [Linear; 2]) {
    let stem = level.checked_sub(1).map_or("merger".into(), |index| format!("deepstack_merger_list.{index}"));
    let joined = vision.hidden * vision.patches_per_token();
    let norm = (format!("{stem}.norm"), if level == 0 { vision.hidden } else { joined });
    (
        norm,
        [
            linear(format!("{stem}.linear_fc1"), joined, joined),
            linear(format!("{stem}.linear_fc2"), vision.output, joined),
        ],
    )
}

fn tensors(vision: &Vision, frames: usize) -> Vec<Spec> {
    let Vision { hidden, processor: ImageProcessor { patch, .. }, .. } = *vision;
    let vector = |name: &str, shape: &[usize]| Spec::vector(format!("{STEM}.{name}"), shape);
    let mut all = vec![
        vector("patch_embed.proj.weight", &[hidden, 3, frames, patch, patch]),
        vector("patch_embed.proj.bias", &[hidden]),
        vector("pos_embed.weight", &[vision.positions, hidden]),
    ];
    let mut add = |norms: &[(String, usize)], modules: &[Linear]| {
        all.extend(
            norms
                .iter()
                .flat_map(|(name, size)| ["weight", "bias"].map(|part| vector(&format!("{name}.{part}"), &[*size]))),
        );
        all.extend(modules.iter().flat_map(|module| module.tensors(module.outputs, 1.0)));
    };
    for layer in 0..vision.layers {
        add(&[1, 2].map(|index| (format!("blocks.{layer}.norm{index}"), hidden)), &block_modules(vision, layer));
    }
    for (norm, modules) in (0..vision.levels()).map(|level| merger_modules(vision, level)) {
        add(&[norm], &modules);
    }
    all
}

pub struct Loaded<B: FullBackend> {
    /// One for each frame.
    patch_embeddings: Vec<B::Matrix>,
    /// A square of rows, which is stretched over the image.
    positions: Vec<f32>,
    hidden: usize,
    blocks: Vec<Block<B>>,
    deepstack: Vec<usize>,
    mergers: Vec<Merger<B>>,
    raised: B::Tensor,
    merging: Merging<B>,
}

struct Block<B: FullBackend> {
    norms: [LayerNorm<B::Vector>; 2],
    attention: Attention<B>,
    up: B::Matrix,
    down: B::Matrix,
}

struct Merger<B: FullBackend> {
    norm: LayerNorm<B::Vector>,
    up: B::Matrix,
    down: B::Matrix,
}

struct Merging<B: FullBackend> {
    width: usize,
    exact: B::Tensor,
    operand: B::Tensor,
    features: B::Tensor,
}

impl<B: FullBackend> Loaded<B> {
    pub fn load(
        vision: &Vision,
        (frames, deepstack): (usize, &[usize]),
        cache: Region,
        loader: &Loader<B>,
    ) -> io::Result<Self> {
        let Vision { hidden, intermediate, .. } = *vision;
        let values = |name: &str| loader.values(&format!("{STEM}.{name}"));
        let norm = |name: &str| {
            let [weights, biases] =
                ["weight", "bias"].map(|part| loader.whole_vector(&format!("{STEM}.{name}.{part}")));
            io::Result::Ok(LayerNorm { input_bias: None, weights: weights?, biases: biases?, epsilon: vision.epsilon })
        };
        let patch_embedding = |frame: usize| {
            let area = vision.patch_values() / 3;
            let mut own = PaddedMatrix::new(places((0..3 * area).map(|at| (at % 3 * frames + frame) * area + at / 3)));
            let biases = if frame == 0 { values("patch_embed.proj.bias")? } else { vec![0.0; hidden] };
            own.add_values(&values("patch_embed.proj.weight")?, &biases, &unpadded(hidden), 1.0);
            own.load(loader)
        };
        let head = places(0..vision.head_size);
        let block = |layer| {
            let [joined, output, up, down] = &block_modules(vision, layer);
            let mut qkv = PaddedMatrix::new(unpadded(hidden));
            // The kernels divide scores by the root of the padded size.
            for (part, factor) in [1.0 / vision.head_share(), 1.0, 1.0].into_iter().enumerate() {
                qkv.add(loader, joined, &vision.head_places(part * hidden, &head), factor)?;
            }
            io::Result::Ok(Block {
                norms: [norm(&format!("blocks.{layer}.norm1"))?, norm(&format!("blocks.{layer}.norm2"))?],
                attention: Attention {
                    qkv: qkv.load(loader)?,
                    layer: AttentionLayer::plain(vision.attention_heads(), cache),
                    output: matrix(loader, output, [unpadded(hidden), vision.head_places(0, &head)], 1.0)?,
                },
                up: matrix(loader, up, [places(0..intermediate), unpadded(hidden)], 1.0)?,
                down: matrix(loader, down, [unpadded(hidden), places(0..intermediate)], 1.0)?,
            })
        };
        let merger = |level| {
            let ((name, _), [up, down]) = merger_modules(vision, level);
            io::Result::Ok(Merger {
                norm: norm(&name)?,
                up: loader.matrix(&up.whole())?,
                down: loader.matrix(&down.whole())?,
            })
        };
        let width = hidden * vision.patches_per_token();
        let tensor = |columns, usage| loader.backend.tensor_of(MERGER_ROWS, columns, usage);
        Ok(Self {
            patch_embeddings: (0..frames).map(patch_embedding).collect::<io::Result<_>>()?,
            positions: values("pos_embed.weight")?,
            hidden,
            blocks: (0..vision.layers).map(block).collect::<io::Result<_>>()?,
            deepstack: deepstack.into(),
            mergers: (0..vision.levels()).map(merger).collect::<io::Result<_>>()?,
            raised: loader.backend.tensor(1, padded(intermediate), Use::Exact)?,
            merging: Merging {
                width,
                exact: tensor(width, Use::Exact)?,
                operand: tensor(width, Use::Operand)?,
                features: tensor(vision.output, Use::Exact)?,
            },
        })
    }
}

impl<B: FullBackend> Block<B> {
    fn run(&self, backend: &B, shared: &mut Shared<B>, raised: &mut B::Tensor, prepared: &B::Prepared, rows: usize) {
        let normalise = |shared: &mut Shared<B>, norm| {
            backend.slice_rows(&shared.residual, 0..rows, &mut shared.spare);
            backend.layer_norm(&mut shared.spare, norm, &mut shared.normed);
        };
        normalise(shared, &self.norms[0]);
        shared.attend(backend, &self.attention, prepared);
        backend.linear(&shared.attended, &self.attention.output, Output::Add(0), &mut shared.residual);
        normalise(shared, &self.norms[1]);
        backend.linear(&shared.normed, &self.up, Output::Store(0), raised);
        backend.gelu(raised, Gelu::Tanh, &mut shared.activated);
        backend.linear(&shared.activated, &self.down, Output::Add(0), &mut shared.residual);
    }
}

impl<B: FullBackend> Merging<B> {
    /// A token's patches follow each other, so their rows are joined already.
    fn run(&mut self, backend: &mut B, merger: &Merger<B>, patches: &[f32], is_normed: bool) -> Result<Vec<f32>, Halt> {
        let Self { width, exact, operand, features } = self;
        let mut all = Vec::new();
        for joined in patches.chunks(MERGER_ROWS * *width) {
            backend.fill(joined, if is_normed { operand } else { exact })?;
            run_on_rows(backend, |backend| {
                if !is_normed {
                    backend.layer_norm(exact, &merger.norm, operand);
                }
                backend.linear(operand, &merger.up, Output::Store(0), exact);
                backend.gelu(exact, Gelu::Erf, operand);
                backend.linear(operand, &merger.down, Output::Store(0), features);
            })?;
            all.extend(backend.values(features, joined.len() / *width)?);
        }
        Ok(all)
    }
}

impl<B: FullBackend> Layers<B> for Loaded<B> {
    fn position_embeddings(&self, patches: &[Coordinates], grid: [u32; 2]) -> Vec<f32> {
        let side = (self.positions.len() / self.hidden).isqrt();
        let taps = |index: u32, count: u32| {
            let place = index as f32 * (side - 1) as f32 / (count - 1).max(1) as f32;
            [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
        };
        let mut all = vec![0.0; patches.len() * self.hidden];
        for (&[_, row, column], sums) in patches.iter().zip(all.chunks_exact_mut(self.hidden)) {
            for (down, across) in
                taps(row, grid[0]).into_iter().flat_map(|it| taps(column, grid[1]).map(|other| (it, other)))
            {
                let own = &self.positions[(down.0 * side + across.0) * self.hidden..];
                sums.iter_mut().zip(own).for_each(|(sum, value)| *sum += down.1 * across.1 * value);
            }
        }
        all
    }

    fn run(&mut self, backend: &mut B, shared: &mut Shared<B>, batch: &Batch) -> Result<Features, Halt> {
        let Self { blocks, mergers, merging, raised, .. } = self;
        let rows = batch.tokens.len();
        run_on_rows(backend, |backend| {
            for frame in &self.patch_embeddings {
                backend.linear(&shared.pixels, frame, Output::Add(0), &mut shared.residual);
            }
        })?;
        let mut features = Features::new();
        let mut done = 0;
        for (level, end) in (1..).zip(self.deepstack.iter().map(|layer| layer + 1)).chain([(0, blocks.len())]) {
            run(backend, batch, |backend, step| {
                let prepared = &shared.prepare(backend, step);
                blocks[done..end].iter().for_each(|block| block.run(backend, shared, raised, prepared, rows));
                if level == 0 {
                    backend.layer_norm(&mut shared.residual, &mergers[0].norm, &mut shared.normed);
                }
            })?;
            done = end;
            let patches = backend.values(&shared.residual, rows)?;
            features.push(merging.run(backend, &mergers[level], &patches, level == 0)?);
        }
        features.rotate_right(1);
        Ok(features)
    }
}
