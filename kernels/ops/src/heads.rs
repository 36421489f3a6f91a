//! A rank's attention heads, and what is done to them before and after they attend.

use std::ops::Range;

use crate::cache::Region;
use crate::images::Axes;

/// The attention heads that one rank computes. Its `qkv` tensor holds queries, then keys, values and any gates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: Range<usize>,
    pub queries_per_kv: usize,
    /// See [`crate::CacheShape::heads`].
    pub kv_per_cache_head: usize,
    pub size: usize,
    pub mask: Mask,
    pub norms: HeadNorms,
    /// Each result is multiplied by the sigmoid of its gate.
    pub is_gated: bool,
    /// In a span that is an image, each token sees to the end of the span.
    pub sees_whole_images: bool,
}

/// What a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Causal,
    /// This many tokens, of which it is the last.
    Window(usize),
    /// All to the end of its span.
    Bidirectional,
}

/// What is normalised before the rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNorms {
    None,
    /// The weights are those for any query, and then those for any key. A value's norm has none.
    EachHead {
        values_too: bool,
    },
    /// The queries together, and the keys together. So `qkv` holds every rank's heads, and there is a weight for each
    /// of its queries' and keys' columns.
    AcrossHeads {
        query_heads: usize,
    },
}

/// Where a rank's first head of each kind is in `qkv`.
#[derive(Clone, Copy, Debug)]
pub struct QkvColumns {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub gates: usize,
    pub width: usize,
}

impl Heads {
    pub fn plain(query: Range<usize>, queries_per_kv: usize, size: usize) -> Self {
        Self {
            query,
            queries_per_kv,
            kv_per_cache_head: 1,
            size,
            mask: Mask::Causal,
            norms: HeadNorms::None,
            is_gated: false,
            sees_whole_images: false,
        }
    }

    /// Those that hold what these query heads read. Neighbouring ranks may share one.
    pub fn cache_heads(&self) -> Range<usize> {
        let queries = self.queries_per_kv * self.kv_per_cache_head;
        self.query.start / queries..self.query.end.div_ceil(queries)
    }

    /// The KV heads that this rank writes: all that are in its cache heads.
    pub fn kv(&self) -> Range<usize> {
        let cache_heads = self.cache_heads();
        cache_heads.start * self.kv_per_cache_head..cache_heads.end * self.kv_per_cache_head
    }

    pub fn window(&self) -> Option<usize> {
        if let Mask::Window(tokens) = self.mask { Some(tokens) } else { None }
    }

    /// The first position that the token at this one sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window().map_or(0, |tokens| (position + 1).saturating_sub(tokens))
    }

    /// The heads that `qkv` holds.
    pub fn held(&self) -> Self {
        match self.norms {
            HeadNorms::AcrossHeads { query_heads } => Self { query: 0..query_heads, ..*self },
            _ => self.clone(),
        }
    }

    pub fn columns(&self) -> QkvColumns {
        let held = self.held();
        let [queries, kv] = [held.query.len(), held.kv().len()];
        let first_query = self.query.start - held.query.start;
        let first_kv = self.kv().start - held.kv().start;
        QkvColumns {
            queries: first_query * self.size,
            keys: (queries + first_kv) * self.size,
            values: (queries + kv + first_kv) * self.size,
            gates: (queries + 2 * kv + first_query) * self.size,
            width: (queries + 2 * kv + if self.is_gated { queries } else { 0 }) * self.size,
        }
    }
}

/// One layer of plain attention, on one rank.
pub struct AttentionLayer<Vector> {
    pub heads: Heads,
    /// Where [`crate::CacheGroup::attention`] was put.
    pub cache: Region,
    /// See [`HeadNorms`].
    pub norm_weights: Option<Vector>,
    pub epsilon: f32,
    /// For each of this rank's query heads, a score that takes its share of the softmax and has no value.
    pub sinks: Option<Vector>,
}

impl<Vector> AttentionLayer<Vector> {
    pub fn plain(heads: Heads, cache: Region) -> Self {
        Self { heads, cache, norm_weights: None, epsilon: 0.0, sinks: None }
    }
}

/// Rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation<Vector = Vec<f32>> {
    /// The angle per position for each pair of dimensions that turns. In plain attention, `n` pairs are a head's first
    /// `n` dimensions with its next `n`.
    pub frequencies: Vector,
    /// It scales what is rotated.
    pub magnitude: f32,
    pub axes: Axes,
}

impl Rotation {
    pub const NONE: Self = Self { frequencies: Vec::new(), magnitude: 1.0, axes: Axes::NONE };
}
