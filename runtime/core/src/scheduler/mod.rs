//! A group's scheduler: it admits sub-requests, plans steps for the ranks, and reports what they produce.
//!
//! There are no phases. A sub-request has known tokens and computed tokens, and a step closes the gap between them. A
//! chunk of a prompt, a decoded token, the end of a hand-off and a replay are all that one thing.
//!
//! With data-parallel attention the group has several page pools. A sub-request stays in the one that admits it, and
//! they all take each step together.

mod admission;
mod checkpoints;
mod cost;
mod disk;
mod drafting;
mod forecast;
mod insight;
mod matchers;
mod ngram;
mod plan;
mod pool;
mod results;
mod shares;
mod speculation;
mod start;
mod sub_request;
mod warm_up;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub(crate) use admission::UNCACHED_WEIGHT;
pub use cost::{CostModel, CostShape, Load, MAX_DRAFT_TOKENS};
pub use insight::{Alarm, GroupStats, Histogram, Phase, Snapshot, SubRequestView};
pub use matchers::{MatcherOrder, NextMask};
use results::StepUnderWay;
pub use speculation::{DraftSource, Speculation};
use sub_request::SubRequest;
pub use warm_up::{WarmUp, WarmUpProgress};

use crate::kv::{CacheConfig, Instruction, Notice, PagePool};
use crate::protocol::{Blame, Command, Dispatch, JointStep, Order, Refusal, Report, StepResult};
use crate::{AttemptId, LinkId, Machine, Parallelism, SequenceId, StepId, Tenant, Time};

const RECONCILE_INTERVAL: Duration = Duration::from_secs(1);
/// Memory is given back after this much idleness, so that a client's next request does not fault it all in again.
const RELEASE_MEMORY_AFTER: Duration = Duration::from_millis(500);
/// An idle group does not refuse twice on timings that are older than this.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    pub parallelism: Parallelism,
    /// The most prompt tokens in a step, for each pool. Predicted time usually sets a lower limit.
    pub max_chunk_tokens: u32,
    /// The most sub-requests that hold pages at once, in each pool.
    pub max_running: u32,
    pub speculation: Option<Speculation>,
    /// Otherwise a prompt is never cut into chunks, and `max_chunk_tokens` is enough for the longest.
    pub is_causal: bool,
    pub has_disk_cache: bool,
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
    ToRank {
        rank: usize,
        command: Command,
    },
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
    pools: Vec<PoolScheduler>,
    arrivals: u64,
    last_serials: BTreeMap<LinkId, u64>,
    /// When it last became idle, or `None` while it is busy.
    idle_since: Option<Time>,
    reconciled_at: Time,
}

/// Schedules the sub-requests of one page pool.
#[derive(Debug)]
struct PoolScheduler {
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
    /// Those who were turned away for others' work, until when that is remembered, and their weights.
    refused_tenants: BTreeMap<Tenant, (Time, u32)>,
    /// A waiting sub-request for which another tenant's streams are being preempted.
    claimant: Option<AttemptId>,

    under_way: VecDeque<StepUnderWay>,
    forgotten: Vec<SequenceId>,
    next_step: StepId,
    next_sequence: SequenceId,
    last_step_was_solo: bool,
    /// As it was predicted.
    last_step_s: f64,
    draft_record: drafting::DraftRecord,

    /// Since when the next sub-request to start has not fitted in the pool.
    short_of_pages_since: Option<Time>,
    /// When clients last gave up in the queue.
    abandoned: VecDeque<(Time, String)>,
    predicted_wait_s: f32,
    /// From the disk. One can outlast its sub-request, and holds pages until every rank has answered.
    fetches: BTreeSet<AttemptId>,
    reports: Vec<(LinkId, Report)>,
    effects: Vec<Effect>,
}

