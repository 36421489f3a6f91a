//! Qwen2 adds a bias to the queries, keys and values. Qwen3 normalises each query and key instead, and may have
//! experts in some or all layers. Qwen3-VL's text is Qwen3's.

use bulkhead_ops::{HeadNorms, Routing};
use serde_json::{Value, json};

use crate::config::{only, optional, size, with_defaults};
use crate::decoder::{Attention, Body, Plain, Shape};
use crate::experts::Experts;
use crate::rope;

pub const KEYS: &str = "sliding_window use_sliding_window max_window_layers qkv_bias use_qk_norm";
pub const EXPERT_KEYS: &str = "num_experts num_local_experts num_experts_per_tok moe_intermediate_size \
    decoder_sparse_step mlp_only_layers norm_topk_prob";
pub(super) const EACH_HEAD: HeadNorms = HeadNorms::EachHead { values_too: false };

pub fn qwen2(config: &Value) -> anyhow::Result<Shape> {
    shape(config, |plain| Attention { qkv_bias: true, ..plain }, false)
}

pub fn qwen3(config: &Value) -> anyhow::Result<Shape> {
    shape(&with_defaults(config, json!({"head_dim": 128})), |plain| Attention { norms: EACH_HEAD, ..plain }, false)
}

pub fn qwen3_moe(config: &Value) -> anyhow::Result<Shape> {
    let mut config = with_defaults(config, json!({"num_key_value_heads": 4, "moe_intermediate_size": 768}));
    // Here a window is in every layer.
    config["max_window_layers"] = 0.into();
    shape(&config, |plain| Attention { norms: EACH_HEAD, ..plain }, true)
}

pub fn qwen3_vl(config: &Value) -> anyhow::Result<Shape> {
    multimodal(config, json!({"head_dim": 128}), false)
}

pub fn qwen3_vl_moe(config: &Value) -> anyhow::Result<Shape> {
    only(config, "norm_topk_prob", true)?;
    multimodal(config, json!({"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": true}), true)
}

fn multimodal(config: &Value, own_defaults: Value, has_experts: bool) -> anyhow::Result<Shape> {
    let axes = rope::axes(config, [24, 20, 20])?;
    let defaults = with_defaults(&own_defaults, json!({"rope_theta": 500_000, "max_position_embeddings": 128_000}));
    let config = &with_defaults(&rope::without_sections(config), defaults);
    shape(config, |plain| Attention { norms: EACH_HEAD, ..plain.with_axes(axes) }, has_experts)
}

fn shape(config: &Value, own: impl Fn(Attention) -> Attention, has_experts: bool) -> anyhow::Result<Shape> {
    let defaults = json!({"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096});
    let config = &with_defaults(config, defaults);
    let mut plain = Plain::read(config)?;
    let attention = own(plain.attention()?);
    only(config, "qkv_bias", attention.qkv_bias)?;
    only(config, "use_qk_norm", attention.norms != HeadNorms::None)?;
    // Most files state a window, and do not use it.
    let window = if optional(config, "use_sliding_window")? == Some(true) { plain.window()? } else { None };
    let first_sliding = optional(config, "max_window_layers")?.unwrap_or(28);
    let slides = plain.sliding_layers(|layer| layer >= first_sliding)?;

    let mlp = plain.mlp("intermediate_size")?;
    let routing = Routing::Softmax { weights_sum_to_one: optional(config, "norm_topk_prob")?.unwrap_or(false) };
    let experts = has_experts.then(|| experts(&plain, config, 128)).transpose()?.map(|it| Experts { routing, ..it });
    let step = size(config, "decoder_sparse_step", Some(1))?;
    let without: Vec<usize> = optional(config, "mlp_only_layers")?.unwrap_or_default();
    plain.in_pairs(|layer| {
        let experts = experts.clone().filter(|_| (layer + 1).is_multiple_of(step) && !without.contains(&layer));
        let attention = Attention { window: window.filter(|_| slides[layer]), ..attention.clone() };
        (Body::Attention(attention), experts.map_or(Body::Mlp(mlp), Body::Experts))
    })
}

pub(super) fn experts(plain: &Plain, config: &Value, usual_count: usize) -> anyhow::Result<Experts> {
    let count = size(config, "num_local_experts", Some(size(config, "num_experts", Some(usual_count))?))?;
    Experts::new(plain.mlp("moe_intermediate_size")?, count, size(config, "num_experts_per_tok", Some(8))?)
}
