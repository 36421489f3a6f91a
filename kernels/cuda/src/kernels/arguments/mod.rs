//! Everything that the host and the kernels both know: constants, tables, and each kernel's arguments.
//!
//! A stride counts the elements of the pointer that it goes with, unless its comment says otherwise. `live_rows` points
//! to the number of rows that are not padding.

mod adapters;
mod exchange;
mod layers;
mod pool;
mod sample;

pub use adapters::*;
use bulkhead_ops::{self as ops, MAX_TOP_LOGPROBS};
use bytemuck::{Pod, Zeroable};
pub use exchange::*;
pub use layers::*;
pub use pool::*;
pub use sample::*;

use super::declare::{Arguments, DeviceType, Quad, declare};
use crate::driver::Pointer;

declare! {
    const SUBPAGE_TOKENS = ops::SUBPAGE_TOKENS;
    const ZERO_POINT_MASK = ops::ZERO_POINT_MASK as usize;
    /// Attention gives each run of this many positions a softmax of its own.
    const SPLIT_TOKENS = 256;
    /// Compressed attention cuts a row's list into at most this many splits, of at least this many entries.
    const MOST_SPLITS = 32;
    const LEAST_SPLIT_ENTRIES = 128;
    /// For each block of `scan`.
    const SCAN_VALUES = 32;
    /// For each block of `rotate_and_cache`.
    const BLOCK_HEADS = 4;
    /// The kernel that makes at most this many choices of experts also lists them.
    const FEW_CHOICES = 160;
    /// For each block of `mix_experts`.
    const MIX_QUADS = 64;
    /// For each block that reads or writes hyper-connections' streams.
    const BLOCK_COLUMNS = 256;
    /// That a block of `score_keys` scores at once.
    const BLOCK_KEYS = 128;
    /// The most that share one reading of the gates' weights.
    const GATED_ROWS = 4;
    /// For each block of the sampler.
    const SLICE_TOKENS = 1024;
    /// In the sampler's histograms.
    const BINS = 128;
    /// A sample's result is its token, and then the likeliest.
    const RESULT_PLACES = 1 + MAX_TOP_LOGPROBS;
    ---

    // step.cu

    /// A token with its bias, or with its log-probability.
    #[derive(Pod, Zeroable)]
    struct Scored { token: i32, value: f32, }

    struct Coordinates { time: i32, down: i32, across: i32, }

    /// One of a step's tokens, with the positions of its span.
    struct Row {
        pages: Pointer<i32>,
        position: i32,
        start: i32,
        end: i32,
        /// Those from this one on are draft tokens.
        kept: i32,
        token: i32,
        coordinates: Coordinates,
    }

    /// What a block of attention takes at once: a chunk of a span's rows, and one of `splits` parts of their context.
    struct AttentionItem {
        pages: Pointer<i32>,
        first_row: i32,
        start: i32,
        tokens: i32,
        chunk: i32,
        /// Those before it are before the span's window, and `split` counts from it.
        first_split: i32,
        split: i32,
        splits: i32,
        first_partial: i32,
        is_image: i32,
    }

    #[derive(Pod, Zeroable)]
    struct StagedSpan {
        table: Pointer<i32>,
        first_row: i32,
        start: i32,
        end: i32,
        /// Negative if the first token is known.
        previous_sample: i32,
        /// The card has these of the table already.
        known_entries: i32,
        new_entries: i32,
        first_new_entry: i32,
        is_image: i32,
        draft_tokens: u64,
    }

    /// One span's, for one kind of heads.
    #[derive(Pod, Zeroable)]
    struct StagedItems { first_item: i32, chunks: i32, first_split: i32, splits: i32, first_partial: i32, }

    struct StepCounts {
        rows: i32,
        wanted: i32,
        spans: i32,
        /// The `live_rows` of a tensor that has no padding.
        unlimited: i32,
    }

    struct LayOutStep for lay_out_step {
        spans: Pointer<StagedSpan>,
        /// Of the first `placed` rows.
        coordinates: Pointer<Coordinates>,
        placed: i32,
        tokens: Pointer<i32>,
        entries: Pointer<i32>,
        wanted: Pointer<i32>,
        /// By the step before.
        sampled: Pointer<Scored>,
        counts: StepCounts,
        state_pages: i32,
        step_counts: Pointer<StepCounts>,
        step_wanted: Pointer<i32>,
        rows: Pointer<Row>,
        first_rows: Pointer<i32>,
        kinds: i32,
        cuts: Pointer<StagedItems>,
        item_counts: Pointer<i32>,
        step_item_counts: Pointer<i32>,
        items: Pointer<AttentionItem>,
    }

    // rows.cu, norm.cu and pack.cu

    /// One side of a copy. With no list, the rows are taken in order.
    struct Rows { first: Pointer<Quad>, stride: u64, list: Pointer<i32>, }

    struct CopyRows for copy_rows {
        from: Rows,
        to: Rows,
        quads: i32,
        /// These follow each row.
        zero_quads: i32,
        /// It may be null.
        live_rows: Pointer<i32>,
    }

    /// A rank's quads of a row, or its tokens of a vocabulary.
    #[derive(Debug, Hash, PartialEq, Eq, Pod, Zeroable)]
    struct Share { first: i32, count: i32, }

    struct AddFeatures for add_features {
        features: Pointer<[f32; 4]>,
        feature_rows: i32,
        /// The step's row that each of the sum's is, or null.
        wanted: Pointer<i32>,
        live_rows: Pointer<i32>,
        quads: i32,
        sum: Pointer<[f32; 4]>,
    }

    struct CopyColumns for copy_columns {
        x: Pointer<[f32; 4]>,
        stride: i32,
        live_rows: Pointer<i32>,
        /// Unless it is null, draft tokens' rows are left out.
        kept_of: Pointer<Row>,
        quads: i32,
        /// Then `out` is bf16. Its stride counts fours of values either way.
        rounds: bool,
        out: Pointer<[f32; 4]>,
        out_stride: i32,
    }

    struct SpreadLogits for spread_logits {
        x: Pointer<f32>,
        stride: i32,
        sources: Pointer<f32>,
        vocabulary: i32,
        no_chance: f32,
        out: Pointer<f32>,
        out_stride: i32,
    }

    struct SpreadShares for spread_shares {
        slots: Pointer<Quad>,
        slot_quads: u64,
        widest: i32,
        shares: Pointer<Share>,
        out: Pointer<Quad>,
        out_stride: i32,
    }

    struct Embed for embed {
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
        first_row: i32,
        table: Pointer<u32>,
        pairs: i32,
        share: Share,
        scale: f32,
        out: Pointer<[f32; 2]>,
    }

    struct TakeEmbeddings for take_embeddings {
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
        first_row: i32,
        slots: Pointer<Quad>,
        slot_quads: u64,
        shares: Pointer<Share>,
        ranks: i32,
        quads: i32,
        out: Pointer<Quad>,
    }

    struct RmsNorm for rms_norm {
        x: Pointer<[f32; 4]>,
        stride: i32,
        live_rows: Pointer<i32>,
        weights: Pointer<[f32; 4]>,
        epsilon: f32,
        out: Pointer<[u32; 2]>,
    }

    struct NormaliseAndAdd for post_norm {
        x: Pointer<[f32; 4]>,
        live_rows: Pointer<i32>,
        weights: Pointer<[f32; 4]>,
        epsilon: f32,
        adds: bool,
        scale: f32,
        sum: Pointer<[f32; 4]>,
        /// Both may be null.
        next_weights: Pointer<[f32; 4]>,
        out: Pointer<[u32; 2]>,
    }

    struct QuantizeInputs for quantize_inputs { x: Pointer<Quad>, live_rows: Pointer<i32>, slabs: i32, out: Pointer<Quad>, }

    struct PackCodes for pack_codes {
        rows: Pointer<u32>,
        first_feature: i32,
        slabs: i32,
        encoding: i32,
        packed: Pointer<Quad>,
    }

    // encoder.cu

    struct AddEmbeddings for add_embeddings {
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
        words: Pointer<[f32; 2]>,
        segments: Pointer<[f32; 2]>,
        positions: Pointer<[f32; 2]>,
        vocabulary: i32,
        last_segment: i32,
        last_position: i32,
        out: Pointer<[f32; 2]>,
    }

    struct NormaliseLayer for layer_norm {
        x: Pointer<[f32; 2]>,
        live_rows: Pointer<i32>,
        /// It may be null.
        input_bias: Pointer<[f32; 2]>,
        weights: Pointer<[f32; 2]>,
        biases: Pointer<[f32; 2]>,
        epsilon: f32,
        out: Pointer<u32>,
    }

    struct Gelu for gelu { x: Pointer<[f32; 2]>, live_rows: Pointer<i32>, is_by_tanh: bool, out: Pointer<u32>, }

    // measure.cu and peak.cu

    struct FillNoise for fill_noise {
        out: Pointer<Quad>,
        quads: u64,
        kind: i32,
        seed: u64,
        is_extreme: bool,
        largest_exponent: i32,
        stretch_quads: u64,
    }

    struct Checksum for checksum { values: Pointer<u32>, rows: i32, stride: i32, words: i32, sum: Pointer<u64>, }

    struct ReadClock for read_clock { delay_ns: u64, nanoseconds: Pointer<u64>, }

    struct MultiplyInRegisters for multiply_in_registers { rounds: i32, out: Pointer<f32>, }
}

/// Their C++, with each struct after those that it holds.
pub(super) fn all_declarations() -> String {
    [
        declarations(),
        layers::declarations(),
        sample::declarations(),
        pool::declarations(),
        exchange::declarations(),
        adapters::declarations(),
    ]
    .concat()
}
