//! The architectures that can be served. Most only say which blocks of the shared decoder they have.

mod deepseek_v3;
mod gemma4;
mod gpt_oss;
mod llama;
mod minimax_m2;
mod mistral;
mod nemotron_h;
mod qwen;
mod qwen3_5;

use std::path::Path;

use anyhow::{Context, ensure};
use bulkhead_ops::SLAB_INPUTS;
use deepseek_v3::{GLM_KEYS, INDEXER_KEYS, ROUTING_KEYS};
use serde_json::Value;

use crate::architecture::Architecture;
use crate::config::{read_json, required};
use crate::deepseek_v4::{ENGRAM_KEYS, V4_KEYS, V41_KEYS, Version};
use crate::quantization::Quantization;
use crate::{Pooling, decoder, deepseek_v4, encoder, known_keys, quantization, ranges, vision};

#[derive(Debug)]
pub enum Shape {
    Decoder(decoder::Shape),
    DeepSeekV4(Box<deepseek_v4::Shape>),
    Encoder(encoder::Shape),
}

impl Shape {
    pub fn architecture(&self) -> &dyn Architecture {
        match self {
            Self::Decoder(shape) => shape,
            Self::DeepSeekV4(shape) => &**shape,
            Self::Encoder(shape) => shape,
        }
    }
}

enum Reader {
    Decoder(fn(&Value) -> anyhow::Result<decoder::Shape>),
    Encoder(fn(&Value) -> anyhow::Result<encoder::Shape>),
    DeepSeekV4(Version),
}

