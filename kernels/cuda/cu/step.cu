// Turns what the host sent for a step into the tables that its kernels read. Their addresses never change, so a graph
// finds each step's there.

// A block for each span, and one more for the rest.
KERNEL(lay_out_step, 128, LayOutStep) {
    follow_earlier_kernels();
    if (blockIdx.x + 1 == gridDim.x) {
        if (threadIdx.x == 0) *a.step_counts = a.counts;
        for (int index = threadIdx.x; index < a.counts.wanted; index += blockDim.x)
            a.step_wanted[index] = a.wanted[index];
        return;
    }
    StagedSpan span = a.spans[blockIdx.x];
    for (int index = threadIdx.x; index < span.new_entries; index += blockDim.x) {
        span.table[span.known_entries + index] = a.entries[span.first_new_entry + index];
    }
    int *pages = span.table + a.state_pages, tokens = span.end - span.start;
    for (int index = threadIdx.x; index < tokens; index += blockDim.x) {
        bool was_sampled = index == 0 && span.previous_sample >= 0;
        int token =
            was_sampled ? a.sampled[span.previous_sample * RESULT_PLACES].token : a.tokens[span.first_row + index];
        a.rows[span.first_row + index] = {pages, span.start + index, span.start, span.end, token};
    }
    for (int index = threadIdx.x; index < span.chunks * span.splits; index += blockDim.x) {
        // The last chunk of a prompt has the longest context, so it comes first.
        int chunk = span.chunks - 1 - index / span.splits, split = index % span.splits;
        a.items[span.first_item + index] = {pages, span.first_row, span.start,  tokens,
                                            chunk, split,          span.splits, span.first_partial};
    }
}
