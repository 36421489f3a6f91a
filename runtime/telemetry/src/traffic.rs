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

use crate::metrics::{Buckets, MODEL_LABEL, Naming, encode, histogram};
use crate::record::{Spread, TenantTraffic, Traffic};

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
const TENANT_REQUESTS: Counter = ("tenant_requests_total", "A tenant's requests that have ended.");
const TENANT_OVER_QUOTA: Counter = ("tenant_over_quota_requests_total", "Those that were over one of its quotas.");
const TENANT_REFUSED: Counter = ("tenant_refused_requests_total", "Those that were refused for overload.");
const TENANT_PROMPT: Counter = ("tenant_prompt_tokens_total", "The tokens of its prompts that got a first token.");
const TENANT_CACHED: Counter = ("tenant_cached_tokens_total", "Those that came from a cache.");
const TENANT_GENERATED: Counter = ("tenant_generation_tokens_total", "Its tokens of output.");
const BY_TENANT: [Counter; 6] =
    [TENANT_REQUESTS, TENANT_OVER_QUOTA, TENANT_REFUSED, TENANT_PROMPT, TENANT_CACHED, TENANT_GENERATED];

/// Whose a request is.
#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// `None` counts under the default model.
    pub model: Option<String>,
    pub tenant: Option<String>,
}

