//! The router's guess at which prefixes a group has cached: those that it was last sent.
//!
//! It is only a hint. A wrong one costs a recompute, so digests will do, and groups need report nothing.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::kv::CacheLayout;
use crate::{Generation, PAGE_TOKENS};

/// A digest for each whole page of a request's tokens, which covers all before it.
#[derive(Debug, Default)]
pub(super) struct Digests {
    pages: Vec<u64>,
    tokens: u32,
}

impl Digests {
    pub fn of(generation: &Generation) -> Self {
        let mut hasher = DefaultHasher::new();
        generation.salt.hash(&mut hasher);
        let digest = |labels| {
            Iterator::for_each(labels, |label: [u32; _]| label.hash(&mut hasher));
            hasher.finish()
        };
        let pages = generation.prefix(generation.length()).pages(PAGE_TOKENS).map(digest).collect();
        Self { pages, tokens: generation.length() }
    }

    /// What stands for a state checkpoint after this many tokens.
    fn checkpoint(&self, tokens: u32) -> Option<u64> {
        Some(!self.pages[(tokens / PAGE_TOKENS).checked_sub(1)? as usize])
    }
}

/// Two generations of digests. When the younger is full the older is dropped, which is nearly least-recently-used.
#[derive(Debug)]
pub(super) struct Hints {
    generations: [HashSet<u64>; 2],
    each_holds: usize,
}

impl Hints {
    /// It remembers between two thirds and four thirds of this many pages.
    pub fn new(pages: usize) -> Self {
        Self { generations: Default::default(), each_holds: pages * 2 / 3 }
    }

    pub fn record(&mut self, digests: &Digests, layout: CacheLayout) {
        let checkpoint = layout.has_state().then(|| digests.checkpoint(layout.handed(digests.tokens, &[]))).flatten();
        let [younger, older] = &mut self.generations;
        for digest in digests.pages.iter().chain(&checkpoint).take(self.each_holds) {
            if younger.len() == self.each_holds && !younger.contains(digest) {
                std::mem::swap(younger, older);
                younger.clear();
            }
            younger.insert(*digest);
        }
    }

    /// In tokens.
    pub fn overlap(&self, digests: &Digests) -> u32 {
        // Most groups of a large cluster have none of it.
        let first = digests.pages.first().filter(|first| self.knows(first));
        first.map_or(0, |_| digests.pages.partition_point(|digest| self.knows(digest)) as u32 * PAGE_TOKENS)
    }

    /// As much of the overlap as is sure to be of use: with a state, that is up to where an earlier request ended.
    pub fn resumable(&self, digests: &Digests, layout: CacheLayout) -> u32 {
        let overlap = self.overlap(digests);
        let mut edges = (1..=overlap / layout.page_tokens).map(|pages| pages * layout.page_tokens);
        let has_checkpoint =
            |tokens: &u32| digests.checkpoint(*tokens).is_some_and(|checkpoint| self.knows(&checkpoint));
        if layout.has_state() { edges.rfind(has_checkpoint).unwrap_or(0) } else { overlap }
    }

    fn knows(&self, digest: &u64) -> bool {
        self.generations.iter().any(|generation| generation.contains(digest))
    }

    pub fn clear(&mut self) {
        self.generations = Default::default();
    }
}

/// Measures how much of the traffic a far larger cache would have had. It keeps one digest in [`Self::STRIDE`].
#[derive(Debug)]
pub(super) struct Repeats(Hints);

impl Default for Repeats {
    /// Some 32 million tokens, in 4 MB.
    fn default() -> Self {
        Self(Hints::new(1 << 18))
    }
}

impl Repeats {
    const STRIDE: usize = 8;

    pub fn count(&mut self, digests: &Digests) -> u32 {
        let pages = digests.pages.iter().copied().skip(Self::STRIDE - 1).step_by(Self::STRIDE).collect();
        let sparse = Digests { pages, ..*digests };
        let tokens = self.0.overlap(&sparse) * Self::STRIDE as u32;
        self.0.record(&sparse, CacheLayout::PLAIN);
        tokens
    }
}
