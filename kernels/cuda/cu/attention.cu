// Attention over paged keys and values. It is compiled once for each `AttentionBlock` of attention_block.rs.
//
// A query takes its context in splits at fixed positions. Each split gets a softmax of its own, built from tiles at
// fixed positions, and the splits are merged in order. A long span's rows merge theirs as they go. A short span's
// splits run side by side, and the last to end merges them by the same formula, so both get the same bits.
//
// A row here is one query head of one token. A block has GROUPS x PARTS warps: each group has 16 rows, and each part
// sums its share of the values' dimensions.

constexpr int THREADS = 32 * GROUPS * PARTS, ROWS = 16 * GROUPS, OWN_OCTETS = HEAD_SIZE / 8 / PARTS;
constexpr int TILE_SUBPAGES = TILE_TOKENS / SUBPAGE_TOKENS, TILE_KEY_QUADS = TILE_SUBPAGES * KEY_QUADS,
              QUERY_QUADS = ROWS * HEAD_SIZE / 8;
// These rows are multiplied together or not at all.
constexpr int ROW_UNIT = BY_WARPGROUP ? 64 : 16;

static_assert(OWN_OCTETS % 2 == 0 && SPLIT_TOKENS % TILE_TOKENS == 0 && ROWS % ROW_UNIT == 0,
              "the block does not fit the heads");

// Shared memory has the queries, and then the stages: each a tile's keys and then its values, all laid out as
// subpages are.
DEVICE uint4* stage_of(int position) {
    return dynamic_shared() + QUERY_QUADS + (unsigned)position / TILE_TOKENS % STAGES * 2 * TILE_KEY_QUADS;
}

typedef float TileScores[2 * TILE_SUBPAGES][4];

struct Softmax : RowSums<OWN_OCTETS> {
    // Turns a row's scores into weights. A tile that the row cannot see leaves it exactly as it was.
    DEVICE void weigh(int row, TileScores& scores) {
        float scale = LOG2_E / sqrtf((float)HEAD_SIZE), of_tile = minus_infinity();
#pragma unroll
        for (int index = 0; index < 4 * TILE_SUBPAGES; index++)
            of_tile = fmaxf(of_tile, scores[index / 2][2 * row + index % 2]);
        of_tile = fmaxf(of_tile, __shfl_xor_sync(WHOLE_WARP, of_tile, 1));
        of_tile = fmaxf(of_tile, __shfl_xor_sync(WHOLE_WARP, of_tile, 2));
        float kept = Rescale(largest[row], of_tile * scale).old;
        total[row] *= kept;
#pragma unroll
        for (int index = 0; index < 2 * OWN_OCTETS; index++) sums[index / 2][2 * row + index % 2] *= kept;
#pragma unroll
        for (int index = 0; index < 4 * TILE_SUBPAGES; index++) {
            float& score = scores[index / 2][2 * row + index % 2];
            score = fast_exp2(fmaf(score, scale, -largest[row]));
            total[row] += score;
        }
    }

    // `values` is at this warp's first dimension.
    DEVICE void add_values(const TileScores& scores, const uint4* values) {
        int lane = threadIdx.x % 32;
        uint4 weights[TILE_SUBPAGES];
#pragma unroll
        for (int subpage = 0; subpage < TILE_SUBPAGES; subpage++) {
            const float *low = scores[2 * subpage], *high = scores[2 * subpage + 1];
            weights[subpage] = {bf16_pair(low[0], low[1]), bf16_pair(low[2], low[3]), bf16_pair(high[0], high[1]),
                                bf16_pair(high[2], high[3])};
        }
        if constexpr (BY_WARPGROUP) {
            pin_registers(sums);
            begin_wgmma();
#pragma unroll
            for (int subpage = 0; subpage < TILE_SUBPAGES; subpage++) {
                wgmma<1>(sums, weights[subpage],
                         describe_operand(values + subpage * KEY_QUADS, 16 * HEAD_SIZE, 128, false));
            }
            commit_wgmma();
            await_wgmma<0>();
            pin_registers(sums);
        } else {
#pragma unroll
            for (int index = 0; index < TILE_SUBPAGES * OWN_OCTETS / 2; index++) {
                int subpage = index / (OWN_OCTETS / 2), octet = index % (OWN_OCTETS / 2) * 2;
                uint4 own = load_matrices_transposed(values + subpage * KEY_QUADS + octet * 8 +
                                                     quad_place(lane % 16, lane / 16));
                mma(sums[octet], weights[subpage], own.x, own.y);
                mma(sums[octet + 1], weights[subpage], own.z, own.w);
            }
        }
    }
};

