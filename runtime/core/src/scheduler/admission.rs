//! Decides whether a new sub-request can be promised its time to first token (TTFT), and where in the queue it goes.
//!
//! A sub-request passes those that it outranks, as far as their own promises allow. That one rule lets short prompts,
//! quiet API keys and a key's own high priorities go first, and starves nobody.

use std::collections::BTreeMap;
use std::time::Duration;

use super::PoolScheduler;
use super::sub_request::{QueueTerms, SubRequest};
use crate::protocol::{AdmissionMode, Refusal, RefusalReason};
use crate::{AttemptId, Tenant, Time};

/// The share of a budget that ordinary traffic leaves unpromised. It absorbs errors of prediction, and is the room
/// in which a favoured request can still pass a full queue.
const RESERVE: f64 = 0.2;
/// What even a favoured request leaves.
const LAST_RESERVE: f64 = 0.05;
/// Work under this share of the budget is favoured.
const SMALL: f64 = 0.02;
/// A slice of a very long prompt, as a share of the budget. Others may delay each slice by twice as much, so the
/// prompt gets about a fifth of a saturated group, and all of an idle one.
const SLICE: f64 = 0.25;
/// A client that was refused is expected back within twice its patience, which counts as this at the most.
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
const MAX_REMEMBERED_TENANTS: usize = 1024;
/// A token that must be computed weighs this many of those that are there, most of which streams only read.
pub const UNCACHED_WEIGHT: u64 = 8;

pub(super) struct QueuePosition {
    pub index: usize,
    pub predicted_wait: Duration,
}

/// Why not, and in how many seconds that should have changed.
struct Rejection(RefusalReason, f64, String);

impl PoolScheduler {
    /// A group offers a sub-request to its pools in this order.
    pub(super) fn burden(&self, sub_request: &SubRequest) -> impl Ord + use<> {
        let tokens: u64 = self.sub_requests.values().map(|other| u64::from(other.generation.length())).sum();
        let uncached = sub_request.generation.length() - self.expected_hit(sub_request);
        (self.sub_requests.len() as u32 >= self.config.max_running, tokens + UNCACHED_WEIGHT * u64::from(uncached))
    }

    pub(super) fn admit(
        &mut self,
        sub_request: &mut SubRequest,
        admission_mode: AdmissionMode,
        now: Time,
    ) -> Result<QueuePosition, Refusal> {
        let at_back = QueuePosition { index: self.queue.len(), predicted_wait: Duration::ZERO };
        let (budget, deadline, queued) = match admission_mode {
            AdmissionMode::Checked { budget, deadline, queued } => (budget, deadline, queued),
            AdmissionMode::Follow { budget } => {
                if self.alone_s(sub_request) > SLICE * budget.as_secs_f64() {
                    self.cut_slice(sub_request, budget, None, now);
                }
                return Ok(at_back);
            }
            AdmissionMode::Unchecked {} => {
                return Ok(QueuePosition { index: self.pass_queue(sub_request, RESERVE, now).0, ..at_back });
            }
            AdmissionMode::Replay {} => {
                sub_request.queue_terms = QueueTerms::Recovering;
                let index =
                    self.queued().take_while(|other| matches!(other.queue_terms, QueueTerms::Recovering)).count();
                return Ok(QueuePosition { index, predicted_wait: Duration::ZERO });
            }
        };
        self.refused_tenants.retain(|_, (until, _)| now < *until);
        let limit = deadline.map_or(budget, |deadline| deadline.min(budget));
        let decision = if limit == budget && self.alone_s(sub_request) > budget.as_secs_f64() {
            self.admit_to_long_lane(sub_request, budget, deadline.map(|deadline| deadline.saturating_sub(queued)), now)
        } else {
            let allowed = limit.saturating_sub(queued);
            sub_request.queue_terms = QueueTerms::Promised { due: now + allowed, budget: allowed };
            let name = if limit < budget { "the client's deadline" } else { "admission.first_token_budget" };
            self.check_fair_share(sub_request, budget)
                .and_then(|()| self.find_place(sub_request, (limit, name), queued, now))
        };
        decision.map_err(|Rejection(reason, retry_s, why)| {
            // A client gains nothing by asking for the impossible, and little by saying that it will not wait.
            let is_for_others_work = reason != RefusalReason::Deadline
                && self.sub_requests.values().any(|it| it.tenant != sub_request.tenant);
            if is_for_others_work && self.refused_tenants.len() < MAX_REMEMBERED_TENANTS {
                let (until, _) =
                    self.refused_tenants.entry(sub_request.tenant).or_insert((now, sub_request.entitlement.weight));
                *until = (*until).max(now + 2 * limit.min(LONGEST_PATIENCE));
            }
            let tokens: usize = self.queued().map(|other| other.gap().len()).sum();
            let backlog = format!("{} requests with {tokens} prompt tokens", self.queue.len());
            let message = format!("{why}; {backlog} are queued and {} are streaming", self.streams.len());
            Refusal { reason, retry_after: if retry_s.is_finite() { seconds(retry_s) } else { limit }, message }
        })
    }

