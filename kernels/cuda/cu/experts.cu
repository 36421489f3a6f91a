// Sends each row to its experts, and mixes what they make of it. Nothing comes back to the host, and no launch's size
// depends on what was chosen, so a step with experts can be a graph too.

constexpr int EACH = ceil_div(EXPERTS, 32);

// A row's routed experts, spread over one warp, to be taken best first.
struct Ranking {
    u64 ranks[EACH];

    template <class Score> DEVICE Ranking(int routed, Score score) {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            int expert = turn * 32 + threadIdx.x;
            ranks[turn] = expert < routed ? rank_of(score(expert), expert) : 0;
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

// One row's, for a warp to choose from. It makes the choice of a shared expert at once.
struct Chooser {
    const float* scores;
    int routed, chosen;
    // Those of routed experts, which come best first.
    Choice* choices;

    DEVICE Chooser(const Choices& routes, const Scores& given)
        : scores(given.values + (u64)blockIdx.x * given.stride),
          routed(EXPERTS - given.has_shared),
          chosen(routes.chosen - given.has_shared),
          choices(routes.choices + (u64)blockIdx.x * routes.chosen + given.has_shared) {
        if (given.has_shared && threadIdx.x == 0)
            choices[-1] = {routed, 0, given.last >= routed ? sigmoid(scores[given.last]) : 1.0f};
    }

    DEVICE void take(int turn, int expert, float weight) const {
        if (turn % 32 == (int)threadIdx.x) choices[turn] = {expert, 0, weight};
    }

    DEVICE void scale(float factor) const {
        for (int turn = threadIdx.x; turn < chosen; turn += 32) choices[turn].weight *= factor;
    }
};

// Does what `group_choices` does, in the last warp to have chosen. A lane finds a choice's place by counting.
DEVICE void list_few(const Choices& routes, const Listing& listing) {
    __shared__ int experts[FEW_CHOICES], tile_starts[FEW_CHOICES];
    const ExpertLists& lists = listing.lists;
    if (!lists.rows || !is_last_to_arrive(listing.arrivals, gridDim.x)) return;
    int count = min(lists.rows, *routes.live_rows) * routes.chosen, own_tiles = 0;
    for (int index = threadIdx.x; index < count; index += 32) experts[index] = __ldcg(&routes.choices[index].expert);
    __syncthreads();
    for (int index = threadIdx.x; index < count; index += 32) {
        int lower = 0, earlier = 0;
        for (int other = 0; other < count; other++)
            lower += experts[other] < experts[index], earlier += experts[other] == experts[index] && other < index;
        routes.choices[index].grouped_row = lower + earlier;
        lists.sources[lower + earlier] = index / routes.chosen;
        tile_starts[index] = earlier % lists.tile_rows ? count : lower + earlier;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < count; index += 32) {
        int start = tile_starts[index], tile = 0, end = 0;
        if (start == count) continue;
        for (int other = 0; other < count; other++)
            tile += tile_starts[other] < start, end += experts[other] <= experts[index];
        lists.tiles[tile] = {experts[index], start, min(start + lists.tile_rows, end)};
        own_tiles++;
    }
    for (int tile = sum_warp(own_tiles) + threadIdx.x; tile < lists.tile_count; tile += 32) lists.tiles[tile] = {};
}

DEVICE void choose(const ChooseBySoftmax& a) {
    Chooser row(a.routes, a.scores);
    Ranking ranking(row.routed, [&](int expert) { return row.scores[expert]; });
    float best = 0.0f, total = 0.0f;
    for (int turn = 0; turn < row.chosen; turn++) {
        u64 next = ranking.take_best();
        if (turn == 0) best = value_of(next);
        float power = exp2f((value_of(next) - best) * LOG2_E);
        total += power;
        row.take(turn, index_of(next), power);
    }
    if (!a.weights_sum_to_one) {
        float own = 0.0f;
        for (int expert = threadIdx.x; expert < row.routed; expert += 32)
            own += exp2f((row.scores[expert] - best) * LOG2_E);
        total = sum_warp(own);
    }
    row.scale(1.0f / total);
}

// A warp for each row.
KERNEL(choose_by_softmax, 32, ChooseBySoftmax) {
    if (begin_row(a.routes.live_rows, blockIdx.x)) choose(a);
    list_few(a.routes, a.listing);
}

// A bit for each of the `chosen` groups whose two best scores add up to most. A lane takes each group.
template <class Score> DEVICE unsigned best_groups(int groups, int size, int chosen, Score score) {
    float best = minus_infinity(), second = best;
    for (int index = 0; (int)threadIdx.x < groups && index < size; index++) {
        float own = score(threadIdx.x * size + index);
        second = fmaxf(second, fminf(best, own)), best = fmaxf(best, own);
    }
    u64 rank = (int)threadIdx.x < groups ? rank_of(best + second, threadIdx.x) : 0;
    unsigned kept = 0;
    for (int turn = 0; turn < chosen; turn++) kept |= 1u << index_of(max_warp(kept >> threadIdx.x & 1 ? 0 : rank));
    return kept;
}

// One of `a.biases` and `a.by_token` is null.
DEVICE void choose(const ChooseSeparately& a) {
    Chooser row(a.routes, a.scores);
    auto affinity = [&](int expert) {
        return a.is_sigmoid ? sigmoid(row.scores[expert]) : sqrtf(softplus(row.scores[expert]));
    };
    auto biased = [&](int expert) { return a.biases ? affinity(expert) + a.biases[expert] : 0.0f; };
    int size = row.routed / a.groups;
    unsigned kept = a.chosen_groups < a.groups ? best_groups(a.groups, size, a.chosen_groups, biased) : ~0u;
    Ranking ranking(row.routed,
                    [&](int expert) { return kept >> expert / size & 1 ? biased(expert) : minus_infinity(); });
    const float* given = a.by_token ? a.by_token + (u64)a.rows[blockIdx.x].token * row.chosen : nullptr;
    float sum = 0.0f;
    for (int turn = 0; turn < row.chosen; turn++) {
        int expert = given ? (int)given[turn] : index_of(ranking.take_best());
        sum += affinity(expert);
        row.take(turn, expert, affinity(expert));
    }
    row.scale(a.weights_sum_to_one ? a.factor / (sum + 1e-20f) : a.factor);
}

// A warp for each row.
KERNEL(choose_separately, 32, ChooseSeparately) {
    if (begin_row(a.routes.live_rows, blockIdx.x)) choose(a);
    list_few(a.routes, a.listing);
}

// A block for each expert, which numbers its grouped rows and lists its tiles. The last one empties the spare tiles.
// The order is fixed, since ranks exchange grouped rows.
KERNEL(group_choices, threads_for(4 * EXPERTS, 256), GroupChoices) {
    __shared__ int counts[EXPERTS];
    const ExpertLists& lists = a.lists;
    for (int other = threadIdx.x; other < EXPERTS; other += blockDim.x) counts[other] = 0;
    int count = min(lists.rows, *a.routes.live_rows) * a.routes.chosen, expert = blockIdx.x, own = 0;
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
        first_tile += ceil_div(counts[other], lists.tile_rows);
    }
    first_row = sum_block(first_row);
    first_tile = sum_block(first_tile);
    int row = first_row + sum_before(own), end = first_row + counts[expert];
    for (int index = threadIdx.x; own > 0; index += blockDim.x) {
        if (choices[index].expert != expert) continue;
        lists.sources[row] = index / a.routes.chosen;
        choices[index].grouped_row = row++;
        own--;
    }
    int listed = is_last ? lists.tile_count - first_tile : ceil_div(counts[expert], lists.tile_rows);
    for (int tile = threadIdx.x; tile < listed; tile += blockDim.x) {
        int start = first_row + tile * lists.tile_rows;
        lists.tiles[first_tile + tile] = {expert, start, min(start + lists.tile_rows, end)};
    }
}

// The grid is rows x parts of a row, with a thread for each four columns.
KERNEL(mix_experts, MIX_QUADS, MixExperts) {
    int quad = blockIdx.y * blockDim.x + threadIdx.x;
    if (!begin_row(a.routes.live_rows, blockIdx.x) || quad >= a.quads) return;
    const Choice* choices = a.routes.choices + (u64)blockIdx.x * a.routes.chosen;
    u64 place = (u64)blockIdx.x * a.out_stride + quad;
    float4 sum = a.adds ? a.out[place] : float4{};
    auto add = [&](float weight, float4 own) {
        sum = {fmaf(weight, own.x, sum.x), fmaf(weight, own.y, sum.y), fmaf(weight, own.z, sum.z),
               fmaf(weight, own.w, sum.w)};
    };
    if (a.shared) {
        float gate = a.scores.values[(u64)blockIdx.x * a.scores.stride + a.scores.last];
        add(sigmoid(gate), a.shared[(u64)blockIdx.x * a.shared_stride + quad]);
    }
#pragma unroll 8
    for (int turn = 0; turn < a.routes.chosen; turn++)
        add(choices[turn].weight, a.results[(u64)choices[turn].grouped_row * a.stride + quad]);
    if (a.rounds) ((uint2*)a.out)[place] = bf16_quad(sum);
    else a.out[place] = sum;
}
