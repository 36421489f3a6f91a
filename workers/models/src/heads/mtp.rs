//! The layer for multi-token prediction that some checkpoints carry. Only the first is used, for every draft token.

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::{Head, UNUSED};
use crate::decoder::join::{EMBEDDING_NORM, HIDDEN_NORM, JOIN, MODEL_NORM};
use crate::decoder::{self, Block, Body, Exposed, Join, Selection};
use crate::embedding_and_head::{EMBEDDING, HEAD};
use crate::families::Shape;

/// The head, and what each of the checkpoint's tensors is to it.
pub fn read(config: &Value, model: &decoder::Shape) -> anyhow::Result<(Head, impl Fn(&str) -> String + use<>)> {
    let family = config["model_type"].as_str().unwrap_or_default();
    // The stem of its own modules, their names, and the stem of its layer.
    let (stem, names, layer) = match family.trim_end_matches("_text") {
        "qwen3_5" | "qwen3_5_moe" => {
            ("mtp.".into(), ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], "mtp.layers.0.".into())
        }
        "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa" | "kimi_k2" | "kimi_k25" => {
            ensure!(!model.draft_layers.is_empty(), "its num_nextn_predict_layers is 0, so it has no such head");
            let stem = format!("model.layers.{}.", model.draft_layers.start);
            (stem.clone(), ["eh_proj", "enorm", "hnorm", "shared_head.norm"], stem)
        }
        _ => bail!("no head of {family} is supported"),
    };
    let stands_alone = |blocks: &&Vec<Block>| match &blocks[0].body {
        Body::Latent(latent) => !matches!(latent.selection, Selection::Earlier { .. }),
        body => matches!(body, Body::Attention(_)),
    };
    let mut blocks = model.layers.iter().rfind(stands_alone).context("it has no layer with attention")?.clone();
    blocks[1] = model.layers[model.layers.len() - 1][1].clone();
    let shape = decoder::Shape { layers: vec![blocks], draft_layers: 0..0, join: Some(Join::Mtp), ..model.clone() };

    let own = names.into_iter().zip([JOIN, EMBEDDING_NORM, HIDDEN_NORM, "norm"]);
    let mut renamed = Vec::from_iter(own.map(|(old, new)| (format!("{stem}{old}."), format!("model.{new}."))));
    renamed
        .extend(["embed_tokens.", "shared_head.head."].map(|copy| (format!("{stem}{copy}"), UNUSED.to_owned() + copy)));
    renamed.extend([(layer, "model.layers.0.".into()), ("model.norm.".into(), format!("model.{MODEL_NORM}."))]);
    renamed.extend([EMBEDDING, HEAD].map(|name| [name.trim_end_matches("weight"); 2].map(String::from).into()));
    let rename = move |name: &str| {
        let found = renamed.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)));
        found.unwrap_or_else(|| format!("{UNUSED}{name}"))
    };
    Ok((Head { shape: Shape::Decoder(shape), exposed: Exposed::Final }, rename))
}
