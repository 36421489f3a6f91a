// Rows that lie in the cache as they are: entries, windows and states.

DEVICE char* entry_of(const Pool& pool, const Row& row, Entries entries, int index, int bytes) {
    char* page = pool.pages + (u64)row.pages[index / entries.per_page] * pool.heads * pool.head_bytes;
    return page + entries.offset_bytes + index % entries.per_page * bytes;
}

// Writes two of an entry's values, which come in bf16.
DEVICE void store_pair(const Pool& pool, const Row& row, Entries entries, int index, int size, int pair,
                       unsigned both) {
    char* entry = entry_of(pool, row, entries, index, entries.is_fp8 ? size : 2 * size);
    float2 values = from_bf16_pair(both);
    if (entries.is_fp8) ((unsigned short*)entry)[pair] = to_fp8(values.x) | to_fp8(values.y) << 8;
    else ((unsigned*)entry)[pair] = both;
}

// A sequence's state is listed just before its pages.
DEVICE char* in_ring(const Pool& pool, const Row& row, Ring ring, int index, int bytes, int head = 0) {
    int slot = ring.first_slot + index % ring.rows, per_page = pool.head_bytes / bytes;
    u64 share = (u64)row.pages[slot / per_page - pool.state_pages] * pool.heads + head;
    return pool.pages + share * pool.head_bytes + slot % per_page * bytes;
}

// As `Pairing::sources` in Rust.
struct Sources {
    int first, second;

    DEVICE Sources(Pairing pairing, int pair, int size, int rotated) {
        int kept = size / 2 - rotated;
        bool is_apart = pair >= kept && pairing.is_by_halves;
        if (pair < kept) first = 2 * pair + (pairing.is_at_start ? 2 * rotated : 0);
        else first = (pair - kept) * (is_apart ? 1 : 2) + (pairing.is_at_start ? 0 : 2 * kept);
        second = first + (is_apart ? rotated : 1);
    }
};

// Only a head's last pairs are rotated. A negative position turns one back.
DEVICE unsigned rotate_pair(const Rotary& rotary, float2 value, int pair, int size, int position) {
    int turned = pair - (size / 2 - rotary.pairs);
    if (turned < 0) return bf16_pair(value.x, value.y);
    float sine, cosine;
    sincosf((float)position * rotary.frequencies[turned], &sine, &cosine);
    sine *= rotary.magnitude;
    cosine *= rotary.magnitude;
    return bf16_pair(value.x * cosine - value.y * sine, value.y * cosine + value.x * sine);
}

// Adds the products of 32 dimensions. A lane has the same 8 of them for heads g and g + 8, and for entry g.
DEVICE void score_slab(float (&sums)[4], uint4 upper, uint4 lower, uint4 entry) {
    mma(sums, {upper.x, lower.x, upper.y, lower.y}, entry.x, entry.y);
    mma(sums, {upper.z, lower.z, upper.w, lower.w}, entry.z, entry.w);
}
