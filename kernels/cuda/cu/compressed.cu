// Attends to entries and to the window. Sixteen heads are the rows of each product, and a row's work does not depend
// on the others, so a decoded token gets the bits that it would in a prompt.
//
// A row's list is cut into splits by its length alone. Each gets a softmax of its own, and they are merged in order:
// by one block as it goes, or in a small step by the last of several.

// In shared memory a row has a spare quad, which spreads a column over the banks.
constexpr int ENTRY_QUADS = ENTRY_SIZE / 8, PADDED_QUADS = ENTRY_QUADS + 1, TILE_ENTRIES = 32,
              WARP_OCTETS = VALUE_SIZE / 32, THREADS = 128;

typedef RowSums<WARP_OCTETS> Softmax;

// All that one row attends to.
struct List {
    const AttendCompressed& a;
    Row token;
    // Its window ends `ahead` positions after its own.
    int ahead, near, length;

    DEVICE List(const AttendCompressed& a) : a(a), token(a.pool.rows[blockIdx.x]) {
        int far = a.entries.ratio ? (token.position + 1) / a.entries.ratio : 0;
        bool sees_draft = a.sees_whole_drafts && token.position >= token.kept;
        ahead = sees_draft ? token.end - 1 - token.position : 0;
        near = sees_draft ? min(token.kept, a.window_tokens) + token.end - token.kept
                          : min(token.position + 1, a.window_tokens);
        length = near + (a.selected ? min(far, a.most) : far);
    }

    DEVICE const uint4* source(int index) const {
        if (index >= near) {
            int entry = a.selected ? a.selected[(u64)blockIdx.x * a.most + index - near] : index - near;
            return (const uint4*)entry_of(a.pool, token, a.entries, entry,
                                          a.entries.is_fp8 ? ENTRY_SIZE : 2 * ENTRY_SIZE);
        }
        int back = near - 1 - index - ahead;
        if (token.position - back >= token.start) return a.latest + (u64)((int)blockIdx.x - back) * ENTRY_QUADS;
        return (const uint4*)in_ring(a.pool, token, a.window, token.position - back, 2 * ENTRY_SIZE);
    }
};

DEVICE void copy_row(uint4* to, const uint4* from) {
    for (int quad = threadIdx.x % 32; quad < ENTRY_QUADS; quad += 32) copy_async(to + quad, from + quad);
}

DEVICE void widen_row(uint4* to, const uint2* from) {
    for (int quad = threadIdx.x % 32; quad < ENTRY_QUADS; quad += 32) to[quad] = widen_fp8(from[quad]);
}

// Shared memory has the queries, and then two tiles.
DEVICE uint4* stage(int first) { return dynamic_shared() + (16 + first % (2 * TILE_ENTRIES)) * PADDED_QUADS; }

// Spare rows repeat the last, since they are multiplied by 0 and must be finite.
DEVICE void fetch(const List& list, int first, int end) {
    for (int row = threadIdx.x / 32; first < end && row < TILE_ENTRIES; row += 4) {
        int index = min(first + row, end - 1);
        uint4* to = stage(first) + row * PADDED_QUADS;
        if (list.a.entries.is_fp8 && index >= list.near) widen_row(to, (const uint2*)list.source(index));
        else copy_row(to, list.source(index));
    }
    commit_copies();
}

// Each of the four warps scores 8 entries of a tile, and then sums a quarter of the values' dimensions.
DEVICE Softmax weigh_split(const List& list, int begin, int end) {
    __shared__ float scores[16][TILE_ENTRIES + 1];
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    Softmax split;
    // Everyone has left the last split's tiles.
    __syncthreads();
    fetch(list, begin, end);
    for (int first = begin; first < end; first += TILE_ENTRIES) {
        await_copies<0>();
        // This tile has landed, and everyone has left the last.
        __syncthreads();
        fetch(list, first + TILE_ENTRIES, end);
        const uint4 *own = dynamic_shared() + group * PADDED_QUADS,
                    *entry = stage(first) + (warp * 8 + group) * PADDED_QUADS;
        float products[4] = {};
#pragma unroll 4
        for (int quad = part; quad < ENTRY_QUADS; quad += 4)
            score_slab(products, own[quad], own[8 * PADDED_QUADS + quad], entry[quad]);
#pragma unroll
        for (int at = 0; at < 4; at++) {
            int column = warp * 8 + 2 * part + at % 2;
            scores[group + at / 2 * 8][column] = first + column < end ? products[at] * list.a.scale : NO_SCORE;
        }
        __syncthreads();

        unsigned weights[2][4];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float* row = scores[group + 8 * side] + 2 * part;
            float of_tile = NO_SCORE;
#pragma unroll
            for (int octet = 0; octet < 4; octet++) of_tile = fmaxf(of_tile, fmaxf(row[8 * octet], row[8 * octet + 1]));
            for (int distance = 1; distance < 4; distance *= 2)
                of_tile = fmaxf(of_tile, __shfl_xor_sync(WHOLE_WARP, of_tile, distance));
            float kept = Rescale(split.largest[side], of_tile).old, largest = split.largest[side];
            split.total[side] *= kept;
#pragma unroll
            for (int octet = 0; octet < 4; octet++) {
                float even = fast_exp2(row[8 * octet] - largest), odd = fast_exp2(row[8 * octet + 1] - largest);
                split.total[side] += even + odd, weights[side][octet] = bf16_pair(even, odd);
            }
#pragma unroll
            for (int octet = 0; octet < WARP_OCTETS; octet++)
                split.sums[octet][2 * side] *= kept, split.sums[octet][2 * side + 1] *= kept;
        }
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; octet++) {
            const bf16* column =
                (const bf16*)(stage(first) + 2 * part * PADDED_QUADS + warp * WARP_OCTETS + octet) + group;
            auto pair = [&](int row) {
                return column[row * PADDED_QUADS * 8] | (unsigned)column[(row + 1) * PADDED_QUADS * 8] << 16;
            };
            mma(split.sums[octet], {weights[0][0], weights[1][0], weights[0][1], weights[1][1]}, pair(0), pair(8));
            mma(split.sums[octet], {weights[0][2], weights[1][2], weights[0][3], weights[1][3]}, pair(16), pair(24));
        }
    }
    return split;
}

