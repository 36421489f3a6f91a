//! Picks a token from a row of logits, and reports log-probabilities.

use std::borrow::Cow;
use std::cmp::Ordering;

use bulkhead_ops::{Pick, SampleSpec, Sampled, mix, random_key, temperature_scale};

use crate::simd::math::{exponentiate, max_of};
use crate::simd::{Kernel, LANES, Path, Simd};

pub fn sample_row(path: Path, logits: &[f32], spec: &SampleSpec) -> Sampled {
    let mut biased = Cow::Borrowed(logits);
    for &(token, bias) in &spec.bias {
        biased.to_mut()[token as usize] += bias;
    }
    if let Some((tokens, penalty)) = &spec.repeated {
        for (_, logit) in (0..).zip(biased.to_mut()).filter(|(token, _)| tokens.contains(*token)) {
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
        }
    }
    if let Some(allowed) = &spec.allowed {
        let barred = (0..).zip(biased.to_mut()).filter(|(token, _)| !allowed.contains(*token));
        barred.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
    }
    let token = match spec.pick {
        Pick::Given(token) => token,
        Pick::Likeliest => path.run(Argmax(&biased)),
        Pick::Sample { temperature, top_k, top_p, min_p, seed, position } => {
            let Softmax { weights, .. } = path.run(Weigh { logits: &biased, temperature });
            race(candidates(&weights, top_k, top_p, min_p), random_key(seed, position))
        }
    };
    let Some(count) = spec.logprobs else { return Sampled { token, ..Sampled::default() } };
    let Softmax { largest, total, .. } = path.run(Weigh { logits, temperature: 1.0 });
    let log_total = f64::from(total).ln() as f32;
    let logprob = |logit: f32| logit - largest - log_total;
    let top = likeliest(logits, count).into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
    Sampled { token, logprob: Some(logprob(logits[token as usize])), top }
}

type Scored = (u32, f32);

