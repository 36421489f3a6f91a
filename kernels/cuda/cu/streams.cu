// Hyper-connections. A row's gates are one to read each stream, one to write each, and one from each stream to each.
// A row has STREAMS streams of WIDTH values.

constexpr int QUADS = STREAMS * WIDTH / 4, WIDTH_THREADS = threads_for(WIDTH, BLOCK_COLUMNS);

// A block for each gate, and one more for the sum of squares. A row's blocks run together, while it is in the cache.
KERNEL(project_streams, threads_for(QUADS / 4, 256), ProjectStreams) {
    int row = blockIdx.x / (a.count + 1), gate = blockIdx.x % (a.count + 1);
    if (!begin_row(a.live_rows, row)) return;
    const float4* streams = a.streams + (u64)row * QUADS;
    const float4* weights = gate == a.count ? streams : a.weights + (u64)gate * QUADS;
    float sum = 0.0f;
    for (int quad = threadIdx.x; quad < QUADS; quad += blockDim.x) {
        float4 own = streams[quad], by = weights[quad];
        sum = fmaf(own.x, by.x, fmaf(own.y, by.y, fmaf(own.z, by.z, fmaf(own.w, by.w, sum))));
    }
    sum = sum_block(sum);
    if (threadIdx.x == 0) a.gates[(u64)row * a.stride + gate] = sum;
}

// A block for each row, and a thread for each gate. Sinkhorn's rounds make the gates between streams add up to one,
// both from each and to each.
KERNEL(activate_gates, threads_for((2 + STREAMS) * STREAMS, 1024), ActivateGates) {
    __shared__ float between[2][STREAMS * STREAMS];
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    float* gates = a.gates + (u64)blockIdx.x * a.stride;
    bool has_gate = (int)threadIdx.x < a.count;
    int kind = has_gate ? min((int)threadIdx.x / STREAMS, 2) : 0, at = threadIdx.x - 2 * STREAMS;
    float scale = 1.0f / sqrtf(gates[a.count] / (float)(STREAMS * WIDTH) + a.norm_epsilon);
    float own = has_gate ? gates[threadIdx.x] * scale * a.scales[kind] + a.biases[threadIdx.x] : 0.0f;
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
