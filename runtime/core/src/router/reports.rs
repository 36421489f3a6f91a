//! What the router does with each thing that a scheduler tells it.

use super::placement::Wait;
use super::{Availability, Effect, Loss, Placement, Record, Router, Standing, SubRequest, SubRequestState, Update};
use crate::protocol::{Order, Output, Presence, Refusal, Report};
use crate::{AttemptId, Finish, GroupId, RequestId, Time};

impl Router {
    pub(super) fn hear(&mut self, group: GroupId, report: Report, now: Time) {
        if let Report::Output { attempt, .. } | Report::HandedOff { attempt } = report {
            self.groups.note_computed(group, attempt);
        }
        match report {
            Report::Accepted { attempt, predicted_wait, is_busy } => {
                self.vouched_for(group, attempt, Wait { predicted: predicted_wait, is_busy }, now);
            }
            Report::Refused { attempt, refusal } => self.refused(group, attempt, refusal),
            Report::Output { attempt, output } => {
                if let Some(request) = self.vouched_for(group, attempt, Wait::default(), now) {
                    self.deliver(request, group, output, now);
                }
            }
            Report::HandedOff { attempt } => {
                if let Some(request) = self.vouched_for(group, attempt, Wait::default(), now) {
                    self.end_prefill_sub_request(request);
                }
            }
            Report::HandOffFailed { attempt, cause } => {
                if let Some((request, _)) = self.sub_request_mut(group, attempt) {
                    self.request_mut(request).record.hand_off_failed = true;
                    self.lose(request, Loss::HandOff(cause), now);
                }
            }
            Report::Reconcile { sub_requests } => {
                sub_requests.into_iter().for_each(|presence| self.check_presence(group, presence, now))
            }
            Report::EpochEnded { suspects, blame } => {
                self.apportion(&suspects, blame);
                self.set_availability(group, Availability::Expected, now);
            }
        }
    }

    fn sub_request_mut(&mut self, group: GroupId, attempt: AttemptId) -> Option<(RequestId, &mut SubRequest)> {
        let request = *self.attempts.get(&attempt)?;
        let placement = self.requests.get_mut(&request)?.placement.as_mut()?;
        let sub_request = std::iter::once(&mut placement.output)
            .chain(&mut placement.prefill)
            .find(|sub_request| sub_request.group == group)?;
        Some((request, sub_request))
    }

    /// Any word of a sub-request shows that it was accepted, whether or not that report arrived.
    fn vouched_for(&mut self, group: GroupId, attempt: AttemptId, wait: Wait, now: Time) -> Option<RequestId> {
        let (request, sub_request) = self.sub_request_mut(group, attempt)?;
        sub_request.heard_at = now;
        let newly_accepted =
            std::mem::replace(&mut sub_request.state, SubRequestState::Accepted) != SubRequestState::Accepted;
        if newly_accepted && !self.dispatch_next_sub_request(request, wait, now) {
            let state = self.request_mut(request);
            state.adrift_since = None;
            if let Some(Placement { output, prefill, digests, .. }) = &self.requests[&request].placement {
                self.groups.remember(prefill.as_ref().unwrap_or(output).group, digests);
            }
            self.admit(request);
        }
        Some(request)
    }

    fn admit(&mut self, request: RequestId) {
        let state = self.request_mut(request);
        if std::mem::replace(&mut state.standing, Standing::Admitted) == Standing::Asking {
            state.refused_by.clear();
            let digests = self.requests[&request].placement.as_ref().map(|placement| &placement.digests);
            let repeated_tokens = digests.map_or(0, |digests| self.repeats.count(digests));
            self.tell(request, Update::Admitted { repeated_tokens });
        }
    }

    fn refused(&mut self, group: GroupId, attempt: AttemptId, refusal: Refusal) {
        let Some((request, SubRequest { state: SubRequestState::Sent, .. })) = self.sub_request_mut(group, attempt)
        else {
            return;
        };
        self.withdraw(request);
        let state = self.request_mut(request);
        state.refused_by.push(group);
        if state.best_refusal.as_ref().is_none_or(|best| refusal.retry_after < best.retry_after) {
            state.best_refusal = Some(refusal);
        }
        self.line.insert((Standing::Asking, request));
    }

    fn check_presence(&mut self, group: GroupId, Presence { attempt, paused }: Presence, now: Time) {
        match self.vouched_for(group, attempt, Wait::default(), now) {
            None => self.effects.push(Effect::ToGroup { group, order: Order::Cancel { attempt } }),
            Some(request) => {
                let should_pause = self.requests[&request].paused_since.is_some();
                if paused != should_pause {
                    self.effects.push(Effect::ToGroup { group, order: Order::Pause { attempt, paused: should_pause } });
                }
            }
        }
    }

    fn end_prefill_sub_request(&mut self, request: RequestId) {
        if let Some(placement) = &mut self.requests.get_mut(&request).expect("it was just looked up").placement
            && let Some(sub_request) = placement.prefill.take()
        {
            self.groups.remove_sub_request(sub_request.group, placement.attempt);
            self.groups.remember(placement.output.group, &placement.digests);
        }
    }

    /// Output is passed on only if it starts exactly where the client's stream stands.
    fn deliver(&mut self, request: RequestId, group: GroupId, mut output: Output, now: Time) {
        let known = self.requests[&request].submission.generation.length();
        if output.position < known {
            return;
        }
        if output.position > known {
            return self.lose(request, Loss::OutputGap, now);
        }
        // Output proves that the hand-off is over, even if the prefill sub-request's reports are still on their way.
        self.end_prefill_sub_request(request);
        self.admit(request);
        self.caps_of(self.requests[&request].submission.model).leave(request, Some(now));
        self.replaying.remove(&request);
        let fingerprint = self.groups.fingerprint(group);
        if std::mem::replace(&mut self.request_mut(request).fingerprint, fingerprint)
            .is_some_and(|it| Some(it) != fingerprint)
        {
            self.effects.push(Effect::Crossed { request });
        }
        let state = self.request_mut(request);
        state.record = Record::default();
        state.adrift_since = None;
        state.submission.generation.score_prompt = false;
        state.submission.generation.tokens.extend(output.tokens.iter().map(|token| token.id));
        // It has filled its group's pool, and goes on in a larger one.
        if output.finish == Some(Finish::Length) && state.submission.generation.finish().is_none() {
            output.finish = None;
            state.adrift_since = Some(now);
            self.withdraw(request);
            self.line.insert((Standing::Admitted, request));
        }
        if output.finish.is_some() {
            self.close(request, Some(Update::Output(output)));
        } else {
            self.tell(request, Update::Output(output));
        }
    }
}
