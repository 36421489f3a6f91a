//! What a head that drafts tokens needs, to take hidden states from a model on another back end of the same device.

use std::ops::Range;

use crate::Backend;

/// The hidden states for the rows of a head's next step.
pub enum HeadInput<'a, Tensor> {
    /// Some rows of the model's, whose step has been collected.
    Model { states: &'a Tensor, rows: &'a [u32] },
    /// The first few wanted rows of its own last step.
    Own { rows: usize },
    /// For a head that drafts blocks: the next samples are of these wanted rows of its last step, each after its token.
    /// No forward pass comes before them.
    InBlock { rows: &'a [u32], tokens: &'a [u32] },
}

pub trait DraftHeads: Backend {
    /// It waits for all that is queued. It may be called twice in one [`crate::Model::follow`].
    fn gather_rows(&self, x: &Self::Tensor, rows: &[u32], out: &mut Self::Tensor);

    /// Takes what is in `x` already as a row for each of the step's tokens.
    fn fit_to_step(&self, step: &Self::Step, x: &mut Self::Tensor);

    /// Copies some of `x`, which is [`crate::Use::Exact`], to the columns of `out` from `first` on.
    fn copy_columns(&self, x: &Self::Tensor, columns: Range<usize>, first: usize, out: &mut Self::Tensor);

    /// Gives `out` the rows of `x` but for draft tokens'. Both are [`crate::Use::Exact`].
    fn copy_kept_rows(&self, x: &Self::Tensor, step: &Self::Step, out: &mut Self::Tensor);

    /// Each token gets the column of `x` that `sources` gives for it, or no chance at all if that is negative.
    fn spread_logits(&self, x: &Self::Tensor, sources: &Self::Vector, out: &mut Self::Tensor);
}

/// The logit of a token that has no chance. It is finite, so that no penalty makes a NaN of it.
pub const NO_CHANCE: f32 = -1e30;
