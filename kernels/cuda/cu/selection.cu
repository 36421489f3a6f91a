// Selects the entries that a row attends to.

// A warp scores 32 keys for 16 heads at a time. Spare lanes repeat the last key or head.
DEVICE void score_warp(const ScoreKeys& a, int row, int first, int visible) {
    int group = threadIdx.x % 32 / 4, part = threadIdx.x % 4, quads = a.size / 8, heads = a.heads;
    const uint4* keys[4];
#pragma unroll
    for (int octet = 0; octet < 4; octet++) {
        int key = min(first + octet * 8 + group, visible - 1);
        keys[octet] = (const uint4*)entry_of(a.pool, a.pool.rows[row], a.keys, key, 2 * a.size);
    }
    const uint4* queries = a.queries + (u64)row * heads * quads;
    const float* weights = a.weights + (u64)row * a.weights_stride;
    float totals[8] = {};
    for (int head = group; head < (heads + 15) / 16 * 16; head += 16) {
        float sums[4][4] = {};
        for (int quad = part; quad < quads; quad += 4) {
            uint4 upper = queries[min(head, heads - 1) * quads + quad],
                  lower = queries[min(head + 8, heads - 1) * quads + quad];
#pragma unroll
            for (int octet = 0; octet < 4; octet++) score_slab(sums[octet], upper, lower, keys[octet][quad]);
        }
        float upper = head < heads ? weights[head] : 0.0f, lower = head + 8 < heads ? weights[head + 8] : 0.0f;
#pragma unroll
        for (int at = 0; at < 8; at++) {
            totals[at] = fmaf(fmaxf(sums[at / 2][at % 2], 0.0f), upper, totals[at]);
            totals[at] = fmaf(fmaxf(sums[at / 2][2 + at % 2], 0.0f), lower, totals[at]);
        }
    }
#pragma unroll
    for (int at = 0; at < 8; at++) {
        for (int distance = 4; distance < 32; distance *= 2)
            totals[at] += __shfl_xor_sync(WHOLE_WARP, totals[at], distance);
        int key = first + at / 2 * 8 + 2 * part + at % 2;
        if (group == 0 && key < visible) a.scores.values[(u64)blockIdx.y * a.scores.stride + key] = totals[at];
    }
}

// The grid is some blocks x rows. Their number does not depend on the context, so that a graph can have them.
KERNEL(score_keys, BLOCK_KEYS, ScoreKeys) {
    int row = a.scores.first_row + blockIdx.y;
    if (!begin_row(a.pool.live_rows, row)) return;
    int visible = (a.pool.rows[row].position + 1) / a.keys.ratio;
    if (visible <= a.scores.most) return;
    for (int first = blockIdx.x * BLOCK_KEYS + threadIdx.x / 32 * 32; first < visible;
         first += gridDim.x * BLOCK_KEYS) {
        score_warp(a, row, first, visible);
    }
}

// A block for each row. It finds the least score that is taken, a byte at a time, and then lists them in order.
KERNEL(select_best, 256, SelectBest) {
    __shared__ int counts[256], ties[256];
    int row = a.scores.first_row + blockIdx.x, most = a.scores.most;
    if (!begin_row(a.pool.live_rows, row)) return;
    int own = threadIdx.x, visible = (a.pool.rows[row].position + 1) / a.ratio, *best = a.best + (u64)row * most;
    const float* scores = a.scores.values + (u64)blockIdx.x * a.scores.stride;
    if (visible <= most) {
        for (int entry = own; entry < visible; entry += 256) best[entry] = entry;
        return;
    }
    auto level = [&](int entry) { return rank_of(scores[entry], 0) >> 32; };
    u64 least = 0;
    int wanted = most;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[own] = 0;
        __syncthreads();
        for (int entry = own; entry < visible; entry += 256) {
            if ((level(entry) ^ least) >> (shift + 8) == 0) atomicAdd(&counts[level(entry) >> shift & 255], 1);
        }
        __syncthreads();
        int digit = 255;
        while (counts[digit] < wanted) wanted -= counts[digit--];
        least |= (u64)digit << shift;
        __syncthreads();
    }

    // `wanted` is now the number of those that equal it.
    int each = (visible + 255) / 256, end = min((own + 1) * each, visible), above = 0, tied = 0;
    for (int entry = own * each; entry < end; entry++) above += level(entry) > least, tied += level(entry) == least;
    counts[own] = above, ties[own] = tied;
    __syncthreads();
    above = tied = 0;
    for (int other = 0; own * each < end && other < own; other++) above += counts[other], tied += ties[other];
    int place = above + min(tied, wanted);
    for (int entry = own * each; entry < end; entry++) {
        if (level(entry) > least || (level(entry) == least && tied++ < wanted)) best[place++] = entry;
    }
}
