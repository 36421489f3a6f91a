// Writes what compressed attention reads: rotated heads, entries and windows, each of SIZE values.

constexpr int PAIRS = SIZE / 2, THREADS = threads_for(PAIRS, 1024);

// Each thread has a pair of the head, and any spare ones have zeros. `weights` may be null.
DEVICE float2 normalise(float2 value, const float2* weights, float epsilon) {
    float scale = 1.0f / sqrtf(sum_block(value.x * value.x + value.y * value.y) / (float)SIZE + epsilon);
    float2 by = weights && threadIdx.x < PAIRS ? weights[threadIdx.x] : float2{1.0f, 1.0f};
    return {value.x * scale * by.x, value.y * scale * by.y};
}

// The grid is rows x heads.
KERNEL(rotate_heads, THREADS, RotateHeads) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    bool is_used = threadIdx.x < PAIRS;
    u64 head = (u64)blockIdx.x * gridDim.y + blockIdx.y, at = head * PAIRS + threadIdx.x;
    Sources from(a.pairing, threadIdx.x, SIZE, a.rotary.pairs);
    float2 value = is_used ? float2{a.x[head * SIZE + from.first], a.x[head * SIZE + from.second]} : float2{};
    if (a.normalises) value = normalise(value, a.weights, a.epsilon);
    if (is_used) a.out[at] = rotate_pair(a.rotary, value, threadIdx.x, SIZE, a.pool.rows[blockIdx.x].position);
}

// One dimension of an entry that is under way.
struct Tail {
    float largest, total, sum;

    DEVICE void add(float gate, float value) {
        float next = fmaxf(largest, gate), kept = expf(largest - next), weight = expf(gate - next);
        largest = next;
        total = fmaf(total, kept, weight);
        sum = fmaf(sum, kept, weight * value);
    }
};

// It is launched twice, since the new tails take the places of those that the complete entries read. First a block for
// each row makes the entry that it completes, if any. Then the grid is rows x parts, and each span's last kept row
// saves.
KERNEL(compress, THREADS, Compress) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    Row row = a.pool.rows[blockIdx.x];
    int ratio = a.entries.ratio, parts = a.tails.rows;
    unsigned* unrotated =
        a.unrotated && threadIdx.x < PAIRS ? a.unrotated + (u64)blockIdx.x * PAIRS + threadIdx.x : nullptr;
    if (unrotated) *unrotated = 0;
    if (a.saves ? row.position + 1 != row.kept : (row.position + 1) % ratio != 0) return;
    int entry = a.saves ? row.kept / ratio + blockIdx.y : row.position / ratio,
        first = max(entry + 1 - parts, 0) * ratio;
    float2 mean = {0.0f, 0.0f};
    if (threadIdx.x < PAIRS) {
        Tail* saved = (Tail*)in_ring(a.pool, row, a.tails, entry, SIZE * sizeof(Tail)) + 2 * threadIdx.x;
        Tail even = {NO_SCORE, 0.0f, 0.0f}, odd = even;
        if (first < row.start) even = saved[0], odd = saved[1];
        for (int position = max(first, row.start); position <= row.position; position++) {
            int at = (position / ratio + parts - 1 - entry) * PAIRS + threadIdx.x;
            const float2* own = a.candidates + (u64)(blockIdx.x - (row.position - position)) * 2 * parts * PAIRS;
            float2 value = own[at], gate = own[parts * PAIRS + at],
                   bias = a.biases[position % ratio * parts * PAIRS + at];
            even.add(gate.x + bias.x, value.x);
            odd.add(gate.y + bias.y, value.y);
        }
        if (a.saves) saved[0] = even, saved[1] = odd;
        mean = {even.sum / even.total, odd.sum / odd.total};
    }
    if (a.saves) return;
    mean = normalise(mean, a.weights, a.epsilon);
    if (unrotated) *unrotated = bf16_pair(mean.x, mean.y);
    if (threadIdx.x >= PAIRS) return;
    unsigned rotated = rotate_pair(a.rotary, mean, threadIdx.x, SIZE, entry * ratio);
    store_pair(a.pool, row, a.entries, entry, SIZE, threadIdx.x, rotated);
}

// A block for each row, and a thread for each quad.
KERNEL(fill_window, threads_for(SIZE / 8, 1024), FillWindow) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    Row row = a.pool.rows[blockIdx.x];
    if (row.position >= row.kept || row.kept - row.position > a.window.rows || threadIdx.x >= SIZE / 8) return;
    uint4* out = (uint4*)in_ring(a.pool, row, a.window, row.position, 2 * SIZE);
    out[threadIdx.x] = a.latest[(u64)blockIdx.x * (SIZE / 8) + threadIdx.x];
}
