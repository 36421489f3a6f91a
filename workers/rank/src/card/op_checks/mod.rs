//! Holds each operation on a card to the same operation on the CPU, at sizes that fill no tile.

mod attention;
mod compressed;
mod inputs;
mod layers;
mod ngrams;
mod products;
mod recurrence;
mod tokens;

use std::sync::Arc;

use anyhow::ensure;
use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Settings};
use bulkhead_models::{ModelConfig, Shard, Vision};
use bulkhead_ops::{CacheShape, CacheSpec, Encoding, Gating, HeadNorms, Heads, Mask, Output, Precision, Use};
use products::Router;

const MAX_ROWS: usize = 320;
const POOL_PAGES: usize = 64;
const ROWS: usize = 37;
/// Only the order of a sum differs.
const F32: f32 = 1e-4;
/// The card rounds the result to bf16.
const BF16: f32 = 4e-3;
/// It also rounds what goes into each product.
const ROUNDED: f32 = 5e-2;
/// Then a value that is near a tie may go to either code of fp8.
const NEAR_FP8_TIES: f32 = 0.2;

type Values = anyhow::Result<Vec<f32>>;

pub struct Check {
    pub name: String,
    /// Of each value's size, or of the typical size if that is more.
    tolerance: f32,
    cache: CacheShape,
    heads: Vec<Heads>,
    on_cpu: Box<dyn Fn(&mut Cpu) -> Values>,
    on_card: Box<dyn Fn(&mut Cuda) -> Values>,
}

macro_rules! check {
    ($name:expr, $tolerance:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        Check {
            name: $name.into(),
            tolerance: $tolerance,
            cache: CacheSpec::attention(1, &Heads::plain(0..1, 1, 32), Precision::Bf16).map().shape,
            heads: Vec::new(),
            on_cpu: Box::new(move |backend| $module::$function(backend, $($argument),*)),
            on_card: Box::new(move |backend| $module::$function(backend, $($argument),*)),
        }
    };
}

pub fn all(architecture: u32) -> Vec<Check> {
    let bf16 = (Encoding::Bf16, 1.0);
    let gated = Output::Gated { column: 0, gating: Gating { limit: 1.5, ..Gating::SILU } };
    let mut checks = vec![
        check!("tokens from the step before", 0.0, tokens::sampled_tokens()),
        check!("norm", BF16, layers::norm()),
        check!("bf16 product", F32, products::product(bf16, Output::Store(16), Use::Exact, 1)),
        check!("bf16 product, added", F32, products::product(bf16, Output::Add(16), Use::Exact, 1)),
        check!("bf16 product, gated", BF16, products::product(bf16, gated, Use::Operand, 1)),
        check!("bf16 product, in parts", BF16, products::product(bf16, Output::Store(0), Use::Operand, 3)),
    ];
    checks.extend(Encoding::STORED.into_iter().flat_map(for_encoding));
    for (name, router) in [("softmax", Router::Softmax), ("softplus", Router::Softplus), ("token", Router::Token)] {
        checks.push(check!(format!("experts, by {name}"), ROUNDED, products::experts(router)));
    }
    let each_head = |heads| Heads { norms: HeadNorms::EachHead { values_too: false }, ..heads };
    let plain = [(64, 2..20), (96, 0..1), (128, 3..9), (256, 0..2), (576, 0..2)]
        .map(|(size, query)| each_head(Heads::plain(query, if size == 64 { 20 } else { 4 }, size)));
    let others = [
        Heads { mask: Mask::Bidirectional, ..Heads::plain(1..3, 1, 32) },
        Heads {
            mask: Mask::Window(40),
            kv_per_cache_head: 2,
            sees_whole_images: true,
            norms: HeadNorms::EachHead { values_too: true },
            ..Heads::plain(3..5, 2, 32)
        },
        Heads { norms: HeadNorms::AcrossHeads { query_heads: 6 }, is_gated: true, ..Heads::plain(3..5, 2, 32) },
    ];
    checks.extend(plain.into_iter().chain(others).map(|heads| for_heads(heads, Precision::Bf16)));
    checks.extend(for_fp8_kv());
    checks.extend(for_fp8_activations().into_iter().filter(|_| architecture >= bulkhead_cuda::ADA));
    checks.extend(beyond_the_miniature());
    checks.extend(for_ngrams_and_shared_entries());
    checks.extend([
        check!("sampling", 1e-5, tokens::sampling()),
        check!("the streams, from half a layer to the next", BF16, layers::passages()),
        check!("hyper-connections", F32, layers::streams()),
        Check { cache: compressed::CACHE, ..check!("compressed attention", ROUNDED, compressed::attention()) },
    ]);
    checks
}

