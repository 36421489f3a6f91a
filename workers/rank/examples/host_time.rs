//! Times the host's share of a decode step on cuda:0, with random weights: `host_time FOLDER_WITH_CONFIG STREAMS`.
//!
//! It is meant for a driver that does nothing, which `scripts/host_time.py` supplies. A step is then all that the
//! compute thread does between one result and the next: submit, the samples, collect, and the result's encoding.

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bulkhead_core::protocol::{Begin, Plan, Work};
use bulkhead_core::{PAGE_TOKENS, PageId, Sampling, SequenceId, StepId};
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Settings};
use bulkhead_models::{ModelConfig, Shard, Weights};
use bulkhead_ops::Alone;
use bulkhead_proto::{Wire, internal};
use bulkhead_rank::Runner;

/// Nothing is computed, so streams may share them.
const PAGES: u32 = 4096;
const STEPS: u32 = 3000;
const MAX_ROWS: usize = 2304;

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let usage = "usage: host_time FOLDER_WITH_CONFIG STREAMS";
    let model_config = ModelConfig::open(Path::new(&arguments.next().context(usage)?), Weights::Random)?;
    let streams: u32 = arguments.next().context(usage)?.parse()?;

    let kernels = Kernels::open(0, &std::env::temp_dir().join("bulkhead-host-time"))?;
    let shard = Shard::ALONE;
    let pages = Arc::new(DevicePages::new(&kernels, model_config.cache_shape(shard), PAGES as usize, 0)?);
    let settings = Settings { graphs: true, ..Settings::alone(model_config.plain_heads(shard), MAX_ROWS, 8192) };
    let mut cuda = Cuda::new(&kernels, pages, settings, Choices::default())?;
    let mut model = model_config.load(&cuda, shard, Arc::default())?;
    cuda.preload(&mut *model)?;
    let mut runner = Runner::new(cuda, model, None);
    runner.join(Box::new(Alone), None)?;

    let mut times = Vec::new();
    runner.submit(plan(0, streams))?;
    for step in 1..=STEPS {
        let next = plan(step, streams);
        let started = Instant::now();
        // As on a busy card, the next step is queued before this one is collected.
        runner.submit(next)?;
        black_box::<internal::StepResult>(runner.collect(|_| false)?.context("nothing interrupts it")?.to_wire());
        times.push(started.elapsed());
    }
    times.sort();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    let mean = times.iter().sum::<Duration>() / STEPS;
    println!(
        "{streams} streams: {mean:.0?} a step on average, {median:.0?} at the median, and {p99:.0?} at the 99th percentile"
    );
    Ok(())
}

/// Each stream has a context of its own length, and samples with Qwen's defaults.
fn plan(step: u32, streams: u32) -> Plan {
    let mut plan = Plan { step: StepId(step.into()), ..Plan::default() };
    for stream in 0..streams {
        let sequence = SequenceId(stream.into());
        let prompt_length = 1000 + stream;
        let end = prompt_length + step;
        let known_pages = if step == 0 { 0 } else { (end - 1).div_ceil(PAGE_TOKENS) };
        let new_pages =
            (known_pages..end.div_ceil(PAGE_TOKENS)).map(|page| PageId((stream * 16 + page) % PAGES)).collect();
        plan.work.push(Work { sequence, start: end - 1, end, new_pages, ..Work::default() });
        plan.begin.extend((step == 0).then(|| Begin {
            sequence,
            tokens: vec![1; prompt_length as usize],
            prompt_length,
            sampling: Sampling { temperature: 0.7, top_k: Some(20), top_p: 0.8, ..Sampling::default() },
            stop_tokens: vec![2],
            score_prompt: false,
            trace: String::new(),
            state: Vec::new(),
            images: Vec::new(),
            adapter: None,
        }));
    }
    plan
}
