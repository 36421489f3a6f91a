// The pages of compressed attention. Rotated heads, entries and windows are all rows of bf16, as they are.

DEVICE char* entry_of(const Pool& pool, const Row& row, Entries entries, int index, int bytes) {
    char* page = pool.pages + (u64)row.pages[index / entries.per_page] * pool.page_bytes;
    return page + entries.offset_bytes + index % entries.per_page * bytes;
}

// A sequence's state is listed just before its pages.
DEVICE char* in_ring(const Pool& pool, const Row& row, Ring ring, int index, int bytes) {
    int slot = ring.first_slot + index % ring.rows, per_page = pool.page_bytes / bytes;
    return pool.pages + (u64)row.pages[slot / per_page - pool.state_pages] * pool.page_bytes + slot % per_page * bytes;
}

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