/// Those of a model's operations that [`super::self_check`] does not reach.
pub fn needed_by(model_config: &ModelConfig) -> Vec<Check> {
    let is_in_miniature = |heads: &Heads| heads.mask == Mask::Causal && !model_config.outgrows_its_miniature();
    let fewer = |heads: Heads| Heads {
        query: 0..2,
        queries_per_kv: 2,
        kv_per_cache_head: heads.kv_per_cache_head.min(2),
        mask: heads.window().map_or(heads.mask, |_| Mask::Window(40)),
        norms: if let HeadNorms::AcrossHeads { .. } = heads.norms {
            HeadNorms::AcrossHeads { query_heads: 4 }
        } else {
            heads.norms
        },
        ..heads
    };
    let towers = model_config.vision().map(Vision::attention_heads);
    let heads =
        model_config.plain_heads(Shard::ALONE).into_iter().chain(towers).filter(|heads| !is_in_miniature(heads));
    let mut checks = Vec::from_iter(heads.map(|heads| for_heads(fewer(heads), Precision::Bf16)));
    if model_config.has_fp8_kv() {
        checks.extend(for_fp8_kv());
    }
    if model_config.has_fp8_activations() {
        checks.extend(for_fp8_activations());
    }
    checks.extend(model_config.encodings().into_iter().filter(|it| *it != Encoding::Fp8).flat_map(for_encoding));
    if model_config.outgrows_its_miniature() {
        checks.extend(beyond_the_miniature());
    }
    if model_config.has_ngrams_or_shared_entries() {
        checks.extend(for_ngrams_and_shared_entries());
    }
    checks
}

fn for_encoding(encoding: Encoding) -> Vec<Check> {
    // The card keeps 16 bits of an f32 scale, so a weight that is near a tie may round the other way.
    let (scales, tolerance): (&[f32], _) = match encoding {
        Encoding::Fp8 => (&[1.003e-3, 3e4, 7e-18], BF16),
        Encoding::Fp4 => (&[0.25, 4096.0, 2_f32.powi(-60)], F32),
        Encoding::Nvfp4 => (&[1.0], F32),
        Encoding::Uint4 | Encoding::Uint8 => (&[1.003e-3, 3e4], ROUNDED),
        Encoding::Bf16 | Encoding::Int8 => (&[], F32),
    };
    let check = |&scale: &f32| {
        let name = format!("{encoding} product, scales near {scale:.0e}");
        check!(name, tolerance, products::product((encoding, scale), Output::Store(0), Use::Exact, 1))
    };
    scales.iter().map(check).collect()
}

fn for_heads(heads: Heads, precision: Precision) -> Check {
    let mask = match heads.mask {
        Mask::Causal => "",
        Mask::Window(_) => " in a window",
        Mask::Bidirectional => " in both directions",
    };
    let name = format!("attention{mask}, {}heads of {}", if heads.is_gated { "gated " } else { "" }, heads.size);
    let cache = attention::cache(&heads, precision).shape;
    let [own, other] = [heads.clone(), heads.clone()];
    let on_cpu = Box::new(move |it: &mut Cpu| attention::attention(it, &own, precision));
    let on_card = Box::new(move |it: &mut Cuda| attention::attention(it, &other, precision));
    Check { name, tolerance: ROUNDED, cache, heads: vec![heads], on_cpu, on_card }
}

