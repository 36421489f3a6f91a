// Activations times a weight matrix, on the tensor cores. It is compiled once for each `Tile` of tile.rs.
//
// Every tile adds an output's products 16 inputs at a time, from the first to the last. No sum is split among warps,
// so all tiles give the same bits, and a row's result does not depend on the batch. With INPUTS in fp8 it is 32 at a
// time, which gives other bits.
//
// A block has ACROSS x DOWN warps that multiply, each with PANELS panels and OCTETS times 8 rows. Any further warps
// only copy. Each of the pipeline's STAGES holds DEPTH slabs.

constexpr int BLOCK_PANELS = ACROSS * PANELS, FEATURES = 16 * BLOCK_PANELS, ROWS = DOWN * OCTETS * 8;
constexpr int SLAB_QUADS = slab_quads(ENCODING), WEIGHT_QUADS = BLOCK_PANELS * DEPTH * SLAB_QUADS,
              X_QUADS = DEPTH * ROWS * 4;
// Then wgmma still reads the last step's stage when the next step begins. With more slabs, ptxas would serialise it.
constexpr bool OVERLAPS = BY_WARPGROUP && DEPTH == 2;
constexpr int AHEAD = STAGES - 1 - OVERLAPS;
// A stage has this many quads of each row, and the block copies this many rows at once.
constexpr int ROW_QUADS = 4 * DEPTH, ROWS_AT_ONCE = THREADS / ROW_QUADS, X_TURNS = ceil_div(ROWS, ROWS_AT_ONCE);
constexpr unsigned NO_ROW = ~0u;

static_assert(BLOCK_PANELS % 2 == 0 && (PANELS == 1 || PANELS % 2 == 0),
              "a gate and its up features meet in one block");
static_assert(DEPTH % 2 == 0 && THREADS % ROW_QUADS == 0 && AHEAD > 0, "slabs are copied in pairs");
static_assert(!BY_WARPGROUP || (ACROSS % 4 == 0 && THREADS == 32 * ACROSS * DOWN), "wgmma takes four warps");

// The last two are stored, or rounded, once their function has been taken.
enum Output { STORE, ADD, GATED, ROUND, CAPPED, SQUARED_RELU };

typedef float Sums[PANELS][OCTETS][4];
typedef uint4 SlabWeights[PANELS][2];

DEVICE uint4* x_stage(int step) { return dynamic_shared() + step % STAGES * X_QUADS; }

DEVICE uint4* weight_stage(int step) { return dynamic_shared() + STAGES * X_QUADS + step % STAGES * WEIGHT_QUADS; }

// Two slabs of all the rows lie together, 128 bytes a row. Swizzling the quads spreads them over the banks.
DEVICE int x_place(int row, int quad) { return (quad / 8 * ROWS + row) * 8 + (quad ^ row) % 8; }

DEVICE int weight_place(int feature, int quad) {
    return (quad / 8 * FEATURES + feature) * 8 + (quad ^ feature / 2) % 8;
}

// Fills stages. What lies beyond the last row, panel or slab becomes zeros.
struct Fetcher {
    // At the block's first panel.
    const uint4* weights;
    const uint4* x;
    int panels, slabs;
    // Where each of this thread's rows starts in `x`.
    unsigned row_starts[X_TURNS];

    DEVICE void find_rows(const int* sources, Block block, int first_row, int end) {
#pragma unroll
        for (int turn = 0; turn < X_TURNS; turn++) {
            int row = first_row + turn * ROWS_AT_ONCE + threadIdx.x / ROW_QUADS;
            row_starts[turn] =
                row < end ? ((sources ? sources[row] : row) * block.parts + block.part) * slabs * 4 : NO_ROW;
        }
    }

    DEVICE void fetch_x(int step) const {
        if (step * DEPTH >= slabs) return;
        int quad = threadIdx.x % ROW_QUADS, within = step * ROW_QUADS + quad;
#pragma unroll
        for (int turn = 0; turn < X_TURNS; turn++) {
            int row = turn * ROWS_AT_ONCE + threadIdx.x / ROW_QUADS;
            if (ROWS % ROWS_AT_ONCE && row >= ROWS) break;
            bool exists = row_starts[turn] != NO_ROW && within < 4 * slabs;
            copy_async(x_stage(step) + x_place(row, quad), x + (row_starts[turn] + within), exists);
        }
    }