// Multiplies a group's queries with a tile's keys. `meanwhile` runs while the tensor cores are busy.
template <class Meanwhile>
DEVICE void score_tile(TileScores& scores, int group, const uint4* keys, Meanwhile meanwhile) {
    int lane = threadIdx.x % 32;
    const uint4* own = dynamic_shared() + group * KEY_QUADS + quad_place(lane % 16, lane / 16);
    if constexpr (BY_WARPGROUP) {
        uint4 queries[HEAD_SIZE / 16];
#pragma unroll
        for (int index = 0; index < HEAD_SIZE / 16; index++) queries[index] = load_matrices(own + index * 16);
        pin_registers(scores);
        begin_wgmma();
#pragma unroll
        for (int index = 0; index < HEAD_SIZE / 16; index++) {
            wgmma<0>(scores, queries[index], describe_operand(keys + index * 16, 128, 16 * HEAD_SIZE, false));
        }
        commit_wgmma();
        meanwhile();
        await_wgmma<0>();
        pin_registers(scores);
    } else {
        meanwhile();
        // With heads of 128, two slabs at once leave sm_120 short of registers.
#pragma unroll(HEAD_SIZE == 128 && __CUDA_ARCH__ >= 1200 ? 1 : 2)
        for (int slab = 0; slab < HEAD_SIZE / 32; slab++) {
            uint4 low = load_matrices(own + slab * 32), high = load_matrices(own + slab * 32 + 16);
#pragma unroll
            for (int octet = 0; octet < 2 * TILE_SUBPAGES; octet++) {
                uint4 key = load_matrices(keys + octet * HEAD_SIZE + slab * 32 + lane);
                mma(scores[octet], low, key.x, key.y);
                mma(scores[octet], high, key.z, key.w);
            }
        }
    }
}

// What a split leaves for the merge.
struct Partial {
    float4 sums[HEAD_SIZE / 4];
    float2 largest_and_total, unused;
};

// One item for one KV head: up to ROWS of a span's rows, and either one split of their context or all of it.
struct Work {
    const Attend& a;
    AttentionItem item;
    int head;
    // This rank's queries of the KV head.
    int first_query, queries;
    // Among the span's.
    int first_row, rows;

    DEVICE Work(const Attend& a, int index)
        : a(a), item(a.items[index / a.cache.kv_heads]), head(index % a.cache.kv_heads) {
        first_query = max(head * a.cache.queries_per_kv - a.cache.skipped, 0);
        queries = min((head + 1) * a.cache.queries_per_kv - a.cache.skipped, a.cache.queries) - first_query;
        first_row = item.chunk * ROWS;
        rows = min(ROWS, item.tokens * queries - first_row);
    }

    DEVICE int position(int row) const { return item.start + (first_row + min(row, rows - 1)) / queries; }

    DEVICE bool sees_its_span() const { return !a.is_causal || (a.sees_whole_images && item.is_image); }

    DEVICE int last_seen(int row) const { return sees_its_span() ? item.start + item.tokens - 1 : position(row); }

    DEVICE int first_seen(int row) const { return max(position(row) - (a.window - 1), 0); }

    // Where a row starts in a tensor, in values.
    DEVICE u64 place(int row, int stride) const {
        return (u64)(item.first_row + (first_row + row) / queries) * stride +
               (first_query + (first_row + row) % queries) * HEAD_SIZE;
    }

    DEVICE Partial& partial(int split, int row) const {
        int of_split = item.tokens * a.cache.queries;
        return (
            (Partial*)a.partials)[item.first_partial + split * of_split + item.tokens * first_query + first_row + row];
    }

    DEVICE void load_queries() const {
        for (int quad = threadIdx.x; quad < ceil_div(rows, ROW_UNIT) * ROW_UNIT * HEAD_SIZE / 8; quad += THREADS) {
            int row = quad / HEAD_SIZE * 8 + quad % 8;
            const float4* from =
                (const float4*)(a.queries + place(min(row, rows - 1), a.qkv_stride)) + quad % HEAD_SIZE / 8 * 2;
            float4 low = from[0], high = from[1];
            dynamic_shared()[quad] = {bf16_pair(low.x, low.y), bf16_pair(low.z, low.w), bf16_pair(high.x, high.y),
                                      bf16_pair(high.z, high.w)};
        }
    }

