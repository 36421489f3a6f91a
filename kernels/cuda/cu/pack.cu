// Packs codes as they are loaded.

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