impl Scheduler {
    pub fn new(config: &SchedulerConfig, page_pools: &[PagePool], stats: GroupStats) -> Self {
        let learnt = GroupStats { cost: stats.cost, typical_output: stats.typical_output, ..GroupStats::default() };
        let pool = |own: &PagePool| {
            PoolScheduler::new(config.clone(), own.clone(), if own.index() == 0 { stats } else { learnt })
        };
        Self {
            pools: page_pools.iter().map(pool).collect(),
            arrivals: 0,
            last_serials: BTreeMap::new(),
            idle_since: Some(Time::default()),
            reconciled_at: Time::default(),
        }
    }

    fn pool_of(&mut self, attempt: AttemptId) -> Option<&mut PoolScheduler> {
        self.pools.iter_mut().find(|pool| pool.sub_requests.contains_key(&attempt))
    }

    fn handle_order(&mut self, link: LinkId, order: Order, now: Time) {
        match order {
            Order::Dispatch { dispatch } => self.receive(link, *dispatch, now),
            Order::Cancel { attempt } => {
                if let Some(pool) = self.pool_of(attempt) {
                    pool.note_cancellation(attempt, now);
                    pool.remove(attempt);
                }
            }
            Order::Pause { attempt, paused } => {
                self.pool_of(attempt).into_iter().for_each(|pool| pool.sub_request_mut(attempt).paused = paused)
            }
            Order::Flush {} => {
                self.pools.iter().for_each(|pool| pool.page_pool.flush());
                let PoolScheduler { config, effects, .. } = &mut self.pools[0];
                effects.extend(config.has_disk_cache.then_some(Effect::ToKv(Instruction::ClearDisk)));
            }
        }
    }

    fn receive(&mut self, link: LinkId, dispatch: Dispatch, now: Time) {
        let Dispatch { attempt, admission_mode, serial, .. } = dispatch;
        let last_serial = self.last_serials.entry(link).or_default();
        if serial <= *last_serial {
            return;
        }
        *last_serial = serial;
        self.arrivals += 1;
        let mut sub_request = Box::new(SubRequest::new(link, dispatch, self.pools[0].cache.layout, self.arrivals, now));
        let mut pools = Vec::from_iter(&mut self.pools);
        pools.sort_by_cached_key(|pool| pool.burden(&sub_request));
        let mut refusals = Vec::<Refusal>::new();
        for pool in pools {
            let Err((given_back, refusal)) = pool.receive(attempt, sub_request, admission_mode, now) else { return };
            sub_request = given_back;
            refusals.push(refusal);
        }
        let refusal = refusals.into_iter().min_by_key(|refusal| refusal.retry_after).expect("there is a pool");
        self.pools[0].report(link, Report::Refused { attempt, refusal });
        self.time_again_if_idle(now);
    }

    /// A group that refuses everything runs no steps, and so would never learn that a slow spell is over.
    fn time_again_if_idle(&mut self, now: Time) {
        if self.pools.iter().all(|pool| pool.warm_up.is_none() && pool.sub_requests.is_empty())
            && self.idle_since.is_some_and(|since| now - since > STALE_AFTER)
        {
            for pool in &mut self.pools {
                pool.warm_up = Some(WarmUp::new(&pool.config, &pool.page_pool, None));
                pool.continue_warm_up(None, now);
            }
        }
    }

    fn collect(&mut self, rank: usize, StepResult { step, produced }: StepResult, now: Time) {
        let parallelism = self.pools[0].config.parallelism;
        let mut produced = parallelism.reports(rank).then_some(produced);
        let is_timed = self.pools.iter().flat_map(|pool| &pool.under_way).all(|it| it.step != step || it.is_timed);
        for (index, pool) in self.pools.iter_mut().enumerate() {
            pool.collect((rank, step), produced.take_if(|_| index == parallelism.pool_of(rank)), is_timed, now);
        }
    }

    /// Each router gets one message for all that happened.
    fn flush(&mut self, now: Time) -> Vec<Effect> {
        let mut effects = Vec::from_iter(self.pools.iter_mut().flat_map(|pool| pool.effects.drain(..)));
        if self.pools.len() > 1 {
            join_plans(&mut effects);
        }
        let busy = self.pools.iter().any(PoolScheduler::is_busy);
        if busy == self.idle_since.is_some() {
            self.idle_since = (!busy).then_some(now);
            effects.push(Effect::Busy(busy));
        }
        let mut by_link = BTreeMap::<_, Vec<_>>::new();
        for (link, report) in self.pools.iter_mut().flat_map(|pool| pool.reports.drain(..)) {
            by_link.entry(link).or_default().push(report);
        }
        effects.extend(by_link.into_iter().map(|(link, reports)| Effect::ToRouter { link, reports }));
        effects
    }
}

