// Normalises rows of QUADS times four values. Each kernel has a block for each row.

constexpr int THREADS = threads_for(QUADS, 512), EACH = ceil_div(QUADS, THREADS);

// A thread's part of a row.
struct Values {
    float4 quads[EACH];

    // With null, they are zeros.
    DEVICE Values(const float4* row) {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) quads[turn] = row && place(turn) < QUADS ? row[place(turn)] : float4{};
    }

    static DEVICE int place(int turn) { return turn * THREADS + threadIdx.x; }

    DEVICE void normalise(const Values& weights, float epsilon) {
        float squares = 0.0f;
#pragma unroll
        for (float4 own : quads) squares = add_squares(own, squares);
        float scale = 1.0f / sqrtf(sum_block(squares) / (float)(4 * QUADS) + epsilon);
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            float4 own = quads[turn], by = weights.quads[turn];
            quads[turn] = {own.x * scale * by.x, own.y * scale * by.y, own.z * scale * by.z, own.w * scale * by.w};
        }
    }

    // For the product that follows.
    DEVICE void write_rounded(uint2* row) const {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            if (place(turn) < QUADS) row[place(turn)] = bf16_quad(quads[turn]);
        }
    }
};

KERNEL(rms_norm, THREADS, RmsNorm) {
    Values weights(a.weights);
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    Values values(a.x + (u64)blockIdx.x * a.stride);
    values.normalise(weights, a.epsilon);
    values.write_rounded(a.out + (u64)blockIdx.x * QUADS);
}

KERNEL(post_norm, THREADS, NormaliseAndAdd) {
    Values weights(a.weights), next_weights(a.next_weights);
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    float4* row = a.sum + (u64)blockIdx.x * QUADS;
    Values added(a.x + (u64)blockIdx.x * QUADS), sum(a.adds ? row : nullptr);
    added.normalise(weights, a.epsilon);
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        float4 &own = sum.quads[turn], more = added.quads[turn];
        own = {(own.x + more.x) * a.scale, (own.y + more.y) * a.scale, (own.z + more.z) * a.scale,
               (own.w + more.w) * a.scale};
        if (Values::place(turn) < QUADS) row[Values::place(turn)] = own;
    }
    if (!a.next_weights) return;
    sum.normalise(next_weights, a.epsilon);
    sum.write_rounded(a.out + (u64)blockIdx.x * QUADS);
}