// This thread's first quad of what a split leaves for the merge. The others are THREADS apart.
DEVICE float4* partial_of(const AttendCompressed& a, int split) {
    u64 index = ((u64)blockIdx.x * gridDim.y + blockIdx.y) * MOST_SPLITS + split;
    return a.partials + index * (1 + WARP_OCTETS) * THREADS + threadIdx.x;
}

DEVICE void save(const Softmax& split, float4* partial) {
    partial[0] = {split.largest[0], split.largest[1], split.total[0], split.total[1]};
#pragma unroll
    for (int octet = 0; octet < WARP_OCTETS; octet++) {
        const float* sums = split.sums[octet];
        partial[(1 + octet) * THREADS] = {sums[0], sums[1], sums[2], sums[3]};
    }
}

// Another block wrote it, so it is read past this multiprocessor's cache.
DEVICE Softmax restore(const float4* partial) {
    float4 head = __ldcg(partial);
    Softmax split = {{head.x, head.y}, {head.z, head.w}};
#pragma unroll
    for (int octet = 0; octet < WARP_OCTETS; octet++) {
        float4 own = __ldcg(partial + (1 + octet) * THREADS);
        split.sums[octet][0] = own.x, split.sums[octet][1] = own.y;
        split.sums[octet][2] = own.z, split.sums[octet][3] = own.w;
    }
    return split;
}

// The ratio is 0 if there are no entries, and `a.selected` is null if all are read.
DEVICE void attend(const AttendCompressed& a) {
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    int first_head = blockIdx.y * 16, heads = a.heads;
    List list(a);
    int each = max(ceil_div(list.length, MOST_SPLITS * TILE_ENTRIES) * TILE_ENTRIES, LEAST_SPLIT_ENTRIES);
    int splits = ceil_div(list.length, each), blocks = min(splits, (int)gridDim.z);
    if ((int)blockIdx.z >= blocks) return;
    for (int row = warp; row < 16; row += 4) {
        copy_row(dynamic_shared() + row * PADDED_QUADS,
                 a.queries + ((u64)blockIdx.x * heads + min(first_head + row, heads - 1)) * ENTRY_QUADS);
    }

    Softmax whole;
#pragma unroll
    for (int side = 0; side < 2 && a.sinks; side++)
        whole.largest[side] = a.sinks[min(first_head + group + 8 * side, heads - 1)] * LOG2_E, whole.total[side] = 1.0f;
#pragma unroll 1
    for (int index = blockIdx.z; index < splits; index += blocks) {
        Softmax split = weigh_split(list, index * each, min((index + 1) * each, list.length));
        if (blocks == 1) whole.merge(split);
        else save(split, partial_of(a, index));
    }
    if (blocks > 1) {
        if (!is_last_to_arrive(a.arrivals + blockIdx.x * gridDim.y + blockIdx.y, blocks)) return;
#pragma unroll 1
        for (int index = 0; index < splits; index++) whole.merge(restore(partial_of(a, index)));
    }

#pragma unroll
    for (int side = 0; side < 2; side++) {
        int head = first_head + group + 8 * side;
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; octet++) {
            int pair = (warp * WARP_OCTETS + octet) * 4 + part;
            const float* sums = whole.sums[octet] + 2 * side;
            float2 mean = {sums[0] / whole.total[side], sums[1] / whole.total[side]};
            if (head < heads)
                a.out[((u64)blockIdx.x * heads + head) * (VALUE_SIZE / 2) + pair] =
                    rotate_pair(a.rotary, mean, pair, VALUE_SIZE, -list.token.position);
        }
    }
}

// A warp copies one of the step's rows, if the window keeps it. Every row must have attended by then.
DEVICE void keep_in_window(const Pool& pool, Ring window, const uint4* latest, int index) {
    Row row = pool.rows[index];
    if (row.position >= row.kept || row.kept - row.position > window.rows) return;
    uint4* out = (uint4*)in_ring(pool, row, window, row.position, 2 * ENTRY_SIZE);
    for (int quad = threadIdx.x % 32; quad < ENTRY_QUADS; quad += 32)
        out[quad] = latest[(u64)index * ENTRY_QUADS + quad];
}

// The grid is rows x groups of 16 heads x blocks that share a row's splits.
KERNEL(attend_compressed, THREADS, AttendCompressed) {
    if (begin_row(a.pool.live_rows, blockIdx.x)) attend(a);
    if (!a.finished || !is_last_to_arrive(a.finished, gridDim.x * gridDim.y * gridDim.z)) return;
    for (int index = threadIdx.x / 32; index < min((int)gridDim.x, *a.pool.live_rows); index += THREADS / 32)
        keep_in_window(a.pool, a.window, a.latest, index);
}

// A warp for each row.
KERNEL(fill_window, 32, FillWindow) {
    if (begin_row(a.pool.live_rows, blockIdx.x)) keep_in_window(a.pool, a.window, a.latest, blockIdx.x);
}
