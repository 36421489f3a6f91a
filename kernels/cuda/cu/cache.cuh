// The pages of plain attention. One head's share of a page holds its keys, and then its values, in blocks of 8 tokens x
// 8 dimensions. Both ldmatrix and wgmma read those as they lie.

constexpr int PAGE_TOKENS = 16, KEY_QUADS = PAGE_TOKENS * HEAD_SIZE / 8;

// Of the quad with a token's dimensions from 8 * octet on.
DEVICE int quad_place(int token, int octet) { return token / 8 * HEAD_SIZE + octet * 8 + token % 8; }

DEVICE uint4* page_of(const Cache& cache, int page, int head) {
    return cache.pages + ((u64)page * cache.kv_heads + head) * cache.head_quads;
}
