// Two products that do not depend on each other. Each has product.cuh in a namespace of its own, with the same tile.

// The grid has the first one's blocks, and then the second's.
KERNEL(linear_pair, first::THREADS, LinearPair) {
    // No block may let the next kernel start before a list of tiles is ready.
    if (first::awaits_tiles(a.first) || first::awaits_tiles(a.second)) await_earlier_kernels();
    int own = blockIdx.x;
    if (own < a.first_blocks) return first::multiply_block(a.first, {own % a.first_tiles, own / a.first_tiles, 0, 1});
    own -= a.first_blocks;
    second::multiply_block(a.second, {own % a.second_tiles, own / a.second_tiles, 0, 1});
}
