//! Holds tenants to `tokens_per_minute` and `max_running_requests`, over all routers.
//!
//! Each node has a bucket for each tenant, which takes a minute's tokens and empties at that rate. Routers tell each
//! other what they have put in, so every bucket sees all the traffic and only a request that is about to be
//! refused waits for another node. The buckets are in a file, and outlive a router.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_platform::SharedCounters;
use bulkhead_telemetry::record::now_us;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, Kind};
use crate::tenant::TenantRules;

/// A router that has been silent for this long has no requests any more.
const HEARD_FOR: Duration = Duration::from_secs(2);

pub struct Quotas {
    counters: SharedCounters,
    running: Mutex<Running>,
    is_news_wanted: Notify,
}

#[derive(Default)]
struct Running {
    here: HashMap<String, u32>,
    /// By each other router's address.
    elsewhere: HashMap<String, (Instant, Spending)>,
    awaiting_news: Vec<oneshot::Sender<()>>,
}

/// What a router tells the others.
#[derive(Serialize, Deserialize)]
pub struct Spending {
    /// It changes whenever its node's counts start again.
    node: u64,
    tenants: BTreeMap<String, TenantSpending>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct TenantSpending {
    running: u32,
    /// By its node's own requests, in all. It wraps.
    charged: u64,
    level: f64,
}

/// What a request may come to.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub prompt_tokens: u64,
    /// Those that it has stated. Any more are charged as they come.
    pub output_tokens: u64,
    /// It has been admitted once, and lost its router.
    pub is_resumed: bool,
}

/// A request's place among its tenant's running ones. What it has not used goes back when this is dropped.
pub struct Permit {
    quotas: Arc<Quotas>,
    rules: Arc<TenantRules>,
    unused: Estimate,
}

impl Quotas {
    pub fn open(file: &Path) -> std::io::Result<Self> {
        Ok(Self { counters: SharedCounters::open(file)?, running: Mutex::default(), is_news_wanted: Notify::new() })
    }

    fn cell(&self, kind: &str, tenant: &str, node: u64) -> &AtomicU64 {
        self.counters.get(xxh3_64_with_seed(kind.as_bytes(), xxh3_64_with_seed(tenant.as_bytes(), node)) | 1)
    }

