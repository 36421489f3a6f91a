//! What a plan says of a model, on whichever node it is.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Context;
use bulkhead_config::Model;
use bulkhead_models::{ModelConfig, ModelOptions};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::inventory::CheckedAdapter;

const VERSION_DIGITS: usize = 12;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedModel {
    /// See [`crate::inventory::LocalModel::key`].
    pub key: u64,
    pub id: u64,
    /// A change takes up new aliases, canaries and adapters only at its end, when all their groups serve.
    pub settings: Model,
    pub is_default: bool,
    /// Otherwise a change is taking it away.
    pub is_wanted: bool,
    pub shape: ModelShape,
    pub checkpoint: String,
    pub adapters: Vec<CheckedAdapter>,
    /// The tokens that its largest pool can hold for one request, counting one that is being replaced.
    pub largest_pool: u32,
}

/// A model with no weights, for a machine that may not have them.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "(Value, ModelOptions)", into = "(Value, ModelOptions)")]
pub struct ModelShape(Arc<ModelConfig>, ModelOptions);

impl TryFrom<(Value, ModelOptions)> for ModelShape {
    type Error = anyhow::Error;

    fn try_from((config, options): (Value, ModelOptions)) -> anyhow::Result<Self> {
        let model_config = ModelConfig::random(&config).context("this release cannot serve the running model")?;
        Ok(Self(Arc::new(model_config.with_options(options)?), options))
    }
}

impl From<ModelShape> for (Value, ModelOptions) {
    fn from(shape: ModelShape) -> Self {
        (shape.config().clone(), shape.1)
    }
}

impl Deref for ModelShape {
    type Target = ModelConfig;

    fn deref(&self) -> &ModelConfig {
        &self.0
    }
}

impl fmt::Debug for ModelShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("ModelShape").field(&self.config()["model_type"]).finish()
    }
}

impl PlannedModel {
    pub fn name(&self) -> &str {
        self.settings.served_name()
    }

    /// What each reply says of the weights that it came from.
    pub fn version(&self) -> String {
        let given = self.settings.update.as_ref().and_then(|update| update.version.clone());
        given.unwrap_or_else(|| self.checkpoint.chars().take(VERSION_DIGITS).collect())
    }

    pub fn context(&self) -> u32 {
        self.settings.max_context.unwrap_or(self.shape.max_context())
    }

    /// In tokens, with the key that limits it. With no group yet, nothing says that a pool will be smaller.
    pub fn longest_request(&self) -> (u32, &'static str) {
        match self.largest_pool {
            pool if (1..self.context()).contains(&pool) => (pool, "group.kv_tokens"),
            _ => (self.context(), "model.max_context"),
        }
    }
}
