//! Before a card serves, a small random model must give on it what it gives on the CPU, and the same bits however
//! it is batched. That covers the compiler, the driver and the card itself.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Settings};
use bulkhead_models::{ModelConfig, Shard, Trial};
use bulkhead_ops::Sampled;

/// More than one split of attention.
const TOKENS: usize = 290;
/// Short spans and long ones, with single tokens on both sides of a split's edge.
const CHUNKS: [usize; 9] = [1, 7, 30, 216, 1, 1, 1, 3, 30];
/// In log-probability. Rounding the activations to bf16 accounts for a fraction of each.
const MAX_MEAN_ERROR: f32 = 0.02;
const MAX_ERROR: f32 = 0.15;
/// A near tie may rightly go either way.
const MAX_OTHER_TOKENS: usize = TOKENS / 10;

/// It takes the plain variants, which tuning then holds the others to.
pub fn run(kernels: &Kernels, real: &ModelConfig) -> anyhow::Result<String> {
    for check in super::op_checks::needed_by(real) {
        check.run(kernels).with_context(|| check.name.clone())?;
    }
    let model_config = ModelConfig::random(&real.miniature_config())?;
    let shard = Shard::ALONE;
    let tokens: Vec<_> = (0..TOKENS as u32).map(|position| position * 37 % model_config.vocabulary()).collect();
    let trial = Trial { tokens: &tokens, cache: model_config.cache_shape(shard) };
    let shape = trial.cache;
    let pages = trial.pages();

    let mut cpu =
        Cpu::new(Path::best(), Pool::fixed(1), Arc::new(KvPages::new(shape, pages)?), bulkhead_ops::Place::ALONE)?;
    let expected = trial.samples(&mut *model_config.load(&cpu, shard, Arc::default())?, &mut cpu, &[TOKENS])?;

    let settings = Settings::alone(model_config.plain_heads(shard), TOKENS, TOKENS);
    let mut cuda =
        Cuda::new(kernels, Arc::new(DevicePages::new(kernels, shape, pages, 0)?), settings, Choices::default())?;
    let mut model = model_config.load(&cuda, shard, Arc::default())?;
    let in_chunks = trial.samples(&mut *model, &mut cuda, &CHUNKS)?;
    let mean = compare(&in_chunks, &expected)?;
    ensure!(in_chunks == trial.samples(&mut *model, &mut cuda, &[TOKENS])?, "their results depend on the batch");
    Ok(format!("log-probabilities are within {mean:.4} of the CPU's on average, and the same however they are batched"))
}

/// Returns the mean error.
fn compare(got: &[Sampled], expected: &[Sampled]) -> anyhow::Result<f32> {
    let agreed: Vec<_> = got.iter().zip(expected).filter(|(got, expected)| got.token == expected.token).collect();
    let scores =
        |sampled: &Sampled| Vec::from_iter(sampled.logprob.into_iter().chain(sampled.top.iter().map(|top| top.1)));
    let pairs = agreed.iter().flat_map(|(got, expected)| scores(got).into_iter().zip(scores(expected)));
    let errors: Vec<_> = pairs.map(|(got, expected)| (got - expected).abs()).collect();
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let largest = errors.iter().copied().fold(0.0, f32::max);
    let others = TOKENS - agreed.len();
    ensure!(
        mean <= MAX_MEAN_ERROR && largest <= MAX_ERROR && others <= MAX_OTHER_TOKENS,
        "they differ from the CPU's: {others} of {TOKENS} tokens are others, and log-probabilities are off by \
         {mean:.4} on average and {largest:.4} at most"
    );
    Ok(mean)
}
