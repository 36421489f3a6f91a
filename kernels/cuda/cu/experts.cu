// Sends each row to its experts, and mixes what they make of it. Nothing comes back to the host, and no launch's size
// depends on what was chosen, so a step with experts can be a graph too.

constexpr int EACH = ceil_div(EXPERTS, 32);

// A row's experts, spread over one warp, to be taken best first.
struct Ranking {
    u64 ranks[EACH];

    template <class Score> DEVICE Ranking(Score score) {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            int expert = turn * 32 + threadIdx.x;
            ranks[turn] = expert < EXPERTS ? rank_of(score(expert), expert) : 0;
        }
    }

    DEVICE u64 take_best() {
        u64 best = 0;
#pragma unroll
        for (u64 rank : ranks) best = larger(best, rank);
        best = max_warp(best);
#pragma unroll
        for (u64& rank : ranks) rank = rank == best ? 0 : rank;
        return best;
    }
};

// A warp for each row. Its choices come best first.
KERNEL(choose_by_softmax, 32, ChooseBySoftmax) {
    if (!begin_row(a.routes.live_rows, blockIdx.x)) return;
    const float* scores = a.scores + (u64)blockIdx.x * a.stride;
    Choice* choices = a.routes.choices + (u64)blockIdx.x * a.routes.chosen;
    Ranking ranking([&](int expert) { return scores[expert]; });
    float best = 0.0f, total = 0.0f;
    for (int turn = 0; turn < a.routes.chosen; turn++) {
        u64 next = ranking.take_best();
        if (turn == 0) best = value_of(next);
        float power = exp2f((value_of(next) - best) * LOG2_E);
        total += power;
        if (turn % 32 == (int)threadIdx.x) choices[turn] = {index_of(next), 0, power};
    }
    if (!a.weights_sum_to_one) {
        float own = 0.0f;
        for (int expert = threadIdx.x; expert < EXPERTS; expert += 32) own += exp2f((scores[expert] - best) * LOG2_E);
        total = sum_warp(own);
    }
    for (int turn = threadIdx.x; turn < a.routes.chosen; turn += 32) choices[turn].weight /= total;
}

// A warp for each row. One of `a.biases` and `a.by_token` is null.
KERNEL(choose_by_softplus, 32, ChooseBySoftplus) {
    if (!begin_row(a.routes.live_rows, blockIdx.x)) return;
    const float* scores = a.scores + (u64)blockIdx.x * a.stride;
    Choice* choices = a.routes.choices + (u64)blockIdx.x * a.routes.chosen;
    auto affinity = [&](int expert) {
        return sqrtf(fmaxf(scores[expert], 0.0f) + log1pf(expf(-fabsf(scores[expert]))));
    };
    Ranking ranking([&](int expert) { return a.biases ? affinity(expert) + a.biases[expert] : 0.0f; });
    const float* given = a.by_token ? a.by_token + (u64)a.rows[blockIdx.x].token * a.routes.chosen : nullptr;
    float sum = 0.0f;
    for (int turn = 0; turn < a.routes.chosen; turn++) {
        int expert = given ? (int)given[turn] : index_of(ranking.take_best());
        sum += affinity(expert);
        if (turn % 32 == (int)threadIdx.x) choices[turn] = {expert, 0, affinity(expert)};
    }
    for (int turn = threadIdx.x; turn < a.routes.chosen; turn += 32) choices[turn].weight *= a.total / (sum + 1e-20f);
}

// A block for each expert, which numbers its grouped rows and lists its tiles. The last one empties the spare tiles.
// The order is fixed, since ranks exchange grouped rows.
KERNEL(group_choices, threads_for(4 * EXPERTS, 256), GroupChoices) {
    __shared__ int counts[EXPERTS];
    for (int other = threadIdx.x; other < EXPERTS; other += blockDim.x) counts[other] = 0;
    int count = min(a.rows, *a.routes.live_rows) * a.routes.chosen, expert = blockIdx.x, own = 0;
    __syncthreads();
    follow_earlier_kernels();
    Choice* choices = a.routes.choices;
#pragma unroll 4
    for (int index = threadIdx.x; index < count; index += blockDim.x) {
        int chosen = choices[index].expert;
        if (chosen <= expert) atomicAdd(&counts[chosen], 1);
        own += chosen == expert;
    }
    __syncthreads();
    bool is_last = expert + 1 == EXPERTS;
    if (counts[expert] == 0 && !is_last) return;

    int first_row = 0, first_tile = 0;
    for (int other = threadIdx.x; other < expert; other += blockDim.x) {
        first_row += counts[other];
        first_tile += ceil_div(counts[other], a.tile_rows);
    }
    first_row = sum_block(first_row);
    first_tile = sum_block(first_tile);
    int row = first_row + sum_before(own), end = first_row + counts[expert];
    for (int index = threadIdx.x; own > 0; index += blockDim.x) {
        if (choices[index].expert != expert) continue;
        a.sources[row] = index / a.routes.chosen;
        choices[index].grouped_row = row++;
        own--;
    }
    int listed = is_last ? a.tile_count - first_tile : ceil_div(counts[expert], a.tile_rows);
    for (int tile = threadIdx.x; tile < listed; tile += blockDim.x) {
        int start = first_row + tile * a.tile_rows;
        a.tiles[first_tile + tile] = {expert, start, min(start + a.tile_rows, end)};
    }
}

// The grid is rows x parts of a row, with a thread for each four columns.
KERNEL(mix_experts, MIX_QUADS, MixExperts) {
    int quad = blockIdx.y * blockDim.x + threadIdx.x;
    if (!begin_row(a.routes.live_rows, blockIdx.x) || quad >= a.quads) return;
    const Choice* choices = a.routes.choices + (u64)blockIdx.x * a.routes.chosen;
    float4& out = a.out[(u64)blockIdx.x * a.out_stride + quad];
    float4 sum = out;
#pragma unroll 8
    for (int turn = 0; turn < a.routes.chosen; turn++) {
        float weight = choices[turn].weight;
        float4 own = a.results[(u64)choices[turn].grouped_row * a.stride + quad];
        sum = {fmaf(weight, own.x, sum.x), fmaf(weight, own.y, sum.y), fmaf(weight, own.z, sum.z),
               fmaf(weight, own.w, sum.w)};
    }
    out = sum;
}
