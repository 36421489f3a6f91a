//! Attention over a sliding window and compressed entries, with one head that is both key and value.
//!
//! Its rotation turns neighbouring pairs, at the end of a head.

use std::io;

use crate::{Backend, Entries, Ring, Rotation};

pub enum HeadNorm<'a, Vector> {
    None,
    Plain { epsilon: f32 },
    Weighted { weights: &'a Vector, epsilon: f32 },
}

/// Makes an entry of every few tokens: for each dimension, their mean under a softmax of their gates.
pub struct Compressor<Vector> {
    pub entries: Entries,
    /// For each entry that is under way: the largest gate, the total weight and the weighted sum so far. With two of
    /// them, an entry also takes in the tokens of the one before, by the first half of their candidates.
    pub tails: Ring,
    /// It is added to the gates, and has a row for each of an entry's own tokens.
    pub position_bias: Vector,
    pub norm: Vector,
    pub epsilon: f32,
}

/// What a layer's queries attend to.
pub struct Context<'a, B: CompressedAttention + ?Sized> {
    /// This step's own rows, which then go into the window.
    pub latest: &'a B::Tensor,
    pub window: Ring,
    pub entries: Option<Entries>,
    /// Without one, every entry is read.
    pub selection: Option<&'a B::Selection>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: &'a B::Vector,
}

pub trait CompressedAttention: Backend {
    /// A step, as these operations read it.
    type Located;
    /// Some entries for each row.
    type Selection;

    fn selection(&self, most: usize) -> io::Result<Self::Selection>;

    fn locate(&self, step: &Self::Step) -> Self::Located;

    /// Normalises and rotates each head of this size.
    fn rotate_heads(
        &self,
        x: &Self::Tensor,
        heads: (usize, HeadNorm<Self::Vector>),
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
        out: &mut Self::Tensor,
    );

    /// Writes each entry that the step completes, and the tails. A row of `candidates` has its values, then its gates.
    fn compress(
        &self,
        candidates: &Self::Tensor,
        compressor: &Compressor<Self::Vector>,
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
    );

    /// Picks the entries whose `keys` score best, with ties going to the earlier. A score is the sum, by `weights`, of
    /// the heads' products that are positive.
    fn select_entries(
        &self,
        queries: &Self::Tensor,
        weights: &Self::Tensor,
        keys: Entries,
        batch: &Self::Located,
        selection: &mut Self::Selection,
    );

    /// Each head's result is rotated back.
    fn attend_compressed(
        &self,
        queries: &Self::Tensor,
        context: Context<Self>,
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
        out: &mut Self::Tensor,
    );
}
