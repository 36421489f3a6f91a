// Takes the latents from a step's rows. The grid is rows x latents.

KERNEL(split_latents, 256, SplitLatents) {
    if (!begin_row(a.pool.live_rows, blockIdx.x)) return;
    const Latent& latent = blockIdx.y == 0 ? a.first : blockIdx.y == 1 ? a.second : a.third;
    Row row = a.pool.rows[blockIdx.x];
    int ratio = latent.entries.ratio;
    if (ratio && (row.position + 1) % ratio != 0) return;
    const float* x = a.x + (u64)blockIdx.x * a.stride + latent.column;
    float mean = 0.0f, squares = 0.0f;
    if (latent.biases) {
        for (int at = threadIdx.x; at < latent.normalised; at += blockDim.x) mean += x[at];
        mean = sum_block(mean) / (float)latent.normalised;
    }
    for (int at = threadIdx.x; at < latent.normalised; at += blockDim.x)
        squares = fmaf(x[at] - mean, x[at] - mean, squares);
    float scale = 1.0f / sqrtf(sum_block(squares) / (float)latent.normalised + latent.epsilon);
    auto value = [&](int at) {
        if (at >= latent.normalised) return x[at];
        return fmaf((x[at] - mean) * scale, latent.weights[at], latent.biases ? latent.biases[at] : 0.0f);
    };

    Rotary rotary = a.rotary;
    if (!ratio) rotary.pairs = 0;
    for (int pair = threadIdx.x; pair < latent.size / 2; pair += blockDim.x) {
        Sources from(latent.pairing, pair, latent.size, rotary.pairs);
        float2 given = {value(from.first), value(from.second)};
        unsigned both = rotate_pair(rotary, given, pair, latent.size, row.position + 1 - ratio);
        if (ratio) store_pair(a.pool, row, latent.entries, row.position / ratio, latent.size, pair, both);
        else a.out[(u64)blockIdx.x * (latent.size / 2) + pair] = both;
    }
}
