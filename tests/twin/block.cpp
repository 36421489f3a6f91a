#include "block.h"

#include <ucontext.h>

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

constexpr size_t STACK_BYTES = 64 << 10, MOST_SHARED_BYTES = 256 << 10;
// A card keeps the first kilobyte of shared memory for itself.
constexpr unsigned FIRST_SHARED_ADDRESS = 1024;

void* scheduler[5];
char* shared;
int votes;
bool has_released_early;

[[gnu::noinline]] void jump(void** place) { __builtin_longjmp(place, 1); }

[[gnu::noinline]] void pause(decltype(Lane::state) state) {
    running->state = state;
    if (!__builtin_setjmp(running->place)) jump(scheduler);
}

void live() {
    for (;;) {
        launch->kernel->run(launch->arguments.data());
        pause(Lane::DONE);
    }
}

// A context only starts a fiber. Switching with one would cost a system call.
[[gnu::noinline]] void start_fiber() {
    static ucontext_t context;
    running->stack.reset(new char[STACK_BYTES]);
    getcontext(&context);
    // The offsets keep the stacks from all falling into the same sets of the host's cache.
    context.uc_stack = {running->stack.get(), 0, STACK_BYTES - threadIdx.x % 32 * 128};
    makecontext(&context, live, 0);
    setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
    threadIdx.x = thread;
    running = &lanes[thread];
    card_time_ns += SWITCH_NS;
    accesses.may_overlap = launch->is_dependent && !running->has_waited;
    if (!__builtin_setjmp(scheduler)) running->stack ? jump(running->place) : start_fiber();
}

void run_warp(unsigned first) {
    for (Lane* warp = &lanes[first];; warp->operation(warp)) {
        unsigned joined = 0;
        for (unsigned index = 0; index < 32; index++) {
            Lane& lane = warp[index];
            if (lane.state == Lane::READY || lane.state == Lane::IN_WARP_OPERATION) resume(first + index);
            if (lane.state != Lane::IN_WARP_OPERATION) continue;
            if (joined++ != index || lane.operation != warp->operation) misuse("a warp has diverged");
        }
        if (!joined) return;
        if (joined != 32) misuse("a warp operation lacks some lanes");
    }
}

void run_block(bool backwards) {
    unsigned threads = blockDim.x, warps = threads / 32;
    for (Lane* lane = lanes; lane < lanes + threads; lane++) {
        lane->state = Lane::READY;
        lane->has_waited = lane->has_hidden_copies = false;
        lane->copies.clear();
        lane->groups.clear();
        lane->landed = 0;
    }
    memset(shared, 0xff, launch->shared_bytes);
    bool has_waited = false;
    for (bool is_at_barrier = true; is_at_barrier;) {
        for (unsigned turn = 0; turn < warps; turn++) run_warp(32 * (backwards ? warps - 1 - turn : turn));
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

void trace(const Launch& launch) {
    if (!fault("trace")) return;
    FILE* file = fopen(in_folder("trace-" + std::to_string(getpid()) + ".txt").c_str(), "a");
    unsigned blocks = launch.grid.x * launch.grid.y * launch.grid.z;
    fprintf(file, "%s %u %d %zu\n", launch.kernel->name, blocks, launch.is_dependent, accesses.bytes_read);
    fclose(file);
}

}  // namespace

void run_kernel(const Launch& given, Chain& chain) {
    static std::mutex one_at_a_time;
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
    card_time_ns += given.is_dependent ? 0 : LAUNCH_NS;
    for (unsigned index = 0; index < gridDim.x * gridDim.y * gridDim.z; index++) {
        blockIdx = {index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y};
        run_block(index % 2);
    }
    // Then the next kernel cannot start until all before this one have ended.
    if (!has_released_early) chain.first_unfinished = number;
    trace(given);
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
