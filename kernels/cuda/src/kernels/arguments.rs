//! Everything that the host and the kernels both know: constants, tables, and each kernel's arguments.
//!
//! A stride counts the elements of the pointer that it goes with, unless its comment says otherwise. `live_rows` points
//! to the number of rows that are not padding.

use bulkhead_ops::MAX_TOP_LOGPROBS;
use bytemuck::{Pod, Zeroable};

use super::declare::{Arguments, DeviceType, Quad, declare};
use crate::driver::Pointer;

declare! {
    /// Attention gives each run of this many positions a softmax of its own.
    const SPLIT_TOKENS = 256;
    /// For each block of `rotate_and_cache`.
    const BLOCK_HEADS = 4;
    /// For each block of `mix_experts`.
    const MIX_QUADS = 64;
    /// For each block that reads or writes hyper-connections' streams.
    const BLOCK_COLUMNS = 256;
    /// That a block of `score_keys` scores at once.
    const BLOCK_KEYS = 128;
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

    /// One of a step's tokens, with the positions of its span.
    struct Row { pages: Pointer<i32>, position: i32, start: i32, end: i32, token: i32, }

    /// What a block of attention takes at once: a chunk of a span's rows, and one of `splits` parts of their context.
    struct AttentionItem {
        pages: Pointer<i32>,
        first_row: i32,
        start: i32,
        tokens: i32,
        chunk: i32,
        split: i32,
        splits: i32,
        first_partial: i32,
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
        first_item: i32,
        chunks: i32,
        splits: i32,
        first_partial: i32,
        unused: i32,
    }

    struct StepCounts {
        rows: i32,
        wanted: i32,
        items: i32,
        /// The `live_rows` of a tensor that has no padding.
        unlimited: i32,
    }

    struct LayOutStep for lay_out_step {
        spans: Pointer<StagedSpan>,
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
        live_rows: Pointer<i32>,
        weights: Pointer<[f32; 4]>,
        epsilon: f32,
        out: Pointer<[u32; 2]>,
    }

    struct PackCodes for pack_codes {
        rows: Pointer<u32>,
        first_feature: i32,
        slabs: i32,
        bits: i32,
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

    struct Gelu for gelu { x: Pointer<[f32; 2]>, live_rows: Pointer<i32>, bias: Pointer<[f32; 2]>, out: Pointer<u32>, }

    // linear.cu and experts.cu

    /// Some grouped rows of one expert.
    struct ExpertTile { expert: i32, first_row: i32, end: i32, }

    struct Linear for linear {
        x: Pointer<Quad>,
        rows: i32,
        live_rows: Pointer<i32>,
        weights: Pointer<Quad>,
        panels: i32,
        slabs: i32,
        output: i32,
        limit: f32,
        /// Pairs of bf16, or of f32, and the stride counts those.
        out: Pointer<u32>,
        out_stride: i32,
        /// Null, unless the weights are experts'.
        tiles: Pointer<ExpertTile>,
        /// The kernel that listed them has ended before this one can start.
        are_tiles_ready: bool,
        /// The row of `x` for each grouped row, or null if `x` is grouped.
        sources: Pointer<i32>,
    }

    struct Choice { expert: i32, grouped_row: i32, weight: f32, }

    struct Choices { choices: Pointer<Choice>, chosen: i32, live_rows: Pointer<i32>, }

    struct ChooseBySoftmax for choose_by_softmax {
        routes: Choices,
        scores: Pointer<f32>,
        stride: i32,
        weights_sum_to_one: bool,
    }

    struct ChooseBySoftplus for choose_by_softplus {
        routes: Choices,
        scores: Pointer<f32>,
        stride: i32,
        biases: Pointer<f32>,
        by_token: Pointer<f32>,
        rows: Pointer<Row>,
        total: f32,
    }

    struct GroupChoices for group_choices {
        routes: Choices,
        rows: i32,
        tile_rows: i32,
        tile_count: i32,
        sources: Pointer<i32>,
        tiles: Pointer<ExpertTile>,
    }

    struct MixExperts for mix_experts {
        routes: Choices,
        results: Pointer<[f32; 4]>,
        stride: i32,
        quads: i32,
        out: Pointer<[f32; 4]>,
        out_stride: i32,
    }

    // rotary.cu and attention.cu

    /// One layer of a rank's cache, and its heads. Its queries start `skipped` heads into the first KV head's.
    struct Cache {
        pages: Pointer<Quad>,
        head_quads: u64,
        queries: i32,
        kv_heads: i32,
        queries_per_kv: i32,
        skipped: i32,
    }

    struct Rotary { frequencies: Pointer<f32>, pairs: i32, magnitude: f32, }

    struct RotateAndCache for rotate_and_cache {
        cache: Cache,
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
        qkv: Pointer<f32>,
        stride: i32,
        rotary: Rotary,
        /// Either may be null.
        bias: Pointer<f32>,
        norms: Pointer<f32>,
        epsilon: f32,
    }

    struct Attend for attend {
        cache: Cache,
        items: Pointer<AttentionItem>,
        live_items: Pointer<i32>,
        qkv: Pointer<f32>,
        qkv_stride: i32,
        partials: Pointer<u8>,
        /// One for each item and KV head. They are all 0 between launches.
        arrivals: Pointer<i32>,
        out: Pointer<u32>,
        /// In values.
        out_stride: i32,
        is_causal: bool,
    }

    // sample.cu

    #[derive(Pod, Zeroable)]
    struct StagedSample {
        key: u64,
        pick: i32,
        given: i32,
        scale: f32,
        top_p: f32,
        min_p: f32,
        /// 0 for no limit.
        top_k: i32,
        /// Negative if no log-probability is wanted.
        logprobs: i32,
        /// Each token is listed once, in rising order.
        first_bias: i32,
        biases: i32,
        penalty: f32,
        /// Where each set of tokens starts among the words, or -1 for none.
        repeated: i32,
        allowed: i32,
    }

    struct SliceSummary { best_shaped: u64, largest: f32, total: f32, }

    struct Bin { count: u64, mass: u64, }

    struct Race { earliest: u64, listed: u64, }

    struct Samples {
        logits: Pointer<f32>,
        stride: i32,
        vocabulary: i32,
        slices: i32,
        samples: Pointer<StagedSample>,
        biases: Pointer<Scored>,
        sets: Pointer<u32>,
        summaries: Pointer<SliceSummary>,
        tops: Pointer<u64>,
        bins: Pointer<Bin>,
        races: Pointer<Race>,
        listed: Pointer<i32>,
    }

    struct ScanLogits for scan_logits { samples: Samples, }

    struct BinLogits for bin_logits { samples: Samples, }

    struct RaceLogits for race_logits { samples: Samples, }

    struct FinishSamples for finish_samples { samples: Samples, out: Pointer<Scored>, }

    // streams.cu

    struct ProjectStreams for project_streams {
        streams: Pointer<[f32; 4]>,
        live_rows: Pointer<i32>,
        weights: Pointer<[f32; 4]>,
        count: i32,
        gates: Pointer<f32>,
        stride: i32,
    }

    struct ActivateGates for activate_gates {
        gates: Pointer<f32>,
        stride: i32,
        live_rows: Pointer<i32>,
        count: i32,
        biases: Pointer<f32>,
        scales: Pointer<f32>,
        rounds: i32,
        norm_epsilon: f32,
        epsilon: f32,
    }

    struct ReadStreams for read_streams {
        streams: Pointer<f32>,
        live_rows: Pointer<i32>,
        gates: Pointer<f32>,
        stride: i32,
        out: Pointer<f32>,
    }

    struct WriteStreams for write_streams {
        x: Pointer<f32>,
        live_rows: Pointer<i32>,
        gates: Pointer<f32>,
        stride: i32,
        streams: Pointer<f32>,
    }

    // entries.cu, selection.cu and compressed.cu

    struct Pool { pages: Pointer<u8>, page_bytes: i32, state_pages: i32, rows: Pointer<Row>, live_rows: Pointer<i32>, }

    #[derive(Default)]
    struct Entries { offset_bytes: i32, ratio: i32, per_page: i32, }

    struct Ring { first_slot: i32, rows: i32, }

    struct RotateHeads for rotate_heads {
        pool: Pool,
        rotary: Rotary,
        x: Pointer<[f32; 2]>,
        normalises: bool,
        /// It may be null.
        weights: Pointer<[f32; 2]>,
        epsilon: f32,
        out: Pointer<u32>,
    }

    struct Compress for compress {
        pool: Pool,
        entries: Entries,
        tails: Ring,
        rotary: Rotary,
        candidates: Pointer<[f32; 2]>,
        biases: Pointer<[f32; 2]>,
        weights: Pointer<[f32; 2]>,
        epsilon: f32,
        saves: bool,
    }

    struct FillWindow for fill_window { pool: Pool, window: Ring, latest: Pointer<Quad>, }

    /// Of the rows from `first_row` on. A row with no more than `most` keys needs none.
    struct KeyScores { values: Pointer<f32>, stride: i32, first_row: i32, most: i32, }

    struct ScoreKeys for score_keys {
        pool: Pool,
        keys: Entries,
        size: i32,
        heads: i32,
        queries: Pointer<Quad>,
        weights: Pointer<f32>,
        weights_stride: i32,
        scores: KeyScores,
    }

    struct SelectBest for select_best { pool: Pool, ratio: i32, scores: KeyScores, best: Pointer<i32>, }

    struct AttendCompressed for attend_compressed {
        pool: Pool,
        entries: Entries,
        window: Ring,
        rotary: Rotary,
        latest: Pointer<Quad>,
        selected: Pointer<i32>,
        most: i32,
        queries: Pointer<Quad>,
        heads: i32,
        sinks: Pointer<f32>,
        out: Pointer<u32>,
    }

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