    DEVICE void fetch_weights(int step) const {
        if (step * DEPTH >= slabs) return;
#pragma unroll
        for (int first = 0; first < WEIGHT_QUADS; first += THREADS) {
            int at = first + threadIdx.x;
            if (WEIGHT_QUADS % THREADS && at >= WEIGHT_QUADS) break;
            if constexpr (ENCODING == BF16) {
                int feature = first / ROW_QUADS + threadIdx.x / ROW_QUADS, quad = threadIdx.x % ROW_QUADS;
                int within = step * ROW_QUADS + quad;
                bool exists = feature < 16 * panels && within < 4 * slabs;
                copy_async(weight_stage(step) + weight_place(feature, quad), weights + (feature * 4 * slabs + within),
                           exists);
            } else {
                int panel = at / (DEPTH * SLAB_QUADS), within = step * DEPTH * SLAB_QUADS + at % (DEPTH * SLAB_QUADS);
                bool exists = panel < panels && within < slabs * SLAB_QUADS;
                copy_async(weight_stage(step) + at, weights + (panel * slabs * SLAB_QUADS + within), exists);
            }
        }
    }

    DEVICE void fetch(int step) const {
        fetch_weights(step);
        fetch_x(step);
        commit_copies();
    }
};

// One warp's part of the block's tile.
struct Warp {
    int first_panel, first_row;
    Sums sums;

    // A lane's two rows of the instruction are neighbouring features, so that it can write them together.
    DEVICE void load(SlabWeights& weights, int step, int slab) const {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            if constexpr (ENCODING == BF16) {
                int feature = (first_panel + panel) * 16 + lane % 8 * 2 + lane / 8 % 2, quad = slab * 4 + lane / 16;
                weights[panel][0] = load_matrices(weight_stage(step) + weight_place(feature, quad));
                weights[panel][1] = load_matrices(weight_stage(step) + weight_place(feature, quad + 2));
            } else {
                const uint4* codes = weight_stage(step) + ((first_panel + panel) * DEPTH + slab) * SLAB_QUADS;
                widen_slab<ENCODING, FOLDS_SCALES>(weights[panel], codes);
            }
        }
    }

    DEVICE void multiply(const SlabWeights& weights, int step, int slab) {
        if constexpr (BY_WARPGROUP) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u64 x = describe_operand(x_stage(step) + x_place(first_row, slab * 4 + half * 2), 16, 1024, true);
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++) wgmma<0>(sums[panel], weights[panel][half], x);
            }
        } else {
            int lane = threadIdx.x % 32;
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                uint4 x =
                    load_matrices(x_stage(step) + (first_row + octet * 8) * 8 + x_place(lane % 8, slab * 4 + lane / 8));
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++) mma(sums[panel][octet], weights[panel][0], x.x, x.y);
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++) mma(sums[panel][octet], weights[panel][1], x.z, x.w);
            }
        }
    }

    DEVICE void multiply_codes(int step, int slab) {
        int lane = threadIdx.x % 32;
        SlabCodes<ENCODING, INPUTS == BLOCK_SCALED_INPUTS> weights[PANELS];
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            weights[panel].load(weight_stage(step) + ((first_panel + panel) * DEPTH + slab) * SLAB_QUADS);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint4* rows = x_stage(step) + (first_row + octet * 8) * 8;
            auto scale_of = [&](int row) { return __uint_as_float(rows[x_place(row, slab * 4 + 2)].x << 23); };
            uint4 x = load_matrices(rows + x_place(lane % 8, slab * 4 + lane / 8));
            float2 row_scales = {scale_of(lane % 4 * 2), scale_of(lane % 4 * 2 + 1)};
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) weights[panel].multiply(sums[panel][octet], x, row_scales);
        }
    }

    // Multiplies one stage, and meanwhile starts to fill a later one.
    DEVICE void take_step(const Fetcher& fetcher, int step, bool multiplies) {
        SlabWeights weights[DEPTH];
        if constexpr (!BY_WARPGROUP) {
            fetcher.fetch(step + AHEAD);
            if (!multiplies) return;
#pragma unroll
            for (int slab = 0; slab < DEPTH; slab++) {
                if constexpr (INPUTS == BF16_INPUTS)
                    load(weights[slab], step, slab), multiply(weights[slab], step, slab);
                else multiply_codes(step, slab);
            }
        } else if constexpr (OVERLAPS) {
#pragma unroll
            for (int slab = 0; slab < DEPTH; slab++) {
                load(weights[slab], step, slab);
                begin_wgmma();
                multiply(weights[slab], step, slab);
                commit_wgmma();
                if (slab == 0) fetcher.fetch(step + AHEAD);
                await_wgmma<1>();
            }
        } else {
#pragma unroll
            for (int slab = 0; slab < DEPTH; slab++) load(weights[slab], step, slab);
            begin_wgmma();
#pragma unroll
            for (int slab = 0; slab < DEPTH; slab++) multiply(weights[slab], step, slab);
            commit_wgmma();
            fetcher.fetch(step + AHEAD);
            await_wgmma<0>();
        }
    }

    DEVICE void pin() {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) pin_registers(sums[panel]);
    }

    // `function` takes a sum, and which of the lane's two features it is of.
    template <class Function> DEVICE void transform(int panel, Function function) {
#pragma unroll
        for (int index = 0; index < 4 * OCTETS; index++) {
            float& sum = sums[panel][index / 4][index % 4];
            sum = function(sum, index % 4 / 2);
        }
    }

    // `affine` is at the block's first panel, and has `panels` of them.
    DEVICE void finish_sums(const Linear& a, const float4* affine, int panels) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            if (a.affine && first_panel + panel < panels) {
                float4 own = affine[(first_panel + panel) * 8 + threadIdx.x % 32 / 4];
                transform(panel,
                          [&](float sum, int odd) { return fmaf(sum, odd ? own.z : own.x, odd ? own.w : own.y); });
            }
            if (a.output == SQUARED_RELU)
                transform(panel, [](float sum, int) { return sum < 0.0f ? 0.0f : sum * sum; });
            if (a.output == CAPPED) {
                float limit = a.gating.limit, slope = 2.0f / limit;
                transform(panel, [&](float sum, int) { return fmaf(2.0f * limit, sigmoid(slope * sum), -limit); });
            }
        }
    }

    // A lane has two features of 2 OCTETS rows, and `slot` counts those rows.
    DEVICE float2 pair(int panel, int slot) const {
        return {sums[panel][slot / 2][slot % 2], sums[panel][slot / 2][2 + slot % 2]};
    }
};

