//! What the flight recorder stores. Names may be added here, and never changed: older files must stay readable.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_core::scheduler::Snapshot;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Unix time.
    pub at_us: u64,
    /// Set where the records of several nodes are put together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(flatten)]
    pub entry: Entry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Event(Event),
    Sample(Sample),
    Traffic(Traffic),
}

/// Each has its own share of the room, so that a flood of requests cannot push the cause of it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Series {
    Events,
    Requests,
    Gauges,
}

/// A line of the log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub level: String,
    /// `node` or `router`.
    pub source: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// In a request's last line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<RequestSummary>,
    /// How long it had been going on when it was noticed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lasted_s: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestSummary {
    pub operation: String,
    /// `ok`, `cancelled`, or an error's code.
    pub outcome: String,
    pub model: Option<String>,
    pub model_version: Option<String>,
    pub duration_s: f64,
    pub first_token_s: Option<f64>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// The events that a diagnosis goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Launched,
    Stopped,
    Drill,
    Recovered,
    Refused,
    LateFirstToken,
    ClientsGiveUp,
    RefusedForPages,
    Preempted,
    ShortOfPages,
    TransferStalling,
    HandOffFailed,
    RankExited,
    RankHung,
    SlowStep,
    ActorPanicked,
    RouterFailed,
    NodeLost,
    CannotStart,
    RequestFailed,
    #[serde(rename = "door_shut")]
    ConnectionLimit,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub router_ready: bool,
    pub router_restarts: u32,
    pub is_draining: bool,
    pub groups: Vec<Group>,
    pub host: Option<Host>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    /// Its counters start again whenever this changes.
    pub id: u32,
    /// Another node supervises it.
    pub is_elsewhere: bool,
    pub name: String,
    pub model: String,
    pub role: String,
    pub state: String,
    pub restarts: u32,
    /// 0 for a rank that has no process.
    pub rank_pids: Vec<u32>,
    pub total_tokens: u64,
    pub host_total_tokens: u64,
    pub work: Snapshot,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// From 0 to 1, over all cores.
    pub cpu: f32,
    pub memory_bytes: u64,
    /// Within the cgroup's limit.
    pub available_bytes: u64,
    pub oom_kills: u64,
}

/// A card leaves out what it cannot measure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// As CUDA numbers it.
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub answers: bool,
    pub used_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub utilization: Option<f32>,
    pub watts: Option<f32>,
    pub celsius: Option<u32>,
    pub corrected_errors: Option<u64>,
    pub uncorrected_errors: Option<u64>,
    pub pcie_replays: Option<u32>,
}

/// What a router's clients saw since its last such record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// Requests that ended, by outcome: `ok`, `cancelled`, or an error's code.
    pub outcomes: BTreeMap<String, u64>,
    /// Of the prompts that got a first token: all, those that came from a cache, and those that had been seen before.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub repeated_tokens: u64,
    pub generated_tokens: u64,
    pub first_token: Spread,
    pub token_gap: Spread,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tenants: BTreeMap<String, TenantTraffic>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TenantTraffic {
    /// Those that ended. The next two are among them.
    pub requests: u64,
    pub over_quota: u64,
    /// For overload.
    pub refused: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spread {
    pub count: u64,
    pub sum_s: f32,
    pub worst_s: f32,
}

pub fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64)
}

/// RFC 3339, in UTC.
pub fn timestamp(at_us: u64) -> String {
    let time = chrono::DateTime::from_timestamp_micros(at_us as i64).unwrap_or_default();
    time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

impl Record {
    pub fn now(entry: Entry) -> Self {
        Self { at_us: now_us(), node: None, entry }
    }

    pub fn to_line(&self) -> String {
        serde_json::to_string(self).expect("every key is a string") + "\n"
    }

    /// An event as programs read it, with no object inside.
    pub fn to_log_json(&self) -> Option<serde_json::Value> {
        let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(self.event()?) else { return None };
        if let Some(serde_json::Value::Object(summary)) = fields.remove("summary") {
            fields.extend(summary);
        }
        fields.insert("time".into(), timestamp(self.at_us).into());
        fields.extend(self.node.clone().map(|node| ("node".into(), node.into())));
        Some(fields.into())
    }

    pub fn series(&self) -> Series {
        match &self.entry {
            Entry::Event(Event { request: Some(_), .. }) => Series::Requests,
            Entry::Event(_) => Series::Events,
            Entry::Sample(_) | Entry::Traffic(_) => Series::Gauges,
        }
    }

    pub fn event(&self) -> Option<&Event> {
        if let Entry::Event(event) = &self.entry { Some(event) } else { None }
    }

    pub fn sample(&self) -> Option<&Sample> {
        if let Entry::Sample(sample) = &self.entry { Some(sample) } else { None }
    }

    pub fn traffic(&self) -> Option<&Traffic> {
        if let Entry::Traffic(traffic) = &self.entry { Some(traffic) } else { None }
    }
}

impl Series {
    pub const ALL: [Self; 3] = [Self::Events, Self::Requests, Self::Gauges];
}

impl Traffic {
    pub fn add(&mut self, other: &Self) {
        other.outcomes.iter().for_each(|(name, count)| *self.outcomes.entry(name.clone()).or_default() += count);
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.repeated_tokens += other.repeated_tokens;
        self.generated_tokens += other.generated_tokens;
        self.first_token.add(other.first_token);
        self.token_gap.add(other.token_gap);
        for (name, more) in &other.tenants {
            let own = self.tenants.entry(name.clone()).or_default();
            own.requests += more.requests;
            own.over_quota += more.over_quota;
            own.refused += more.refused;
            own.prompt_tokens += more.prompt_tokens;
            own.generated_tokens += more.generated_tokens;
        }
    }
}

impl Spread {
    pub fn of(seconds: f64) -> Self {
        Self { count: 1, sum_s: seconds as f32, worst_s: seconds as f32 }
    }

    pub fn add(&mut self, other: Self) {
        *self = Self {
            count: self.count + other.count,
            sum_s: self.sum_s + other.sum_s,
            worst_s: self.worst_s.max(other.worst_s),
        };
    }
}
