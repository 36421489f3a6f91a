//! Divides a model among a group's ranks.
//!
//! A matrix is whole on a rank, or divided by output feature with the results gathered. No sum crosses ranks, so the
//! bits are the same for any layout.

use std::ops::Range;

use bulkhead_core::{Parallelism, Split};
use bulkhead_ops::{COLUMN_UNIT, Place};

/// One rank of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub parallelism: Parallelism,
}

impl Shard {
    pub const ALONE: Self = Self { rank: 0, parallelism: Parallelism::ALONE };

    pub fn all(parallelism: Parallelism) -> impl Iterator<Item = Self> + Clone {
        (0..parallelism.ranks()).map(move |rank| Self { rank, parallelism })
    }

    /// Within its stage.
    pub fn place(self) -> Place {
        let Parallelism { tp, split, .. } = self.parallelism;
        Place { rank: self.rank % tp, ranks: tp, attends_alone: split == Split::Requests }
    }

    pub fn stage(self) -> usize {
        self.parallelism.stage_of(self.rank)
    }

    pub fn is_first_stage(self) -> bool {
        self.stage() == 0
    }

    pub fn is_last_stage(self) -> bool {
        self.parallelism.samples(self.rank)
    }

    /// The same share of every layer.
    pub fn of_all_layers(self) -> Self {
        Self { rank: self.place().rank, parallelism: Parallelism { pp: 1, ..self.parallelism } }
    }

    /// Those of its stage that have the same rows, with itself.
    fn peers(self) -> impl Iterator<Item = Self> {
        let Place { rank, ranks, .. } = self.place().tensor_parallel();
        (self.rank - rank..).take(ranks).map(move |rank| Self { rank, ..self })
    }

    /// `None` if it has a share of each.
    pub(crate) fn whole_experts(self, count: usize) -> Option<Range<usize>> {
        (self.parallelism.split != Split::Tensors).then(|| self.place().share(count))
    }

    /// This rank's part of `count` things, which tensor parallelism divides.
    pub(crate) fn share(self, count: usize) -> Range<usize> {
        self.place().tensor_parallel().share(count)
    }

    pub(crate) fn columns(self, count: usize) -> Range<usize> {
        let units = self.share(count.div_ceil(COLUMN_UNIT));
        units.start * COLUMN_UNIT..(units.end * COLUMN_UNIT).min(count)
    }

    /// `edges` lists each layer at which a stage may start, and then the number of layers.
    pub(crate) fn layers(self, edges: &[usize]) -> Range<usize> {
        let (stages, last) = (self.parallelism.pp, edges.len() - 1);
        let mut own = 0..0;
        for stage in 1..=self.stage() + 1 {
            let distance = |edge: &usize| (edges[*edge] * stages).abs_diff(edges[last] * stage);
            let nearest = (own.end + 1..=last + stage - stages).min_by_key(distance);
            own = own.end..nearest.expect("`check_parallelism` leaves an edge for each stage");
        }
        edges[own.start]..edges[own.end]
    }
}

/// Every rank's columns of one tensor.
pub(crate) struct Shares {
    pub all: Vec<Range<usize>>,
    rank: usize,
}

impl Shares {
    pub fn new(shard: Shard, columns_of: impl Fn(Shard) -> Range<usize>) -> Self {
        Self { all: shard.peers().map(columns_of).collect(), rank: shard.place().tensor_parallel().rank }
    }

    pub fn even(shard: Shard, columns: usize) -> Self {
        Self::new(shard, |shard| shard.columns(columns))
    }

    /// Of the whole tensor.
    pub fn width(&self) -> usize {
        self.all[self.all.len() - 1].end
    }

    pub fn own(&self) -> Range<usize> {
        self.all[self.rank].clone()
    }
}
