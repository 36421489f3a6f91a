//! The operations that models are written against, and that every back end provides.
//!
//! The contract is the same bits: a row of any result depends on that row's inputs and position alone. It does not
//! depend on the other rows, the number of threads, or how output columns are divided among ranks.

mod adapters;
mod batch;
mod cache;
mod cache_groups;
mod collective;
mod compressed;
mod draft_heads;
mod encoder;
mod encoding;
mod execute;
mod experts;
mod heads;
mod images;
mod linear;
mod ngrams;
mod recurrence;
mod sample;
mod streams;

use std::io;
use std::ops::Range;

pub use adapters::{AdaptedRows, Adapters, LowRank, LowRankPanel, MAX_ADAPTER_RANK, MAX_HIDDEN_VALUES};
pub use batch::{Batch, JointStep, PageTable, Span};
pub use cache::{CacheShape, Entries, Precision, Region, Ring, SUBPAGE_TOKENS};
pub use cache_groups::{CacheGroup, CacheMap, CacheSpec, Retention};
pub use collective::{Aborted, Alone, Collective, Place};
pub use compressed::{
    CompressedAttention, Compressor, Context, HeadNorm, HeadPreparation, Latent, Pairing, Scoring, Shortlist, Window,
};
pub use draft_heads::{DraftHeads, HeadInput, NO_CHANCE};
pub use encoder::{Embeddings, EncoderLayers, Gelu, LayerNorm};
pub use encoding::{Encoding, SLAB_INPUTS, ZERO_POINT_MASK, has_bf16_nan, minifloat, round_to_fp8, to_fp8};
pub use execute::{Executor, Fill, Inspect, Model, Step};
pub use experts::{Affinity, Choice, ExpertCounts, ExpertGroups, ExpertRows, GatedResults, Routing};
pub use heads::{AttentionLayer, HeadNorms, Heads, Mask, QkvColumns, Rotation};
pub use images::{Axes, Coordinates, NO_TOKEN};
pub use linear::{Affine, Gating, Output, PostNorm};
pub use ngrams::{LEAST_RECALL_PRODUCT, MAX_NGRAM_TOKENS, NgramHashes, NgramHead, NgramLookup, NgramMemory};
pub use recurrence::{
    Recurrence, RecurrentColumns, RecurrentHeads, RecurrentLayers, RecurrentScratch, Rule, UNIT_EPSILON,
};
pub use sample::{MAX_TOP_LOGPROBS, Pick, SampleSpec, Sampled, TokenSet, mix, random_key, temperature_scale};
pub use streams::{Connection, HyperConnections, MAX_STREAMS, Passage, ReadingGates};

/// A matrix's output columns are divided among ranks at multiples of this, and a head's size is one.
pub const COLUMN_UNIT: usize = 16;

/// Fills a buffer with a range of a weight matrix's rows, one output feature after another: see
/// [`Encoding::row_words`].
pub type ReadRows<'a> = &'a (dyn Fn(Range<usize>, &mut [u32]) -> io::Result<()> + Sync);

/// What a tensor is for, which tells a device how to keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    /// It is kept in f32.
    Exact,
    /// It is only ever the input of a product, so it may be rounded to bf16.
    Operand,
    /// It is kept in f32, and has at most [`Backend::SAMPLE_ROWS`] rows.
    Logits,
}

/// Why a device's work did not come to its end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Halt {
    #[error("{}", Aborted)]
    Aborted,
    /// The device cannot be used any more by this process.
    #[error("{0}")]
    Device(String),
}

impl From<Aborted> for Halt {
    fn from(Aborted: Aborted) -> Self {
        Self::Aborted
    }
}

impl From<Halt> for io::Error {
    fn from(halt: Halt) -> Self {
        Self::other(halt)
    }
}

/// A device that can run a model. It may only record operations, for its [`Executor`] to run.
pub trait Backend {
    /// Activations: a row for each token.
    type Tensor;
    /// Weights, in whatever order the device reads fastest.
    type Matrix;
    /// f32 weights that apply to each column.
    type Vector;
    /// A [`Batch`], as the operations find it.
    type Step: Step;
    /// What plain attention works out from a step, once for all layers.
    type Prepared;
    /// Which experts each row goes to, and with what weights.
    type Routes;
    /// Logits are made this many rows at a time, so that scoring a long prompt takes little memory.
    const SAMPLE_ROWS: usize;
    /// In a step of at most this many rows, a collective costs more than the bytes that it saves.
    const FEW_ROWS: usize;

    fn load_matrix(
        &self,
        outputs: usize,
        inputs: usize,
        encoding: Encoding,
        read: ReadRows,
    ) -> io::Result<Self::Matrix>;

    /// Gives each of a matrix's output features one.
    fn load_affine(&self, matrix: &mut Self::Matrix, features: &[Affine]) -> io::Result<()>;

    /// Its products then round their inputs to E4M3, with a power of two as the scale of each slab: see
    /// [`round_to_fp8`]. That gives other bits. Its encoding [can take them](Encoding::can_take_fp8_inputs).
    fn take_fp8_inputs(&self, matrix: &mut Self::Matrix);

    fn load_vector(&self, values: Vec<f32>) -> io::Result<Self::Vector>;

    /// A tensor with no rows yet. Operations give their output as many rows as their input has.
    fn tensor(&self, rows_per_token: usize, columns: usize, usage: Use) -> io::Result<Self::Tensor>;

    fn routes(&self, counts: ExpertCounts) -> io::Result<Self::Routes>;

