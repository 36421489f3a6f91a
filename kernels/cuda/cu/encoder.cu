// An encoder's embeddings, layer norm and GELU, for rows of PAIRS times two values. Each has a block for each row.

constexpr int THREADS = threads_for(PAIRS, 256), EACH = ceil_div(PAIRS, THREADS);

DEVICE float2 sum_of(float2 first, float2 second) { return {first.x + second.x, first.y + second.y}; }

KERNEL(add_embeddings, THREADS, AddEmbeddings) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    Row row = a.rows[blockIdx.x];
    const float2* word = a.words + (u64)(row.token % a.vocabulary) * PAIRS;
    const float2* segment = a.segments + min(row.token / a.vocabulary, a.last_segment) * PAIRS;
    const float2* position = a.positions + (u64)min(row.position, a.last_position) * PAIRS;
    for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
        a.out[(u64)blockIdx.x * PAIRS + pair] = sum_of(sum_of(word[pair], segment[pair]), position[pair]);
    }
}

KERNEL(layer_norm, THREADS, NormaliseLayer) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    float2* x = a.x + (u64)blockIdx.x * PAIRS;
    float2 values[EACH] = {};
    float sum = 0.0f, squares = 0.0f;
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int pair = turn * THREADS + threadIdx.x;
        if (pair >= PAIRS) break;
        values[turn] = a.input_bias ? sum_of(x[pair], a.input_bias[pair]) : x[pair];
        sum += values[turn].x + values[turn].y;
    }
    float mean = sum_block(sum) / (float)(2 * PAIRS);
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        if (turn * THREADS + threadIdx.x >= PAIRS) break;
        float2 own = values[turn] = sum_of(values[turn], {-mean, -mean});
        squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares));
    }
    float scale = 1.0f / sqrtf(sum_block(squares) / (float)(2 * PAIRS) + a.epsilon);
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int pair = turn * THREADS + threadIdx.x;
        if (pair >= PAIRS) break;
        float2 own = values[turn], weight = a.weights[pair], bias = a.biases[pair];
        own = x[pair] = {fmaf(own.x * scale, weight.x, bias.x), fmaf(own.y * scale, weight.y, bias.y)};
        a.out[(u64)blockIdx.x * PAIRS + pair] = bf16_pair(own.x, own.y);
    }
}

KERNEL(gelu, THREADS, Gelu) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    auto of = [&](float x) {
        if (a.is_by_tanh) return x * sigmoid(x * fmaf(x * x, 0.071354814f, 1.5957692f));
        return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    };
    for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
        float2 own = a.x[(u64)blockIdx.x * PAIRS + pair];
        a.out[(u64)blockIdx.x * PAIRS + pair] = bf16_pair(of(own.x), of(own.y));
    }
}
