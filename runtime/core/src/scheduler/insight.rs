//! What a scheduler tells of itself: its figures, where each sub-request stands, and the first signs of trouble.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sub_request::{QueueTerms, Stage, SubRequest};
use super::{CostModel, Effect, PoolScheduler, Scheduler};
use crate::kv::Usage;
use crate::protocol::SubRequestRole;
use crate::{AttemptId, LinkId, Tag, Time};

/// A step is slow at this many times its prediction, and no sooner than [`LONG`].
const SLOW_STEP: f64 = 10.0;
const LONG: Duration = Duration::from_secs(3);
/// For a sub-request that was promised nothing. It is the default budget.
const UNPROMISED_WAIT: Duration = Duration::from_secs(30);
/// Clients are giving up if this many leave the queue in [`UNPROMISED_WAIT`], each after more than a moment.
const GIVING_UP: usize = 3;
const MOMENT: Duration = Duration::from_secs(1);

/// What one epoch's scheduler passes on to the next. The flight recorder stores it under these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupStats {
    #[serde(skip)]
    pub cost: Option<CostModel>,
    /// A moving average of the length of outputs that ended at a stop token.
    #[serde(skip)]
    pub typical_output: Option<u32>,
    pub steps: u64,
    pub preemptions: u64,
    pub hand_offs: u64,
    pub failed_hand_offs: u64,
    pub generated_tokens: u64,
    #[serde(rename = "guessed_tokens")]
    pub draft_tokens: u64,
    #[serde(rename = "rightly_guessed_tokens")]
    pub accepted_draft_tokens: u64,
    /// The tokens of the prompts that it began, and those of them that were in its cache.
    pub started_tokens: u64,
    pub hit_tokens: u64,
    pub disk_hit_tokens: u64,
    pub sent_tokens: u64,
    pub sending_s: f64,
    /// How long the last hand-off took after its prompt was computed.
    pub hand_off_tail_s: f32,
    /// Of all hand-offs: that time in milliseconds, and the thousands of tokens that each sent in a second.
    pub hand_off_tails_ms: Histogram,
    pub hand_off_speeds: Histogram,
}

/// Its first bucket ends at 1, and each later one at twice the one before. The last has no end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    pub counts: [u32; 16],
    pub sum: f64,
}

impl Histogram {
    pub(super) fn record(&mut self, value: f64) {
        let count = &mut self.counts[(value.log2().ceil() as usize).min(15)];
        *count = count.saturating_add(1);
        self.sum += value;
    }
}

/// The flight recorder stores it under these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// Sub-requests that hold no pages, and those that do.
    pub queued: u32,
    pub running: u32,
    /// Of the queued, those that will send a hand-off and those that will receive one.
    pub to_export: u32,
    pub to_import: u32,
    /// Of the running, those that only wait for their hand-off to end.
    pub exporting: u32,
    pub importing: u32,
    /// Of the running, those whose prompts are being computed.
    pub prefilling: u32,
    pub pending_tokens: u64,
    /// Until the last of the queue has had its turn.
    pub predicted_wait_s: f32,
    pub used_tokens: u64,
    pub cached_tokens: u64,
    pub host_tokens: u64,
    #[serde(rename = "totals")]
    pub stats: GroupStats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Queued,
    AwaitingPrefill,
    Receiving,
    Loading,
    Fetching,
    Prefill,
    Transfer,
    Decode,
}

#[derive(Clone, Copy, Debug)]
pub struct SubRequestView<'a> {
    pub attempt: AttemptId,
    pub link: LinkId,
    pub tag: &'a Tag,
    pub phase: Phase,
    pub known_tokens: u32,
    pub cached_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alarm {
    Preempted { streams: usize },
    ShortOfPages { lasted: Duration },
    SlowStep { lasted: Duration, predicted: Duration },
    LateFirstToken { waited: Duration },
    ClientsGiveUp { waited: Duration },
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queue",
            Self::AwaitingPrefill => "await prefill",
            Self::Receiving => "receive",
            Self::Loading => "load from host",
            Self::Fetching => "load from disk",
            Self::Prefill => "prefill",
            Self::Transfer => "transfer",
            Self::Decode => "decode",
        }
    }

    fn of(sub_request: &SubRequest) -> Self {
        match &sub_request.stage {
            Stage::AwaitingOffer => Self::AwaitingPrefill,
            Stage::Waiting { .. } => Self::Queued,
            Stage::Loading { .. } => Self::Loading,
            Stage::Fetching { .. } => Self::Fetching,
            Stage::Importing(_) => Self::Receiving,
            Stage::Resident(resident) if resident.computed_at.is_some() => Self::Transfer,
            Stage::Resident(_) if sub_request.role == (SubRequestRole::Decode {}) || sub_request.has_output => {
                Self::Decode
            }
            Stage::Resident(_) => Self::Prefill,
        }
    }
}

