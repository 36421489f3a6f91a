//! The frequencies of rotary position embedding.

use std::f64::consts::TAU;

use anyhow::{bail, ensure};
use bulkhead_ops::{Axes, Rotation};
use serde_json::Value;

use crate::config::{optional, required};
use crate::known_keys;

const KEYS: &str = "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings \
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim attention_factor attn_factor \
    extrapolation_factor finetuned";

const TABLES: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// Newer files keep everything in `rope_parameters`, and older ones in `rope_theta` and `rope_scaling`.
fn table(config: &Value) -> &Value {
    &config[TABLES[usize::from(config[TABLES[0]].is_null())]]
}

fn without(config: &Value, keys: &[&str]) -> Value {
    let mut config = config.clone();
    for name in TABLES {
        if let Some(Value::Object(table)) = config.get_mut(name) {
            table.retain(|key, _| !keys.contains(&key.as_str()));
        }
    }
    config
}

/// Multimodal RoPE divides the pairs among time, height and width, which for text are all the same.
pub fn without_sections(config: &Value) -> Value {
    without(config, &["mrope_section", "mrope_interleaved"])
}

/// The pairs take time, height and width in turn, for as long as `mrope_section` has some of each left.
pub fn axes(config: &Value, usual: [usize; 3]) -> anyhow::Result<Axes> {
    let [_, down, across] = optional(table(config), "mrope_section")?.unwrap_or(usual);
    ensure!(down.max(across) <= Axes::MAX_PAIRS / 3, "mrope_section has more pairs than are supported");
    let every_third = |first: usize, count| (0..count).map(|turn: usize| 1 << (3 * turn + first)).sum();
    Ok(Axes { down: every_third(1, down), across: every_third(2, across) })
}

/// The config without `partial_rotary_factor`, and the dimensions that it rotates.
pub fn take_partial(config: &Value, head_size: usize) -> anyhow::Result<(Value, usize)> {
    const KEY: &str = "partial_rotary_factor";
    let share = optional::<f64>(table(config), KEY)?.or(optional(config, KEY)?).unwrap_or(1.0);
    let rotated = (head_size as f64 * share) as usize;
    ensure!((2..=head_size).contains(&rotated) && rotated.is_multiple_of(2), "{KEY} must leave an even part of a head");
    let mut config = without(config, &[KEY]);
    config[KEY] = Value::Null;
    Ok((config, rotated))
}

/// What latent attention multiplies its queries and keys by, all of them and not only what is rotated.
pub fn score_magnitude(config: &Value) -> anyhow::Result<f64> {
    let scaling = table(config);
    let factor = optional::<f64>(scaling, "factor")?.unwrap_or(1.0);
    Ok(1.0 + 0.1 * nonzero(scaling, "mscale_all_dim")?.unwrap_or(0.0) * factor.max(1.0).ln())
}

pub fn theta(config: &Value) -> anyhow::Result<Option<f64>> {
    let newer = optional::<f64>(table(config), "rope_theta")?.or(optional(&config["rope_parameters"], "rope_theta")?);
    Ok(newer.or(optional(config, "rope_theta")?))
}

/// With the longest context that it allows, given the one that the file states.
pub fn rotation(config: &Value, head_size: usize, stated_context: usize) -> anyhow::Result<(Rotation, u32)> {
    let scaling = table(config);
    let theta = theta(config)?.unwrap_or(10_000.0);
    let kind: Option<String> = optional(scaling, "rope_type")?.or(optional(scaling, "type")?);
    let share = optional::<f64>(scaling, "partial_rotary_factor")?
        .or(optional(config, "partial_rotary_factor")?)
        .unwrap_or(1.0);
    ensure!(share == 1.0 || kind.as_deref() == Some("proportional"), "partial_rotary_factor is not supported");
    ensure!(optional(config, "rope_interleaved")? != Some(true), "rope_interleaved is not supported");

    let plain: Vec<_> = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64)).collect();
    let mut magnitude = 1.0;
    let mut context = stated_context as f64;
    // Pairs that turned few times over the trained length are slowed by the factor, and those that turned often are
    // kept as they are, with a ramp between.
    let (factor, kept): (f64, Vec<f64>) = match kind.as_deref().unwrap_or("default") {
        "default" => (1.0, vec![1.0; plain.len()]),
        "linear" => (required(scaling, "factor")?, vec![0.0; plain.len()]),
        "proportional" => (optional(scaling, "factor")?.unwrap_or(1.0), vec![0.0; plain.len()]),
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
        other => bail!("its RoPE type is {other:?}, and must be default, linear, proportional, llama3 or yarn"),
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
    // The pairs beyond a proportional RoPE's share stand still.
    let turning = (share * head_size as f64 / 2.0) as usize;
    let frequencies =
        scaled.into_iter().enumerate().map(|(pair, it)| if pair < turning { it as f32 } else { 0.0 }).collect();
    Ok((Rotation { frequencies, magnitude: magnitude as f32, axes: Axes::NONE }, context as u32))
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
