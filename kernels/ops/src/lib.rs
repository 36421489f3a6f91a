//! The operations that models are written against, and that every back end provides.
//!
//! The contract is the same bits: a row of any result depends on that row's inputs and position alone. It does not
//! depend on the other rows, the number of threads, or how output columns are divided among ranks.

mod batch;
mod cache;
mod cache_groups;
mod collective;
mod compressed;
mod encoder;
mod encoding;
mod execute;
mod heads;
mod sample;
mod streams;

use std::io;
use std::ops::Range;

pub use batch::{Batch, PageTable, Span};
pub use cache::{CacheShape, Entries, PAGE_TOKENS, Precision, Ring};
pub use cache_groups::{CacheGroup, CacheMap, CacheSpec, Region, Retention};
pub use collective::{Aborted, Alone, Collective};
pub use compressed::{CompressedAttention, Compressor, Context, HeadNorm};
pub use encoder::{Embeddings, EncoderLayers, LayerNorm};
pub use encoding::{Encoding, SLAB_INPUTS};
pub use execute::{Executor, Inspect, Model, Step};
pub use heads::{Adjustment, Heads, Rotation};
pub use sample::{MAX_TOP_LOGPROBS, Pick, SampleSpec, Sampled, TokenSet, mix, random_key, temperature_scale};
pub use streams::{Connection, HyperConnections, MAX_STREAMS};

/// A matrix's output columns are divided among ranks at multiples of this, and a head's size is one.
pub const COLUMN_UNIT: usize = 16;

/// Fills a buffer with a range of a weight matrix's rows, one output feature after another: see
/// [`Encoding::row_words`].
pub type ReadRows<'a> = &'a (dyn Fn(Range<usize>, &mut [u32]) -> io::Result<()> + Sync);

/// What [`Backend::linear`] does with its products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    /// Writes them, starting at this column.
    Store(usize),
    /// Adds them to what is there, starting at this column.
    Add(usize),
    /// Writes `silu(gate) * up`, starting at this column. The matrix's rows alternate between
    /// [`COLUMN_UNIT`] gate features and as many up features. A gate is at most `limit`, and so is the size of an up.
    SwiGlu { column: usize, limit: f32 },
}

/// How a row's scores choose its experts and weigh them.
pub enum Routing<'a, B: Backend + ?Sized> {
    /// The best, by the softmax of the scores.
    Softmax { weights_sum_to_one: bool },
    /// By the square root of each score's softplus, scaled to add up to `total`.
    Softplus { choice: Choice<'a, B>, total: f32 },
}

pub enum Choice<'a, B: Backend + ?Sized> {
    /// The best, once this is added.
    Biased(&'a B::Vector),
    /// Those that the table lists for the row's token. It has each token's, one after another.
    ByToken { table: &'a B::Vector, step: &'a B::Step },
}

/// What the rows that go into [`Backend::linear_by_expert`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertRows {
    /// One for each token, which goes to each of its experts.
    Tokens,
    /// One for each choice of an expert, as that operation writes them.
    Grouped,
}

/// What a tensor is for, which tells a device how to keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    fn load_matrix(
        &self,
        outputs: usize,
        inputs: usize,
        encoding: Encoding,
        read: ReadRows,
    ) -> io::Result<Self::Matrix>;

    fn load_vector(&self, values: Vec<f32>) -> io::Result<Self::Vector>;

    /// A tensor with no rows yet. Operations give their output as many rows as their input has.
    fn tensor(&self, rows_per_token: usize, columns: usize, usage: Use) -> io::Result<Self::Tensor>;

    fn routes(&self, experts: usize, chosen: usize) -> io::Result<Self::Routes>;

    fn prepare(&self, step: &Self::Step, rotation: &Rotation<Self::Vector>) -> Self::Prepared;

    /// Looks up each token's row. Rank `r` holds the rows `shares[r]` as its `table`.
    fn embed(
        &self,
        table: &Self::Matrix,
        shares: &[Range<usize>],
        step: &Self::Step,
        out: &mut Self::Tensor,
    ) -> Result<(), Aborted>;

    fn rms_norm(&self, x: &Self::Tensor, weight: &Self::Vector, epsilon: f32, out: &mut Self::Tensor);

    /// Where `x` is several times as wide as the matrix, each part of it meets only its own share of the features.
    fn linear(&self, x: &Self::Tensor, weights: &Self::Matrix, output: Output, out: &mut Self::Tensor);

    /// Ties go to the lower number.
    fn route(&self, scores: &Self::Tensor, routing: Routing<Self>, routes: &mut Self::Routes);

    /// Makes a row for each choice of an expert, by that expert's matrix. `weights` is all of them, one after another.
    fn linear_by_expert(
        &self,
        x: (&Self::Tensor, ExpertRows),
        weights: &Self::Matrix,
        routes: &Self::Routes,
        output: Output,
        out: &mut Self::Tensor,
    );

    /// Adds each row's weighted results to `out`, in the order of their choice, starting at this column.
    fn mix_experts(&self, results: &Self::Tensor, routes: &Self::Routes, first_column: usize, out: &mut Self::Tensor);

    /// Adjusts the heads in `qkv`, rotates the queries and keys, and writes the keys and values to their pages.
    fn rotate_and_cache(
        &self,
        qkv: &mut Self::Tensor,
        heads: &Heads,
        adjustment: Option<&Adjustment<Self::Vector>>,
        layer: usize,
        batch: &Self::Prepared,
    );

    /// Attention from the pages. Each query head's result goes to its own columns of `out`.
    fn attend(&self, qkv: &Self::Tensor, heads: &Heads, layer: usize, batch: &Self::Prepared, out: &mut Self::Tensor);

    /// Completes a tensor of which rank `r` has computed the columns `shares[r]`.
    fn gather_columns(&self, x: &mut Self::Tensor, shares: &[Range<usize>]) -> Result<(), Aborted>;

    /// Copies the rows that the step wants logits for.
    fn select_wanted(&self, x: &Self::Tensor, step: &Self::Step, out: &mut Self::Tensor);

    fn slice_rows(&self, x: &Self::Tensor, rows: Range<usize>, out: &mut Self::Tensor);
}

/// A device that can run every architecture.
pub trait FullBackend: CompressedAttention + EncoderLayers + HyperConnections + Executor + 'static {}

impl<B: CompressedAttention + EncoderLayers + HyperConnections + Executor + 'static> FullBackend for B {}