    /// Puts a long prompt's next slice at the back of the queue.
    pub(super) fn queue_next_slice(&mut self, attempt: AttemptId, now: Time) {
        let Some(mut sub_request) = self.sub_requests.remove(&attempt) else { return };
        self.queue.retain(|other| *other != attempt);
        if let QueueTerms::Slice { budget, deadline, .. } = sub_request.queue_terms {
            self.cut_slice(&mut sub_request, budget, deadline, now);
        }
        self.sub_requests.insert(attempt, sub_request);
        self.queue.push(attempt);
    }

    pub(super) fn queued(&self) -> impl Iterator<Item = &SubRequest> + Clone {
        self.queue.iter().map(|attempt| &self.sub_requests[attempt])
    }

    fn work_s(&self, sub_request: &SubRequest) -> f64 {
        self.cost().seconds(sub_request.load(sub_request.gap()))
    }

    /// How long a sub-request would take on an idle group, with the fixed cost of its steps.
    fn alone_s(&self, sub_request: &SubRequest) -> f64 {
        let step_s = self.cost().seconds(super::Load::step());
        self.work_s(sub_request) * (1.0 + step_s / super::plan::chunk_seconds(self.cost(), None)) + step_s
    }

    /// When each turn would end with `sub_request` put in at `index`.
    fn forecast_with(&self, sub_request: &SubRequest, index: usize, now: Time) -> Vec<f64> {
        let mut queue: Vec<_> = self.queued().collect();
        queue.insert(index, sub_request);
        self.forecast(&queue, now)
    }

    /// While other tenants are being turned away, each may fill only its share of the budget.
    fn check_fair_share(&self, sub_request: &SubRequest, budget: Duration) -> Result<(), Rejection> {
        let refused = self.refused_tenants.iter().filter(|(tenant, _)| **tenant != sub_request.tenant);
        let others: u32 = refused.map(|(_, (_, weight))| weight).sum();
        let shares = 1.0 + f64::from(others) / f64::from(sub_request.entitlement.weight);
        let queued_s: f64 =
            self.queued().filter(|other| other.tenant == sub_request.tenant).map(|own| self.work_s(own)).sum();
        let excess_s = queued_s + self.work_s(sub_request) - (1.0 - RESERVE) * budget.as_secs_f64() / shares;
        if others > 0 && queued_s > 0.0 && excess_s > 0.0 {
            let why = format!(
                "this API key has its share of admission.first_token_budget ({budget:.1?}), with {queued_s:.1}s of \
                 work queued while other keys are being refused"
            );
            return Err(Rejection(RefusalReason::FairShare, excess_s.min(queued_s) * shares, why));
        }
        Ok(())
    }

