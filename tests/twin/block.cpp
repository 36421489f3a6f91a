#include "block.h"

#include <cstring>
#include <mutex>

#include "faults.h"
#include "memory.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace twin {

Lane lanes[1024];
Lane* running;
const Launch* launch;
unsigned long long card_time_ns;

namespace {

constexpr size_t MOST_SHARED_BYTES = 256 << 10;
// A card keeps the first kilobyte of shared memory for itself.
constexpr unsigned FIRST_SHARED_ADDRESS = 1024;

Fiber scheduler;
char* shared;
int votes;
bool has_released_early;

// The first from this one on, within its warp, that is neither at a barrier nor done.
Lane* next_lane(Lane* lane, Lane* warp) {
    while (lane < warp + 32 && lane->state > Lane::IN_WARP_OPERATION) lane++;
    return lane < warp + 32 ? lane : nullptr;
}

// After each lane of a warp has had its turn. Returns the lane that goes on, if any.
Lane* finish_round(Lane* warp) {
    if (!next_lane(warp, warp)) return nullptr;
    for (Lane* lane = warp; lane < warp + 32; lane++) {
        if (lane->state != Lane::IN_WARP_OPERATION) misuse("a warp operation lacks some lanes");
        if (lane->operation != warp->operation) misuse("a warp has diverged");
    }
    warp->operation(warp);
    return warp;
}

void switch_to(Fiber& from, Lane* next) {
    running = next;
    threadIdx.x = next - lanes;
    card_time_ns += SWITCH_NS;
    accesses.may_overlap = launch->is_dependent && !next->has_waited;
    if (&from != &next->fiber) from.switch_to(next->fiber);
}

// It goes straight to the next lane. That one stopped at the same place, so the host predicts its returns.
void pause(decltype(Lane::state) state) {
    Lane *own = running, *warp = own - threadIdx.x % 32;
    own->state = state;
    Lane* next = next_lane(own + 1, warp);
    if (next || (next = finish_round(warp))) return switch_to(own->fiber, next);
    own->fiber.switch_to(scheduler);
}

void live() {
    for (;;) {
        launch->kernel->run(launch->arguments.data());
        pause(Lane::DONE);
    }
}

void run_warp(Lane* warp) {
    if (Lane* first = next_lane(warp, warp)) switch_to(scheduler, first);
}

void run_block(bool backwards) {
    unsigned threads = blockDim.x, warps = threads / 32;
    for (Lane* lane = lanes; lane < lanes + threads; lane++) {
        lane->fiber.start_once(lane - lanes, live);
        lane->state = Lane::READY;
        lane->has_waited = lane->has_hidden_copies = false;
        lane->copies.clear();
        lane->groups.clear();
        lane->landed = 0;
    }
    memset(shared, 0xff, launch->shared_bytes);
    bool has_waited = false;
    for (bool is_at_barrier = true; is_at_barrier;) {
        for (unsigned turn = 0; turn < warps; turn++) run_warp(lanes + 32 * (backwards ? warps - 1 - turn : turn));
        is_at_barrier = false;
        votes = 0;
        for (Lane* lane = lanes; lane < lanes + threads; lane++) {
            has_waited |= lane->has_waited;
            if (lane->state != Lane::AT_BARRIER) continue;
            lane->state = Lane::READY;
            votes += lane->vote;
            is_at_barrier = true;
        }
    }
    if (!has_waited) misuse(std::string(launch->kernel->name) + " ends a block without waiting for earlier kernels");
    check_wgmma_is_over();
}

// The last figure is what it read of the latest product.
std::string describe(const Launch& launch) {
    std::string line = launch.kernel->name;
    size_t blocks = launch.grid.x * launch.grid.y * launch.grid.z;
    for (size_t figure :
         {blocks, (size_t)launch.is_dependent, accesses.bytes_read, accesses.watched_bytes, accesses.bytes_to_peers})
        line.append(" ").append(std::to_string(figure));
    return line;
}

}  // namespace

void run_kernel(const Launch& given, Chain& chain) {
    static std::mutex one_at_a_time;
    static unsigned last_product;
    static char* shared_end = map_guarded(MOST_SHARED_BYTES) + MOST_SHARED_BYTES;
    std::lock_guard lock(one_at_a_time);
    launch = &given;
    gridDim = given.grid;
    blockDim = {given.kernel->threads, 1, 1};
    shared = shared_end - given.shared_bytes;
    has_released_early = false;
    unsigned number = accesses.kernel + 1;
    if (!given.is_dependent) chain.first_unfinished = number;
    accesses = {.name = given.kernel->name, .kernel = number, .first_unfinished = chain.first_unfinished};
    bool is_traced = fault("trace");
    if (is_traced) accesses.watched = last_product;
    if (!strcmp(given.kernel->name, "linear")) last_product = number;
    card_time_ns += given.is_dependent ? 0 : LAUNCH_NS;
    for (unsigned index = 0; index < gridDim.x * gridDim.y * gridDim.z; index++) {
        blockIdx = {index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y};
        run_block(index % 2);
    }
    // Then the next kernel cannot start until all before this one have ended.
    if (!has_released_early) chain.first_unfinished = number;
    if (is_traced) trace(describe(given));
}

void join_warp(void (*operation)(Lane*), void* operands) {
    running->operation = operation;
    running->operands = operands;
    pause(Lane::IN_WARP_OPERATION);
}

int synchronise(bool vote) {
    running->vote = vote;
    pause(Lane::AT_BARRIER);
    return votes;
}

char* shared_memory() { return shared; }

unsigned shared_offset(const void* pointer) { return FIRST_SHARED_ADDRESS + ((const char*)pointer - shared); }

unsigned long long clock_ns() { return card_time_ns += SWITCH_NS; }

void release_next_kernel() { has_released_early |= !running->has_waited; }

void await_earlier_kernels() {
    running->has_waited = true;
    accesses.may_overlap = false;
}

// A copy spoils its target at once, and lands only when it is waited for.
void copy_async(void* to, const void* from, bool exists) {
    static const char zeros[16] = {};
    if (((size_t)to | (size_t)from) % 16) misuse("an asynchronous copy is misaligned");
    if (exists) note_read(from, 16);
    memset(to, 0xff, 16);
    running->copies.push_back({to, exists ? from : zeros});
}

void commit_copies() { running->groups.push_back(running->copies.size()); }

void await_copies(unsigned pending) {
    for (Lane& lane = *running; lane.groups.size() > pending; lane.groups.pop_front()) {
        for (; lane.landed < lane.groups.front(); lane.landed++) {
            memcpy(lane.copies[lane.landed].to, lane.copies[lane.landed].from, 16);
            lane.has_hidden_copies = true;
        }
    }
}

void show_copies_to_wgmma() { running->has_hidden_copies = false; }

}  // namespace twin