/// A card's sums of fp8 products may keep as few as 14 bits.
fn for_fp8_activations() -> [Check; 2] {
    [(Encoding::Fp8, 1.003e-3), (Encoding::Fp4, 0.25)].map(|weights| {
        check!(format!("{} product, with activations in fp8", weights.0), ROUNDED, products::product_in_fp8(weights))
    })
}

fn for_fp8_kv() -> [Check; 2] {
    let heads = Heads { mask: Mask::Window(40), kv_per_cache_head: 2, ..Heads::plain(0..4, 2, 32) };
    [
        Check { name: "attention, with KV in fp8".into(), ..for_heads(heads, Precision::Fp8) },
        Check {
            cache: compressed::latent_cache(Precision::Fp8).shape,
            ..check!("latent attention, with KV in fp8", NEAR_FP8_TIES, compressed::latent_attention(Precision::Fp8))
        },
    ]
}

fn beyond_the_miniature() -> Vec<Check> {
    let recurrence = |name: &str, is_delta| Check {
        cache: recurrence::cache().shape,
        ..check!(name, ROUNDED, recurrence::recur(is_delta))
    };
    vec![
        check!("embedding", 0.0, tokens::embedding()),
        check!("factors, biases and activations", BF16, products::epilogues()),
        check!("experts, by sigmoid in groups, with a shared one", ROUNDED, products::experts(Router::Sigmoid)),
        check!("norms after a block", BF16, layers::post_norms()),
        check!("an encoder's layers", ROUNDED, layers::encoder()),
        recurrence("the delta rule", true),
        recurrence("Mamba's rule", false),
        Check {
            cache: compressed::latent_cache(Precision::Bf16).shape,
            ..check!("latent attention", ROUNDED, compressed::latent_attention(Precision::Bf16))
        },
    ]
}

fn for_ngrams_and_shared_entries() -> Vec<Check> {
    let look_up = |encoding: Encoding| Check {
        cache: ngrams::cache().shape,
        ..check!(format!("n-grams, in {encoding}"), 0.0, ngrams::look_up(encoding))
    };
    vec![
        look_up(Encoding::Bf16),
        look_up(Encoding::Fp8),
        check!("what n-grams recall", F32, ngrams::recall()),
        Check { cache: compressed::keyed_cache().shape, ..check!("shortlists", ROUNDED, compressed::shortlists()) },
    ]
}

impl Check {
    pub fn run(&self, kernels: &Kernels) -> anyhow::Result<String> {
        let mut cpu = Cpu::new(
            Path::Portable,
            Pool::fixed(1),
            Arc::new(KvPages::new(self.cache, POOL_PAGES)?),
            bulkhead_ops::Place::ALONE,
        )?;
        let pages = Arc::new(DevicePages::new(kernels, self.cache, POOL_PAGES, 0)?);
        let alone = Settings::alone(self.heads.clone(), MAX_ROWS, POOL_PAGES * self.cache.page_tokens);
        let settings = Settings { feature_values: 2 * tokens::WIDTH, ..alone };
        let expected = (self.on_cpu)(&mut cpu)?;
        let got = (self.on_card)(&mut Cuda::new(kernels, pages, settings, Choices::default())?)?;
        let typical = expected.iter().map(|value| value.abs()).sum::<f32>() / expected.len() as f32;
        ensure!(typical > 0.0 && got.len() == expected.len(), "there is nothing to compare");
        let errors =
            got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs() / expected.abs().max(typical));
        let largest = errors.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
        let percent = 100.0 * largest;
        let limit = 100.0 * self.tolerance;
        ensure!(largest <= self.tolerance, "a value is {percent:.4}% off the CPU's, and the limit is {limit:.4}%");
        Ok(if largest == 0.0 { "equal to the CPU's".into() } else { format!("within {percent:.4}% of the CPU's") })
    }
}
