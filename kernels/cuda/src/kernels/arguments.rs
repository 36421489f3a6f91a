//! Everything that the host and the kernels both know: constants, tables, and each kernel's arguments.
//!
//! A stride counts the elements of the pointer that it goes with, unless its comment says otherwise. `live_rows` points
//! to the number of rows that are not padding.

use bulkhead_ops::{self as ops, MAX_TOP_LOGPROBS};
use bytemuck::{Pod, Zeroable};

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

    // linear.cu and experts.cu

    /// Some grouped rows of one expert.
    struct ExpertTile { expert: i32, first_row: i32, end: i32, }

    struct Gating { limit: f32, slope: f32, curve: f32, offset: f32, }

    struct Linear for linear {
        x: Pointer<Quad>,
        rows: i32,
        live_rows: Pointer<i32>,
        weights: Pointer<Quad>,
        panels: i32,
        slabs: i32,
        output: i32,
        /// Its limit is also a cap's.
        gating: Gating,
        /// A factor and a bias for each of two features. It may be null.
        affine: Pointer<[f32; 4]>,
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

    struct Scores { values: Pointer<f32>, stride: i32, last: i32, has_shared: bool, }

    struct ChooseBySoftmax for choose_by_softmax { routes: Choices, scores: Scores, weights_sum_to_one: bool, }

    struct ChooseSeparately for choose_separately {
        routes: Choices,
        scores: Scores,
        is_sigmoid: bool,
        biases: Pointer<f32>,
        groups: i32,
        chosen_groups: i32,
        by_token: Pointer<f32>,
        rows: Pointer<Row>,
        weights_sum_to_one: bool,
        factor: f32,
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
        /// It may be null, and has the stride of `results`.
        shared: Pointer<[f32; 4]>,
        scores: Scores,
        adds: bool,
        /// Then `out` is bf16. Its stride counts fours of values either way.
        rounds: bool,
        out: Pointer<[f32; 4]>,
        out_stride: i32,
    }

    // rotary.cu and attention.cu

    #[derive(Default)]
    struct Ring { first_slot: i32, rows: i32, }

    /// One layer of a rank's cache, and its heads. Its queries start `skipped` heads into the first KV head's.
    struct Cache {
        /// The layer's place in the first page, or for a window that page's start.
        first: Pointer<Quad>,
        head_quads: u64,
        cache_heads: i32,
        kv_per_cache_head: i32,
        /// A page has two to the power of this many subpages.
        page_shift: i32,
        /// It has no rows unless the layer has a window.
        ring: Ring,
        slots_per_page: i32,
        state_pages: i32,
        overflow: Pointer<Quad>,
        queries: i32,
        kv_heads: i32,
        queries_per_kv: i32,
        skipped: i32,
    }

    struct Rotary { frequencies: Pointer<f32>, pairs: i32, magnitude: f32, down: u64, across: u64, }

    struct RotateAndCache for rotate_and_cache {
        cache: Cache,
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
        qkv: Pointer<f32>,
        stride: i32,
        /// The columns of this rank's first heads.
        queries: i32,
        keys: i32,
        values: i32,
        rotary: Rotary,
        /// It may be null.
        norms: Pointer<f32>,
        /// The columns of every rank's queries, if those are normalised together, and otherwise 0.
        all_queries: i32,
        normalises_values: bool,
        epsilon: f32,
    }

    struct KeepWindow for keep_window { cache: Cache, rows: Pointer<Row>, live_rows: Pointer<i32>, }

    struct Attend for attend {
        cache: Cache,
        items: Pointer<AttentionItem>,
        live_items: Pointer<i32>,
        queries: Pointer<f32>,
        /// These and the sinks may be null.
        gates: Pointer<f32>,
        qkv_stride: i32,
        sinks: Pointer<f32>,
        partials: Pointer<u8>,
        /// One for each item and KV head. They are all 0 between launches.
        arrivals: Pointer<i32>,
        out: Pointer<u32>,
        /// In values.
        out_stride: i32,
        is_causal: bool,
        sees_whole_images: bool,
        window: i32,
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

    /// With a null `out`, nothing is read. With null `gates`, the first stream is.
    struct StreamReading {
        gates: Pointer<f32>,
        weights: Pointer<[f32; 4]>,
        epsilon: f32,
        out: Pointer<[u32; 2]>,
    }

    struct GateStreams for gate_streams {
        streams: Pointer<[f32; 4]>,
        live_rows: Pointer<i32>,
        weights: Pointer<[f32; 4]>,
        count: i32,
        gates: Pointer<f32>,
        stride: i32,
        arrivals: Pointer<i32>,
        biases: Pointer<f32>,
        scales: Pointer<f32>,
        rounds: i32,
        norm_epsilon: f32,
        epsilon: f32,
        reading: StreamReading,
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

    // entries.cu, latents.cu, selection.cu and compressed.cu

    struct Pool {
        pages: Pointer<u8>,
        heads: i32,
        head_bytes: i32,
        state_pages: i32,
        rows: Pointer<Row>,
        live_rows: Pointer<i32>,
    }

    #[derive(Default)]
    struct Entries { offset_bytes: i32, ratio: i32, per_page: i32, is_fp8: bool, }

    struct Pairing { is_at_start: bool, is_by_halves: bool, }

    struct RotateHeads for rotate_heads {
        pool: Pool,
        rotary: Rotary,
        x: Pointer<f32>,
        stride: i32,
        pairing: Pairing,
        normalises: bool,
        /// It may be null.
        weights: Pointer<[f32; 2]>,
        epsilon: f32,
        out: Pointer<u32>,
    }

    struct Latent {
        column: i32,
        size: i32,
        normalised: i32,
        weights: Pointer<f32>,
        /// It may be null.
        biases: Pointer<f32>,
        epsilon: f32,
        /// Their ratio is 0 if it is not cached.
        entries: Entries,
        pairing: Pairing,
    }

    struct SplitLatents for split_latents {
        pool: Pool,
        rotary: Rotary,
        x: Pointer<f32>,
        stride: i32,
        first: Latent,
        second: Latent,
        third: Latent,
        out: Pointer<u32>,
    }

    struct Compress for compress {
        pool: Pool,
        entries: Entries,
        tails: Ring,
        rotary: Rotary,
        candidates: Pointer<[f32; 2]>,
        stride: i32,
        biases: Pointer<[f32; 2]>,
        weights: Pointer<[f32; 2]>,
        epsilon: f32,
        /// It may be null.
        unrotated: Pointer<u32>,
    }

    struct FillWindow for fill_window { pool: Pool, window: Ring, latest: Pointer<Quad>, }

    /// Each row's shortlist. With a null list, it has every entry.
    struct Blocks { list: Pointer<i32>, most: i32, entries: i32, }

    /// Of the rows from `first_row` on. A row with no more than `most` keys needs none.
    struct KeyScores { values: Pointer<f32>, stride: i32, first_row: i32, most: i32, within: Blocks, }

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

    struct SelectBest for select_best {
        pool: Pool,
        ratio: i32,
        scores: KeyScores,
        best: Pointer<i32>,
        /// The shortlist to make, if the grid is rows x 2.
        made: Blocks,
    }

    struct AttendCompressed for attend_compressed {
        pool: Pool,
        entries: Entries,
        window: Ring,
        window_tokens: i32,
        sees_whole_drafts: bool,
        rotary: Rotary,
        latest: Pointer<Quad>,
        selected: Pointer<i32>,
        most: i32,
        queries: Pointer<Quad>,
        heads: i32,
        /// It may be null.
        sinks: Pointer<f32>,
        /// From a product to a power of two.
        scale: f32,
        partials: Pointer<[f32; 4]>,
        arrivals: Pointer<i32>,
        out: Pointer<u32>,
    }

    // ngrams.cu

    #[derive(Pod, Zeroable)]
    struct NgramHead { first_row: u64, rows: u32, tokens: i32, }

    struct LookUpNgrams for look_up_ngrams {
        pool: Pool,
        history: Entries,
        classes: Pointer<f32>,
        padding: f32,
        multipliers: Pointer<u64>,
        heads: Pointer<NgramHead>,
        head_count: i32,
        table: Pointer<u32>,
        row_words: i32,
        is_fp8: bool,
        /// In a row.
        pairs: i32,
        out: Pointer<u32>,
        out_stride: i32,
    }

    struct AddRecalled for add_recalled {
        recalled: Pointer<f32>,
        live_rows: Pointer<i32>,
        weights: Pointer<f32>,
        width: i32,
        epsilon: f32,
        least_product: f32,
        streams: Pointer<f32>,
    }

    // recurrence.cu

    /// One layer, and this rank's groups of it.
    struct Recurrent {
        pool: Pool,
        projected: Pointer<f32>,
        stride: i32,
        /// The columns of the first group of all.
        queries: i32,
        keys: i32,
        values: i32,
        first_group: i32,
        groups: i32,
        groups_per_cache_head: i32,
        /// In each group.
        heads: i32,
        value_size: i32,
        taps: i32,
        recent: Ring,
        is_delta: bool,
        convolved: Pointer<f32>,
        scanned: Pointer<f32>,
    }

    struct Convolve for convolve { layer: Recurrent, weights: Pointer<f32>, }

    struct Scan for scan {
        layer: Recurrent,
        first_rows: Pointer<i32>,
        live_spans: Pointer<i32>,
        states: Ring,
        /// The columns of the first head of all.
        steps: i32,
        strengths: i32,
        rates: Pointer<f32>,
        step_biases: Pointer<f32>,
        /// It may be null.
        skips: Pointer<f32>,
        least_step: f32,
        most_step: f32,
    }

    struct GateAndNormalise for gate_and_normalise {
        layer: Recurrent,
        /// The column of this rank's first.
        gates: i32,
        size: i32,
        weights: Pointer<f32>,
        epsilon: f32,
        out: Pointer<u32>,
        out_stride: i32,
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
