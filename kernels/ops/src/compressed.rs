//! Attention with one head that is both key and value: over a sliding window, compressed entries or latents.
//!
//! The pairs that it rotates are kept as neighbours, at the end of a head.

use std::io;
use std::ops::Range;

use crate::{Backend, Entries, Ring, Rotation, Span};

pub enum HeadNorm<'a, Vector> {
    None,
    Plain { epsilon: f32 },
    Weighted { weights: &'a Vector, epsilon: f32 },
}

/// Where a checkpoint has the pairs that are rotated. They are moved as they are turned, in queries and keys alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pairing {
    pub is_at_start: bool,
    /// Of `n` pairs, each is a dimension with the one `n` further on.
    pub is_by_halves: bool,
}

impl Pairing {
    /// The dimensions that a head's `pair`th two come from, where `rotated` pairs turn.
    pub fn sources(self, pair: usize, size: usize, rotated: usize) -> [usize; 2] {
        let kept = size / 2 - rotated;
        let (first_kept, first_turned) = if self.is_at_start { (2 * rotated, 0) } else { (0, 2 * kept) };
        match pair.checked_sub(kept) {
            None => [first_kept + 2 * pair, first_kept + 2 * pair + 1],
            Some(pair) if self.is_by_halves => [first_turned + pair, first_turned + pair + rotated],
            Some(pair) => [first_turned + 2 * pair, first_turned + 2 * pair + 1],
        }
    }
}

pub struct HeadPreparation<'a, Vector> {
    pub size: usize,
    /// It comes after the pairs are moved.
    pub norm: HeadNorm<'a, Vector>,
    pub pairing: Pairing,
}

/// Some columns of a row, of which the first are normalised.
pub struct Latent<Vector> {
    pub columns: Range<usize>,
    /// One for each column that is normalised.
    pub weights: Vector,
    /// With these it is a layer norm.
    pub biases: Option<Vector>,
    pub epsilon: f32,
    /// It is then rotated as its entry's first token is. That entry is made from the row that completes it.
    pub cached: Option<(Entries, Pairing)>,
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

/// What a layer scores entries with. A score is the sum, by `weights`, of the heads' products that are positive.
pub struct Scoring<'a, Tensor> {
    pub queries: &'a Tensor,
    pub weights: &'a Tensor,
    pub keys: Entries,
}

/// The blocks of entries that later layers choose within. There are enough of them to fill any selection.
pub enum Shortlist<'a, Selection> {
    None,
    /// Also picks the blocks with the best entries. The newest is always among them.
    Make {
        blocks: &'a mut Selection,
        block_entries: usize,
    },
    Use {
        blocks: &'a Selection,
        block_entries: usize,
    },
}

/// What a layer's queries attend to.
pub struct Context<'a, B: CompressedAttention + ?Sized> {
    pub window: Option<Window<'a, B::Tensor>>,
    pub entries: Option<Entries>,
    /// Without one, every entry is read.
    pub selection: Option<&'a B::Selection>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<&'a B::Vector>,
    /// Of a query, and of what it reads.
    pub size: usize,
    /// The value is this much of the start of what is read.
    pub value_size: usize,
    pub score_divisor: f32,
    /// Each head's result is rotated back by it.
    pub rotation: Option<&'a Rotation<B::Vector>>,
}

pub struct Window<'a, Tensor> {
    /// This step's own rows, which then go into the ring.
    pub latest: &'a Tensor,
    pub ring: Ring,
    /// That a row sees, with its own. The ring has at least as many.
    pub tokens: usize,
    /// A draft token then sees that many before its span's first, and all of its span's.
    pub sees_whole_drafts: bool,
}

impl<Tensor> Window<'_, Tensor> {
    /// The positions that the row at this one sees.
    pub fn seen(&self, position: usize, span: &Span) -> Range<usize> {
        let kept = span.kept().end;
        let (after, end) = if self.sees_whole_drafts && position >= kept {
            (kept, span.positions.end)
        } else {
            (position + 1, position + 1)
        };
        after.saturating_sub(self.tokens)..end
    }
}

pub trait CompressedAttention: Backend {
    /// A step, as these operations read it.
    type Located;
    /// Some entries for each row.
    type Selection;

    fn selection(&self, most: usize) -> io::Result<Self::Selection>;

    fn locate(&self, step: &Self::Step) -> Self::Located;

    /// Makes `out` stand for these columns of `x`, until either is written. It is then only for [`Self::rms_norm`],
    /// [`Self::rotate_heads`], [`Self::compress`] and [`Scoring::weights`]. So several products can be one.
    fn view_columns(&self, x: &Self::Tensor, columns: Range<usize>, out: &mut Self::Tensor);

    /// Normalises and rotates each head.
    fn rotate_heads(
        &self,
        x: &Self::Tensor,
        heads: HeadPreparation<Self::Vector>,
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
        out: &mut Self::Tensor,
    );

    /// Takes up to three latents from each row. One that is not cached goes to `out`.
    fn split_latents(
        &self,
        x: &Self::Tensor,
        latents: &[Latent<Self::Vector>],
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
        out: &mut Self::Tensor,
    );

    /// Writes each entry that the step completes, and the tails. A row of `candidates` has its values, then its gates.
    ///
    /// In `unrotated`, a row that completes an entry gets it as it was before the rotation, and any other gets zeros.
    fn compress(
        &self,
        candidates: &Self::Tensor,
        compressor: &Compressor<Self::Vector>,
        rotary: &Rotation<Self::Vector>,
        batch: &Self::Located,
        unrotated: Option<&mut Self::Tensor>,
    );

    /// Picks the entries whose keys score best, with ties going to the earlier.
    fn select_entries(
        &self,
        scoring: Scoring<Self::Tensor>,
        shortlist: Shortlist<Self::Selection>,
        batch: &Self::Located,
        selection: &mut Self::Selection,
    );

    fn attend_compressed(
        &self,
        queries: &Self::Tensor,
        context: Context<Self>,
        batch: &Self::Located,
        out: &mut Self::Tensor,
    );
}
