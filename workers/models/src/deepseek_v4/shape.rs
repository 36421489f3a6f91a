//! The sizes and options of DeepSeek-V4 or V4.1, from its config.json in DeepSeek's spelling or in transformers'.

use anyhow::{bail, ensure};
use bulkhead_ops::{Affinity, Choice, Encoding, ExpertGroups, Gating, MAX_STREAMS, Rotation, Routing};
use serde_json::{Value, json};

use super::engram;
use super::head::HeadShape;
use super::layers::{self, LayerKind};
use crate::config::{only, optional, required, size, width, with_defaults};
use crate::decoder::Exposed;
use crate::embedding_and_head::EmbeddingAndHeadShape;
use crate::experts::{Experts, SharedExpert};
use crate::mlp::{Activation, Mlp};
use crate::rope;

pub const KEYS: &str = "q_lora_rank o_groups o_lora_rank sliding_window index_n_heads index_head_dim index_topk \
    qk_rope_head_dim compress_rope_theta compress_ratios n_routed_experts n_shared_experts num_experts_per_tok \
    moe_intermediate_size scoring_func norm_topk_prob routed_scaling_factor swiglu_limit expert_dtype hc_mult \
    hc_sinkhorn_iters hc_eps router_jitter_noise n_mtp_layers";
pub const V4_KEYS: &str = "compress_rates compress_rate_csa compress_rate_hca num_hash_layers mlp_layer_types";
pub const V41_KEYS: &str =
    "kv_source_layer_ids index_source_layer_ids candidate_source_layer_id candidate_topk_blocks candidate_block_size";
const MAX_WINDOW: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V4,
    /// Its queries' heads have no norm, and each half of a layer reads the streams by the gates of the one before.
    V41,
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub version: Version,
    pub layers: Vec<LayerKind>,
    pub engram: Option<engram::Shape>,
    /// With one, it is a head that drafts.
    pub head: Option<HeadShape>,
    pub exposed: Option<Exposed>,
    pub embedding_and_head: EmbeddingAndHeadShape,
    pub hidden: usize,
    pub epsilon: f32,
    pub context: u32,

    pub heads: usize,
    pub head_size: usize,
    pub query_rank: usize,
    pub output_groups: usize,
    pub output_rank: usize,
    pub window: usize,
    pub index_heads: usize,
    pub index_size: usize,
    pub selected: usize,
    /// It is 0 if no layer makes a shortlist.
    pub shortlisted_blocks: usize,
    pub block_entries: usize,
    /// For layers with only a window, and for the others.
    pub rotations: [Rotation; 2],

    /// With no routing yet.
    pub experts: Experts,
    pub routed_total: f32,

    pub streams: usize,
    pub sinkhorn_rounds: usize,
    pub stream_epsilon: f32,
}

impl Shape {
    pub fn read(config: &Value, version: Version) -> anyhow::Result<Self> {
        let config = &with_defaults(config, if version == Version::V4 { flash() } else { json!({}) });
        let count = |key| size(config, key, None);
        let wide = |key| width(config, key, None);
        only(config, "num_key_value_heads", 1)?;
        only(config, "n_shared_experts", 1)?;
        only(config, "scoring_func", "sqrtsoftplus")?;
        only(config, "norm_topk_prob", true)?;
        let hidden = wide("hidden_size")?;
        let heads = count("num_attention_heads")?;
        let output_groups = count("o_groups")?;
        ensure!(heads.is_multiple_of(output_groups), "o_groups does not divide num_attention_heads");
        let streams = count("hc_mult")?;
        let window = count("sliding_window")?;
        ensure!(streams <= MAX_STREAMS, "hc_mult is {streams}, and the limit is {MAX_STREAMS}");
        ensure!(window <= MAX_WINDOW, "sliding_window is {window}, and the limit is {MAX_WINDOW}");
        let head_size = wide("head_dim")?;
        let index_size = wide("index_head_dim")?;
        let [(near, _), (far, context)] = rotations(config, head_size)?;
        ensure!(2 * far.frequencies.len() <= index_size, "qk_rope_head_dim is more than index_head_dim");
        let epsilon = required(config, "rms_norm_eps")?;
        let vocabulary = count("vocab_size")?;
        let activation = Activation::Gated(Gating { limit: required(config, "swiglu_limit")?, ..Gating::SILU });
        let mlp = Mlp { activation, names: Mlp::NUMBERED, ..Mlp::swiglu(hidden, wide("moe_intermediate_size")?) };
        let expert = Mlp { usual: expert_encoding(config)?, ..mlp };
        let selected = count("index_topk")?;
        let (shortlisted_blocks, block_entries) = shortlist(config, selected)?;
        Ok(Self {
            version,
            layers: if version == Version::V4 { layers::of_v4(config)? } else { layers::of_v41(config)? },
            engram: engram::Shape::read(config)?,
            head: None,
            exposed: None,
            embedding_and_head: EmbeddingAndHeadShape {
                head: (optional(config, "tie_word_embeddings")? != Some(true)).then_some("head.weight"),
                ..EmbeddingAndHeadShape::new(vocabulary, hidden, epsilon, ["embed.weight", "norm.weight"])
            },
            hidden,
            epsilon,
            context,
            heads,
            head_size,
            query_rank: wide("q_lora_rank")?,
            output_groups,
            output_rank: wide("o_lora_rank")?,
            window,
            index_heads: count("index_n_heads")?,
            index_size,
            selected,
            shortlisted_blocks,
            block_entries,
            rotations: [near, far],
            experts: Experts {
                tokens: vocabulary,
                shared: Some(SharedExpert { name: "shared_experts", mlp, gate: None }),
                ..Experts::new(expert, count("n_routed_experts")?, count("num_experts_per_tok")?)?
            },
            routed_total: required(config, "routed_scaling_factor")?,
            streams,
            sinkhorn_rounds: count("hc_sinkhorn_iters")?,
            stream_epsilon: required(config, "hc_eps")?,
        })
    }

