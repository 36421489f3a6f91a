//! Hands samples to sample.cu, and reads its answers.

use std::collections::BTreeMap;

use bulkhead_ops::{MAX_TOP_LOGPROBS, Pick, SampleSpec, Sampled, TokenSet, random_key, temperature_scale};

use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    BINS, Bin, BinLogits, FinishSamples, RESULT_PLACES, Race, RaceLogits, SLICE_TOKENS, Samples, ScanLogits, Scored,
    SliceSummary, StagedSample,
};
use crate::kernels::{File, Kernels};
use crate::recorder::Recorder;
use crate::step::Staging;
use crate::tensor::Tensor;

/// `Pick` in sample.cu.
const GIVEN: i32 = 0;
const LIKELIEST: i32 = 1;
const SAMPLE: i32 = 2;

/// What the kernels pass on to each other.
pub struct Sampler {
    summaries: Memory,
    tops: Memory,
    bins: Memory,
    races: Memory,
    listed: Memory,
}

impl Sampler {
    pub fn new(device: Device, rows: usize, vocabulary: usize) -> Result<Self> {
        let slices = rows * vocabulary.div_ceil(SLICE_TOKENS);
        Ok(Self {
            summaries: Memory::array::<SliceSummary>(device, slices, "sampling")?,
            tops: Memory::array::<u64>(device, slices * MAX_TOP_LOGPROBS, "sampling")?,
            bins: Memory::array::<Bin>(device, rows * BINS, "sampling")?,
            races: Memory::array::<Race>(device, rows, "sampling")?,
            listed: Memory::array::<i32>(device, rows * vocabulary, "sampling")?,
        })
    }

    pub fn preload(kernels: &Kernels) -> Result<()> {
        let unit = File::Sample.unit();
        kernels.function::<ScanLogits>(&unit)?;
        kernels.function::<BinLogits>(&unit)?;
        kernels.function::<RaceLogits>(&unit)?;
        kernels.function::<FinishSamples>(&unit).map(drop)
    }

    pub fn record(
        &self,
        recorder: &Recorder,
        staging: &mut Staging,
        logits: &Tensor,
        samples: &[SampleSpec],
        out: Pointer<Scored>,
    ) -> Result<()> {
        let vocabulary = logits.columns;
        let mut biases = Vec::new();
        let mut sets = Vec::new();
        let staged: Vec<_> = samples.iter().map(|spec| describe(spec, vocabulary, &mut biases, &mut sets)).collect();
        let slices = vocabulary.div_ceil(SLICE_TOKENS);
        let samples = Samples {
            logits: logits.start(),
            stride: logits.stride::<f32>(),
            vocabulary: vocabulary as i32,
            slices: slices as i32,
            samples: staging.put(&staged)?,
            biases: staging.put(&biases)?,
            sets: staging.put(&sets)?,
            summaries: self.summaries.pointer(),
            tops: self.tops.pointer(),
            bins: self.bins.pointer(),
            races: self.races.pointer(),
            listed: self.listed.pointer(),
        };
        let unit = File::Sample.unit();
        let grid = [slices, staged.len(), 1];
        recorder.launch(&unit, grid, ScanLogits { samples });
        if staged.iter().any(|spec| spec.top_k > 0 || spec.top_p < 1.0) {
            recorder.launch(&unit, grid, BinLogits { samples });
        }
        if staged.iter().any(|spec| spec.pick == SAMPLE) {
            recorder.launch(&unit, grid, RaceLogits { samples });
        }
        recorder.launch(&unit, [staged.len(), 1, 1], FinishSamples { samples, out });
        Ok(())
    }
}

/// How many of the likeliest tokens a sample reports, if it reports log-probabilities at all.
pub fn reported(spec: &SampleSpec, vocabulary: usize) -> Option<usize> {
    spec.logprobs.map(|count| count.min(MAX_TOP_LOGPROBS).min(vocabulary))
}

pub fn read_result(result: &[Scored; RESULT_PLACES], reported: Option<usize>) -> Sampled {
    let top = result[1..][..reported.unwrap_or(0)].iter().map(|scored| (scored.token as u32, scored.value)).collect();
    Sampled { token: result[0].token as u32, logprob: reported.map(|_| result[0].value), top }
}

fn describe(spec: &SampleSpec, vocabulary: usize, biases: &mut Vec<Scored>, sets: &mut Vec<u32>) -> StagedSample {
    let mut list = |set: &TokenSet| {
        let start = sets.len();
        sets.extend(&set.0);
        sets.resize(start + vocabulary.div_ceil(32), 0);
        start as i32
    };
    let mut merged = BTreeMap::<u32, f32>::new();
    spec.bias.iter().for_each(|&(token, bias)| *merged.entry(token).or_default() += bias);
    let greedy = StagedSample {
        key: 0,
        pick: LIKELIEST,
        given: 0,
        scale: 0.0,
        top_p: 1.0,
        min_p: 0.0,
        top_k: 0,
        logprobs: reported(spec, vocabulary).map_or(-1, |count| count as i32),
        first_bias: biases.len() as i32,
        biases: merged.len() as i32,
        penalty: spec.repeated.as_ref().map_or(1.0, |(_, penalty)| *penalty),
        repeated: spec.repeated.as_ref().map_or(-1, |(tokens, _)| list(tokens)),
        allowed: spec.allowed.as_ref().map_or(-1, list),
    };
    biases.extend(merged.into_iter().map(|(token, value)| Scored { token: token as i32, value }));
    match spec.pick {
        Pick::Given(given) => StagedSample { pick: GIVEN, given: given as i32, ..greedy },
        Pick::Likeliest => greedy,
        Pick::Sample { temperature, top_k, top_p, min_p, seed, position } => StagedSample {
            pick: SAMPLE,
            key: random_key(seed, position),
            scale: temperature_scale(temperature),
            top_k: top_k.filter(|count| *count < vocabulary).unwrap_or(0) as i32,
            top_p,
            min_p,
            ..greedy
        },
    }
}
