//! Llama is the plain decoder.

use serde_json::{Value, json};

use crate::config::with_defaults;
use crate::decoder::{Body, Plain, Shape, layer_types};

pub fn shape(config: &Value) -> anyhow::Result<Shape> {
    let config = &with_defaults(config, json!({"max_position_embeddings": 2048}));
    let mut plain = Plain::read(config)?;
    layer_types(config, ("layer_types", 0), &[("full_attention", ())], |_| ())?;
    let (attention, mlp) = (plain.attention()?, plain.mlp("intermediate_size")?);
    plain.in_pairs(|_| (Body::Attention(attention.clone()), Body::Mlp(mlp)))
}
