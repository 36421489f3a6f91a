// The instructions that C++ has no words for. Nothing here includes a header, so NVRTC needs no toolkit.

typedef unsigned short bf16;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

#ifdef __CUDACC_RTC__

// A kernel is always launched with exactly this many threads. Its arguments are one struct, declared in Rust.
#define KERNEL(name, threads, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments a)

DEVICE uint4* dynamic_shared() {
    // wgmma's swizzle repeats every 1024 bytes.
    extern __shared__ __align__(1024) uint4 memory[];
    return memory;
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

DEVICE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
    return time;
}

DEVICE unsigned bf16_pair(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE unsigned fma_bf16_pairs(unsigned a, unsigned b, unsigned added) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(added));
    return a;
}

DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// Lets the next kernel start, if its launch is a dependent one.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until it has called this, a thread reads only weights and the step's tables, and writes no global memory. Every
// block calls it, so that a kernel's end implies the end of those before it.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// What this card wrote before is seen, on any card, by whoever sees the value.
DEVICE void store_for_peers(unsigned* flag, unsigned value) {
    asm volatile("fence.acq_rel.sys;\n\tst.relaxed.sys.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

DEVICE unsigned load_from_peers(const unsigned* flag) {
    unsigned value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// Where the source does not exist, it writes zeros and reads nothing.
DEVICE void copy_async(uint4* shared, const uint4* global, bool exists = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most this many of the thread's committed groups are still on their way.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices from shared memory. Lanes 8i to 8i + 7 name the rows of matrix i.
DEVICE uint4 load_matrices(const uint4* row) {
    uint4 out;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
                 : "r"(shared_address(row))
                 : "memory");
    return out;
}

DEVICE uint4 load_matrices_transposed(const uint4* row) {
    uint4 out;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
                 : "r"(shared_address(row))
                 : "memory");
    return out;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), over one warp. With g = lane / 4 and t = lane % 4, a lane holds:
//   a: columns 2t and 2t + 1 of rows g (x) and g + 8 (y), and the columns 8 further on (z, w)
//   b: rows 2t and 2t + 1 (b0), and the rows 8 further on (b1), of column g
//   sums: columns 2t and 2t + 1 of row g, then of row g + 8
DEVICE void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same over 32 inputs in E4M3. Each register has four: 4t to 4t + 3, or those 16 further on.
DEVICE void mma_fp8(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with `a` in E2M1, in bits 2 to 5 of each byte, and with a power of two for each row and each column. Lanes
// with t = 0 and t = 1 give the exponents of rows g and g + 8, and those with t = 0 give that of column g.
DEVICE void mma_scaled_fp4(float (&sums)[4], uint4 a, unsigned b0, unsigned b1, unsigned of_row, unsigned of_column) {
    asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(of_row), "r"(of_column));
}

// sums (64 x 8 OCTETS) += a (64 x 16) * b, over four warps of a Hopper card, with each warp's registers as for mma.
// `b` describes shared memory. The instruction lists every register, so source.rs overloads this for each width
// that a kernel uses.
template <int TRANSPOSED, int OCTETS> DEVICE void wgmma(float (&)[OCTETS][4], uint4, u64) { __trap(); }

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

DEVICE void show_copies_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across a begin_wgmma or an await_wgmma.
template <int OCTETS> DEVICE void pin_registers(float (&sums)[OCTETS][4]) {
#pragma unroll
    for (int index = 0; index < 4 * OCTETS; index++) asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
}

#endif
