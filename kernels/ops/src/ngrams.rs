//! A table of embeddings for the n-grams that end at each token, found by their hashes.

use std::io;

use crate::{Backend, Encoding, Entries, ReadRows};

/// An n-gram has at most this many tokens.
pub const MAX_NGRAM_TOKENS: usize = 8;

/// One hash, with its own rows of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NgramHead {
    pub tokens: usize,
    pub rows: usize,
}

/// One rank's heads. Their rows lie one after another in its table.
#[derive(Clone, Debug)]
pub struct NgramHashes {
    pub heads: Vec<NgramHead>,
    /// One for each token of the longest n-gram, the newest first. A hash is the XOR of the classes times these.
    pub multipliers: Vec<u64>,
    /// The class of what comes before a sequence's start.
    pub padding: u32,
    /// Of a row. It is a multiple of [`crate::SLAB_INPUTS`].
    pub size: usize,
    /// It is bf16 or fp8.
    pub encoding: Encoding,
}

impl NgramHashes {
    pub fn rows(&self) -> usize {
        self.heads.iter().map(|head| head.rows).sum()
    }

    /// Each head, with its first row.
    pub fn placed_heads(&self) -> impl Iterator<Item = (NgramHead, usize)> {
        self.heads.iter().scan(0, |next, head| Some((*head, std::mem::replace(next, *next + head.rows))))
    }
}

pub struct NgramLookup<'a, Table, Vector> {
    pub table: &'a Table,
    /// Each token's. Tokens that differ only in case, accents or spaces are of one class.
    pub classes: &'a Vector,
    /// A sequence's classes so far, each an f32.
    pub history: Entries,
    /// Where this rank's first head's row goes.
    pub first_column: usize,
}

pub trait NgramMemory: Backend {
    type NgramTable;

    /// Its rows stay as they are read.
    fn load_ngram_table(&self, hashes: NgramHashes, read: ReadRows) -> io::Result<Self::NgramTable>;

    /// Puts each head's row side by side, and adds the step's tokens to the history.
    fn look_up_ngrams(
        &self,
        lookup: NgramLookup<Self::NgramTable, Self::Vector>,
        step: &Self::Step,
        out: &mut Self::Tensor,
    );

    /// A row of `recalled` has a key for each stream, and then one value. Each stream takes in the value, by a gate of
    /// its product with its key. Both are normalised for that, and multiplied by `weights`.
    fn add_recalled(&self, recalled: &Self::Tensor, weights: &Self::Vector, epsilon: f32, streams: &mut Self::Tensor);
}

/// The gate is the sigmoid of the product's signed root, and the product's size counts as at least this.
pub const LEAST_RECALL_PRODUCT: f32 = 1e-6;
