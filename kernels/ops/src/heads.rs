//! A rank's attention heads, and what is done to them before they attend.

use std::ops::Range;

/// The attention heads that one rank computes. Its `qkv` tensor holds their queries, then keys, then values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: Range<usize>,
    pub queries_per_kv: usize,
    pub size: usize,
    /// Otherwise each token sees to the end of its span.
    pub is_causal: bool,
}

impl Heads {
    /// The KV heads that these query heads read. Neighbouring ranks may share one.
    pub fn kv(&self) -> Range<usize> {
        self.query.start / self.queries_per_kv..self.query.end.div_ceil(self.queries_per_kv)
    }

    pub fn qkv_columns(&self) -> usize {
        (self.query.len() + 2 * self.kv().len()) * self.size
    }
}

/// What some models do to their heads before the rotation.
pub struct Adjustment<Vector> {
    /// It is added first, to every column of `qkv`.
    pub bias: Option<Vector>,
    /// The weights with which each query is normalised, then those for each key.
    pub norms: Option<Vector>,
    pub epsilon: f32,
}

/// Rotary position embedding.
#[derive(Clone, Debug)]
pub struct Rotation<Vector = Vec<f32>> {
    /// The angle per position for each pair of a head's dimensions.
    pub frequencies: Vector,
    /// It scales the rotated queries and keys.
    pub magnitude: f32,
}
