//! Finds a model's folder, and reads what the router needs from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use bulkhead_gateway::{Language, LanguageFiles};
use bulkhead_models::{
    DrafterSource, ModelConfig, Pooling, TIKTOKEN_FILE, Weights, built_in_chat_template, read_json, tokenizer_files,
};
use serde_json::Value;

use bulkhead_config::{self as config, Speculation, folders, text_file};

const RELOAD: &str = "`clusterctl restart --rolling` loads it as it is now";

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

/// Where `model.draft_path` is.
fn draft_source(model: &config::Model) -> anyhow::Result<Option<Source<'_>>> {
    let Some(path) = &model.draft_path else { return Ok(None) };
    let folder = folders::resolve(&model.base, path);
    if folder.is_dir() {
        return Ok(Some(Source::Folder(folder)));
    }
    ensure!(bulkhead_hub::is_id(path), "model.draft_path is neither a folder ({}) nor a hub id", folder.display());
    let is_head = model.speculation == Some(Speculation::Eagle3);
    Ok(Some(Source::Hub(bulkhead_hub::Model { id: path, revision: "main", is_head })))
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

/// Each file of weights, with its size and when it was written. The fingerprint reads only a sample of them.
pub type Stamps = BTreeMap<PathBuf, (u64, SystemTime)>;

pub fn stamps(folder: &Path) -> anyhow::Result<Stamps> {
    let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let stamp = |path: PathBuf| path.metadata().and_then(|file| Ok((path, (file.len(), file.modified()?)))).ok();
    Ok(paths.filter(|path| path.extension().is_some_and(|it| it == "safetensors")).filter_map(stamp).collect())
}

pub fn check_unchanged(folder: &Path, at_launch: &Stamps) -> anyhow::Result<()> {
    let present = stamps(folder)?;
    match at_launch.iter().find(|(path, stamp)| present.get(*path) != Some(stamp)) {
        Some((path, _)) => {
            bail!("{} has changed since the cluster was launched, and may give other bits; {RELOAD}", path.display())
        }
        None => Ok(()),
    }
}

/// So that a router that is restarted reads what the first one did.
pub fn copy_language(from: &Path, to: &Path) -> anyhow::Result<()> {
    let names = [
        "tokenizer.json",
        TIKTOKEN_FILE,
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ];
    for name in names.into_iter().filter(|name| from.join(name).exists()) {
        std::fs::copy(from.join(name), to.join(name))
            .with_context(|| format!("cannot copy {name} to {}", to.display()))?;
    }
    Ok(())
}

/// `checkpoint` is the model's config, as it is served.
pub fn language(
    settings: &config::Model,
    checkpoint: &Value,
    vocabulary: u32,
    folder: &Path,
) -> anyhow::Result<Language> {
    let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
    let json = |name| anyhow::Ok(present(name).map(|path| read_json(&path)).transpose()?.unwrap_or_default());
    let names = tokenizer_files(checkpoint);
    Language::load(LanguageFiles {
        fallback_template: built_in_chat_template(checkpoint),
        tokenizer: names
            .iter()
            .find_map(|name| present(name))
            .or((settings.weights != Weights::Random).then(|| folder.join(names[0]))),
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
