// Hyper-connections. A row's gates are one to read each stream, one to write each, and one from each stream to each.
// A row has STREAMS streams of WIDTH values.

constexpr int WIDTH_QUADS = WIDTH / 4, QUADS = STREAMS * WIDTH_QUADS, WIDTH_THREADS = threads_for(WIDTH, BLOCK_COLUMNS);
constexpr int MOST_GATES = (2 + STREAMS) * STREAMS,
              THREADS = threads_for(QUADS / 4 > MOST_GATES ? QUADS / 4 : MOST_GATES, 256);

// A thread for each gate. Sinkhorn's rounds make the gates between streams add up to one, both from each and to each.
DEVICE void activate(const GateStreams& a, float* gates) {
    __shared__ float between[2][STREAMS * STREAMS];
    bool has_gate = (int)threadIdx.x < a.count;
    int kind = has_gate ? min((int)threadIdx.x / STREAMS, 2) : 0, at = threadIdx.x - 2 * STREAMS;
    float scale = 1.0f / sqrtf(__ldcg(gates + a.count) / (float)(STREAMS * WIDTH) + a.norm_epsilon);
    float own = has_gate ? __ldcg(gates + threadIdx.x) * scale * a.scales[kind] + a.biases[threadIdx.x] : 0.0f;
    if (kind < 2) own = kind == 0 ? 1.0f / (1.0f + expf(-own)) + a.epsilon : 2.0f / (1.0f + expf(-own));
    // Turn -1 takes the largest, and turn 0 ends the softmax.
    for (int turn = -1; a.count > STREAMS && turn < 2 * a.rounds; turn++) {
        float* all = between[turn & 1];
        if (kind == 2) all[at] = own;
        __syncthreads();
        if (kind < 2) continue;
        bool is_from_one = turn < 0 || turn % 2 == 0;
        float total = 0.0f, largest = own;
        for (int place = 0; place < STREAMS; place++) {
            float other = all[is_from_one ? at / STREAMS * STREAMS + place : place * STREAMS + at % STREAMS];
            total += other;
            largest = fmaxf(largest, other);
        }
        own = turn < 0 ? expf(own - largest) : turn == 0 ? own / total + a.epsilon : own / (total + a.epsilon);
    }
    if (has_gate) gates[threadIdx.x] = own;
}

DEVICE void read_and_normalise(const StreamReading& a, const float4* streams, const float* gates, uint2* out) {
    constexpr int EACH = ceil_div(WIDTH_QUADS, THREADS);
    float4 mixed[EACH] = {};
    float squares = 0.0f;
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int quad = turn * THREADS + threadIdx.x;
        float4& sum = mixed[turn];
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            if (quad >= WIDTH_QUADS || (!gates && stream > 0)) continue;
            float4 own = streams[stream * WIDTH_QUADS + quad];
            float by = gates ? __ldcg(gates + stream) : 1.0f;
            sum = {fmaf(by, own.x, sum.x), fmaf(by, own.y, sum.y), fmaf(by, own.z, sum.z), fmaf(by, own.w, sum.w)};
        }
        squares = add_squares(sum, squares);
    }
    float scale = 1.0f / sqrtf(sum_block(squares) / (float)WIDTH + a.epsilon);
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int quad = turn * THREADS + threadIdx.x;
        if (quad >= WIDTH_QUADS) continue;
        float4 own = mixed[turn], by = a.weights[quad];
        out[quad] = bf16_quad({own.x * scale * by.x, own.y * scale * by.y, own.z * scale * by.z, own.w * scale * by.w});
    }
}

// A block for each gate's product, and one more for the sum of squares. A row's blocks run together, while it is in
// the cache, and the last of them to end does the rest.
KERNEL(gate_streams, THREADS, GateStreams) {
    int row = blockIdx.x / (a.count + 1), gate = blockIdx.x % (a.count + 1);
    if (!begin_row(a.live_rows, row)) return;
    const float4* streams = a.streams + (u64)row * QUADS;
    const float4* weights = gate == a.count ? streams : a.weights + (u64)gate * QUADS;
    float sum = 0.0f, *gates = a.gates + (u64)row * a.stride;
    for (int quad = threadIdx.x; quad < QUADS; quad += blockDim.x) {
        float4 own = streams[quad], by = weights[quad];
        sum = fmaf(own.x, by.x, fmaf(own.y, by.y, fmaf(own.z, by.z, fmaf(own.w, by.w, sum))));
    }
    sum = sum_block(sum);
    if (threadIdx.x == 0) gates[gate] = sum;
    if (!is_last_to_arrive(a.arrivals + row, a.count + 1)) return;
    activate(a, gates);
    if (!a.reading.out) return;
    __syncthreads();
    const float* by = a.reading.gates ? a.reading.gates + (u64)row * a.stride : nullptr;
    read_and_normalise(a.reading, streams, by, a.reading.out + (u64)row * WIDTH_QUADS);
}

// The grid is rows x parts of a stream, and `a.gates` may be null. Both hold for the next too.
KERNEL(read_streams, WIDTH_THREADS, ReadStreams) {
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (!begin_row(a.live_rows, blockIdx.x) || column >= WIDTH) return;
    const float* streams = a.streams + (u64)blockIdx.x * STREAMS * WIDTH + column;
    const float* gates = a.gates ? a.gates + (u64)blockIdx.x * a.stride : nullptr;
    float sum = gates ? 0.0f : streams[0];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        if (gates) sum = fmaf(gates[stream], streams[stream * WIDTH], sum);
    }
    a.out[(u64)blockIdx.x * WIDTH + column] = sum;
}

KERNEL(write_streams, WIDTH_THREADS, WriteStreams) {
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (!begin_row(a.live_rows, blockIdx.x) || column >= WIDTH) return;
    float* streams = a.streams + (u64)blockIdx.x * STREAMS * WIDTH + column;
    const float* gates = a.gates ? a.gates + (u64)blockIdx.x * a.stride : nullptr;
    float old[STREAMS], added = a.x[(u64)blockIdx.x * WIDTH + column];
#pragma unroll
    for (int from = 0; from < STREAMS; from++) old[from] = streams[from * WIDTH];
#pragma unroll
    for (int to = 0; to < STREAMS; to++) {
        float sum = gates ? gates[STREAMS + to] * added : added;
#pragma unroll
        for (int from = 0; from < STREAMS; from++) {
            if (gates) sum = fmaf(gates[(2 + from) * STREAMS + to], old[from], sum);
        }
        streams[to * WIDTH] = sum;
    }
}
