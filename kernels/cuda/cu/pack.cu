// Packs codes: weights as they are loaded, and the inputs of a product that takes them in fp8.

// A block for each of `a.rows`, in which a word of scales follows each slab.
KERNEL(pack_codes, 128, PackCodes) {
    follow_earlier_kernels();
    int bits = code_bits(a.encoding), feature = a.first_feature + blockIdx.x, lane_words = bits / 4;
    for (int at = threadIdx.x; at < a.slabs * (bits + 1); at += blockDim.x) {
        const unsigned* given = a.rows + ((u64)blockIdx.x * a.slabs + at / (bits + 1)) * (bits + 1);
        uint4* slab = a.packed + ((u64)(feature / 16) * a.slabs + at / (bits + 1)) * slab_quads(a.encoding);
        uint4* scales = slab + code_quads(a.encoding);
        int word = at % (bits + 1);
        if (word < bits) {
            unsigned own = 0;
            for (int index = 0; index < 32 / bits; index++) {
                int input = word % lane_words * 16 + index / 2 * 8 + word / lane_words * 2 + index % 2;
                unsigned code = given[input * bits / 32] >> input * bits % 32 & ((1 << bits) - 1);
                own |= place_code(code, index / 2, a.encoding) << index % 2 * 16;
            }
            ((unsigned*)slab)[(feature % 16 / 2 * 4 * lane_words + word) * 2 + feature % 2] = own;
        } else if (is_integer(a.encoding)) {
            ((unsigned*)scales)[feature % 16] = given[bits];
        } else if (a.encoding == NVFP4) {
            ((unsigned short*)scales)[feature % 16] = (unsigned short)given[bits];
        } else if (a.encoding == FP4) {
            ((unsigned char*)scales)[feature % 16] = (unsigned char)(given[bits] >> 23);
        } else if (feature % 16 == 0) {
            *scales = fp8_scales(__uint_as_float(given[bits]));
        }
    }
}

// The grid is rows x parts of a row, with a thread for each slab. As `round_to_fp8` in Rust, and see fp8_inputs.cuh.
KERNEL(quantize_inputs, BLOCK_COLUMNS, QuantizeInputs) {
    int slab = blockIdx.y * blockDim.x + threadIdx.x;
    if (!begin_row(a.live_rows, blockIdx.x) || slab >= a.slabs) return;
    u64 first = ((u64)blockIdx.x * a.slabs + slab) * 4;
    float2 pairs[16];
    float largest = 0.0f;
#pragma unroll
    for (int quad = 0; quad < 4; quad++) {
        uint4 own = a.x[first + quad];
        unsigned words[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (int at = 0; at < 4; at++) {
            float2 pair = pairs[4 * quad + at] = from_bf16_pair(words[at]);
            largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        }
    }
    unsigned exponent = max((int)((__float_as_uint(largest) + 0x1fffff) >> 23) - 8, 1);
    float inverse = __uint_as_float((254 - exponent) << 23);
    auto word = [&](int pair) {
        float2 near = pairs[pair], far = pairs[pair + 4];
        return to_fp8(far.x * inverse) | to_fp8(near.x * inverse) << 8 | to_fp8(far.y * inverse) << 16 |
               to_fp8(near.y * inverse) << 24;
    };
    a.out[first] = {word(0), word(1), word(2), word(3)};
    a.out[first + 1] = {word(8), word(9), word(10), word(11)};
    a.out[first + 2] = {exponent, exponent, exponent, exponent};
}
