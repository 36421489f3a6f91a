//! The `quantization_config` of a config.json.
//!
//! Only weights are ever packed here. Activations stay as they are, which is closer to the unquantized model.

use std::path::Path;

use anyhow::ensure;
use bulkhead_ops::{COLUMN_UNIT, Encoding, SLAB_INPUTS};
use serde_json::Value;

use crate::config::{only, read_json, required};
use crate::known_keys;

/// Where NVIDIA's ModelOpt says how a checkpoint is quantized, if config.json does not.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
/// They are about activations or the KV cache, or say only what the tensors show.
const HINTS: &str = "activation_scheme kv_cache_quant_algo kv_cache_scheme producer modules_to_not_convert \
    ignored_layers ignore exclude_modules scale_fmt";
/// The scales of such hints.
pub const HINT_TENSORS: [&str; 4] = [".input_scale", ".k_scale", ".v_scale", ".kv_scale"];

pub fn refuse_modelopt(folder: &Path) -> anyhow::Result<()> {
    let path = folder.join(MODELOPT_FILE);
    let file = if path.exists() { read_json(&path)? } else { Value::Null };
    refuse_algorithm(file.get("quantization").unwrap_or(&file), MODELOPT_FILE)
}

fn refuse_algorithm(table: &Value, shard: &str) -> anyhow::Result<()> {
    ["moe_quant_algo", "quant_algo"].into_iter().try_for_each(|key| {
        ensure!(
            table[key].is_null(),
            "it is quantized with ModelOpt's {} ({key} in {shard}), which is not supported",
            table[key]
        );
        Ok(())
    })
}

/// fp8, with a scale for each block of weights.
#[derive(Clone, Copy, Debug)]
pub struct Quantization {
    pub block: [usize; 2],
}

impl Quantization {
    pub fn of(config: &Value) -> anyhow::Result<Option<Self>> {
        let own = &config["quantization_config"];
        if own.as_object().into_iter().flatten().all(|(key, value)| value.is_null() || known_keys::lists(HINTS, key)) {
            return Ok(None);
        }
        refuse_algorithm(own, "quantization_config")?;
        let method: String = required(own, "quant_method")?;
        ensure!(
            method == "fp8",
            "it is quantized with {method:?} (quantization_config), and only \"fp8\" is supported"
        );
        only(own, "fmt", "e4m3")?;
        known_keys::check_table(
            own,
            "quantization_config",
            &format!("{HINTS} quant_method fmt weight_block_size expert_dtype"),
        )?;
        let block @ [rows, columns] = required::<[usize; 2]>(own, "weight_block_size")?;
        ensure!(
            rows.min(columns) > 0 && rows.is_multiple_of(COLUMN_UNIT) && columns.is_multiple_of(SLAB_INPUTS),
            "weight_block_size is {block:?}, and must be multiples of {COLUMN_UNIT} and {SLAB_INPUTS}"
        );
        Ok(Some(Self { block }))
    }

    /// Of the matrices that are usually quantized.
    pub fn encoding(config: &Value) -> anyhow::Result<Encoding> {
        Ok(Self::of(config)?.map_or(Encoding::Bf16, |_| Encoding::Fp8))
    }
}