    /// The furthest forward that a new sub-request may go, and in how many seconds its turn would then end.
    fn pass_queue(&self, sub_request: &SubRequest, reserve: f64, now: Time) -> (usize, f64) {
        let queue = self.queued().collect::<Vec<_>>();
        let own_s = self.work_s(sub_request);
        let mut backlogs = BTreeMap::<Tenant, f64>::new();
        for each in queue.iter().chain([&sub_request]) {
            *backlogs.entry(each.tenant).or_default() += self.work_s(each) / f64::from(each.entitlement.weight);
        }
        let cached_pages = self.cached_pages(sub_request);
        let outranks = |other: &SubRequest| {
            // Its own work was counted without the prefix that this one will have computed.
            if self.pages_in_common(sub_request, other) > cached_pages {
                return false;
            }
            // Only a promise keeps a long prompt from being passed for ever.
            let is_shorter = 2.0 * own_s < self.work_s(other) && !matches!(other.queue_terms, QueueTerms::InOrder);
            match other.tenant == sub_request.tenant {
                true => sub_request.priority > other.priority || sub_request.priority == other.priority && is_shorter,
                false if sub_request.entitlement.precedence != other.entitlement.precedence => {
                    sub_request.entitlement.precedence > other.entitlement.precedence
                }
                false => is_shorter || backlogs[&sub_request.tenant] < backlogs[&other.tenant],
            }
        };
        let still_in_time = |other: &SubRequest, ends_s: f64| match other.queue_terms {
            QueueTerms::Promised { due, budget } => {
                ends_s + reserve * budget.as_secs_f64() <= (due - now).as_secs_f64()
            }
            QueueTerms::Slice { due, .. } => ends_s <= (due - now).as_secs_f64(),
            QueueTerms::InOrder => true,
            QueueTerms::Recovering => false,
        };
        let at_back = self.forecast_with(sub_request, queue.len(), now);
        let may_pass =
            |(other, ends_s): &(&&SubRequest, &f64)| outranks(other) && still_in_time(other, *ends_s + own_s);
        let ahead = queue.len() - queue.iter().zip(&at_back).rev().take_while(may_pass).count();
        // That left out the pages and the time that the new sub-request takes as a stream. A full forecast has the last
        // word.
        let passing = (ahead < queue.len()).then(|| self.forecast_with(sub_request, ahead, now)).filter(|ends| {
            queue[ahead..].iter().zip(&ends[ahead + 1..]).all(|(other, &ends_s)| still_in_time(other, ends_s))
        });
        passing.map_or((queue.len(), at_back[queue.len()]), |ends| (ahead, ends[ahead]))
    }

    fn find_place(
        &self,
        sub_request: &SubRequest,
        (limit, name): (Duration, &str),
        queued: Duration,
        now: Time,
    ) -> Result<QueuePosition, Rejection> {
        let own_s = self.work_s(sub_request);
        let allowed_s = limit.saturating_sub(queued).as_secs_f64();
        let favoured = own_s < SMALL * allowed_s
            || self.queued().all(|other| other.tenant != sub_request.tenant)
            || self.queued().all(|other| other.tenant == sub_request.tenant && sub_request.priority > other.priority);
        let reserve = if favoured { LAST_RESERVE } else { RESERVE };
        let (index, ends_s) = self.pass_queue(sub_request, reserve, now);

        let usable_s = allowed_s * if self.sub_requests.is_empty() { 1.0 } else { 1.0 - reserve };
        if ends_s <= usable_s {
            return Ok(QueuePosition { index, predicted_wait: seconds(ends_s) });
        }
        let unstarted = self.queued().chain([sub_request]).filter(|sub_request| sub_request.pages_held() == 0);
        let waits_for_pages =
            unstarted.map(SubRequest::pages_needed).fold(self.streams.len() as u32, u32::saturating_add)
                > self.page_pool.usage().available
                && ends_s > 2.0 * (own_s + self.queued().map(|other| self.work_s(other)).sum::<f64>())
                && !self.streams.is_empty();
        let wait_s = ends_s + queued.as_secs_f64();
        let (reason, why) = match self.alone_s(sub_request) {
            alone_s if alone_s > limit.as_secs_f64() => (
                RefusalReason::Deadline,
                format!("this prompt needs about {alone_s:.1}s even on an idle group, and {name} is {limit:.1?}"),
            ),
            _ if ends_s.is_infinite() || waits_for_pages => {
                (RefusalReason::KvFull, format!("the KV cache will have no room within {name} ({limit:.1?})"))
            }
            _ => (
                RefusalReason::Backlog,
                format!("the first token would take about {wait_s:.1}s, too near or past {name} ({limit:.1?})"),
            ),
        };
        // The wait allows for errors of prediction. Once the queue is empty, nothing more is gained by it.
        let excess_s = ends_s - usable_s + LAST_RESERVE * allowed_s;
        Err(Rejection(reason, excess_s.min((wait_s - own_s).max(0.0)), why))
    }