// With one panel to a warp, a gate's up features are in the next warp, which passes them on here.
DEVICE float2& passed_up(int slot) {
    return ((float2*)dynamic_shared())[slot * THREADS / 2 + threadIdx.x / 64 * 32 + threadIdx.x % 32];
}

template <int OUTPUT> DEVICE void write(const Linear& a, Block block, const Warp& warp, int first_row, int end) {
    // Old values are loaded some at a time, since a load could not pass the store before it.
    constexpr int AT_ONCE = OCTETS < 4 ? 2 * OCTETS : 8;
    int lane = threadIdx.x % 32;
    auto row_of = [&](int slot) { return first_row + warp.first_row + slot / 2 * 8 + lane % 4 * 2 + slot % 2; };
#pragma unroll
    for (int first = 0; first < 2 * OCTETS; first += AT_ONCE) {
#pragma unroll
        for (int own = 0; own < PANELS; own += OUTPUT == GATED ? 2 : 1) {
            int panel = block.features * BLOCK_PANELS + warp.first_panel + own;
            if (panel >= a.panels) break;
            int column = (block.part * a.panels + panel) * (OUTPUT == GATED ? 4 : 8) + lane / 4;
            auto place = [&](int slot) { return (u64)row_of(slot) * a.out_stride + column; };
            float2 old[AT_ONCE];
#pragma unroll
            for (int slot = first; OUTPUT == ADD && slot < first + AT_ONCE; slot++) {
                old[slot - first] = row_of(slot) < end ? ((const float2*)a.out)[place(slot)] : float2{};
            }
#pragma unroll
            for (int slot = first; slot < first + AT_ONCE; slot++) {
                if (row_of(slot) >= end) continue;
                float2 value = warp.pair(own, slot);
                if (OUTPUT == ADD) value = {old[slot - first].x + value.x, old[slot - first].y + value.y};
                if (OUTPUT == GATED) {
                    float2 up = PANELS == 1 ? passed_up(slot) : warp.pair((own + 1) % PANELS, slot);
                    value = {gated(value.x, up.x, a.gating), gated(value.y, up.y, a.gating)};
                }
                if (OUTPUT == STORE || OUTPUT == ADD) ((float2*)a.out)[place(slot)] = value;
                if (OUTPUT == GATED || OUTPUT == ROUND) a.out[place(slot)] = bf16_pair(value.x, value.y);
            }
        }
    }
}

