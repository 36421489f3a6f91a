// How weights lie in memory, and how codes become bf16.
//
// A panel is 16 output features, and a slab is 32 inputs. bf16 weights lie row by row, as cuBLASLt reads them too.
// Codes lie panel by panel and slab by slab, in the order that the lanes take them, and a slab's last quads have its
// scales.
//
// A float's bits are stored so that a shift and a mask move them into bf16's lowest exponents. That gives the weight
// times 2^-120 (fp8) or 2^-126 (fp4), for subnormal codes too. A small scale can have that factor folded into it.

// As in Rust, and then what `fill_noise` also makes.
enum Encoding { BF16, FP8, FP4, NVFP4, UINT4, UINT8, F32 };

constexpr bool is_integer(int encoding) { return encoding == UINT4 || encoding == UINT8; }
constexpr int code_bits(int encoding) { return encoding == BF16 ? 16 : encoding == FP8 || encoding == UINT8 ? 8 : 4; }
constexpr int code_quads(int encoding) { return 4 * code_bits(encoding); }

constexpr int slab_quads(int encoding) {
    return code_quads(encoding) + (encoding == BF16 ? 0 : is_integer(encoding) ? 4 : encoding == NVFP4 ? 2 : 1);
}

DEVICE unsigned twice(unsigned half) { return half * 0x10001u; }

DEVICE unsigned multiply_bf16_pairs(unsigned first, unsigned second) {
    return fma_bf16_pairs(first, second, twice(0x8000));
}

// Puts a code where `extract_pair` will look for it, in one half of a word.
DEVICE unsigned place_code(unsigned code, int pair, int encoding) {
    int bits = code_bits(encoding);
    if (is_integer(encoding)) return code << bits * pair;
    unsigned as_bf16 = bits == 8 ? code >> 7 << 15 | (code & 127) << 4 : code >> 3 << 15 | (code & 7) << 6;
    if (bits == 8) return pair == 0 ? as_bf16 : (as_bf16 & 0x80f0) >> 4 | (as_bf16 & 0x0700) << 4;
    return pair < 3 ? as_bf16 >> 3 * pair : (as_bf16 & 0x8000) >> 1 | (as_bf16 & 0x0100) << 5 | (as_bf16 & 0x00c0) << 4;
}

template <int WIDTH> DEVICE unsigned extract_pair(unsigned word, int pair) {
    if (WIDTH == 8) return pair == 0 ? word & 0x87f087f0u : (word << 4 & 0x80f080f0u) | (word >> 4 & 0x07000700u);
    if (pair < 3) return word << 3 * pair & 0x81c081c0u;
    return (word << 1 & 0x80008000u) | (word >> 5 & 0x01000100u) | (word >> 4 & 0x00c000c0u);
}

// A scale as the sum of two bf16 values, since one alone would move all of its weights by up to 0.4%.
DEVICE uint2 split_scale(float scale) {
    unsigned high = twice(to_bf16(scale));
    return {high, twice(to_bf16(scale - from_bf16_pair(high).x))};
}

DEVICE unsigned times_scale(unsigned codes, uint2 scale) {
    return fma_bf16_pairs(codes, scale.x, multiply_bf16_pairs(codes, scale.y));
}

// The scale, and then the same with the factor folded in.
DEVICE uint4 fp8_scales(float scale) {
    uint2 own = split_scale(scale);
    return {own.x, own.y, multiply_bf16_pairs(own.x, twice(247 << 7)), multiply_bf16_pairs(own.y, twice(247 << 7))};
}

// One feature's slab of integers. A nibble in the lowest bits of bf16's 128 is added to it exactly.
struct IntegerScale {
    uint2 scale;
    // Each is -128 less that part of the zero point.
    unsigned low, high;

    DEVICE IntegerScale(unsigned word, int bits) : scale(split_scale(__uint_as_float(word & ~ZERO_POINT_MASK))) {
        unsigned zero = word & ZERO_POINT_MASK;
        low = twice(0xc300 | (bits == 4 ? zero : zero & 15)), high = twice(0xc300 | zero >> 4);
    }

