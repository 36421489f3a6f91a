//! A group's scheduler: it admits sub-requests, plans steps for the ranks, and reports what they produce.
//!
//! There are no phases. A sub-request has known tokens and computed tokens, and a step closes the gap between them. A
//! chunk of a prompt, a decoded token, the end of a hand-off and a replay are all that one thing.

mod admission;
mod checkpoints;
mod cost;
mod drafting;
mod forecast;
mod insight;
mod matchers;
mod ngram;
mod plan;
mod results;
mod shares;
mod speculation;
mod start;
mod sub_request;
mod warm_up;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use cost::{CostModel, CostShape, Load, MAX_DRAFT_TOKENS};
pub use insight::{Alarm, GroupStats, Histogram, Phase, Snapshot, SubRequestView};
pub use matchers::{MatcherOrder, NextMask};
use results::StepUnderWay;
pub use speculation::{DraftSource, Speculation};
use sub_request::{QueueTerms, Stage, SubRequest};
pub use warm_up::{WarmUp, WarmUpProgress};

use crate::kv::{CacheConfig, Instruction, Notice, PagePool};
use crate::protocol::{Blame, Command, Dispatch, Order, Presence, Report, StepResult, SubRequestRole};
use crate::{AttemptId, LinkId, Machine, SequenceId, StepId, Tenant, Time};

const RECONCILE_INTERVAL: Duration = Duration::from_secs(1);
/// Memory is given back after this much idleness, so that a client's next request does not fault it all in again.
const RELEASE_MEMORY_AFTER: Duration = Duration::from_millis(500);
/// An idle group does not refuse twice on timings that are older than this.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    pub ranks: usize,
    /// The most prompt tokens in a step. Predicted time usually sets a lower limit.
    pub max_chunk_tokens: u32,
    /// The most sub-requests that hold pages at once.
    pub max_running: u32,
    /// Only for a model with no state.
    pub speculation: Option<Speculation>,
    /// Otherwise a prompt is never cut into chunks, and `max_chunk_tokens` is enough for the longest.
    pub is_causal: bool,
    pub cost_shape: CostShape,
    pub vocabulary: u32,
}

#[derive(Debug)]
pub enum Event {
    /// The ranks have joined the epoch.
    Start,
    Orders {
        link: LinkId,
        orders: Vec<Order>,
    },
    /// The router is gone, so nobody would receive its sub-requests' output.
    Detached {
        link: LinkId,
    },
    Stepped {
        rank: usize,
        result: StepResult,
    },
    Kv(Notice),
    Masked {
        attempt: AttemptId,
        next_mask: NextMask,
    },
    /// An [`Effect::MaskTimer`] has run out.
    MasksOverdue {
        step: StepId,
    },
    /// The supervisor has ended the epoch. It is the last event.
    EndEpoch {
        blame: Blame,
        links: Vec<LinkId>,
    },
}

#[derive(Debug)]
pub enum Effect {
    ToRouter {
        link: LinkId,
        reports: Vec<Report>,
    },
    ToRanks(Command),
    ToKv(Instruction),
    ToMatchers(MatcherOrder),
    /// It is finer than a tick.
    MaskTimer {
        step: StepId,
        after: Duration,
    },
    /// Every rank has run a real step.
    Warm,
    /// Whether the ranks have work, and so must show progress.
    Busy(bool),
    Alarm(Alarm),
}

#[derive(Debug)]
pub struct Scheduler {
    config: SchedulerConfig,
    page_pool: PagePool,
    cache: CacheConfig,
    stats: GroupStats,
    warm_up: Option<WarmUp>,

    sub_requests: BTreeMap<AttemptId, SubRequest>,
    /// The sub-requests with a prompt to compute, in the order in which they get pages and time.
    queue: Vec<AttemptId>,
    /// The sub-requests that get a token in every step, in order of precedence: a tenant's last is preempted first.
    streams: Vec<AttemptId>,
    /// Those who were turned away for others' work, and until when that is remembered.
    refused_tenants: BTreeMap<Tenant, Time>,
    /// A waiting sub-request for which another tenant's streams are being preempted.
    claimant: Option<AttemptId>,
    arrivals: u64,
    last_serials: BTreeMap<LinkId, u64>,

