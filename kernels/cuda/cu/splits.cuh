// Merges the softmaxes of a context's splits, which may have run in different blocks.

// Takes a part with this largest score into a whole, and says how to weigh the two.
struct Rescale {
    float old, fresh;

    DEVICE Rescale(float& largest, float of_part) {
        float next = fmaxf(largest, of_part);
        old = fast_exp2(largest - next);
        fresh = fast_exp2(of_part - next);
        largest = next;
    }
    DEVICE float operator()(float so_far, float added) const { return fmaf(added, fresh, so_far * old); }
};

// One warp's, in which a lane has a part of two rows.
template <int OCTETS> struct RowSums {
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    float sums[OCTETS][4] = {};

    DEVICE void merge(const RowSums& split) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            // Until a split ends, each of a row's four lanes has only its own share of the total.
            float of_split = split.total[row] + __shfl_xor_sync(WHOLE_WARP, split.total[row], 1);
            of_split += __shfl_xor_sync(WHOLE_WARP, of_split, 2);
            Rescale rescale(largest[row], split.largest[row]);
            total[row] = rescale(total[row], of_split);
#pragma unroll
            for (int index = 0; index < 2 * OCTETS; index++) {
                float& sum = sums[index / 2][2 * row + index % 2];
                sum = rescale(sum, split.sums[index / 2][2 * row + index % 2]);
            }
        }
    }
};
