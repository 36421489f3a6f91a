//! All that a step's launches depend on. A small step is padded to a bucket, so that few graphs cover every such step.

use bulkhead_ops::{Batch, Heads};

use crate::recorder::Recorder;
use crate::variants::{AttentionBlock, AttentionCase, AttentionLoad, Case, MAX_BUCKET_ROWS, StepSize, Variant};

const BUCKET_ROWS: [usize; 15] = [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256, 384, MAX_BUCKET_ROWS];
/// A span this short is a stream's token and its drafts, or the end of a prompt that was cached.
pub const SHORT_SPAN_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    /// Every span is short.
    pub is_narrow: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Both include any padding.
    pub(crate) rows: usize,
    pub(crate) wanted: usize,
    /// No context is longer.
    pub(crate) longest: usize,
    /// `None` for a model with no plain attention.
    pub(crate) attention: Option<AttentionBlock>,
    /// Attention's, unless the step is a bucket.
    pub(crate) items: Option<usize>,
}

impl bulkhead_ops::Step for Step {
    fn wants_logits(&self) -> bool {
        self.wanted > 0
    }
}

impl Bucket {
    pub fn all(max_rows: usize) -> Vec<Self> {
        let mut sizes = Vec::from(BUCKET_ROWS.map(|rows| rows.min(max_rows)));
        sizes.dedup();
        let both = sizes.into_iter().flat_map(|rows| [true, false].map(|is_narrow| Self { rows, is_narrow }));
        both.filter(|bucket| bucket.is_narrow || bucket.rows > SHORT_SPAN_TOKENS).collect()
    }

    /// `None` for a step that is larger than any.
    pub fn of(batch: &Batch, max_rows: usize) -> Option<Self> {
        let rows = BUCKET_ROWS.into_iter().find(|rows| batch.tokens.len() <= *rows)?.min(max_rows);
        Some(Self { rows, is_narrow: is_narrow(batch) })
    }
}

pub fn is_narrow(batch: &Batch) -> bool {
    batch.spans.iter().all(|span| span.positions.len() <= SHORT_SPAN_TOKENS)
}

pub fn attention_block(recorder: &Recorder, heads: &Heads, rows: usize, is_narrow: bool) -> AttentionBlock {
    let load = match StepSize::of(rows) {
        _ if !is_narrow => AttentionLoad::Prompts,
        StepSize::Small => AttentionLoad::FewStreams,
        _ => AttentionLoad::ManyStreams,
    };
    let case = AttentionCase { head_size: heads.size, queries: heads.query.len(), kv_heads: heads.kv().len(), load };
    match recorder.variants(Case::Attention(case)) {
        [Variant::Attention(fastest), ..] => *fastest,
        _ => AttentionBlock::plain(heads.size),
    }
}
