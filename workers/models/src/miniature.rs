//! A tiny model that takes the same main kernels as a real one, for a card to prove itself on.
//!
//! No size fills a tile. Each token goes to every expert, since a near tie between two may rightly go either way.

use serde_json::{Value, json};

use crate::Shard;
use crate::families::Shape;

pub fn config(real: &Shape, has_fp8: bool) -> Value {
    let mut config = match real {
        Shape::Decoder(real) => decoder(real.heads(Shard::ALONE).first().map_or(32, |heads| heads.size)),
        Shape::Encoder(real) => decoder(real.head_size),
        Shape::DeepSeekV4(real) => {
            json!({
                "model_type": "deepseek_v4", "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                "num_hidden_layers": 2, "hidden_size": 96, "vocab_size": 333, "num_hash_layers": 1, "expert_dtype": "fp4",
                "num_attention_heads": 2, "head_dim": real.head_size, "qk_rope_head_dim": 16, "sliding_window": 24,
                "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "compress_ratios": [128, 4],
                "index_n_heads": 18, "index_head_dim": 32, "index_topk": 68,
            })
        }
    };
    if has_fp8 {
        config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    }
    config
}

fn decoder(head_size: usize) -> Value {
    json!({
        "model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96,
        "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 32, "vocab_size": 333,
        "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": head_size,
    })
}
