//! All that a step's launches depend on. A small step is padded to a bucket, so that few graphs cover every such step.

use bulkhead_ops::{Batch, Heads};

use crate::recorder::Recorder;
use crate::variants::{AttentionBlock, AttentionCase, AttentionLoad, Case, MAX_BUCKET_ROWS, StepSize, Variant};

const BUCKET_ROWS: [usize; 15] = [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256, 384, MAX_BUCKET_ROWS];
/// A span this short is a stream's token and its drafts, or the end of a prompt that was cached.
pub const SHORT_SPAN_TOKENS: usize = 16;

/// A model has at most this many kinds of plain attention: with a window, and without.
pub const HEAD_KINDS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    /// Every span is short.
    pub is_narrow: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// These three include any padding.
    pub(crate) rows: usize,
    pub(crate) wanted: usize,
    pub(crate) spans: usize,
    /// No rank has more rows, and all have the same number here.
    pub(crate) capacity: usize,
    /// Other ranks have rows of their own.
    pub(crate) is_joint: bool,
    pub(crate) is_narrow: bool,
    /// No context is longer.
    pub(crate) longest: usize,
    /// For each kind of heads that there is.
    pub(crate) attention: [Option<AttentionBlock>; HEAD_KINDS],
    /// How many of [`Batch::features`] it has, and the values in each.
    pub(crate) features: (usize, usize),
    /// Attention's, unless the step is a bucket.
    pub(crate) items: Option<[usize; HEAD_KINDS]>,
}

impl bulkhead_ops::Step for Step {
    fn wants_logits(&self) -> bool {
        self.wanted > 0 || self.is_joint
    }

    fn rows(&self) -> usize {
        self.rows
    }
}

impl Bucket {
    pub fn all(max_rows: usize) -> Vec<Self> {
        let mut sizes = Vec::from(BUCKET_ROWS.map(|rows| rows.min(max_rows)));
        sizes.dedup();
        let both = sizes.into_iter().flat_map(|rows| [true, false].map(|is_narrow| Self { rows, is_narrow }));
        both.filter(|bucket| bucket.is_narrow || bucket.rows > SHORT_SPAN_TOKENS).collect()
    }

    /// `None` for a step that is larger than any, or that has an image or an adapter. NCCL needs every rank to take the same.
    pub fn of(batch: &Batch, max_rows: usize) -> Option<Self> {
        let largest = batch.largest();
        let rows = BUCKET_ROWS.into_iter().find(|rows| largest.rows <= *rows)?.min(max_rows);
        (!largest.has_image && !largest.has_adapter).then(|| Self { rows, is_narrow: is_narrow(batch) })
    }
}

pub fn is_narrow(batch: &Batch) -> bool {
    batch.largest().span_tokens <= SHORT_SPAN_TOKENS
}

pub fn attention_block(recorder: &Recorder, heads: &Heads, rows: usize, is_narrow: bool) -> AttentionBlock {
    let load = match StepSize::of(rows) {
        _ if !is_narrow => AttentionLoad::Prompts,
        StepSize::Small => AttentionLoad::FewStreams,
        _ => AttentionLoad::ManyStreams,
    };
    let case = AttentionCase::new(heads, load, recorder.is_kv_fp8);
    match recorder.variants(Case::Attention(case)) {
        [Variant::Attention(fastest), ..] => *fastest,
        _ => AttentionBlock::plain(heads.size),
    }
}
