//! Divides a model among a group's ranks.
//!
//! Every matrix is divided by output feature, and the results are gathered. No sum crosses ranks, so the bits are
//! the same for any number of them.

use std::ops::Range;

use bulkhead_ops::COLUMN_UNIT;

/// One rank of how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    pub const ALONE: Self = Self { rank: 0, ranks: 1 };

    pub fn all(ranks: usize) -> impl Iterator<Item = Self> + Clone {
        (0..ranks).map(move |rank| Self { rank, ranks })
    }

    /// This rank's part of `count` things, divided as evenly as they can be.
    pub(crate) fn share(self, count: usize) -> Range<usize> {
        self.rank * count / self.ranks..(self.rank + 1) * count / self.ranks
    }

    pub(crate) fn columns(self, count: usize) -> Range<usize> {
        let units = self.share(count.div_ceil(COLUMN_UNIT));
        units.start * COLUMN_UNIT..(units.end * COLUMN_UNIT).min(count)
    }
}

/// Every rank's columns of one tensor.
pub(crate) struct Shares {
    pub all: Vec<Range<usize>>,
    rank: usize,
}

impl Shares {
    pub fn new(shard: Shard, columns_of: impl Fn(Shard) -> Range<usize>) -> Self {
        Self { all: Shard::all(shard.ranks).map(columns_of).collect(), rank: shard.rank }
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
