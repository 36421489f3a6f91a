// Runs a kernel's blocks on the host, with a fiber for each thread.
//
// A warp runs as far as it can before the next starts, and blocks take their warps in alternate orders. So a missing
// barrier gives a wrong result every time.
#pragma once

#include <deque>
#include <vector>

#include "fiber.h"
#include "machine.h"

namespace twin {

struct Copy {
    void* to;
    const void* from;
};

struct Lane {
    enum { READY, IN_WARP_OPERATION, AT_BARRIER, DONE } state;
    Fiber fiber;
    // It is called once for the warp, when all 32 lanes have come to it.
    void (*operation)(Lane* warp);
    void* operands;
    bool vote, has_waited;
    // Those that have not landed, and where each committed group of them ends.
    std::vector<Copy> copies;
    std::deque<size_t> groups;
    size_t landed;
    bool has_hidden_copies;
};

struct Launch {
    const Kernel* kernel;
    std::vector<char> arguments;
    dim3 grid;
    unsigned shared_bytes;
    int architecture;
    bool is_dependent;
};

// What a stream remembers of the kernels that it has run. See memory.h.
struct Chain {
    // The first kernel that a dependent launch could overlap.
    unsigned first_unfinished = 0;
};

// The card's time passes only with work, so that timings are the same on any machine.
constexpr unsigned long long SWITCH_NS = 1000, LAUNCH_NS = 3'000'000;
extern unsigned long long card_time_ns;

extern Lane lanes[1024];
extern Lane* running;
extern const Launch* launch;

void join_warp(void (*operation)(Lane*), void* operands);
void run_kernel(const Launch& launch, Chain& chain);
// It is a misuse to end a block with a wgmma under way.
void check_wgmma_is_over();

}  // namespace twin
