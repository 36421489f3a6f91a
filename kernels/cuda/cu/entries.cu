// Writes what compressed attention reads: rotated heads and entries. A block has a thread for each pair of the largest.

// Spare threads have zeros. `weights` may be null.
DEVICE float2 normalise(float2 value, int size, const float2* weights, float epsilon) {
    float scale = 1.0f / sqrtf(sum_block(value.x * value.x + value.y * value.y) / (float)size + epsilon);
    float2 by = weights && (int)threadIdx.x < size / 2 ? weights[threadIdx.x] : float2{1.0f, 1.0f};
    return {value.x * scale * by.x, value.y * scale * by.y};
}

DEVICE void rotate_head(const PrepareHeads& step, const RotateHeads& a, int head) {
    bool is_used = (int)threadIdx.x < a.size / 2;
    u64 at = ((u64)blockIdx.x * a.heads + head) * (a.size / 2) + threadIdx.x;
    Sources from(a.pairing, threadIdx.x, a.size, step.rotary.pairs);
    const float* x = a.x + (u64)blockIdx.x * a.stride + head * a.size;
    float2 value = is_used ? float2{x[from.first], x[from.second]} : float2{};
    if (a.normalises) value = normalise(value, a.size, a.weights, a.epsilon);
    if (is_used) a.out[at] = rotate_pair(step.rotary, value, threadIdx.x, a.size, step.pool.rows[blockIdx.x].position);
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
    DEVICE Tails(const Pool& pool, const Compress& a, const Row& row, int entry, int end)
        : saved((Tail*)in_ring(pool, row, a.tails, entry, a.size * sizeof(Tail)) + 2 * threadIdx.x) {
        int ratio = a.entries.ratio, parts = a.tails.rows, pairs = a.size / 2,
            first = max(entry + 1 - parts, 0) * ratio;
        if (first < row.start) even = saved[0], odd = saved[1];
        for (int position = max(first, row.start); position < end; position++) {
            int at = (position / ratio + parts - 1 - entry) * pairs + threadIdx.x;
            const float2* own = a.candidates + (u64)(blockIdx.x - (row.position - position)) * a.stride;
            float2 value = own[at], gate = own[parts * pairs + at],
                   bias = a.biases[position % ratio * parts * pairs + at];
            even.add(gate.x + bias.x, value.x);
            odd.add(gate.y + bias.y, value.y);
        }
    }
};

DEVICE void complete(const PrepareHeads& step, const Compress& a, const Row& row, int entry) {
    int pairs = a.size / 2, end = (entry + 1) * a.entries.ratio;
    float2 mean = {0.0f, 0.0f};
    if ((int)threadIdx.x < pairs) {
        Tails own(step.pool, a, row, entry, end);
        mean = {own.even.sum / own.even.total, own.odd.sum / own.odd.total};
    }
    mean = normalise(mean, a.size, a.weights, a.epsilon);
    if ((int)threadIdx.x >= pairs) return;
    u64 last_row = blockIdx.x - (row.position + 1 - end);
    if (a.unrotated) a.unrotated[last_row * pairs + threadIdx.x] = bf16_pair(mean.x, mean.y);
    unsigned rotated = rotate_pair(step.rotary, mean, threadIdx.x, a.size, entry * a.entries.ratio);
    store_pair(step.pool, row, a.entries, entry, a.size, threadIdx.x, rotated);
}

// A block for each row makes the entry that it completes, if any. The new tails take the places of the old, so an entry
// that began before the span is left to the span's last row, which then saves them.
DEVICE void compress(const PrepareHeads& step, const Compress& a) {
    Row row = step.pool.rows[blockIdx.x];
    int ratio = a.entries.ratio, parts = a.tails.rows, pairs = a.size / 2, own = row.position / ratio;
    bool completes = (row.position + 1) % ratio == 0, is_last = row.position + 1 == row.end;
    if (a.unrotated && !completes && (int)threadIdx.x < pairs) a.unrotated[(u64)blockIdx.x * pairs + threadIdx.x] = 0;
    int first_fresh = row.start ? ceil_div(row.start, ratio) + parts - 1 : 0;
#pragma unroll 1
    for (int entry = row.start / ratio; is_last && entry < min(first_fresh, row.end / ratio); entry++)
        complete(step, a, row, entry);
    if (completes && own >= first_fresh) complete(step, a, row, own);
    if (!is_last || row.kept == row.start || (int)threadIdx.x >= pairs) return;
    for (int entry = row.kept / ratio; entry < row.kept / ratio + parts; entry++) {
        Tails tails(step.pool, a, row, entry, row.kept);
        tails.saved[0] = tails.even, tails.saved[1] = tails.odd;
    }
}

// The grid is rows x (a block for each compression, and then one for each head of each rotation).
KERNEL(prepare_heads, THREADS, PrepareHeads) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    int head = (int)blockIdx.y - (a.first_compression.size > 0) - (a.second_compression.size > 0);
    if (head < 0) return compress(a, blockIdx.y == 0 ? a.first_compression : a.second_compression);
    int second = a.first_rotation.heads, third = second + a.second_rotation.heads;
    const RotateHeads& own = head < second ? a.first_rotation : head < third ? a.second_rotation : a.third_rotation;
    rotate_head(a, own, head - (head < second ? 0 : head < third ? second : third));
}
