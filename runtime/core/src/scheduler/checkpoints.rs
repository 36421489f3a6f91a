//! Decides where a sequence with a state leaves state checkpoints.
//!
//! Every step that ends on a page's edge leaves one, if there is room, so a preempted, cancelled or crashed request
//! loses little. Each takes the place of the one before, unless that lasts: at a fork, and at regular intervals.

use super::PoolScheduler;
use super::sub_request::SubRequest;
use crate::AttemptId;
use crate::kv::Pages;

/// Regular checkpoints take up one part in this many, plus one, of what a long sequence leaves in the cache.
const SPACING: u32 = 4;

impl SubRequest {
    /// Whether the state checkpoint after this many pages stays when the sub-request has gone past it.
    pub(super) fn lasting_checkpoints(&self) -> impl Fn(u32) -> bool + use<> {
        let forks = self.forks.clone();
        let interval = SPACING * self.layout.state_pages;
        move |pages| forks.contains(&pages) || pages.is_multiple_of(interval)
    }
}

impl PoolScheduler {
    pub(super) fn leaves_checkpoints(&self) -> bool {
        self.cache.keeps_prefixes && self.cache.layout.has_state()
    }

    /// Where the sub-request's next chunk must end at the latest, to leave a checkpoint that lasts.
    pub(super) fn next_stop(&self, sub_request: &SubRequest) -> u32 {
        if !self.leaves_checkpoints() {
            return u32::MAX;
        }
        let next = sub_request.gap().start / sub_request.layout.page_tokens + 1;
        let regular = next.next_multiple_of(SPACING * sub_request.layout.state_pages);
        sub_request.forks.range(next..).next().map_or(regular, |fork| regular.min(*fork))
            * sub_request.layout.page_tokens
    }

    /// Pages for the checkpoint that a step ending here would leave. Streams' next pages come first.
    pub(super) fn room_for_checkpoint(&self, end: u32) -> Option<Pages> {
        let layout = self.cache.layout;
        let is_wanted = self.leaves_checkpoints()
            && end.is_multiple_of(layout.page_tokens)
            && self.page_pool.usage().available >= layout.state_pages + self.streams.len() as u32;
        let mut pages = is_wanted.then(|| self.page_pool.no_pages())?;
        pages.grow_to(layout.state_pages).then_some(pages)
    }

    /// What the next checkpoints will take, before the pages of those that they replace come free.
    pub(super) fn pages_for_checkpoints(&self) -> u32 {
        match self.cache.layout.state_pages {
            0 => 0,
            each => each * (2 + self.queued().filter(|sub_request| sub_request.pages_held() > 0).count() as u32),
        }
    }

    /// Has the queued sub-requests leave a checkpoint where a new one parts from them.
    pub(super) fn mark_forks(&mut self, new: &SubRequest) {
        let queue: Vec<AttemptId> = if self.leaves_checkpoints() { self.queue.clone() } else { Vec::new() };
        for attempt in queue {
            let common = self.pages_in_common(new, &self.sub_requests[&attempt]);
            self.sub_request_mut(attempt).forks.insert(common);
        }
    }
}