/// Tells each rank how large the others' parts of a step are.
fn join_plans(effects: &mut [Effect]) {
    let plans = Vec::from_iter(effects.iter_mut().filter_map(|effect| match effect {
        Effect::ToRank { command: Command::Step { plan }, .. } => Some(plan),
        _ => None,
    }));
    let mut joints = BTreeMap::<StepId, JointStep>::new();
    for plan in &plans {
        let joint = joints.entry(plan.step).or_default();
        joint.rows = joint.rows.max(plan.work.iter().map(|work| work.rows()).sum());
        joint.span_tokens = plan.work.iter().map(|work| work.rows()).fold(joint.span_tokens, u32::max);
        joint.has_image |= plan.work.iter().any(|work| work.has_image);
        joint.has_adapter |= plan.work.iter().any(|work| work.has_adapter);
    }
    plans.into_iter().for_each(|plan| plan.joint = Some(joints[&plan.step]));
}

impl Machine for Scheduler {
    type Event = Event;
    type Effect = Effect;

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        match event {
            Event::Start => self.pools.iter_mut().for_each(|pool| pool.continue_warm_up(None, now)),
            Event::Orders { link, orders } => orders.into_iter().for_each(|order| self.handle_order(link, order, now)),
            Event::Detached { link } => {
                self.last_serials.remove(&link);
                for pool in &mut self.pools {
                    let orphans = pool.sub_requests.iter().filter(|(_, sub_request)| sub_request.link == link);
                    Vec::from_iter(orphans.map(|(id, _)| *id)).into_iter().for_each(|attempt| _ = pool.remove(attempt));
                }
            }
            Event::Stepped { rank, result } => self.collect(rank, result, now),
            Event::Kv(notice) => {
                let awaits = |pool: &&mut PoolScheduler| {
                    notice.attempt().is_some_and(|it| pool.sub_requests.contains_key(&it) || pool.fetches.contains(&it))
                };
                if let Some(pool) = self.pools.iter_mut().find(awaits) {
                    pool.hear_from_kv(notice, now);
                }
            }
            Event::Masked { attempt, next_mask } => {
                if let Some(pool) = self.pool_of(attempt) {
                    pool.take_mask(attempt, next_mask, now);
                }
            }
            Event::MasksOverdue { step } => self.pools.iter_mut().for_each(|pool| pool.send_masks(Some(step), now)),
            Event::EndEpoch { blame, links } => {
                let suspects = self.pools.iter().flat_map(PoolScheduler::suspects).collect();
                let report = Report::EpochEnded { suspects, blame };
                return links
                    .into_iter()
                    .map(|link| Effect::ToRouter { link, reports: vec![report.clone()] })
                    .collect();
            }
        }
        if self.pools[0].warm_up.is_none() {
            plan::plan_steps(&mut self.pools, now);
        }
        self.flush(now)
    }

    fn tick(&mut self, now: Time) -> Vec<Effect> {
        let reconciles = now - self.reconciled_at >= RECONCILE_INTERVAL;
        if reconciles {
            self.reconciled_at = now;
        }
        let rests = self.idle_since.is_some_and(|since| now - since >= RELEASE_MEMORY_AFTER);
        for pool in &mut self.pools {
            pool.look_for_trouble(now);
            if reconciles {
                pool.reconcile();
            }
            if rests && pool.page_pool.needs_rest() {
                pool.forgotten.clear();
                pool.command(&Command::ReleaseMemory { pages: pool.page_pool.release_memory() });
            }
        }
        self.flush(now)
    }

    fn wants_ticks(&self) -> bool {
        self.idle_since.is_none() || self.pools.iter().any(|pool| pool.page_pool.needs_rest())
    }
}
