// Takes rows to experts that are whole on other ranks, and brings their results back.
//
// A rank's inbox has a slot for each rank. A kernel writes to its slot of each peer's inbox, or to an outbox that NCCL
// then sends. After an abort an inbox may hold anything, so no number is taken from it unchecked.

DEVICE uint4* slot_for(const Outbox& outbox, int rank) {
    return (uint4*)((outbox.inboxes ? outbox.inboxes[rank] : 0) + outbox.first + rank * outbox.step);
}

// As `Place::holder` in Rust.
DEVICE int holder_of(const WholeExperts& experts, int expert) {
    return ((expert + 1) * experts.ranks - 1) / experts.routed;
}

DEVICE void copy_quads(uint4* to, const uint4* from, int quads) {
#pragma unroll 4
    for (int quad = threadIdx.x; quad < quads; quad += blockDim.x) to[quad] = from[quad];
}

// The grid is a slot's rows x ranks. After its rows, a slot has each choice's expert plus one, or 0 if it is not for
// that rank.
KERNEL(send_rows, 128, SendRows) {
    bool is_live = begin_row(a.routes.live_rows, blockIdx.x) && (int)blockIdx.x < a.rows, is_wanted = false;
    uint4* slot = slot_for(a.outbox, blockIdx.y);
    int* requests = (int*)(slot + (u64)gridDim.x * a.quads);
    for (int turn = threadIdx.x; turn < a.routes.chosen; turn += blockDim.x) {
        int index = blockIdx.x * a.routes.chosen + turn, expert = is_live ? a.routes.choices[index].expert : -1;
        bool is_theirs = is_live && holder_of(a.experts, expert) == (int)blockIdx.y;
        requests[index] = is_theirs ? expert + 1 : 0;
        is_wanted |= is_theirs;
    }
    if (__syncthreads_or(is_wanted))
        copy_quads(slot + (u64)blockIdx.x * a.quads, a.x + (u64)blockIdx.x * a.quads, a.quads);
}

// The grid is parts of a slot's choices x senders. It lists those of this rank's experts, and notes where the results
// of this rank's own choices will come.
KERNEL(take_requests, BLOCK_COLUMNS, TakeRequests) {
    int live_rows = min(a.rows, *a.routes.live_rows), index = blockIdx.x * blockDim.x + threadIdx.x;
    follow_earlier_kernels();
    int chosen = a.routes.chosen, expert = -1;
    if (index >= a.slot_rows * chosen) return;
    if (index < live_rows * chosen) {
        expert = a.routes.choices[index].expert;
        if (blockIdx.y == 0)
            a.routes.choices[index].grouped_row = holder_of(a.experts, expert) * a.capacity * chosen + index;
    }
    if (a.inbox) {
        const int* requests = (const int*)(a.inbox + ((u64)blockIdx.y * a.slot_rows + a.capacity) * a.quads);
        expert = index < a.capacity * chosen ? requests[index] - 1 : -1;
    }
    bool is_own = expert >= a.own.first && expert < a.own.first + a.own.count;
    a.served[blockIdx.y * a.slot_rows * chosen + index].expert = is_own ? expert - a.own.first : NO_EXPERT;
}

// The grid is a slot's choices x ranks. With one sender, every rank has the row, and gets its share of each result.
KERNEL(return_results, 128, ReturnResults) {
    follow_earlier_kernels();
    Choice choice = a.served[blockIdx.y * a.sender_stride + blockIdx.x];
    if (choice.expert == NO_EXPERT) return;
    Share share = a.shares ? a.shares[blockIdx.y] : Share{0, a.widest};
    copy_quads(slot_for(a.outbox, blockIdx.y) + (u64)blockIdx.x * a.widest,
               a.results + (u64)choice.grouped_row * a.stride + share.first, share.count);
}

// Ends once every rank has come here as often, or once the host sets `a.stop`. An inbox starts with a flag for each
// rank, and then its own rank's count.
KERNEL(meet_peers, MOST_RANKS, MeetPeers) {
    follow_earlier_kernels();
    unsigned *flags = (unsigned*)a.inboxes[a.rank], round = flags[MOST_RANKS] + 1;
    bool has_peer = (int)threadIdx.x < a.ranks;
    if (has_peer) store_for_peers((unsigned*)a.inboxes[threadIdx.x] + a.rank, round);
    __syncthreads();
    if (threadIdx.x == 0) flags[MOST_RANKS] = round;
    for (unsigned looks = 1; has_peer && (int)(load_from_peers(flags + threadIdx.x) - round) < 0; looks++) {
        // The host's memory is slow to read.
        if (looks % 64 == 0 && load_from_peers(a.stop)) break;
    }
}
