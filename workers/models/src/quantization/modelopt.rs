//! NVIDIA's ModelOpt.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{bail, ensure};
use bulkhead_ops::Encoding;
use serde_json::Value;

use super::{KEY, Modules, Quantization, exclusions};
use crate::config::{only, optional, read_json, required};

/// Where ModelOpt says how a checkpoint is quantized, if config.json does not.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
/// `config_groups` repeats the rest in compressed-tensors' words.
pub const KEYS: &str =
    "quant_algo moe_quant_algo group_size quantized_layers config_groups has_zero_point pre_quant_scale";

/// So that the config alone is enough to plan from.
pub fn merge_modelopt_file(config: &mut Value, folder: &Path) -> anyhow::Result<()> {
    let path = folder.join(MODELOPT_FILE);
    let file = if path.exists() { read_json(&path)? } else { Value::Null };
    let table = file.get("quantization").unwrap_or(&file);
    if !table["quant_algo"].is_null() {
        ensure!(config[KEY].is_object() || config[KEY].is_null(), "{KEY} has a value that makes no sense");
        table.as_object().into_iter().flatten().for_each(|(key, value)| config[KEY][key] = value.clone());
    }
    Ok(())
}

impl Quantization {
    pub(super) fn read_modelopt(&mut self, table: &Value) -> anyhow::Result<()> {
        only(table, "has_zero_point", false)?;
        only(table, "pre_quant_scale", false)?;
        self.has_hints = true;
        if table["quant_algo"] != "MIXED_PRECISION" {
            let encoding = self.read_algorithm(table)?;
            self.defaults.push((encoding, exclusions(table)?));
            return Ok(());
        }
        let mut by_encoding = BTreeMap::<_, Vec<_>>::new();
        for (module, own) in required::<BTreeMap<String, Value>>(table, "quantized_layers")? {
            by_encoding.entry(self.read_algorithm(&own)?).or_default().push(module);
        }
        for (encoding, modules) in by_encoding {
            self.named.push((Modules::new(modules)?, encoding));
        }
        Ok(())
    }

    fn read_algorithm(&mut self, table: &Value) -> anyhow::Result<Encoding> {
        Ok(match required::<String>(table, "quant_algo")?.to_uppercase().as_str() {
            "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => Encoding::Fp8,
            "FP8_PB_WO" => {
                self.block = Some([128, 128]);
                Encoding::Fp8
            }
            "NVFP4" | "W4A16_NVFP4" => {
                let group = optional(table, "group_size")?.unwrap_or(16);
                ensure!(group == 16, "its NVFP4 has a group_size of {group}, and only 16 is supported");
                Encoding::Nvfp4
            }
            other => bail!("it is quantized with ModelOpt's {other} (quant_algo), and must be with FP8 or NVFP4"),
        })
    }
}
