//! Holds every instruction path that this processor has to the portable one, on a whole model.

mod common;

use bulkhead_cpu::Path;
use bulkhead_models::{ModelConfig, read_json};
use bulkhead_ops::Sampled;
use common::{folder, models, on_cpu, open};

/// More than one block of attention, and not a whole number of pages or of pairs.
const TOKENS: u32 = 275;

/// Its shape with every expert and entry chosen, since rounding can rightly tip a near tie, and all that follows it.
fn with_no_choices(model: &str) -> ModelConfig {
    let mut config = open(model).config().clone();
    let experts = ["num_experts", "num_local_experts", "n_routed_experts"].iter().find_map(|key| config[key].as_u64());
    for (key, all) in [
        ("num_experts_per_tok", experts.into()),
        ("top_k_experts", experts.into()),
        ("topk_group", config["n_group"].clone()),
        ("index_topk", TOKENS.into()),
        ("candidate_topk_blocks", TOKENS.into()),
    ] {
        config.get_mut(key).into_iter().for_each(|chosen| *chosen = all.clone());
    }
    ModelConfig::random(&config).unwrap()
}

fn scores(model_config: &ModelConfig, path: Path, threads: usize, chunks: &[usize]) -> Vec<Sampled> {
    let tokens: Vec<_> = (0..TOKENS).map(|position| position * 37 % model_config.vocabulary()).collect();
    let (trial, mut cpu, mut model) = on_cpu(model_config, &tokens, path, threads);
    let sampled = trial.samples(&mut *model, &mut cpu, chunks).unwrap();
    assert!(sampled.iter().all(|sampled| sampled.logprob.is_some_and(f32::is_finite)));
    sampled
}

/// The others add no layer and no format to these.
fn kinds() -> impl Iterator<Item = String> {
    let all = "llama qwen2 qwen3_moe qwen3_5_moe gpt_oss gemma4 deepseek_v32 deepseek_v4 deepseek_v41 minimax_m2 nemotron_h compressed_tensors";
    models().into_iter().filter(move |model| all.split(' ').any(|own| own == model))
}

fn cases() -> impl Iterator<Item = (String, Path)> {
    let paths = Path::ALL.into_iter().filter(|path| path.is_available());
    paths.flat_map(|path| kinds().map(move |model| (model, path)))
}

#[test]
fn no_path_depends_on_chunks_or_threads() {
    for (model, path) in cases() {
        let whole = scores(&open(&model), path, 1, &[TOKENS as usize]);
        // Threads share the context of a lone token that has more than one block of it.
        for chunks in [&[1, 2, 3, 4, 5, 6, 7, 13, 31][..], &[256, 1, 1, 1, 16]] {
            assert!(scores(&open(&model), path, 3, chunks) == whole, "{model} on {path} in {chunks:?}");
        }
    }
}

#[test]
fn inputs_that_many_rows_take_in_parts_give_the_bits_that_a_few_rows_get_at_once() {
    let mut config = read_json(&folder("llama").join("config.json")).unwrap();
    config["intermediate_size"] = 4112.into();
    let wide = ModelConfig::random(&config).unwrap();
    for path in Path::ALL.into_iter().filter(|path| path.is_available()) {
        assert!(scores(&wide, path, 1, &[1, 6]) == scores(&wide, path, 2, &[7, 150]), "{path}");
    }
}

#[test]
fn int8_depends_on_no_chunks_or_instruction_set_and_stays_close() {
    let int8 = |model: &str| open(model).with_int8(true).unwrap();
    for (model, path) in cases().filter(|(model, _)| ["llama", "qwen3_moe", "gemma4"].contains(&&**model)) {
        let alike = if path.arithmetic() == Path::Portable.arithmetic() { Path::Portable } else { path };
        assert!(
            scores(&int8(&model), path, 3, &[1, 2, 3, 4, 5, 6, 7, 31]) == scores(&int8(&model), alike, 1, &[64]),
            "{model} on {path}"
        );
    }
    let error = |hidden: u32, intermediate: u32| {
        let mut config = read_json(&folder("llama").join("config.json")).unwrap();
        config["hidden_size"] = hidden.into();
        config["intermediate_size"] = intermediate.into();
        let of = |is_int8| {
            scores(&ModelConfig::random(&config).unwrap().with_int8(is_int8).unwrap(), Path::best(), 2, &[64])
        };
        let errors = of(true).into_iter().zip(of(false)).map(|(own, exact)| (own.top[0].1 - exact.top[0].1).abs());
        errors.sum::<f32>() / TOKENS as f32
    };
    // Each of a dozen products is off by about 1%. Sizes that end in part of a group must do no worse than others.
    let whole = error(128, 192);
    let ragged = error(80, 176);
    assert!(0.0 < whole && whole < 0.1 && ragged < 2.0 * whole, "{whole} and {ragged}");
}

#[test]
fn paths_of_the_same_arithmetic_give_the_same_bits_and_the_others_come_close() {
    for (model, path) in cases().filter(|(_, path)| *path != Path::Portable) {
        let is_alike = path.arithmetic() == Path::Portable.arithmetic();
        let model_config = if is_alike { open(&model) } else { with_no_choices(&model) };
        let [own, reference] = [path, Path::Portable].map(|path| scores(&model_config, path, 2, &[64]));
        if is_alike {
            assert!(own == reference, "{model} on {path}");
        } else {
            let errors = own.iter().zip(&reference).map(|(own, exact)| (own.top[0].1 - exact.top[0].1).abs());
            let mean = errors.sum::<f32>() / TOKENS as f32;
            // With random weights, these two have far larger attention scores.
            let limit = if ["gemma4", "qwen3_5_moe"].contains(&&*model) { 0.04 } else { 0.01 };
            assert!(0.0 < mean && mean < limit, "{model} on {path}: {mean}");
        }
    }
}