/// Its `model_type`s, its reader, and the keys that it reads beyond those that all do.
type Family = (&'static str, Reader, &'static [&'static str]);

#[rustfmt::skip]
const FAMILIES: [Family; 21] = [
    ("llama", Reader::Decoder(llama::shape), &[]),
    ("mistral ministral", Reader::Decoder(mistral::shape), &["sliding_window"]),
    ("mixtral", Reader::Decoder(mistral::mixtral), &["sliding_window", mistral::EXPERT_KEYS]),
    ("qwen2", Reader::Decoder(qwen::qwen2), &[qwen::KEYS]),
    ("qwen3", Reader::Decoder(qwen::qwen3), &[qwen::KEYS]),
    ("qwen3_moe", Reader::Decoder(qwen::qwen3_moe), &[qwen::KEYS, qwen::EXPERT_KEYS]),
    ("qwen3_vl", Reader::Decoder(qwen::qwen3_vl), &[]),
    ("qwen3_vl_moe", Reader::Decoder(qwen::qwen3_vl_moe), &[qwen::EXPERT_KEYS]),
    ("qwen3_5", Reader::Decoder(qwen3_5::dense), &[qwen3_5::KEYS]),
    ("qwen3_5_moe", Reader::Decoder(qwen3_5::moe), &[qwen3_5::KEYS, qwen3_5::EXPERT_KEYS]),
    ("gpt_oss", Reader::Decoder(gpt_oss::shape), &[gpt_oss::KEYS]),
    ("gemma4", Reader::Decoder(gemma4::shape), &[gemma4::KEYS]),
    ("deepseek_v3 kimi_k2 kimi_k25", Reader::Decoder(deepseek_v3::v3), &[deepseek_v3::KEYS, ROUTING_KEYS]),
    ("deepseek_v32", Reader::Decoder(deepseek_v3::v32), &[deepseek_v3::KEYS, ROUTING_KEYS, INDEXER_KEYS]),
    ("glm_moe_dsa", Reader::Decoder(deepseek_v3::glm), &[deepseek_v3::KEYS, ROUTING_KEYS, INDEXER_KEYS, GLM_KEYS]),
    ("deepseek_v4", Reader::DeepSeekV4(Version::V4), &[deepseek_v4::KEYS, V4_KEYS]),
    ("deepseek_v41", Reader::DeepSeekV4(Version::V41), &[deepseek_v4::KEYS, V41_KEYS, ENGRAM_KEYS]),
    ("minimax_m2", Reader::Decoder(minimax_m2::shape), &[minimax_m2::KEYS, mistral::EXPERT_KEYS]),
    ("nemotron_h", Reader::Decoder(nemotron_h::shape), &[nemotron_h::KEYS, ROUTING_KEYS]),
    ("bert", Reader::Encoder(encoder::Shape::bert), &[encoder::KEYS]),
    ("roberta xlm-roberta", Reader::Encoder(encoder::Shape::roberta), &[encoder::KEYS]),
];

fn family_of(config: &Value) -> anyhow::Result<&'static Family> {
    let name: String = required(config, "model_type")?;
    let known = || Vec::from_iter(FAMILIES.iter().flat_map(|family| family.0.split(' '))).join(", ");
    let found = FAMILIES.iter().find(|family| known_keys::lists(family.0, name.trim_end_matches("_text")));
    found.with_context(|| format!("its model_type is {name:?}, and must be one of {}", known()))
}

/// A multimodal checkpoint has its language model's keys in `text_config`. Where both have one, the outer wins.
fn flatten(config: &mut Value) -> anyhow::Result<()> {
    let family = family_of(config)?.0;
    let Some(text @ Value::Object(_)) = config.as_object_mut().and_then(|keys| keys.remove("text_config")) else {
        return Ok(());
    };
    let is_alike = text["model_type"].is_null() || family_of(&text).context("text_config")?.0 == family;
    ensure!(
        is_alike,
        "text_config has the model_type {}, which does not go with {}",
        text["model_type"],
        config["model_type"]
    );
    for (key, value) in text.as_object().into_iter().flatten() {
        if config[key].is_null() {
            config[key] = value.clone();
        }
    }
    Ok(())
}

/// Refuses a model that cannot be served, by the files that describe it. It returns its config.json, with all that
/// those files say at its top level.
pub fn check_folder(folder: &Path) -> anyhow::Result<Value> {
    let path = folder.join("config.json");
    let mut config = read_json(&path)?;
    let mut check = || {
        flatten(&mut config)?;
        quantization::merge_modelopt_file(&mut config, folder)?;
        let shape = shape_of(&config)?;
        Pooling::add_to(&mut config, folder, matches!(shape, Shape::Encoder(_)))?;
        vision::merge_processor_files(&mut config, folder)?;
        let is_pooled = Pooling::of(&config)?.is_some();
        ensure!(!is_pooled || !matches!(shape, Shape::DeepSeekV4(_)), "this family cannot embed or rerank");
        Ok(())
    };
    check().map(|()| config).with_context(|| format!("cannot serve the model of {}", path.display()))
}

/// For a family whose checkpoints come with none.
pub fn built_in_chat_template(config: &Value) -> Option<String> {
    match config["model_type"].as_str()? {
        "deepseek_v4" | "deepseek_v41" | "deepseek_v41_text" => Some(deepseek_v4::chat_template(config)),
        "deepseek_v32" => Some(include_str!("deepseek_v32.jinja").into()),
        _ => None,
    }
}

pub const TIKTOKEN_FILE: &str = "tiktoken.model";

/// The files that its tokenizer may be in. The first that it has counts.
pub fn tokenizer_files(config: &Value) -> &'static [&'static str] {
    let is_kimi = config["model_type"].as_str().is_some_and(|family| family.starts_with("kimi_"));
    if is_kimi { &["tokenizer.json", TIKTOKEN_FILE] } else { &["tokenizer.json"] }
}

