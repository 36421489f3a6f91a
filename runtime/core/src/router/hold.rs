//! Keeps requests off the groups while an operator has paused generation, or while weights are replaced.

use super::{Failure, Request, Router, Standing, Update};
use crate::{ModelId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    pub mode: HoldMode,
    /// `None` holds every model's requests.
    pub model: Option<ModelId>,
    /// This model's requests end, whatever the mode: an update has asked for that during a pause.
    pub aborts: Option<ModelId>,
}

/// What becomes of the requests that have begun. New ones always wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum HoldMode {
    Finish,
    /// They leave their groups, and are computed again when the hold ends.
    Retract,
    Abort,
}

impl Hold {
    fn mode_for(&self, state: &Request) -> Option<HoldMode> {
        self.covers(state).then_some(self.mode)
    }

    fn covers(&self, state: &Request) -> bool {
        self.model.is_none_or(|model| model == state.submission.model)
    }
}

impl Router {
    pub(super) fn is_held(&self, state: &Request) -> bool {
        let has_begun = state.standing == Standing::Admitted || state.submission.follows;
        state.placement.is_none()
            && self.hold.is_some_and(|hold| hold.covers(state) && !(hold.mode == HoldMode::Finish && has_begun))
    }

    pub(super) fn set_hold(&mut self, hold: Option<Hold>, now: Time) {
        if hold == self.hold {
            return;
        }
        for request in Vec::from_iter(self.requests.keys().copied()) {
            let state = &self.requests[&request];
            let (was_held, standing) = (self.is_held(state), state.standing);
            let mode = |hold: Option<Hold>| hold.and_then(|hold| hold.mode_for(state));
            let is_aborted = |hold: Option<Hold>| hold.is_some_and(|it| it.aborts == Some(state.submission.model));
            let is_newly_aborted = is_aborted(hold) && !is_aborted(self.hold);
            match mode(hold).filter(|new| Some(*new) != mode(self.hold)) {
                _ if is_newly_aborted => self.close(request, Some(Update::Failed(Failure::Aborted))),
                Some(HoldMode::Abort) => self.close(request, Some(Update::Failed(Failure::Aborted))),
                Some(HoldMode::Retract) if !was_held => {
                    self.withdraw(request);
                    self.line.insert((standing, request));
                }
                // The wait was not the cluster's doing, so no limit counts it.
                _ if was_held => {
                    let state = self.request_mut(request);
                    state.adrift_since = Some(now);
                    if standing == Standing::Asking {
                        state.arrived = now;
                    }
                }
                _ => {}
            }
        }
        self.hold = hold;
    }

    /// Those that the hold covers, and that are still at work.
    pub fn unheld_requests(&self) -> usize {
        let is_at_work = |state: &&Request| self.hold.is_some_and(|hold| hold.covers(state)) && !self.is_held(state);
        self.requests.values().filter(is_at_work).count()
    }
}
