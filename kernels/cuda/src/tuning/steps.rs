//! Runs whole steps with the chosen kernels in each mode of launch, against the plain kernels launched one by one.
//!
//! A dependent launch can go wrong by a race, so the steps are repeated many times. Two scripts with other tokens take
//! turns, so that a kernel that reads too early does not find the right values there already.

use std::time::{Duration, Instant};

use bulkhead_ops::{Batch, CacheShape, Executor, Model, PageTable, Pick, SampleSpec, Sampled, Span};

use super::instruments::Instruments;
use super::{Bench, Measured};
use crate::Result;
use crate::backend::Cuda;
use crate::driver::Card;
use crate::kernels::HOPPER;
use crate::kernels::arguments::SPLIT_TOKENS;
use crate::step::Bucket;
use crate::variants::{Choices, LaunchMode, MAX_BUCKET_ROWS, StepSize, Variant};

/// Dependent launches are repeated for this long, and at least as often as `least_repeats` says.
const REPEAT_FOR: Duration = Duration::from_millis(400);
/// The first stream has more than one split behind it, which attention fetches early.
const CONTEXT_TOKENS: usize = SPLIT_TOKENS + 30;

pub struct StepBench<'a> {
    model: &'a mut dyn Model<Cuda>,
    size: StepSize,
    choices: Choices,
    /// Each with the plain kernels' results.
    scripts: Vec<(Vec<Batch>, Vec<Sampled>)>,
}

/// The streams in a step of this size, the first one's prompt, and the tokens that each then decodes.
fn load(card: &Card, size: StepSize) -> (usize, usize, usize) {
    match size {
        StepSize::Small => (1, 5, 3),
        StepSize::Medium => ((card.multiprocessors / 2).max(StepSize::MAX_SMALL_ROWS + 1), 21, 1),
        StepSize::Large => (1, (16 * card.multiprocessors).max(MAX_BUCKET_ROWS + 1), 0),
    }
}

/// The pool that tuning needs.
pub fn pages_needed(card: &Card, cache: CacheShape) -> usize {
    let for_steps = StepSize::ALL.map(|size| {
        let (streams, prompt, decoded) = load(card, size);
        streams * (cache.state_pages + 1) + (CONTEXT_TOKENS + prompt + decoded).div_ceil(cache.page_tokens)
    });
    // Attention is timed on more than the L2 cache holds.
    for_steps.into_iter().fold(4 * card.l2_bytes / cache.page_bytes(), usize::max)
}

impl<'a> StepBench<'a> {
    /// `choices` has the kernels to run.
    pub fn new(
        cuda: &mut Cuda,
        model: &'a mut dyn Model<Cuda>,
        vocabulary: u32,
        size: StepSize,
        choices: Choices,
    ) -> Result<Self> {
        let cache = cuda.pages.shape();
        let max_rows = cuda.settings.max_rows;
        let (streams, prompt, decoded) = load(&cuda.recorder.kernels.card, size);
        let streams = streams.min(max_rows);
        let prompt = prompt.min(max_rows + 1 - streams);
        // A state changes as a stream goes on, so only a script that starts from nothing can be repeated.
        let context = if cache.state_pages > 0 || size != StepSize::Small { 0 } else { CONTEXT_TOKENS };

        let mut pages = 0..;
        let mut spans: Vec<_> = (0..streams)
            .map(|stream| {
                let positions = if stream == 0 { context..context + prompt } else { 0..1 };
                let state: Vec<_> = pages.by_ref().take(cache.state_pages).collect();
                let own = pages.by_ref().take((positions.end + decoded).div_ceil(cache.page_tokens));
                Span::new(positions, &PageTable::new(state, own))
            })
            .collect();
        use_choices(cuda, Choices::default())?;
        for start in (0..context).step_by(max_rows) {
            let span = Span::new(start..context.min(start + max_rows), &spans[0].table);
            cuda.run(model, Batch { wanted: Vec::new(), ..batch(vec![span], vocabulary, 0) }, &[])?;
        }
        let mut scripts = [Vec::new(), Vec::new()];
        for _ in 0..=decoded {
            (0..).zip(&mut scripts).for_each(|(seed, script)| script.push(batch(spans.clone(), vocabulary, seed)));
            for (stream, span) in spans.iter_mut().enumerate() {
                span.positions = span.positions.end..span.positions.end + 1;
                span.previous_sample = Some(stream);
            }
        }
        let scripts = scripts.into_iter().map(|script| run(cuda, model, &script).map(|expected| (script, expected)));
        Ok(Self { scripts: scripts.collect::<Result<_>>()?, model, size, choices })
    }

