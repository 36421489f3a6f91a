// Looks up n-grams, and adds what they recall to the streams.

// The grid is rows x heads. Only earlier steps' classes are read from the history, so no block waits for another.
KERNEL(look_up_ngrams, 128, LookUpNgrams) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    Row row = a.pool.rows[blockIdx.x];
    auto stored = [&](int position) { return (float*)entry_of(a.pool, row, a.history, position, sizeof(float)); };
    if (blockIdx.y == 0 && threadIdx.x == 0) *stored(row.position) = a.classes[row.token];
    if ((int)blockIdx.y >= a.head_count) return;

    NgramHead head = a.heads[blockIdx.y];
    u64 hash = 0;
    for (int back = 0; back < head.tokens; back++) {
        int position = row.position - back;
        float own = position < 0           ? a.padding
                    : position < row.start ? *stored(position)
                                           : a.classes[a.pool.rows[blockIdx.x - back].token];
        hash ^= (u64)own * a.multipliers[back];
    }
    const unsigned* words = a.table + (head.first_row + hash % head.rows) * a.row_words;
    unsigned* out = a.out + (u64)blockIdx.x * a.out_stride + blockIdx.y * a.pairs;
    for (int pair = threadIdx.x; pair < a.pairs; pair += blockDim.x) {
        if (!a.is_fp8) {
            out[pair] = words[pair];
            continue;
        }
        // A slab is eight words of codes, and then their scale.
        const unsigned* slab = words + pair / 16 * 9;
        float2 own = from_bf16_pair(bf16_pair_of_fp8(slab[pair % 16 / 2] >> pair % 2 * 16));
        float scale = __uint_as_float(slab[8]);
        out[pair] = bf16_pair(own.x * scale, own.y * scale);
    }
}

// The grid is rows x streams.
KERNEL(add_recalled, 256, AddRecalled) {
    if (!begin_row(a.live_rows, blockIdx.x)) return;
    float* stream = a.streams + ((u64)blockIdx.x * gridDim.y + blockIdx.y) * a.width;
    const float *keys = a.recalled + (u64)blockIdx.x * (gridDim.y + 1) * a.width, *key = keys + blockIdx.y * a.width,
                *value = keys + gridDim.y * a.width, *weights = a.weights + blockIdx.y * a.width;
    float product = 0.0f, stream_squares = 0.0f, key_squares = 0.0f, width = (float)a.width;
    for (int at = threadIdx.x; at < a.width; at += blockDim.x) {
        product = fmaf(stream[at] * weights[at], key[at], product);
        stream_squares = fmaf(stream[at], stream[at], stream_squares);
        key_squares = fmaf(key[at], key[at], key_squares);
    }
    product = sum_block(product) / sqrtf(width);
    product /= sqrtf(sum_block(stream_squares) / width + a.epsilon);
    product /= sqrtf(sum_block(key_squares) / width + a.epsilon);
    float root = sqrtf(fmaxf(fabsf(product), a.least_product));
    float gate = 1.0f / (1.0f + expf(product < 0.0f ? root : -root));
    for (int at = threadIdx.x; at < a.width; at += blockDim.x) stream[at] = fmaf(gate, value[at], stream[at]);
}
