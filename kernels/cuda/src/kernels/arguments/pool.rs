//! The arguments of the kernels that find entries, windows and states by pool.cuh.

use super::*;

declare! {
    ---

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

    #[derive(Default)]
    struct Pairing { is_at_start: bool, is_by_halves: bool, }

    #[derive(Default)]
    struct RotateHeads {
        heads: i32,
        size: i32,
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

    #[derive(Default)]
    struct Compress {
        /// It is 0 if there is nothing to do.
        size: i32,
        entries: Entries,
        tails: Ring,
        candidates: Pointer<[f32; 2]>,
        stride: i32,
        biases: Pointer<[f32; 2]>,
        weights: Pointer<[f32; 2]>,
        epsilon: f32,
        /// It may be null.
        unrotated: Pointer<u32>,
    }

    struct PrepareHeads for prepare_heads {
        pool: Pool,
        rotary: Rotary,
        first_compression: Compress,
        second_compression: Compress,
        first_rotation: RotateHeads,
        second_rotation: RotateHeads,
        third_rotation: RotateHeads,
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
        /// Room for each block's own selection, if several share a row.
        finalists: Pointer<i32>,
        arrivals: Pointer<i32>,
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
        /// Unless it is null, every block counts itself here, and the last one fills the window.
        finished: Pointer<i32>,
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
}
