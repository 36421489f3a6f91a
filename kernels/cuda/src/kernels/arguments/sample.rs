//! The sampler's arguments.

use super::*;

declare! {
    ---

    #[derive(Pod, Zeroable)]
    struct StagedSample {
        key: u64,
        pick: i32,
        given: i32,
        scale: f32,
        top_p: f32,
        min_p: f32,
        /// 0 for no limit.
        top_k: i32,
        /// Negative if no log-probability is wanted.
        logprobs: i32,
        /// Each token is listed once, in rising order.
        first_bias: i32,
        biases: i32,
        penalty: f32,
        /// Where each set of tokens starts among the words, or -1 for none.
        repeated: i32,
        allowed: i32,
    }

    struct SliceSummary { best_shaped: u64, largest: f32, total: f32, }

    struct Bin { count: u64, mass: u64, }

    struct Race { earliest: u64, listed: u64, }

    struct Samples {
        logits: Pointer<f32>,
        stride: i32,
        vocabulary: i32,
        slices: i32,
        samples: Pointer<StagedSample>,
        biases: Pointer<Scored>,
        sets: Pointer<u32>,
        summaries: Pointer<SliceSummary>,
        tops: Pointer<u64>,
        bins: Pointer<Bin>,
        races: Pointer<Race>,
        listed: Pointer<i32>,
    }

    struct ScanLogits for scan_logits { samples: Samples, }

    struct BinLogits for bin_logits { samples: Samples, }

    struct RaceLogits for race_logits { samples: Samples, }

    struct FinishSamples for finish_samples { samples: Samples, out: Pointer<Scored>, }
}