// Computes up to ROWS rows.
DEVICE void run_tile(const Linear& a, Block block, Fetcher& fetcher, u64 first_panel, int first_row, int end) {
    // The shuffle tells the compiler that a warp's lanes agree, which wgmma's descriptors need.
    int number = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
    Warp warp = {number % ACROSS * PANELS, number / ACROSS * OCTETS * 8, {}};
    bool has_work = number < ACROSS * DOWN && warp.first_panel < fetcher.panels && first_row + warp.first_row < end;

    // The weights do not depend on earlier kernels, so the memory is kept busy while those end.
#pragma unroll 1
    for (int step = 0; step < AHEAD; step++) fetcher.fetch_weights(step);
    await_earlier_kernels();
    fetcher.find_rows(a.sources, block, first_row, end);
#pragma unroll 1
    for (int step = 0; step < AHEAD; step++) {
        fetcher.fetch_x(step);
        commit_copies();
    }

    if constexpr (BY_WARPGROUP) warp.pin();
#pragma unroll 1
    for (int step = 0; step * DEPTH < a.slabs; step++) {
        await_copies<AHEAD - 1>();
        if constexpr (BY_WARPGROUP) show_copies_to_wgmma();
        // Everyone's copies for this step have landed, and everyone has left the stage that is filled next.
        __syncthreads();
        warp.take_step(fetcher, step, has_work);
    }
    if constexpr (BY_WARPGROUP) {
        await_wgmma<0>();
        warp.pin();
    }

    warp.finish_sums(a, a.affine + first_panel * 8, fetcher.panels);
    if (PANELS == 1 && a.output == GATED) {
        __syncthreads();
#pragma unroll
        for (int slot = 0; slot < 2 * OCTETS; slot++) {
            if (number % 2) passed_up(slot) = warp.pair(0, slot);
        }
        __syncthreads();
        has_work &= number % 2 == 0;
    }
    if (has_work && (a.output == STORE || a.output == CAPPED)) write<STORE>(a, block, warp, first_row, end);
    if (has_work && a.output == ADD) write<ADD>(a, block, warp, first_row, end);
    if (has_work && a.output == GATED) write<GATED>(a, block, warp, first_row, end);
    if (has_work && (a.output == ROUND || a.output == SQUARED_RELU)) write<ROUND>(a, block, warp, first_row, end);
}

DEVICE bool awaits_tiles(const Linear& a) { return a.tiles && !a.are_tiles_ready; }

// With a list of tiles, `a.weights` is every expert's matrix, and `a.panels` counts one of them.
DEVICE void multiply_block(const Linear& a, Block block) {
    // Waiting first means that the next kernel finds the list ready.
    if (awaits_tiles(a)) await_earlier_kernels();
    release_next_kernel();
    int own_row = block.rows * ROWS;
    ExpertTile tile = {0, own_row, min(min(own_row + ROWS, a.rows), *a.live_rows)};
    // Before its wait, this multiprocessor's cache might still have the last layer's list.
    const ExpertTile* listed = a.tiles + block.rows;
    if (a.tiles) tile = {__ldcg(&listed->expert), __ldcg(&listed->first_row), __ldcg(&listed->end)};
    u64 first_panel = (u64)(tile.expert + block.part) * a.panels + block.features * BLOCK_PANELS;
    Fetcher fetcher = {
        a.weights + first_panel * a.slabs * SLAB_QUADS, a.x, a.panels - block.features * BLOCK_PANELS, a.slabs, {}};
#pragma unroll 1
    for (int first_row = tile.first_row; first_row < tile.end; first_row += ROWS) {
        if (first_row > tile.first_row) __syncthreads();
        run_tile(a, block, fetcher, first_panel, first_row, tile.end);
    }
    await_earlier_kernels();
}
