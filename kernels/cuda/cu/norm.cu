// Normalises rows of QUADS times four values.

constexpr int THREADS = threads_for(QUADS, 512), EACH = ceil_div(QUADS, THREADS);

// A block for each row. The result is rounded for the product that follows.
KERNEL(rms_norm, THREADS, RmsNorm) {
    float4 weights[EACH], values[EACH];
    auto load = [](float4(&own)[EACH], const float4* from) {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            int quad = turn * THREADS + threadIdx.x;
            own[turn] = quad < QUADS ? from[quad] : float4{};
        }
    };
    load(weights, a.weights);
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    load(values, a.x + (u64)blockIdx.x * QUADS);
    float squares = 0.0f;
#pragma unroll
    for (float4 own : values) {
        squares = fmaf(own.x, own.x, fmaf(own.y, own.y, fmaf(own.z, own.z, fmaf(own.w, own.w, squares))));
    }
    float scale = 1.0f / sqrtf(sum_block(squares) / (float)(4 * QUADS) + a.epsilon);
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        int quad = turn * THREADS + threadIdx.x;
        float4 own = values[turn], by = weights[turn];
        if (quad >= QUADS) break;
        a.out[(u64)blockIdx.x * QUADS + quad] = {bf16_pair(own.x * scale * by.x, own.y * scale * by.y),
                                                 bf16_pair(own.z * scale * by.z, own.w * scale * by.w)};
    }
}
