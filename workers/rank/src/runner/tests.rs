use bulkhead_core::protocol::Begin;
use bulkhead_core::{PageId, Sampling};
use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_models::{ModelConfig, Shard};
use serde_json::json;

use super::*;

fn runner() -> Runner<Cpu> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 2, "vocab_size": 40,
    });
    let model_config = ModelConfig::random(&config).unwrap();
    let pages = KvPages::new(model_config.cache_shape(Shard::ALONE), 8).unwrap();
    let cpu = Cpu::new(Path::best(), Pool::fixed(1), Arc::new(pages), 0).unwrap();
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
        state: Vec::new(),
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
