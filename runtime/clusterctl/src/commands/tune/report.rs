//! What `clusterctl tune` prints.

use std::collections::BTreeMap;
use std::time::Duration;

use bulkhead_cuda::{Card, Case, Timing, Tuning};
use bulkhead_rank::{CheckOutcome, Checks};
use serde_json::{Value, json};

use crate::commands::table;

const FORMAT_VERSION: u32 = 1;

pub struct Report {
    pub model: String,
    pub nccl: Option<String>,
    /// One of each kind.
    pub cards: Vec<CardReport>,
    pub serving: Vec<CheckOutcome>,
}

pub struct CardReport {
    pub card: Card,
    pub identity: String,
    pub tuning: Tuning,
    pub tuning_s: f64,
    pub checks: Checks,
}

impl Report {
    pub fn outcomes(&self) -> impl Iterator<Item = &CheckOutcome> {
        self.cards.iter().flat_map(|card| &card.checks.outcomes).chain(&self.serving)
    }

    pub fn to_text(&self) -> String {
        let note = |what: &str, result: String| [what.into(), String::new(), String::new(), String::new(), result];
        let mut rows = Vec::new();
        for card in &self.cards {
            for (case, timings) in card.cases() {
                let [bandwidth, peak] = card
                    .shares(&timings[0])
                    .map(|share| share.map(|it| format!("{:.0}%", 100.0 * it)).unwrap_or_default());
                rows.push([
                    case.to_string(),
                    format!("{:.1?}", Duration::from_secs_f64(timings[0].seconds)).replace('µ', "u"),
                    bandwidth,
                    peak,
                    timings[0].trial.variant.to_string(),
                ]);
            }
            rows.extend(card.tuning.dropped.iter().map(|dropped| note("dropped", dropped.to_string())));
        }
        let verdict =
            |outcome: &CheckOutcome| format!("{}: {}", if outcome.passed { "ok" } else { "FAILED" }, outcome.detail);
        rows.extend(self.outcomes().map(|outcome| note(&outcome.name, verdict(outcome))));
        let cards: String = self.cards.iter().map(CardReport::summary).collect();
        let table = table(["WHAT", "TIME", "BANDWIDTH", "PEAK", "RESULT"], rows.into_iter());
        format!("Model: {}\nNCCL: {}\n{cards}\n{table}", self.model, self.nccl.as_deref().unwrap_or("not found"))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "format": FORMAT_VERSION,
            "model": self.model,
            "nccl": self.nccl,
            "cards": Vec::from_iter(self.cards.iter().map(CardReport::to_json)),
            "checks": Vec::from_iter(self.outcomes()),
            "passed": self.outcomes().all(|outcome| outcome.passed),
        })
    }
}

impl CardReport {
    /// Each with its variants, the chosen one first.
    fn cases(&self) -> BTreeMap<Case, Vec<Timing>> {
        let mut cases = BTreeMap::<_, Vec<_>>::new();
        self.tuning.ranked().into_iter().for_each(|timing| cases.entry(timing.trial.case).or_default().push(timing));
        cases
    }

    /// Of the bandwidth and the peak that were measured.
    fn shares(&self, timing: &Timing) -> [Option<f64>; 2] {
        let ceilings = self.checks.ceilings;
        let pairs = [(timing.bytes, ceilings.bytes_per_s), (timing.flops, ceilings.flops_per_s)];
        pairs.map(|(work, rate)| (work > 0.0).then(|| work / timing.seconds / rate))
    }

    fn summary(&self) -> String {
        let Self { card: Card { ordinal, .. }, identity, tuning_s, checks, .. } = self;
        let gb_s = checks.ceilings.bytes_per_s / 1e9;
        let tflop_s = checks.ceilings.flops_per_s / 1e12;
        format!(
            "cuda:{ordinal}: {identity}\nIt copies at {gb_s:.0} GB/s, and multiplies at {tflop_s:.0} TFLOP/s. Tuning took {tuning_s:.1}s.\n"
        )
    }

    fn to_json(&self) -> Value {
        let case = |(case, timings): (Case, Vec<Timing>)| {
            let [bandwidth_share, peak_share] = self.shares(&timings[0]);
            let variant =
                |timing: &Timing| json!({"variant": timing.trial.variant.to_string(), "seconds": timing.seconds});
            json!({
                "case": case.to_string(),
                "bandwidth_share": bandwidth_share,
                "peak_share": peak_share,
                "variants": Vec::from_iter(timings.iter().map(variant)),
            })
        };
        json!({
            "ordinal": self.card.ordinal,
            "name": self.card.name,
            "architecture": self.card.architecture,
            "identity": self.identity,
            "copy_gb_s": self.checks.ceilings.bytes_per_s / 1e9,
            "peak_tflop_s": self.checks.ceilings.flops_per_s / 1e12,
            "tuning_s": self.tuning_s,
            "cases": Vec::from_iter(self.cases().into_iter().map(case)),
            "dropped": Vec::from_iter(self.tuning.dropped.iter().map(ToString::to_string)),
        })
    }
}
