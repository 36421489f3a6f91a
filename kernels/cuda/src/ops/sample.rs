//! Hands draws to sample.cu, and reads its answers.

use std::collections::BTreeMap;

use bulkhead_ops::{Draw, Drawn, MAX_TOP_LOGPROBS, Pick, TokenSet, random_key, temperature_scale};

use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    BINS, Bin, BinLogits, Draws, FinishDraws, RESULT_PLACES, Race, RaceLogits, SLICE_TOKENS, ScanLogits, Scored,
    SliceSummary, StagedDraw,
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
        kernels.function::<FinishDraws>(&unit).map(drop)
    }

    pub fn record(
        &self,
        recorder: &Recorder,
        staging: &mut Staging,
        logits: &Tensor,
        draws: &[Draw],
        out: Pointer<Scored>,
    ) -> Result<()> {
        let (vocabulary, mut biases, mut sets) = (logits.columns, Vec::new(), Vec::new());
        let staged: Vec<_> = draws.iter().map(|draw| describe(draw, vocabulary, &mut biases, &mut sets)).collect();
        let slices = vocabulary.div_ceil(SLICE_TOKENS);
        let draws = Draws {
            logits: logits.start(),
            stride: logits.stride::<f32>(),
            vocabulary: vocabulary as i32,
            slices: slices as i32,
            draws: staging.put(&staged)?,
            biases: staging.put(&biases)?,
            sets: staging.put(&sets)?,
            summaries: self.summaries.pointer(),
            tops: self.tops.pointer(),
            bins: self.bins.pointer(),
            races: self.races.pointer(),
            listed: self.listed.pointer(),
        };
        let (unit, grid) = (File::Sample.unit(), [slices, staged.len(), 1]);
        recorder.launch(&unit, grid, ScanLogits { draws });
        if staged.iter().any(|draw| draw.top_k > 0 || draw.top_p < 1.0) {
            recorder.launch(&unit, grid, BinLogits { draws });
        }
        if staged.iter().any(|draw| draw.pick == SAMPLE) {
            recorder.launch(&unit, grid, RaceLogits { draws });
        }
        recorder.launch(&unit, [staged.len(), 1, 1], FinishDraws { draws, out });
        Ok(())
    }
}

/// How many of the likeliest tokens a draw reports, if it reports log-probabilities at all.
pub fn reported(draw: &Draw, vocabulary: usize) -> Option<usize> {
    draw.logprobs.map(|count| count.min(MAX_TOP_LOGPROBS).min(vocabulary))
}

pub fn read_result(result: &[Scored; RESULT_PLACES], reported: Option<usize>) -> Drawn {
    let top = result[1..][..reported.unwrap_or(0)].iter().map(|scored| (scored.token as u32, scored.value)).collect();
    Drawn { token: result[0].token as u32, logprob: reported.map(|_| result[0].value), top }
}

fn describe(draw: &Draw, vocabulary: usize, biases: &mut Vec<Scored>, sets: &mut Vec<u32>) -> StagedDraw {
    let mut list = |set: &TokenSet| {
        let start = sets.len();
        sets.extend(&set.0);
        sets.resize(start + vocabulary.div_ceil(32), 0);
        start as i32
    };
    let mut merged = BTreeMap::<u32, f32>::new();
    draw.bias.iter().for_each(|&(token, bias)| *merged.entry(token).or_default() += bias);
    let greedy = StagedDraw {
        key: 0,
        pick: LIKELIEST,
        given: 0,
        scale: 0.0,
        top_p: 1.0,
        min_p: 0.0,
        top_k: 0,
        logprobs: reported(draw, vocabulary).map_or(-1, |count| count as i32),
        first_bias: biases.len() as i32,
        biases: merged.len() as i32,
        penalty: draw.repeated.as_ref().map_or(1.0, |(_, penalty)| *penalty),
        repeated: draw.repeated.as_ref().map_or(-1, |(tokens, _)| list(tokens)),
        allowed: draw.allowed.as_ref().map_or(-1, list),
    };
    biases.extend(merged.into_iter().map(|(token, value)| Scored { token: token as i32, value }));
    match draw.pick {
        Pick::Given(given) => StagedDraw { pick: GIVEN, given: given as i32, ..greedy },
        Pick::Likeliest => greedy,
        Pick::Sample { temperature, top_k, top_p, min_p, seed, position } => StagedDraw {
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
