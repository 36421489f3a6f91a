//! The arguments of a layer's kernels: products, experts, plain attention and hyper-connections.

use super::*;

declare! {
    ---

    // The products, and experts.cu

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

    /// Which tile of a product's rows and of its features a block computes, in which of how many parts of a row.
    struct Block { rows: i32, features: i32, part: i32, parts: i32, }

    /// Each has so many tiles of rows.
    struct LinearPair for linear_pair { first: Linear, second: Linear, first_blocks: i32, first_tiles: i32, second_tiles: i32, }

    struct Choice { expert: i32, grouped_row: i32, weight: f32, }

    struct Choices { choices: Pointer<Choice>, chosen: i32, live_rows: Pointer<i32>, }

    struct Scores { values: Pointer<f32>, stride: i32, last: i32, has_shared: bool, }

    /// Where the choices of so many rows are listed, expert by expert.
    #[derive(Default)]
    struct ExpertLists { rows: i32, tile_rows: i32, tile_count: i32, sources: Pointer<i32>, tiles: Pointer<ExpertTile>, }

    /// The lists have no rows if they are left to `group_choices`.
    struct Listing { lists: ExpertLists, arrivals: Pointer<i32>, }

    struct ChooseBySoftmax for choose_by_softmax {
        routes: Choices,
        scores: Scores,
        weights_sum_to_one: bool,
        listing: Listing,
    }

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
        listing: Listing,
    }

    struct GroupChoices for group_choices { routes: Choices, lists: ExpertLists, }

    struct MixExperts for mix_experts {
        routes: Choices,
        results: Pointer<[f32; 4]>,
        stride: i32,
        quads: i32,
        /// It may be null.
        shared: Pointer<[f32; 4]>,
        shared_stride: i32,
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

    // streams.cu

    /// With a null `x` nothing is written, and with a null `out` nothing is read. A null `read_by` reads the first stream.
    struct Passage {
        x: Pointer<f32>,
        written_by: Pointer<f32>,
        read_by: Pointer<f32>,
        weights: Pointer<[f32; 4]>,
        epsilon: f32,
        out: Pointer<[u32; 2]>,
    }

    struct GateStreams for gate_streams {
        streams: Pointer<f32>,
        live_rows: Pointer<i32>,
        first_row: i32,
        end_row: i32,
        block_rows: i32,
        weights: Pointer<f32>,
        count: i32,
        gates: Pointer<f32>,
        stride: i32,
        partials: Pointer<f32>,
        arrivals: Pointer<i32>,
        biases: Pointer<f32>,
        scales: Pointer<f32>,
        rounds: i32,
        norm_epsilon: f32,
        epsilon: f32,
        passage: Passage,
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
}
