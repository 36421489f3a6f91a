//! What a step of decoding costs a group on cards, and the rate that this allows.

use std::fmt::Write;
use std::sync::Arc;

use bulkhead_core::{Parallelism, Role, Split};
use bulkhead_cuda::{StepCost, Tally};
use bulkhead_models::{ModelConfig, Shard};

use crate::plan::{Deployment, Plan};
use crate::planned_model::PlannedModel;

const MANY_STREAMS: usize = 64;
// These are assumed. They are round figures for cards like the RTX PRO 6000, on PCIe 5.
const MEMORY_GB_PER_S: f64 = 1500.0;
const LINK_GB_PER_S: f64 = 40.0;
const COLLECTIVE_US: f64 = 14.0;
const LAUNCH_US: f64 = 2.0;

struct Estimate {
    /// Of the slowest stage, for its streams.
    cost: StepCost,
    streams_in_a_step: usize,
    tokens_per_s: f64,
}

fn is_modelled(group: &Deployment, model_config: &ModelConfig) -> bool {
    group.ranks[0].card.is_some() && model_config.pooling().is_none()
}

/// For each number of streams.
fn estimate<const COUNT: usize>(
    group: &Deployment,
    parallelism: Parallelism,
    streams: [usize; COUNT],
    model_config: &ModelConfig,
) -> anyhow::Result<[Estimate; COUNT]> {
    model_config.check_parallelism(parallelism)?;
    let mut stages = Vec::new();
    // A stage's last rank has its shares rounded up.
    for shard in Shard::all(parallelism).skip(parallelism.tp - 1).step_by(parallelism.tp) {
        let tally = Tally::new(shard.place(), group.shares_memory(shard.rank));
        let mut model = model_config.load(&tally, shard, Arc::default())?;
        stages.push(streams.map(|all| tally.step(&mut *model, all.div_ceil(parallelism.pp), shard.is_last_stage())));
    }
    Ok(std::array::from_fn(|index| {
        let costs = || stages.iter().map(|costs| costs[index]);
        Estimate {
            cost: costs().max_by(|a, b| seconds(*a).total_cmp(&seconds(*b))).expect("there is a stage"),
            streams_in_a_step: streams[index].div_ceil(parallelism.pp),
            tokens_per_s: streams[index] as f64 / costs().map(seconds).sum::<f64>(),
        }
    }))
}

/// Those that the group's keys allow, and that beat its present one when it is busy, the fastest first. The model
/// says nothing of prompts, so a prefill group has none.
pub fn faster_layouts(group: &Deployment, model_config: &ModelConfig) -> Vec<Parallelism> {
    let layouts = group.config.layouts();
    let has_choice = layouts.len() > 1 && model_config.has_experts() && group.config.role != Role::Prefill;
    let streams = [MANY_STREAMS.min(group.config.max_running_requests as usize)];
    let rate = |layout| Some((layout, estimate(group, layout, streams, model_config).ok()?[0].tokens_per_s));
    let mut rates =
        Vec::from_iter(layouts.into_iter().filter(|_| has_choice && is_modelled(group, model_config)).filter_map(rate));
    rates.sort_by(|a, b| b.1.total_cmp(&a.1));
    rates.into_iter().map(|(layout, _)| layout).take_while(|layout| *layout != group.parallelism).collect()
}

/// It is empty for a cluster on CPUs, and for a model that generates nothing.
pub fn describe(plan: &Plan, model: &PlannedModel) -> anyhow::Result<String> {
    let model_config = &model.shape;
    let mut groups = Vec::from_iter(plan.groups_of(model).filter(|group| is_modelled(group, model_config)));
    let kind = |group: &Deployment| (group.parallelism.tp, group.parallelism.pp, group.shares_memory(0));
    groups.sort_by_key(|group| kind(group));
    let mut text = String::new();
    for alike in groups.chunk_by(|a, b| kind(a) == kind(b)) {
        for split in [Split::Tensors, Split::Experts, Split::Requests] {
            let layout = Parallelism { split, ..alike[0].parallelism };
            if split != Split::Tensors && layout.tp == 1 || model_config.check_parallelism(layout).is_err() {
                continue;
            }
            let users = Vec::from_iter(alike.iter().filter(|it| it.parallelism == layout).map(|it| &*it.config.name));
            let users = if users.is_empty() { "no group".into() } else { users.join(" and ") };
            writeln!(text, "A step of decoding, on each card at {layout} ({users}):")?;
            let streams = [1, MANY_STREAMS];
            for (streams, estimate) in streams.into_iter().zip(estimate(alike[0], layout, streams, model_config)?) {
                let StepCost { launches, collectives, link_bytes, weight_bytes } = estimate.cost;
                writeln!(
                    text,
                    "  {streams} at once: {launches} launches, {collectives} collectives, {:.1} kB received for each token, \
                     {:.2} GB of weights, {:.0} tokens/s",
                    link_bytes as f64 / estimate.streams_in_a_step as f64 / 1e3,
                    weight_bytes / 1e9,
                    estimate.tokens_per_s,
                )?;
            }
        }
    }
    if !text.is_empty() {
        writeln!(
            text,
            "  The rates are modelled, for short contexts: memory at {MEMORY_GB_PER_S} GB/s, the link at {LINK_GB_PER_S} GB/s, \
             {COLLECTIVE_US} µs a collective and {LAUNCH_US} µs a launch."
        )?;
    }
    Ok(text)
}

fn seconds(StepCost { launches, collectives, link_bytes, weight_bytes }: StepCost) -> f64 {
    (weight_bytes / MEMORY_GB_PER_S + link_bytes as f64 / LINK_GB_PER_S) / 1e9
        + (collectives as f64 * COLLECTIVE_US + launches as f64 * LAUNCH_US) / 1e6
}
