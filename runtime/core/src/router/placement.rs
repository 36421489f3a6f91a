//! Puts requests on groups, and takes them off again when something is lost.

use std::time::Duration;

use super::groups::{Choice, Requirements};
use super::hints::Digests;
use super::{
    Availability, Effect, Failure, Loss, Placement, Request, Router, Standing, SubRequest, SubRequestState, Update,
};
use crate::protocol::{AdmissionMode, Blame, Dispatch, Order, SubRequestRole};
use crate::{AttemptId, Generation, GroupId, RequestId, Time};

/// For each group that is up, replays are let go while fewer than this many of their tokens are being recomputed.
/// The oldest streams resume first, and a group that comes back finds a share of the rest still unplaced.
const REPLAY_WINDOW_TOKENS: u64 = 4096;
/// At this much blame a request runs by itself, and at twice as much it is poison.
const SUSPECT: u32 = 6;
const MAX_LOSSES_IN_A_ROW: u32 = 64;
/// With no budget, only a client's own deadline binds.
const NO_BUDGET: Duration = Duration::from_hours(24 * 365);

/// What the group of an accepted sub-request has said of its share of the wait.
#[derive(Clone, Copy, Default)]
pub(super) struct Wait {
    pub predicted: Duration,
    pub is_busy: bool,
}

impl Router {
    pub(super) fn place_line(&mut self, now: Time) {
        let mut after = None;
        while let Some(&(standing, request)) = match after {
            Some(last) => self.line.range((std::ops::Bound::Excluded(last), std::ops::Bound::Unbounded)).next(),
            None => self.line.first(),
        } {
            // New requests wait too, so that admission sees the replays that they would queue behind.
            if standing == Standing::Admitted && self.replay_window_is_full() {
                return;
            }
            after = Some((standing, request));
            self.place(request, now);
        }
    }

    /// Pacing is queueing, so the time that it takes is not held against a request.
    pub(super) fn waits_for_pacing(&self, state: &Request) -> bool {
        state.standing == Standing::Admitted && state.placement.is_none() && self.replay_window_is_full()
    }

    fn replay_window_is_full(&self) -> bool {
        let replaying: u64 = self.replaying.values().copied().map(u64::from).sum();
        replaying > 0 && replaying >= REPLAY_WINDOW_TOKENS * self.groups.attached() as u64
    }

    fn place(&mut self, request: RequestId, now: Time) {
        let state = &self.requests[&request];
        let standing = state.standing;
        let tokens = state.submission.generation.length();
        let may_hand_off = !state.record.hand_off_failed && state.record.blame < SUSPECT;
        let model = state.submission.model;
        if self.is_held(state) || !self.groups.has_attached(model) && !self.groups.all_out_of_service(model) {
            return;
        }
        let digests = Digests::of(&state.submission.generation);
        let Request { submission, fingerprint, refused_by, .. } = state;
        let (generation, room) = (&submission.generation, submission.room());
        let requirements =
            Requirements { model, generation, room, fingerprint: *fingerprint, may_hand_off, refused_by };
        let (output, prefill) = match self.groups.choose(requirements, &digests) {
            Choice::Route { output, prefill } => (output, prefill),
            Choice::Refused => {
                let refusal = self.request_mut(request).best_refusal.take();
                return self.close(request, refusal.map(Update::Refused));
            }
            Choice::Nowhere if standing == Standing::Asking && self.groups.all_out_of_service(model) => {
                return self.give_up(request, Failure::NoGroup);
            }
            Choice::Nowhere => return,
        };
        let attempt = self.next_attempt.take_next();
        let sub_request = |group| SubRequest { group, state: SubRequestState::Unsent, heard_at: now };
        let placement = Placement { attempt, output: sub_request(output), prefill: prefill.map(sub_request), digests };
        placement
            .sub_requests()
            .for_each(|sub_request| self.groups.add_sub_request(sub_request.group, attempt, tokens));
        self.line.remove(&(standing, request));
        self.attempts.insert(attempt, request);
        let state = self.request_mut(request);
        state.placement = Some(placement);
        if standing == Standing::Admitted {
            state.adrift_since = state.adrift_since.map(|since| if state.record.losses > 1 { since } else { now });
            self.replaying.insert(request, tokens);
        }
        self.dispatch_next_sub_request(request, Wait::default(), now);
    }

