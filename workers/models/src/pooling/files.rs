//! Reads the files of sentence-transformers. Where a checkpoint has none, it pools as that library would.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Layer, Mode, Pooling};
use crate::checkpoint::WEIGHTS_FILE;
use crate::config::{only, optional, read_json, required, size};
use crate::embedding_and_head::{EMBEDDING, HEAD};

pub const MODULES_FILE: &str = "modules.json";
const INPUT_FILE: &str = "sentence_bert_config.json";
const SETTINGS_FILE: &str = "config_sentence_transformers.json";
/// Older files have a flag for each, and the results go in this order.
const MODE_FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrtLenTokens),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::LastToken),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn kind(&self) -> &str {
        class_name(&self.class)
    }
}

fn class_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

fn modules(folder: &Path) -> anyhow::Result<Vec<Module>> {
    let modules: Option<Vec<Module>> =
        serde_json::from_value(read_if_there(&folder.join(MODULES_FILE))?).context("modules.json is not valid")?;
    for module @ Module { path, .. } in modules.iter().flatten() {
        let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(is_plain, "modules.json names {path:?}, which is not a folder beside it");
        ensure!(module.kind() != "Transformer" || path.is_empty(), "modules.json has the model in {path}; serve that");
    }
    Ok(modules.unwrap_or_default())
}

/// The files that modules.json leads to. Some may not exist.
pub fn module_files(folder: &Path) -> anyhow::Result<Vec<String>> {
    let of = |module: &Module| {
        let inside = |file: &str| format!("{}/{file}", module.path);
        match module.kind() {
            "Transformer" => vec![INPUT_FILE.into(), SETTINGS_FILE.into()],
            "Dense" => vec![inside("config.json"), inside(WEIGHTS_FILE)],
            "Pooling" | "LogitScore" => vec![inside("config.json")],
            _ => Vec::new(),
        }
    };
    Ok(modules(folder)?.iter().flat_map(of).collect())
}

fn read_if_there(path: &Path) -> anyhow::Result<Value> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}

pub fn read(folder: &Path, config: &Value, is_encoder: bool) -> anyhow::Result<Option<Pooling>> {
    let modules = modules(folder)?;
    let is_classifier = config["architectures"][0].as_str().is_some_and(|it| it.ends_with("SequenceClassification"));
    if modules.is_empty() && !is_encoder && !is_classifier {
        return Ok(None);
    }
    let settings = read_if_there(&folder.join(SETTINGS_FILE))?;
    let mut pooling = inputs(folder, config, &settings).with_context(|| format!("cannot use {INPUT_FILE}"))?;
    pooling.has_segments &= is_encoder;
    for module in &modules {
        add_module(&mut pooling, module, folder, config)
            .with_context(|| format!("cannot use the module {} in {:?}", module.class, module.path))?;
    }
    if pooling.modes.is_empty() && is_classifier {
        add_classifier(&mut pooling, config, is_encoder)?;
    } else if pooling.modes.is_empty() {
        ensure!(modules.is_empty(), "modules.json has no Pooling");
        pooling.modes.push(Mode::Mean);
    }
    pooling.is_reranker |= settings["model_type"] == "CrossEncoder";
    if pooling.is_reranker {
        ensure!(pooling.dimensions() == 1, "it has {} labels, and a reranker has one score", pooling.dimensions());
        let older =
            [&config["sentence_transformers"]["activation_fn"], &config["sbert_ce_default_activation_function"]];
        let named = [&settings["activation_fn"]].into_iter().chain(older).find_map(Value::as_str);
        pooling.layers.extend(activation(named.unwrap_or("Sigmoid"))?);
    }
    Ok(Some(pooling))
}

