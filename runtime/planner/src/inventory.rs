//! What a node has: its copies of the models, its devices and its memory. A plan is made from every node's.

use std::path::{Path, PathBuf};

use bulkhead_config::{Adapter, Config, Group, Model, digest_of};
use bulkhead_models::{DrafterSource, ModelConfig, Shard, Stamps, Weights};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hardware::{Gpus, Hardware};
use crate::numa::{Numa, SYSFS};

/// Its memory is what was free before the cluster took any, so that a change is budgeted as a launch is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// During a change, it has the old and the new.
    pub models: Vec<LocalModel>,
    pub hardware: Hardware,
    pub numa: Numa,
    /// Within the cgroup's limit.
    pub available_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LocalModel {
    /// See [`bulkhead_core::ModelId`].
    pub id: u64,
    pub settings_digest: u64,
    pub weights_serial: u64,
    pub folder: PathBuf,
    /// An update of the weights leaves the tokenizer as it was.
    pub language_folder: PathBuf,
    pub stamps: Stamps,
    /// Its config.json, which is enough to plan from.
    pub config: Value,
    pub fingerprint: u64,
    /// A digest of its config and of every byte of its weights. A survey that only looks leaves most of those out.
    pub checkpoint: String,
    pub drafter: Option<Drafter>,
    pub adapters: Vec<CheckedAdapter>,
    pub caveats: Vec<String>,
    /// What `clusterctl check` says of the chat template.
    pub chat_report: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckedAdapter {
    pub settings: Adapter,
    /// See [`bulkhead_core::AdapterId`].
    pub id: u64,
    pub bytes: u64,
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

impl LocalModel {
    /// For a model that is only planned for.
    pub fn imagine(settings: &Model, model_config: &ModelConfig) -> Self {
        let (id, settings_digest) = (settings.source_digest(), settings.settings_digest());
        Self {
            id,
            settings_digest,
            config: model_config.config().clone(),
            caveats: model_config.caveats(),
            ..Self::default()
        }
    }

    /// It changes with any setting and with the checkpoint, but not with an update of the weights.
    pub fn key(&self) -> u64 {
        digest_of(&(self.id, self.settings_digest))
    }

    pub fn drafter_of(&self, group: &Group) -> Option<&Drafter> {
        self.drafter.as_ref().filter(|_| group.may_decode())
    }

    pub fn adapter(&self, wanted: &Adapter) -> Option<&CheckedAdapter> {
        let gist = |it: &Adapter| (it.name.clone(), it.path.clone(), it.load);
        self.adapters.iter().find(|own| gist(&own.settings) == gist(wanted))
    }
}

impl Inventory {
    pub fn imagine(models: Vec<LocalModel>, gpus: Gpus, numa: Numa, available_bytes: u64) -> Self {
        Self { models, hardware: Hardware::Cuda(gpus), numa, available_bytes }
    }

    pub fn model(&self, key: u64) -> Option<&LocalModel> {
        self.models.iter().find(|model| model.key() == key)
    }

    pub fn model_for(&self, settings: &Model) -> Option<&LocalModel> {
        let wanted = (settings.settings_digest(), settings.weights_serial());
        self.models.iter().find(|model| (model.settings_digest, model.weights_serial) == wanted)
    }

    /// Takes a later one's word, but forgets no model.
    pub fn update(&mut self, later: &Self) {
        let earlier = std::mem::replace(self, later.clone()).models;
        self.models.extend(earlier.into_iter().filter(|model| later.model(model.key()).is_none()));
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
