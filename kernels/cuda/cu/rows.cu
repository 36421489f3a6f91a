// Kernels that copy rows.

// The grid is rows x parts of a row. With a list of pages on one side, this is the gather or the scatter of a hand-off.
KERNEL(copy_rows, 128, CopyRows) {
    follow_earlier_kernels();
    if (a.live_rows && (int)blockIdx.x >= *a.live_rows) return;
    auto row_of = [](Rows side) { return side.first + (side.list ? side.list[blockIdx.x] : blockIdx.x) * side.stride; };
    const uint4* from = row_of(a.from);
    uint4* to = row_of(a.to);
#pragma unroll 4
    for (int quad = blockIdx.y * blockDim.x + threadIdx.x; quad < a.quads + a.zero_quads;
         quad += gridDim.y * blockDim.x) {
        to[quad] = quad < a.quads ? from[quad] : uint4{};
    }
}

// The grid is rows x ranks. Each rank's slot has its rows, all as wide as the widest share.
KERNEL(spread_shares, 128, SpreadShares) {
    follow_earlier_kernels();
    Share share = a.shares[blockIdx.y];
    const uint4* from = a.slots + blockIdx.y * a.slot_quads + (u64)blockIdx.x * a.widest;
    uint4* to = a.out + (u64)blockIdx.x * a.out_stride + share.first;
#pragma unroll 4
    for (int quad = threadIdx.x; quad < share.count; quad += blockDim.x) to[quad] = from[quad];
}

// A block for each row. A token that is outside this rank's share of the table gets zeros.
KERNEL(embed, 128, Embed) {
    if (!begin_row(a.live_rows, a.first_row + blockIdx.x)) return;
    int feature = a.rows[a.first_row + blockIdx.x].token - a.share.first;
    bool is_own = feature >= 0 && feature < a.share.count;
#pragma unroll 4
    for (int pair = threadIdx.x; pair < a.pairs; pair += blockDim.x) {
        float2 own = from_bf16_pair(is_own ? a.table[(u64)feature * a.pairs + pair] : 0);
        a.out[(u64)blockIdx.x * a.pairs + pair] = {own.x * a.scale, own.y * a.scale};
    }
}

// A block for each row, which is taken from the slot of the rank that has its token.
KERNEL(take_embeddings, 128, TakeEmbeddings) {
    if (!begin_row(a.live_rows, a.first_row + blockIdx.x)) return;
    int token = a.rows[a.first_row + blockIdx.x].token, rank = 0;
    while (rank + 1 < a.ranks && token >= a.shares[rank].first + a.shares[rank].count) rank++;
    const uint4* from = a.slots + rank * a.slot_quads + (u64)blockIdx.x * a.quads;
    for (int quad = threadIdx.x; quad < a.quads; quad += blockDim.x)
        a.out[(u64)blockIdx.x * a.quads + quad] = from[quad];
}

// A block for each row.
KERNEL(add_features, 128, AddFeatures) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    int row = a.wanted ? a.wanted[blockIdx.x] : blockIdx.x;
    if (row >= a.feature_rows) return;
    for (int quad = threadIdx.x; quad < a.quads; quad += blockDim.x) {
        float4 &sum = a.sum[(u64)blockIdx.x * a.quads + quad], own = a.features[(u64)row * a.quads + quad];
        sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
    }
}

// A block for each row.
KERNEL(copy_columns, 128, CopyColumns) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    if (a.kept_of && a.kept_of[blockIdx.x].position >= a.kept_of[blockIdx.x].kept) return;
    for (int quad = threadIdx.x; quad < a.quads; quad += blockDim.x) {
        float4 own = a.x[(u64)blockIdx.x * a.stride + quad];
        u64 place = (u64)blockIdx.x * a.out_stride + quad;
        if (a.rounds) ((uint2*)a.out)[place] = bf16_quad(own);
        else a.out[place] = own;
    }
}

// The grid is rows x parts of the vocabulary.
KERNEL(spread_logits, BLOCK_COLUMNS, SpreadLogits) {
    follow_earlier_kernels();
    int token = blockIdx.y * blockDim.x + threadIdx.x;
    if (token >= a.vocabulary) return;
    int source = (int)a.sources[token];
    a.out[(u64)blockIdx.x * a.out_stride + token] = source < 0 ? a.no_chance : a.x[(u64)blockIdx.x * a.stride + source];
}
