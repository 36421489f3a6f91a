// Selects the entries that a row attends to.

// The entries that a row may choose from, in rising order. Its newest block is the last, and may not be full.
struct Candidates {
    const int* blocks;
    int size, count;

    DEVICE Candidates(const Blocks& within, int row, int visible)
        : blocks(within.list ? within.list + (u64)row * within.most : nullptr), size(within.entries), count(visible) {
        if (blocks) count -= max(ceil_div(visible, size) - within.most, 0) * size;
    }

    DEVICE int entry(int index) const { return blocks ? blocks[index / size] * size + index % size : index; }
};

// A warp scores 32 keys for 16 heads at a time. Spare lanes repeat the last key or head.
DEVICE void score_warp(const ScoreKeys& a, int row, int first, const Candidates& candidates) {
    int group = threadIdx.x % 32 / 4, part = threadIdx.x % 4, quads = a.size / 8, heads = a.heads;
    const uint4* keys[4];
#pragma unroll
    for (int octet = 0; octet < 4; octet++) {
        int key = candidates.entry(min(first + octet * 8 + group, candidates.count - 1));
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
        if (group == 0 && key < candidates.count) a.scores.values[(u64)blockIdx.y * a.scores.stride + key] = totals[at];
    }
}

// The grid is some blocks x rows. Their number does not depend on the context, so that a graph can have them.
KERNEL(score_keys, BLOCK_KEYS, ScoreKeys) {
    int row = a.scores.first_row + blockIdx.y;
    if (!begin_row(a.pool.live_rows, row)) return;
    Candidates candidates(a.scores.within, row, (a.pool.rows[row].position + 1) / a.keys.ratio);
    if (candidates.count <= a.scores.most) return;
    for (int first = blockIdx.x * BLOCK_KEYS + threadIdx.x / 32 * 32; first < candidates.count;
         first += gridDim.x * BLOCK_KEYS) {
        score_warp(a, row, first, candidates);
    }
}

// Gives `take` each of the `most` best of `count` things, with its place among them. It finds the least level that is
// taken, a byte at a time, and then lists them in order.
template <class Level, class Take> DEVICE void take_best(int count, int most, Level level, Take take) {
    __shared__ int counts[256];
    int own = threadIdx.x, wanted = most;
    u64 least = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[own] = 0;
        __syncthreads();
        for (int index = own; index < count; index += 256) {
            if ((level(index) ^ least) >> (shift + 8) == 0) atomicAdd(&counts[level(index) >> shift & 255], 1);
        }
        __syncthreads();
        int digit = 255;
        while (counts[digit] < wanted) wanted -= counts[digit--];
        least |= (u64)digit << shift;
        __syncthreads();
    }

    // `wanted` is now the number of those that equal it.
    int each = (count + 255) / 256, end = min((own + 1) * each, count), above = 0, tied = 0;
    for (int index = own * each; index < end; index++) above += level(index) > least, tied += level(index) == least;
    above = sum_before(above), tied = sum_before(tied);
    int place = above + min(tied, wanted);
    for (int index = own * each; index < end; index++) {
        if (level(index) > least || (level(index) == least && tied++ < wanted)) take(place++, index);
    }
}

// The grid is rows x (its entries, and perhaps its shortlist) x blocks that share a row's entries. Each of those takes
// the best of its own part, and the last to end takes the best of theirs.
KERNEL(select_best, 256, SelectBest) {
    int row = a.scores.first_row + blockIdx.x;
    if (!begin_row(a.pool.live_rows, row)) return;
    Candidates candidates(a.scores.within, row, (a.pool.rows[row].position + 1) / a.ratio);
    bool picks_blocks = blockIdx.y == 1;
    int size = picks_blocks ? a.made.entries : 1, most = picks_blocks ? a.made.most : a.scores.most;
    int count = ceil_div(candidates.count, size), *best = (picks_blocks ? a.made.list : a.best) + (u64)row * most;
    // Both rounds are then about as long.
    int parts = picks_blocks ? 1 : max(min((int)sqrtf((float)(count / most)), (int)gridDim.z), 1);
    if ((int)blockIdx.z >= parts) return;
    if (count <= most) {
        for (int index = threadIdx.x; index < count; index += 256) best[index] = candidates.entry(index);
        return;
    }
    const float* scores = a.scores.values + (u64)blockIdx.x * a.scores.stride;
    auto level = [&](int index) {
        if (picks_blocks && index + 1 == count) return (u64)0xffffffffu;
        float score = scores[index * size];
        for (int at = 1; at < size; at++) score = fmaxf(score, scores[index * size + at]);
        return rank_of(score, 0) >> 32;
    };
    int* finalists = a.finalists + (u64)blockIdx.x * gridDim.z * most;
    if (parts > 1) {
        int first = (u64)blockIdx.z * count / parts, end = (u64)(blockIdx.z + 1) * count / parts;
        auto keep = [&](int place, int index) { finalists[blockIdx.z * most + place] = first + index; };
        take_best(end - first, most, [&](int index) { return level(first + index); }, keep);
        if (!is_last_to_arrive(a.arrivals + blockIdx.x, parts)) return;
    }
    auto finalist = [&](int index) { return parts > 1 ? __ldcg(finalists + index) : index; };
    auto keep = [&](int place, int index) { best[place] = candidates.entry(finalist(index)); };
    take_best(parts > 1 ? parts * most : count, most, [&](int index) { return level(finalist(index)); }, keep);
}