pub fn shape_of(config: &Value) -> anyhow::Result<Shape> {
    let (_, reader, keys) = family_of(config)?;
    ranges::check(config)?;
    let shape = match reader {
        Reader::Decoder(read) => Shape::Decoder(read(config)?),
        Reader::Encoder(read) => Shape::Encoder(read(config)?),
        Reader::DeepSeekV4(version) => Shape::DeepSeekV4(deepseek_v4::Shape::read(config, *version)?.into()),
    };
    known_keys::check_model(config, &keys.join(" "))?;
    let is_in_slabs = shape.architecture().widths().iter().all(|width| width.is_multiple_of(SLAB_INPUTS));
    let is_plain = Quantization::of(config)?.encodings().next().is_none();
    ensure!(is_plain || is_in_slabs, "it is quantized, so its sizes must be multiples of {SLAB_INPUTS}");
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::with_defaults;
    use crate::decoder::Body;

    fn shape(config: Value) -> Result<Shape, String> {
        let sizes = json!({
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2,
            "num_key_value_heads": 2, "vocab_size": 99, "max_position_embeddings": 32768,
        });
        shape_of(&with_defaults(&config, sizes)).map_err(|error| format!("{error:#}"))
    }

    fn bodies(config: Value, block: usize) -> Vec<Body> {
        let Shape::Decoder(shape) = shape(config).unwrap() else { panic!() };
        shape.layers.into_iter().map(|mut blocks| blocks.remove(block).body).collect()
    }

    #[test]
    fn only_the_layers_that_the_file_names_have_a_window_and_the_context_stays_whole() {
        let qwen = json!({"model_type": "qwen2", "sliding_window": 512, "max_window_layers": 3});
        let listed = json!(["full_attention", "sliding_attention", "full_attention", "full_attention"]);
        for (config, windows) in [
            (json!({"model_type": "mistral"}), [4096; 4]),
            (json!({"model_type": "mistral", "sliding_window": null}), [0; 4]),
            (json!({"model_type": "mistral", "sliding_window": 32768}), [0; 4]),
            (json!({"model_type": "ministral", "layer_types": listed}), [0, 4096, 0, 0]),
            (qwen.clone(), [0; 4]),
            (with_defaults(&qwen, json!({"use_sliding_window": true})), [0, 0, 0, 512]),
        ] {
            let window = |body| if let Body::Attention(own) = body { own.window.unwrap_or(0) } else { panic!() };
            assert_eq!(Vec::from_iter(bodies(config.clone(), 0).into_iter().map(window)), windows, "{config}");
            assert_eq!(shape(config).unwrap().architecture().context(), 32768);
        }
    }

    #[test]
    fn yarn_lengthens_the_context() {
        let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768});
        assert_eq!(
            shape(json!({"model_type": "qwen3", "rope_scaling": yarn})).unwrap().architecture().context(),
            131_072
        );
    }

    #[test]
    fn yarns_attn_factor_scales_its_magnitude_and_hints_change_nothing() {
        let magnitude = |more: Value| {
            let yarn = with_defaults(&more, json!({"type": "yarn", "factor": 4}));
            let hints = json!({"kv_cache_quant_algo": "FP8", "producer": {"name": "modelopt"}});
            let config = json!({"model_type": "qwen3", "rope_scaling": yarn, "quantization_config": hints, "unsloth_fixed": true});
            let Body::Attention(attention) = &bodies(config, 0)[0] else { panic!() };
            attention.rotation.magnitude
        };
        // DeepSeek-R1-0528-Qwen3-8B's, which undoes the usual magnitude.
        assert_eq!([json!({}), json!({"attn_factor": 0.878_248_856_286_942})].map(magnitude), [1.138_629_4, 1.0]);
    }

    #[test]
    fn only_the_layers_that_the_file_names_have_experts() {
        let config =
            json!({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_experts": 16});
        let count = |body| if let Body::Experts(experts) = body { experts.count } else { 0 };
        assert_eq!(Vec::from_iter(bodies(config, 1).into_iter().map(count)), [0, 16, 0, 0]);
    }

    #[test]
    fn what_would_change_the_result_is_named() {
        let v4 =
            |own| with_defaults(&own, json!({"model_type": "deepseek_v4", "num_key_value_heads": 1, "o_groups": 2}));
        let tiny = check_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/deepseek_v41"));
        let v41 = |own| with_defaults(&own, tiny.as_ref().unwrap().clone());
        shape(v4(json!({"dspark_block_size": 5}))).unwrap();
        let quantized = |table| json!({"model_type": "qwen3", "quantization_config": table});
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
            (v4(json!({"hc_eps": -1})), "hc_eps is -1"),
            (json!({"model_type": "llama", "rms_norm_eps": -1}), "rms_norm_eps is -1"),
            (json!({"model_type": "llama", "rope_parameters": {"rope_theta": 0}}), "rope_theta is 0"),
            (json!({"model_type": "qwen3_5", "num_attention_heads": 1 << 24}), "at most 4096"),
            (v4(json!({"hc_mult": 9})), "hc_mult"),
            (v4(json!({"expert_dtype": "int4"})), "expert_dtype"),
            (v4(json!({"qk_rope_head_dim": 256})), "qk_rope_head_dim"),
            (v4(json!({"kv_source_layer_ids": [1]})), "kv_source_layer_ids"),
            (v41(json!({"num_hash_layers": 1})), "num_hash_layers"),
            (v41(json!({"compress_ratios": [0, 2, 2, 1, 1, 2]})), "the same for layers 3 and 5"),
            (v41(json!({"compress_ratios": [0, 3, 3, 1, 1, 1]})), "does not divide"),
            (v41(json!({"compress_ratios": [2, 2, 2, 1, 1, 1]})), "no layer up to 0"),
            (v41(json!({"kv_source_layer_ids": [0, 1, 3]})), "layer 0 is listed as a source"),
            (v41(json!({"index_source_layer_ids": [1, 5]})), "must have layer 3"),
            (v41(json!({"candidate_topk_blocks": 2})), "candidate_topk_blocks"),
            (v41(json!({"engram_num_embeddings": [9, 9]})), "engram_num_embeddings has 9"),
            (v41(json!({"engram_layer_ids": [1, 6]})), "engram_layer_ids"),
            (v41(json!({"engram_max_ngram_size": 9})), "engram_max_ngram_size"),
            (json!({"model_type": "qwen3", "quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
            (json!({"model_type": "qwen3", "attention_bias": true}), "attention_bias"),
            (json!({"model_type": "qwen2", "dual_chunk_attention_config": {}}), "dual_chunk_attention_config"),
            (json!({"model_type": "qwen2", "layer_types": ["linear_attention"]}), "linear_attention"),
            (quantized(json!({"quant_method": "fp8", "weight_block_size": [1, 128]})), "weight_block_size"),
            (quantized(json!({"quant_method": "awq", "version": "gemv"})), "gemv"),
            (quantized(json!({"quant_method": "gptq", "bits": 3})), "3 bits"),
            (quantized(json!({"quant_method": "gptq", "bits": 4, "group_size": 16})), "group_size"),
            (quantized(json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true})), "desc_act"),
            (quantized(json!({"quant_algo": "W4A8_AWQ"})), "W4A8_AWQ"),
            (
                quantized(json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}})),
                "transform_config",
            ),
            (json!({"model_type": "gemma4"}), "hidden_size_per_layer_input"),
            (json!({"model_type": "qwen3_5", "output_gate_type": "sigmoid"}), "output_gate_type"),
            (json!({"model_type": "deepseek_v3", "scoring_func": "softmax"}), "scoring_func"),
            (json!({"model_type": "deepseek_v3", "topk_method": "greedy"}), "topk_method"),
            (json!({"model_type": "glm_moe_dsa", "index_topk_pattern": "SFFF"}), "first layer"),
            (json!({"model_type": "minimax_m2", "attn_type_list": [0, 1]}), "attn_type_list"),
            (json!({"model_type": "nemotron_h", "hybrid_override_pattern": "--"}), "none of its layers"),
            (json!({"model_type": "qwen3_moe", "num_experts": 4}), "num_experts_per_tok"),
            (json!({"model_type": "qwen3_moe", "moe_intermediate_size": 100}), "moe_intermediate_size"),
            (json!({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}), "dynamic"),
            (json!({"model_type": "llama", "rope_scaling": {"type": "yarn", "factor": 0}}), "RoPE"),
        ] {
            assert!(shape(config.clone()).unwrap_err().contains(cause), "{config}");
        }
    }
}
