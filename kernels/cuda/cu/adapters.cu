// Low-rank adapters. `a.adapters` has the address of each row's, or 0. An adapter starts with a LowRankHead for each
// product, whose offsets count words from that start.

// The grid is rows x hidden values.
KERNEL(low_rank_down, 128, LowRankDown) {
    follow_earlier_kernels();
    const unsigned* adapter = (const unsigned*)a.adapters[blockIdx.x];
    if (!adapter) return;
    LowRankHead head = ((const LowRankHead*)adapter)[a.product];
    if ((int)blockIdx.y >= head.hidden) return;
    const unsigned* weights = adapter + head.down + (u64)blockIdx.y * a.pairs;
    float sum = 0.0f;
    for (int pair = threadIdx.x; pair < a.pairs; pair += blockDim.x) {
        float2 x = from_bf16_pair(a.x[(u64)blockIdx.x * a.stride + pair]), weight = from_bf16_pair(weights[pair]);
        sum = fmaf(x.y, weight.y, fmaf(x.x, weight.x, sum));
    }
    sum = sum_block(sum) * __uint_as_float(adapter[head.scales + blockIdx.y]);
    if (threadIdx.x == 0) a.hidden[(u64)blockIdx.x * MOST_HIDDEN_VALUES + blockIdx.y] = sum;
}

// The grid is rows x groups of panels, with a thread for each column.
KERNEL(low_rank_up, 16 * LOW_RANK_PANELS, LowRankUp) {
    follow_earlier_kernels();
    const unsigned* adapter = (const unsigned*)a.adapters[blockIdx.x];
    if (!adapter) return;
    LowRankHead head = ((const LowRankHead*)adapter)[a.product];
    int number = blockIdx.y * LOW_RANK_PANELS + threadIdx.x / 16, lane = threadIdx.x % 16;
    if (number >= head.panel_count) return;
    LowRankPanel panel = ((const LowRankPanel*)(adapter + head.panels))[number];
    const float* hidden = a.hidden + (u64)blockIdx.x * MOST_HIDDEN_VALUES + 2 * panel.first_pair;
    float sum = 0.0f;
    for (int pair = 0; pair < panel.pairs; pair++) {
        float2 weight = from_bf16_pair(adapter[panel.up + 16 * pair + lane]);
        sum = fmaf(hidden[2 * pair + 1], weight.y, fmaf(hidden[2 * pair], weight.x, sum));
    }
    a.out[(u64)blockIdx.x * a.out_stride + panel.column + lane] += sum;
}

// A block for each row. Eight pairs of gates alternate with as many of ups.
KERNEL(gate_products, 128, GateProducts) {
    follow_earlier_kernels();
    for (int pair = threadIdx.x; pair < a.pairs; pair += blockDim.x) {
        const float2* own = a.products + (u64)blockIdx.x * a.stride + pair / 8 * 16 + pair % 8;
        float2 gate = own[0], up = own[8];
        a.out[(u64)blockIdx.x * a.out_stride + pair] =
            bf16_pair(gated(gate.x, up.x, a.gating), gated(gate.y, up.y, a.gating));
    }
}
