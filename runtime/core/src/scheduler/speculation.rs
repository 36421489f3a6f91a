//! Decides which draft tokens a step checks. They come from a stream's own text, or from a drafter on a rank.

use super::ngram::NgramDrafter;
use super::sub_request::SubRequest;
use super::{Load, PoolScheduler};
use crate::{AttemptId, Token};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speculation {
    pub source: DraftSource,
    /// Without it, there are as many as pay.
    pub draft_tokens: Option<u32>,
    /// No draft token ever enters the model's state, which could not be wound back. So those that were right are
    /// computed again, at the start of the next step.
    pub recomputes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftSource {
    Ngram,
    /// It reads only tokens, so it can catch up with a stream at any time.
    Model,
    /// It reads the model's hidden states, so it must follow each step as that is computed.
    Head,
}

impl PoolScheduler {
    pub(super) fn recomputes_drafts(&self) -> bool {
        self.config.speculation.is_some_and(|speculation| speculation.recomputes)
    }

    /// A step's fixed cost is shared, so a draft token saves less, the more streams there are.
    pub(super) fn draft_economy(&self, sub_request: &SubRequest, drafting_s: f64) -> DraftEconomy {
        let cost = self.cost();
        let length = sub_request.generation.length();
        let token_s = cost.seconds(Load::span(length..length + 1, 1));
        let again_s = if self.recomputes_drafts() { cost.seconds(Load::span(0..1, 0)) } else { 0.0 };
        DraftEconomy {
            added_s: cost.seconds(Load::draft_tokens(length, 1)) + drafting_s,
            saved_s: cost.seconds(Load::step()) / self.streams.len().max(1) as f64 + token_s - again_s,
        }
    }

    /// Once a stream has new tokens. `drafted` is what the rank's drafter expects after them.
    pub(super) fn propose_draft(&mut self, attempt: AttemptId, new_tokens: usize, drafted: Vec<Token>) {
        let Some(speculation) = self.config.speculation else { return };
        if speculation.source != DraftSource::Ngram {
            self.score_draft(attempt, new_tokens);
        }
        let least_chance = self.draft_economy(&self.sub_requests[&attempt], 0.0).least_chance();
        let SubRequest { generation, drafter, proposal, .. } = self.sub_request_mut(attempt);
        *proposal = drafted.into_iter().map(|token| token.id).collect();
        if speculation.source == DraftSource::Ngram {
            let prompt_length = generation.prompt_length as usize;
            let drafter = drafter.get_or_insert_with(|| NgramDrafter::new(prompt_length));
            drafter.catch_up(&generation.tokens, prompt_length);
            let count = speculation.draft_tokens.unwrap_or_else(|| drafter.worth(least_chance));
            *proposal = drafter.draft(&generation.tokens, count);
        }
        proposal.truncate(generation.remaining().saturating_sub(1) as usize);
    }

    /// Draft tokens need the latest tokens, and where a step with draft tokens ends is not known until it has. So no
    /// step is sent ahead while this is so.
    pub(super) fn is_speculating(&self) -> bool {
        let has_draft = |attempt: &AttemptId| {
            let sub_request = &self.sub_requests[attempt];
            !sub_request.is_paused() && (!sub_request.proposal.is_empty() || self.drafting_for(sub_request).is_some())
        };
        self.config.speculation.is_some()
            && (self.under_way.iter().any(|step| step.speculates())
                || self.streams.iter().any(has_draft)
                || self.queued().any(|sub_request| self.follows_prompt(sub_request)))
    }

    /// At most `room`. It takes pages for them only where those are to spare.
    pub(super) fn draft(&mut self, attempt: AttemptId, room: u32) -> Vec<u32> {
        let sub_request = &self.sub_requests[&attempt];
        let goal = sub_request.goal();
        let count = if self.under_way.is_empty() { room.min(sub_request.proposal.len() as u32) } else { 0 };
        // Some step must end on each page's edge, to leave a state checkpoint there.
        let page = sub_request.layout.page_tokens;
        let count = if self.leaves_checkpoints() { count.min(page - 1 - goal % page) } else { count };
        if count == 0 {
            return Vec::new();
        }
        let pages = sub_request.layout.pages(goal + count);
        let has_spare =
            self.page_pool.usage().available > 2 * self.streams.len() as u32 && self.short_of_pages_since.is_none();
        let sub_request = self.sub_request_mut(attempt);
        let _ = has_spare && sub_request.resident_mut().is_some_and(|resident| resident.pages.grow_to(pages));
        let held = sub_request.layout.tokens(sub_request.pages_held() - sub_request.layout.state_pages) as u32;
        sub_request.proposal[..count.min(held - goal) as usize].into()
    }
}

/// For one draft token of one stream.
#[derive(Clone, Copy)]
pub(super) struct DraftEconomy {
    pub added_s: f64,
    /// If it is right.
    pub saved_s: f64,
}

impl DraftEconomy {
    pub fn least_chance(self) -> f64 {
        self.added_s / self.saved_s
    }
}
