// It is all compiled with contraction off, so a multiply and an add are fused only where fmaf says so.

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
// Below any score, but finite, so that what is wholly masked weighs nothing and is not NaN.
constexpr float NO_SCORE = -1e30f;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

// Whole warps, with a thread for each of `count` things if there may be that many.
constexpr int threads_for(int count, int most) { return count < most ? 32 * ceil_div(count, 32) : most; }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE bf16 to_bf16(float value) { return (bf16)bf16_pair(value, 0.0f); }

DEVICE float2 from_bf16_pair(unsigned pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

DEVICE uint2 bf16_quad(float4 values) { return {bf16_pair(values.x, values.y), bf16_pair(values.z, values.w)}; }

// As `to_fp8` in Rust. Adding 2^14 rounds a small value to a multiple of 2^-9, which is left in the lowest bits.
DEVICE unsigned to_fp8(float value) {
    float size = fminf(fabsf(value), 448.0f);
    unsigned bits = __float_as_uint(size), if_normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (size < 1.0f / 64.0f ? __float_as_uint(size + 16384.0f) & 15 : if_normal) |
           __float_as_uint(value) >> 31 << 7;
}

// Of the two lowest bytes. A code's bits are a bf16's that is 2^120 times too small, subnormal or not.
DEVICE unsigned bf16_pair_of_fp8(unsigned codes) {
    unsigned apart = (codes & 0xff) << 8 | (codes & 0xff00) << 16;
    return fma_bf16_pairs((apart & 0x80008000u) | (apart & 0x7f007f00u) >> 4, 0x7b807b80u, 0x80008000u);
}

DEVICE uint4 widen_fp8(uint2 codes) {
    return {bf16_pair_of_fp8(codes.x), bf16_pair_of_fp8(codes.x >> 16), bf16_pair_of_fp8(codes.y),
            bf16_pair_of_fp8(codes.y >> 16)};
}

DEVICE float add_squares(float4 own, float sum) {
    return fmaf(own.x, own.x, fmaf(own.y, own.y, fmaf(own.z, own.z, fmaf(own.w, own.w, sum))));
}

DEVICE float sigmoid(float value) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * value)); }

DEVICE float gated(float gate, float up, const Gating& gating) {
    float limit = gating.limit;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(gate * fmaf(gate * gating.curve, gate, gating.slope)) * (up + gating.offset);
}

DEVICE float softplus(float value) { return fmaxf(value, 0.0f) + log1pf(expf(-fabsf(value))); }

// The first line of a kernel that has nothing to do before its inputs are there.
DEVICE void follow_earlier_kernels() {
    release_next_kernel();
    await_earlier_kernels();
}

// The same, for a kernel with a block for each row. It is false for a row that only pads the step to its bucket.
DEVICE bool begin_row(const int* live_rows, int row) {
    bool is_live = row < *live_rows;
    follow_earlier_kernels();
    return is_live;
}

// Where wgmma's second operand is in shared memory. The strides are in bytes: to the next 8 inputs, and to the next 8
// columns. Swizzled rows are 128 bytes long.
DEVICE u64 describe_operand(const uint4* shared, unsigned leading, unsigned stride, bool is_swizzled) {
    return (shared_address(shared) >> 4 & 0x3fff) | leading >> 4 << 16 | (u64)(stride >> 4) << 32 |
           (u64)is_swizzled << 62;
}

// Orders things by a value, with ties going to the lower index. No rank is 0.
DEVICE u64 rank_of(float value, int index) {
    unsigned bits = __float_as_uint(value + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~(unsigned)index;
}

DEVICE int index_of(u64 rank) { return (int)~(unsigned)rank; }

DEVICE float value_of(u64 rank) {
    unsigned bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// SplitMix64's output function.
DEVICE u64 mix(u64 value) {
    value += 0x9e3779b97f4a7c15ull;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ull;
    value = (value ^ value >> 27) * 0x94d049bb133111ebull;
    return value ^ value >> 31;
}

DEVICE u64 larger(u64 first, u64 second) { return first > second ? first : second; }

// Each of these combines a value from every thread, in one fixed tree, and gives them all the result.

template <class T> DEVICE T sum_warp(T value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

DEVICE u64 max_warp(u64 value) {
    unsigned high = __reduce_max_sync(WHOLE_WARP, (unsigned)(value >> 32));
    return (u64)high << 32 | __reduce_max_sync(WHOLE_WARP, value >> 32 == high ? (unsigned)value : 0u);
}

// Lists the value of each warp's last lane.
template <class T> DEVICE const T* share_among_warps(T value) {
    __shared__ T of_warp[32];
    __syncthreads();
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return of_warp;
}

template <class T> DEVICE T sum_block(T value) {
    const T* of_warp = share_among_warps(sum_warp(value));
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value += of_warp[warp];
    return value;
}

DEVICE u64 max_block(u64 value) {
    const u64* of_warp = share_among_warps(max_warp(value));
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) value = larger(value, of_warp[warp]);
    return value;
}

// The sum over the threads before this one.
template <class T> DEVICE T sum_before(T own) {
    T through = own;
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(WHOLE_WARP, through, distance);
        if (threadIdx.x % 32 >= distance) through += earlier;
    }
    const T* of_warp = share_among_warps(through);
    for (unsigned warp = 0; warp < threadIdx.x / 32; warp++) through += of_warp[warp];
    return through - own;
}

// Whether this block is the last of `blocks` to come here. If so, it sees what the others wrote before they came.
DEVICE bool is_last_to_arrive(int* arrivals, int blocks) {
    __threadfence();
    __syncthreads();
    bool is_last = threadIdx.x == 0 && atomicAdd(arrivals, 1) + 1 == blocks;
    if (is_last) *arrivals = 0;
    __threadfence();
    return __syncthreads_or(is_last);
}
