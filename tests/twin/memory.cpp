#include "memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstring>

#include "faults.h"

namespace twin {

Accesses accesses;

namespace {

// Addresses are never used twice, so a stale one faults.
constexpr size_t ARENA_BYTES = 1ul << 38, GUARD_BYTES = 1 << 16;

char* reserve(size_t bytes, int protection) {
    void* start = mmap(0, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) misuse("the host has no address space for the twin");
    return (char*)start;
}

char* const arena = reserve(ARENA_BYTES, PROT_NONE);
unsigned* const writers = (unsigned*)reserve(ARENA_BYTES, PROT_NONE);

// The peers' memory, which is opened all at once. Any that was opened earlier has been closed.
size_t peers_start = ARENA_BYTES, peers_end = 0;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* open_up(char* start, size_t bytes) {
    size_t room = round_up(bytes, GUARD_BYTES), used = round_up(bytes, 16);
    mprotect(start, room, PROT_READ | PROT_WRITE);
    if (bytes <= 2 << 20) memset(start + room - used, 0xff, used);
    return start + room - used;
}

[[gnu::noinline]] void check_early_read(size_t offset, size_t bytes) {
    for (size_t word = offset / 4; word * 4 < offset + bytes; word++) {
        if (writers[word] < accesses.first_unfinished) continue;
        misuse(std::string(accesses.name) + " reads an earlier kernel's output before it waits");
    }
}

[[gnu::noinline]] void refuse_early_write() { misuse(std::string(accesses.name) + " writes before it waits"); }

inline void read(const void* address, size_t bytes) {
    size_t offset = (const char*)address - arena;
    if (offset >= ARENA_BYTES) return;
    accesses.bytes_read += bytes;
    if (accesses.watched && writers[offset / 4] == accesses.watched) accesses.watched_bytes += bytes;
    if (accesses.may_overlap) check_early_read(offset, bytes);
}

inline void write(const void* address, size_t bytes) {
    size_t offset = (const char*)address - arena;
    if (offset >= ARENA_BYTES) return;
    if (accesses.may_overlap) refuse_early_write();
    if (offset >= peers_start && offset < peers_end) accesses.bytes_to_peers += bytes;
    for (size_t word = offset / 4; word * 4 < offset + bytes; word++) writers[word] = accesses.kernel;
}

}  // namespace

char* map_guarded(size_t bytes) {
    return open_up(reserve(round_up(bytes, GUARD_BYTES) + GUARD_BYTES, PROT_NONE), bytes);
}

char* reserve_on_card(size_t bytes) {
    static std::atomic<size_t> used;
    size_t room = round_up(bytes, GUARD_BYTES) + GUARD_BYTES, offset = used.fetch_add(room);
    if (offset + room > ARENA_BYTES) return nullptr;
    mprotect((char*)writers + offset, room, PROT_READ | PROT_WRITE);
    return arena + offset;
}

char* map_on_card(size_t bytes) {
    char* start = reserve_on_card(bytes);
    return start ? open_up(start, bytes) : nullptr;
}

void unmap(char* start, size_t bytes) {
    auto close = [&](char* from) {
        size_t skipped = (size_t)from % getpagesize();
        mmap(from - skipped, skipped + bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
             0);
    };
    close(start);
    if (size_t offset = start - arena; offset < ARENA_BYTES) close((char*)writers + offset);
}

void note_peer(const char* start, size_t bytes) {
    size_t offset = start - arena;
    if (offset < peers_end || offset > peers_end + 3 * GUARD_BYTES) peers_start = offset;
    peers_end = offset + bytes;
}

unsigned load_from_peers(const unsigned* flag) {
    static unsigned looks;
    if (++looks % 16 == 0) usleep(50);
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

void note_read(const void* address, size_t bytes) { read(address, bytes); }

}  // namespace twin

#define HOOKS(bytes)                                                                 \
    void __tsan_read##bytes(void* address) { twin::read(address, bytes); }           \
    void __tsan_write##bytes(void* address) { twin::write(address, bytes); }         \
    void __tsan_unaligned_read##bytes(void* address) { twin::read(address, bytes); } \
    void __tsan_unaligned_write##bytes(void* address) { twin::write(address, bytes); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* address, size_t bytes) {
    twin::read(address, bytes);
}
void __tsan_write_range(void* address, size_t bytes) { twin::write(address, bytes); }
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}
}
