//! Predicts how long a step takes, and learns from how long each one took.
//!
//! The model's arithmetic gives the proportions, two timed steps at start-up give the speed, and every later step
//! corrects the terms that had a part in it.

use std::ops::Range;

/// The proportions of a model's costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostShape {
    /// Attending to one position, as a share of one token's pass through the layers.
    pub attention: f64,
    /// One row of logits, as a share of the same.
    pub logits: f64,
    /// Reading one position's KV, as a share of reading the weights.
    pub context: f64,
    /// The vision tower's work for each of an image's tokens, and for each pair of them, as shares of a token's pass.
    pub image: [f64; 2],
    /// A pass of the drafter, as a share of one of the model.
    pub drafter: f64,
}

const STEP: usize = 0;
const TOKENS: usize = 1;
const ATTENDED: usize = 2;
const LOGITS: usize = 3;
const CONTEXT: usize = 4;
const IMAGE_TOKENS: usize = 5;
const IMAGE_PAIRS: usize = 6;
const DRAFT_PASSES: usize = 7;
const DRAFT_ROWS: usize = 8;
const TERMS: usize = 9;

/// An amount of work, term by term.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load([f64; TERMS]);

impl Load {
    /// What any step costs: mostly reading the weights.
    pub fn step() -> Self {
        let mut load = Self::default();
        load.0[STEP] = 1.0;
        load
    }

    /// Computing these positions of one sequence, with `logit_rows` of them taken as far as logits.
    pub fn span(positions: Range<u32>, logit_rows: u32) -> Self {
        let start = f64::from(positions.start);
        let end = f64::from(positions.end);
        let mut load = Self::default();
        load.0[TOKENS] = end - start;
        load.0[LOGITS] = f64::from(logit_rows);
        // A lone token's attention is bound by memory, and a chunk's by arithmetic.
        match positions.len() {
            1 => load.0[CONTEXT] = end,
            _ => load.0[ATTENDED] = (end - start) * (start + end) / 2.0,
        }
        load
    }

    /// Taking an image of this many tokens through the vision tower.
    pub fn image(tokens: usize) -> Self {
        let mut load = Self::default();
        load.0[IMAGE_TOKENS] = tokens as f64;
        load.0[IMAGE_PAIRS] = (tokens * tokens) as f64;
        load
    }

    pub fn drafting(passes: u32, rows: u32) -> Self {
        let mut load = Self::default();
        load.0[DRAFT_PASSES] = passes.into();
        load.0[DRAFT_ROWS] = rows.into();
        load
    }

    /// Draft tokens after a stream's last token, which has read their context already.
    pub fn draft_tokens(position: u32, count: u32) -> Self {
        let mut load = Self::default();
        load.0[TOKENS] = count.into();
        load.0[LOGITS] = count.into();
        load.0[ATTENDED] = f64::from(count) * f64::from(position);
        load
    }
}

impl std::ops::AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(term, added)| *term += added);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostModel {
    seconds_per_unit: [f64; TERMS],
    steps_seen: u32,
}

impl CostModel {
    /// From the time of a step of one token, and the time per token of a step that is bound by arithmetic.
    pub fn calibrated(shape: CostShape, one_token_step_s: f64, token_s: f64) -> Self {
        let step_s = (one_token_step_s - token_s).max(one_token_step_s / 2.0);
        let attended_s = token_s * shape.attention;
        let context_s = attended_s.max(step_s * shape.context);
        let [image_token_s, image_pair_s] = shape.image.map(|share| token_s * share);
        let (logits_s, pass_s, row_s) = (token_s * shape.logits, step_s * shape.drafter, token_s * shape.drafter);
        let terms = [step_s, token_s, attended_s, logits_s, context_s, image_token_s, image_pair_s, pass_s, row_s];
        Self { seconds_per_unit: terms.map(|seconds| seconds.max(1e-12)), steps_seen: 0 }
    }

    pub fn seconds(&self, load: Load) -> f64 {
        self.seconds_per_unit.iter().zip(load.0).map(|(seconds, units)| seconds * units).sum()
    }

    /// Scales each term by its share of the error. Terms stay positive, and one freak step moves them little.
    pub fn learn(&mut self, load: Load, took_s: f64) {
        const SETTLED_RATE: f64 = 0.15;
        let predicted_s = self.seconds(load);
        self.steps_seen = self.steps_seen.saturating_add(1);
        let rate = (2.0 / f64::from(self.steps_seen + 2)).max(SETTLED_RATE);
        // The error is not logarithmic, so that the mean comes out right when a few steps are very slow.
        let error = (took_s / predicted_s - 1.0).min(2.0);
        let shares: [f64; TERMS] = std::array::from_fn(|term| self.seconds_per_unit[term] * load.0[term] / predicted_s);
        let spread: f64 = shares.iter().map(|share| share * share).sum();
        for (seconds, share) in self.seconds_per_unit.iter_mut().zip(shares) {
            *seconds = (*seconds * (1.0 + rate * error * (share / spread).min(1.25))).max(1e-12);
        }
    }

    /// The furthest end within `positions` that fits in `seconds`. `scored` says that every row needs logits.
    pub fn furthest(&self, positions: Range<u32>, scored: bool, seconds: f64) -> u32 {
        let mut fits = positions.start;
        let mut too_far = positions.end + 1;
        while too_far - fits > 1 {
            let end = fits.midpoint(too_far);
            let load = Load::span(positions.start..end, if scored { end - positions.start } else { 0 });
            *(if self.seconds(load) <= seconds { &mut fits } else { &mut too_far }) = end;
        }
        fits
    }
}

/// With its known token, that is two full tiles of the CPU kernels.
pub const MAX_DRAFT_TOKENS: u32 = 11;

/// How many tokens of a draft are each right more often than `least_chance`, if each needs those before it.
pub(super) fn worthwhile_tokens(accuracy: f32, least_chance: f64) -> u32 {
    let is_worth = |count: &u32| f64::from(accuracy).powi(*count as i32) > least_chance;
    (1..=MAX_DRAFT_TOKENS).take_while(is_worth).last().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_calibration_is_learnt_away_attention_included() {
        let shape = |attention| CostShape { attention, logits: 0.25, context: 1e-4, image: [0.0; 2], drafter: 0.0 };
        let truth = CostModel::calibrated(shape(6e-4), 0.010, 0.001);
        let mut model = CostModel::calibrated(shape(2e-4), 0.030, 0.003);
        for start in (0..6).flat_map(|_| (0..4096).step_by(128)) {
            let mut load = Load::step();
            load += Load::span(start..start + 128, 0);
            model.learn(load, truth.seconds(load));
        }
        for length in [2000, 4000, 8000] {
            let ratio = model.seconds(Load::span(0..length, 1)) / truth.seconds(Load::span(0..length, 1));
            assert!((0.85..1.15).contains(&ratio), "{length} tokens: {ratio}");
        }
    }
}
