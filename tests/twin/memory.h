// The cards' memory, and which kernel last wrote each word of it.
//
// Kernels are compiled with the host compiler's hooks on every load and store. A thread of a dependent launch that has
// not waited yet could really be running beside the kernels before it, so it may neither write, nor read what those
// wrote.
#pragma once

#include <cstddef>

namespace twin {

// Of the kernel that is running. Kernels are numbered from 1.
struct Accesses {
    const char* name;
    unsigned kernel, first_unfinished;
    bool may_overlap = false;
    size_t bytes_read = 0, bytes_to_peers = 0;
    // Unless it is 0, the bytes that were read of this kernel's output are counted too.
    unsigned watched = 0;
    size_t watched_bytes = 0;
};

extern Accesses accesses;

// Each ends just before a guard page. Small blocks start as NaNs. Large ones are left untouched, and take no memory.
char* map_guarded(size_t bytes);
char* map_on_card(size_t bytes);
// Addresses alone, into which a file can be mapped.
char* reserve_on_card(size_t bytes);
void unmap(char* start, size_t bytes);

void note_peer(const char* start, size_t bytes);
void note_read(const void* address, size_t bytes);

}  // namespace twin
