// Adjusts and rotates a step's heads, and writes its keys and values to their pages.

constexpr int HALF = HEAD_SIZE / 2, EACH = ceil_div(HALF, 32);

// The grid is rows x groups of heads, with a warp for each head. A lane has dimensions d and d + HALF.
KERNEL(rotate_and_cache, 32 * BLOCK_HEADS, RotateAndCache) {
    release_next_kernel();
    int lane = threadIdx.x % 32, head = blockIdx.y * BLOCK_HEADS + threadIdx.x / 32;
    int first_key = a.cache.queries, first_value = first_key + a.cache.kv_heads;
    if ((int)blockIdx.x >= *a.live_rows || head >= first_value + a.cache.kv_heads) return await_earlier_kernels();
    Row row = a.rows[blockIdx.x];
    int page = row.pages[row.position / PAGE_TOKENS], slot = row.position % PAGE_TOKENS;
    bool is_rotated = head < first_value;
    float sines[EACH] = {}, cosines[EACH] = {};
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int pair = turn * 32 + lane;
        if (is_rotated && pair < HALF)
            sincosf((float)row.position * a.rotary.frequencies[pair], &sines[turn], &cosines[turn]);
    }
    await_earlier_kernels();

    float* own = a.qkv + (u64)blockIdx.x * a.stride + head * HEAD_SIZE;
    float2 values[EACH] = {};
    float squares = 0.0f;
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int pair = turn * 32 + lane;
        if (pair >= HALF) break;
        float2 value = {own[pair], own[pair + HALF]};
        if (a.bias)
            value = {value.x + a.bias[head * HEAD_SIZE + pair], value.y + a.bias[head * HEAD_SIZE + pair + HALF]};
        squares = fmaf(value.x, value.x, fmaf(value.y, value.y, squares));
        values[turn] = value;
    }
    const float* norm = a.norms && is_rotated ? a.norms + (head < first_key ? 0 : HEAD_SIZE) : nullptr;
    float scale = norm ? 1.0f / sqrtf(sum_warp(squares) / (float)HEAD_SIZE + a.epsilon) : 1.0f;

    uint4* cached =
        is_rotated ? page_of(a.cache, page, head - first_key) : page_of(a.cache, page, head - first_value) + KEY_QUADS;
    auto store = [&](int dimension, float value) {
        if (head < first_key) own[dimension] = value;
        else ((bf16*)(cached + quad_place(slot, dimension / 8)))[dimension % 8] = to_bf16(value);
    };
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int pair = turn * 32 + lane;
        if (pair >= HALF) break;
        float2 value = values[turn];
        if (norm) value = {value.x * scale * norm[pair], value.y * scale * norm[pair + HALF]};
        float sine = sines[turn] * a.rotary.magnitude, cosine = cosines[turn] * a.rotary.magnitude;
        if (is_rotated) value = {value.x * cosine - value.y * sine, value.y * cosine + value.x * sine};
        store(pair, value.x);
        store(pair + HALF, value.y);
    }
    // Attention multiplies the rest of the page's values by 0, and what its last owner left there might not be finite.
    if (is_rotated || row.position + 1 < row.end) return;
    for (int index = (slot + 1) * HEAD_SIZE / 8 + lane; index < KEY_QUADS; index += 32) {
        cached[quad_place(index / (HEAD_SIZE / 8), index % (HEAD_SIZE / 8))] = {};
    }
}