    /// Sends the first sub-request that is unsent, if any.
    pub(super) fn dispatch_next_sub_request(&mut self, request: RequestId, other: Wait, now: Time) -> bool {
        self.dispatches += 1;
        let budget = self.config.first_token_budget;
        let serial = self.dispatches;
        let state = self.requests.get_mut(&request).expect("only open requests are placed");
        // What an idle cluster takes too may put a prompt in the long lane. A wait behind others must not.
        let queued = if other.is_busy { other.predicted } else { Duration::ZERO };
        let spent = (now - state.arrived).saturating_add(other.predicted - queued);
        let admission_mode = match (state.standing, budget) {
            (Standing::Admitted, _) => AdmissionMode::Replay {},
            (Standing::Asking, None) if state.submission.follows || state.submission.deadline.is_none() => {
                AdmissionMode::Unchecked {}
            }
            (Standing::Asking, Some(budget)) if state.submission.follows => AdmissionMode::Follow { budget },
            (Standing::Asking, budget) => AdmissionMode::Checked {
                budget: budget.unwrap_or(NO_BUDGET).saturating_sub(spent),
                deadline: state.submission.deadline.map(|deadline| deadline.saturating_sub(spent)),
                queued,
            },
        };
        let Some(Placement { attempt, output, prefill, .. }) = &mut state.placement else { return false };
        let whole = &state.submission.generation;
        let room = self.groups.longest_request(output.group);
        let max_tokens = whole.max_tokens.min(room - whole.prompt_length);
        let (sub_request, role) = match (output.state, prefill) {
            (SubRequestState::Unsent, None) => (output, SubRequestRole::Whole {}),
            (SubRequestState::Unsent, Some(_)) => (output, SubRequestRole::Decode {}),
            (_, Some(prefill)) if prefill.state == SubRequestState::Unsent => {
                (prefill, SubRequestRole::Prefill { to: output.group })
            }
            _ => return false,
        };
        sub_request.state = SubRequestState::Sent;
        sub_request.heard_at = now;
        let dispatch = Box::new(Dispatch {
            serial,
            attempt: *attempt,
            generation: Generation { max_tokens, ..whole.clone() },
            role,
            admission_mode,
            priority: state.submission.priority,
            tenant: state.submission.tenant,
            entitlement: state.submission.entitlement,
            has_multiple_keys: self.config.has_multiple_keys,
            solo: state.record.blame >= SUSPECT,
            tag: state.submission.tag.clone(),
        });
        let group = sub_request.group;
        let attempt = *attempt;
        let paused = state.paused_since.is_some();
        self.effects.push(Effect::ToGroup { group, order: Order::Dispatch { dispatch } });
        if paused {
            self.effects.push(Effect::ToGroup { group, order: Order::Pause { attempt, paused } });
        }
        true
    }

    /// Cancels both sub-requests, if it has any.
    pub(super) fn withdraw(&mut self, request: RequestId) {
        let Some(placement) = self.requests.get_mut(&request).and_then(|state| state.placement.take()) else { return };
        let attempt = placement.attempt;
        self.attempts.remove(&attempt);
        self.replaying.remove(&request);
        for &SubRequest { group, state, .. } in placement.sub_requests() {
            self.groups.remove_sub_request(group, attempt);
            if state != SubRequestState::Unsent && self.groups.is_attached(group) {
                self.effects.push(Effect::ToGroup { group, order: Order::Cancel { attempt } });
            }
        }
    }

    /// Puts a request back in line, to be placed again from where it stands.
    pub(super) fn lose(&mut self, request: RequestId, loss: Loss, now: Time) {
        self.withdraw(request);
        let state = self.request_mut(request);
        state.adrift_since.get_or_insert(now);
        state.record.losses += 1;
        let standing = state.standing;
        if state.record.losses > MAX_LOSSES_IN_A_ROW {
            return self.give_up(request, Failure::Interrupted);
        }
        self.line.insert((standing, request));
        if standing == Standing::Admitted {
            self.effects.push(Effect::Recovering { request, loss });
        }
    }

    pub(super) fn set_availability(&mut self, group: GroupId, availability: Availability, now: Time) {
        for attempt in self.groups.set_availability(group, availability) {
            self.lose(self.attempts[&attempt], Loss::GroupFailed, now);
        }
        self.send_flushes();
    }

    pub(super) fn send_flushes(&mut self) {
        let flushes = self.groups.take_flushes(self.next_attempt).into_iter();
        self.effects.extend(flushes.map(|group| Effect::ToGroup { group, order: Order::Flush {} }));
    }

    /// A request is poison only if it was singled out, and then killed a rank by itself. A kill from outside counts
    /// for little, or bad luck would fail an innocent request; it counts at all because the kernel kills for memory.
    pub(super) fn apportion(&mut self, suspects: &[AttemptId], blame: Blame) {
        for attempt in suspects {
            let Some(&request) = self.attempts.get(attempt) else { continue };
            let record = &mut self.request_mut(request).record;
            let ran_alone = record.blame >= SUSPECT && suspects.len() == 1;
            record.blame += if blame == Blame::Fault { SUSPECT } else { 1 };
            if ran_alone && record.blame >= 2 * SUSPECT {
                self.give_up(request, Failure::Poison);
            }
        }
    }
}
