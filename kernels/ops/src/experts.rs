//! How a row's scores choose its experts and weigh them.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertCounts {
    /// They have the first of a row's scores.
    pub routed: usize,
    /// Of those, for each token.
    pub chosen: usize,
    /// One more expert follows them, and is every row's first choice. If the row has a score beyond the routed ones',
    /// the sigmoid of the last is its weight, and otherwise that is 1.
    pub has_shared: bool,
    /// With expert parallelism, the width of their rows. Each rank then has its [`crate::Place::share`] of the routed
    /// experts whole, and none is shared.
    pub whole_width: Option<usize>,
}

impl ExpertCounts {
    pub fn all(self) -> usize {
        self.routed + usize::from(self.has_shared)
    }

    pub fn per_token(self) -> usize {
        self.chosen + usize::from(self.has_shared)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Routing<Vector> {
    /// The best, by the softmax of the scores.
    Softmax { weights_sum_to_one: bool },
    /// Each score is a weight by itself, which is multiplied by `factor` in the end.
    Separate { affinity: Affinity, choice: Choice<Vector>, weights_sum_to_one: bool, factor: f32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    Sigmoid,
    RootOfSoftplus,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Choice<Vector> {
    /// The best, once the biases are added.
    Biased { biases: Vector, groups: ExpertGroups },
    /// Those that the table lists for the row's token. It has each token's, one after another.
    ByToken(Vector),
}

/// The experts are in equal groups, and a row chooses only among the groups whose two best add up to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub chosen: usize,
}

impl ExpertGroups {
    pub const MAX: usize = 32;
    pub const ONE: Self = Self { count: 1, chosen: 1 };
}

/// What the rows that go into [`crate::Backend::linear_by_expert`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertRows {
    /// One for each token, which goes to each of its experts.
    Tokens,
    /// One for each choice of an expert, as that operation writes them.
    Grouped,
}

/// The results of a shared expert that is not among the others. A row's weigh the sigmoid of its last score.
pub struct GatedResults<'a, Tensor> {
    pub results: &'a Tensor,
    pub scores: &'a Tensor,
}
