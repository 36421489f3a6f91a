//! A wrong drafter changes no output, so only its own results can show that it is right.

use std::path::{Path, PathBuf};

use bulkhead_core::protocol::{Begin, Drafting};
use bulkhead_core::{Bias, PageId, Sampling};
use bulkhead_cpu::{Cpu, KvPages, Pool};
use bulkhead_models::{CachePrecision, DrafterSource, ModelConfig, Shard, Weights, read_json};
use bulkhead_ops::Precision::F32;

use super::*;
use crate::Kernels;

const DEPTH: u32 = 3;

fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(name)
}

/// Each with the model that it drafts for, and the folder with its answers.
fn heads() -> [(&'static str, DrafterSource, &'static str); 6] {
    [
        ("glm_moe_dsa", DrafterSource::Mtp, "glm_moe_dsa"),
        ("qwen3_5_moe", DrafterSource::Mtp, "qwen3_5_moe"),
        ("deepseek_v4/mtp", DrafterSource::Mtp, "deepseek_v4/mtp"),
        ("deepseek_v4/dspark", DrafterSource::Mtp, "deepseek_v4/dspark"),
        ("deepseek_v41", DrafterSource::Mtp, "deepseek_v41"),
        ("llama", DrafterSource::Eagle3(reference("llama/eagle3")), "llama/eagle3"),
    ]
}

/// The fastest with its arithmetic.
fn like_portable() -> Kernels {
    let is_alike = |path: &Kernels| path.is_available() && path.arithmetic() == Kernels::Portable.arithmetic();
    Kernels::ALL.into_iter().find(is_alike).unwrap()
}

/// One sequence on a rank, with a scheduler's part played by hand.
struct Stream {
    runner: Runner<Cpu>,
    begin: Option<Begin>,
    pages: Vec<PageId>,
    recomputes: bool,
    tokens: Vec<u32>,
    computed: usize,
}

impl Stream {
    fn new(model: &str, source: &DrafterSource, tokens: &[u32], prompt_length: usize, sampling: Sampling) -> Self {
        let mut drafted = ModelConfig::open(&reference(model), Weights::Checkpoint).unwrap();
        let mut own = drafted.open_drafter(source, &reference(model), Weights::Checkpoint).unwrap();
        let pages = drafted.layout(bulkhead_core::Parallelism::ALONE).pages(700);
        let [(cpu, model), (draft_cpu, draft_model)] =
            [(&mut drafted, false), (&mut own, true)].map(|(it, is_drafter)| {
                it.precision = CachePrecision { values: F32, index_keys: F32 };
                let count = if is_drafter { it.drafter_pages() } else { pages as usize };
                let pool = Arc::new(KvPages::new(it.cache_shape(Shard::ALONE), count).unwrap());
                let cpu = Cpu::new(like_portable(), Pool::fixed(1), pool, bulkhead_ops::Place::ALONE).unwrap();
                let model = it.load(&cpu, Shard::ALONE, Arc::default()).unwrap();
                (cpu, model)
            });
        let drafter = Drafter::new(draft_cpu, draft_model, &own, &drafted).unwrap();
        let mut state = Vec::from_iter((0..pages).map(PageId));
        let pages = state.split_off(drafted.layout(bulkhead_core::Parallelism::ALONE).state_pages as usize);
        let sampling = Sampling { logprobs: Some(0), ..sampling };
        let prompt_length = prompt_length as u32;
        Self {
            runner: Runner::new(cpu, model, None).with_drafter(Some(drafter)),
            begin: Some(Begin { tokens: tokens.into(), prompt_length, sampling, state, ..Begin::default() }),
            pages,
            recomputes: drafted.has_irreversible_state(),
            tokens: tokens.into(),
            computed: 0,
        }
    }