/// The first's fields stand, but for those that are listed.
macro_rules! added {
    ($first:ident + $second:ident in $type:ident: $($field:ident)+) => {
        $type { $($field: $first.$field + $second.$field,)+ ..$first }
    };
}

impl Add for Histogram {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let counts = std::array::from_fn(|bucket| self.counts[bucket].saturating_add(other.counts[bucket]));
        Self { counts, sum: self.sum + other.sum }
    }
}

impl Add for GroupStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let first = Self { hand_off_tail_s: self.hand_off_tail_s.max(other.hand_off_tail_s), ..self };
        added!(first + other in Self: preemptions hand_offs failed_hand_offs generated_tokens draft_tokens
            accepted_draft_tokens started_tokens hit_tokens disk_hit_tokens sent_tokens sending_s hand_off_tails_ms hand_off_speeds)
    }
}

impl Add for Snapshot {
    type Output = Self;

    /// A new request goes to the pool with the least to wait for.
    fn add(self, other: Self) -> Self {
        let first = Self { predicted_wait_s: self.predicted_wait_s.min(other.predicted_wait_s), ..self };
        added!(first + other in Self: queued running to_export to_import exporting importing prefilling pending_tokens
            used_tokens cached_tokens host_tokens stats)
    }
}

impl Scheduler {
    /// Unlike a snapshot, this is safe to ask after a panic.
    pub fn host_tokens(&self) -> u64 {
        self.pools.iter().map(|pool| pool.cache.layout.tokens(pool.page_pool.usage().on_host)).sum()
    }

    pub fn snapshot(&self) -> Snapshot {
        self.pools.iter().map(PoolScheduler::snapshot).reduce(Add::add).expect("there is a pool")
    }

    pub fn sub_requests(&self) -> impl Iterator<Item = SubRequestView<'_>> {
        self.pools.iter().flat_map(PoolScheduler::views)
    }

    /// In words that follow "it waits for".
    pub fn obstacle(&self, attempt: AttemptId) -> String {
        let pool = self.pools.iter().find(|pool| pool.sub_requests.contains_key(&attempt));
        pool.map(|pool| pool.obstacle(attempt)).unwrap_or_default()
    }
}

impl PoolScheduler {
    pub fn snapshot(&self) -> Snapshot {
        let Usage { used, cached, on_host, .. } = self.page_pool.usage();
        let tokens = |pages| self.cache.layout.tokens(pages);
        let mut snapshot = Snapshot {
            predicted_wait_s: if self.queue.is_empty() { 0.0 } else { self.predicted_wait_s },
            used_tokens: tokens(used),
            cached_tokens: tokens(cached),
            host_tokens: tokens(on_host),
            prefilling: self.sub_requests.values().filter(|it| Phase::of(it) == Phase::Prefill).count() as u32,
            stats: self.stats,
            ..Snapshot::default()
        };
        for sub_request in self.queued() {
            let is_queued = sub_request.pages_held() == 0;
            let phase = Phase::of(sub_request);
            snapshot.queued += u32::from(is_queued);
            snapshot.to_export += u32::from(is_queued && sub_request.exports());
            snapshot.to_import += u32::from(sub_request.is_waiting_to_import());
            snapshot.exporting += u32::from(phase == Phase::Transfer);
            snapshot.importing += u32::from(phase == Phase::Receiving);
            snapshot.pending_tokens += sub_request.gap().len() as u64;
        }
        Snapshot { running: self.sub_requests.len() as u32 - snapshot.queued, ..snapshot }
    }

