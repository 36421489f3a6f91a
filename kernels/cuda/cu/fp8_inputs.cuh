// How a product's inputs lie once they are quantized, and how codes meet them with no widening.
//
// A slab of a row still takes four quads. The first two have its E4M3 codes, in the order in which lanes hold the
// weights. Each word of the third has the biased exponent of its scale, which is a power of two.

enum Inputs { BF16_INPUTS, FP8_INPUTS, BLOCK_SCALED_INPUTS };

// A lane's two pairs of codes, as bytes: the second pair's first, the first pair's first, and then their seconds.
template <int KIND, bool IS_E2M1> DEVICE unsigned code_bytes(unsigned word, int half) {
    auto high_bytes = [&](int pair) {
        unsigned codes = KIND == FP8 ? extract_pair<8>(word, pair) : extract_pair<4>(word, 2 * half + pair);
        return (codes & 0x80008000u) >> (IS_E2M1 ? 2 : 0) | (codes & 0x07f007f0u) << 4;
    };
    return high_bytes(0) | high_bytes(1) >> 8;
}

// A lane's part of one panel's slab. As E4M3, an E2M1 code is 64 times too small.
template <int KIND, bool IS_BLOCK_SCALED> struct SlabCodes {
    uint4 codes;
    // Of its two features.
    float2 scales;
    unsigned exponent;

    DEVICE void load(const uint4* slab) {
        int lane = threadIdx.x % 32;
        auto bytes = [](unsigned word, int half) { return code_bytes<KIND, IS_BLOCK_SCALED>(word, half); };
        if constexpr (KIND == FP8) {
            uint4 own = slab[lane], parts = slab[code_quads(KIND)];
            codes = {bytes(own.x, 0), bytes(own.y, 0), bytes(own.z, 1), bytes(own.w, 1)};
            scales.x = scales.y = from_bf16_pair(parts.x).x + from_bf16_pair(parts.y).x;
        } else {
            uint2 own = ((const uint2*)slab)[lane];
            unsigned both = ((const unsigned short*)(slab + code_quads(KIND)))[lane / 4];
            codes = {bytes(own.x, 0), bytes(own.y, 0), bytes(own.x, 1), bytes(own.y, 1)};
            scales = {__uint_as_float(min(254, (both & 255) + 6) << 23),
                      __uint_as_float(min(254, (both >> 8) + 6) << 23)};
            exponent = both >> lane % 2 * 8 & 255;
        }
    }

    // `x` is the lane's word of each quad of row g. `row_scales` are those of the two rows that it has sums of.
    DEVICE void multiply(float (&sums)[4], uint4 x, float2 row_scales) const {
        if constexpr (IS_BLOCK_SCALED) {
            mma_scaled_fp4(sums, codes, x.x, x.y, exponent, x.z);
        } else {
            float own[4] = {};
            mma_fp8(own, codes, x.x, x.y);
#pragma unroll
            for (int at = 0; at < 4; at++) {
                float scale = (at / 2 ? scales.y : scales.x) * (at % 2 ? row_scales.y : row_scales.x);
                sums[at] = fmaf(own[at], scale, sums[at]);
            }
        }
    }
};
