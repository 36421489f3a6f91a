//! Decides when speculation pays, and how many tokens to draft.

use super::ngram::NgramDrafter;
use super::sub_request::SubRequest;
use super::{Load, Scheduler};
use crate::AttemptId;

impl SubRequest {
    /// A grammar's state cannot be wound back, so a sub-request with one never speculates.
    pub(super) fn learn_from_output(&mut self) {
        if self.matcher.is_none() {
            let prompt_length = self.generation.prompt_length as usize;
            let drafter = self.drafter.get_or_insert_with(|| NgramDrafter::new(prompt_length));
            drafter.catch_up(&self.generation.tokens, prompt_length);
        }
    }
}

impl Scheduler {
    /// A draft token pays if it saves more time than it adds to the step. So there are fewer, the more streams there
    /// are.
    fn draft_length(&self, sub_request: &SubRequest) -> u32 {
        let Some(drafter) = sub_request.drafter.as_ref().filter(|_| !sub_request.is_paused()) else { return 0 };
        let cost = self.cost();
        let length = sub_request.generation.length();
        let added_s = cost.seconds(Load::draft_tokens(length, 1));
        let saved_s =
            cost.seconds(Load::step()) / self.streams.len() as f64 + cost.seconds(Load::span(length..length + 1, 1));
        drafter.worth(added_s / saved_s).min(sub_request.generation.remaining().saturating_sub(1))
    }

    /// Draft tokens need the latest tokens, and where a step with draft tokens ends is not known until it has. So no
    /// step is sent ahead while this is so.
    pub(super) fn is_speculating(&self) -> bool {
        let has_draft_tokens = self.under_way.iter().any(|step| step.has_draft_tokens());
        has_draft_tokens
            || self.config.speculates && self.streams.iter().any(|it| self.draft_length(&self.sub_requests[it]) > 0)
    }

    /// At most `room`. It takes pages for them only where those are to spare.
    pub(super) fn draft(&mut self, attempt: AttemptId, room: u32) -> Vec<u32> {
        let sub_request = &self.sub_requests[&attempt];
        let count = if self.under_way.is_empty() { self.draft_length(sub_request).min(room) } else { 0 };
        if count == 0 {
            return Vec::new();
        }
        let pages = sub_request.layout.pages(sub_request.goal() + count);
        let has_spare =
            self.page_pool.usage().available > 2 * self.streams.len() as u32 && self.short_of_pages_since.is_none();
        let sub_request = self.sub_request_mut(attempt);
        let _ = has_spare && sub_request.resident_mut().is_some_and(|resident| resident.pages.grow_to(pages));
        let count = count.min(sub_request.layout.tokens(sub_request.pages_held()) as u32 - sub_request.goal());
        sub_request.drafter.as_ref().map_or(Vec::new(), |drafter| drafter.draft(&sub_request.generation.tokens, count))
    }
}
