//! The head that a checkpoint of DeepSeek-V4 or V4.1 has under `mtp`.

use anyhow::{Context, ensure};
use bulkhead_core::scheduler::MAX_DRAFT_TOKENS;
use serde_json::Value;

use super::{Head, UNUSED};
use crate::config::{optional, required, size, width};
use crate::decoder::Exposed;
use crate::deepseek_v4::{DSpark, DraftBlock, HeadShape, LayerKind, Shape, Version};
use crate::experts::Experts;
use crate::families;

/// V4's config.json does not say so.
const USUAL_DSPARK_LAYERS: usize = 3;

pub fn read(config: &Value, model: &Shape) -> anyhow::Result<Head> {
    let mut shape = Shape { engram: None, exposed: None, ..model.clone() };
    let (hidden, vocabulary) = (model.hidden, model.embedding_and_head.vocabulary);
    let (layers, exposed, dspark) = match optional::<usize>(config, "dspark_block_size")?.filter(|it| *it > 0) {
        None if model.version == Version::V4 => (1, Exposed::Final, None),
        None => anyhow::bail!("its dspark_block_size is 0, so it has no such head"),
        Some(tokens) => {
            ensure!(
                tokens <= MAX_DRAFT_TOKENS as usize,
                "dspark_block_size is {tokens}, and the limit is {MAX_DRAFT_TOKENS}"
            );
            let filler = required(config, "dspark_noise_token_id")?;
            ensure!((filler as usize) < vocabulary, "dspark_noise_token_id is not below vocab_size");
            let listed: Vec<usize> = required(config, "dspark_target_layer_ids")?;
            let are_layers = !listed.is_empty() && listed.iter().all(|layer| *layer < model.layers.len());
            ensure!(are_layers, "dspark_target_layer_ids must list some of the model's layers");
            // V4 reads what those layers make, and V4.1 what they are given.
            let (key, shift) =
                if model.version == Version::V4 { ("n_mtp_layers", 1) } else { ("num_nextn_predict_layers", 0) };
            let own = |key, usual| anyhow::Ok(optional(config, key)?.filter(|it| *it > 0).unwrap_or(usual));
            let Experts { expert, count, chosen, tokens: by_token, shared, .. } = model.experts;
            let experts = Experts::new(
                expert,
                own("dspark_n_routed_experts", count)?,
                own("dspark_num_experts_per_tok", chosen)?,
            )
            .context("dspark_num_experts_per_tok does not fit dspark_n_routed_experts")?;
            shape.experts = Experts { tokens: by_token, shared, ..experts };
            let markov_rank = width(config, "dspark_markov_rank", None)?;
            let before = Exposed::Before(listed.into_iter().map(|layer| layer + shift).collect());
            let layers = size(config, key, Some(USUAL_DSPARK_LAYERS))?.min(model.layers.len());
            (layers, before, Some(DSpark { block: DraftBlock { tokens, filler }, markov_rank }))
        }
    };
    let parts = if let Exposed::Before(layers) = &exposed { layers.len() } else { model.streams };
    shape.layers = vec![LayerKind { reach: None, routes_by_token: false }; layers];
    shape.head = Some(HeadShape { hidden, vocabulary, parts, dspark });
    Ok(Head { shape: families::Shape::DeepSeekV4(shape.into()), exposed })
}

pub fn rename(name: &str) -> String {
    const OWN: [&str; 6] = ["enorm", "hnorm", "e_proj", "h_proj", "main_proj", "main_norm"];
    let unused = || format!("{UNUSED}{name}");
    let Some((layer, rest)) = name.strip_prefix("mtp.").and_then(|rest| rest.split_once('.')) else {
        return if ["embed.weight", "head.weight"].contains(&name) { name.into() } else { unused() };
    };
    match rest.split_once('.').unwrap_or((rest, "")) {
        (module, _) if OWN.contains(&module) => format!("join.{rest}"),
        (module, _) if module == "norm" || module.starts_with("hc_head_") => rest.into(),
        ("markov_head", "markov_w1.weight" | "embed.weight") => "join.markov_embed.weight".into(),
        ("markov_head", "markov_w2.weight" | "head.weight") => "join.markov_head.weight".into(),
        ("confidence_head" | "emb" | "embed" | "head", _) => unused(),
        _ => format!("layers.{layer}.{rest}"),
    }
}