    /// Computes up to `most` of its known tokens, and checks these draft tokens after them.
    fn step(&mut self, most: usize, draft: &[Token]) -> Produced {
        let end = self.tokens.len().min(self.computed + most);
        let work = Work {
            start: self.computed as u32,
            end: end as u32,
            new_pages: std::mem::take(&mut self.pages),
            draft_tokens: draft.iter().map(|token| token.id).collect(),
            drafting: Some(Drafting { until: u32::MAX, tokens: if end == self.tokens.len() { DEPTH } else { 0 } }),
            ..Work::default()
        };
        let plan = Plan { begin: Vec::from_iter(self.begin.take()), work: vec![work], ..Plan::default() };
        self.runner.submit(plan).unwrap();
        let produced = self.runner.collect(|_| false).unwrap().unwrap().produced.remove(0);
        self.tokens.extend(produced.tokens.iter().map(|token| token.id));
        self.computed = if self.recomputes { end } else { end + produced.tokens.len().saturating_sub(1) };
        produced
    }

    fn first_draft(&mut self, chunk: usize) -> Vec<Token> {
        std::iter::repeat_with(|| self.step(chunk, &[])).find(|it| !it.tokens.is_empty()).unwrap().draft_tokens
    }
}

#[test]
fn each_head_gives_its_references_tokens_and_log_probabilities() {
    for (model, source, answers) in heads() {
        let expected = read_json(&reference(answers).join("expected.json")).unwrap();
        for (case, chunk) in expected["drafts"].as_array().unwrap().iter().zip([1, 1, 17, 550]) {
            let list = |key| Vec::from_iter(case[key].as_array().unwrap().iter().map(|it| it.as_f64().unwrap()));
            let prompt = Vec::from_iter(list("prompt").into_iter().map(|token| token as u32));
            let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
            let draft = Stream::new(model, &source, &prompt, prompt.len(), greedy).first_draft(chunk);
            assert_eq!(Vec::from_iter(draft.iter().map(|token| f64::from(token.id))), list("ids"), "{model}");
            for (token, logprob) in draft.iter().zip(list("logprobs")) {
                assert!((f64::from(token.logprob.unwrap()) - logprob).abs() < 1e-3, "{model}: {token:?}, {logprob}");
            }
        }
    }
}

#[test]
fn a_draft_depends_on_no_earlier_one_whether_that_was_right_or_wrong() {
    let others = [("llama", "mistral"), ("gpt_oss", "qwen3_5"), ("deepseek_v4", "deepseek_v41")];
    let models = others.map(|(model, other)| (model, DrafterSource::Model(reference(other))));
    for (model, source) in heads().map(|(model, source, _)| (model, source)).into_iter().chain(models) {
        let logit_bias = vec![Bias { token: 7, bias: 9.0 }, Bias { token: 9, bias: 8.0 }];
        let sampling = Sampling { logit_bias, frequency_penalty: 0.05, seed: 1, ..Sampling::default() };
        let prompt = Vec::from_iter(2..56);
        let mut stream = Stream::new(model, &source, &prompt, prompt.len(), sampling.clone());
        let mut draft = stream.first_draft(99);
        let mut right = Vec::new();
        for _ in 0..12 {
            let produced = stream.step(99, &draft);
            right.push(produced.tokens.len() - 1);
            draft = produced.draft_tokens;
        }
        let known = &stream.tokens[..stream.tokens.len() - 1];
        let afresh = Stream::new(model, &source, known, prompt.len(), sampling).first_draft(99);
        // A head with a window counts its positions from wherever it began.
        let is_alike =
            |(a, b): (&Token, &Token)| a.id == b.id && (a.logprob.unwrap() - b.logprob.unwrap()).abs() < 1e-4;
        assert_eq!(draft.iter().zip(&afresh).filter(|pair| is_alike(*pair)).count(), DEPTH as usize, "{model}");
        assert!(right.iter().any(|it| *it > 0) && right.iter().any(|it| *it < DEPTH as usize), "{model}: {right:?}");
    }
}
