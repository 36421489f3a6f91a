//! Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention with no positions, an MLP or experts.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::deepseek_v3::experts_by_groups;
use crate::config::{only, optional, size, taps, width, with_defaults};
use crate::decoder::{Block, Body, Plain, Recurrent, RecurrentKind, Shape, layer_types};
use crate::experts::{Experts, SharedExpert};
use crate::mlp::{Activation, Mlp};

/// The last line is of those that only initialise it, or choose among kernels.
pub const KEYS: &str = "hybrid_override_pattern layers_block_type layer_norm_epsilon norm_eps attention_head_dim \
    mlp_hidden_act mamba_num_heads mamba_head_dim mamba_hidden_act mamba_proj_bias n_groups ssm_state_size conv_kernel \
    use_conv_bias use_bias time_step_limit moe_intermediate_size moe_shared_expert_intermediate_size moe_latent_size \
    n_shared_experts expand chunk_size time_step_min time_step_max time_step_floor time_step_rank \
    rescale_prenorm_residual residual_in_fp32 use_mamba_kernels mamba_ssm_cache_dtype moe_shared_expert_overlap num_logits_to_keep";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

/// The pattern's letters, and the list's older and newer names.
const KINDS: [(&str, Kind); 10] = [
    ("M", Kind::Mamba),
    ("mamba", Kind::Mamba),
    ("linear_attention", Kind::Mamba),
    ("*", Kind::Attention),
    ("attention", Kind::Attention),
    ("full_attention", Kind::Attention),
    ("-", Kind::Mlp),
    ("mlp", Kind::Mlp),
    ("E", Kind::Experts),
    ("moe", Kind::Experts),
];

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let pattern: Option<String> = optional(config, "hybrid_override_pattern")?;
    let defaults = json!({
        "max_position_embeddings": 4096, "head_dim": config["attention_head_dim"].as_u64().unwrap_or(128),
        "num_key_value_heads": 8, "layer_norm_epsilon": 1e-5, "num_experts_per_tok": 2,
        "layers_block_type": pattern.map(|pattern| Vec::from_iter(pattern.chars().map(String::from))),
    });
    let mut config = with_defaults(config, defaults);
    let listed = config["layers_block_type"]
        .as_array()
        .context("it has neither layers_block_type nor hybrid_override_pattern")?;
    config["num_hidden_layers"] = listed.len().into();
    config["rms_norm_eps"] = config["layer_norm_epsilon"].clone();
    let config = &config;
    only(config, "mlp_hidden_act", "relu2")?;
    only(config, "mamba_hidden_act", "silu")?;
    only(config, "mamba_proj_bias", false)?;
    only(config, "use_bias", false)?;
    let plain = Plain::read(config)?;
    let kinds = layer_types(config, ("layers_block_type", plain.layers), &KINDS, |_| Kind::Mamba)?;
    let body = |kind: &Kind| match kind {
        Kind::Mamba => mamba(config).map(Body::Recurrent),
        Kind::Attention => plain.unrotated_attention(config).map(Body::Attention),
        Kind::Mlp => mlp(&plain, "intermediate_size").map(Body::Mlp),
        Kind::Experts => experts(&plain, config).map(Body::Experts),
    };
    let bodies: Vec<_> = kinds.iter().map(body).collect::<anyhow::Result<_>>()?;
    plain.in_blocks(|layer| vec![Block::new("norm", "mixer", bodies[layer].clone())])
}

fn mamba(config: &Value) -> anyhow::Result<Recurrent> {
    let [least, most] = optional::<[f64; 2]>(config, "time_step_limit")?.unwrap_or([0.0, f64::INFINITY]);
    ensure!(least <= most, "time_step_limit is the wrong way round");
    let (groups, heads) = (size(config, "n_groups", Some(8))?, size(config, "mamba_num_heads", Some(128))?);
    ensure!(heads.is_multiple_of(groups), "n_groups does not divide mamba_num_heads");
    Ok(Recurrent {
        kind: RecurrentKind::Mamba2 { step_limits: [least as f32, most as f32] },
        groups,
        heads,
        key_size: width(config, "ssm_state_size", Some(128))?,
        value_size: width(config, "mamba_head_dim", Some(64))?,
        taps: taps(config, "conv_kernel")?,
        convolution_bias: optional(config, "use_conv_bias")?.unwrap_or(true),
    })
}

fn mlp(plain: &Plain, key: &str) -> anyhow::Result<Mlp> {
    Ok(Mlp { activation: Activation::SquaredRelu, ..plain.mlp(key)? })
}

fn experts(plain: &Plain, config: &Value) -> anyhow::Result<Experts> {
    only(config, "n_shared_experts", 1)?;
    let expert =
        Mlp { hidden: width(config, "moe_latent_size", Some(plain.hidden))?, ..mlp(plain, "moe_intermediate_size")? };
    Ok(Experts {
        hidden: plain.hidden,
        shared: Some(SharedExpert {
            name: "shared_experts",
            mlp: mlp(plain, "moe_shared_expert_intermediate_size")?,
            gate: None,
        }),
        latent: (!config["moe_latent_size"].is_null()).then_some(["fc1_latent_proj", "fc2_latent_proj"]),
        ..experts_by_groups(config, expert, size(config, "n_routed_experts", Some(8))?)?
    })
}
