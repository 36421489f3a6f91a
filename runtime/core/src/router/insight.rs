//! What the router tells of the requests that it holds.

use std::time::Duration;

use super::{Router, Standing};
use crate::{AttemptId, Generation, ModelId, Tag, Time};

#[derive(Clone, Copy, Debug)]
pub struct RequestView<'a> {
    pub tag: &'a Tag,
    pub age: Duration,
    pub generation: &'a Generation,
    pub model: ModelId,
    /// Its groups know more of a request that has one.
    pub attempt: Option<AttemptId>,
    /// As far as the router knows: its stage, and what it waits for.
    pub stage: (&'static str, &'static str),
}

impl Router {
    pub fn open_requests(&self) -> usize {
        self.requests.len()
    }

    /// The oldest first.
    pub fn requests(&self, now: Time) -> impl Iterator<Item = RequestView<'_>> {
        self.requests.values().map(move |state| RequestView {
            tag: &state.submission.tag,
            age: now - state.arrived,
            generation: &state.submission.generation,
            model: state.submission.model,
            attempt: state.placement.as_ref().map(|placement| placement.attempt),
            stage: (
                if state.standing == Standing::Asking { "admission" } else { "recovery" },
                match state.placement {
                    Some(_) => "its group to answer",
                    None if self.is_held(state) => "generation to be continued",
                    None if self.waits_for_pacing(state) => "older requests to be replayed",
                    None => "a group to come up",
                },
            ),
        })
    }
}
