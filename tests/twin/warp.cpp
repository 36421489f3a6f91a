// What a warp does together: shuffles, and the tensor cores, with their fragments laid out as the PTX manual has them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "block.h"
#include "faults.h"

namespace twin {
namespace {

constexpr int HOPPER = 90;

typedef float Left[16][16];
typedef float Right[16][8];

template <class Operands> Operands& of(Lane* warp, int lane) { return *(Operands*)warp[lane].operands; }

float element(const unsigned* words, int index) {
    return std::bit_cast<float>(words[index / 2] >> index % 2 * 16 << 16);
}

void unpack_left(Left& left, int lane, const unsigned* a) {
    for (int i = 0; i < 8; i++) left[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = element(a, i);
}

// Both instructions come here, since bf16 wgmma is reported to give the bits of mma.sync.
template <class Sums> void multiply(const Left& left, const Right& right, Sums sums_of) {
    typedef float Row __attribute__((vector_size(32), aligned(4)));
    static const int depth = fault("wrong-sums") ? 15 : 16;
    Row product[16] = {};
    for (int k = 0; k < depth; k++) {
        for (int row = 0; row < 16; row++) product[row] += left[row][k] * *(const Row*)right[k];
    }
    for (int lane = 0; lane < 32; lane++) {
        float* sums = sums_of(lane);
        for (int i = 0; i < 4; i++) sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

// One warp's quarter of a wgmma. It reads shared memory, and adds to its sums, only when it is waited for.
struct Wgmma {
    Left left;
    float* sums[32];
    int octets;
    unsigned long long b;
    bool is_transposed;

    float right(int k, int column) const {
        unsigned start = (b & 0x3fff) << 4, leading = (b >> 16 & 0x3fff) << 4, stride = (b >> 32 & 0x3fff) << 4;
        unsigned at = start + column / 8 * stride, n = column % 8;
        if (b >> 62 == 1) {
            at += n * 128 + 2 * k;
            at ^= at >> 3 & 0x70;
        } else {
            at += k / 8 * leading + (is_transposed ? k % 8 * 16 + 2 * n : n * 16 + k % 8 * 2);
        }
        return std::bit_cast<float>((unsigned)*(unsigned short*)(shared + (at - first_address)) << 16);
    }

    void finish() const {
        for (int octet = 0; octet < octets; octet++) {
            Right values;
            for (int index = 0; index < 128; index++)
                values[index / 8][index % 8] = right(index / 8, octet * 8 + index % 8);
            multiply(left, values, [&](int lane) { return sums[lane] + 4 * octet; });
        }
    }

    const char* shared = shared_memory();
    unsigned first_address = shared_offset(shared);
};

struct WarpState {
    bool has_begun = false;
    std::vector<Wgmma> uncommitted;
    std::deque<std::vector<Wgmma>> committed;
} warps[32];

WarpState& state_of(Lane* warp) {
    if (launch->architecture != HOPPER) misuse("only sm_90 has wgmma");
    if (blockDim.x % 128) misuse("wgmma takes four whole warps");
    return warps[(warp - lanes) / 32];
}

}  // namespace

unsigned long long shuffle(unsigned long long value, unsigned from) {
    struct Operands {
        unsigned long long given, taken;
        unsigned from;
    } own = {value, 0, from};
    auto exchange = [](Lane* warp) {
        for (int lane = 0; lane < 32; lane++)
            of<Operands>(warp, lane).taken = of<Operands>(warp, of<Operands>(warp, lane).from).given;
    };
    join_warp(exchange, &own);
    return own.taken;
}

void mma_fp8(float* sums, const unsigned* a, unsigned b0, unsigned b1, const unsigned* exponents) {
    if (launch->architecture < 89 || (exponents && launch->architecture / 10 != 12)) misuse("the card has no such mma");
    struct Operands {
        float* sums;
        const unsigned *a, b[2], *exponents;
    } own = {sums, a, {b0, b1}, exponents};
    auto work = [](Lane* warp) {
        static const auto minifloat = [](unsigned code, int exponent_bits, int fraction_bits) {
            int exponent = code >> fraction_bits & ((1 << exponent_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
            int fraction = (code & ((1 << fraction_bits) - 1)) | (exponent > 0) << fraction_bits;
            float size = fraction * std::bit_cast<float>((127 + std::max(exponent, 1) - bias - fraction_bits) << 23);
            return code >> (exponent_bits + fraction_bits) & 1 ? -size : size;
        };
        static const int depth = fault("wrong-fp8-sums") ? 31 : 32;
        float left[16][32], right[32][8], product[16][8] = {};
        for (int lane = 0; lane < 32; lane++) {
            const Operands& it = of<Operands>(warp, lane);
            for (int i = 0; i < 16; i++) {
                unsigned byte = it.a[i / 4] >> i % 4 * 8 & 255;
                if (it.exponents && byte & 0xc3) misuse("an E2M1 code is not in the middle of its byte");
                left[lane / 4 + i / 4 % 2 * 8][lane % 4 * 4 + i % 4 + i / 8 * 16] =
                    it.exponents ? minifloat(byte >> 2, 2, 1) : minifloat(byte, 4, 3);
            }
            for (int i = 0; i < 8; i++)
                right[lane % 4 * 4 + i % 4 + i / 4 * 16][lane / 4] = minifloat(it.b[i / 4] >> i % 4 * 8 & 255, 4, 3);
        }
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < depth; k++) {
                for (int column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
            }
        }
        for (int lane = 0; lane < 32; lane++) {
            const Operands& it = of<Operands>(warp, lane);
            for (int i = 0; i < 4; i++) {
                int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
                auto exponent = [&](int from, int side) {
                    return int(of<Operands>(warp, from).exponents[side] & 255) - 127;
                };
                int scale = it.exponents ? exponent(row % 8 * 4 + row / 8, 0) + exponent(column * 4, 1) : 0;
                it.sums[i] += scale ? std::ldexp(product[row][column], scale) : product[row][column];
            }
        }
    };
    join_warp(work, &own);
}

unsigned largest_in_warp(unsigned value) {
    auto reduce = [](Lane* warp) {
        unsigned largest = 0;
        for (int lane = 0; lane < 32; lane++) largest = std::max(largest, of<unsigned>(warp, lane));
        for (int lane = 0; lane < 32; lane++) of<unsigned>(warp, lane) = largest;
    };
    join_warp(reduce, &value);
    return value;
}

void load_matrices(unsigned* out, const void* row, bool is_transposed) {
    struct Operands {
        unsigned* out;
        const unsigned short* row;
        bool is_transposed;
    } own = {out, (const unsigned short*)row, is_transposed};
    auto load = [](Lane* warp) {
        unsigned short rows[32][8];
        for (int lane = 0; lane < 32; lane++) memcpy(rows[lane], of<Operands>(warp, lane).row, 16);
        bool is_transposed = of<Operands>(warp, 0).is_transposed;
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0; matrix < 4; matrix++) {
                auto value = [&](int i) -> unsigned {
                    return is_transposed ? rows[8 * matrix + i][lane / 4] : rows[8 * matrix + lane / 4][i];
                };
                of<Operands>(warp, lane).out[matrix] = value(lane % 4 * 2) | value(lane % 4 * 2 + 1) << 16;
            }
        }
    };
    join_warp(load, &own);
}

void mma(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
    struct Operands {
        float* sums;
        const unsigned* a;
        unsigned b[2];
    } own = {sums, a, {b0, b1}};
    auto run = [](Lane* warp) {
        Left left;
        Right right;
        for (int lane = 0; lane < 32; lane++) {
            unpack_left(left, lane, of<Operands>(warp, lane).a);
            for (int i = 0; i < 4; i++)
                right[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = element(of<Operands>(warp, lane).b, i);
        }
        multiply(left, right, [&](int lane) { return of<Operands>(warp, lane).sums; });
    };
    join_warp(run, &own);
}

void begin_wgmma() {
    join_warp([](Lane* warp) { state_of(warp).has_begun = true; }, nullptr);
}

void wgmma(float* sums, int octets, const unsigned* a, unsigned long long b, bool is_transposed) {
    struct Operands {
        float* sums;
        int octets;
        const unsigned* a;
        unsigned long long b;
        bool is_transposed;
    } own = {sums, octets, a, b, is_transposed};
    if (running->has_hidden_copies) misuse("wgmma may not see a copy that no fence has shown to it");
    auto start = [](Lane* warp) {
        WarpState& state = state_of(warp);
        if (!state.has_begun) misuse("a wgmma has no fence before it");
        Operands& first = of<Operands>(warp, 0);
        Wgmma& next = state.uncommitted.emplace_back(Wgmma{{}, {}, first.octets, first.b, first.is_transposed});
        for (int lane = 0; lane < 32; lane++) {
            if (of<Operands>(warp, lane).b != first.b) misuse("a warp's lanes describe different operands");
            unpack_left(next.left, lane, of<Operands>(warp, lane).a);
            next.sums[lane] = of<Operands>(warp, lane).sums;
        }
        card_time_ns += first.octets * 8 * SWITCH_NS;
    };
    join_warp(start, &own);
}

void commit_wgmma() {
    auto commit = [](Lane* warp) {
        WarpState& state = state_of(warp);
        state.committed.push_back(std::move(state.uncommitted));
        state.uncommitted.clear();
        state.has_begun = false;
    };
    join_warp(commit, nullptr);
}

void await_wgmma(unsigned pending) {
    auto await = [](Lane* warp) {
        for (auto& groups = state_of(warp).committed; groups.size() > of<unsigned>(warp, 0); groups.pop_front()) {
            for (const Wgmma& next : groups.front()) next.finish();
        }
    };
    join_warp(await, &pending);
}

void check_wgmma_is_over() {
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) {
        if (!warps[warp].uncommitted.empty() || !warps[warp].committed.empty())
            misuse("a block ends with a wgmma under way");
    }
}

}  // namespace twin
