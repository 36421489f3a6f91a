//! Gemma 4: windows with a few global layers whose heads are larger, norms on both sides of each block, and perhaps
//! experts beside the MLP.

use anyhow::ensure;
use bulkhead_ops::{Gating, HeadNorms};
use serde_json::{Value, json};

use crate::config::{only, optional, size, with_defaults};
use crate::decoder::{Attention, Block, Body, MlpBesideExperts, Plain, Shape};
use crate::experts::Experts;
use crate::known_keys;
use crate::mlp::{Activation, Mlp};

pub const KEYS: &str = "sliding_window attention_k_eq_v global_head_dim num_global_key_value_heads per_layer_config \
    hidden_activation final_logit_softcapping enable_moe_block num_experts top_k_experts moe_intermediate_size \
    expert_intermediate_size hidden_size_per_layer_input vocab_size_per_layer_input num_kv_shared_layers \
    use_double_wide_mlp use_bidirectional_attention";

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let rope = json!({
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    });
    let defaults = json!({
        "max_position_embeddings": 131_072, "head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4,
        "sliding_window": 512, "tie_word_embeddings": true, "hidden_size_per_layer_input": 256, "rope_parameters": rope,
        "moe_intermediate_size": config["expert_intermediate_size"],
    });
    let config = &with_defaults(config, defaults);
    only(config, "hidden_activation", "gelu_pytorch_tanh")?;
    only(config, "hidden_size_per_layer_input", 0)?;
    only(config, "num_kv_shared_layers", 0)?;
    only(config, "use_bidirectional_attention", "vision")?;
    let mut plain = Plain::read(config)?;
    let mut slides = plain.sliding_layers(|layer| !(layer + 1).is_multiple_of(6))?;
    slides[plain.layers - 1] = false;

    let values_are_keys = optional(config, "attention_k_eq_v")?.unwrap_or(false);
    let mut attention = |sizes: &Value, kind: &str| {
        let own = plain.unrotated_attention(sizes)?;
        let rotation = plain.rotation(&json!({"rope_parameters": config["rope_parameters"][kind]}), own.head_size)?;
        anyhow::Ok(Attention { rotation, norms: HeadNorms::EachHead { values_too: true }, scales_scores: false, ..own })
    };
    let global =
        Attention { values_are_keys, ..attention(&global_sizes(config, &slides, values_are_keys)?, "full_attention")? };
    let local = attention(config, "sliding_attention")?;
    let local = Attention {
        window: plain.window()?,
        sees_whole_images: !config["use_bidirectional_attention"].is_null(),
        ..local
    };

    let gelu = |key| plain.mlp(key).map(|mlp| Mlp { activation: Activation::Gated(Gating::GELU), ..mlp });
    let mlp = gelu("intermediate_size")?;
    let mut feed_forward = Block::new("pre_feedforward_layernorm", "mlp", Body::Mlp(mlp));
    if optional(config, "enable_moe_block")? == Some(true) {
        let experts = Experts::new(
            gelu("moe_intermediate_size")?,
            size(config, "num_experts", None)?,
            size(config, "top_k_experts", None)?,
        )?;
        let experts = Experts { router: "router.proj", factors: Some("router.per_expert_scale"), ..experts };
        feed_forward =
            Block { module: None, body: Body::MlpBesideExperts(MlpBesideExperts { mlp, experts }), ..feed_forward };
    }
    let mut shape = plain.in_blocks(|layer| {
        let attention = Body::Attention(if slides[layer] { &local } else { &global }.clone());
        vec![
            Block {
                post_norm: Some("post_attention_layernorm"),
                ..Block::new("input_layernorm", "self_attn", attention)
            },
            Block {
                post_norm: Some("post_feedforward_layernorm"),
                scalar: Some("layer_scalar"),
                ..feed_forward.clone()
            },
        ]
    })?;
    shape.embedding_and_head.embedding_scale = (plain.hidden as f32).sqrt();
    shape.embedding_and_head.logit_cap = optional(config, "final_logit_softcapping")?;
    ensure!(shape.embedding_and_head.logit_cap.is_none_or(|cap| cap > 0.0), "final_logit_softcapping must be positive");
    Ok(shape)
}

/// Newer files list them for each global layer.
fn global_sizes(config: &Value, slides: &[bool], values_are_keys: bool) -> anyhow::Result<Value> {
    let mut sizes = json!({"head_dim": config["head_dim"], "num_key_value_heads": config["num_key_value_heads"]});
    let Some(listed) = config["per_layer_config"].as_object() else {
        sizes["head_dim"] = config["global_head_dim"].clone();
        if values_are_keys && !config["num_global_key_value_heads"].is_null() {
            sizes["num_key_value_heads"] = config["num_global_key_value_heads"].clone();
        }
        return Ok(sizes);
    };
    let of_layer = |layer| listed.iter().find(|(key, _)| key.parse() == Ok(layer)).map_or(&Value::Null, |(_, own)| own);
    let own = of_layer(slides.len() - 1);
    let is_regular =
        slides.iter().enumerate().all(|(layer, slides)| of_layer(layer) == if *slides { &Value::Null } else { own });
    ensure!(is_regular, "per_layer_config must say the same of every global layer, and nothing of the others");
    known_keys::check_table(own, "per_layer_config", "head_dim num_key_value_heads")?;
    Ok(with_defaults(own, sizes))
}
