//! What a node has: its copy of the model, its devices and its memory. A plan is made from every node's.

use std::path::PathBuf;

use anyhow::Context;
use bulkhead_models::ModelConfig;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hardware::{Gpus, Hardware};
use crate::model::{self, Source, Stamps, stamps};
use crate::numa::{Numa, SYSFS};
use bulkhead_config::Config;

/// Its memory is what was free before the cluster took any, so that a change is budgeted as a launch is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub folder: PathBuf,
    pub stamps: Stamps,
    /// The model's config.json, which is enough to plan from.
    pub model: Value,
    pub checkpoint: u64,
    pub fingerprint: u64,
    pub hardware: Hardware,
    pub numa: Numa,
    /// Within the cgroup's limit.
    pub available_bytes: u64,
    /// What `clusterctl check` says of the chat template.
    #[serde(default)]
    pub chat_report: String,
}

impl Inventory {
    pub fn survey(config: &Config, node: &str, folder: PathBuf) -> anyhow::Result<(Self, ModelConfig)> {
        let model_config = config.model.configure(ModelConfig::open(&folder, config.model.weights)?)?;
        let hardware = Hardware::choose(config, node, &model_config)?;
        let inventory = Self {
            stamps: stamps(&folder)?,
            model: model_config.config().clone(),
            checkpoint: model_config.digest(),
            fingerprint: bulkhead_rank::fingerprint(model_config.numerics_digest(), &hardware.arithmetic()).0,
            numa: Numa::read(SYSFS.as_ref(), &hardware.gpus().map(Gpus::usable).unwrap_or_default()),
            available_bytes: bulkhead_platform::available_memory_bytes()
                .context("cannot tell how much memory is free")?,
            hardware,
            folder,
            chat_report: String::new(),
        };
        Ok((inventory, model_config))
    }

    /// `None` if the model has not been downloaded.
    pub fn survey_if_downloaded(config: &Config, node: &str) -> anyhow::Result<Option<(Self, ModelConfig)>> {
        let folder = match model::source(&config.model)? {
            Source::Folder(folder) => Some(folder),
            Source::Hub(model) => model.cached(),
        };
        let Some((inventory, model_config)) = folder.map(|folder| Self::survey(config, node, folder)).transpose()?
        else {
            return Ok(None);
        };
        let chat_report =
            model::language(&config.model, &inventory.model, model_config.vocabulary(), &inventory.folder)?
                .describe_chat()?;
        Ok(Some((Self { chat_report, ..inventory }, model_config)))
    }

    pub fn imagine(gpus: Gpus, numa: Numa, available_bytes: u64) -> Self {
        let (folder, stamps, model) = Default::default();
        Self {
            folder,
            stamps,
            model,
            checkpoint: 0,
            fingerprint: 0,
            hardware: Hardware::Cuda(gpus),
            numa,
            available_bytes,
            chat_report: String::new(),
        }
    }

    /// For a survey that was made while the cluster was running here.
    pub fn remember_memory(&mut self, earlier: &Self) {
        self.available_bytes = earlier.available_bytes;
        self.numa.available_bytes = earlier.numa.available_bytes.clone();
        if let (Hardware::Cuda(gpus), Hardware::Cuda(known)) = (&mut self.hardware, &earlier.hardware) {
            gpus.cards
                .iter_mut()
                .zip(&known.cards)
                .filter(|(_, known)| known.is_ok())
                .for_each(|(it, known)| it.clone_from(known));
            gpus.nccl_problem = gpus.nccl_problem.take().or(known.nccl_problem.clone());
            self.numa.locate(SYSFS.as_ref(), &gpus.usable());
        }
    }

    pub fn look_further(&mut self, config: &Config, node: &str) -> anyhow::Result<()> {
        if let Hardware::Cuda(gpus) = &mut self.hardware {
            gpus.look_further(&config.groups_on(node), node)?;
            self.numa.locate(SYSFS.as_ref(), &gpus.usable());
        }
        Ok(())
    }
}