/// With no modes or layers yet.
fn inputs(folder: &Path, config: &Value, settings: &Value) -> anyhow::Result<Pooling> {
    let input = read_if_there(&folder.join(INPUT_FILE))?;
    let tokenizer = read_if_there(&folder.join("tokenizer_config.json"))?;
    let mut processing: BTreeMap<String, Map<String, Value>> =
        optional(&input, "processing_kwargs")?.unwrap_or_default();
    let variables = processing.remove("chat_template").unwrap_or_default();
    ensure!(processing.values().all(Map::is_empty), "it has processing_kwargs that are not supported");
    let limit = [&input["max_seq_length"], &tokenizer["model_max_length"]].into_iter().find_map(Value::as_u64);
    let prompts: BTreeMap<String, Option<String>> = optional(settings, "prompts")?.unwrap_or_default();
    let told = tokenizer["model_input_names"].as_array();
    Ok(Pooling {
        is_reranker: false,
        modes: Vec::new(),
        width: size(config, "hidden_size", None)?,
        layers: Vec::new(),
        max_tokens: limit.and_then(|most| most.try_into().ok()).filter(|most| *most > 0),
        lowercases: input["do_lower_case"] == true,
        has_segments: config["type_vocab_size"] != 1 && told.is_none_or(|told| told.contains(&json!("token_type_ids"))),
        prompts: prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default())).collect(),
        default_prompt: optional(settings, "default_prompt_name")?,
        template_variables: input["modality_config"].get("message").map(|_| variables),
    })
}

fn add_module(pooling: &mut Pooling, module: &Module, folder: &Path, config: &Value) -> anyhow::Result<()> {
    let own = || read_json(&folder.join(&module.path).join("config.json"));
    match module.kind() {
        "Transformer" | "Dropout" => {}
        "Pooling" if pooling.modes.is_empty() => {
            let own = own()?;
            let has_prompts = pooling.prompts.values().any(|prompt| !prompt.is_empty());
            ensure!(own["include_prompt"] != false || !has_prompts, "include_prompt = false is not supported");
            pooling.modes = match &own["pooling_mode"] {
                Value::Null => MODE_FLAGS.iter().filter(|(flag, _)| own[flag] == true).map(|it| it.1).collect(),
                Value::Array(_) => required(&own, "pooling_mode")?,
                _ => vec![required(&own, "pooling_mode")?],
            };
            pooling.modes.extend(pooling.modes.is_empty().then_some(Mode::Mean));
        }
        "Dense" if !pooling.modes.is_empty() => {
            let own = own()?;
            only(&own, "use_residual", false)?;
            let name = format!("{}/linear", module.path);
            add_linear(pooling, &name, size(&own, "out_features", None)?, own["bias"] != false);
            pooling.layers.extend(activation(own["activation_function"].as_str().unwrap_or("Tanh"))?);
        }
        "Normalize" if !pooling.modes.is_empty() => pooling.layers.push(Layer::Normalize),
        "LogitScore" if pooling.modes.is_empty() => {
            let own = own()?;
            let shape = [size(config, "vocab_size", None)?, pooling.width];
            let (yes, no) = (required(&own, "true_token_id")?, optional(&own, "false_token_id")?);
            ensure!(no.unwrap_or(0).max(yes) < shape[0], "its tokens are outside the vocabulary");
            let table = if config["tie_word_embeddings"] == true { EMBEDDING } else { HEAD }.into();
            pooling.modes.push(Mode::LastToken);
            pooling.layers.push(Layer::Logit { table, shape, yes, no });
            pooling.is_reranker = true;
        }
        _ => bail!("a Transformer must be followed by a LogitScore, or by one Pooling and any Dense and Normalize"),
    }
    Ok(())
}

/// The head that transformers gives each family.
fn add_classifier(pooling: &mut Pooling, config: &Value, is_encoder: bool) -> anyhow::Result<()> {
    let labels = size(config, "num_labels", Some(config["id2label"].as_object().map_or(2, Map::len)))?;
    pooling.is_reranker = true;
    pooling.modes.push(if is_encoder { Mode::Cls } else { Mode::LastToken });
    if is_encoder {
        let is_bert = config["model_type"] == "bert";
        add_linear(pooling, if is_bert { "pooler.dense" } else { "classifier.dense" }, pooling.width, true);
        pooling.layers.push(Layer::Tanh);
        add_linear(pooling, if is_bert { "classifier" } else { "classifier.out_proj" }, labels, true);
    } else {
        add_linear(pooling, "score", labels, false);
    }
    Ok(())
}

fn add_linear(pooling: &mut Pooling, name: &str, outputs: usize, has_bias: bool) {
    pooling.layers.push(Layer::Linear { name: name.into(), outputs, inputs: pooling.dimensions(), has_bias });
}

fn activation(class: &str) -> anyhow::Result<Option<Layer>> {
    Ok(match class_name(class) {
        "Identity" => None,
        "Tanh" => Some(Layer::Tanh),
        "Sigmoid" => Some(Layer::Sigmoid),
        _ => bail!("the activation {class:?} is not supported"),
    })
}
