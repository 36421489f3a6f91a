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
    const float* x = a.x + (u64)blockIdx.x * a.stride + blockIdx.y * SIZE;
    float2 value = is_used ? float2{x[from.first], x[from.second]} : float2{};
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

// The tails of this thread's two dimensions of an entry, for the span of `row`, which is this block's.
struct Tails {
    Tail even = {NO_SCORE, 0.0f, 0.0f}, odd = even;
    Tail* saved;

    // They take in the positions before `end`.
    DEVICE Tails(const Compress& a, const Row& row, int entry, int end)
        : saved((Tail*)in_ring(a.pool, row, a.tails, entry, SIZE * sizeof(Tail)) + 2 * threadIdx.x) {
        int ratio = a.entries.ratio, parts = a.tails.rows, first = max(entry + 1 - parts, 0) * ratio;
        if (first < row.start) even = saved[0], odd = saved[1];
        for (int position = max(first, row.start); position < end; position++) {
            int at = (position / ratio + parts - 1 - entry) * PAIRS + threadIdx.x;
            const float2* own = a.candidates + (u64)(blockIdx.x - (row.position - position)) * a.stride;
            float2 value = own[at], gate = own[parts * PAIRS + at],
                   bias = a.biases[position % ratio * parts * PAIRS + at];
            even.add(gate.x + bias.x, value.x);
            odd.add(gate.y + bias.y, value.y);
        }
    }
};

DEVICE void complete(const Compress& a, const Row& row, int entry) {
    int end = (entry + 1) * a.entries.ratio;
    float2 mean = {0.0f, 0.0f};
    if (threadIdx.x < PAIRS) {
        Tails own(a, row, entry, end);
        mean = {own.even.sum / own.even.total, own.odd.sum / own.odd.total};
    }
    mean = normalise(mean, a.weights, a.epsilon);
    if (threadIdx.x >= PAIRS) return;
    u64 last_row = blockIdx.x - (row.position + 1 - end);
    if (a.unrotated) a.unrotated[last_row * PAIRS + threadIdx.x] = bf16_pair(mean.x, mean.y);
    unsigned rotated = rotate_pair(a.rotary, mean, threadIdx.x, SIZE, entry * a.entries.ratio);
    store_pair(a.pool, row, a.entries, entry, SIZE, threadIdx.x, rotated);
}

// A block for each row makes the entry that it completes, if any. The new tails take the places of the old, so an entry
// that began before the span is left to the span's last row, which then saves them.
KERNEL(compress, THREADS, Compress) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    Row row = a.pool.rows[blockIdx.x];
    int ratio = a.entries.ratio, parts = a.tails.rows, own = row.position / ratio;
    bool completes = (row.position + 1) % ratio == 0, is_last = row.position + 1 == row.end;
    if (a.unrotated && !completes && threadIdx.x < PAIRS) a.unrotated[(u64)blockIdx.x * PAIRS + threadIdx.x] = 0;
    int first_fresh = row.start ? ceil_div(row.start, ratio) + parts - 1 : 0;
#pragma unroll 1
    for (int entry = row.start / ratio; is_last && entry < min(first_fresh, row.end / ratio); entry++)
        complete(a, row, entry);
    if (completes && own >= first_fresh) complete(a, row, own);
    if (!is_last || row.kept == row.start || threadIdx.x >= PAIRS) return;
    for (int entry = row.kept / ratio; entry < row.kept / ratio + parts; entry++) {
        Tails tails(a, row, entry, row.kept);
        tails.saved[0] = tails.even, tails.saved[1] = tails.odd;
    }
}

// A block for each row, and a thread for each quad.
KERNEL(fill_window, threads_for(SIZE / 8, 1024), FillWindow) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    Row row = a.pool.rows[blockIdx.x];
    if (row.position >= row.kept || row.kept - row.position > a.window.rows || threadIdx.x >= SIZE / 8) return;
    uint4* out = (uint4*)in_ring(a.pool, row, a.window, row.position, 2 * SIZE);
    out[threadIdx.x] = a.latest[(u64)blockIdx.x * (SIZE / 8) + threadIdx.x];
}
