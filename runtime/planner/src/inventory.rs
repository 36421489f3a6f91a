//! What a node has: its copy of the model, its devices and its memory. A plan is made from every node's.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bulkhead_core::Role;
use bulkhead_models::{DrafterSource, ModelConfig, Shard, Weights};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hardware::{Gpus, Hardware};
use crate::model::{self, Source, Stamps, stamps};
use crate::numa::{Numa, SYSFS};
use bulkhead_config::{Config, Group};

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
    #[serde(default)]
    pub drafter: Option<Drafter>,
}

/// What drafts for each pool of each group that decodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drafter {
    pub source: DrafterSource,
    pub weight_bytes: u64,
    pub workspace_bytes: u64,
    /// See [`ModelConfig::cost_share_of`].
    pub cost_share: f64,
    /// See [`ModelConfig::first_exposed_layer`].
    pub first_layer_read: Option<usize>,
}

impl Drafter {
    pub fn survey(
        source: DrafterSource,
        drafted: &mut ModelConfig,
        folder: &Path,
        weights: Weights,
    ) -> anyhow::Result<Self> {
        let own = drafted.open_drafter(&source, folder, weights)?;
        Ok(Self {
            source,
            weight_bytes: own.weight_bytes(Shard::ALONE),
            workspace_bytes: own.drafter_workspace_bytes(),
            cost_share: own.cost_share_of(drafted),
            first_layer_read: drafted.first_exposed_layer(),
        })
    }
}

impl Inventory {
    pub fn survey(
        config: &Config,
        node: &str,
        folder: PathBuf,
        drafter: Option<DrafterSource>,
    ) -> anyhow::Result<(Self, ModelConfig)> {
        let mut model_config =
            ModelConfig::open(&folder, config.model.weights)?.with_options(config.model.options())?;
        let survey_drafter = |source| Drafter::survey(source, &mut model_config, &folder, config.model.weights);
        let drafter = drafter.map(survey_drafter).transpose()?;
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
            drafter,
        };
        Ok((inventory, model_config))
    }

    /// `None` if the model has not been downloaded.
    pub fn survey_if_downloaded(config: &Config, node: &str) -> anyhow::Result<Option<(Self, ModelConfig)>> {
        let folder = match model::source(&config.model)? {
            Source::Folder(folder) => Some(folder),
            Source::Hub(model) => model.cached(),
        };
        let drafter = model::drafter_source(&config.model, |on_hub| Ok(on_hub.cached()))?;
        let folder = folder.filter(|_| drafter.is_some() || config.model.draft_path.is_none());
        let Some((inventory, model_config)) =
            folder.map(|folder| Self::survey(config, node, folder, drafter)).transpose()?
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
            drafter: None,
        }
    }

    pub fn drafter_of(&self, group: &Group) -> Option<&Drafter> {
        self.drafter.as_ref().filter(|_| group.role != Role::Prefill)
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
