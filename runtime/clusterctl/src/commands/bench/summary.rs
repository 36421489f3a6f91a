//! One run's figures.

use std::time::Duration;

use bulkhead_sdk::Error;
use serde::Serialize;

use super::load::{Level, Reply};

#[derive(Clone, Copy)]
pub struct Limits {
    pub first_token: Duration,
    pub gap: Duration,
}

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub level: Level,
    seconds: f64,
    served: usize,
    refused: usize,
    failed: usize,
    pub first_refusal: Option<String>,
    pub first_failure: Option<String>,
    pub requests_per_s: f64,
    /// Those of them that were within the limits.
    pub goodput_per_s: f64,
    output_tokens_per_s: f64,
    pub first_token_s: Option<Percentiles>,
    pub token_gap_s: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f32,
    pub p90: f32,
    pub p99: f32,
}

impl Percentiles {
    /// By the nearest rank.
    fn of(mut values: Vec<f32>) -> Option<Self> {
        values.sort_unstable_by(f32::total_cmp);
        let at = |percent: usize| values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)? })
    }
}

impl Summary {
    pub const HEADING: [&str; 9] = [
        "LOAD",
        "SERVED",
        "REFUSED",
        "FAILED",
        "REQUESTS/S",
        "GOODPUT/S",
        "TOKENS/S",
        "FIRST TOKEN MS 50/90/99%",
        "GAP MS 50/90/99%",
    ];

    pub fn of(level: Level, replies: &[Result<Reply, Error>], took: Duration, limits: Limits) -> Self {
        let served = Vec::from_iter(replies.iter().flatten());
        let seconds = took.as_secs_f64();
        let errors = replies.iter().filter_map(|reply| reply.as_ref().err());
        let (refused, failed): (Vec<_>, Vec<_>) = errors.partition(|error| matches!(error, Error::Overloaded { .. }));
        let is_good = |Reply { first_token, gaps_s }: &Reply| {
            *first_token <= limits.first_token
                && gaps_s.iter().sum::<f32>() <= gaps_s.len() as f32 * limits.gap.as_secs_f32()
        };
        Self {
            level,
            seconds,
            served: served.len(),
            refused: refused.len(),
            failed: failed.len(),
            first_refusal: refused.first().map(ToString::to_string),
            first_failure: failed.first().map(ToString::to_string),
            requests_per_s: served.len() as f64 / seconds,
            goodput_per_s: served.iter().filter(|reply| is_good(reply)).count() as f64 / seconds,
            output_tokens_per_s: served.iter().map(|reply| 1 + reply.gaps_s.len()).sum::<usize>() as f64 / seconds,
            first_token_s: Percentiles::of(served.iter().map(|reply| reply.first_token.as_secs_f32()).collect()),
            token_gap_s: Percentiles::of(served.iter().flat_map(|reply| reply.gaps_s.iter().copied()).collect()),
        }
    }

    pub fn to_row(&self) -> [String; 9] {
        let in_ms = |Percentiles { p50, p90, p99 }| [p50, p90, p99].map(|it| format!("{:.1}", 1000.0 * it)).join(" / ");
        let [served, refused, failed] = [self.served, self.refused, self.failed].map(|count| count.to_string());
        let [requests, goodput] = [self.requests_per_s, self.goodput_per_s].map(|rate| format!("{rate:.2}"));
        let [first_token, gap] = [self.first_token_s, self.token_gap_s].map(|times| times.map_or("-".into(), in_ms));
        [
            self.level.to_string(),
            served,
            refused,
            failed,
            requests,
            goodput,
            format!("{:.0}", self.output_tokens_per_s),
            first_token,
            gap,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn goodput_counts_only_what_was_served_within_both_limits() {
        let reply =
            |first_s, gaps_s: &[f32]| Ok(Reply { first_token: Duration::from_secs(first_s), gaps_s: gaps_s.into() });
        let refusal = Err(Error::Overloaded { message: String::new(), retry_after: Duration::ZERO });
        let replies = [
            reply(1, &[0.5, 1.25]),
            reply(2, &[]),
            reply(3, &[0.5]),
            reply(1, &[2.0]),
            refusal,
            Err(Error::DeadlineExceeded),
        ];
        let limits = Limits { first_token: Duration::from_secs(2), gap: Duration::from_secs(1) };
        let all = Summary::of(Level::Rate(1.0), &replies, Duration::from_secs(2), limits);
        assert_eq!((all.served, all.refused, all.failed), (4, 1, 1));
        assert_eq!((all.requests_per_s, all.goodput_per_s, all.output_tokens_per_s), (2.0, 1.0, 4.0));
        assert_eq!(all.token_gap_s, Some(Percentiles { p50: 0.5, p90: 2.0, p99: 2.0 }));
        assert_eq!(
            Percentiles::of((1..=200).map(|it| it as f32).collect()),
            Some(Percentiles { p50: 100.0, p90: 180.0, p99: 198.0 })
        );
    }
}
