// Attends to entries and to the window. Sixteen heads are the rows of each product, and a row's work does not depend
// on the others, so a decoded token gets the bits that it would in a prompt.

// In shared memory a row has a spare quad, which spreads a column over the banks.
constexpr int ENTRY_QUADS = ENTRY_SIZE / 8, PADDED_QUADS = ENTRY_QUADS + 1, TILE_ENTRIES = 32,
              WARP_OCTETS = ENTRY_SIZE / 32;

// The grid is rows x groups of 16 heads. Each of the four warps scores 8 entries of a tile, and then sums a quarter of
// the dimensions. The ratio is 0 if there are no entries, and `a.selected` is null if all are read.
KERNEL(attend_compressed, 128, AttendCompressed) {
    __shared__ float scores[16][TILE_ENTRIES + 1];
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, part = lane % 4;
    int first_head = blockIdx.y * 16, heads = a.heads;
    Row token = a.pool.rows[blockIdx.x];
    int near = min(token.position + 1, a.window.rows),
        far = a.entries.ratio ? (token.position + 1) / a.entries.ratio : 0;
    int length = near + (a.selected ? min(far, a.most) : far);

    auto source = [&](int index) -> const uint4* {
        if (index >= near) {
            int entry = a.selected ? a.selected[(u64)blockIdx.x * a.most + index - near] : index - near;
            return (const uint4*)entry_of(a.pool, token, a.entries, entry, 2 * ENTRY_SIZE);
        }
        int back = near - 1 - index;
        if (token.position - back >= token.start) return a.latest + (u64)(blockIdx.x - back) * ENTRY_QUADS;
        return (const uint4*)in_ring(a.pool, token, a.window, token.position - back, 2 * ENTRY_SIZE);
    };
    auto copy_row = [&](uint4* to, const uint4* from) {
        for (int quad = lane; quad < ENTRY_QUADS; quad += 32) copy_async(to + quad, from + quad);
    };
    auto stage = [&](int first) { return dynamic_shared() + (16 + first % (2 * TILE_ENTRIES)) * PADDED_QUADS; };
    // Spare rows repeat the last, since they are multiplied by 0 and must be finite.
    auto fetch = [&](int first) {
        for (int row = warp; first < length && row < TILE_ENTRIES; row += 4) {
            copy_row(stage(first) + row * PADDED_QUADS, source(min(first + row, length - 1)));
        }
        commit_copies();
    };
    for (int row = warp; row < 16; row += 4) {
        copy_row(dynamic_shared() + row * PADDED_QUADS,
                 a.queries + ((u64)blockIdx.x * heads + min(first_head + row, heads - 1)) * ENTRY_QUADS);
    }
    fetch(0);

    float sums[WARP_OCTETS][4] = {}, largest[2], total[2], scale = LOG2_E / sqrtf((float)ENTRY_SIZE);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        largest[side] = a.sinks[min(first_head + group + 8 * side, heads - 1)] * LOG2_E,
        total[side] = part == 0 ? 1.0f : 0.0f;
    }
    for (int first = 0; first < length; first += TILE_ENTRIES) {
        await_copies<0>();
        // This tile has landed, and everyone has left the last.
        __syncthreads();
        fetch(first + TILE_ENTRIES);
        const uint4 *own = dynamic_shared() + group * PADDED_QUADS,
                    *entry = stage(first) + (warp * 8 + group) * PADDED_QUADS;
        float products[4] = {};
#pragma unroll 4
        for (int quad = part; quad < ENTRY_QUADS; quad += 4)
            score_slab(products, own[quad], own[8 * PADDED_QUADS + quad], entry[quad]);
#pragma unroll
        for (int at = 0; at < 4; at++) {
            int column = warp * 8 + 2 * part + at % 2;
            scores[group + at / 2 * 8][column] = first + column < length ? products[at] * scale : NO_SCORE;
        }
        __syncthreads();

        unsigned weights[2][4];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float* row = scores[group + 8 * side] + 2 * part;
            float next = largest[side];
#pragma unroll
            for (int octet = 0; octet < 4; octet++) next = fmaxf(next, fmaxf(row[8 * octet], row[8 * octet + 1]));
            for (int distance = 1; distance < 4; distance *= 2)
                next = fmaxf(next, __shfl_xor_sync(WHOLE_WARP, next, distance));
            float kept = exp2f(largest[side] - next);
            largest[side] = next, total[side] *= kept;
#pragma unroll
            for (int octet = 0; octet < 4; octet++) {
                float even = exp2f(row[8 * octet] - next), odd = exp2f(row[8 * octet + 1] - next);
                total[side] += even + odd, weights[side][octet] = bf16_pair(even, odd);
            }
#pragma unroll
            for (int octet = 0; octet < WARP_OCTETS; octet++)
                sums[octet][2 * side] *= kept, sums[octet][2 * side + 1] *= kept;
        }
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; octet++) {
            const bf16* column =
                (const bf16*)(stage(first) + 2 * part * PADDED_QUADS + warp * WARP_OCTETS + octet) + group;
            auto pair = [&](int row) {
                return column[row * PADDED_QUADS * 8] | (unsigned)column[(row + 1) * PADDED_QUADS * 8] << 16;
            };
            mma(sums[octet], {weights[0][0], weights[1][0], weights[0][1], weights[1][1]}, pair(0), pair(8));
            mma(sums[octet], {weights[0][2], weights[1][2], weights[0][3], weights[1][3]}, pair(16), pair(24));
        }
    }

#pragma unroll
    for (int side = 0; side < 2; side++) {
        for (int distance = 1; distance < 4; distance *= 2)
            total[side] += __shfl_xor_sync(WHOLE_WARP, total[side], distance);
        int head = first_head + group + 8 * side;
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; octet++) {
            int pair = (warp * WARP_OCTETS + octet) * 4 + part;
            float2 mean = {sums[octet][2 * side] / total[side], sums[octet][2 * side + 1] / total[side]};
            if (head < heads)
                a.out[((u64)blockIdx.x * heads + head) * (ENTRY_SIZE / 2) + pair] =
                    rotate_pair(a.rotary, mean, pair, ENTRY_SIZE, -token.position);
        }
    }
}
