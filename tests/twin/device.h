// What CUDA gives a kernel, and what kernels/cuda/cu/ptx.cuh does, for the host.
#pragma once

#include "machine.h"

#define __device__
#define __forceinline__ inline
#define __shared__ static

#define KERNEL(name, threads, Arguments)                                                               \
    static void name(const Arguments& a);                                                              \
    extern "C" [[gnu::visibility("default")]] const twin::Kernel twin_##name = {                       \
        #name, [](const void* given) { name(*(const Arguments*)given); }, threads, sizeof(Arguments)}; \
    static void name(const Arguments& a)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};

extern "C" {
float sqrtf(float), expf(float), exp2f(float), logf(float), log1pf(float), fabsf(float), erff(float),
    ldexpf(float, int);
void sincosf(float, float*, float*);
double ceil(double);
}

#define fmaf __builtin_fmaf
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
template <class T> T __ldcg(const T* from) { return *from; }

inline void __syncthreads() { twin::synchronise(false); }
inline int __syncthreads_count(bool vote) { return twin::synchronise(vote); }
inline int __syncthreads_or(bool vote) { return twin::synchronise(vote) > 0; }
inline void __threadfence() {}

template <class T> T atomicAdd(T* to, T value) { return (*to += value) - value; }
template <class T> void atomicMax(T* to, T value) { *to = *to > value ? *to : value; }

template <class T> T __shfl_sync(unsigned, T value, unsigned from) {
    if constexpr (sizeof(T) == 8) return twin::shuffle(value, from);
    else return __builtin_bit_cast(T, (unsigned)twin::shuffle(__builtin_bit_cast(unsigned, value), from));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) { return twin::largest_in_warp(value); }

inline uint4* dynamic_shared() { return (uint4*)twin::shared_memory(); }
inline unsigned shared_address(const void* pointer) { return twin::shared_offset(pointer); }
inline unsigned long long nanoseconds() { return twin::clock_ns(); }

inline unsigned bf16_pair(float first, float second) {
    auto round = [](float value) {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
}

inline unsigned fma_bf16_pairs(unsigned a, unsigned b, unsigned added) {
    auto half = [&](int shift) {
        auto of = [&](unsigned pair) { return __uint_as_float(pair >> shift << 16); };
        return fmaf(of(a), of(b), of(added));
    };
    return bf16_pair(half(0), half(16));
}

inline float fast_exp2(float value) { return value < -126.0f ? 0.0f : exp2f(value); }

using twin::await_earlier_kernels, twin::release_next_kernel;
using twin::begin_wgmma, twin::commit_copies, twin::commit_wgmma, twin::show_copies_to_wgmma;

inline void copy_async(uint4* shared, const uint4* global, bool exists = true) {
    twin::copy_async(shared, global, exists);
}
template <int PENDING> void await_copies() { twin::await_copies(PENDING); }

inline uint4 load_matrices(const uint4* row, bool is_transposed = false) {
    uint4 out;
    twin::load_matrices(&out.x, row, is_transposed);
    return out;
}

inline uint4 load_matrices_transposed(const uint4* row) { return load_matrices(row, true); }
inline void mma(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1) { twin::mma(sums, &a.x, b0, b1); }
inline void mma_fp8(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    twin::mma_fp8(sums, &a.x, b0, b1, 0);
}

inline void mma_scaled_fp4(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1, unsigned row, unsigned column) {
    unsigned exponents[2] = {row, column};
    twin::mma_fp8(sums, &a.x, b0, b1, exponents);
}

using twin::load_from_peers;
inline void store_for_peers(unsigned* flag, unsigned value) { *(volatile unsigned*)flag = value; }

template <int TRANSPOSED, int OCTETS> void wgmma(float (&sums)[OCTETS][4], const uint4& a, unsigned long long b) {
    twin::wgmma(sums[0], OCTETS, &a.x, b, TRANSPOSED);
}

template <int PENDING> void await_wgmma() { twin::await_wgmma(PENDING); }
template <class T> void pin_registers(T&) {}
