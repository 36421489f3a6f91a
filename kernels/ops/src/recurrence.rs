//! Layers that keep a state of a fixed size: Gated DeltaNet and Mamba-2.
//!
//! Each head's state is a matrix of keys by values, in f32. It takes in one token at a time, so it is the same wherever
//! steps end. The usual chunked form would round differently in a prompt than in decoding.

use std::ops::Range;

use crate::{Backend, CacheGroup, Precision, Retention, Ring};

/// The epsilon of the delta rule's norm of queries and keys.
pub const UNIT_EPSILON: f32 = 1e-6;

/// The heads of a group share a query and a key, which Mamba calls C and B.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecurrentHeads {
    /// This rank's: all that are in its cache heads.
    pub groups: Range<usize>,
    pub groups_per_cache_head: usize,
    pub heads_per_group: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The tokens that the convolution reads.
    pub taps: usize,
}

impl RecurrentHeads {
    pub fn group_values(&self) -> usize {
        self.heads_per_group * self.value_size
    }

    /// What a group convolves: its query, its key and its values.
    pub fn group_channels(&self) -> usize {
        2 * self.key_size + self.group_values()
    }

    /// For [`Recurrence::recent`] and [`Recurrence::states`].
    pub fn cache_groups(&self) -> [CacheGroup; 2] {
        let state = |rows, size| CacheGroup {
            keeps: Retention::State { rows: self.groups_per_cache_head * rows },
            size,
            precision: Precision::F32,
        };
        [state(self.taps - 1, self.group_channels()), state(self.heads_per_group, self.key_size * self.value_size)]
    }
}

/// Where each part starts in a row that has every rank's heads.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentColumns {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub gates: usize,
    /// One for each head. Its time step is the softplus of this and a bias.
    pub steps: usize,
}

/// How a state takes in a token, once it has decayed by `exp(rate * step)`.
pub enum Rule<Vector> {
    /// What it recalls for the key moves toward the value, by the sigmoid of the head's column from `strengths` on.
    /// Queries and keys have unit length. Each head's result is normalised, and then gated.
    Delta { strengths: usize },
    /// It adds the value, times the step. The result also has the value, times the head's `skips`. It is gated, and
    /// then each group's is normalised.
    StateSpace { skips: Vector, step_limits: [f32; 2] },
}

/// One layer, on one rank. Its vectors are for that rank's groups.
pub struct Recurrence<Vector> {
    pub heads: RecurrentHeads,
    pub columns: RecurrentColumns,
    pub rule: Rule<Vector>,
    /// For each group: a row of channels for each tap, the oldest token's first, and then a row of biases.
    pub convolution: Vector,
    /// For each head. They are negative.
    pub rates: Vector,
    pub step_biases: Vector,
    /// For each value.
    pub norm_weights: Vector,
    pub epsilon: f32,
    /// For each group, its last `taps - 1` tokens' channels.
    pub recent: Ring,
    pub states: Ring,
}

/// What [`RecurrentLayers::recur`] works in. Both are [`crate::Use::Exact`].
pub struct RecurrentScratch<'a, Tensor> {
    /// As wide as this rank's groups' channels.
    pub convolved: &'a mut Tensor,
    /// As wide as their values.
    pub scanned: &'a mut Tensor,
}

pub trait RecurrentLayers: Backend {
    /// Convolves, scans and gates. Each of this rank's heads' results goes to its own columns of `out`.
    fn recur(
        &self,
        projected: &Self::Tensor,
        layer: &Recurrence<Self::Vector>,
        step: &Self::Step,
        scratch: RecurrentScratch<Self::Tensor>,
        out: &mut Self::Tensor,
    );
}