    // Fills the stage for the tile at `start`, with the subpages that have positions from `first` to `last`.
    DEVICE void fetch(int start, int first, int last) const {
        // Only subpages that this step writes to depend on earlier kernels.
        if (start + TILE_TOKENS > item.start) await_earlier_kernels();
        if (start <= last) {
            HeadCache cache = {a.cache, item.pages, item.start, item.first_row, head};
            const uint4* sources[TILE_SUBPAGES];
#pragma unroll
            for (int subpage = 0; subpage < TILE_SUBPAGES; subpage++) {
                int within = min(max(start + subpage * SUBPAGE_TOKENS, first), last);
                sources[subpage] = cache.find(within / SUBPAGE_TOKENS);
            }
#pragma unroll
            for (int subpage = 0; subpage < TILE_SUBPAGES; subpage++) {
                const uint4* from = sources[subpage];
                uint4* to = stage_of(start) + subpage * KEY_QUADS;
                int own = start + subpage * SUBPAGE_TOKENS;
                bool exists = own <= last && own + SUBPAGE_TOKENS > first;
#pragma unroll
                for (int turn = 0; turn < KEY_QUADS; turn += THREADS) {
                    int quad = turn + threadIdx.x;
                    if (KEY_QUADS % THREADS && quad >= KEY_QUADS) break;
                    if constexpr (IS_FP8) {
                        const uint2* codes = (const uint2*)from + quad;
                        uint2 keys = exists ? codes[0] : uint2{}, values = exists ? codes[KEY_QUADS] : uint2{};
                        to[quad] = widen_fp8(keys), to[TILE_KEY_QUADS + quad] = widen_fp8(values);
                    } else {
                        copy_async(to + quad, from + quad, exists);
                        copy_async(to + TILE_KEY_QUADS + quad, from + KEY_QUADS + quad, exists);
                    }
                }
            }
        }
        commit_copies();
    }

    DEVICE Softmax attend(int group, int part) const {
        int lane = threadIdx.x % 32, first = first_seen(0), last = last_seen(ROWS);
        int first_seen_by_all = first_seen(ROWS), last_seen_by_all = last_seen(0);
        if (item.splits > 1) {
            int own = (item.first_split + item.split) * SPLIT_TOKENS;
            first = max(first, own), last = min(last, own + SPLIT_TOKENS - 1);
        }
        int first_tile = first <= last ? first / TILE_TOKENS * TILE_TOKENS : last + 1;
        // They are kept, or found again for each masked tile, whichever leaves the assembler enough registers.
        int positions[2];
        auto find_positions = [&] {
            positions[0] = position(group * 16 + lane / 4), positions[1] = position(group * 16 + lane / 4 + 8);
        };
        if constexpr (BY_WARPGROUP) find_positions();
        bool has_rows = group * 16 / ROW_UNIT * ROW_UNIT < rows;
#pragma unroll 1
        for (int stage = 0; stage < STAGES - 1; stage++) fetch(first_tile + stage * TILE_TOKENS, first, last);
        await_earlier_kernels();
        load_queries();

        Softmax whole;
        for (int start = first_tile; start <= last;) {
            Softmax split;
#pragma unroll 1
            for (int split_last = min(last, start | (SPLIT_TOKENS - 1)); start <= split_last; start += TILE_TOKENS) {
                await_copies<STAGES - 2>();
                if constexpr (BY_WARPGROUP) show_copies_to_wgmma();
                // This tile has landed, and everyone has left the stage that is filled next.
                __syncthreads();
                auto fetch_next = [&] { fetch(start + (STAGES - 1) * TILE_TOKENS, first, last); };
                if (!has_rows) {
                    fetch_next();
                    continue;
                }
                TileScores scores = {};
                score_tile(scores, group, stage_of(start), fetch_next);
                if (start + TILE_TOKENS - 1 > last_seen_by_all || start < first_seen_by_all) {
                    if constexpr (!BY_WARPGROUP) find_positions();
#pragma unroll
                    for (int index = 0; index < 8 * TILE_SUBPAGES; index++) {
                        int key = start + index / 4 * 8 + lane % 4 * 2 + index % 2;
                        int own = positions[index / 2 % 2];
                        if (key > max(own, last_seen_by_all) || own - key >= a.window)
                            scores[index / 4][index % 4] = minus_infinity();
                    }
                }
                split.weigh(0, scores);
                split.weigh(1, scores);
                split.add_values(scores, stage_of(start) + TILE_KEY_QUADS + part * OWN_OCTETS * 8);
            }
            whole.merge(split);
        }
        return whole;
    }

