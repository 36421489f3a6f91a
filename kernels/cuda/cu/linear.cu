// One product. The grid is rows x features x parts of a row of `a.x`.

KERNEL(linear, THREADS, Linear) {
    multiply_block(a, {(int)blockIdx.x, (int)blockIdx.y, (int)blockIdx.z, (int)gridDim.z});
}
