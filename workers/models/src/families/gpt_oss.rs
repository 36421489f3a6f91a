//! gpt-oss: a window in every other layer, sinks, biases throughout, and experts with a clamped gate.

use anyhow::ensure;
use bulkhead_ops::{Encoding, Gating};
use serde_json::{Value, json};

use crate::config::{optional, required, size, with_defaults};
use crate::decoder::{Attention, Body, Plain, Shape};
use crate::experts::Experts;
use crate::mlp::{Activation, Mlp};

pub const KEYS: &str = "sliding_window num_local_experts num_experts_per_tok experts_per_token initial_context_length \
    swiglu_limit swiglu_alpha";

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let defaults = json!({
        "max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "rope_parameters": yarn, "swiglu_limit": 7, "swiglu_alpha": 1.702,
    });
    let mut config = with_defaults(config, defaults);
    let has_bias = optional(&config, "attention_bias")?.unwrap_or(true);
    config["attention_bias"] = Value::Null;
    let config = &config;
    let method = &config["quantization_config"]["quant_method"];
    ensure!(
        config["quantization_config"].is_null() || method == "mxfp4",
        "it is quantized with {method}, and gpt_oss can be only with mxfp4"
    );

    let mut plain = Plain::read(config)?;
    let attention = Attention { qkv_bias: has_bias, output_bias: has_bias, has_sinks: true, ..plain.attention()? };
    let (window, slides) = (plain.window()?, plain.sliding_layers(|layer| layer.is_multiple_of(2))?);
    let gating = Gating {
        limit: required(config, "swiglu_limit")?,
        slope: required(config, "swiglu_alpha")?,
        curve: 0.0,
        offset: 1.0,
    };
    let usual = (method == "mxfp4").then_some(Encoding::Fp4);
    let expert =
        Mlp { activation: Activation::Gated(gating), has_bias: true, usual, ..plain.mlp("intermediate_size")? };
    let experts = Experts::new(
        expert,
        size(config, "num_local_experts", Some(128))?,
        size(config, "num_experts_per_tok", Some(4))?,
    )?;
    let experts = Experts { router: "router", router_has_bias: true, ..experts };
    let attention = |layer: usize| Attention { window: window.filter(|_| slides[layer]), ..attention.clone() };
    let shape = plain.in_pairs(|layer| (Body::Attention(attention(layer)), Body::Experts(experts.clone())))?;
    Ok(Shape { interleaves_gates_and_ups: true, ..shape })
}
