//! How an embedding model or a reranker makes one vector of an input's final states.

mod files;
mod pooler;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
pub use files::{MODULES_FILE, module_files};
pub use pooler::{Pooled, Pooler};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::architecture::{Kind, Spec};

/// It is added to config.json as that is read, so that the config alone is still enough to plan from.
const CONFIG_KEY: &str = "_pooling";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pooling {
    /// The vector is one score, for a query and a document together.
    pub is_reranker: bool,
    /// Their results are put side by side.
    modes: Vec<Mode>,
    /// Of one token's state.
    width: usize,
    layers: Vec<Layer>,
    pub max_tokens: Option<u32>,
    pub lowercases: bool,
    /// The model is told which tokens are of a pair's second text.
    pub has_segments: bool,
    /// What goes before a text, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// If texts go through the chat template: the variables that it gets.
    pub template_variables: Option<serde_json::Map<String, Value>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    /// By position.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    LastToken,
}

/// What is done to the pooled vector.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Layer {
    Linear {
        name: String,
        outputs: usize,
        inputs: usize,
        has_bias: bool,
    },
    /// One token's logit, less another's.
    Logit {
        table: String,
        shape: [usize; 2],
        yes: usize,
        no: Option<usize>,
    },
    Tanh,
    Sigmoid,
    Normalize,
}

impl Pooling {
    /// `None` for a model that generates.
    pub fn of(config: &Value) -> anyhow::Result<Option<Self>> {
        Deserialize::deserialize(&config[CONFIG_KEY]).context("this release cannot pool as the model asks")
    }

    /// Reads a checkpoint's own files, and notes in its config what they say.
    pub(crate) fn add_to(config: &mut Value, folder: &Path, is_encoder: bool) -> anyhow::Result<()> {
        if let Some(pooling) = files::read(folder, config, is_encoder)? {
            config[CONFIG_KEY] = serde_json::to_value(pooling)?;
        }
        Ok(())
    }

    pub fn is_normalized(&self) -> bool {
        self.layers.last() == Some(&Layer::Normalize)
    }

    pub fn dimensions(&self) -> usize {
        self.layers.iter().fold(self.modes.len() * self.width, |dimensions, layer| match layer {
            Layer::Linear { outputs, .. } => *outputs,
            Layer::Logit { .. } => 1,
            Layer::Tanh | Layer::Sigmoid | Layer::Normalize => dimensions,
        })
    }

    pub(crate) fn reads_only_the_last_token(&self) -> bool {
        self.modes == [Mode::LastToken]
    }

    /// Beyond the model's own.
    pub(crate) fn tensors(&self, own: &[Spec]) -> Vec<Spec> {
        let mut all = Vec::new();
        for layer in &self.layers {
            match layer {
                Layer::Linear { name, outputs, inputs, has_bias } => {
                    all.push(Spec::vector(format!("{name}.weight"), &[*outputs, *inputs]));
                    all.extend(has_bias.then(|| Spec::vector(format!("{name}.bias"), &[*outputs])));
                }
                Layer::Logit { table, shape, .. } if own.iter().all(|spec| spec.name != *table) => {
                    all.push(Spec {
                        name: table.clone(),
                        shape: shape.into(),
                        kind: Kind::Table { own_rows: 0, is_looked_up: false },
                    });
                }
                _ => {}
            }
        }
        all
    }

    /// Those with weights of their own.
    pub(crate) fn folders(&self) -> impl Iterator<Item = &str> {
        self.layers.iter().filter_map(|layer| match layer {
            Layer::Linear { name, .. } => Some(name.split_once('/')?.0),
            _ => None,
        })
    }
}