    fn views(&self) -> impl Iterator<Item = SubRequestView<'_>> {
        self.sub_requests.iter().map(|(&attempt, sub_request)| SubRequestView {
            attempt,
            link: sub_request.link,
            tag: &sub_request.tag,
            phase: Phase::of(sub_request),
            known_tokens: sub_request.generation.length(),
            cached_tokens: sub_request.cached_tokens,
        })
    }

    fn obstacle(&self, attempt: AttemptId) -> String {
        let sub_request = &self.sub_requests[&attempt];
        let ahead = || self.queue.iter().take_while(|other| **other != attempt).map(|other| &self.sub_requests[other]);
        match Phase::of(sub_request) {
            _ if sub_request.is_paused() => "its client to read".into(),
            Phase::AwaitingPrefill => "the prefill group to start it".into(),
            Phase::Receiving => "its pages to come from the prefill group".into(),
            Phase::Loading => "its pages to come from the host tier".into(),
            Phase::Fetching => "its pages to be read from the disk".into(),
            Phase::Transfer => "its pages to reach the decode group".into(),
            Phase::Queued | Phase::Decode
                if sub_request.lacks_mask() && sub_request.resident().is_none_or(|it| it.sampling == 0) =>
            {
                "its format, to say which tokens may come next".into()
            }
            Phase::Queued if self.short_of_pages_since.is_some() => {
                format!("{} tokens of room in the KV pool", sub_request.layout.tokens(sub_request.pages_needed()))
            }
            Phase::Queued if self.snapshot().running >= self.config.max_running => {
                "a place under group.max_running_requests".into()
            }
            Phase::Queued => {
                let work: usize = ahead().map(|other| other.gap().len()).sum();
                format!("{} requests ahead of it, with {work} tokens to compute", ahead().count())
            }
            _ if self.under_way.front().is_some_and(|step| step.raised_alarm) => "a step that is overdue".into(),
            Phase::Prefill => format!("the ranks, with {} tokens still to plan", sub_request.gap().len()),
            Phase::Decode => "its next token".into(),
        }
    }

    pub(super) fn look_for_trouble(&mut self, now: Time) {
        let Some(cost) = self.stats.cost.filter(|_| self.warm_up.is_none()) else { return };
        let queue: Vec<_> = self.queued().collect();
        let predicted_wait_s = self.forecast(&queue, now).into_iter().rfind(|ends| ends.is_finite());
        let is_late = |sub_request: &&&SubRequest| match sub_request.queue_terms {
            _ if sub_request.has_output || sub_request.waits_for_peer() => false,
            QueueTerms::Promised { due, .. } => now - due > MOMENT,
            QueueTerms::InOrder => queue.len() > 1 && now - sub_request.arrived > UNPROMISED_WAIT,
            QueueTerms::Recovering | QueueTerms::Slice { .. } => false,
        };
        let late =
            queue.iter().find(is_late).map(|sub_request| Alarm::LateFirstToken { waited: now - sub_request.arrived });
        let short = self.short_of_pages_since.map(|since| now - since).filter(|lasted| *lasted > MOMENT);
        let slow = self.under_way.front_mut().and_then(|step| {
            let lasted = now - step.began;
            let predicted = Duration::from_secs_f64(cost.seconds(step.load).min(1e6));
            step.raised_alarm = lasted > LONG.max(predicted.mul_f64(SLOW_STEP));
            step.raised_alarm.then_some(Alarm::SlowStep { lasted, predicted })
        });
        let alarms = [slow, short.map(|lasted| Alarm::ShortOfPages { lasted }), late];
        self.effects.extend(alarms.into_iter().flatten().map(Effect::Alarm));
        self.predicted_wait_s = predicted_wait_s.unwrap_or(0.0) as f32;
    }

    pub(super) fn note_cancellation(&mut self, attempt: AttemptId, now: Time) {
        let was_waiting = |sub_request: &&SubRequest| {
            !sub_request.has_output && !sub_request.waits_for_peer() && now - sub_request.arrived > MOMENT
        };
        let Some(sub_request) = self.sub_requests.get(&attempt).filter(was_waiting) else { return };
        // A request's choices are one client.
        self.abandoned.retain(|(_, id)| *id != sub_request.tag.id);
        self.abandoned.push_front((now, sub_request.tag.id.clone()));
        self.abandoned.truncate(GIVING_UP);
        if self.abandoned.get(GIVING_UP - 1).is_some_and(|(first, _)| now - *first < UNPROMISED_WAIT) {
            self.effects.push(Effect::Alarm(Alarm::ClientsGiveUp { waited: now - sub_request.arrived }));
        }
    }
}

impl SubRequest {
    /// It waits for the other group of its hand-off, and not for this one's queue.
    fn waits_for_peer(&self) -> bool {
        matches!(Phase::of(self), Phase::AwaitingPrefill | Phase::Receiving | Phase::Transfer)
    }
}