    // What a row's sums are multiplied by, once all its splits are merged.
    DEVICE float share_of(int row, float largest, float total) const {
        if (a.sinks) total += fast_exp2(fmaf(a.sinks[first_query + (first_row + row) % queries], LOG2_E, -largest));
        return 1.0f / total;
    }

    // `gates` are the row's, or null.
    static DEVICE unsigned result(float2 sums, float share, const float2* gates, int pair) {
        float2 mean = {sums.x * share, sums.y * share};
        if (gates) mean = {mean.x * sigmoid(gates[pair].x), mean.y * sigmoid(gates[pair].y)};
        return bf16_pair(mean.x, mean.y);
    }

    DEVICE const float2* gates_of(int row) const {
        return a.gates ? (const float2*)(a.gates + place(row, a.qkv_stride)) : nullptr;
    }

    DEVICE void write(const Softmax& softmax, int group, int part) const {
        int lane = threadIdx.x % 32, first_pair = part * OWN_OCTETS * 4 + lane % 4;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int row = group * 16 + lane / 4 + 8 * side;
            if (row >= rows) break;
            float total = softmax.total[side], share = share_of(row, softmax.largest[side], total);
            const float2* gates = gates_of(row);
            unsigned* out = a.out + place(row, a.out_stride) / 2;
            Partial& own = partial(item.split, row);
            if (item.splits > 1 && first_pair == 0) own.largest_and_total = {softmax.largest[side], total};
#pragma unroll
            for (int octet = 0; octet < OWN_OCTETS; octet++) {
                float2 sums = {softmax.sums[octet][2 * side], softmax.sums[octet][2 * side + 1]};
                if (item.splits > 1) ((float2*)own.sums)[first_pair + octet * 4] = sums;
                else out[first_pair + octet * 4] = result(sums, share, gates, first_pair + octet * 4);
            }
        }
    }

    // Other blocks wrote the partials, so they are read past this multiprocessor's cache.
    DEVICE void merge_splits() const {
        for (int index = threadIdx.x; index < rows * HEAD_SIZE / 4; index += THREADS) {
            int row = index / (HEAD_SIZE / 4), quad = index % (HEAD_SIZE / 4);
            float largest = NO_SCORE, total = 0.0f;
            float4 sums = {};
#pragma unroll 8
            for (int split = 0; split < item.splits; split++) {
                float2 of_split = __ldcg(&partial(split, row).largest_and_total);
                float4 added = __ldcg(&partial(split, row).sums[quad]);
                Rescale rescale(largest, of_split.x);
                total = rescale(total, of_split.y);
                sums = {rescale(sums.x, added.x), rescale(sums.y, added.y), rescale(sums.z, added.z),
                        rescale(sums.w, added.w)};
            }
            float share = share_of(row, largest, total);
            ((uint2*)(a.out + place(row, a.out_stride) / 2))[quad] = {
                result({sums.x, sums.y}, share, gates_of(row), 2 * quad),
                result({sums.z, sums.w}, share, gates_of(row), 2 * quad + 1)};
        }
    }
};

// A graph's grid is fixed and the contexts are not, so each block takes work until there is none.
KERNEL(attend, THREADS, Attend) {
    release_next_kernel();
    int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), group = warp % GROUPS, part = warp / GROUPS;
#pragma unroll 1
    for (int index = blockIdx.x; index < *a.live_items * a.cache.kv_heads; index += gridDim.x) {
        Work work(a, index);
        if (work.rows <= 0) continue;
        work.write(work.attend(group, part), group, part);
        int* arrivals = a.arrivals + index - work.item.split * a.cache.kv_heads;
        if (work.item.splits > 1 && is_last_to_arrive(arrivals, work.item.splits)) work.merge_splits();
        __syncthreads();
    }
    await_earlier_kernels();
}
