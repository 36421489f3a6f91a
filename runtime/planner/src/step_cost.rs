//! What a step of decoding costs each group on cards, and the rate that this allows.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use bulkhead_cuda::{StepCost, Tally};
use bulkhead_models::{ModelConfig, Shard};

use crate::plan::Plan;

const STREAMS: [usize; 2] = [1, 64];
// These are assumed. They are round figures for cards like the RTX PRO 6000, on PCIe 5.
const MEMORY_GB_PER_S: f64 = 1500.0;
const LINK_GB_PER_S: f64 = 40.0;
const COLLECTIVE_US: f64 = 14.0;
const LAUNCH_US: f64 = 2.0;

/// It is empty for a cluster on CPUs, and for a model that generates nothing.
pub fn describe(plan: &Plan, model_config: &ModelConfig) -> anyhow::Result<String> {
    let mut by_ranks = BTreeMap::<_, Vec<&str>>::new();
    for group in plan.groups.iter().filter(|group| group.ranks[0].card.is_some() && model_config.pooling().is_none()) {
        by_ranks.entry(group.ranks.len()).or_default().push(&group.config.name);
    }
    let mut text = String::new();
    for (ranks, names) in by_ranks {
        writeln!(text, "A step of decoding, on each card of {}:", names.join(" and "))?;
        let tally = Tally::new(ranks);
        // The last rank's shares are rounded up.
        let mut model = model_config.load(&tally, Shard { rank: ranks - 1, ranks }, Arc::default())?;
        for streams in STREAMS {
            let cost @ StepCost { launches, collectives, link_bytes, weight_bytes } = tally.step(&mut *model, streams);
            writeln!(
                text,
                "  {streams} at once: {launches} launches, {collectives} collectives, {:.1} kB received for each token, \
                 {:.2} GB of weights, {:.0} tokens/s",
                link_bytes as f64 / streams as f64 / 1e3,
                weight_bytes / 1e9,
                streams as f64 / seconds(cost),
            )?;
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
