//! The `quantization_config` of a config.json, and ModelOpt's file beside it.
//!
//! Only weights are ever packed here. Activations and the KV cache stay as they are, which is closer to the unquantized
//! model. A checkpoint's tensors have the last word on each matrix, so this refuses early, and plans memory.

mod compressed_tensors;
mod modelopt;
mod modules;

use anyhow::{bail, ensure};
use bulkhead_ops::{COLUMN_UNIT, Encoding, SLAB_INPUTS};
pub use modelopt::{MODELOPT_FILE, merge_modelopt_file};
use modules::Modules;
use serde_json::Value;

use crate::config::{only, optional, required};
use crate::known_keys;

const KEY: &str = "quantization_config";
/// They ask for quantized activations, or a quantized KV cache.
const HINTS: &str = "activation_scheme activation_scale_ub kv_cache_quant_algo kv_cache_scheme";
const EXCLUSIONS: &str = "modules_to_not_convert ignored_layers ignore exclude_modules";
/// They say how the checkpoint was made, or only what its tensors show.
const HARMLESS: &str = "producer scale_fmt dequantize";
const AWQ: &str =
    "bits group_size zero_point version format backend do_fuse fuse_max_seq_len modules_to_fuse exllama_config";
const GPTQ: &str = "bits group_size desc_act static_groups sym checkpoint_format format lm_head dynamic pack_dtype meta \
    damp_percent damp_auto_increment true_sequential model_name_or_path model_file_base_name is_marlin_format \
    act_group_aware batch_size block_name_to_quantize cache_block_outputs dataset tokenizer exllama_config use_exllama \
    disable_exllama use_cuda_fp16 max_input_length model_seqlen module_name_preceding_first_block pad_token_id backend \
    modules_in_block_to_quantize";
/// The scales of hints.
pub const HINT_TENSORS: [&str; 10] = [
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".input_scale_ub",
    ".activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

#[derive(Default)]
pub struct Quantization {
    /// fp8's rows and columns for each scale, if it is by blocks.
    pub block: Option<[usize; 2]>,
    /// The inputs for each scale of an integer format, if they are not a whole row.
    pub group: Option<usize>,
    pub qweights: Option<Qweights>,
    pub has_hints: bool,
    /// Modules that are named, with their encodings.
    named: Vec<(Modules, Encoding)>,
    /// The others take the first of these that does not exclude them.
    defaults: Vec<(Encoding, Modules)>,
}

/// How tensors called `qweight` and `qzeros` are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qweights {
    Awq,
    /// Its first format stores each zero point less one.
    Gptq {
        zero_offset: u32,
    },
}

impl Quantization {
    pub fn of(config: &Value) -> anyhow::Result<Self> {
        let table = &config[KEY];
        let has_hints = HINTS.split_whitespace().any(|key| !table[key].is_null());
        let mut own = Self { has_hints, ..Self::default() };
        let mut keys = vec![HINTS, EXCLUSIONS, HARMLESS, "quant_method"];
        let is_modelopt = !table["quant_algo"].is_null();
        if is_modelopt {
            own.read_modelopt(table)?;
            keys.push(modelopt::KEYS);
        }
        let usual = match optional::<String>(table, "quant_method")?.map(|name| name.to_lowercase()).as_deref() {
            None => None,
            Some(name) if name.starts_with("modelopt") => None,
            Some("fp8" | "fbgemm_fp8") => {
                ensure!(
                    table["fmt"] == "float8_e4m3fn" || only(table, "fmt", "e4m3").is_ok(),
                    "its fmt is {}, and only e4m3 is supported",
                    table["fmt"]
                );
                own.block = optional(table, "weight_block_size")?.map(checked_block).transpose()?;
                keys.push("fmt weight_block_size expert_dtype");
                Some(Encoding::Fp8)
            }
            Some("mxfp4") => Some(Encoding::Fp4),
            Some("compressed-tensors") => {
                own.read_compressed_tensors(table)?;
                keys.push(compressed_tensors::KEYS);
                None
            }
            Some("awq") => {
                keys.push(AWQ);
                Some(own.read_awq(table)?)
            }
            Some("gptq") => {
                keys.push(GPTQ);
                Some(own.read_gptq(table)?)
            }
            Some(other) => bail!(
                "it is quantized with {other:?} ({KEY}), and must be with fp8, mxfp4, modelopt, compressed-tensors, awq or gptq"
            ),
        };
        known_keys::check_table(table, KEY, &keys.join(" "))?;
        // ModelOpt's exclusions are then those of what it quantized again.
        let excluded = if is_modelopt { Modules::default() } else { exclusions(table)? };
        own.defaults.extend(usual.map(|encoding| (encoding, excluded)));
        Ok(own)
    }