    under_way: VecDeque<StepUnderWay>,
    forgotten: Vec<SequenceId>,
    next_step: StepId,
    next_sequence: SequenceId,
    last_step_was_solo: bool,
    /// As it was predicted.
    last_step_s: f64,
    draft_record: drafting::DraftRecord,

    /// When it last became idle, or `None` while it is busy.
    idle_since: Option<Time>,
    reconciled_at: Time,
    /// Since when the next sub-request to start has not fitted in the pool.
    short_of_pages_since: Option<Time>,
    /// When clients last gave up in the queue.
    abandoned: VecDeque<(Time, String)>,
    predicted_wait_s: f32,
    reports: BTreeMap<LinkId, Vec<Report>>,
    effects: Vec<Effect>,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig, page_pool: PagePool, stats: GroupStats) -> Self {
        Self {
            warm_up: Some(WarmUp::new(&config, &page_pool, stats.cost)),
            cache: page_pool.config(),
            config,
            page_pool,
            stats,
            sub_requests: BTreeMap::new(),
            queue: Vec::new(),
            streams: Vec::new(),
            refused_tenants: BTreeMap::new(),
            claimant: None,
            arrivals: 0,
            last_serials: BTreeMap::new(),
            under_way: VecDeque::new(),
            forgotten: Vec::new(),
            next_step: StepId(0),
            next_sequence: SequenceId(1),
            last_step_was_solo: false,
            last_step_s: 0.0,
            draft_record: Default::default(),
            idle_since: Some(Time::default()),
            reconciled_at: Time::default(),
            short_of_pages_since: None,
            abandoned: VecDeque::new(),
            predicted_wait_s: 0.0,
            reports: BTreeMap::new(),
            effects: Vec::new(),
        }
    }

    fn handle_order(&mut self, link: LinkId, order: Order, now: Time) {
        match order {
            Order::Dispatch { dispatch } => self.receive(link, *dispatch, now),
            Order::Cancel { attempt } => {
                self.note_cancellation(attempt, now);
                self.remove(attempt);
            }
            Order::Pause { attempt, paused } => {
                _ = self.sub_requests.entry(attempt).and_modify(|sub_request| sub_request.paused = paused)
            }
            Order::Flush {} => self.page_pool.flush(),
        }
    }

    fn receive(&mut self, link: LinkId, dispatch: Dispatch, now: Time) {
        let attempt = dispatch.attempt;
        let admission_mode = dispatch.admission_mode;
        let last_serial = self.last_serials.entry(link).or_default();
        if dispatch.serial <= *last_serial {
            return;
        }
        *last_serial = dispatch.serial;
        self.arrivals += 1;
        let mut sub_request = SubRequest::new(link, dispatch, self.cache.layout, self.arrivals, now);
        sub_request.cached_tokens = self.expected_hit(&sub_request);
        let report = match self.admit(&mut sub_request, admission_mode, now) {
            Ok(place) => {
                if sub_request.role == (SubRequestRole::Decode {}) {
                    self.effects.push(Effect::ToKv(Instruction::Await { attempt }));
                }
                self.open_matcher(attempt, &mut sub_request, now);
                self.mark_forks(&sub_request);
                self.sub_requests.insert(attempt, sub_request);
                self.queue.insert(place.index, attempt);
                Report::Accepted { attempt, predicted_wait: place.predicted_wait, is_busy: self.sub_requests.len() > 1 }
            }
            Err(refusal) => {
                self.time_again_if_idle(now);
                Report::Refused { attempt, refusal }
            }
        };
        self.report(link, report);
    }

    /// A group that refuses everything runs no steps, and so would never learn that a slow spell is over.
    fn time_again_if_idle(&mut self, now: Time) {
        if self.warm_up.is_none()
            && self.sub_requests.is_empty()
            && self.idle_since.is_some_and(|since| now - since > STALE_AFTER)
        {
            self.warm_up = Some(WarmUp::new(&self.config, &self.page_pool, None));
            self.continue_warm_up(None, now);
        }
    }

    fn hear_from_kv(&mut self, notice: Notice, now: Time) {
        match notice {
            Notice::Offered { attempt, cached_pages } => {
                if let Some(sub_request @ SubRequest { stage: Stage::AwaitingOffer, .. }) =
                    self.sub_requests.get_mut(&attempt)
                {
                    sub_request.stage = Stage::Waiting { import: true };
                    sub_request.cached_tokens = cached_pages * sub_request.layout.page_tokens;
                }
            }
            Notice::Loaded { attempt } | Notice::Imported { attempt } => {
                let Some(sub_request) = self.sub_requests.get_mut(&attempt) else { return };
                match std::mem::replace(&mut sub_request.stage, Stage::AwaitingOffer) {
                    Stage::Loading { pages, hits, import } => self.begin(attempt, pages, hits, import, now),
                    Stage::Importing(pages) => {
                        let computed = sub_request.handed();
                        self.make_resident(attempt, pages, computed);
                        self.stats.hand_offs += 1;
                    }
                    _ => unreachable!("a sub-request leaves those stages only by these notices, and each comes once"),
                }
            }
            Notice::Exported { attempt, pages, took } => {
                let computed_at =
                    self.sub_requests.get(&attempt).and_then(|sub_request| sub_request.resident()?.computed_at);
                if let Some(link) = self.remove(attempt) {
                    self.stats.sent_tokens += self.cache.layout.tokens(pages);
                    self.stats.sending_s += took.as_secs_f64();
                    self.stats.hand_off_tail_s = computed_at.map_or(0.0, |then| (now - then).as_secs_f32());
                    self.stats.hand_off_tails_ms.add(1e3 * f64::from(self.stats.hand_off_tail_s));
                    let thousands = self.cache.layout.tokens(pages) as f64 / 1e3;
                    self.stats.hand_off_speeds.add(thousands / took.as_secs_f64().max(1e-6));
                    self.stats.hand_offs += 1;
                    self.report(link, Report::HandedOff { attempt });
                }
            }
            Notice::Failed { attempt, cause } => {
                if let Some(link) = self.remove(attempt) {
                    self.stats.failed_hand_offs += 1;
                    self.report(link, Report::HandOffFailed { attempt, cause });
                }
            }
            Notice::Unwanted { attempt } => {
                if let Some(link) = self.remove(attempt) {
                    let cause = "the decode group no longer has the request".into();
                    self.report(link, Report::HandOffFailed { attempt, cause });
                }
            }
            Notice::PagesReleased => {}
        }
    }

    /// The one way out for a sub-request, whatever its stage and whatever the reason. Returns whose it was.
    fn remove(&mut self, attempt: AttemptId) -> Option<LinkId> {
        let sub_request = self.sub_requests.remove(&attempt)?;
        self.queue.retain(|other| *other != attempt);
        self.streams.retain(|other| *other != attempt);
        if sub_request.role != (SubRequestRole::Whole {}) {
            self.effects.push(Effect::ToKv(Instruction::End { attempt }));
        }
        if sub_request.matcher.is_some() {
            self.effects.push(Effect::ToMatchers(MatcherOrder::Close { attempt }));
        }
        self.vacate(sub_request.stage);
        Some(sub_request.link)
    }

    fn preempt_for_pages(&mut self, attempt: AttemptId) {
        self.effects.push(Effect::Alarm(Alarm::Preempted { streams: self.streams.len() }));
        self.preempt(attempt);
    }

    fn preempt(&mut self, attempt: AttemptId) {
        self.requeue(attempt);
        self.stats.preemptions += 1;
    }

    /// Takes a stream's pages, and puts it at the front of the queue.
    fn requeue(&mut self, attempt: AttemptId) {
        self.streams.retain(|other| *other != attempt);
        let has_host = self.cache.host_pages > 0;
        let sub_request = self.sub_request_mut(attempt);
        sub_request.queue_terms = QueueTerms::Recovering;
        // Its pages are wanted for something else, so only the host can be counted on to keep them.
        sub_request.cached_tokens =
            if has_host { sub_request.layout.in_whole_pages(sub_request.generation.length() - 1) } else { 0 };
        let stage = std::mem::replace(&mut sub_request.stage, Stage::Waiting { import: false });
        self.vacate(stage);
        self.queue.insert(0, attempt);
    }

    fn vacate(&mut self, stage: Stage) {
        let Stage::Resident(resident) = stage else { return };
        self.forgotten.extend(resident.sequence);
        // A step under way may still write to the pages, and a hand-off into them would not wait for it.
        if let Some(step) = self.under_way.back_mut() {
            step.retired.push(resident.pages);
        }
    }

    fn reconcile(&mut self) {
        let mut held_by_link = BTreeMap::<LinkId, Vec<Presence>>::new();
        for (&attempt, sub_request) in &self.sub_requests {
            held_by_link.entry(sub_request.link).or_default().push(Presence { attempt, paused: sub_request.paused });
        }
        for (link, sub_requests) in held_by_link {
            self.report(link, Report::Reconcile { sub_requests });
        }
    }

    fn cost(&self) -> &CostModel {
        self.stats.cost.as_ref().expect("routers attach only after the warm-up")
    }

    fn sub_request_mut(&mut self, attempt: AttemptId) -> &mut SubRequest {
        self.sub_requests.get_mut(&attempt).expect("the queue and the streams list only sub-requests that exist")
    }

    fn report(&mut self, link: LinkId, report: Report) {
        self.reports.entry(link).or_default().push(report);
    }

    /// Each router gets one message for all that happened.
    fn flush(&mut self, now: Time) -> Vec<Effect> {
        let busy = !self.sub_requests.is_empty() || !self.under_way.is_empty() || self.page_pool.usage().is_copying;
        if busy == self.idle_since.is_some() {
            self.idle_since = (!busy).then_some(now);
            self.effects.push(Effect::Busy(busy));
        }
        let reports = std::mem::take(&mut self.reports).into_iter();
        self.effects.extend(reports.map(|(link, reports)| Effect::ToRouter { link, reports }));
        std::mem::take(&mut self.effects)
    }
}

