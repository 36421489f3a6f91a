//! The checks of token ids and sampling parameters.

use bulkhead_core::{Bias, Sampling};

use crate::error::{Error, require};

pub fn check_ranges(sampling: &Sampling) -> Result<(), Error> {
    let fixed = [
        ("temperature", sampling.temperature, 0.0, 100.0),
        ("top_p", sampling.top_p, 0.0, 1.0),
        ("min_p", sampling.min_p, 0.0, 1.0),
        ("presence_penalty", sampling.presence_penalty, -2.0, 2.0),
        ("frequency_penalty", sampling.frequency_penalty, -2.0, 2.0),
        ("repetition_penalty", sampling.repetition_penalty, 0.01, 10.0),
    ];
    let biases = sampling.logit_bias.iter().map(|&Bias { bias, .. }| ("logit_bias", bias, -100.0, 100.0));
    for (param, value, least, most) in fixed.into_iter().chain(biases) {
        require!((least..=most).contains(&value), param, "{param} is {value}, and must be from {least} to {most}");
    }
    Ok(())
}

pub fn check_tokens<'a>(param: &str, tokens: impl IntoIterator<Item = &'a u32>, vocabulary: u32) -> Result<(), Error> {
    match tokens.into_iter().find(|token| **token >= vocabulary) {
        Some(token) => {
            Err(Error::invalid(param, format!("{param} has the token id {token}, and ids must be under {vocabulary}")))
        }
        None => Ok(()),
    }
}
