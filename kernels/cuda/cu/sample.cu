// Picks a token from each row of logits, and reports log-probabilities.
//
// Each token draws an exponential time, divided by its weight, and the earliest that passes the filters wins. Nothing
// is sorted. A row is cut into slices, so that even one fills the card, and it is read at most three times:
//
//   scan_logits   finds each slice's likeliest. That is all that a greedy pick or a log-probability needs.
//   bin_logits    counts and weighs the tokens in bins of falling weight, for top-k and top-p.
//   race_logits   races the tokens whose bins surely pass, and lists those in the bins where a filter's edge may be.
//   finish_samples  finds the edge exactly among those listed, and races the ones within it.
//
// Weights are added as integers, so no result depends on the order in which blocks run.

constexpr int THREADS = BINS, EACH = SLICE_TOKENS / THREADS;
constexpr int MASS_BITS = 40;

enum Pick { GIVEN, LIKELIEST, SAMPLE };

// One row, in the block that has some of its tokens.
struct Logits {
    const Samples& a;
    int row;
    StagedSample spec;
    // Those of this block's tokens, in rising order.
    const Scored *biases, *biases_end;

    DEVICE Logits(const Samples& a, int row, int first, int end) : a(a), row(row), spec(a.samples[row]) {
        biases = a.biases + spec.first_bias;
        biases_end = biases + spec.biases;
        biases = find_bias(first);
        biases_end = find_bias(end);
    }

    // The first whose token is not below this one.
    DEVICE const Scored* find_bias(int token) const {
        const Scored *low = biases, *high = biases_end;
        while (low < high) {
            const Scored* middle = low + (high - low) / 2;
            if (middle->token < token) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    DEVICE bool is_in(int set, int token) const { return a.sets[set + token / 32] >> token % 32 & 1; }

    DEVICE float raw(int token) const { return a.logits[(u64)row * a.stride + token]; }

    // After the bias, the penalty and the mask.
    DEVICE float shape(int token, float logit) const {
        const Scored* bias = find_bias(token);
        if (bias < biases_end && bias->token == token) logit += bias->value;
        if (spec.repeated >= 0 && is_in(spec.repeated, token))
            logit = logit > 0.0f ? logit / spec.penalty : logit * spec.penalty;
        return spec.allowed >= 0 && !is_in(spec.allowed, token) ? minus_infinity() : logit;
    }

    DEVICE bool is_filtered() const { return spec.top_k || spec.top_p < 1.0f; }

    DEVICE SliceSummary& summary(int slice) const { return a.summaries[(u64)row * a.slices + slice]; }

    DEVICE u64* top(int slice) const { return a.tops + ((u64)row * a.slices + slice) * (RESULT_PLACES - 1); }

    DEVICE u64 best_shaped() const {
        u64 best = 0;
        for (int slice = threadIdx.x; slice < a.slices; slice += THREADS)
            best = larger(best, summary(slice).best_shaped);
        return max_block(best);
    }
};

// The grid is slices x rows. Loads this thread's logits, with those beyond the vocabulary left out.
struct Slice : Logits {
    float values[EACH];

    DEVICE Slice(const Samples& a)
        : Logits(a, blockIdx.y, blockIdx.x * SLICE_TOKENS, (blockIdx.x + 1) * SLICE_TOKENS) {}

    DEVICE int token(int turn) const { return blockIdx.x * SLICE_TOKENS + turn * THREADS + threadIdx.x; }

    DEVICE void load() {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) values[turn] = token(turn) < a.vocabulary ? raw(token(turn)) : 0.0f;
    }

    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
        for (int turn = 0; turn < EACH; turn++) {
            if (token(turn) < a.vocabulary) visit(token(turn), values[turn]);
        }
    }
};

// A token beside the likeliest.
struct Candidate {
    // In powers of two.
    float distance, weight;

    DEVICE Candidate(const StagedSample& spec, float largest, float logit)
        : distance((largest - logit) * spec.scale), weight(exp2f(-distance)) {}

    // Nobody takes part if the logits are not numbers, as after an aborted collective.
    DEVICE bool takes_part() const { return weight > 0.0f; }

    // The bins widen with the distance, and reach beyond the least weight that is not 0.
    DEVICE int bin() const {
        return min((int)((__float_as_uint(distance + 1.0f) - __float_as_uint(1.0f)) / ((8u << 23) / BINS)), BINS - 1);
    }

    DEVICE u64 mass() const { return (u64)(weight * (float)(1ull << MASS_BITS)); }

    // The higher, the earlier. It is 0 for a token that min-p cuts.
    DEVICE u64 race(const StagedSample& spec, int token) const {
        float uniform = ((float)(mix(spec.key ^ (u64)token) >> 12) + 0.5f) * 0x1p-52f;
        return weight >= spec.min_p ? rank_of(log1pf(-uniform) / weight, token) : 0;
    }
};

// The least mass that top-p keeps.
DEVICE u64 nucleus(const StagedSample& spec, u64 total) {
    return larger((u64)ceil((double)spec.top_p * (double)total), 1);
}

