//! Images: how a checkpoint wants them sized, and the vision tower that turns them into rows for its language model.

mod gemma;
mod layers;
mod padding;
mod processor;
mod qwen;
mod resize;
mod shape;
mod tower;

use std::path::Path;

use anyhow::{Context, bail, ensure};
pub use layers::Features;
pub use processor::ImageProcessor;
pub use resize::Pixels;
use serde_json::Value;
pub use shape::Vision;
pub use tower::{ImageEncoder, Tower};

use crate::Pooling;
use crate::config::read_json;
use crate::ranges;

/// The older file holds only the image processor's settings, and the newer has them under `image_processor`.
pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
/// Where those settings are kept, in the config as it is served.
const KEY: &str = "_image_processor";
/// Why images are refused, if that does not follow from the rest.
const REFUSAL_KEY: &str = "_images_refused";
/// `model.max_image_tokens`.
const TOKENS_KEY: &str = "_max_image_tokens";

/// So that the config alone says how images are served.
pub fn merge_processor_files(config: &mut Value, folder: &Path) -> anyhow::Result<()> {
    if config["vision_config"].is_null() {
        return Ok(());
    }
    let read = |name| Some(folder.join(name)).filter(|path| path.exists()).map(|path| read_json(&path)).transpose();
    let newer = read(PROCESSOR_FILES[0])?.map(|mut all| all["image_processor"].take()).filter(Value::is_object);
    if let Some(settings) = newer.map_or_else(|| read(PROCESSOR_FILES[1]), |newer| Ok(Some(newer)))? {
        config[KEY] = settings;
    }
    Ok(())
}

/// `None` takes what the checkpoint says.
pub fn limit_image_tokens(config: &mut Value, most: Option<u32>) {
    if !config["vision_config"].is_null() {
        config[TOKENS_KEY] = most.into();
    }
}

pub fn refuse_images(config: &mut Value, why: &str) {
    config[REFUSAL_KEY] = why.into();
}

impl Vision {
    /// The error says why the model reads only text.
    pub fn of(config: &Value) -> anyhow::Result<Self> {
        let family = config["model_type"].as_str().unwrap_or_default();
        let read = match family {
            _ if config["vision_config"].is_null() => bail!("it has no vision tower"),
            "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" => qwen::read,
            "gemma4" => gemma::read,
            _ => bail!("the images of {family} are not supported"),
        };
        if let Some(why) = config[REFUSAL_KEY].as_str() {
            bail!("{why}");
        }
        let most_tokens = config[TOKENS_KEY].as_u64().map(|most| most as usize);
        ensure!(most_tokens != Some(0), "model.max_image_tokens is 0");
        ensure!(Pooling::of(config)?.is_none(), "it embeds or reranks");
        ensure!(config["language_model_only"] != true, "its config.json has language_model_only");
        ensure!(config[KEY].is_object(), "it has neither {}", PROCESSOR_FILES.join(" nor "));
        let vision = ranges::check(&config["vision_config"])
            .and_then(|()| read(config, &config[KEY], most_tokens))
            .context("its vision tower cannot be served")?;
        let ImageProcessor { token, delimiters: [opening, closing], .. } = vision.processor;
        let highest = token.max(opening).max(closing);
        ensure!(
            config["vocab_size"].as_u64().is_none_or(|size| u64::from(highest) < size),
            "{highest}, the id of one of its tokens for images, is not below vocab_size"
        );
        vision.check().map(|()| vision)
    }
}
