//! How the ranks of a group exchange data. Collectives only move bytes: every sum is local, so its order is fixed.

use std::ops::Range;

/// With fewer samples, a second collective for the results would cost more than gathering their logits everywhere.
const LEAST_SHARED_SAMPLES: usize = 4;

/// A rank among those that run the same layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
    /// Data-parallel attention: it has rows of its own, and shares only the experts.
    pub attends_alone: bool,
}

impl Place {
    pub const ALONE: Self = Self { rank: 0, ranks: 1, attends_alone: false };

    /// Among those that have the same rows.
    pub fn tensor_parallel(self) -> Self {
        if self.attends_alone { Self::ALONE } else { self }
    }

    /// The ranks that each bring rows of their own to the experts.
    pub fn senders(self) -> usize {
        if self.attends_alone { self.ranks } else { 1 }
    }

    /// This rank's part of `count` things, divided as evenly as they can be.
    pub fn share(self, count: usize) -> Range<usize> {
        self.rank * count / self.ranks..(self.rank + 1) * count / self.ranks
    }

    /// The rank whose share of `count` things has this one.
    pub fn holder(self, thing: usize, count: usize) -> usize {
        ((thing + 1) * self.ranks - 1) / count
    }

    /// How many of these samples each rank makes, or `None` if each makes all. The last ranks may have fewer.
    pub fn samples_each(self, samples: usize) -> Option<usize> {
        let ranks = self.tensor_parallel().ranks;
        (ranks > 1 && samples >= LEAST_SHARED_SAMPLES).then(|| samples.div_ceil(ranks))
    }

    pub fn own_samples(self, samples: usize) -> Range<usize> {
        let edge = |rank: usize, each: usize| samples.min(rank * each);
        self.samples_each(samples).map_or(0..samples, |each| edge(self.rank, each)..edge(self.rank + 1, each))
    }
}

/// The group's epoch ended while a step was under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the step was aborted because its epoch ended")]
pub struct Aborted;

/// One rank's end of a group's communicator, for one epoch.
pub trait Collective: Send {
    /// Sends `mine` to every other rank and fills `parts[r]` with what rank `r` sent. The caller sizes each part
    /// beforehand, and its own is left alone. It returns as soon as the epoch ends, whatever the peers do.
    fn all_gather(&mut self, mine: &[u8], parts: &mut [Vec<u8>]) -> Result<(), Aborted>;

    /// Sends `parts[r]` to rank `r`, and replaces it with what that rank sent, of whatever length.
    fn all_to_all(&mut self, parts: &mut [Vec<u8>]) -> Result<(), Aborted>;

    /// For a device with collectives of its own: calls `is_over` until it is true, or until the epoch ends.
    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted>;
}

/// The communicator of a group of one.
pub struct Alone;

impl Collective for Alone {
    fn all_gather(&mut self, _: &[u8], _: &mut [Vec<u8>]) -> Result<(), Aborted> {
        Ok(())
    }

    fn all_to_all(&mut self, _: &mut [Vec<u8>]) -> Result<(), Aborted> {
        Ok(())
    }

    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted> {
        while !is_over() {}
        Ok(())
    }
}
