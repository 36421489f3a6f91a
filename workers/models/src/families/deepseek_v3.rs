//! DeepSeek-V3 and Kimi K2: latent attention, and experts that are chosen by groups, with a shared one. DeepSeek-V3.2
//! and GLM-5 add an indexer, which some of GLM's layers share.

use anyhow::ensure;
use bulkhead_ops::{Affinity, Choice, ExpertGroups, Routing};
use serde_json::{Value, json};

use crate::config::{layers, only, optional, required, size, width, with_defaults};
use crate::decoder::{Body, Indexer, Latent, Plain, Selection, Shape, layer_types};
use crate::experts::{Experts, SharedExpert};
use crate::mlp::Mlp;
use crate::rope;

pub const KEYS: &str = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim rope_interleave \
    first_k_dense_replace moe_layer_freq mlp_layer_types moe_intermediate_size n_shared_experts scoring_func seq_aux \
    num_experts moe_router_dtype num_mtp_layers";
pub const ROUTING_KEYS: &str =
    "n_routed_experts num_experts_per_tok n_group topk_group norm_topk_prob routed_scaling_factor";
pub const INDEXER_KEYS: &str = "index_head_dim index_n_heads index_topk";
pub const GLM_KEYS: &str = "indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset \
    indexer_rope_interleave index_share_for_mtp_iteration";

pub fn v3(config: &Value) -> anyhow::Result<Shape> {
    let config = &with_defaults(config, defaults());
    layer_types(config, ("layer_types", 0), &[("full_attention", ())], |_| ())?;
    shape(config, &vec![Selection::All; layers(config)?])
}

pub fn v32(config: &Value) -> anyhow::Result<Shape> {
    let config = &with_defaults(config, defaults());
    shape(config, &vec![Selection::Indexer(indexer(config, 64, false)?); layers(config)?])
}

pub fn glm(config: &Value) -> anyhow::Result<Shape> {
    let own = json!({"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5});
    let mut config = with_defaults(config, with_defaults(&own, defaults()));
    if config["indexer_types"].is_null() {
        let pattern = config["index_topk_pattern"].clone();
        config["indexer_types"] = pattern.as_str().map(|it| it.chars().map(String::from).collect()).unwrap_or(pattern);
    }
    let config = &config;
    let indexer = indexer(config, 32, optional(config, "indexer_rope_interleave")?.unwrap_or(true))?;
    let [own, earlier] = [Selection::Indexer(indexer), Selection::Earlier { most: indexer.most }];
    let interval = optional::<usize>(config, "index_topk_freq")?.unwrap_or(1).max(1);
    let offset = optional(config, "index_skip_topk_offset")?.unwrap_or(2);
    let by_default =
        |layer: usize| if (layer + 1).saturating_sub(offset).is_multiple_of(interval) { own } else { earlier };
    let known = [("full", own), ("F", own), ("shared", earlier), ("S", earlier)];
    let selections = layer_types(config, ("indexer_types", layers(config)?), &known, by_default)?;
    ensure!(selections[0] == own, "its first layer shares an indexer, and none comes before it");
    shape(config, &selections)
}

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3, "moe_intermediate_size": 2048,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5,
    })
}

fn indexer(config: &Value, usual_heads: usize, is_interleaved: bool) -> anyhow::Result<Indexer> {
    layer_types(
        config,
        ("layer_types", 0),
        &[("deepseek_sparse_attention", ()), ("indexed_attention", ()), ("full_attention", ())],
        |_| (),
    )?;
    ensure!(!config["q_lora_rank"].is_null(), "an indexer needs a q_lora_rank");
    let size_of_key = width(config, "index_head_dim", Some(128))?;
    ensure!(size(config, "qk_rope_head_dim", None)? <= size_of_key, "qk_rope_head_dim is more than index_head_dim");
    let heads = size(config, "index_n_heads", Some(usual_heads))?;
    Ok(Indexer { heads, size: size_of_key, most: size(config, "index_topk", Some(2048))?, is_interleaved })
}

fn shape(config: &Value, selections: &[Selection]) -> anyhow::Result<Shape> {
    only(config, "scoring_func", "sigmoid")?;
    only(config, "moe_layer_freq", 1)?;
    let mut plain = Plain::read(config)?;
    only(config, "num_key_value_heads", plain.query_heads)?;
    let [plain_size, rotated_size] =
        [width(config, "qk_nope_head_dim", None)?, width(config, "qk_rope_head_dim", None)?];
    let latent = Latent {
        query_rank: (!config["q_lora_rank"].is_null()).then(|| width(config, "q_lora_rank", None)).transpose()?,
        rank: width(config, "kv_lora_rank", None)?,
        plain_size,
        rotated_size,
        value_size: width(config, "v_head_dim", None)?,
        rotation: plain.rotation(config, rotated_size)?,
        is_interleaved: optional(config, "rope_interleave")?.unwrap_or(true),
        score_divisor: (((plain_size + rotated_size) as f64).sqrt() / rope::score_magnitude(config)?.powi(2)) as f32,
        selection: Selection::All,
    };

    let expert = plain.mlp("moe_intermediate_size")?;
    let shared = match optional::<u8>(config, "n_shared_experts")?.map_or(0, usize::from) {
        0 => None,
        count => Some(SharedExpert {
            name: "shared_experts",
            mlp: Mlp { intermediate: count * expert.intermediate, ..expert },
            gate: None,
        }),
    };
    let count = size(config, "num_experts", Some(size(config, "n_routed_experts", None)?))?;
    let experts = Experts { shared, ..experts_by_groups(config, expert, count)? };
    let first_sparse: usize = required(config, "first_k_dense_replace")?;
    let known = [("sparse", true), ("dense", false)];
    let is_sparse = layer_types(config, ("mlp_layer_types", plain.layers), &known, |layer| layer >= first_sparse)?;
    let mlp = plain.mlp("intermediate_size")?;
    plain.in_pairs(|layer| {
        let feed_forward = if is_sparse[layer] { Body::Experts(experts.clone()) } else { Body::Mlp(mlp) };
        (Body::Latent(Latent { selection: selections[layer], ..latent.clone() }), feed_forward)
    })
}

/// By the keys of [`ROUTING_KEYS`].
pub(super) fn experts_by_groups(config: &Value, expert: Mlp, count: usize) -> anyhow::Result<Experts> {
    let chosen = size(config, "num_experts_per_tok", None)?;
    let groups =
        ExpertGroups { count: size(config, "n_group", Some(1))?, chosen: size(config, "topk_group", Some(1))? };
    let each = count / groups.count;
    ensure!(groups.count <= ExpertGroups::MAX, "n_group is {}, and the limit is {}", groups.count, ExpertGroups::MAX);
    ensure!(
        count.is_multiple_of(groups.count) && each >= 2,
        "n_group does not divide the experts into groups of two or more"
    );
    ensure!(
        groups.chosen <= groups.count && chosen <= groups.chosen * each,
        "topk_group does not fit n_group and num_experts_per_tok"
    );
    let routing = Routing::Separate {
        affinity: Affinity::Sigmoid,
        choice: Choice::Biased { biases: "gate.e_score_correction_bias", groups },
        weights_sum_to_one: optional(config, "norm_topk_prob")?.unwrap_or(true),
        factor: optional(config, "routed_scaling_factor")?.unwrap_or(1.0),
    };
    Ok(Experts { routing, ..Experts::new(expert, count, chosen)? })
}
