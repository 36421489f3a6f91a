//! Decides when speculation pays, and how many tokens to guess.

use super::leg::Leg;
use super::ngram::Guesser;
use super::{Load, Scheduler};
use crate::AttemptId;

impl Leg {
    /// A grammar's state cannot be wound back, so a leg with one never guesses.
    pub(super) fn learn_from_output(&mut self) {
        if self.guide.is_none() {
            let prompt_length = self.generation.prompt_length as usize;
            let guesser = self.guesser.get_or_insert_with(|| Guesser::new(prompt_length));
            guesser.catch_up(&self.generation.tokens, prompt_length);
        }
    }
}

impl Scheduler {
    /// A guess pays if it saves more time than it adds to the step. So there are fewer, the more streams there are.
    fn guesses_worth_making(&self, leg: &Leg) -> u32 {
        let Some(guesser) = leg.guesser.as_ref().filter(|_| !leg.is_held()) else { return 0 };
        let (cost, length) = (self.cost(), leg.generation.length());
        let added_s = cost.seconds(Load::guesses(length, 1));
        let saved_s =
            cost.seconds(Load::step()) / self.streams.len() as f64 + cost.seconds(Load::span(length..length + 1, 1));
        guesser.worth(added_s / saved_s).min(leg.generation.remaining().saturating_sub(1))
    }

    /// Guesses need the latest tokens, and where a step with guesses ends is not known until it has. So no step is sent
    /// ahead while this is so.
    pub(super) fn is_speculating(&self) -> bool {
        let has_guesses = self.under_way.iter().any(|step| step.has_guesses());
        has_guesses
            || self.config.speculates && self.streams.iter().any(|it| self.guesses_worth_making(&self.legs[it]) > 0)
    }

    /// At most `room`. It takes pages for them only where those are to spare.
    pub(super) fn guess(&mut self, attempt: AttemptId, room: u32) -> Vec<u32> {
        let leg = &self.legs[&attempt];
        let count = if self.under_way.is_empty() { self.guesses_worth_making(leg).min(room) } else { 0 };
        if count == 0 {
            return Vec::new();
        }
        let pages = leg.layout.pages(leg.goal() + count);
        let has_spare =
            self.ledger.usage().available > 2 * self.streams.len() as u32 && self.short_of_pages_since.is_none();
        let leg = self.leg_mut(attempt);
        let _ = has_spare && leg.resident_mut().is_some_and(|resident| resident.pages.grow_to(pages));
        let count = count.min(leg.layout.tokens(leg.pages_held()) as u32 - leg.goal());
        leg.guesser.as_ref().map_or(Vec::new(), |guesser| guesser.guess(&leg.generation.tokens, count))
    }
}