// Each thread has a bin. This is the first through which they add up to `wanted`, or else the last.
DEVICE int bin_reaching(u64 through, u64 wanted) { return min(__syncthreads_count(through < wanted), BINS - 1); }

// Tokens in bins before `first` pass the filters, and those after `last` do not.
struct Edge {
    int first = BINS, last = BINS;
    u64 count_before = 0, mass_before = 0, total_mass = 0;

    DEVICE Edge(const Logits& logits) {
        if (!logits.is_filtered()) return;
        __shared__ u64 counts[BINS + 1], masses[BINS + 1];
        const StagedSample& spec = logits.spec;
        Bin own = logits.a.bins[logits.row * BINS + threadIdx.x];
        u64 count = sum_before(own.count) + own.count, mass = sum_before(own.mass) + own.mass;
        counts[threadIdx.x + 1] = count;
        masses[threadIdx.x + 1] = mass;
        if (threadIdx.x == 0) counts[0] = masses[0] = 0;
        first = last = bin_reaching(count, spec.top_k ? spec.top_k : ~0ull);
        if (spec.top_p < 1.0f) {
            // Top-p takes its share of what top-k keeps, which is not known exactly yet.
            first = min(last, bin_reaching(mass, nucleus(spec, masses[spec.top_k ? last : BINS])));
            if (!spec.top_k) last = first;
        }
        count_before = counts[first];
        mass_before = masses[first];
        total_mass = masses[BINS];
    }
};

KERNEL(scan_logits, THREADS, ScanLogits) {
    follow_earlier_kernels();
    Slice slice(a.samples);
    slice.load();
    SliceSummary summary = {};
    if (slice.spec.pick != GIVEN) {
        slice.each([&](int token, float logit) {
            summary.best_shaped = larger(summary.best_shaped, rank_of(slice.shape(token, logit), token));
        });
        summary.best_shaped = max_block(summary.best_shaped);
    }
    u64 ceiling = ~0ull;
    for (int place = 0; slice.spec.logprobs >= 0 && place < max(slice.spec.logprobs, 1); place++) {
        u64 next = 0;
        slice.each([&](int token, float logit) {
            next = rank_of(logit, token) < ceiling ? larger(next, rank_of(logit, token)) : next;
        });
        ceiling = max_block(next);
        if (threadIdx.x == 0) slice.top(blockIdx.x)[place] = ceiling;
        if (place > 0) continue;
        summary.largest = fmaxf(value_of(ceiling), NO_SCORE);
        slice.each([&](int, float logit) { summary.total += exp2f((logit - summary.largest) * LOG2_E); });
        summary.total = sum_block(summary.total);
    }
    if (threadIdx.x == 0) slice.summary(blockIdx.x) = summary;
    if (blockIdx.x > 0) return;
    a.samples.bins[slice.row * BINS + threadIdx.x] = {};
    if (threadIdx.x == 0) a.samples.races[slice.row] = {};
}

KERNEL(bin_logits, THREADS, BinLogits) {
    // Shared memory adds 32 bits at a time, so a mass has two halves.
    __shared__ int counts[BINS], highs[BINS], lows[BINS];
    follow_earlier_kernels();
    Slice slice(a.samples);
    if (slice.spec.pick != SAMPLE || !slice.is_filtered()) return;
    slice.load();
    counts[threadIdx.x] = highs[threadIdx.x] = lows[threadIdx.x] = 0;
    float largest = value_of(slice.best_shaped());
    slice.each([&](int token, float logit) {
        Candidate own(slice.spec, largest, slice.shape(token, logit));
        if (!own.takes_part()) return;
        if (slice.spec.top_k) atomicAdd(&counts[own.bin()], 1);
        if (slice.spec.top_p >= 1.0f) return;
        atomicAdd(&highs[own.bin()], (int)(own.mass() >> MASS_BITS / 2));
        atomicAdd(&lows[own.bin()], (int)(own.mass() % (1 << MASS_BITS / 2)));
    });
    __syncthreads();
    Bin& bin = a.samples.bins[slice.row * BINS + threadIdx.x];
    u64 mass = ((u64)highs[threadIdx.x] << MASS_BITS / 2) + lows[threadIdx.x];
    if (counts[threadIdx.x]) atomicAdd(&bin.count, (u64)counts[threadIdx.x]);
    if (mass) atomicAdd(&bin.mass, mass);
}

KERNEL(race_logits, THREADS, RaceLogits) {
    follow_earlier_kernels();
    Slice slice(a.samples);
    if (slice.spec.pick != SAMPLE) return;
    slice.load();
    float largest = value_of(slice.best_shaped());
    Edge edge(slice);
    Race& race = a.samples.races[slice.row];
    int* listed = a.samples.listed + (u64)slice.row * a.samples.vocabulary;
    u64 earliest = 0;
    slice.each([&](int token, float logit) {
        Candidate own(slice.spec, largest, slice.shape(token, logit));
        if (!own.takes_part() || own.bin() > edge.last) return;
        if (own.bin() < edge.first) earliest = larger(earliest, own.race(slice.spec, token));
        else listed[atomicAdd(&race.listed, 1ull)] = token;
    });
    earliest = max_block(earliest);
    if (threadIdx.x == 0 && earliest) atomicMax(&race.earliest, earliest);
}

