// cuBLASLt's twin, for the one product that Bulkhead asks of it. It offers an algorithm that adds as the tensor cores
// do, a faster one that does not, and, unless it is told not to, one that splits its sums.

#include <bit>
#include <cstdint>
#include <cstring>

#include "faults.h"
#include "stream.h"

enum Status { SUCCESS = 0, NOT_SUPPORTED = 15 };
enum Algorithm : uint64_t { IN_ORDER = 1, BACKWARDS, SPLIT };
constexpr int F32 = 0, BF16 = 14, COMPUTE_F32 = 68, TRANSPOSE_A = 3, REDUCTION_SCHEMES = 3;

struct Operation {
    int transposes_a = 0;
};

struct Layout {
    int type;
    uint64_t height, width;
    int64_t stride;
};

struct Preference {
    unsigned reduction_schemes = 7;
};

struct Heuristic {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
};

static float widen(uint16_t bits) { return std::bit_cast<float>((unsigned)bits << 16); }

static float dot(const uint16_t* a, const uint16_t* b, uint64_t inputs, uint64_t algorithm) {
    float sum = 0.0f;
    for (uint64_t turn = 0; turn < inputs; turn += 16) {
        uint64_t first = algorithm == IN_ORDER ? turn : inputs - 16 - turn;
        float part = 0.0f;
        for (uint64_t input = first; input < first + 16; input++) part += widen(a[input]) * widen(b[input]);
        sum += part;
    }
    return sum;
}

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
Status cublasLtCreate(void** handle) { return *handle = nullptr, SUCCESS; }
Status cublasLtDestroy(void*) { return SUCCESS; }

Status cublasLtMatmulDescCreate(Operation** operation, int compute, int scale) {
    return *operation = new Operation, compute == COMPUTE_F32&& scale == F32 ? SUCCESS : NOT_SUPPORTED;
}

Status cublasLtMatmulDescSetAttribute(Operation* operation, int which, const int* value, size_t bytes) {
    return operation->transposes_a = *value, which == TRANSPOSE_A && bytes == sizeof(int) ? SUCCESS : NOT_SUPPORTED;
}

Status cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t height, uint64_t width, int64_t stride) {
    return *layout = new Layout{type, height, width, stride}, stride >= (int64_t)height ? SUCCESS : NOT_SUPPORTED;
}

Status cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }

Status cublasLtMatmulPreferenceSetAttribute(Preference* preference, int which, const void* value, size_t bytes) {
    if (which == REDUCTION_SCHEMES) memcpy(&preference->reduction_schemes, value, bytes);
    return SUCCESS;
}

Status cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, SUCCESS; }
Status cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
Status cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, SUCCESS; }

Status cublasLtMatmulAlgoGetHeuristic(void*, Operation*, Layout*, Layout*, Layout*, Layout*, Preference* preference,
                                      int most, Heuristic* found, int* count) {
    for (uint64_t algorithm : {BACKWARDS, IN_ORDER, SPLIT}) {
        if (*count < most && (algorithm != SPLIT || preference->reduction_schemes)) found[(*count)++] = {{algorithm}};
    }
    return SUCCESS;
}

Status cublasLtMatmul(void*, Operation* operation, const float* alpha, const uint16_t* a, Layout* a_layout,
                      const uint16_t* b, Layout* b_layout, const float* beta, void* c, Layout*, void* d,
                      Layout* d_layout, const uint64_t* algorithm, void*, size_t, CUstream_st* stream) {
    bool fits = operation->transposes_a == 1 && a_layout->type == BF16 && b_layout->type == BF16 && *alpha == 1.0f &&
                c == d && a_layout->height == b_layout->height && a_layout->width == d_layout->height &&
                b_layout->width == d_layout->width;
    if (!fits) return NOT_SUPPORTED;
    if (*algorithm == SPLIT) misuse("cuBLASLt was asked to split a sum");
    witness("cublaslt");
    stream->add({[=, left = *a_layout, right = *b_layout, out = *d_layout, adds = *beta == 1.0f,
                  algorithm = *algorithm](CUstream_st&) {
        for (uint64_t index = 0; index < out.height * out.width; index++) {
            uint64_t row = index % out.height, column = index / out.height, at = column * out.stride + row;
            float sum = dot(a + row * left.stride, b + column * right.stride, left.height, algorithm);
            unsigned bits = std::bit_cast<unsigned>(sum);
            if (out.type == BF16) ((uint16_t*)d)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            else ((float*)d)[at] = adds ? ((float*)d)[at] + sum : sum;
        }
    }});
    return SUCCESS;
}
}