impl Machine for Scheduler {
    type Event = Event;
    type Effect = Effect;

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        match event {
            Event::Start => self.continue_warm_up(None, now),
            Event::Orders { link, orders } => orders.into_iter().for_each(|order| self.handle_order(link, order, now)),
            Event::Detached { link } => {
                self.last_serials.remove(&link);
                let orphans: Vec<_> = self
                    .sub_requests
                    .iter()
                    .filter(|(_, sub_request)| sub_request.link == link)
                    .map(|(id, _)| *id)
                    .collect();
                orphans.into_iter().for_each(|attempt| _ = self.remove(attempt));
            }
            Event::Stepped { rank, result } => self.collect(rank, result, now),
            Event::Kv(notice) => self.hear_from_kv(notice, now),
            Event::Masked { attempt, next_mask } => self.take_mask(attempt, next_mask, now),
            Event::MasksOverdue { step } => self.send_masks(Some(step), now),
            Event::EndEpoch { blame, links } => {
                let report = Report::EpochEnded { suspects: self.suspects(), blame };
                return links
                    .into_iter()
                    .map(|link| Effect::ToRouter { link, reports: vec![report.clone()] })
                    .collect();
            }
        }
        if self.warm_up.is_none() {
            self.plan_steps(now);
        }
        self.flush(now)
    }

    fn tick(&mut self, now: Time) -> Vec<Effect> {
        self.look_for_trouble(now);
        if now - self.reconciled_at >= RECONCILE_INTERVAL {
            self.reconciled_at = now;
            self.reconcile();
        }
        if self.idle_since.is_some_and(|since| now - since >= RELEASE_MEMORY_AFTER) && self.page_pool.needs_rest() {
            self.forgotten.clear();
            self.effects.push(Effect::ToRanks(Command::ReleaseMemory { pages: self.page_pool.release_memory() }));
        }
        self.flush(now)
    }

    fn wants_ticks(&self) -> bool {
        self.idle_since.is_none() || self.page_pool.needs_rest()
    }
}