    fn prepare(&self, step: &Self::Step, rotation: &Rotation<Self::Vector>) -> Self::Prepared;

    /// Looks up each token's row, and multiplies it by a scale. Rank `r` holds the rows `shares[r]` as its table.
    fn embed(
        &self,
        table: (&Self::Matrix, f32),
        shares: &[Range<usize>],
        step: &Self::Step,
        out: &mut Self::Tensor,
    ) -> Result<(), Aborted>;

    /// Adds one of the step's [`Batch::features`], if it has that one. `sum` has all its rows, or only the wanted ones.
    fn add_features(&self, step: &Self::Step, level: usize, is_only_wanted: bool, sum: &mut Self::Tensor);

    fn rms_norm(&self, x: &Self::Tensor, weight: &Self::Vector, epsilon: f32, out: &mut Self::Tensor);

    /// Takes `x` into `sum`. With `next`, it then does [`Self::rms_norm`] of the sum, by those weights.
    fn post_norm(
        &self,
        x: &Self::Tensor,
        norm: &PostNorm<Self::Vector>,
        sum: &mut Self::Tensor,
        next: Option<(&Self::Vector, &mut Self::Tensor)>,
    );

    /// Where `x` is several times as wide as the matrix, each part of it meets only its own share of the features.
    fn linear(&self, x: &Self::Tensor, weights: &Self::Matrix, output: Output, out: &mut Self::Tensor);

    /// None of the `operations` reads what another writes, so a back end may run them at once. They are of a step with
    /// the rows that `like` has. Any that rotate have the same rotation.
    fn side_by_side(&self, _like: &Self::Tensor, operations: impl FnOnce()) {
        operations();
    }

    /// Ties go to the lower number.
    fn route(
        &self,
        scores: &Self::Tensor,
        routing: &Routing<Self::Vector>,
        step: &Self::Step,
        routes: &mut Self::Routes,
    );

    /// For whole experts: brings each of this rank's the rows that chose it, from whichever rank has them.
    fn send_to_experts(&self, x: &Self::Tensor, routes: &mut Self::Routes) -> Result<(), Aborted>;

    /// For whole experts: gives each rank that has a row the results of that row's choices. Rank `r` gets the columns
    /// `shares[r]`, or all of them if there is one share. `out` needs no rows of its own.
    fn return_from_experts(
        &self,
        results: &Self::Tensor,
        routes: &mut Self::Routes,
        shares: &[Range<usize>],
        out: &mut Self::Tensor,
    ) -> Result<(), Aborted>;

    /// Makes a row for each choice of an expert, by that expert's matrix. `weights` is this rank's, one after another.
    fn linear_by_expert(
        &self,
        x: (&Self::Tensor, ExpertRows),
        weights: &Self::Matrix,
        routes: &Self::Routes,
        output: Output,
        out: &mut Self::Tensor,
    );

    /// Sums each row's weighted results: any that are `shared`, and then the rest in the order of their choice. `output`
    /// stores or adds.
    fn mix_experts(
        &self,
        results: &Self::Tensor,
        routes: &Self::Routes,
        shared: Option<GatedResults<Self::Tensor>>,
        output: Output,
        out: &mut Self::Tensor,
    );

    /// Normalises and rotates the heads in `qkv`, and writes the keys and values to the cache. With a window, that is
    /// complete only after [`Self::attend`].
    fn rotate_and_cache(&self, qkv: &mut Self::Tensor, layer: &AttentionLayer<Self::Vector>, batch: &Self::Prepared);

    /// Attention from the cache. Each query head's result goes to its own columns of `out`.
    fn attend(
        &self,
        qkv: &Self::Tensor,
        layer: &AttentionLayer<Self::Vector>,
        batch: &Self::Prepared,
        out: &mut Self::Tensor,
    );

    /// Completes a tensor of which rank `r` has computed the columns `shares[r]`.
    fn gather_columns(&self, x: &mut Self::Tensor, shares: &[Range<usize>]) -> Result<(), Aborted>;

    /// The same for two, which a back end may do in one collective.
    fn gather_both(&self, both: [(&mut Self::Tensor, &[Range<usize>]); 2]) -> Result<(), Aborted> {
        both.into_iter().try_for_each(|(x, shares)| self.gather_columns(x, shares))
    }

    /// Completes only the rows of [`Place::own_samples`], which become the tensor's first.
    fn gather_logits(&self, x: &mut Self::Tensor, shares: &[Range<usize>]) -> Result<(), Aborted>;

    /// Copies the rows that the step wants logits for.
    fn select_wanted(&self, x: &Self::Tensor, step: &Self::Step, out: &mut Self::Tensor);

    fn slice_rows(&self, x: &Self::Tensor, rows: Range<usize>, out: &mut Self::Tensor);
}

/// What every architecture can be loaded on.
pub trait AllOperations:
    Adapters
    + CompressedAttention
    + DraftHeads
    + EncoderLayers
    + Fill
    + HyperConnections
    + NgramMemory
    + RecurrentLayers
    + 'static
{
}

impl<
    B: Adapters
        + CompressedAttention
        + DraftHeads
        + EncoderLayers
        + Fill
        + HyperConnections
        + NgramMemory
        + RecurrentLayers
        + 'static,
> AllOperations for B
{
}

/// A device that can also run them.
pub trait FullBackend: AllOperations + Executor + Inspect {}

impl<B: AllOperations + Executor + Inspect> FullBackend for B {}
