// Normalises and rotates a step's heads, and writes its keys and values to the cache.

constexpr int HALF = HEAD_SIZE / 2, EACH = ceil_div(HALF, 32);

// A lane has every 32nd pair of a head's dimensions. Those that turn come first.
struct Pairs {
    int turned;
    float sines[EACH] = {}, cosines[EACH] = {};

    DEVICE Pairs(const Rotary& rotary, Coordinates at) : turned(rotary.pairs) {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            u64 bit = turn < 2 ? 1ull << pair(turn) % 64 : 0;
            int position = rotary.down & bit ? at.down : rotary.across & bit ? at.across : at.time;
            if (pair(turn) < turned)
                sincosf((float)position * rotary.frequencies[pair(turn)], &sines[turn], &cosines[turn]);
            sines[turn] *= rotary.magnitude, cosines[turn] *= rotary.magnitude;
        }
    }

    DEVICE int pair(int turn) const { return turn * 32 + threadIdx.x % 32; }
    DEVICE int first(int turn) const { return pair(turn) < turned ? pair(turn) : 2 * pair(turn); }
    DEVICE int second(int turn) const { return pair(turn) < turned ? pair(turn) + turned : 2 * pair(turn) + 1; }
};

// The whole block takes it.
DEVICE float inverse_rms(const float* values, int count, float epsilon) {
    float squares = 0.0f;
    for (int quad = threadIdx.x; quad < count / 4; quad += blockDim.x)
        squares = add_squares(((const float4*)values)[quad], squares);
    return 1.0f / sqrtf(sum_block(squares) / (float)count + epsilon);
}

// A warp takes it. `head` counts this rank's queries, then its keys and its values. `across` has the scales of the
// queries and of the keys, if each are normalised together.
DEVICE void take_head(const RotateAndCache& a, const Row& row, const Pairs& pairs, int head, float2 across) {
    int first_key = a.cache.queries, first_value = first_key + a.cache.kv_heads;
    bool is_query = head < first_key, is_value = head >= first_value;
    int own_head = head - (is_query ? 0 : is_value ? first_value : first_key);
    int column = (is_query ? a.queries : is_value ? a.values : a.keys) + own_head * HEAD_SIZE;
    float* own = a.qkv + (u64)blockIdx.x * a.stride + column;
    float2 values[EACH] = {};
    float squares = 0.0f;
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        if (pairs.pair(turn) >= HALF) break;
        float2 value = values[turn] = {own[pairs.first(turn)], own[pairs.second(turn)]};
        squares = fmaf(value.x, value.x, fmaf(value.y, value.y, squares));
    }
    const float* norm = a.norms && !is_value ? a.norms + (a.all_queries ? column : is_query ? 0 : HEAD_SIZE) : nullptr;
    float scale = 1.0f;
    if (norm && a.all_queries) scale = is_query ? across.x : across.y;
    else if (norm || a.normalises_values) scale = 1.0f / sqrtf(sum_warp(squares) / (float)HEAD_SIZE + a.epsilon);

    int slot = row.position % SUBPAGE_TOKENS;
    HeadCache cache = {a.cache, row.pages, row.start, (int)blockIdx.x - (row.position - row.start), own_head};
    uint4* cached = is_query ? nullptr : cache.find(row.position / SUBPAGE_TOKENS) + (is_value ? STORED_KEY_QUADS : 0);
    auto store = [&](int dimension, float value) {
        if (is_query) own[dimension] = value;
        else if (IS_FP8) ((unsigned char*)cached)[quad_place(slot, dimension / 8) * 8 + dimension % 8] = to_fp8(value);
        else ((bf16*)(cached + quad_place(slot, dimension / 8)))[dimension % 8] = to_bf16(value);
    };
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        if (pairs.pair(turn) >= HALF) break;
        float2 value = {values[turn].x * scale, values[turn].y * scale};
        if (norm) value = {value.x * norm[pairs.first(turn)], value.y * norm[pairs.second(turn)]};
        float sine = pairs.sines[turn], cosine = pairs.cosines[turn];
        if (!is_value && pairs.pair(turn) < pairs.turned)
            value = {value.x * cosine - value.y * sine, value.y * cosine + value.x * sine};
        store(pairs.first(turn), value.x);
        store(pairs.second(turn), value.y);
    }
    // Attention multiplies the rest of the subpage's values by 0, and what was left there might not be finite in bf16.
    if constexpr (!IS_FP8) {
        if (!is_value || row.position + 1 < row.end) return;
        for (int index = (slot + 1) * HEAD_SIZE / 8 + threadIdx.x % 32; index < KEY_QUADS; index += 32)
            cached[quad_place(index / (HEAD_SIZE / 8), index % (HEAD_SIZE / 8))] = {};
    }
}

// The grid is rows x groups of heads. A norm across heads reads what the warps then overwrite, so it has one group.
KERNEL(rotate_and_cache, 32 * BLOCK_HEADS, RotateAndCache) {
    release_next_kernel();
    if ((int)blockIdx.x >= *a.live_rows) return await_earlier_kernels();
    Row row = a.rows[blockIdx.x];
    Pairs pairs(a.rotary, row.coordinates);
    await_earlier_kernels();

    float2 across = {};
    if (a.all_queries) {
        const float* all = a.qkv + (u64)blockIdx.x * a.stride;
        across.x = inverse_rms(all, a.all_queries, a.epsilon);
        across.y = inverse_rms(all + a.all_queries, a.all_queries / a.cache.queries_per_kv, a.epsilon);
    }
#pragma unroll 1
    for (int head = blockIdx.y * BLOCK_HEADS + threadIdx.x / 32; head < a.cache.queries + 2 * a.cache.kv_heads;
         head += gridDim.y * BLOCK_HEADS) {
        take_head(a, row, pairs, head, across);
    }
}

// Moves what a window keeps of the overflow into its ring. The grid is the overflow's slots x KV heads.
KERNEL(keep_window, 128, KeepWindow) {
    follow_earlier_kernels();
    int first = blockIdx.x * SUBPAGE_TOKENS;
    for (int index = first; index < min(first + SUBPAGE_TOKENS, *a.live_rows); index++) {
        Row row = a.rows[index];
        HeadCache cache = {a.cache, row.pages, row.start, index - (row.position - row.start), (int)blockIdx.y};
        int subpage = row.position / SUBPAGE_TOKENS;
        bool is_kept = subpage + a.cache.ring.rows > (row.end - 1) / SUBPAGE_TOKENS;
        if (row.position % SUBPAGE_TOKENS != 0 || !cache.is_in_overflow(subpage) || !is_kept) continue;
        uint4 *from = cache.find(subpage), *to = cache.in_ring(subpage);
#pragma unroll 4
        for (int quad = threadIdx.x; quad < 2 * STORED_KEY_QUADS; quad += blockDim.x) to[quad] = from[quad];
    }
}
