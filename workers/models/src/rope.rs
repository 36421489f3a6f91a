//! The frequencies of rotary position embedding.

use std::f64::consts::TAU;

use anyhow::{bail, ensure};
use bulkhead_ops::Rotation;
use serde_json::Value;

use crate::config::{optional, required};
use crate::known_keys;

const KEYS: &str = "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings \
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim attention_factor attn_factor \
    extrapolation_factor finetuned";

/// With the longest context that it allows, given the one that the file states.
///
/// Newer files keep everything in `rope_parameters`, and older ones in `rope_theta` and `rope_scaling`.
pub fn rotation(config: &Value, head_size: usize, stated_context: usize) -> anyhow::Result<(Rotation, u32)> {
    let scaling = if config["rope_scaling"].is_null() { &config["rope_parameters"] } else { &config["rope_scaling"] };
    let lookup = |key| anyhow::Ok(optional::<f64>(scaling, key)?.or(optional(config, key)?));
    let theta = lookup("rope_theta")?.or(optional(&config["rope_parameters"], "rope_theta")?).unwrap_or(10_000.0);
    ensure!(
        lookup("partial_rotary_factor")?.is_none_or(|factor| factor == 1.0),
        "partial_rotary_factor is not supported"
    );
    ensure!(optional(config, "rope_interleaved")? != Some(true), "rope_interleaved is not supported");

    let plain: Vec<_> = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64)).collect();
    let mut magnitude = 1.0;
    let mut context = stated_context as f64;
    let kind: Option<String> = optional(scaling, "rope_type")?.or(optional(scaling, "type")?);
    // Pairs that turned few times over the trained length are slowed by the factor, and those that turned often are
    // kept as they are, with a ramp between.
    let (factor, kept): (f64, Vec<f64>) = match kind.as_deref().unwrap_or("default") {
        "default" => (1.0, vec![1.0; plain.len()]),
        "linear" => (required(scaling, "factor")?, vec![0.0; plain.len()]),
        "llama3" => {
            let number = |key| required::<f64>(scaling, key);
            let trained = number("original_max_position_embeddings")?;
            let slow = number("low_freq_factor")?;
            let fast = number("high_freq_factor")?;
            (number("factor")?, plain.iter().map(|it| (trained * it / TAU - slow) / (fast - slow)).collect())
        }
        "yarn" => {
            let trained = optional(config, "original_max_position_embeddings")?;
            let trained = trained.or(optional(scaling, "original_max_position_embeddings")?).unwrap_or(context);
            let factor = optional(scaling, "factor")?.unwrap_or(context / trained);
            magnitude = yarn_magnitude(scaling, factor)?;
            context = context.max(trained * factor);
            (factor, yarn_ramp(scaling, head_size, theta, trained)?)
        }
        other => bail!("its RoPE type is {other:?}, and must be default, linear, llama3 or yarn"),
    };
    known_keys::check_table(scaling, "rope_scaling", KEYS)?;
    ensure!(
        optional::<f64>(scaling, "extrapolation_factor")?.is_none_or(|it| it == 1.0),
        "extrapolation_factor is not supported"
    );
    let scale = |(frequency, kept): (&f64, f64)| frequency * (kept + (1.0 - kept) / factor);
    let scaled: Vec<_> = plain.iter().zip(kept.iter().map(|kept| kept.clamp(0.0, 1.0))).map(scale).collect();
    let makes_sense = scaled.iter().chain([&magnitude]).all(|value| value.is_normal() && *value > 0.0);
    ensure!(makes_sense && context <= f64::from(1 << 24), "its RoPE settings make no sense");
    let frequencies = scaled.into_iter().map(|frequency| frequency as f32).collect();
    Ok((Rotation { frequencies, magnitude: magnitude as f32 }, context as u32))
}

/// To transformers, 0 is the same as absent.
fn nonzero(scaling: &Value, key: &str) -> anyhow::Result<Option<f64>> {
    Ok(optional(scaling, key)?.filter(|value| *value != 0.0))
}

/// YaRN's ramp is over the pairs' numbers.
fn yarn_ramp(scaling: &Value, head_size: usize, theta: f64, trained: f64) -> anyhow::Result<Vec<f64>> {
    let pair_that_turns = |times: f64| head_size as f64 * (trained / (times * TAU)).ln() / (2.0 * theta.ln());
    let mut first = pair_that_turns(nonzero(scaling, "beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(nonzero(scaling, "beta_slow")?.unwrap_or(1.0));
    if optional(scaling, "truncate")?.unwrap_or(true) {
        first = first.floor();
        last = last.ceil();
    }
    let first = first.max(0.0);
    let last = last.min(head_size as f64 - 1.0);
    let length = if first == last { 0.001 } else { last - first };
    Ok((0..head_size / 2).map(|pair| 1.0 - (pair as f64 - first) / length).collect())
}

fn yarn_magnitude(scaling: &Value, factor: f64) -> anyhow::Result<f64> {
    let of = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weights = nonzero(scaling, "mscale")?.zip(nonzero(scaling, "mscale_all_dim")?);
    let usual =
        optional(scaling, "attention_factor")?.unwrap_or(weights.map_or(of(1.0), |(own, all)| of(own) / of(all)));
    // As in YaRN's own code and SGLang. transformers leaves it out.
    Ok(usual * optional(scaling, "attn_factor")?.unwrap_or(1.0))
}
