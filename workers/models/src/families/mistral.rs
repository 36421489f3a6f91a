//! Mistral is Llama with a sliding window, which Ministral has in only some layers. Mixtral adds experts.

use serde_json::{Value, json};

use crate::config::{size, with_defaults};
use crate::decoder::{Attention, Block, Body, Plain, Shape};
use crate::experts::Experts;
use crate::mlp::Mlp;

pub const EXPERT_KEYS: &str = "num_local_experts num_experts_per_tok router_jitter_noise";

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let defaults = json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096});
    let config = &with_defaults(config, defaults);
    let mut plain = Plain::read(config)?;
    let (attention, mlp) = (plain.attention()?, plain.mlp("intermediate_size")?);
    let (window, slides) = (plain.window()?, plain.sliding_layers(|_| true)?);
    let attention = |layer: usize| Attention { window: window.filter(|_| slides[layer]), ..attention.clone() };
    plain.in_pairs(|layer| (Body::Attention(attention(layer)), Body::Mlp(mlp)))
}

pub fn mixtral(config: &Value) -> anyhow::Result<Shape> {
    let config = &with_defaults(config, json!({"sliding_window": null, "rope_theta": 1e6, "rms_norm_eps": 1e-5}));
    let experts = experts(config, 8, 2)?;
    Ok(with_experts(shape(config)?, &experts))
}

/// With so many, and so many for each token, unless the config says otherwise.
pub(super) fn experts(config: &Value, count: usize, chosen: usize) -> anyhow::Result<Experts> {
    let expert = Mlp {
        names: Mlp::NUMBERED,
        ..Mlp::swiglu(size(config, "hidden_size", None)?, size(config, "intermediate_size", None)?)
    };
    Experts::new(
        expert,
        size(config, "num_local_experts", Some(count))?,
        size(config, "num_experts_per_tok", Some(chosen))?,
    )
}

pub(super) fn with_experts(mut shape: Shape, experts: &Experts) -> Shape {
    for layer in &mut shape.layers {
        layer[1] = Block::new(layer[1].norm, "block_sparse_moe", Body::Experts(experts.clone()));
    }
    shape
}