    fn node(&self) -> u64 {
        let new = fastrand::u64(1..);
        self.cell("node", "", 0).compare_exchange(0, new, Relaxed, Relaxed).map_or_else(|known| known, |_| new)
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the tokens in a tenant's bucket, after letting out those whose time has passed, and returns them.
    fn update_level(&self, rules: &TenantRules, change: impl Fn(f64) -> f64) -> f64 {
        let Some(limit) = rules.tokens_per_minute else { return 0.0 };
        let now = now_us();
        let passed_us = now.saturating_sub(self.cell("time", &rules.name, 0).swap(now, Relaxed));
        let next = |bits| change((f64::from_bits(bits) - f64::from(limit) * passed_us as f64 / 60e6).max(0.0)).max(0.0);
        let (Ok(before) | Err(before)) =
            self.cell("level", &rules.name, 0).fetch_update(Relaxed, Relaxed, |bits| Some(next(bits).to_bits()));
        next(before)
    }

    fn charge(&self, rules: &TenantRules, tokens: i64) {
        if rules.tokens_per_minute.is_some() && tokens != 0 {
            self.update_level(rules, |level| level + tokens as f64);
            self.cell("charged", &rules.name, 0).fetch_add(tokens.cast_unsigned(), Relaxed);
        }
    }

    /// Returns once the other routers have been asked afresh.
    pub async fn catch_up(&self) {
        let (done, is_done) = oneshot::channel();
        self.running().awaiting_news.push(done);
        self.is_news_wanted.notify_one();
        let _ = is_done.await;
    }

    /// Waits for a call of [`Self::catch_up`], or for the interval. To drop what it returns ends those calls.
    pub async fn next_round(&self, interval: Duration) -> Vec<oneshot::Sender<()>> {
        let _ = tokio::time::timeout(interval, self.is_news_wanted.notified()).await;
        std::mem::take(&mut self.running().awaiting_news)
    }

    pub fn admit(self: &Arc<Self>, rules: &Arc<TenantRules>, estimate: Estimate) -> Result<Permit, Error> {
        let name = &rules.name;
        let over = |seconds, message| {
            Error::new(
                Kind::OverQuota { retry_after: Duration::from_secs_f64(seconds) },
                "rate_limit_exceeded",
                message,
            )
        };
        let mut running = self.running();
        if let Some(limit) = rules.tokens_per_minute.map(f64::from) {
            let Estimate { prompt_tokens, output_tokens, is_resumed } = estimate;
            let needed = (prompt_tokens + output_tokens) as f64;
            if needed > limit {
                let message = format!(
                    "this request has {prompt_tokens} tokens of prompt and asks for up to {output_tokens} of output, \
                     and tenant {name} has {limit} tokens_per_minute; shorten the prompt, or lower max_tokens or n"
                );
                return Err(Error { code: "request_over_quota", ..over(60.0, message) });
            }
            // What a lost router had set aside for a resumed stream is still in the bucket.
            let excess = self.update_level(rules, |level| level) + if is_resumed { -limit } else { needed } - limit;
            if excess > 0.0 {
                let message =
                    format!("tenant {name} is at its {limit} tokens_per_minute, and this request needs {needed}");
                return Err(over(60.0 * excess / limit, message));
            }
        }
        if let Some(most) = rules.max_running_requests.filter(|most| running.count(name) >= *most) {
            return Err(over(1.0, format!("tenant {name} has its max_running_requests ({most})")));
        }
        *running.here.entry(name.clone()).or_default() += 1;
        self.charge(rules, (estimate.prompt_tokens + estimate.output_tokens) as i64);
        Ok(Permit { quotas: Arc::clone(self), rules: Arc::clone(rules), unused: estimate })
    }

    /// OpenAI's.
    pub fn headers(&self, rules: &TenantRules) -> HeaderMap {
        let mut all = Vec::new();
        if let Some(limit) = rules.tokens_per_minute.map(f64::from) {
            let level = self.update_level(rules, |level| level);
            all.push(("x-ratelimit-limit-tokens", limit.to_string()));
            all.push(("x-ratelimit-remaining-tokens", (limit - level).max(0.0).floor().to_string()));
            all.push(("x-ratelimit-reset-tokens", format!("{}s", (60.0 * level / limit).ceil())));
        }
        if let Some(most) = rules.max_running_requests {
            all.push(("x-ratelimit-limit-requests", most.to_string()));
            all.push((
                "x-ratelimit-remaining-requests",
                most.saturating_sub(self.running().count(&rules.name)).to_string(),
            ));
        }
        all.into_iter()
            .filter_map(|(name, value)| Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?)))
            .collect()
    }

    pub fn spending(&self, tenants: &[Arc<TenantRules>]) -> Spending {
        let running = self.running();
        let own = |rules: &Arc<TenantRules>| {
            let running = running.here.get(&rules.name).copied().unwrap_or(0);
            let charged = self.cell("charged", &rules.name, 0).load(Relaxed);
            (rules.name.clone(), TenantSpending { running, charged, level: self.update_level(rules, |level| level) })
        };
        let active = tenants.iter().map(own).filter(|(_, own)| *own != TenantSpending::default());
        Spending { node: self.node(), tenants: active.collect() }
    }

    pub fn hear(&self, router: &str, theirs: Spending, tenants: &[Arc<TenantRules>]) {
        // During an upgrade a node has two routers, which share their buckets.
        if theirs.node != self.node() {
            let is_known = self.cell("known", "", theirs.node).swap(1, Relaxed) == 1;
            for (rules, own) in tenants.iter().filter_map(|rules| Some((rules, theirs.tenants.get(&rules.name)?))) {
                let more =
                    own.charged.wrapping_sub(self.cell("heard", &rules.name, theirs.node).swap(own.charged, Relaxed));
                self.update_level(rules, |level| {
                    if is_known { level + more.cast_signed() as f64 } else { level.max(own.level) }
                });
            }
        }
        let mut running = self.running();
        running.elsewhere.retain(|_, (then, _)| then.elapsed() < HEARD_FOR);
        running.elsewhere.insert(router.into(), (Instant::now(), theirs));
    }
}

impl Running {
    fn count(&self, tenant: &str) -> u32 {
        let heard = self.elsewhere.values().filter(|(then, _)| then.elapsed() < HEARD_FOR);
        let elsewhere = heard.filter_map(|(_, theirs)| theirs.tenants.get(tenant)).map(|own| own.running);
        elsewhere.chain(self.here.get(tenant).copied()).sum()
    }
}

impl Permit {
    /// From here on its prompt counts, even if its client leaves.
    pub fn admitted(&mut self) {
        self.unused.prompt_tokens = 0;
    }

    pub fn output(&mut self, tokens: u64) {
        let set_aside = tokens.min(self.unused.output_tokens);
        self.unused.output_tokens -= set_aside;
        self.quotas.charge(&self.rules, (tokens - set_aside) as i64);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.quotas.charge(&self.rules, -((self.unused.prompt_tokens + self.unused.output_tokens) as i64));
        self.quotas.running().here.entry(self.rules.name.clone()).and_modify(|count| *count -= 1);
    }
}
