// Recurrent layers, for keys of KEY_SIZE: a convolution, a scan through each head's state, and a gated norm.
//
// The scan takes one token at a time, so a state is the same wherever steps end.

// Four neighbouring threads share one value's column of a state, and each keeps its quarter in registers.
constexpr int THREADS = 4 * SCAN_VALUES, KEY_QUADS = KEY_SIZE / 4, OWN_QUADS = KEY_QUADS / 4, TILE_TOKENS = 16;
constexpr float UNIT_EPSILON = 1e-6f;

// One of this rank's groups, of the span that has some row.
struct Group {
    const Recurrent& layer;
    int row_number, number;
    Row row;

    DEVICE Group(const Recurrent& layer, int row_number, int number)
        : layer(layer), row_number(row_number), number(number), row(layer.pool.rows[row_number]) {}

    DEVICE int values() const { return layer.heads * layer.value_size; }
    DEVICE int channels() const { return 2 * KEY_SIZE + values(); }
    DEVICE u64 row_of(int position) const { return row_number + position - row.position; }
    DEVICE const float* projected(int position) const { return layer.projected + row_of(position) * layer.stride; }

    DEVICE float* convolved(int position) const {
        return layer.convolved + (row_of(position) * layer.groups + number) * channels();
    }

    // One of the group's rows of a ring.
    DEVICE float* state(Ring ring, int index, int size) const {
        int together = layer.groups_per_cache_head;
        index += number % together * (ring.rows / together);
        return (float*)in_ring(layer.pool, row, ring, index, 4 * size, number / together);
    }

    DEVICE float* recent(int position) const { return state(layer.recent, position % (layer.taps - 1), channels()); }

    DEVICE int column_of(int channel) const {
        int group = layer.first_group + number;
        if (channel < KEY_SIZE) return layer.queries + group * KEY_SIZE + channel;
        if (channel < 2 * KEY_SIZE) return layer.keys + (group - 1) * KEY_SIZE + channel;
        return layer.values + group * values() + channel - 2 * KEY_SIZE;
    }
};

// The grid is rows x groups.
KERNEL(convolve, THREADS, Convolve) {
    if (!begin_row(a.layer.pool.live_rows, blockIdx.x)) return;
    Group group(a.layer, blockIdx.x, blockIdx.y);
    int taps = a.layer.taps, channels = group.channels(), position = group.row.position;
    const float* weights = a.weights + (u64)blockIdx.y * (taps + 1) * channels;
    float *out = group.convolved(position), query_squares = 0.0f, key_squares = 0.0f;
    for (int channel = threadIdx.x; channel < channels; channel += THREADS) {
        float sum = weights[taps * channels + channel];
        for (int earlier = max(position + 1 - taps, 0); earlier <= position; earlier++) {
            float x = earlier < group.row.start ? group.recent(earlier)[channel]
                                                : group.projected(earlier)[group.column_of(channel)];
            sum = fmaf(x, weights[(earlier + taps - 1 - position) * channels + channel], sum);
        }
        float own = out[channel] = sum * sigmoid(sum);
        if (channel < KEY_SIZE) query_squares = fmaf(own, own, query_squares);
        else if (channel < 2 * KEY_SIZE) key_squares = fmaf(own, own, key_squares);
    }
    if (!a.layer.is_delta) return;
    float of_query = 1.0f / sqrtf((sum_block(query_squares) + UNIT_EPSILON) * (float)KEY_SIZE);
    float of_key = 1.0f / sqrtf(sum_block(key_squares) + UNIT_EPSILON);
    for (int channel = threadIdx.x; channel < 2 * KEY_SIZE; channel += THREADS)
        out[channel] *= channel < KEY_SIZE ? of_query : of_key;
}

// Some tokens' inputs to one block of the scan.
struct ScanTile {
    float4 queries_and_keys[TILE_TOKENS][2 * KEY_QUADS];
    float values[TILE_TOKENS][SCAN_VALUES], decays[TILE_TOKENS], strengths[TILE_TOKENS];
};

DEVICE void load_tile(ScanTile& tile, const Scan& a, const Group& group, int start, int tokens, int first_value) {
    for (int index = threadIdx.x; index < tokens * 2 * KEY_QUADS; index += THREADS) {
        int token = index / (2 * KEY_QUADS), quad = index % (2 * KEY_QUADS);
        tile.queries_and_keys[token][quad] = ((const float4*)group.convolved(start + token))[quad];
    }
    for (int index = threadIdx.x; index < tokens * SCAN_VALUES; index += THREADS) {
        int token = index / SCAN_VALUES, value = index % SCAN_VALUES;
        tile.values[token][value] = group.convolved(start + token)[2 * KEY_SIZE + first_value + value];
    }
    if ((int)threadIdx.x >= tokens) return;
    const float* own = group.projected(start + threadIdx.x) + a.layer.first_group * a.layer.heads + blockIdx.y;
    float step = fminf(fmaxf(softplus(own[a.steps] + a.step_biases[blockIdx.y]), a.least_step), a.most_step);
    tile.decays[threadIdx.x] = expf(a.rates[blockIdx.y] * step);
    tile.strengths[threadIdx.x] = a.layer.is_delta ? sigmoid(own[a.strengths]) : step;
}

