//! MiniMax-M2 is Mixtral with norms across all its heads, partial RoPE, and experts that are chosen by a sigmoid.

use anyhow::ensure;
use bulkhead_ops::{Affinity, Choice, ExpertGroups, HeadNorms, Routing};
use serde_json::{Value, json};

use super::mistral;
use crate::config::{only, optional, size, with_defaults};
use crate::decoder::{Attention, Body, Plain, Shape};
use crate::experts::Experts;

pub const KEYS: &str = "rotary_dim use_qk_norm qk_norm_type use_routing_bias scoring_func shared_intermediate_size \
    attn_type_list use_mtp num_mtp_modules mlp_intermediate_size layernorm_full_attention_beta \
    layernorm_linear_attention_beta layernorm_mlp_beta shared_moe_mode";

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let defaults =
        json!({"max_position_embeddings": 196_608, "head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6});
    let config = with_defaults(config, defaults);
    let share = optional::<f64>(&config, "rotary_dim")?.unwrap_or(0.0) / size(&config, "head_dim", None)? as f64;
    let config = &with_defaults(&config, json!({"partial_rotary_factor": (share > 0.0).then_some(share)}));
    only(config, "use_qk_norm", true)?;
    only(config, "qk_norm_type", "per_layer")?;
    only(config, "use_routing_bias", true)?;
    only(config, "scoring_func", "sigmoid")?;
    only(config, "shared_intermediate_size", 0)?;
    for kind in ["full_attention", "linear_attention", "mlp"] {
        let key = format!("layernorm_{kind}_beta");
        ensure!(optional::<f64>(config, &key)?.is_none_or(|beta| beta == 1.0), "{key} is not supported");
    }
    let kinds: Vec<u8> = optional(config, "attn_type_list")?.unwrap_or_default();
    ensure!(kinds.iter().all(|kind| *kind == 1), "attn_type_list has linear attention, which is not supported");

    let mut plain = Plain::read(config)?;
    let norms = HeadNorms::AcrossHeads { query_heads: plain.query_heads };
    let attention = Attention { norms, ..plain.partly_rotated_attention()? };
    let choice = Choice::Biased { biases: "e_score_correction_bias", groups: ExpertGroups::ONE };
    let routing = Routing::Separate { affinity: Affinity::Sigmoid, choice, weights_sum_to_one: true, factor: 1.0 };
    let mlp = plain.mlp("intermediate_size")?;
    let dense = plain.in_pairs(|_| (Body::Attention(attention.clone()), Body::Mlp(mlp)))?;
    Ok(mistral::with_experts(dense, &Experts { routing, ..mistral::experts(config, 256, 8)? }))
}
