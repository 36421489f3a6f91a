//! With f32 arithmetic and an f32 cache there is no noise for a mistake to hide in.

mod common;

use std::sync::mpsc;

use bulkhead_cpu::Path;
use bulkhead_models::{CachePrecision, ModelConfig, Weights, read_json};
use bulkhead_ops::Precision::{self, Bf16, F32};
use common::{folder, models, on_cpu, open};
use serde::Deserialize;

#[derive(Deserialize)]
struct Case {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

fn cases(file: &str) -> Vec<Case> {
    serde_json::from_value(read_json(&folder(file)).unwrap()["cases"].take()).unwrap()
}

/// The fastest with its arithmetic.
fn like_portable() -> Path {
    let is_alike = |path: &Path| path.is_available() && path.arithmetic() == Path::Portable.arithmetic();
    Path::ALL.into_iter().find(is_alike).unwrap()
}

/// The mean error, and every selection that was made.
fn run(model_config: &mut ModelConfig, index_keys: Precision, path: Path, cases: &[Case]) -> (f32, Vec<Vec<u32>>) {
    model_config.precision = CachePrecision { values: F32, index_keys };
    let mut errors = Vec::new();
    let (watcher, selections) = mpsc::channel();
    for case in cases {
        let (trial, mut cpu, mut model) = on_cpu(model_config, &case.ids, path, 2);
        cpu.selections = Some(watcher.clone());
        let scores = trial.scores(&mut *model, &mut cpu, &[300, 1]).unwrap();
        assert_eq!(scores.len(), case.logprobs.len());
        errors.extend(scores.iter().zip(&case.logprobs).map(|(own, expected)| (own - expected).abs()));
    }
    (errors.iter().sum::<f32>() / errors.len() as f32, selections.try_iter().collect())
}

#[test]
fn every_architecture_is_within_a_thousandth_of_transformers() {
    let error = |model: String| {
        let (error, _) = run(&mut open(&model), F32, like_portable(), &cases(&format!("{model}/expected.json")));
        (model, error)
    };
    // The answers of this one are for weights that are not rounded to bf16, which its format's are.
    let errors = Vec::from_iter(models().into_iter().filter(|model| model != "qwen3_fp8").map(error));
    println!("{errors:?}");
    assert!(errors.len() > 20 && errors.iter().all(|(_, error)| *error < 0.001), "{errors:?}");
}

#[test]
fn over_8000_tokens_bf16_index_keys_select_nearly_what_f32_keys_do() {
    let copy = tempfile::tempdir().unwrap();
    let original = folder("deepseek_v4");
    let mut config = read_json(&original.join("config.json")).unwrap();
    config["max_position_embeddings"] = 8192.into();
    std::fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    std::fs::copy(original.join("model.safetensors"), copy.path().join("model.safetensors")).unwrap();
    let model_config = &mut ModelConfig::open(copy.path(), Weights::Checkpoint).unwrap();
    let cases = cases("variants/long.json");
    let path = like_portable();

    let (error, exact) = run(model_config, F32, path, &cases);
    let (_, rounded) = run(model_config, Bf16, path, &cases);
    let kept =
        exact.iter().zip(&rounded).map(|(exact, rounded)| exact.iter().filter(|it| rounded.contains(it)).count());
    let share = kept.sum::<usize>() as f64 / exact.concat().len() as f64;
    println!("error {error}, and {share} of the entries");
    assert!(error < 0.001 && (0.95..1.0).contains(&share), "error {error}, and {share} of the entries");
}
