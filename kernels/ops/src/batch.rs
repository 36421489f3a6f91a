//! A step's tokens, and where they stand in their sequences and in the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::images::Coordinates;

/// The rows of one step, sequence after sequence.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The rows that logits are wanted for, in rising order.
    pub wanted: Vec<usize>,
    /// Before the forward pass, the first page of each pair is copied to the second.
    pub restores: Vec<(u32, u32)>,
    /// The same, after it.
    pub saves: Vec<(u32, u32)>,
    /// For its first rows. Plain attention rotates the others by their positions.
    pub coordinates: Vec<Coordinates>,
    /// What its images add to the rows, at each of the model's levels. Each ends with the last row of an image.
    pub features: Vec<Vec<f32>>,
    /// See [`crate::Model::use_adapters`].
    pub has_adapter: bool,
    /// With data-parallel attention. This rank's batch may then be empty.
    pub joint: Option<JointStep>,
}

/// The most that any rank has in a step, where each has a batch of its own.
#[derive(Clone, Copy, Debug)]
pub struct JointStep {
    pub rows: usize,
    pub span_tokens: usize,
    pub has_image: bool,
    pub has_adapter: bool,
}

impl Batch {
    /// Over all the ranks.
    pub fn largest(&self) -> JointStep {
        self.joint.unwrap_or_else(|| JointStep {
            rows: self.tokens.len(),
            span_tokens: self.spans.iter().map(|span| span.positions.len()).max().unwrap_or(0),
            has_image: !self.features.is_empty(),
            has_adapter: self.has_adapter,
        })
    }

    /// For every row.
    pub fn all_coordinates(&self) -> impl Iterator<Item = Coordinates> {
        let positions = self.spans.iter().flat_map(|span| span.positions.clone()).skip(self.coordinates.len());
        self.coordinates.iter().copied().chain(positions.map(|position| [position as u32; 3]))
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    pub positions: Range<usize>,
    /// It reaches at least to the end of the span.
    pub table: Arc<PageTable>,
    /// The first token is not known yet: it is whatever this sample of the step before picks.
    pub previous_sample: Option<usize>,
    /// See [`crate::Heads::sees_whole_images`].
    pub is_image: bool,
    /// Its last ones. They are computed, but leave a state as it was before them.
    pub draft_tokens: usize,
}

impl Span {
    pub fn new(positions: Range<usize>, table: &Arc<PageTable>) -> Self {
        Self { positions, table: Arc::clone(table), previous_sample: None, is_image: false, draft_tokens: 0 }
    }

    /// The positions that enter a state.
    pub fn kept(&self) -> Range<usize> {
        self.positions.start..self.positions.end - self.draft_tokens
    }
}

/// One sequence's pages. It only ever grows, so a device that keeps a copy needs to be sent only its new end.
#[derive(Clone, Debug)]
pub struct PageTable {
    id: u64,
    state_pages: usize,
    entries: Vec<u32>,
}

impl PageTable {
    /// See [`crate::CacheShape::state_pages`].
    pub fn new(state: impl IntoIterator<Item = u32>, pages: impl IntoIterator<Item = u32>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut entries = Vec::from_iter(state);
        let state_pages = entries.len();
        entries.extend(pages);
        Arc::new(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), state_pages, entries })
    }

    pub fn extend(self: &mut Arc<Self>, pages: impl IntoIterator<Item = u32>) {
        Arc::make_mut(self).entries.extend(pages);
    }

    /// No other sequence in this process has it.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn state(&self) -> &[u32] {
        &self.entries[..self.state_pages]
    }

    /// From position 0 on.
    pub fn pages(&self) -> &[u32] {
        &self.entries[self.state_pages..]
    }

    /// The state, and then the pages.
    pub fn entries(&self) -> &[u32] {
        &self.entries
    }
}
