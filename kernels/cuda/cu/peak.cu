// Keeps the tensor cores busy with no memory to wait for, which shows the most that they can do.

// Each warp multiplies 16 x 16 x 8 OCTETS values in each round. They are noise, since zeros would draw less power.
KERNEL(multiply_in_registers, 32 * WARPS, MultiplyInRegisters) {
    follow_earlier_kernels();
    auto noise = [](int index) { return ((unsigned)mix(index) & 0x807f807fu) | 0x3f003f00u; };
    for (int word = threadIdx.x; word < 64 * OCTETS; word += blockDim.x)
        ((unsigned*)dynamic_shared())[word] = noise(word);
    if constexpr (BY_WARPGROUP) show_copies_to_wgmma();
    __syncthreads();
    uint4 own = {noise(threadIdx.x), noise(threadIdx.x + 1), noise(threadIdx.x + 2), noise(threadIdx.x + 3)};
    float sums[OCTETS][4] = {};
    if constexpr (BY_WARPGROUP) pin_registers(sums);
#pragma unroll 1
    for (int round = 0; round < a.rounds; round++) {
        if constexpr (BY_WARPGROUP) {
            begin_wgmma();
            wgmma<0>(sums, own, describe_operand(dynamic_shared(), 128, 256, false));
            commit_wgmma();
            await_wgmma<1>();
        } else {
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) mma(sums[octet], own, own.w ^ octet, own.z);
        }
    }
    if constexpr (BY_WARPGROUP) {
        await_wgmma<0>();
        pin_registers(sums);
    }
    float total = 0.0f;
#pragma unroll
    for (int index = 0; index < 4 * OCTETS; index++) total += sums[index / 4][index % 4];
    a.out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}
