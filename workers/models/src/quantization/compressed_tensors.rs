//! The compressed-tensors format of llm-compressor.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use bulkhead_ops::Encoding;
use serde_json::Value;

use super::{Modules, Quantization, checked_block, exclusions, group_size, integers};
use crate::config::{optional, required};

pub const KEYS: &str =
    "config_groups format quantization_status global_compression_ratio version sparsity_config transform_config";
const FORMATS: &str = "dense float-quantized int-quantized naive-quantized pack-quantized nvfp4-pack-quantized \
    mxfp4-pack-quantized mixed-precision";

impl Quantization {
    pub(super) fn read_compressed_tensors(&mut self, table: &Value) -> anyhow::Result<()> {
        let is_empty = |key: &str| table[key].as_object().is_none_or(serde_json::Map::is_empty);
        ensure!(is_empty("transform_config"), "it has a transform_config, which is not supported");
        let is_dense = is_empty("sparsity_config") || table["sparsity_config"]["format"] == "dense";
        ensure!(is_dense, "it has a sparsity_config, which is not supported");
        for (name, group) in optional::<BTreeMap<String, Value>>(table, "config_groups")?.unwrap_or_default() {
            self.has_hints |= !group["input_activations"].is_null();
            if group["weights"].is_null() {
                continue;
            }
            let format: String = optional(&group, "format")?.map_or_else(|| required(table, "format"), Ok)?;
            ensure!(
                crate::known_keys::lists(FORMATS, &format),
                "its compressed-tensors format {format:?} is not supported"
            );
            let encoding =
                self.read_weights(&group["weights"], &format).with_context(|| format!("config_groups.{name}"))?;
            let targets: Vec<String> = required(&group, "targets")?;
            let is_table = |target: &String| target.to_lowercase().contains("embed");
            ensure!(!targets.iter().any(is_table), "its embedding is quantized, which is not supported");
            if targets.iter().any(|target| target == "Linear") {
                self.defaults.push((encoding, exclusions(table)?));
            } else {
                self.named.push((Modules::new(targets)?, encoding));
            }
        }
        Ok(())
    }

    fn read_weights(&mut self, weights: &Value, format: &str) -> anyhow::Result<Encoding> {
        let is_reordered =
            weights["actorder"] == true || weights["actorder"] == "group" || weights["actorder"] == "dynamic";
        ensure!(!is_reordered, "its actorder scatters its groups over the inputs, which is not supported");
        let strategy = optional::<String>(weights, "strategy")?.unwrap_or_else(|| "tensor".into());
        let bits = required(weights, "num_bits")?;
        Ok(match (required::<String>(weights, "type")?.as_str(), bits, strategy.as_str()) {
            ("float", 8, "tensor" | "channel") => Encoding::Fp8,
            ("float", 8, "block") => {
                self.block = Some(checked_block(required(weights, "block_structure")?)?);
                Encoding::Fp8
            }
            ("float", 4, "tensor_group") if weights["group_size"] == 16 => Encoding::Nvfp4,
            ("float", 4, "group") if weights["group_size"] == 32 => Encoding::Fp4,
            ("int", _, "tensor" | "channel" | "group") => {
                let is_plain = bits == 8 && weights["symmetric"] != false;
                ensure!(
                    format == "pack-quantized" || is_plain,
                    "its integers must be pack-quantized, or symmetric and of 8 bits"
                );
                self.group = group_size(weights)?.or(self.group);
                integers(bits)?
            }
            (kind, ..) => bail!("its weights are {kind}{bits} by {strategy}, which is not supported"),
        })
    }
}
