// Turns what the host sent for a step into the tables that its kernels read. Their addresses never change, so a graph
// finds each step's there.

// A block for each span, and one more for the rest.
KERNEL(lay_out_step, 128, LayOutStep) {
    follow_earlier_kernels();
    if (blockIdx.x + 1 == gridDim.x) {
        if (threadIdx.x == 0) *a.step_counts = a.counts;
        if ((int)threadIdx.x < a.kinds) a.step_item_counts[threadIdx.x] = a.item_counts[threadIdx.x];
        for (int index = threadIdx.x; index < a.counts.wanted; index += blockDim.x)
            a.step_wanted[index] = a.wanted[index];
        return;
    }
    StagedSpan span = a.spans[blockIdx.x];
    if (threadIdx.x == 0) a.first_rows[blockIdx.x] = span.first_row;
    for (int index = threadIdx.x; index < span.new_entries; index += blockDim.x) {
        span.table[span.known_entries + index] = a.entries[span.first_new_entry + index];
    }
    int *pages = span.table + a.state_pages, tokens = span.end - span.start;
    for (int index = threadIdx.x; index < tokens; index += blockDim.x) {
        bool was_sampled = index == 0 && span.previous_sample >= 0;
        int token =
            was_sampled ? a.sampled[span.previous_sample * RESULT_PLACES].token : a.tokens[span.first_row + index];
        int row = span.first_row + index, position = span.start + index;
        Coordinates coordinates = row < a.placed ? a.coordinates[row] : Coordinates{position, position, position};
        a.rows[row] = {pages, position, span.start, span.end, span.end - (int)span.draft_tokens, token, coordinates};
    }
    for (int kind = 0; kind < a.kinds; kind++) {
        StagedItems cut = a.cuts[blockIdx.x * a.kinds + kind];
        for (int index = threadIdx.x; index < cut.chunks * cut.splits; index += blockDim.x) {
            // The last chunk of a prompt has the longest context, so it comes first.
            int chunk = cut.chunks - 1 - index / cut.splits, split = index % cut.splits;
            a.items[cut.first_item + index] = {
                pages, span.first_row, span.start,        tokens,       chunk, cut.first_split,
                split, cut.splits,     cut.first_partial, span.is_image};
        }
    }
}
