// What the tuner needs on the card: inputs, checksums and a clock.

// Between -1 and 1, times a power of two.
DEVICE float noise_value(u64 bits, int exponent) { return ldexpf((float)(short)bits / 32768.0f, exponent); }

// Extreme noise gives each stretch of values a size of its own, from subnormal up to `a.largest_exponent`. Some
// stretches are zeros, so that the smallest values are not always lost in a sum with larger ones.
KERNEL(fill_noise, 128, FillNoise) {
    follow_earlier_kernels();
    for (u64 quad = (u64)blockIdx.x * blockDim.x + threadIdx.x; quad < a.quads; quad += (u64)gridDim.x * blockDim.x) {
        u64 low = mix(a.seed ^ 2 * quad), high = mix(a.seed ^ (2 * quad + 1));
        int exponents[] = {0, a.largest_exponent, -8, -130, 0, -60, -126, -200};
        int exponent = a.is_extreme ? exponents[mix(a.seed + quad / a.stretch_quads) % 8] : 0;
        auto pair = [&](u64 bits) { return bf16_pair(noise_value(bits, exponent), noise_value(bits >> 16, exponent)); };
        auto single = [&](u64 bits) { return __float_as_uint(noise_value(bits, exponent)); };
        uint4 out = {(unsigned)low, (unsigned)(low >> 32), (unsigned)high, (unsigned)(high >> 32)};
        if (a.kind == BF16) out = {pair(low), pair(low >> 32), pair(high), pair(high >> 32)};
        if (a.kind == F32) out = {single(low), single(low >> 32), single(high), single(high >> 32)};
        // Scales reach the largest that can be folded.
        bool is_scale = (int)(quad % slab_quads(a.kind)) >= code_quads(a.kind);
        if (a.kind == FP8 && is_scale) out = fp8_scales(fabsf(noise_value(low, min(exponent, 7))) * 1.99f);
        if (a.kind == FP4 && is_scale) {
            unsigned least = max(min(127 + exponent, 127), 0) * 0x01010101u;
            auto scales = [&](unsigned bits) { return least + (bits & 0x01010101u); };
            out = {scales(out.x), scales(out.y), scales(out.z), scales(out.w)};
        }
        if (is_integer(a.kind) && is_scale) {
            auto scale = [&](unsigned bits) {
                return (single(bits >> 16) & ~ZERO_POINT_MASK) | (bits & 511) % ((1 << code_bits(a.kind)) + 1);
            };
            out = {scale(out.x), scale(out.y), scale(out.z), scale(out.w)};
        }
        a.out[quad] = out;
    }
}

// Adds a hash of each word and its place, so the order does not matter.
KERNEL(checksum, 128, Checksum) {
    follow_earlier_kernels();
    u64 sum = 0;
    for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
        for (u64 at = row * a.stride + threadIdx.x; at < row * a.stride + a.words; at += blockDim.x)
            sum += mix(at << 32 | a.values[at]);
    }
    sum = sum_warp(sum);
    if (threadIdx.x % 32 == 0) atomicAdd(a.sum, sum);
}

// The delay lets the host queue what is to be timed.
KERNEL(read_clock, 32, ReadClock) {
    follow_earlier_kernels();
    if (threadIdx.x > 0) return;
    for (u64 start = nanoseconds(); nanoseconds() - start < a.delay_ns;) {
    }
    *a.nanoseconds = nanoseconds();
}
