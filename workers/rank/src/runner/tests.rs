use bulkhead_core::protocol::Begin;
use bulkhead_core::{PageId, Sampling};
use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_models::{ModelConfig, Shard, Weights};
use serde_json::json;

use std::collections::BTreeSet;

use bulkhead_core::Image;
use bulkhead_models::{ImageProcessor, Pixels, read_json};
use bulkhead_ops::Precision;

use super::*;

fn runner() -> Runner<Cpu> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 2, "vocab_size": 40,
    });
    let model_config = ModelConfig::random(&config).unwrap();
    let pages = KvPages::new(model_config.cache_shape(Shard::ALONE), 8).unwrap();
    let cpu = Cpu::new(Path::best(), Pool::fixed(1), Arc::new(pages), bulkhead_ops::Place::ALONE).unwrap();
    let model = model_config.load(&cpu, Shard::ALONE, Arc::default()).unwrap();
    Runner::new(cpu, model, None)
}

/// Penalties make each sample depend on the token before it.
fn begin(sequence: u64, tokens: Vec<u32>, score_prompt: bool) -> Begin {
    let sampling = Sampling {
        seed: sequence,
        frequency_penalty: 2.0,
        repetition_penalty: 1.5,
        logprobs: Some(2),
        ..Sampling::default()
    };
    let sequence = SequenceId(sequence);
    let prompt_length = tokens.len() as u32;
    Begin {
        sequence,
        tokens,
        prompt_length,
        sampling,
        stop_tokens: Vec::new(),
        score_prompt,
        trace: String::new(),
        adapter: None,
        state: Vec::new(),
        images: Vec::new(),
    }
}

fn work(sequence: u64, start: u32, end: u32) -> Work {
    let new_pages = Vec::from_iter((start == 0).then_some(PageId(sequence as u32)));
    Work { sequence: SequenceId(sequence), start, end, new_pages, ..Work::default() }
}

/// Sequences change places, sit a step out, and end or begin anew while a token of theirs is being sampled.
fn plans() -> Vec<Plan> {
    let plans = [
        (
            vec![],
            vec![begin(1, vec![3, 4, 5], false), begin(2, vec![9, 8, 7, 6, 5], true)],
            vec![work(1, 0, 3), work(2, 0, 2)],
        ),
        (vec![], vec![], vec![work(2, 2, 5), work(1, 3, 4)]),
        (vec![], vec![], vec![work(1, 4, 5), work(2, 5, 6)]),
        (vec![], vec![], vec![work(2, 6, 7)]),
        (vec![], vec![], vec![work(1, 5, 6), work(2, 7, 8)]),
        (vec![1, 2], vec![begin(2, vec![1, 2], false)], vec![work(2, 0, 2)]),
        (vec![], vec![], vec![work(2, 2, 3)]),
    ];
    let plan = |(step, (forget, begin, work)): (u64, (Vec<u64>, _, _))| Plan {
        joint: None,
        step: StepId(step),
        forget: forget.into_iter().map(SequenceId).collect(),
        begin,
        work,
    };
    (0..).zip(plans).map(plan).collect()
}

#[test]
fn submitting_each_step_before_the_last_is_collected_changes_no_result() {
    let collect = |runner: &mut Runner<Cpu>| runner.collect(|_| false).unwrap().unwrap();
    let mut one_by_one = runner();
    let mut overlapping = runner();
    let mut expected = Vec::new();
    let mut got = Vec::new();
    for plan in plans() {
        one_by_one.submit(plan.clone()).unwrap();
        expected.push(collect(&mut one_by_one));
        overlapping.submit(plan).unwrap();
        got.extend((overlapping.steps.len() == 2).then(|| collect(&mut overlapping)));
    }
    got.push(collect(&mut overlapping));
    assert_eq!(got, expected);
    let produced = expected.iter().flat_map(|result| &result.produced);
    let counts =
        produced.fold((0, 0), |(scores, tokens), it| (scores + it.prompt_scores.len(), tokens + it.tokens.len()));
    assert_eq!(counts, (4, 10));
}

