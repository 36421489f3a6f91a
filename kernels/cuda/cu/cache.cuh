// The cache of plain attention. A KV head's subpage holds its keys, and then its values, in blocks of 8 tokens x 8
// dimensions. Both ldmatrix and wgmma read those as they lie. With IS_FP8 a value is a byte, in the same order.

constexpr int KEY_QUADS = SUBPAGE_TOKENS * HEAD_SIZE / 8, STORED_KEY_QUADS = IS_FP8 ? KEY_QUADS / 2 : KEY_QUADS;

// Of the quad with a token's dimensions from 8 * octet on.
DEVICE int quad_place(int token, int octet) { return token / 8 * HEAD_SIZE + octet * 8 + token % 8; }

// One KV head of one span.
struct HeadCache {
    const Cache& cache;
    const int* pages;
    int start, first_row, head;

    DEVICE uint4* in_page(int page, int row) const {
        u64 share = (u64)page * cache.cache_heads + head / cache.kv_per_cache_head;
        int subpage = row * cache.kv_per_cache_head + head % cache.kv_per_cache_head;
        return cache.first + share * cache.head_quads + subpage * 2 * STORED_KEY_QUADS;
    }

    // A sequence's state is listed just before its pages.
    DEVICE uint4* in_ring(int subpage) const {
        unsigned slot = cache.ring.first_slot + (unsigned)subpage % cache.ring.rows;
        return in_page(pages[(int)(slot / cache.slots_per_page) - cache.state_pages], slot % cache.slots_per_page);
    }

    // `CacheGroup::attention` says why.
    DEVICE bool is_in_overflow(int subpage) const { return subpage > start / SUBPAGE_TOKENS + 1; }

    DEVICE uint4* find(int subpage) const {
        if (cache.ring.rows == 0)
            return in_page(pages[subpage >> cache.page_shift], subpage & ((1 << cache.page_shift) - 1));
        if (!is_in_overflow(subpage)) return in_ring(subpage);
        int slot = (first_row + subpage * SUBPAGE_TOKENS - start) / SUBPAGE_TOKENS;
        return cache.overflow + (u64)(slot * cache.kv_heads + head) * 2 * STORED_KEY_QUADS;
    }
};
