//! The architectures that can be served. Most only say how they differ from the plain decoder.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_moe;

use std::path::Path;

use anyhow::{Context, ensure};
use bulkhead_ops::{Encoding, SLAB_INPUTS};
use serde_json::Value;

use crate::architecture::Architecture;
use crate::config::{only, read_json, required};
use crate::quantization::Quantization;
use crate::{Pooling, decoder, deepseek_v4, encoder, known_keys, quantization};

#[derive(Debug)]
pub enum Shape {
    Decoder(decoder::Shape),
    DeepSeekV4(deepseek_v4::Shape),
    Encoder(encoder::Shape),
}

impl Shape {
    pub fn architecture(&self) -> &dyn Architecture {
        match self {
            Self::Decoder(shape) => shape,
            Self::DeepSeekV4(shape) => shape,
            Self::Encoder(shape) => shape,
        }
    }
}

type Family = fn(&Value) -> anyhow::Result<Shape>;

const QWEN: &str = "sliding_window use_sliding_window max_window_layers qkv_bias use_qk_norm";

/// Each with the keys that it reads beyond those that all do.
const FAMILIES: [(&str, Family, &[&str]); 9] = [
    ("llama", |config| llama::shape(config).map(Shape::Decoder), &[]),
    ("mistral", |config| mistral::shape(config).map(Shape::Decoder), &["sliding_window"]),
    ("qwen2", |config| qwen2::shape(config).map(Shape::Decoder), &[QWEN]),
    ("qwen3", |config| qwen3::shape(config).map(Shape::Decoder), &[QWEN]),
    ("qwen3_moe", |config| qwen3_moe::shape(config).map(Shape::Decoder), &[QWEN, qwen3_moe::KEYS]),
    ("deepseek_v4", |config| deepseek_v4::Shape::read(config).map(Shape::DeepSeekV4), &[deepseek_v4::KEYS]),
    ("bert", |config| encoder::Shape::bert(config).map(Shape::Encoder), &[encoder::KEYS]),
    ("roberta", |config| encoder::Shape::roberta(config).map(Shape::Encoder), &[encoder::KEYS]),
    ("xlm-roberta", |config| encoder::Shape::roberta(config).map(Shape::Encoder), &[encoder::KEYS]),
];

/// Refuses a model that cannot be served, by the files that describe it. It returns its config.json.
pub fn check_folder(folder: &Path) -> anyhow::Result<Value> {
    let path = folder.join("config.json");
    let mut config = read_json(&path)?;
    let mut check = || {
        quantization::refuse_modelopt(folder)?;
        let shape = shape_of(&config)?;
        Pooling::add_to(&mut config, folder, matches!(shape, Shape::Encoder(_)))?;
        let is_pooled = Pooling::of(&config)?.is_some();
        ensure!(!is_pooled || !matches!(shape, Shape::DeepSeekV4(_)), "this family cannot embed or rerank");
        Ok(())
    };
    check().map(|()| config).with_context(|| format!("cannot serve the model of {}", path.display()))
}

/// For a family whose checkpoints come with none.
pub fn built_in_chat_template(config: &Value) -> Option<String> {
    (config["model_type"] == "deepseek_v4").then(|| deepseek_v4::chat_template(config))
}

