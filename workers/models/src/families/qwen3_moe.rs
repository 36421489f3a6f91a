//! Qwen3 with a mixture of experts in some or all of its layers.

use serde_json::{Value, json};

use super::qwen3;
use crate::config::{optional, size, width, with_defaults};
use crate::decoder::{Experts, Shape};
use crate::mlp::Sizes;

pub const KEYS: &str = "num_experts num_local_experts num_experts_per_tok moe_intermediate_size decoder_sparse_step \
    mlp_only_layers norm_topk_prob";

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let defaults = json!({"num_key_value_heads": 4, "head_dim": null, "moe_intermediate_size": 768});
    let config = &with_defaults(config, defaults);
    let dense = qwen3::shape(config)?;
    let count = size(config, "num_local_experts", Some(size(config, "num_experts", Some(128))?))?;
    let chosen = size(config, "num_experts_per_tok", Some(8))?;
    let step = size(config, "decoder_sparse_step", Some(1))?;
    let without: Vec<usize> = optional(config, "mlp_only_layers")?.unwrap_or_default();
    let experts = Experts {
        layers: (step - 1..dense.layers).step_by(step).filter(|layer| !without.contains(layer)).collect(),
        sizes: Sizes::dense(dense.hidden, width(config, "moe_intermediate_size", None)?).experts(count, chosen)?,
        weights_sum_to_one: optional(config, "norm_topk_prob")?.unwrap_or(false),
    };
    Ok(Shape { experts: Some(experts), ..dense })
}
