//! EAGLE-3, as SpecForge or the speculators library saves it.

use anyhow::{Context, ensure};
use serde_json::Value;

use super::{Head, UNUSED};
use crate::config::{only, optional, size};
use crate::decoder::join::{HIDDEN_NORM, JOIN};
use crate::decoder::{self, Exposed, Join, usual_name};
use crate::families::{Shape, shape_of};
use crate::known_keys;
use crate::ranges;

const KEYS: &str = "draft_vocab_size target_hidden_size norm_before_residual eagle_aux_hidden_state_layer_ids \
    eagle_config transformer_layer_config speculators_config speculators_model_type has_no_defaults_at_init \
    embed_requires_grad bias max_window_layers";
/// Later kinds of head have these.
const OFF: [&str; 4] = ["norm_before_fc", "fc_norm", "norm_output", "bias"];

/// `given` is the head's config.json.
pub fn read(given: &Value, model: &decoder::Shape) -> anyhow::Result<Head> {
    ensure!(is_one(given), "it is not an EAGLE-3 head");
    let mut all = given.clone();
    for table in ["transformer_layer_config", "eagle_config"] {
        given[table].as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
    }
    ranges::check(&all)?;
    OFF.into_iter().try_for_each(|key| only(&all, key, false))?;
    only(&all, "use_aux_hidden_state", true)?;
    only(&all, "num_hidden_layers", 1)?;
    let mut layer = all.clone();
    let is_own = |key: &str| known_keys::lists(KEYS, key) || OFF.contains(&key) || key == "use_aux_hidden_state";
    layer.as_object_mut().context("it is not a table")?.retain(|key, _| !is_own(key));
    layer["model_type"] = "llama".into();
    layer["tie_word_embeddings"] = false.into();
    let Shape::Decoder(mut shape) = shape_of(&layer)? else { unreachable!("Llama is a decoder") };

    let (ends, layers) = (&mut shape.embedding_and_head, model.layers.len());
    let (hidden, vocabulary) = (model.embedding_and_head.hidden, model.embedding_and_head.vocabulary);
    let expected = (size(&all, "target_hidden_size", Some(ends.hidden))?, ends.vocabulary);
    ensure!(
        expected == (hidden, vocabulary),
        "it is for a model whose hidden_size and vocab_size are {expected:?}, and this one's are {:?}",
        (hidden, vocabulary)
    );
    ends.draft_vocabulary = Some(size(&all, "draft_vocab_size", Some(vocabulary))?).filter(|it| *it != vocabulary);
    let usual = || vec![2, layers / 2, layers.saturating_sub(3)];
    let before: Vec<usize> = optional(&all, "eagle_aux_hidden_state_layer_ids")?.unwrap_or_else(usual);
    ensure!(
        !before.is_empty() && before.iter().all(|layer| *layer < layers),
        "it reads the states before the layers {before:?}, and the model has {layers} layers"
    );
    let has_normed_residual = optional(&all, "norm_before_residual")?.unwrap_or(false);
    shape.join = Some(Join::Eagle3 { width: before.len() * hidden, has_normed_residual });
    shape.context = model.context;
    Ok(Head { shape: Shape::Decoder(shape), exposed: Exposed::Before(before) })
}

pub fn rename(name: &str) -> String {
    let name = usual_name(&name.trim_start_matches("model.").replace("midlayer.", "layers.0."));
    match name.split_once('.') {
        Some(("fc", rest)) => format!("model.{JOIN}.{rest}"),
        _ if name == "t2d" => format!("{UNUSED}{name}"),
        _ => name.replace("layers.0.hidden_norm", HIDDEN_NORM),
    }
}

pub fn is_one(config: &Value) -> bool {
    let says_so = |key: &&str| config[key].to_string().to_lowercase().contains("eagle3");
    ["architectures", "speculators_model_type"].iter().any(says_so) || !config["draft_vocab_size"].is_null()
}
