//! Reads an adapter as PEFT saves it. One that would be computed otherwise than PEFT does is refused.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bulkhead_ops::MAX_ADAPTER_RANK;
use half::bf16;
use serde_json::{Value, json};

use super::{Adapter, Factors};
use crate::checkpoint::{Tensor, read_tensors};
use crate::config::read_json;
use crate::linear::Linear;

pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
/// Each of these changes what is computed, unless it is false, empty or null.
const UNSUPPORTED: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "target_parameters",
    "trainable_token_indices",
];
/// These take a part out of the model's own weights, unless the adapter is converted as it is saved.
const RESIDUAL_STARTS: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

impl Adapter {
    /// `modules` are those of the model that can be adapted, under their `usual_name`.
    pub(crate) fn read(folder: &Path, modules: &[Linear], usual_name: fn(&str) -> String) -> anyhow::Result<Self> {
        let [config, weights] = ADAPTER_FILES.map(|name| folder.join(name));
        ensure!(config.exists(), "{} has no {}, so it is not a PEFT adapter", folder.display(), ADAPTER_FILES[0]);
        ensure!(weights.exists(), "{} has no {}; save it as safetensors", folder.display(), ADAPTER_FILES[1]);
        let config = read_json(&config)?;
        check_config(&config)?;
        let mut tensors = read_tensors(&weights)?;
        let mut all = BTreeMap::new();
        let stems = tensors.keys().filter_map(|name| name.strip_suffix(".lora_A.weight")).map(String::from);
        for stem in Vec::from_iter(stems) {
            let path = stem.strip_prefix("base_model.model.").unwrap_or(&stem);
            let name = usual_name(path);
            let Some(linear) = modules.iter().find(|linear| linear.module == name) else {
                bail!(
                    "it adapts {path}, and only plain attention, and gated MLPs with no experts beside them, can be adapted"
                );
            };
            let mut take = |half| tensors.remove(&format!("{stem}.lora_{half}.weight")).context("it has no lora_B");
            let factors = take("A").and_then(|down| read_factors([down, take("B")?], linear, (&config, path)));
            all.insert(name, factors.with_context(|| format!("for {path}"))?);
        }
        if let Some(other) = tensors.keys().next() {
            bail!("it has the tensor {other}, and only lora_A and lora_B of linear modules are supported");
        }
        ensure!(!all.is_empty(), "it has no tensor");
        Ok(Self(all))
    }
}

fn check_config(config: &Value) -> anyhow::Result<()> {
    let kind = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(kind.eq_ignore_ascii_case("lora"), "its peft_type is {kind:?}, and only LORA is supported");
    let is_off = |key: &&str| [json!(null), json!(false), json!([]), json!({})].contains(&config[*key]);
    if let Some(key) = UNSUPPORTED.into_iter().find(|key| !is_off(key)) {
        bail!("it sets {key}, which is not supported");
    }
    let start = config["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
    ensure!(
        !RESIDUAL_STARTS.iter().any(|name| start.starts_with(name)),
        "its init_lora_weights is {start:?}, so it is for other weights than the model's; convert it to plain LoRA"
    );
    Ok(())
}

fn read_factors([down, up]: [Tensor; 2], linear: &Linear, (config, path): (&Value, &str)) -> anyhow::Result<Factors> {
    let rank = down.values() / down.columns().max(1);
    ensure!((1..=MAX_ADAPTER_RANK).contains(&rank), "its rank is {rank}, and must be from 1 to {MAX_ADAPTER_RANK}");
    let read = |tensor: &Tensor, shape: [usize; 2]| {
        let values = tensor.read_floats(&shape).context("it was made for another model")?;
        ensure!(values.iter().all(|value| value.is_finite()), "some of its weights are not numbers");
        Ok(Vec::from_iter(values.into_iter().map(|value| bf16::from_f32(value).to_bits())))
    };
    let (mut down, up) = (read(&down, [rank, linear.inputs])?, read(&up, [linear.outputs, rank])?);
    let alpha = alpha(config, path)?;
    let scale = alpha / if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
    let even = rank.next_multiple_of(2);
    down.resize(even * linear.inputs, 0);
    let up = up.chunks(rank).flat_map(|row| row.iter().copied().chain((rank..even).map(|_| 0))).collect();
    Ok(Factors { rank: even, scale: scale as f32, down, up })
}

/// The first pattern that matches whole last parts of the module's name wins.
fn alpha(config: &Value, path: &str) -> anyhow::Result<f64> {
    let mut given = &config["lora_alpha"];
    for (pattern, own) in config["alpha_pattern"].as_object().into_iter().flatten() {
        if fancy_regex::Regex::new(&format!(r"^(.*\.)?({pattern})$")).context("alpha_pattern")?.is_match(path)? {
            given = own;
            break;
        }
    }
    given.as_f64().context("lora_alpha is missing, or is not a number")
}
