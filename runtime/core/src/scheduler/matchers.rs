//! Gets the masks of sub-requests that have a grammar, without letting a slow one hold up the rest.
//!
//! A mask is computed outside the step, from the token before it. A stream joins a step before its mask is there, so
//! that the two overlap, and the step's masks follow in a command of their own. If one is late the step goes on without
//! it, and that token is sampled again later. Such a stream then joins a step only with its mask in hand.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::results::Task;
use super::sub_request::{MatcherState, SubRequest};
use super::{Effect, PoolScheduler};
use crate::protocol::{Command, Mask, MaskedSample, Output, Report};
use crate::{AttemptId, Finish, StepId, Tenant, Time};

/// Under this, a wait says more about the operating system than about the grammar.
const LEAST_PATIENCE: Duration = Duration::from_millis(5);
/// A stream that was late overlaps again once this many masks in a row have come with time to spare.
const PROBATION: u32 = 16;

/// Each but `Close` is answered with one [`super::Event::Masked`].
#[derive(Clone, Debug, PartialEq)]
pub enum MatcherOrder {
    /// `output` is what it has so far. The choices of one `request` share a process and its limits.
    Open {
        attempt: AttemptId,
        request: (Tenant, String),
        grammar: Arc<str>,
        output: Vec<u32>,
    },
    /// `draft` may follow the new `tokens`. Looking ahead along it changes nothing.
    Advance {
        attempt: AttemptId,
        tokens: Vec<u32>,
        draft: Vec<u32>,
    },
    Close {
        attempt: AttemptId,
    },
}

/// A bit for each token that may come next, and the same after each of some draft tokens; or why the output must end.
pub type NextMask = Result<Vec<Vec<u32>>, Finish>;

impl SubRequest {
    pub(super) fn lacks_mask(&self) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| matcher.masks.is_none())
    }

    /// Whether a stream must sit the next step out.
    pub(super) fn waits_for_mask(&self) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| matcher.probation > 0)
            && (self.lacks_mask() || self.resident().is_some_and(|resident| resident.sampling > 0))
    }
}

impl PoolScheduler {
    pub(super) fn open_matcher(&mut self, attempt: AttemptId, sub_request: &mut SubRequest, now: Time) {
        let Some(grammar) = sub_request.generation.sampling.grammar.take().filter(|_| !sub_request.exports()) else {
            return;
        };
        let output = sub_request.generation.tokens[sub_request.generation.prompt_length as usize..].to_vec();
        let request = (sub_request.tenant, sub_request.tag.id.clone());
        sub_request.matcher = Some(MatcherState { masks: None, asked_at: now, probation: 0 });
        self.effects.push(Effect::ToMatchers(MatcherOrder::Open { attempt, request, grammar, output }));
    }

    pub(super) fn advance_matcher(&mut self, attempt: AttemptId, new_tokens: usize, now: Time) {
        let SubRequest { matcher: Some(matcher), generation, proposal, .. } = self.sub_request_mut(attempt) else {
            return;
        };
        matcher.masks = None;
        matcher.asked_at = now;
        let (tokens, draft) = (generation.tokens[generation.tokens.len() - new_tokens..].into(), proposal.clone());
        self.effects.push(Effect::ToMatchers(MatcherOrder::Advance { attempt, tokens, draft }));
    }

    pub(super) fn take_mask(&mut self, attempt: AttemptId, next_mask: NextMask, now: Time) {
        let patience = patience(self.last_step_s);
        let Some(SubRequest { matcher: Some(matcher), generation, link, cached_tokens, .. }) =
            self.sub_requests.get_mut(&attempt)
        else {
            return;
        };
        match next_mask {
            Ok(masks) => {
                matcher.masks = Some(masks);
                if matcher.probation > 0 {
                    matcher.probation =
                        if now - matcher.asked_at < patience / 2 { matcher.probation - 1 } else { PROBATION };
                }
            }
            Err(finish) => {
                let link = *link;
                let position = generation.length();
                let cached_tokens = *cached_tokens;
                let output = Output { position, cached_tokens, finish: Some(finish), ..Output::default() };
                self.report(link, Report::Output { attempt, output });
                self.remove(attempt);
            }
        }
    }

    /// Sends a step's masks if all are there, or if it is the one that is `overdue`. They follow from the tokens of the
    /// step before, except in a pipeline, where a stream is in only one step at a time.
    pub(super) fn send_masks(&mut self, overdue: Option<StepId>, now: Time) {
        let index = if self.is_pipeline() { self.under_way.len().saturating_sub(1) } else { 0 };
        let Some(step) = self.under_way.get(index).filter(|step| step.awaits_masks) else { return };
        let is_wanted = |task: &&Task| {
            let sequence =
                self.sub_requests.get(&task.attempt).and_then(|sub_request| sub_request.resident()?.sequence);
            task.is_masked && sequence == Some(task.sequence)
        };
        let id = step.step;
        let step_s = self.cost().seconds(step.load);
        let wanted = step.tasks.iter().filter(is_wanted);
        if overdue != Some(id) && wanted.clone().any(|task| self.sub_requests[&task.attempt].lacks_mask()) {
            let after = patience(step_s).saturating_sub(now - step.began);
            if !std::mem::replace(&mut self.under_way[index].has_mask_timer, true) {
                self.effects.push(Effect::MaskTimer { step: id, after });
            }
            return;
        }
        // Many streams are at the same kind of place, such as inside a string.
        let mut alike = BTreeMap::<&[u32], Vec<_>>::new();
        let mut late = Vec::new();
        for task in wanted {
            match self.sub_requests[&task.attempt].matcher.as_ref().and_then(|matcher| matcher.masks.as_deref()) {
                Some(masks) => {
                    for (depth, mask) in (0..=task.drafted).zip(masks) {
                        alike.entry(mask).or_default().push(MaskedSample { sequence: task.sequence, depth });
                    }
                }
                None => late.push(task.attempt),
            }
        }
        let masks = alike.into_iter().map(|(allowed, samples)| Mask { allowed: allowed.to_vec(), samples }).collect();
        self.command(&Command::Masks { masks });
        for attempt in late {
            self.sub_request_mut(attempt).matcher.iter_mut().for_each(|matcher| matcher.probation = PROBATION);
        }
        let step = &mut self.under_way[index];
        step.awaits_masks = false;
        step.is_timed = (now - step.began).as_secs_f64() <= step_s;
    }

    /// After a step that sampled no token for it. Its last position is computed again, which a state cannot do in
    /// place.
    pub(super) fn sample_again(&mut self, attempt: AttemptId) {
        if self.cache.layout.has_state() {
            return self.requeue(attempt);
        }
        let resident = self.sub_request_mut(attempt).resident_mut().expect("it has just been in a step");
        resident.sampling -= 1;
        resident.planned -= 1;
    }
}

/// A step's own time, and then as long again.
fn patience(step_s: f64) -> Duration {
    Duration::from_secs_f64(2.0 * step_s.min(1e6)).max(LEAST_PATIENCE)
}
