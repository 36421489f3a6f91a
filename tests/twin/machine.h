// What a compiled kernel asks of the twin's card. It includes nothing, so that each kernel compiles quickly.
#pragma once

struct dim3 {
    unsigned x, y, z;
};

// A process runs one kernel at a time.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace twin {

// A module exports one for each kernel, as twin_<name>.
struct Kernel {
    const char* name;
    void (*run)(const void* arguments);
    unsigned threads, argument_bytes;
};

// Returns the number of threads whose `vote` is true.
int synchronise(bool vote);
char* shared_memory();
unsigned shared_offset(const void* pointer);
unsigned long long clock_ns();

void release_next_kernel();
void await_earlier_kernels();

// The value of lane `from`.
unsigned long long shuffle(unsigned long long value, unsigned from);
unsigned largest_in_warp(unsigned value);

void copy_async(void* shared, const void* global, bool exists);
void commit_copies();
void await_copies(unsigned pending);
void show_copies_to_wgmma();

void load_matrices(unsigned* out, const void* row, bool is_transposed);
void mma(float* sums, const unsigned* a, unsigned b0, unsigned b1);
// With no exponents, `a` is in E4M3.
void mma_fp8(float* sums, const unsigned* a, unsigned b0, unsigned b1, const unsigned* exponents);
unsigned load_from_peers(const unsigned* flag);

void begin_wgmma();
void wgmma(float* sums, int octets, const unsigned* a, unsigned long long b, bool is_transposed);
void commit_wgmma();
void await_wgmma(unsigned pending);

}  // namespace twin