fn better_first(a: &Scored, b: &Scored) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` largest, best first.
fn likeliest(values: &[f32], count: usize) -> Vec<Scored> {
    if count == 0 {
        return Vec::new();
    }
    let mut best = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    for (token, &value) in (0..).zip(values) {
        if value > floor {
            best.push((token, value));
            if best.len() == count.saturating_mul(2) {
                floor = best.select_nth_unstable_by(count - 1, better_first).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(better_first);
    best.truncate(count);
    best
}

/// The tokens that pass top-k, then top-p, then min-p. The likeliest weighs 1 and always passes.
fn candidates(weights: &[f32], top_k: Option<usize>, top_p: f32, min_p: f32) -> Vec<Scored> {
    let mut kept = match top_k {
        Some(count) => likeliest(weights, count),
        None => (0..).zip(weights.iter().copied()).collect(),
    };
    if top_p < 1.0 {
        let total: f64 = kept.iter().map(|&(_, weight)| f64::from(weight)).sum();
        // All the tokens under this together cannot fill the tail that is cut, so they need no sorting.
        let negligible = (f64::from(1.0 - top_p) * total / kept.len() as f64).min(1.0) as f32;
        kept.retain(|&(_, weight)| weight >= negligible);
        kept.sort_unstable_by(better_first);
        let mut so_far = 0.0;
        let enough = kept.iter().position(|&(_, weight)| {
            so_far += f64::from(weight);
            so_far >= f64::from(top_p) * total
        });
        kept.truncate(enough.map_or(usize::MAX, |last| last + 1));
    }
    kept.retain(|&(_, weight)| weight > 0.0 && weight >= min_p);
    kept
}

/// Each token draws an exponential time, divided by its weight, and the earliest wins. That picks in proportion to
/// the weights, and a token's time does not depend on which others take part.
fn race(candidates: Vec<Scored>, key: u64) -> u32 {
    let mut winner = 0;
    let mut earliest = f64::INFINITY;
    for (token, weight) in candidates {
        let uniform = ((mix(key ^ u64::from(token)) >> 12) as f64 + 0.5) / (1_u64 << 52) as f64;
        // -ln(1 - u) is at least u, so most tokens lose without a logarithm being taken.
        if uniform < earliest * f64::from(weight) {
            let time = -(-uniform).ln_1p() / f64::from(weight);
            if time < earliest {
                winner = token;
                earliest = time;
            }
        }
    }
    winner
}

struct Argmax<'a>(&'a [f32]);

impl Kernel for Argmax<'_> {
    type Output = u32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> u32 {
        let (vectors, rest) = self.0.as_chunks::<LANES>();
        let largest = rest.iter().copied().fold(max_of(simd, vectors), f32::max);
        let skipped = LANES * vectors.iter().position(|vector| vector.contains(&largest)).unwrap_or(vectors.len());
        self.0[skipped..].iter().position(|&logit| logit == largest).map_or(0, |found| (skipped + found) as u32)
    }
}

struct Weigh<'a> {
    logits: &'a [f32],
    temperature: f32,
}

struct Softmax {
    largest: f32,
    /// Relative to the largest, which weighs 1.
    weights: Vec<f32>,
    total: f32,
}

impl Kernel for Weigh<'_> {
    type Output = Softmax;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Softmax {
        let mut weights = Vec::with_capacity(self.logits.len() + LANES);
        weights.extend_from_slice(self.logits);
        weights.resize(self.logits.len().next_multiple_of(LANES), f32::NEG_INFINITY);
        let vectors = weights.as_chunks_mut().0;
        let largest = max_of(simd, vectors);
        let total = exponentiate(simd, vectors, largest, temperature_scale(self.temperature));
        weights.truncate(self.logits.len());
        Softmax { largest, weights, total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn frequencies(temperature: f32, top_k: Option<usize>, top_p: f32, min_p: f32) -> [f32; 5] {
        let mut shares = [0.0; 5];
        for position in 0..20_000 {
            let pick = Pick::Sample { temperature, top_k, top_p, min_p, seed: 7, position };
            let sampled = sample_row(Path::best(), &PROBABILITIES.map(f32::ln), &SampleSpec::plain(pick, None));
            shares[sampled.token as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[track_caller]
    fn assert_proportional(got: [f32; 5], weights: [f32; 5]) {
        let total: f32 = weights.iter().sum();
        for (share, weight) in got.into_iter().zip(weights) {
            assert!((share - weight / total).abs() < 0.012 && (share == 0.0) == (weight == 0.0), "{got:?}");
        }
    }

    #[test]
    fn tokens_are_drawn_in_proportion_to_their_tempered_probability() {
        assert_proportional(frequencies(1.0, None, 1.0, 0.0), PROBABILITIES);
        assert_proportional(frequencies(0.5, None, 1.0, 0.0), PROBABILITIES.map(|p| p * p));
        assert_proportional(frequencies(1e-40, None, 1.0, 0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn each_filter_cuts_the_tail_that_it_names() {
        assert_proportional(frequencies(1.0, Some(2), 1.0, 0.0), [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_proportional(frequencies(1.0, None, 0.8, 0.0), [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_proportional(frequencies(1.0, None, 1e-9, 0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_proportional(frequencies(1.0, None, 1.0, 0.2), [0.1, 0.4, 0.0, 0.3, 0.15]);
        assert_proportional(frequencies(1.0, Some(3), 0.8, 0.0), [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn a_mask_bars_tokens_and_a_repetition_penalty_lowers_logits_of_either_sign() {
        let pick = |logits: [f32; 3], repeated: &[u32], allowed: &[u32]| {
            let repeated = Some((repeated.iter().copied().collect(), 2.0));
            let allowed = Some(allowed.iter().copied().collect());
            sample_row(
                Path::best(),
                &logits,
                &SampleSpec { repeated, allowed, ..SampleSpec::plain(Pick::Likeliest, None) },
            )
            .token
        };
        assert_eq!([pick([4.0, 3.0, 1.9], &[0], &[0, 1, 2]), pick([4.0, 3.0, 1.9], &[0], &[0, 2])], [1, 0]);
        assert_eq!([pick([-1.0, -1.5, -3.0], &[0], &[0, 1, 2]), pick([-1.0, -1.5, -3.0], &[], &[2])], [1, 2]);
    }

    #[test]
    fn ties_go_to_the_lower_id_and_log_probabilities_ignore_bias() {
        let mut logits = [0.0; 40];
        logits[20] = 2.0;
        logits[37] = 2.0;
        let greedy = |bias| {
            sample_row(Path::best(), &logits, &SampleSpec { bias, ..SampleSpec::plain(Pick::Likeliest, Some(3)) })
        };
        let plain = greedy(vec![]);
        let biased = greedy(vec![(39, 5.0)]);
        assert_eq!((plain.token, biased.token), (20, 39));
        assert_eq!(plain.top.iter().map(|top| top.0).collect::<Vec<_>>(), [20, 37, 0]);
        assert_eq!(plain.top, biased.top);
        assert!((biased.logprob.unwrap() + (38.0 + 2.0 * 2_f32.exp()).ln()).abs() < 1e-5);
    }
}
