// Hyper-connections. A row's gates are one to read each stream, one to write each, and one from each stream to each.
// A row has STREAMS streams of WIDTH values.

constexpr int WIDTH_QUADS = WIDTH / 4, WIDTH_THREADS = threads_for(WIDTH, BLOCK_COLUMNS);
// One for each gate, and the sum of squares.
constexpr int MOST_SUMS = (2 + STREAMS) * STREAMS + 1;
constexpr int THREADS = threads_for(WIDTH > MOST_SUMS ? WIDTH : MOST_SUMS, BLOCK_COLUMNS);

// One column of each stream takes in `added`. With no gates, each becomes that.
DEVICE void mix_column(float (&streams)[STREAMS], const float* gates, float added) {
    float old[STREAMS];
#pragma unroll
    for (int from = 0; from < STREAMS; from++) old[from] = streams[from];
#pragma unroll
    for (int to = 0; to < STREAMS; to++) {
        streams[to] = gates ? gates[STREAMS + to] * added : added;
#pragma unroll
        for (int from = 0; from < STREAMS; from++) {
            if (gates) streams[to] = fmaf(gates[(2 + from) * STREAMS + to], old[from], streams[to]);
        }
    }
}

// A thread for each gate. Sinkhorn's rounds make the gates between streams add up to one, both from each and to each.
DEVICE void activate(const GateStreams& a, const float* sums, float* gates) {
    __shared__ float between[2][STREAMS * STREAMS];
    bool has_gate = (int)threadIdx.x < a.count;
    int kind = has_gate ? min((int)threadIdx.x / STREAMS, 2) : 0, at = threadIdx.x - 2 * STREAMS;
    float scale = 1.0f / sqrtf(sums[a.count] / (float)(STREAMS * WIDTH) + a.norm_epsilon);
    float own = has_gate ? sums[threadIdx.x] * scale * a.scales[kind] + a.biases[threadIdx.x] : 0.0f;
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

DEVICE void read_and_normalise(const Passage& a, const float4* streams, const float* gates, uint2* out) {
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
            float4 own = __ldcg(streams + stream * WIDTH_QUADS + quad);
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

// This block's part of its rows' sums, to `partials`. It first writes to its columns of the streams.
DEVICE void project(const GateStreams& a, int first, int rows, float* partials) {
    __shared__ float of_warp[GATED_ROWS][MOST_SUMS][THREADS / 32];
    int column = blockIdx.y * THREADS + threadIdx.x;
    float own[GATED_ROWS][STREAMS] = {};
#pragma unroll
    for (int row = 0; row < GATED_ROWS; row++) {
        if (row >= rows || column >= WIDTH) continue;
        u64 at = first + row;
        float* streams = a.streams + at * STREAMS * WIDTH + column;
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) own[row][stream] = streams[stream * WIDTH];
        if (!a.passage.x) continue;
        mix_column(own[row], a.passage.written_by + at * a.stride, a.passage.x[at * WIDTH + column]);
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) streams[stream * WIDTH] = own[row][stream];
    }
#pragma unroll 5
    for (int gate = 0; gate <= a.count; gate++) {
        float by[STREAMS];
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++)
            by[stream] =
                gate < a.count && column < WIDTH ? a.weights[(gate * STREAMS + stream) * WIDTH + column] : 0.0f;
#pragma unroll
        for (int row = 0; row < GATED_ROWS; row++) {
            if (row >= rows) continue;
            float sum = 0.0f;
#pragma unroll
            for (int stream = 0; stream < STREAMS; stream++)
                sum = fmaf(own[row][stream], gate < a.count ? by[stream] : own[row][stream], sum);
            sum = sum_warp(sum);
            if (threadIdx.x % 32 == 0) of_warp[row][gate][threadIdx.x / 32] = sum;
        }
    }
    __syncthreads();
    for (int row = 0; row < rows && (int)threadIdx.x <= a.count; row++) {
        float sum = 0.0f;
        for (float part : of_warp[row][threadIdx.x]) sum += part;
        partials[(row * gridDim.y + blockIdx.y) * (a.count + 1) + threadIdx.x] = sum;
    }
}

// The grid is groups of rows x parts of a stream. The last of a group's blocks to end adds up the parts, in order, and
// does the rest.
KERNEL(gate_streams, THREADS, GateStreams) {
    __shared__ float sums[MOST_SUMS];
    int first = a.first_row + blockIdx.x * a.block_rows, rows = min(a.block_rows, min(*a.live_rows, a.end_row) - first);
    follow_earlier_kernels();
    if (rows <= 0) return;
    float* partials = a.partials + (u64)(first - a.first_row) * gridDim.y * (a.count + 1);
    project(a, first, rows, partials);
    if (!is_last_to_arrive(a.arrivals + blockIdx.x, gridDim.y)) return;
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
        float sum = 0.0f;
        for (int part = 0; part < (int)gridDim.y && (int)threadIdx.x <= a.count; part++)
            sum += __ldcg(partials + (row * gridDim.y + part) * (a.count + 1) + threadIdx.x);
        if ((int)threadIdx.x <= a.count) sums[threadIdx.x] = sum;
        __syncthreads();
        u64 at = first + row;
        activate(a, sums, a.gates + at * a.stride);
        __syncthreads();
        const float* by = a.passage.read_by ? a.passage.read_by + at * a.stride : nullptr;
        const float4* streams = (const float4*)a.streams + at * STREAMS * WIDTH_QUADS;
        if (a.passage.out) read_and_normalise(a.passage, streams, by, a.passage.out + at * WIDTH_QUADS);
    }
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
    float own[STREAMS];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) own[stream] = streams[stream * WIDTH];
    mix_column(own, gates, a.x[(u64)blockIdx.x * WIDTH + column]);
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) streams[stream * WIDTH] = own[stream];
}
