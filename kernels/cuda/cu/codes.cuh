// How weights lie in memory, and how fp8 and fp4 become bf16.
//
// A panel is 16 output features, and a slab is 32 inputs. bf16 weights lie row by row, as cuBLASLt reads them too. fp8
// and fp4 lie panel by panel and slab by slab, in the order that the lanes take them, and a slab's last quad has its
// scales.
//
// A code's bits are stored so that a shift and a mask move them into bf16's lowest exponents. That gives the weight
// times 2^-120 (fp8) or 2^-126 (fp4), for subnormal codes too. A small scale can have that factor folded into it.

constexpr int slab_quads(int bits) { return bits == 16 ? 64 : 4 * bits + 1; }

DEVICE unsigned twice(unsigned half) { return half * 0x10001u; }

DEVICE unsigned multiply_bf16_pairs(unsigned first, unsigned second) {
    return fma_bf16_pairs(first, second, twice(0x8000));
}

// Puts a code where `extract_pair` will look for it, in one half of a word.
DEVICE unsigned place_code(unsigned code, int pair, int bits) {
    unsigned as_bf16 = bits == 8 ? code >> 7 << 15 | (code & 127) << 4 : code >> 3 << 15 | (code & 7) << 6;
    if (bits == 8) return pair == 0 ? as_bf16 : (as_bf16 & 0x80f0) >> 4 | (as_bf16 & 0x0700) << 4;
    return pair < 3 ? as_bf16 >> 3 * pair : (as_bf16 & 0x8000) >> 1 | (as_bf16 & 0x0100) << 5 | (as_bf16 & 0x00c0) << 4;
}

template <int WIDTH> DEVICE unsigned extract_pair(unsigned word, int pair) {
    if (WIDTH == 8) return pair == 0 ? word & 0x87f087f0u : (word << 4 & 0x80f080f0u) | (word >> 4 & 0x07000700u);
    if (pair < 3) return word << 3 * pair & 0x81c081c0u;
    return (word << 1 & 0x80008000u) | (word >> 5 & 0x01000100u) | (word >> 4 & 0x00c000c0u);
}

// An fp8 scale is the sum of two bf16 values, since one alone would move all of its weights by up to 0.4%. The quad
// has those two, and then both again with the factor folded in.
DEVICE uint4 fp8_scales(float scale) {
    unsigned high = twice(to_bf16(scale)), low = twice(to_bf16(scale - from_bf16_pair(high).x));
    return {high, low, multiply_bf16_pairs(high, twice(247 << 7)), multiply_bf16_pairs(low, twice(247 << 7))};
}

// This lane's weights for a slab's two instructions. Folded or not, they have the same bits.
template <int WIDTH, bool IS_FOLDED> DEVICE void widen_slab(uint4 (&weights)[2], const uint4* slab) {
    int lane = threadIdx.x % 32;
    if constexpr (WIDTH == 8) {
        uint4 words = slab[lane];
        uint2 scale = ((const uint2*)(slab + 32))[IS_FOLDED];
        auto widen = [&](unsigned word, int pair) {
            unsigned codes = extract_pair<8>(word, pair);
            if (!IS_FOLDED) codes = multiply_bf16_pairs(codes, twice(247 << 7));
            return fma_bf16_pairs(codes, scale.x, multiply_bf16_pairs(codes, scale.y));
        };
        weights[0] = {widen(words.x, 0), widen(words.y, 0), widen(words.x, 1), widen(words.y, 1)};
        weights[1] = {widen(words.z, 0), widen(words.w, 0), widen(words.z, 1), widen(words.w, 1)};
    } else {
        uint2 words = ((const uint2*)slab)[lane];
        unsigned exponents = ((const unsigned short*)(slab + 16))[lane / 4];
        auto widen = [&](unsigned word, int pair, unsigned exponent) {
            unsigned codes = extract_pair<4>(word, pair);
            if (IS_FOLDED) return multiply_bf16_pairs(codes, twice((exponent + 126) << 7));
            // The lowest exponent stands for 2^-127, which is subnormal.
            return multiply_bf16_pairs(multiply_bf16_pairs(codes, twice(253 << 7)),
                                       twice(exponent ? exponent << 7 : 64));
        };
        unsigned even = exponents & 255, odd = exponents >> 8;
        weights[0] = {widen(words.x, 0, even), widen(words.y, 0, odd), widen(words.x, 1, even), widen(words.y, 1, odd)};
        weights[1] = {widen(words.x, 2, even), widen(words.y, 2, odd), widen(words.x, 3, even), widen(words.y, 3, odd)};
    }
}
