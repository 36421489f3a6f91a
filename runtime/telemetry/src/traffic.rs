//! What a router's clients see, counted both for Prometheus and for the flight recorder.
//!
//! The counts are in a file that all of a node's routers share. So they never fall, even while two answer on one port.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_platform::SharedCounters;
use prometheus::{IntCounter, Registry};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::metrics::{Buckets, Naming, encode, histogram};
use crate::record::{Spread, Traffic};

const WAITS_S: [f64; 19] =
    [0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 1.0, 2.0, 4.0, 6.0, 10.0, 20.0, 30.0, 60.0, 100.0, 200.0, 400.0, 1200.0];
const GAPS_S: [f64; 18] =
    [0.002, 0.004, 0.006, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.1, 0.15, 0.2, 0.4, 0.6, 1.0, 2.0, 6.0, 20.0];

/// A name and its help.
type Counter = (&'static str, &'static str);
type Histogram = (Counter, &'static [f64]);

const FIRST_TOKEN: Histogram = (("time_to_first_token_seconds", "From a request's arrival."), &WAITS_S);
const TOKEN_GAP: Histogram = (("inter_token_latency_seconds", "Between two tokens of a stream."), &GAPS_S);
const WHOLE_REQUEST: Histogram = (("e2e_request_latency_seconds", "To a served request's last token."), &WAITS_S);
const PROMPT_TOKENS: Counter = ("prompt_tokens_total", "The tokens of prompts that got a first token.");
const CACHED_TOKENS: Counter = ("cached_tokens_total", "Those that came from a cache.");
const GENERATED_TOKENS: Counter = ("generation_tokens_total", "Tokens of output.");
const SERVED: Counter = ("num_requests_total", "Requests that were served.");
const CANCELLED: Counter = ("num_aborted_requests_total", "Requests that were cancelled.");
const ABANDONED: Counter = ("abandoned_requests_total", "Those that had waited over a second, and had no token.");
const RECOVERIES: Counter = ("recoveries_total", "Times that an admitted request was placed again.");
const CROSSINGS: Counter = ("fingerprint_crossings_total", "Streams that went on under other numerics.");
const REFUSED: Counter = ("refused_requests_total", "Requests that were not admitted.");
const FAILED: Counter = ("failed_requests_total", "Requests that were admitted and not served.");
const PLAIN: [Counter; 8] =
    [PROMPT_TOKENS, CACHED_TOKENS, GENERATED_TOKENS, SERVED, CANCELLED, ABANDONED, RECOVERIES, CROSSINGS];

pub struct Meters {
    naming: Naming,
    counters: SharedCounters,
    /// Each with a reason that it has a series for.
    reasons: Mutex<BTreeSet<(Counter, &'static str)>>,
    recent: Mutex<Traffic>,
}

impl Meters {
    /// Each of `refusals` and `failures` has a series from the start, so that its first occurrence shows as a rise.
    pub fn open(
        file: &Path,
        naming: Naming,
        refusals: &[&'static str],
        failures: &[&'static str],
    ) -> anyhow::Result<Self> {
        let reasons = refusals.iter().map(|it| (REFUSED, *it)).chain(failures.iter().map(|it| (FAILED, *it))).collect();
        Ok(Self {
            naming,
            counters: SharedCounters::open(file)?,
            reasons: Mutex::new(reasons),
            recent: Mutex::default(),
        })
    }

    /// `part` tells the series of one name apart.
    fn cell(&self, (name, _): Counter, part: &[u8]) -> &AtomicU64 {
        self.counters.get(xxh3_64_with_seed(part, xxh3_64_with_seed(name.as_bytes(), 0)) | 1)
    }

    fn add(&self, counter: Counter, count: u64) {
        self.cell(counter, &[]).fetch_add(count, Relaxed);
    }

    /// Its sum is in microseconds.
    fn observe(&self, (name, bounds): Histogram, seconds: f64) {
        let bound = bounds.iter().copied().find(|bound| seconds <= *bound).unwrap_or(f64::INFINITY);
        self.cell(name, &bound.to_le_bytes()).fetch_add(1, Relaxed);
        self.add(name, (seconds * 1e6) as u64);
    }

    pub fn first_token(&self, wait: Duration, [prompt, cached, repeated]: [u32; 3]) {
        self.observe(FIRST_TOKEN, wait.as_secs_f64());
        self.add(PROMPT_TOKENS, prompt.into());
        self.add(CACHED_TOKENS, cached.into());
        let mut recent = self.recent();
        recent.first_token.add(Spread::of(wait.as_secs_f64()));
        recent.prompt_tokens += u64::from(prompt);
        recent.cached_tokens += u64::from(cached);
        recent.repeated_tokens += u64::from(repeated.max(cached));
    }

    /// `gap` is the time since the stream's last tokens, if it had any.
    pub fn tokens(&self, count: usize, gap: Option<Duration>) {
        self.add(GENERATED_TOKENS, count as u64);
        let mut recent = self.recent();
        recent.generated_tokens += count as u64;
        for gap_s in gap.into_iter().flat_map(|gap| std::iter::repeat_n(gap.as_secs_f64() / count as f64, count)) {
            self.observe(TOKEN_GAP, gap_s);
            recent.token_gap.add(Spread::of(gap_s));
        }
    }

    pub fn crossing(&self) {
        self.add(CROSSINGS, 1);
    }

    pub fn abandoned(&self) {
        self.add(ABANDONED, 1);
    }

    pub fn recovery(&self) {
        self.add(RECOVERIES, 1);
    }

    /// `outcome` is `ok`, `cancelled` or an error's code.
    pub fn ended(&self, outcome: &'static str, was_admitted: bool, took: Duration) {
        match outcome {
            "ok" => {
                self.add(SERVED, 1);
                self.observe(WHOLE_REQUEST, took.as_secs_f64());
            }
            "cancelled" => self.add(CANCELLED, 1),
            code => {
                let counter = if was_admitted { FAILED } else { REFUSED };
                self.reasons().insert((counter, code));
                self.cell(counter, code.as_bytes()).fetch_add(1, Relaxed);
            }
        }
        *self.recent().outcomes.entry(outcome.into()).or_default() += 1;
    }

    pub(crate) fn take_recent(&self) -> Option<Traffic> {
        Some(std::mem::take(&mut *self.recent())).filter(|traffic| *traffic != Traffic::default())
    }

    pub(crate) fn encode(&self) -> String {
        let registry = Registry::new();
        for (counter @ (name, help), reason) in
            PLAIN.map(|counter| (counter, "")).into_iter().chain(self.reasons().clone())
        {
            let opts = self.naming.opts(name, help);
            let series =
                IntCounter::with_opts(if reason.is_empty() { opts } else { opts.const_label("reason", reason) });
            let series = series.inspect(|series| series.inc_by(self.cell(counter, reason.as_bytes()).load(Relaxed)));
            series
                .and_then(|it| registry.register(Box::new(it)))
                .expect("the prefix was checked, and no series comes twice");
        }
        let family = |(counter @ (name, help), bounds): Histogram| {
            let bucket = |bound: &f64| (*bound, self.cell(counter, &bound.to_le_bytes()).load(Relaxed));
            let counts = bounds.iter().chain(&[f64::INFINITY]).map(bucket).collect();
            let sum_us = self.cell(counter, &[]).load(Relaxed);
            histogram(&self.naming.opts(name, help), [Buckets { labels: Vec::new(), counts, sum: sum_us as f64 / 1e6 }])
        };
        encode(&registry, [FIRST_TOKEN, TOKEN_GAP, WHOLE_REQUEST].map(family))
    }

    fn reasons(&self) -> MutexGuard<'_, BTreeSet<(Counter, &'static str)>> {
        self.reasons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recent(&self) -> MutexGuard<'_, Traffic> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