pub fn shape_of(config: &Value) -> anyhow::Result<Shape> {
    let name: String = required(config, "model_type")?;
    let known = || format!("its model_type is {name:?}, and must be one of {}", FAMILIES.map(|it| it.0).join(", "));
    let (_, read, keys) = FAMILIES.iter().find(|family| family.0 == name).with_context(known)?;
    let shape = read(config)?;
    if let Shape::Decoder(decoder) = &shape {
        only(config, "qkv_bias", decoder.qkv_bias)?;
        only(config, "use_qk_norm", decoder.head_norms)?;
    }
    known_keys::check_model(config, &keys.join(" "))?;
    let is_in_slabs = shape.architecture().widths().iter().all(|width| width.is_multiple_of(SLAB_INPUTS));
    let is_plain = Quantization::encoding(config)? == Encoding::Bf16;
    ensure!(is_plain || is_in_slabs, "it is quantized, so its sizes must be multiples of {SLAB_INPUTS}");
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::with_defaults;

    fn shape(config: Value) -> Result<Shape, String> {
        let sizes = json!({
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2,
            "num_key_value_heads": 2, "vocab_size": 99, "max_position_embeddings": 32768,
        });
        shape_of(&with_defaults(&config, sizes)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_sliding_window_shortens_the_context_and_yarn_lengthens_it() {
        let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768});
        for (config, context) in [
            (json!({"model_type": "mistral"}), 4096),
            (json!({"model_type": "mistral", "sliding_window": null}), 32768),
            (json!({"model_type": "qwen2", "sliding_window": 512}), 32768),
            (json!({"model_type": "qwen2", "sliding_window": 512, "use_sliding_window": true}), 512),
            (json!({"model_type": "qwen3", "rope_scaling": yarn}), 131_072),
        ] {
            assert_eq!(shape(config.clone()).unwrap().architecture().context().0, context, "{config}");
        }
    }

    #[test]
    fn yarns_attn_factor_scales_its_magnitude_and_hints_change_nothing() {
        let magnitude = |more: Value| {
            let yarn = with_defaults(&more, json!({"type": "yarn", "factor": 4}));
            let hints = json!({"kv_cache_quant_algo": "FP8", "producer": {"name": "modelopt"}});
            let config = json!({"model_type": "qwen3", "rope_scaling": yarn, "quantization_config": hints, "unsloth_fixed": true});
            let Ok(Shape::Decoder(shape)) = shape(config) else { panic!() };
            shape.rotation.magnitude
        };
        // DeepSeek-R1-0528-Qwen3-8B's, which undoes the usual magnitude.
        assert_eq!([json!({}), json!({"attn_factor": 0.878_248_856_286_942})].map(magnitude), [1.138_629_4, 1.0]);
    }

    #[test]
    fn only_the_layers_that_the_file_names_have_experts() {
        let config =
            json!({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_experts": 16});
        let Ok(Shape::Decoder(decoder::Shape { experts: Some(experts), .. })) = shape(config) else { panic!() };
        assert_eq!((experts.layers, experts.sizes.count), (vec![1], 16));
    }

    #[test]
    fn what_would_change_the_result_is_named() {
        let v4 =
            |own| with_defaults(&own, json!({"model_type": "deepseek_v4", "num_key_value_heads": 1, "o_groups": 2}));
        for (config, cause) in [
            (json!({"model_type": "qwen3", "is_causal": false}), "is_causal = false"),
            (
                json!({"model_type": "llama", "final_logit_softcapping": 30, "sliding_window": 8}),
                "= 30, sliding_window",
            ),
            (json!({"model_type": "qwen3", "use_qk_norm": false}), "use_qk_norm"),
            (
                json!({"model_type": "llama", "rope_scaling": {"type": "default", "mrope_section": [1]}}),
                "mrope_section",
            ),
            (v4(json!({"quantization_config": {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}})), "NVFP4"),
            (json!({"model_type": "mamba"}), "one of llama, mistral"),
            (json!({"model_type": "deepseek_v4"}), "num_key_value_heads"),
            (v4(json!({"scoring_func": "sigmoid"})), "scoring_func"),
            (v4(json!({"norm_topk_prob": false})), "norm_topk_prob"),
            (v4(json!({"n_shared_experts": 2})), "n_shared_experts"),
            (v4(json!({"compress_ratios": [0, 4, 8, 4]})), "compress_ratios"),
            (v4(json!({"compress_ratios": [0, 4]})), "num_hidden_layers"),
            (v4(json!({"compress_rates": {"compressed_sparse_attention": 3}})), "compress_rates"),
            (v4(json!({"o_groups": 3})), "o_groups"),
            (v4(json!({"hc_mult": 9})), "hc_mult"),
            (v4(json!({"expert_dtype": "int4"})), "expert_dtype"),
            (v4(json!({"qk_rope_head_dim": 256})), "qk_rope_head_dim"),
            (json!({"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"model_type": "qwen3", "attention_bias": true}), "attention_bias"),
            (json!({"model_type": "qwen2", "dual_chunk_attention_config": {}}), "dual_chunk_attention_config"),
            (json!({"model_type": "qwen2", "layer_types": ["linear_attention"]}), "linear_attention"),
            (json!({"model_type": "qwen3", "quantization_config": {"quant_method": "fp8"}}), "weight_block_size"),
            (json!({"model_type": "qwen3_moe", "num_experts": 4}), "num_experts_per_tok"),
            (json!({"model_type": "qwen3_moe", "moe_intermediate_size": 100}), "moe_intermediate_size"),
            (json!({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}), "dynamic"),
            (json!({"model_type": "llama", "rope_scaling": {"type": "yarn", "factor": 0}}), "RoPE"),
        ] {
            assert!(shape(config.clone()).unwrap_err().contains(cause), "{config}");
        }
    }
}