    static DEVICE unsigned nibbles(unsigned word, unsigned offset) {
        return fma_bf16_pairs((word & 0x000f000fu) | 0x43004300u, twice(0x3f80), offset);
    }

    template <int BITS> DEVICE unsigned widen(unsigned word, int pair) const {
        unsigned codes = nibbles(word >> BITS * pair, low);
        if (BITS == 8) codes = fma_bf16_pairs(nibbles(word >> (8 * pair + 4), high), twice(0x4180), codes);
        return times_scale(codes, scale);
    }
};

// This lane's weights for a slab's two instructions. `widen` takes a word, a pair of it, and which of the lane's two
// features and of the instructions it is for.
template <int BITS, class Widen> DEVICE void widen_words(uint4 (&weights)[2], const uint4* slab, Widen widen) {
    int lane = threadIdx.x % 32;
    if constexpr (BITS == 8) {
        uint4 own = slab[lane];
        weights[0] = {widen(own.x, 0, 0, 0), widen(own.y, 0, 1, 0), widen(own.x, 1, 0, 0), widen(own.y, 1, 1, 0)};
        weights[1] = {widen(own.z, 0, 0, 1), widen(own.w, 0, 1, 1), widen(own.z, 1, 0, 1), widen(own.w, 1, 1, 1)};
    } else {
        uint2 own = ((const uint2*)slab)[lane];
        weights[0] = {widen(own.x, 0, 0, 0), widen(own.y, 0, 1, 0), widen(own.x, 1, 0, 0), widen(own.y, 1, 1, 0)};
        weights[1] = {widen(own.x, 2, 0, 1), widen(own.y, 2, 1, 1), widen(own.x, 3, 0, 1), widen(own.y, 3, 1, 1)};
    }
}

// Folded or not, the weights have the same bits.
template <int KIND, bool IS_FOLDED> DEVICE void widen_slab(uint4 (&weights)[2], const uint4* slab) {
    constexpr int BITS = code_bits(KIND);
    const uint4* scales = slab + code_quads(KIND);
    int features = threadIdx.x % 32 / 4;
    if constexpr (KIND == FP8) {
        uint2 scale = ((const uint2*)scales)[IS_FOLDED];
        widen_words<BITS>(weights, slab, [&](unsigned word, int pair, int, int) {
            unsigned codes = extract_pair<8>(word, pair);
            return times_scale(IS_FOLDED ? codes : multiply_bf16_pairs(codes, twice(247 << 7)), scale);
        });
    } else if constexpr (KIND == FP4) {
        unsigned exponents = ((const unsigned short*)scales)[features];
        widen_words<BITS>(weights, slab, [&](unsigned word, int pair, int feature, int) {
            unsigned codes = extract_pair<4>(word, pair), exponent = exponents >> 8 * feature & 255;
            if (IS_FOLDED) return multiply_bf16_pairs(codes, twice((exponent + 126) << 7));
            // The lowest exponent stands for 2^-127, which is subnormal.
            return multiply_bf16_pairs(multiply_bf16_pairs(codes, twice(253 << 7)),
                                       twice(exponent ? exponent << 7 : 64));
        });
    } else if constexpr (KIND == NVFP4) {
        unsigned bytes = ((const unsigned*)scales)[features], own[2][2];
#pragma unroll
        for (int at = 0; at < 4; at++)
            own[at / 2][at % 2] =
                multiply_bf16_pairs(twice(place_code(bytes >> 8 * at & 255, 0, FP8)), twice(247 << 7));
        widen_words<BITS>(weights, slab, [&](unsigned word, int pair, int feature, int half) {
            unsigned codes = multiply_bf16_pairs(extract_pair<4>(word, pair), twice(253 << 7));
            return multiply_bf16_pairs(codes, own[feature][half]);
        });
    } else {
        uint2 words = ((const uint2*)scales)[features];
        IntegerScale own[2] = {{words.x, BITS}, {words.y, BITS}};
        widen_words<BITS>(weights, slab, [&](unsigned word, int pair, int feature, int) {
            return own[feature].template widen<BITS>(word, pair);
        });
    }
}