/// The picture that tests/harness/pictures.py draws, at the model's size.
fn picture(processor: &ImageProcessor, size: [u32; 2], start: usize) -> Image {
    let pixel = |x: u32, y: u32| (0..3).map(move |c| (x * (2 + c) + y * (5 - 2 * c) + x * y / 16 + size[0]) as u8);
    let rgb = &Vec::from_iter((0..size[1]).flat_map(|y| (0..size[0]).flat_map(move |x| pixel(x, y))));
    let [width, height] = processor.fit(size).unwrap();
    let positions = start as u32..start as u32 + processor.grid([width, height]).iter().product::<u32>();
    let pixels = Pixels { size, rgb }.resize([width, height]).into();
    Image { positions, width, height, pixels, is_bidirectional: processor.is_bidirectional, ..Image::default() }
}

#[test]
fn with_f32_arithmetic_a_prompt_with_images_scores_as_in_transformers() {
    for model in ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma4"] {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(model);
        let mut config = ModelConfig::open(&folder, Weights::Checkpoint).unwrap();
        config.precision.values = Precision::F32;
        let expected = read_json(&folder.join("expected.json")).unwrap()["images"].take();
        let tokens: Vec<u32> = serde_json::from_value(expected["ids"].clone()).unwrap();
        let processor = &config.vision().unwrap().processor;
        let starts = (1..tokens.len()).filter(|at| tokens[*at] == processor.token && tokens[at - 1] != processor.token);
        let sizes =
            expected["parts"].as_array().unwrap().iter().filter_map(|it| serde_json::from_value(it.clone()).ok());
        let images = Vec::from_iter(sizes.zip(starts).map(|(size, start)| picture(processor, size, start)));

        let cpu = |(shape, pages)| {
            Cpu::new(Path::Portable, Pool::fixed(1), Arc::new(KvPages::new(shape, pages)?), bulkhead_ops::Place::ALONE)
        };
        let tower = config.load_tower(|vision| Ok(cpu(vision.pool(Precision::F32))?), Arc::default()).unwrap();
        let state_pages = config.layout(bulkhead_core::Parallelism::ALONE).state_pages;
        let device = cpu((config.cache_shape(Shard::ALONE), 64 + state_pages as usize)).unwrap();
        let loaded = config.load(&device, Shard::ALONE, Arc::default()).unwrap();
        let mut runner = Runner::new(device, loaded, None).with_tower(tower);

        let edges =
            images.iter().filter(|it| it.is_bidirectional).flat_map(|it| [it.positions.start, it.positions.end]);
        let regular = (0..tokens.len() as u32).step_by(90).filter(|end| !images.iter().any(|it| it.forbids_end(*end)));
        let ends = BTreeSet::from_iter(edges.chain(regular).chain([tokens.len() as u32]));
        let state = (64..64 + state_pages).map(PageId).collect();
        let mut first = vec![Begin { images, state, ..begin(0, tokens, true) }];
        let mut new_pages = Vec::from_iter((0..64).map(PageId));
        let mut scores = Vec::new();
        for (&start, &end) in ends.iter().zip(ends.iter().skip(1)) {
            let work = vec![Work { start, end, new_pages: std::mem::take(&mut new_pages), ..Work::default() }];
            runner.submit(Plan { begin: std::mem::take(&mut first), work, ..Plan::default() }).unwrap();
            scores.append(&mut runner.collect(|_| false).unwrap().unwrap().produced[0].prompt_scores);
        }
        let wanted: Vec<f32> = serde_json::from_value(expected["logprobs"].clone()).unwrap();
        let errors = scores.iter().zip(&wanted).map(|(own, wanted)| (own.logprob.unwrap() - wanted).abs());
        let error = errors.sum::<f32>() / wanted.len() as f32;
        assert!(scores.len() == wanted.len() && error < 2e-5, "{model}: {error}");
    }
}