// The tokens that race_logits listed.
struct Listed {
    const Logits& logits;
    float largest;

    template <class Visit> DEVICE void each(Visit visit) const {
        const int* tokens = logits.a.listed + (u64)logits.row * logits.a.vocabulary;
        int count = (int)logits.a.races[logits.row].listed;
#pragma unroll 2
        for (int index = threadIdx.x; index < count; index += THREADS) {
            float logit = logits.shape(tokens[index], logits.raw(tokens[index]));
            visit(rank_of(logit, tokens[index]), Candidate(logits.spec, largest, logit));
        }
    }

    // A rank from which their number, or their mass, just reaches `wanted`. It narrows a range by a digit at a time.
    DEVICE u64 floor_reaching(u64 wanted, bool by_mass) const {
        __shared__ u64 amounts[BINS], before[BINS];
        __shared__ int counts[BINS];
        u64 high = 0, low = 0;
        each([&](u64 rank, Candidate) {
            high = larger(high, rank);
            low = larger(low, ~rank);
        });
        high = max_block(high);
        low = ~max_block(low);
        while (low < high) {
            u64 width = (high - low) / BINS + 1;
            amounts[threadIdx.x] = counts[threadIdx.x] = 0;
            __syncthreads();
            each([&](u64 rank, Candidate own) {
                if (rank < low || rank > high) return;
                int digit = (int)((high - rank) / width);
                atomicAdd(&counts[digit], 1);
                if (by_mass) atomicAdd(&amounts[digit], own.mass());
            });
            __syncthreads();
            u64 own = by_mass ? amounts[threadIdx.x] : counts[threadIdx.x];
            before[threadIdx.x] = sum_before(own);
            int digit = __syncthreads_count(before[threadIdx.x] + own < wanted);
            if (digit == BINS) break;
            wanted -= before[digit];
            high -= digit * width;
            low = high - low < width ? low : high - (width - 1);
            if (__syncthreads_or(counts[digit] == 1)) break;
        }
        return low;
    }

    DEVICE u64 race() const {
        const StagedSample& spec = logits.spec;
        Edge edge(logits);
        u64 floor = spec.top_k ? floor_reaching(spec.top_k - edge.count_before, false) : 0;
        if (spec.top_p < 1.0f) {
            u64 kept = 0;
            if (spec.top_k) each([&](u64 rank, Candidate own) { kept += rank >= floor ? own.mass() : 0; });
            u64 total = spec.top_k ? edge.mass_before + sum_block(kept) : edge.total_mass;
            floor = larger(floor, floor_reaching(nucleus(spec, total) - edge.mass_before, true));
        }
        u64 earliest = 0;
        each([&](u64 rank, Candidate own) {
            earliest = rank >= floor ? larger(earliest, own.race(spec, index_of(rank))) : earliest;
        });
        return max_block(earliest);
    }
};

// A block for each row. It writes the token, and then the likeliest.
KERNEL(finish_samples, THREADS, FinishSamples) {
    follow_earlier_kernels();
    Logits logits(a.samples, blockIdx.x, 0, a.samples.vocabulary);
    const StagedSample& spec = logits.spec;
    Scored* out = a.out + blockIdx.x * RESULT_PLACES;
    u64 best = spec.pick == GIVEN ? 0 : logits.best_shaped();
    int token = spec.pick == GIVEN ? spec.given : index_of(best);
    if (spec.pick == SAMPLE) {
        u64 earliest = a.samples.races[blockIdx.x].earliest;
        if (logits.is_filtered()) earliest = larger(earliest, Listed{logits, value_of(best)}.race());
        if (earliest) token = index_of(earliest);
    }
    if (threadIdx.x == 0) out[0].token = token;
    if (spec.logprobs < 0) return;

    int places = max(spec.logprobs, 1);
    auto best_below = [&](u64 ceiling) {
        u64 next = 0;
        for (int index = threadIdx.x; index < a.samples.slices * places; index += THREADS) {
            u64 rank = logits.top(index / places)[index % places];
            if (rank < ceiling) next = larger(next, rank);
        }
        return max_block(next);
    };
    u64 next = best_below(~0ull);
    float largest = value_of(next), total = 0.0f;
    for (int slice = threadIdx.x; slice < a.samples.slices; slice += THREADS) {
        SliceSummary own = logits.summary(slice);
        total += own.total * exp2f((own.largest - largest) * LOG2_E);
    }
    float log_total = logf(sum_block(total));
    if (threadIdx.x == 0) out[0].value = logits.raw(token) - largest - log_total;
    for (int place = 1; place <= spec.logprobs; place++) {
        if (place > 1) next = best_below(next);
        if (threadIdx.x == 0) out[place] = {index_of(next), value_of(next) - largest - log_total};
    }
}