    fn read_awq(&mut self, table: &Value) -> anyhow::Result<Encoding> {
        only(table, "bits", 4)?;
        only(table, "zero_point", true)?;
        for key in ["version", "format"] {
            let layout = optional::<String>(table, key)?.map(|name| name.to_lowercase());
            ensure!(
                layout.is_none_or(|name| name == "gemm"),
                "its AWQ {key} is {}, and only gemm is supported",
                table[key]
            );
        }
        self.group = group_size(table)?;
        self.qweights = Some(Qweights::Awq);
        Ok(Encoding::Uint4)
    }

    fn read_gptq(&mut self, table: &Value) -> anyhow::Result<Encoding> {
        only(table, "is_marlin_format", false)?;
        only(table, "pack_dtype", "int32")?;
        self.group = group_size(table)?;
        let is_reordered = table["desc_act"] == true && table["static_groups"] != true && self.group.is_some();
        ensure!(
            !is_reordered,
            "it is GPTQ with desc_act, whose groups are scattered over the inputs, which is not supported"
        );
        let zero_offset =
            match optional::<String>(table, "checkpoint_format")?.or(optional(table, "format")?).as_deref() {
                None | Some("gptq") => 1,
                Some("gptq_v2") => 0,
                Some(other) => bail!("its checkpoint_format is {other:?}, and must be gptq or gptq_v2"),
            };
        self.qweights = Some(Qweights::Gptq { zero_offset });
        let changes = table["dynamic"].as_object().into_iter().flatten();
        let left_out = changes.filter_map(|(pattern, _)| Some(format!("re:{}", pattern.strip_prefix("-:")?)));
        self.named.push((Modules::new(left_out)?, Encoding::Bf16));
        integers(required(table, "bits")?)
    }

    /// What a matrix is expected to have, unless `usual` says better. `module` is its name without `.weight`.
    pub fn encoding(&self, module: &str, usual: Option<Encoding>) -> Encoding {
        let named = self.named.iter().find(|(modules, _)| modules.contains(module)).map(|(_, encoding)| *encoding);
        let default = || self.defaults.iter().find(|(_, excluded)| !excluded.contains(module)).map(|it| it.0);
        named.or(usual).or_else(default).unwrap_or(Encoding::Bf16)
    }

    /// Those of packed matrices.
    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        self.named.iter().map(|it| it.1).chain(self.defaults.iter().map(|it| it.0)).filter(|it| it.is_packed())
    }
}

fn exclusions(table: &Value) -> anyhow::Result<Modules> {
    let lists = EXCLUSIONS.split_whitespace().map(|key| Ok(optional::<Vec<String>>(table, key)?.unwrap_or_default()));
    Modules::new(lists.collect::<anyhow::Result<Vec<_>>>()?.concat())
}

fn checked_block(block @ [rows, columns]: [usize; 2]) -> anyhow::Result<[usize; 2]> {
    ensure!(
        rows.min(columns) > 0 && rows.is_multiple_of(COLUMN_UNIT) && columns.is_multiple_of(SLAB_INPUTS),
        "weight_block_size is {block:?}, and must be multiples of {COLUMN_UNIT} and {SLAB_INPUTS}"
    );
    Ok(block)
}

/// `None` for one scale in each row.
fn group_size(table: &Value) -> anyhow::Result<Option<usize>> {
    let Some(size) = optional::<i64>(table, "group_size")?.filter(|size| *size != -1) else { return Ok(None) };
    ensure!(
        size > 0 && size % SLAB_INPUTS as i64 == 0,
        "its group_size is {size}, and must be a multiple of {SLAB_INPUTS}"
    );
    Ok(Some(size as usize))
}

fn integers(bits: usize) -> anyhow::Result<Encoding> {
    match bits {
        4 => Ok(Encoding::Uint4),
        8 => Ok(Encoding::Uint8),
        _ => bail!("its weights are integers of {bits} bits, and must be of 4 or 8"),
    }
}
