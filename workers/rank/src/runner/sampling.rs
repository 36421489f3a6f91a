//! Turns a request's parameters into a sample.
//!
//! Penalties and a grammar's state follow from the sequence's own tokens, and the randomness is a hash of the seed and
//! the position, so a replay samples what the first run did.

use std::collections::BTreeMap;

use bulkhead_core::rank::Sequence;
use bulkhead_core::{Candidate, Token};
use bulkhead_ops::{Pick, SampleSpec, Sampled, TokenSet};

/// Not infinite, so that a token can still be picked where a grammar allows no other.
const BANNED: f32 = -1e4;

/// The sample for the token after the last known one, of those that its grammar has `allowed`.
pub fn next_token(sequence: &Sequence, allowed: Option<TokenSet>) -> SampleSpec {
    let Sequence { sampling, stop_tokens, .. } = sequence;
    let mut bias: Vec<_> = sampling.logit_bias.iter().map(|bias| (bias.token, bias.bias)).collect();
    if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
        let mut uses = BTreeMap::<u32, f32>::new();
        sequence.tokens[sequence.prompt_length..].iter().for_each(|&token| *uses.entry(token).or_default() += 1.0);
        let penalty = |uses: f32| sampling.presence_penalty + uses * sampling.frequency_penalty;
        bias.extend(uses.into_iter().map(|(token, uses)| (token, -penalty(uses))));
    }
    let output = &sequence.tokens[sequence.prompt_length..];
    let completed = sampling.bad_words.iter().filter_map(|word| word.tokens.split_last());
    bias.extend(completed.filter(|(_, start)| output.ends_with(start)).map(|(&token, _)| (token, BANNED)));
    // A grammar that is complete ends the output, however short it is.
    let can_go_on = |allowed: &TokenSet| {
        let all = 0..32 * allowed.0.len() as u32;
        all.into_iter().any(|token| allowed.contains(token) && !stop_tokens.contains(&token))
    };
    let is_too_short = sequence.tokens.len() - sequence.prompt_length < sampling.min_tokens as usize;
    if is_too_short && allowed.as_ref().is_none_or(can_go_on) {
        bias.extend(stop_tokens.iter().map(|&token| (token, f32::NEG_INFINITY)));
    }
    let penalty = Some(sampling.repetition_penalty).filter(|penalty| *penalty != 1.0);
    let repeated = penalty.map(|penalty| (sequence.tokens.iter().copied().collect(), penalty));
    let pick = if sampling.temperature == 0.0 {
        Pick::Likeliest
    } else {
        Pick::Sample {
            temperature: sampling.temperature,
            top_k: sampling.top_k.map(|count| count as usize),
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            seed: sampling.seed,
            position: sequence.tokens.len() as u32,
        }
    };
    SampleSpec { pick, bias, repeated, allowed, logprobs: sampling.logprobs.map(|count| count as usize) }
}

/// The sample that scores the known token at `position`.
pub fn known_token(sequence: &Sequence, position: usize) -> SampleSpec {
    let logprobs = Some(sequence.sampling.logprobs.unwrap_or(0) as usize);
    SampleSpec::plain(Pick::Given(sequence.tokens[position]), logprobs)
}

pub fn to_token(sampled: Sampled) -> Token {
    let top = sampled.top.into_iter().map(|(id, logprob)| Candidate { id, logprob }).collect();
    Token { id: sampled.token, logprob: sampled.logprob, top }
}