    fn admit_to_long_lane(
        &self,
        sub_request: &mut SubRequest,
        budget: Duration,
        deadline: Option<Duration>,
        now: Time,
    ) -> Result<QueuePosition, Rejection> {
        let needs = format!(
            "this prompt needs about {:.1}s, too long for admission.first_token_budget ({budget:.1?})",
            self.alone_s(sub_request)
        );
        // Keys that are checked have a lane each. Any others could be made up without end.
        let has_the_lane = |other: &&SubRequest| {
            matches!(other.queue_terms, QueueTerms::Slice { .. })
                && (other.tenant == sub_request.tenant || !sub_request.has_multiple_keys)
        };
        if let Some(holder) = self.queued().find(has_the_lane) {
            let why = format!("{needs}, and another has the one lane for such prompts");
            return Err(Rejection(RefusalReason::LongLane, self.work_s(holder), why));
        }
        let index = self.queue.len();
        let ends_s = self.forecast_with(sub_request, index, now)[index];
        if let Some(deadline) = deadline.filter(|deadline| ends_s > deadline.as_secs_f64()) {
            let why = format!("{needs}, and would miss the client's deadline ({deadline:.1?})");
            let reason = if self.alone_s(sub_request) > deadline.as_secs_f64() {
                RefusalReason::Deadline
            } else {
                RefusalReason::Backlog
            };
            return Err(Rejection(reason, (ends_s - self.alone_s(sub_request)).max(0.0), why));
        }
        self.cut_slice(sub_request, budget, deadline.map(|deadline| now + deadline), now);
        Ok(QueuePosition { index, predicted_wait: seconds(ends_s) })
    }

    /// Gives a sub-request that is about to join the back of the queue its next slice.
    fn cut_slice(&self, sub_request: &mut SubRequest, budget: Duration, deadline: Option<Time>, now: Time) {
        let gap = sub_request.gap();
        let slice = budget.mul_f64(SLICE);
        let end = self.cost().furthest(gap.clone(), sub_request.generation.score_prompt, slice.as_secs_f64());
        let end = if self.config.is_causal {
            (end + 1).next_multiple_of(sub_request.layout.page_tokens).min(gap.end)
        } else {
            gap.end
        };
        sub_request.queue_terms = QueueTerms::Slice { due: now, end, budget, deadline };
        let due = now + seconds(self.forecast_with(sub_request, self.queue.len(), now)[self.queue.len()]) + 2 * slice;
        // Going to the back again may cost a whole budget, and streams may halve the speed of what is left.
        let rest = seconds(2.0 * self.cost().seconds(sub_request.load(end..gap.end)));
        sub_request.queue_terms = match deadline {
            Some(due_in_full) if due + budget + rest > due_in_full => {
                let due = now + (due_in_full - now).mul_f64(1.0 - RESERVE);
                QueueTerms::Slice { due, end: gap.end, budget, deadline }
            }
            _ => QueueTerms::Slice { due, end, budget, deadline },
        };
    }
}

/// A predicted time, of at most a day.
fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.clamp(0.0, 86_400.0))
}