pub struct Meters {
    naming: Naming,
    counters: SharedCounters,
    /// The default is the first.
    models: Mutex<Vec<String>>,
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
            models: Mutex::new(vec![naming.model.clone()]),
            naming,
            counters: SharedCounters::open(file)?,
            reasons: Mutex::new(reasons),
            recent: Mutex::default(),
        })
    }

    /// Those that have series. There is at least one, and none comes twice.
    pub fn set_models(&self, names: Vec<String>) {
        *self.models() = names;
    }

    /// `owner` is a model or a tenant, and `part` tells its series of one name apart.
    fn cell(&self, (name, _): Counter, owner: &str, part: &[u8]) -> &AtomicU64 {
        let parts = [name.as_bytes(), owner.as_bytes(), part];
        self.counters.get(parts.iter().fold(0, |seed, part| xxh3_64_with_seed(part, seed)) | 1)
    }

    fn add_to_part(&self, counter: Counter, labels: &Labels, part: &[u8], count: u64) {
        match &labels.model {
            Some(model) => self.cell(counter, model, part),
            None => self.cell(counter, &self.models()[0], part),
        }
        .fetch_add(count, Relaxed);
    }

    fn add(&self, counter: Counter, labels: &Labels, count: u64) {
        self.add_to_part(counter, labels, &[], count);
    }

    fn add_for_tenant(&self, labels: &Labels, counts: &[(Counter, u64)], note: impl FnOnce(&mut TenantTraffic)) {
        let Some(tenant) = &labels.tenant else { return };
        counts.iter().for_each(|(counter, count)| _ = self.cell(*counter, tenant, &[]).fetch_add(*count, Relaxed));
        note(self.recent().tenants.entry(tenant.clone()).or_default());
    }

    /// Its sum is in microseconds.
    fn observe(&self, (name, bounds): Histogram, labels: &Labels, seconds: f64) {
        let bound = bounds.iter().copied().find(|bound| seconds <= *bound).unwrap_or(f64::INFINITY);
        self.add_to_part(name, labels, &bound.to_le_bytes(), 1);
        self.add(name, labels, (seconds * 1e6) as u64);
    }

    pub fn first_token(&self, labels: &Labels, wait: Duration, tokens: [u32; 3]) {
        let [prompt, cached, repeated] = tokens.map(u64::from);
        self.observe(FIRST_TOKEN, labels, wait.as_secs_f64());
        self.add(PROMPT_TOKENS, labels, prompt);
        self.add(CACHED_TOKENS, labels, cached);
        let mut recent = self.recent();
        recent.first_token.add(Spread::of(wait.as_secs_f64()));
        recent.prompt_tokens += prompt;
        recent.cached_tokens += cached;
        recent.repeated_tokens += repeated.max(cached);
    }

    /// As its usage counts it: once, however many choices share it.
    pub fn prompt_of_tenant(&self, labels: &Labels, prompt: u64, cached: u64) {
        self.add_for_tenant(labels, &[(TENANT_PROMPT, prompt), (TENANT_CACHED, cached)], |it| {
            it.prompt_tokens += prompt
        });
    }

    /// `gap` is the time since the stream's last tokens, if it had any.
    pub fn tokens(&self, labels: &Labels, count: usize, gap: Option<Duration>) {
        self.add(GENERATED_TOKENS, labels, count as u64);
        self.add_for_tenant(labels, &[(TENANT_GENERATED, count as u64)], |it| it.generated_tokens += count as u64);
        let mut recent = self.recent();
        recent.generated_tokens += count as u64;
        for gap_s in gap.into_iter().flat_map(|gap| std::iter::repeat_n(gap.as_secs_f64() / count as f64, count)) {
            self.observe(TOKEN_GAP, labels, gap_s);
            recent.token_gap.add(Spread::of(gap_s));
        }
    }

    pub fn crossing(&self) {
        self.add(CROSSINGS, &Labels::default(), 1);
    }

    pub fn abandoned(&self, labels: &Labels) {
        self.add(ABANDONED, labels, 1);
    }

    pub fn recovery(&self) {
        self.add(RECOVERIES, &Labels::default(), 1);
    }

    /// `outcome` is `ok`, `cancelled` or an error's code.
    pub fn ended(&self, labels: &Labels, outcome: &'static str, was_admitted: bool, took: Duration) {
        match outcome {
            "ok" => {
                self.add(SERVED, labels, 1);
                self.observe(WHOLE_REQUEST, labels, took.as_secs_f64());
            }
            "cancelled" => self.add(CANCELLED, labels, 1),
            code => {
                let counter = if was_admitted { FAILED } else { REFUSED };
                self.reasons().insert((counter, code));
                self.add_to_part(counter, labels, code.as_bytes(), 1);
            }
        }
        *self.recent().outcomes.entry(outcome.into()).or_default() += 1;
    }

    /// As well as [`Self::ended`].
    pub fn ended_for_tenant(&self, labels: &Labels, was_over_quota: bool, was_refused: bool) {
        let [over_quota, refused] = [was_over_quota, was_refused].map(u64::from);
        let counts = [(TENANT_REQUESTS, 1), (TENANT_OVER_QUOTA, over_quota), (TENANT_REFUSED, refused)];
        self.add_for_tenant(labels, &counts, |own| {
            own.requests += 1;
            own.over_quota += over_quota;
            own.refused += refused;
        });
    }

    pub(crate) fn take_recent(&self) -> Option<Traffic> {
        Some(std::mem::take(&mut *self.recent())).filter(|traffic| *traffic != Traffic::default())
    }

    pub(crate) fn encode(&self, tenants: &[String]) -> String {
        let registry = Registry::new();
        let register = |opts, cell: &AtomicU64| {
            let series = IntCounter::with_opts(opts).inspect(|series| series.inc_by(cell.load(Relaxed)));
            series
                .and_then(|it| registry.register(Box::new(it)))
                .expect("the prefix was checked, and no series comes twice");
        };
        let models = self.models().clone();
        let counters = Vec::from_iter(PLAIN.map(|counter| (counter, "")).into_iter().chain(self.reasons().clone()));
        for model in &models {
            for &(counter @ (name, help), reason) in &counters {
                let opts = self.naming.of_model(model).opts(name, help);
                let opts = if reason.is_empty() { opts } else { opts.const_label("reason", reason) };
                register(opts, self.cell(counter, model, reason.as_bytes()));
            }
        }
        for (tenant, counter @ (name, help)) in tenants.iter().flat_map(|tenant| BY_TENANT.map(|it| (tenant, it))) {
            let mut opts = self.naming.opts(name, help).const_label("tenant", tenant);
            opts.const_labels.remove(MODEL_LABEL);
            register(opts, self.cell(counter, tenant, &[]));
        }
        let family = |(counter @ (name, help), bounds): Histogram| {
            let series = models.iter().map(|model| {
                let bucket = |bound: &f64| (*bound, self.cell(counter, model, &bound.to_le_bytes()).load(Relaxed));
                let counts = bounds.iter().chain(&[f64::INFINITY]).map(bucket).collect();
                let sum_us = self.cell(counter, model, &[]).load(Relaxed);
                Buckets { labels: vec![(MODEL_LABEL, model)], counts, sum: sum_us as f64 / 1e6 }
            });
            histogram(&self.naming.opts(name, help), series)
        };
        encode(&registry, [FIRST_TOKEN, TOKEN_GAP, WHOLE_REQUEST].map(family))
    }

    fn models(&self) -> MutexGuard<'_, Vec<String>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn reasons(&self) -> MutexGuard<'_, BTreeSet<(Counter, &'static str)>> {
        self.reasons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recent(&self) -> MutexGuard<'_, Traffic> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
