//! Finds a model's folder, and reads what the router needs from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bulkhead_gateway::{Language, LanguageFiles};
use bulkhead_models::{
    DrafterSource, ModelConfig, Pooling, TIKTOKEN_FILE, Weights, built_in_chat_template, read_json, tokenizer_files,
};
use serde_json::Value;

use bulkhead_config::{self as config, Speculation, folders, text_file};

pub enum Source<'a> {
    Folder(PathBuf),
    Hub(bulkhead_hub::Model<'a>),
}

pub fn source(model: &config::Model) -> anyhow::Result<Source<'_>> {
    match folders::resolve(&model.base, &model.path) {
        folder if folder.is_dir() && model.revision.is_some() => {
            bail!("model.revision is for a model on the hub, and {} is a folder", folder.display())
        }
        folder if folder.is_dir() => Ok(Source::Folder(folder)),
        file if file.exists() => {
            bail!("the model {} is a file; give the folder that has its config.json", file.display())
        }
        folder if model.weights == Weights::Random => {
            bail!("there is no folder {}, and random weights need one with a config.json", folder.display())
        }
        _ if bulkhead_hub::is_id(&model.path) => Ok(Source::Hub(bulkhead_hub::Model {
            id: &model.path,
            revision: model.revision.as_deref().unwrap_or("main"),
            is_head: false,
        })),
        folder => {
            bail!("there is no folder {}, and {:?} is not a hub id such as owner/name", folder.display(), model.path)
        }
    }
}

/// Where the weights of an update are, if there has been one.
pub fn update_source(model: &config::Model) -> anyhow::Result<Option<Source<'_>>> {
    model.update.as_ref().map(|update| folder_or_hub("model_path", &model.base, &update.path, false)).transpose()
}

pub fn folder_or_hub<'a>(key: &str, base: &Path, path: &'a str, is_head: bool) -> anyhow::Result<Source<'a>> {
    let folder = folders::resolve(base, path);
    if folder.is_dir() {
        return Ok(Source::Folder(folder));
    }
    ensure!(bulkhead_hub::is_id(path), "{key} is neither a folder ({}) nor a hub id", folder.display());
    Ok(Source::Hub(bulkhead_hub::Model { id: path, revision: "main", is_head }))
}

/// Where `model.draft_path` is.
fn draft_source(model: &config::Model) -> anyhow::Result<Option<Source<'_>>> {
    let is_head = model.speculation == Some(Speculation::Eagle3);
    model.draft_path.as_ref().map(|path| folder_or_hub("model.draft_path", &model.base, path, is_head)).transpose()
}

/// `get` gives the folder of one that is on the hub. It is `None` if no rank drafts, or if `get` gives none.
pub fn drafter_source(
    model: &config::Model,
    get: impl FnOnce(bulkhead_hub::Model) -> anyhow::Result<Option<PathBuf>>,
) -> anyhow::Result<Option<DrafterSource>> {
    let folder = match draft_source(model)? {
        None => None,
        Some(Source::Folder(folder)) => Some(folder),
        Some(Source::Hub(on_hub)) => get(on_hub).context("model.draft_path")?,
    };
    Ok(match model.speculation {
        None | Some(Speculation::Ngram) => None,
        Some(Speculation::Mtp) => Some(DrafterSource::Mtp),
        Some(Speculation::Draft) => folder.map(DrafterSource::Model),
        Some(Speculation::Eagle3) => folder.map(DrafterSource::Eagle3),
    })
}

pub fn context(model: &config::Model, model_config: &ModelConfig) -> anyhow::Result<u32> {
    let most = model_config.max_context();
    let context = model.max_context.unwrap_or(model_config.max_context());
    ensure!(context <= most, "model.max_context is {context}, and the model can take at most {most} tokens");
    Ok(context)
}

/// A node's copy of one of a model's small files.
pub fn copy_of(run_dir: &Path, model_key: u64, name: &str) -> PathBuf {
    run_dir.join(format!("model-{model_key:016x}.{name}"))
}

/// So that a router that is restarted reads what the first one did. config.json comes last, and shows that all are there.
pub fn copy_language(from: &Path, run_dir: &Path, model_key: u64) -> anyhow::Result<()> {
    let names = [
        "tokenizer.json",
        TIKTOKEN_FILE,
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "config.json",
    ];
    for name in names.into_iter().filter(|name| from.join(name).exists()) {
        let bytes =
            std::fs::read(from.join(name)).with_context(|| format!("cannot read {name} in {}", from.display()))?;
        folders::write_private(&copy_of(run_dir, model_key, name), bytes)?;
    }
    Ok(())
}

/// `checkpoint` is the model's config, as it is served.
pub fn language(
    settings: &config::Model,
    checkpoint: &Value,
    vocabulary: u32,
    path_of: impl Fn(&str) -> PathBuf,
) -> anyhow::Result<Language> {
    let present = |name: &str| Some(path_of(name)).filter(|path| path.exists());
    let json = |name| anyhow::Ok(present(name).map(|path| read_json(&path)).transpose()?.unwrap_or_default());
    let names = tokenizer_files(checkpoint);
    Language::load(LanguageFiles {
        fallback_template: built_in_chat_template(checkpoint),
        tokenizer: names
            .iter()
            .find_map(|name| present(name))
            .or((settings.weights != Weights::Random).then(|| path_of(names[0]))),
        config: checkpoint.clone(),
        generation_config: json("generation_config.json")?,
        tokenizer_config: json("tokenizer_config.json")?,
        chat_template: match &settings.chat_template {
            None => present("chat_template.jinja").map(|path| text_file::read(&path)).transpose()?,
            given => given.clone(),
        },
        tool_format: settings.tool_format.clone(),
        reasoning_format: settings.reasoning_format.clone(),
        vocabulary,
        pooling: Pooling::of(checkpoint)?,
    })
}