    pub fn experts_of(&self, layer: usize) -> Experts {
        let choice = match self.layers[layer].routes_by_token {
            true => Choice::ByToken("gate.tid2eid"),
            false => Choice::Biased { biases: "gate.bias", groups: ExpertGroups::ONE },
        };
        let routing = Routing::Separate {
            affinity: Affinity::RootOfSoftplus,
            choice,
            weights_sum_to_one: true,
            factor: self.routed_total,
        };
        Experts { routing, ..self.experts.clone() }
    }

    pub fn ngram_table(&self, layer: usize) -> Option<&engram::Table> {
        self.engram.as_ref()?.table_of(layer)
    }

    /// Of a layer's hyper-connections.
    pub fn gates(&self) -> usize {
        (2 + self.streams) * self.streams
    }
}

/// What transformers takes for a key that is absent.
fn flash() -> Value {
    json!({
        "vocab_size": 129_280, "hidden_size": 4096, "num_hidden_layers": 43, "max_position_embeddings": 1 << 20,
        "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024,
        "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "rope_theta": 10_000, "compress_rope_theta": 160_000, "rms_norm_eps": 1e-6,
        "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "num_hash_layers": 3,
        "routed_scaling_factor": 1.5, "swiglu_limit": 10, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
    })
}

/// Its blocks, and the entries in each.
fn shortlist(config: &Value, selected: usize) -> anyhow::Result<(usize, usize)> {
    if layers::shortlisting_layer(config)?.is_none() {
        return Ok((0, 1));
    }
    let [blocks, entries] = ["candidate_topk_blocks", "candidate_block_size"].map(|key| size(config, key, None));
    let (blocks, entries) = (blocks?, entries?);
    ensure!((blocks - 1) * entries >= selected, "candidate_topk_blocks, less one, must hold index_topk entries");
    Ok((blocks, entries))
}

fn expert_encoding(config: &Value) -> anyhow::Result<Option<Encoding>> {
    let named =
        optional::<String>(&config["quantization_config"], "expert_dtype")?.or(optional(config, "expert_dtype")?);
    Ok(match named.as_deref() {
        None | Some("fp4") if config["quantization_config"]["quant_method"] == "fp8" => Some(Encoding::Fp4),
        None | Some("fp4" | "fp8") => None,
        Some(other) => bail!("its expert_dtype is {other:?}, and must be \"fp4\" or \"fp8\""),
    })
}

/// Only the layers with entries are scaled, and YaRN leaves their magnitude alone.
fn rotations(config: &Value, head_size: usize) -> anyhow::Result<[(Rotation, u32); 2]> {
    let given = &config[if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" }];
    let stated = optional::<f64>(config, "qk_rope_head_dim")?.map_or(0.125, |size| size / head_size as f64);
    let share = optional(config, "partial_rotary_factor")?.unwrap_or(stated);
    let [near, far] = if given["main"].is_object() && given["compress"].is_object() {
        ["main", "compress"].map(|key| with_defaults(&given[key], json!({"partial_rotary_factor": 1})))
    } else {
        let theta = |key| json!({"rope_theta": config[key], "partial_rotary_factor": share});
        let scaling = with_defaults(given, json!({"attention_factor": 1}));
        [theta("rope_theta"), with_defaults(&theta("compress_rope_theta"), scaling)]
    }
    .map(|mut own| {
        let turned = (head_size as f64 * required::<f64>(&own, "partial_rotary_factor")?) as usize;
        ensure!(
            (2..=head_size).contains(&turned) && turned.is_multiple_of(2),
            "qk_rope_head_dim must be even, and at most head_dim"
        );
        own["partial_rotary_factor"] = Value::Null;
        rope::rotation(&json!({"rope_parameters": own}), turned, size(config, "max_position_embeddings", None)?)
    });
    Ok([near?, far?])
}