    fn least_repeats(&self, mode: LaunchMode) -> usize {
        match self.size {
            StepSize::Small if mode.dependent => 12,
            _ => 2,
        }
    }
}

impl Bench for StepBench<'_> {
    fn variants(&self, cuda: &Cuda) -> Vec<Variant> {
        let can_depend = cuda.recorder.kernels.card.architecture >= HOPPER;
        let can_capture = cuda.settings.graphs && self.size != StepSize::Large;
        let modes = [(false, false), (true, false), (false, true), (true, true)]
            .map(|(graphs, dependent)| LaunchMode { graphs, dependent });
        let is_possible = |mode: &LaunchMode| (can_capture || !mode.graphs) && (can_depend || !mode.dependent);
        modes.into_iter().filter(is_possible).map(Variant::Launch).collect()
    }

    fn measure(&mut self, cuda: &mut Cuda, instruments: &Instruments, variant: Variant) -> Result<Option<Measured>> {
        let Variant::Launch(mode) = variant else { unreachable!("a step has only its own variants") };
        use_choices(cuda, Choices { modes: [mode; 3], ..self.choices.clone() })?;
        let max_rows = cuda.settings.max_rows;
        cuda.add_programs(self.model, self.scripts[0].0.iter().filter_map(|batch| Bucket::of(batch, max_rows)))?;
        let started = Instant::now();
        let mut repeats = 0;
        let mut seconds = f64::INFINITY;
        while repeats < self.least_repeats(mode)
            || started.elapsed() < if mode.dependent { REPEAT_FOR } else { REPEAT_FOR / 8 }
        {
            let (script, expected) = &self.scripts[repeats % self.scripts.len()];
            instruments.start_clock(cuda)?;
            if bits(&run(cuda, self.model, script)?) != bits(expected) {
                return Ok(None);
            }
            seconds = seconds.min(instruments.stop_clock(cuda)? / script.len() as f64);
            repeats += 1;
        }
        Ok(Some(Measured { seconds, bytes: 0.0, flops: 0.0 }))
    }
}

/// Each step is queued before the one ahead of it is collected, as in serving.
fn run(cuda: &mut Cuda, model: &mut dyn Model<Cuda>, script: &[Batch]) -> Result<Vec<Sampled>> {
    let mut sampled = Vec::new();
    cuda.forward(model, script[0].clone())?;
    for (index, step) in script.iter().enumerate() {
        let pick = |seed| Pick::Sample {
            temperature: 1.0,
            top_k: Some(20),
            top_p: 0.9,
            min_p: 0.0,
            seed,
            position: index as u32,
        };
        let samples: Vec<_> =
            (0..step.wanted.len() as u64).map(|seed| SampleSpec::plain(pick(seed), Some(1))).collect();
        cuda.sample(model, &samples)?;
        if let Some(next) = script.get(index + 1) {
            cuda.forward(model, next.clone())?;
        }
        sampled.extend(cuda.collect(&mut || false)?.expect("nothing interrupts it"));
    }
    Ok(sampled)
}

fn use_choices(cuda: &mut Cuda, choices: Choices) -> Result<()> {
    cuda.recorder.choices = choices;
    cuda.queue.abort()
}

/// It wants each span's last row.
fn batch(spans: Vec<Span>, vocabulary: u32, seed: usize) -> Batch {
    let mut batch = Batch::default();
    for (stream, span) in spans.iter().enumerate() {
        let token = |position: usize| {
            (bulkhead_ops::mix((seed << 56 | stream << 32 | position) as u64) % u64::from(vocabulary)) as u32
        };
        batch.tokens.extend(span.positions.clone().map(token));
        batch.wanted.push(batch.tokens.len() - 1);
    }
    Batch { spans, ..batch }
}

fn bits(sampled: &[Sampled]) -> Vec<(u32, u32)> {
    let scored = sampled
        .iter()
        .flat_map(|sampled| sampled.logprob.map(|own| (sampled.token, own)).into_iter().chain(sampled.top.clone()));
    scored.map(|(token, logprob)| (token, logprob.to_bits())).collect()
}
