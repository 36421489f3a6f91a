//! Qwen3.5 and its successors: Gated DeltaNet in most layers, and gated attention in the rest.

use anyhow::ensure;
use serde_json::{Value, json};

use super::qwen::{self, EACH_HEAD};
use crate::config::{only, optional, size, taps, width, with_defaults};
use crate::decoder::{Attention, Block, Body, Plain, Recurrent, RecurrentKind, Shape, layer_types};
use crate::experts::{Experts, SharedExpert};
use crate::rope;

pub const KEYS: &str = "attn_output_gate output_gate_type full_attention_interval linear_conv_kernel_dim \
    linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads mlp_only_layers mamba_ssm_dtype";
pub const EXPERT_KEYS: &str =
    "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size norm_topk_prob";

pub fn dense(config: &Value) -> anyhow::Result<Shape> {
    shape(&with_defaults(config, json!({"num_key_value_heads": 4})), |plain, _| {
        plain.mlp("intermediate_size").map(Body::Mlp)
    })
}

pub fn moe(config: &Value) -> anyhow::Result<Shape> {
    only(config, "norm_topk_prob", true)?;
    let defaults =
        json!({"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512});
    shape(&with_defaults(config, defaults), |plain, config| {
        let mlp = plain.mlp("shared_expert_intermediate_size")?;
        let shared = Some(SharedExpert { name: "shared_expert", mlp, gate: Some("shared_expert_gate") });
        Ok(Body::Experts(Experts { shared, ..qwen::experts(plain, config, 256)? }))
    })
}

fn shape(config: &Value, feed_forward: impl Fn(&Plain, &Value) -> anyhow::Result<Body>) -> anyhow::Result<Shape> {
    let defaults = json!({"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25});
    let axes = rope::axes(config, [11, 11, 10])?;
    let config = &with_defaults(&rope::without_sections(config), defaults);
    only(config, "attn_output_gate", true)?;
    only(config, "mlp_only_layers", json!([]))?;
    let gate: Option<String> = optional(config, "output_gate_type")?;
    ensure!(
        matches!(gate.as_deref(), None | Some("swish" | "silu")),
        "its output_gate_type is {gate:?}, and only swish is supported"
    );
    let mut plain = Plain::read(config)?;
    let attention = Attention { norms: EACH_HEAD, is_gated: true, ..plain.partly_rotated_attention()?.with_axes(axes) };
    let recurrent = Recurrent {
        kind: RecurrentKind::GatedDeltaNet,
        groups: size(config, "linear_num_key_heads", Some(16))?,
        heads: size(config, "linear_num_value_heads", Some(32))?,
        key_size: width(config, "linear_key_head_dim", Some(128))?,
        value_size: width(config, "linear_value_head_dim", Some(128))?,
        taps: taps(config, "linear_conv_kernel_dim")?,
        convolution_bias: false,
    };
    ensure!(
        recurrent.heads.is_multiple_of(recurrent.groups),
        "linear_num_key_heads does not divide linear_num_value_heads"
    );
    let interval = size(config, "full_attention_interval", Some(4))?;
    let known = [("full_attention", true), ("linear_attention", false)];
    let is_full =
        layer_types(config, ("layer_types", plain.layers), &known, |layer| (layer + 1).is_multiple_of(interval))?;
    let feed_forward = feed_forward(&plain, config)?;
    let mut shape = plain.in_blocks(|layer| {
        let mixer = match is_full[layer] {
            true => Block::new("input_layernorm", "self_attn", Body::Attention(attention.clone())),
            false => Block::new("input_layernorm", "linear_attn", Body::Recurrent(recurrent)),
        };
        vec![mixer, Block::new("post_attention_layernorm", "mlp", feed_forward.clone())]
    })?;
    shape.embedding_and_head.norm_offset = 1.0;
    Ok(shape)
}
