//! How sub-requests enter and leave the scheduler of one page pool.

use std::collections::{BTreeMap, VecDeque};

use super::sub_request::{QueueTerms, Stage, SubRequest};
use super::{Alarm, CostModel, Effect, GroupStats, MatcherOrder, PoolScheduler, SchedulerConfig, WarmUp};
use crate::kv::{Instruction, Notice, PagePool};
use crate::protocol::{AdmissionMode, Command, Presence, Refusal, Report, SubRequestRole};
use crate::{AttemptId, LinkId, SequenceId, StepId, Time};

impl PoolScheduler {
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
            under_way: VecDeque::new(),
            forgotten: Vec::new(),
            next_step: StepId(0),
            next_sequence: SequenceId(1),
            last_step_was_solo: false,
            last_step_s: 0.0,
            draft_record: Default::default(),
            short_of_pages_since: None,
            abandoned: VecDeque::new(),
            predicted_wait_s: 0.0,
            fetches: Default::default(),
            reports: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// A refusal gives the sub-request back, for another pool to consider.
    pub fn receive(
        &mut self,
        attempt: AttemptId,
        mut sub_request: Box<SubRequest>,
        admission_mode: AdmissionMode,
        now: Time,
    ) -> Result<(), (Box<SubRequest>, Refusal)> {
        sub_request.cached_tokens = self.expected_hit(&sub_request);
        let place = match self.admit(&mut sub_request, admission_mode, now) {
            Ok(place) => place,
            Err(refusal) => return Err((sub_request, refusal)),
        };
        if sub_request.role == (SubRequestRole::Decode {}) {
            self.effects.push(Effect::ToKv(Instruction::Await { attempt }));
        }
        self.open_matcher(attempt, &mut sub_request, now);
        self.mark_forks(&sub_request);
        let is_busy = !self.sub_requests.is_empty();
        self.report(sub_request.link, Report::Accepted { attempt, predicted_wait: place.predicted_wait, is_busy });
        self.sub_requests.insert(attempt, *sub_request);
        self.queue.insert(place.index, attempt);
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        !self.fetches.is_empty()
            || !self.sub_requests.is_empty()
            || !self.under_way.is_empty()
            || self.page_pool.usage().is_copying
    }

    pub fn command(&mut self, command: &Command) {
        let parallelism = self.config.parallelism;
        let is_for = |rank: &usize| parallelism.samples(*rank) || !matches!(command, Command::Masks { .. });
        let ranks = parallelism.ranks_of(self.page_pool.index()).filter(is_for);
        self.effects.extend(ranks.map(|rank| Effect::ToRank { rank, command: command.clone() }));
    }

    pub fn hear_from_kv(&mut self, notice: Notice, now: Time) {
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
                    Stage::Loading { pages, hits, import } => self.fetch_or_begin(attempt, pages, hits, import, now),
                    Stage::Importing(pages) => {
                        let computed = sub_request.handed();
                        self.make_resident(attempt, pages, computed);
                        self.stats.hand_offs += 1;
                    }
                    _ => unreachable!("a sub-request leaves those stages only by these notices, and each comes once"),
                }
            }
            Notice::Fetched { attempt, pages } => self.fetched(attempt, pages, now),
            Notice::Exported { attempt, pages, took } => {
                let computed_at =
                    self.sub_requests.get(&attempt).and_then(|sub_request| sub_request.resident()?.computed_at);
                if let Some(link) = self.remove(attempt) {
                    self.stats.sent_tokens += self.cache.layout.tokens(pages);
                    self.stats.sending_s += took.as_secs_f64();
                    self.stats.hand_off_tail_s = computed_at.map_or(0.0, |then| (now - then).as_secs_f32());
                    self.stats.hand_off_tails_ms.record(1e3 * f64::from(self.stats.hand_off_tail_s));
                    let thousands = self.cache.layout.tokens(pages) as f64 / 1e3;
                    self.stats.hand_off_speeds.record(thousands / took.as_secs_f64().max(1e-6));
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
    pub fn remove(&mut self, attempt: AttemptId) -> Option<LinkId> {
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

    pub fn preempt_for_pages(&mut self, attempt: AttemptId) {
        self.effects.push(Effect::Alarm(Alarm::Preempted { streams: self.streams.len() }));
        self.preempt(attempt);
    }

    pub fn preempt(&mut self, attempt: AttemptId) {
        self.requeue(attempt);
        self.stats.preemptions += 1;
    }

    /// Takes a stream's pages, and puts it at the front of the queue.
    pub fn requeue(&mut self, attempt: AttemptId) {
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

    pub fn vacate(&mut self, stage: Stage) {
        let Stage::Resident(resident) = stage else { return };
        self.forgotten.extend(resident.sequence);
        // A step under way may still write to the pages, and a hand-off into them would not wait for it.
        if let Some(step) = self.under_way.back_mut() {
            step.retired.push(resident.pages);
        }
    }

    pub fn reconcile(&mut self) {
        let mut held_by_link = BTreeMap::<LinkId, Vec<Presence>>::new();
        for (&attempt, sub_request) in &self.sub_requests {
            held_by_link.entry(sub_request.link).or_default().push(Presence { attempt, paused: sub_request.paused });
        }
        for (link, sub_requests) in held_by_link {
            self.report(link, Report::Reconcile { sub_requests });
        }
    }

    pub fn cost(&self) -> &CostModel {
        self.stats.cost.as_ref().expect("routers attach only after the warm-up")
    }

    pub fn sub_request_mut(&mut self, attempt: AttemptId) -> &mut SubRequest {
        self.sub_requests.get_mut(&attempt).expect("the queue and the streams list only sub-requests that exist")
    }

    pub fn report(&mut self, link: LinkId, report: Report) {
        self.reports.push((link, report));
    }
}
