//! Decides when the rank's drafter runs. It is idle where it would not pay, but for a few trials.

use super::cost::worthwhile_tokens;
use super::speculation::DraftSource;
use super::sub_request::SubRequest;
use super::{Load, PoolScheduler};
use crate::AttemptId;
use crate::protocol::Drafting;

/// The weight of the latest draft token in a stream's accuracy, and in the group's.
const LEARNING_RATES: [f32; 2] = [0.1, 0.03];
/// Trials show whether drafting has begun to pay. They take this share of a group's time, after the first few.
const TRIAL_SHARE: f64 = 0.01;
const FIRST_TRIALS: u32 = 8;
const TRIAL_TOKENS: u32 = 2;
/// What is left of a stream, until the group has seen some end.
const USUAL_OUTPUT: u32 = 256;
/// A draft model catches up by a step's time at once, or by this many tokens if that is more.
const LEAST_CATCH_UP: u32 = 64;

/// What a group has learnt of its drafter.
#[derive(Clone, Copy, Debug)]
pub(super) struct DraftRecord {
    /// New streams start from it.
    accuracy: f32,
    free_trials: u32,
    trial_credit_s: f64,
}

impl Default for DraftRecord {
    fn default() -> Self {
        Self { accuracy: 0.7, free_trials: FIRST_TRIALS, trial_credit_s: 0.0 }
    }
}

impl DraftRecord {
    pub fn note_step(&mut self, took_s: f64) {
        // So that a long quiet spell does not end in a burst of trials.
        const MOST_CREDIT_STEPS: f64 = 50.0;
        if self.trial_credit_s < MOST_CREDIT_STEPS * took_s {
            self.trial_credit_s += TRIAL_SHARE * took_s;
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Wish {
    drafting: Drafting,
    is_trial: bool,
}

impl PoolScheduler {
    fn draft_source(&self) -> Option<DraftSource> {
        self.config.speculation.map(|speculation| speculation.source).filter(|source| *source != DraftSource::Ngram)
    }

    /// Holds a stream's last draft to the tokens that really came, whether or not a step checked it.
    pub(super) fn score_draft(&mut self, attempt: AttemptId, new_tokens: usize) {
        let mut of_group = self.draft_record.accuracy;
        let SubRequest { generation, proposal, draft_accuracy, .. } = self.sub_request_mut(attempt);
        for (drafted, real) in proposal.iter().zip(&generation.tokens[generation.tokens.len() - new_tokens..]) {
            for (accuracy, rate) in
                [draft_accuracy.get_or_insert(of_group), &mut of_group].into_iter().zip(LEARNING_RATES)
            {
                *accuracy += rate * (f32::from(drafted == real) - *accuracy);
            }
            if drafted != real {
                break;
            }
        }
        self.draft_record.accuracy = of_group;
    }

    /// How many draft tokens pay for a stream, and the time that they save for each token of its output.
    fn worthwhile_draft(&self, sub_request: &SubRequest) -> (u32, f64) {
        let cost = self.cost();
        let pass_s = cost.seconds(Load::drafting(1, 0)) / self.streams.len().max(1) as f64;
        let economy = self.draft_economy(sub_request, pass_s + cost.seconds(Load::drafting(0, 1)));
        let accuracy = sub_request.draft_accuracy.unwrap_or(self.draft_record.accuracy);
        let count = worthwhile_tokens(accuracy, economy.least_chance());
        let right: f64 = (1..=count).map(|depth| f64::from(accuracy).powi(depth as i32)).sum();
        (count, (right * economy.saved_s - f64::from(count) * economy.added_s) / (1.0 + right))
    }

    /// What the drafter should do after a stream's next step.
    pub(super) fn drafting_for(&self, sub_request: &SubRequest) -> Option<Wish> {
        let source = self.draft_source()?;
        let most = sub_request.generation.remaining().checked_sub(2).filter(|most| *most > 0)?;
        let cost = self.cost();
        let lag = match source {
            DraftSource::Model => sub_request.goal() - sub_request.resident()?.followed,
            _ => 0,
        };
        let lag_s = cost.seconds(Load::drafting(0, lag));
        let (worthwhile, gain_s) = self.worthwhile_draft(sub_request);
        let left = most.min(self.stats.typical_output.unwrap_or(USUAL_OUTPUT));
        let DraftRecord { free_trials, trial_credit_s, .. } = self.draft_record;
        let can_try = trial_credit_s > lag_s || free_trials > 0 && lag <= 4 * USUAL_OUTPUT;
        let (tokens, is_trial) = match self.config.speculation?.draft_tokens {
            Some(tokens) => (tokens, false),
            None if gain_s * f64::from(left) > lag_s => (worthwhile, false),
            None if can_try => (TRIAL_TOKENS, true),
            None => return None,
        };
        let at_once = LEAST_CATCH_UP.max((self.last_step_s / cost.seconds(Load::drafting(0, 1))) as u32);
        let drafting = match lag > at_once {
            true => Drafting { until: sub_request.goal() - lag + at_once, tokens: 0 },
            false => Drafting { until: u32::MAX, tokens: tokens.min(most) },
        };
        Some(Wish { drafting, is_trial })
    }

    /// A head drafts better for having seen the prompt, and can see it only now.
    pub(super) fn follows_prompt(&self, sub_request: &SubRequest) -> bool {
        self.draft_source() == Some(DraftSource::Head)
            && !sub_request.exports()
            && sub_request.resident().is_some()
            && self.drafting_for(sub_request).is_some_and(|wish| !wish.is_trial)
    }

    /// For a sub-request's part in the next step, which ends at `end`. It also gives the drafter's rows.
    pub(super) fn plan_drafting(&mut self, attempt: AttemptId, end: u32) -> Option<(Drafting, u32)> {
        let sub_request = &self.sub_requests[&attempt];
        let is_stream = sub_request.has_output && end == sub_request.goal();
        if !self.under_way.is_empty() || !(is_stream || self.follows_prompt(sub_request)) {
            return None;
        }
        let Wish { mut drafting, is_trial } = self.drafting_for(sub_request)?;
        if end < sub_request.goal() {
            drafting.tokens = 0;
        }
        let source = self.draft_source()?;
        let resident = self.sub_request_mut(attempt).resident_mut()?;
        let from = if source == DraftSource::Head { resident.planned } else { resident.followed };
        resident.followed = drafting.until.min(end);
        let rows = resident.followed - from + drafting.tokens;
        if is_trial {
            let mut load = Load::drafting(drafting.tokens, rows);
            load += Load::draft_tokens(end, drafting.tokens);
            match self.draft_record.free_trials {
                0 => self.draft_record.trial_credit_s -= self.cost().seconds(load),
                _ => self.draft_record.free_trials -= drafting.tokens.min(1),
            }
        }
        Some((drafting, rows))
    }
}