// The product of a column of the state with a query or a key. `other` is at this thread's first quad.
DEVICE float read_column(const float4 (&state)[OWN_QUADS], const float4* other) {
    float4 sums = {};
#pragma unroll
    for (int quad = 0; quad < OWN_QUADS; quad++) {
        float4 own = state[quad], by = other[4 * quad];
        sums = {fmaf(own.x, by.x, sums.x), fmaf(own.y, by.y, sums.y), fmaf(own.z, by.z, sums.z),
                fmaf(own.w, by.w, sums.w)};
    }
    float sum = (sums.x + sums.y) + (sums.z + sums.w);
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 1);
    return sum + __shfl_xor_sync(WHOLE_WARP, sum, 2);
}

// The convolution has read the old ones by now. A group's blocks share the work.
DEVICE void keep_recent(const Group& group, int block, int blocks) {
    for (int position = max(group.row.kept + 1 - group.layer.taps, group.row.start); position < group.row.kept;
         position++) {
        float* kept = group.recent(position);
        for (int channel = block * THREADS + threadIdx.x; channel < group.channels(); channel += blocks * THREADS)
            kept[channel] = group.projected(position)[group.column_of(channel)];
    }
}

// The grid is spans x heads x parts of a value.
KERNEL(scan, THREADS, Scan) {
    __shared__ ScanTile tile;
    if (!begin_row(a.live_spans, blockIdx.x)) return;
    Group group(a.layer, a.first_rows[blockIdx.x], blockIdx.y / a.layer.heads);
    int head = blockIdx.y % a.layer.heads, column = threadIdx.x / 4, part = threadIdx.x % 4;
    int first_value = head * a.layer.value_size + blockIdx.z * SCAN_VALUES;
    float4* kept = (float4*)group.state(a.states, head, KEY_SIZE * a.layer.value_size) +
                   blockIdx.z * OWN_QUADS * THREADS + threadIdx.x;
    float4 state[OWN_QUADS];
#pragma unroll
    for (int quad = 0; quad < OWN_QUADS; quad++) state[quad] = group.row.start ? kept[quad * THREADS] : float4{};
    float skip = a.skips ? a.skips[blockIdx.y] : 0.0f;
    keep_recent(group, head * gridDim.z + blockIdx.z, a.layer.heads * gridDim.z);

    for (int start = group.row.start; start < group.row.end; start += TILE_TOKENS) {
        int tokens = min(TILE_TOKENS, group.row.end - start);
        __syncthreads();
        load_tile(tile, a, group, start, tokens, first_value);
        __syncthreads();
        for (int token = 0; token < tokens; token++) {
            const float4 *query = tile.queries_and_keys[token] + part, *key = query + KEY_QUADS;
            float value = tile.values[token][column], decay = tile.decays[token];
            float written = a.layer.is_delta ? fmaf(read_column(state, key), -decay, value) : value;
            written *= tile.strengths[token];
#pragma unroll
            for (int quad = 0; quad < OWN_QUADS; quad++) {
                float4 &own = state[quad], by = key[4 * quad];
                own = {fmaf(written, by.x, own.x * decay), fmaf(written, by.y, own.y * decay),
                       fmaf(written, by.z, own.z * decay), fmaf(written, by.w, own.w * decay)};
            }
            float result = fmaf(value, skip, read_column(state, query));
            u64 first = (group.row_of(start + token) * a.layer.groups + group.number) * group.values();
            if (part == 0) a.layer.scanned[first + first_value + column] = result;
            if (start + token + 1 != group.row.kept) continue;
#pragma unroll
            for (int quad = 0; quad < OWN_QUADS; quad++) kept[quad * THREADS] = state[quad];
        }
    }
}

// The grid is rows x runs of `a.size` values that are normalised together.
KERNEL(gate_and_normalise, THREADS, GateAndNormalise) {
    if (!begin_row(a.layer.pool.live_rows, blockIdx.x)) return;
    int first = blockIdx.y * a.size;
    const float* x = a.layer.scanned + (u64)blockIdx.x * gridDim.y * a.size + first;
    const float* gates = a.layer.projected + (u64)blockIdx.x * a.layer.stride + a.gates + first;
    auto gated = [&](int at) { return x[at] * gates[at] * sigmoid(gates[at]); };
    float squares = 0.0f;
    for (int at = threadIdx.x; at < a.size; at += THREADS) {
        float own = a.layer.is_delta ? x[at] : gated(at);
        squares = fmaf(own, own, squares);
    }
    float scale = 1.0f / sqrtf(sum_block(squares) / (float)a.size + a.epsilon);
    bf16* out = (bf16*)(a.out + (u64)blockIdx.x * a.out_stride) + first;
    for (int at = threadIdx.x; at < a.size; at += THREADS) out[at] = to_bf16(gated(at) * scale * a.weights[first + at]);
}
