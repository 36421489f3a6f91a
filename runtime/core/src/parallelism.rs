//! How a group's work is divided among its ranks.

use serde::{Deserialize, Serialize};

/// Ranks are numbered stage after stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Parallelism {
    /// The ranks in each stage.
    pub tp: usize,
    /// The stages, each of which has some of the layers.
    pub pp: usize,
    pub split: Split,
}

/// How the ranks of a stage divide its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Split {
    /// Each has a share of every matrix.
    Tensors,
    /// The same, but each expert is whole on one rank.
    Experts,
    /// Each expert is whole on one rank, and each rank has all the rest, for requests of its own.
    Requests,
}

impl Parallelism {
    pub const ALONE: Self = Self::tensors(1);

    pub const fn tensors(tp: usize) -> Self {
        Self { tp, pp: 1, split: Split::Tensors }
    }

    pub fn ranks(self) -> usize {
        self.tp * self.pp
    }

    /// A request's KV is all in one page pool.
    pub fn pools(self) -> usize {
        if self.split == Split::Requests { self.tp } else { 1 }
    }

    pub fn pool_of(self, rank: usize) -> usize {
        rank % self.pools()
    }

    pub fn stage_of(self, rank: usize) -> usize {
        rank / self.tp
    }

    /// Those that hold a part of each of a pool's pages.
    pub fn ranks_of(self, pool: usize) -> impl Iterator<Item = usize> + Clone {
        (pool..self.ranks()).step_by(self.pools())
    }

    pub fn samples(self, rank: usize) -> bool {
        self.stage_of(rank) + 1 == self.pp
    }

    /// Whether it is the one that reports a pool's tokens, and drafts for it.
    pub fn reports(self, rank: usize) -> bool {
        self.samples(rank) && rank % self.tp < self.pools()
    }
}

impl std::fmt::Display for Parallelism {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let stages = if self.pp > 1 { format!(", pp {}", self.pp) } else { String::new() };
        let split = match self.split {
            Split::Tensors => "",
            Split::Experts => ", expert_parallel",
            Split::Requests => ", data_parallel_attention",
        };
        write!(out, "tp {}{stages}{split}", self.tp)
    }
}
