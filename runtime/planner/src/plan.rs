//! A cluster with everything decided. Every node holds the latest plan that it has heard of, and works towards it.
//!
//! A plan is never edited in place: a change is a new version, and a group that is changed is a new deployment.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::ensure;
use bulkhead_core::change::{AgentSummary, GroupSummary, PlanSummary};
use bulkhead_core::router::{Hold, HoldMode};
use bulkhead_core::{AgentId, Fingerprint, GroupId, ModelId, Parallelism};
use bulkhead_models::{ModelConfig, Shard};
use bulkhead_proto::PROTOCOL_VERSION;
use bulkhead_proto::internal::PlanVersion;
use serde::{Deserialize, Serialize};

use crate::hardware::Hardware;
use crate::inventory::{Inventory, LocalModel};
use crate::planned_model::PlannedModel;
use bulkhead_config::{Collectives, Config, Group, Node, Settings, cuda_list, digest_of};

/// One send of a hand-off, unless a single page is more.
const CPU_SEND_BYTES: usize = 2 << 20;
const GPU_SEND_BYTES: usize = 32 << 20;

/// The names that it is serialized under are part of the protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub protocol: u32,
    pub version: u64,
    /// It settles which of two plans of one version is the later.
    pub stamp: u64,
    /// A node that an earlier launch left behind has the same credentials, and perhaps a higher version.
    pub launch: u64,
    pub config: Config,
    /// A node has two during an upgrade, the newer one last.
    #[serde(rename = "stations")]
    pub agents: Vec<Agent>,
    pub groups: Vec<Deployment>,
    /// While one is being replaced, it has both.
    pub models: Vec<PlannedModel>,
    /// An operator's, until generation is continued.
    pub pause: Option<HoldMode>,
    /// While the weights of the model with this id are replaced.
    pub update_hold: Option<(HoldMode, u64)>,
    /// While a change is under way, or after one was cut off.
    pub changed_by: Option<Changer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Changer {
    Operator,
    Agent(u32),
}

/// One run of a node's agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub id: u32,
    pub node: Node,
    #[serde(rename = "site")]
    pub inventory: Inventory,
    pub settings: Settings,
    pub pid: u32,
    pub release: String,
    /// The SHA-256 under which its binary was installed, if it was.
    pub binary: Option<String>,
    /// HTTP's and gRPC's, as they were bound.
    pub router_ports: Option<[String; 2]>,
    pub metrics_port: String,
    pub recorder: PathBuf,
    pub is_retiring: bool,
}

/// One run of a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deployment {
    pub id: u32,
    pub config: Group,
    /// Its key.
    pub model: u64,
    pub parallelism: Parallelism,
    /// In each of its pools.
    pub pages: u32,
    pub host_pages: u32,
    pub ranks: Vec<RankPlacement>,
    pub is_draining: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RankPlacement {
    #[serde(rename = "station")]
    pub agent: u32,
    pub card: Option<usize>,
    pub numa_node: Option<u32>,
    /// The first rank on its node with the same part of the same pages. That one alone writes their host copies, and all read them.
    #[serde(rename = "host_keeper")]
    pub host_writer: usize,
}

impl Plan {
    /// It has no groups until it is revised.
    pub fn empty(config: Config, agents: Vec<Agent>) -> Self {
        Self {
            protocol: PROTOCOL_VERSION,
            version: 0,
            stamp: 0,
            launch: fastrand::u64(..),
            config,
            agents,
            groups: Vec::new(),
            models: Vec::new(),
            pause: None,
            update_hold: None,
            changed_by: None,
        }
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            protocol: u32,
        }
        let Head { protocol } = serde_json::from_str(text)?;
        ensure!(
            protocol == PROTOCOL_VERSION,
            "the running cluster speaks version {protocol} of the protocol, and this binary speaks {PROTOCOL_VERSION}"
        );
        Ok(serde_json::from_str(text)?)
    }

    pub fn to_text(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    /// Makes it the next version.
    pub fn advance(&mut self) {
        self.version += 1;
        self.stamp = fastrand::u64(..);
    }

    pub fn edition(&self) -> PlanVersion {
        PlanVersion { version: self.version, stamp: self.stamp, launch: Some(self.launch) }
    }

    pub fn is_later_than(&self, other: PlanVersion) -> bool {
        other.launch.is_none_or(|launch| launch == self.launch)
            && (self.version, self.stamp) > (other.version, other.stamp)
    }

    pub fn summary(&self) -> PlanSummary {
        let agent = |agent: &Agent| AgentSummary {
            id: AgentId(agent.id),
            node: agent.node.name.clone(),
            is_retiring: agent.is_retiring,
        };
        let group = |group: &Deployment| GroupSummary {
            id: GroupId(group.id),
            name: group.config.name.clone(),
            agent: AgentId(self.supervisor_of(group).id),
            model: ModelId(self.model_of(group).id),
            fingerprint: Fingerprint(self.local_model(group, 0).fingerprint),
            is_draining: group.is_draining,
        };
        PlanSummary {
            version: self.version,
            agents: self.agents.iter().map(agent).collect(),
            groups: self.groups.iter().map(group).collect(),
            drain_timeout: self.config.supervision.drain_timeout,
        }
    }

    pub fn find_agent(&self, id: u32) -> Option<&Agent> {
        self.agents.iter().find(|agent| agent.id == id)
    }

    pub fn agent(&self, id: u32) -> &Agent {
        self.find_agent(id).expect("a plan has the agent of each of its ranks")
    }

    /// The one that new groups go to.
    pub fn present_agent(&self, node: &str) -> Option<&Agent> {
        self.agents.iter().rfind(|agent| agent.node.name == node && !agent.is_retiring)
    }

    pub fn present_agents(&self) -> Vec<Agent> {
        self.config.nodes.iter().filter_map(|node| self.present_agent(&node.name)).cloned().collect()
    }

    pub fn group(&self, id: u32) -> Option<&Deployment> {
        self.groups.iter().find(|group| group.id == id)
    }

    pub fn model(&self, key: u64) -> Option<&PlannedModel> {
        self.models.iter().find(|model| model.key == key)
    }

    pub fn model_of(&self, group: &Deployment) -> &PlannedModel {
        self.model(group.model).expect("a plan has the model of each of its groups")
    }

    pub fn default_model(&self) -> &PlannedModel {
        self.models.iter().max_by_key(|model| (model.is_default, model.is_wanted)).expect("a plan has a model")
    }

    pub fn groups_of<'a>(&'a self, model: &'a PlannedModel) -> impl Iterator<Item = &'a Deployment> {
        self.groups.iter().filter(|group| group.model == model.key)
    }

    /// The copy that one of its ranks reads.
    pub fn local_model(&self, group: &Deployment, rank: usize) -> &LocalModel {
        self.agent(group.ranks[rank].agent).inventory.model(group.model).expect("a rank's node has its model")
    }

    pub fn longest_request(&self, group: &Deployment) -> u32 {
        self.model_of(group).shape.layout(group.parallelism).longest(group.pages)
    }

    /// Gives the models that are chosen the size of the largest pool that they have now.
    pub fn measure_pools(&mut self, is_chosen: impl Fn(&PlannedModel) -> bool) {
        let largest = |model| self.groups_of(model).map(|group| self.longest_request(group)).max().unwrap_or(0);
        let sizes = Vec::from_iter(self.models.iter().map(largest));
        self.models
            .iter_mut()
            .zip(sizes)
            .filter(|(model, _)| is_chosen(model))
            .for_each(|(model, size)| model.largest_pool = size);
    }

    /// See [`bulkhead_rank::Loadout::id`].
    pub fn loadout_of(&self, group: &Deployment) -> u64 {
        digest_of(&(group.pages, self.model_of(group).settings.weights_serial()))
    }

    pub fn hold(&self) -> Option<Hold> {
        let updated = self.update_hold.map(|(mode, model)| (mode, Some(ModelId(model))));
        let aborts = updated.filter(|(mode, _)| *mode == HoldMode::Abort).and_then(|(_, model)| model);
        self.pause.map(|mode| (mode, None)).or(updated).map(|(mode, model)| Hold { mode, model, aborts })
    }

    pub fn supervisor_of(&self, group: &Deployment) -> &Agent {
        self.agent(group.ranks[0].agent)
    }

    pub fn rank_address(&self, group: &Deployment, rank: usize) -> String {
        self.agent(group.ranks[rank].agent).node.reach(&format!("{}-{rank}", group.id))
    }

    /// A card for each rank that has one on this node.
    pub fn cards_taken(&self, node: &str) -> Vec<usize> {
        let placements = self.groups.iter().flat_map(|group| &group.ranks);
        placements
            .filter(|placement| self.agent(placement.agent).node.name == node)
            .filter_map(|placement| placement.card)
            .collect()
    }

    /// The first group's, which stands for the cluster's.
    pub fn main_agent(&self) -> &Agent {
        self.groups.first().map_or(&self.agents[0], |group| self.supervisor_of(group))
    }

    pub fn describe_hardware(&self, agent: &Agent) -> String {
        agent.inventory.hardware.describe(&BTreeSet::from_iter(self.cards_taken(&agent.node.name)))
    }
}

impl Agent {
    /// With no ports yet.
    pub fn new(config: &Config, node: Node, inventory: Inventory) -> Self {
        Self {
            id: fastrand::u32(..),
            node,
            inventory,
            settings: config.settings(),
            pid: std::process::id(),
            release: env!("CARGO_PKG_VERSION").into(),
            binary: None,
            router_ports: None,
            metrics_port: String::new(),
            recorder: PathBuf::new(),
            is_retiring: false,
        }
    }

    /// Of one of its listeners: `agent`, `router`, `api` or `watch`.
    pub fn address_of(&self, listener: &str) -> String {
        self.node.reach(&format!("{listener}-{}", self.id))
    }

    pub fn address(&self) -> String {
        self.address_of("station")
    }

    /// No chunk of a hand-off is larger.
    pub fn send_bytes(&self, model_config: &ModelConfig) -> usize {
        let usual = if matches!(self.inventory.hardware, Hardware::Cuda(_)) { GPU_SEND_BYTES } else { CPU_SEND_BYTES };
        usual.max(model_config.cache_shape(Shard::ALONE).page_bytes())
    }
}

impl Deployment {
    pub fn shard(&self, rank: usize) -> Shard {
        Shard { rank, parallelism: self.parallelism }
    }

    /// Whether the ranks of this one's stage can use each other's memory.
    pub fn shares_memory(&self, rank: usize) -> bool {
        let Parallelism { tp, .. } = self.parallelism;
        let stage = &self.ranks[rank - rank % tp..][..tp];
        tp > 1
            && self.config.collectives == Collectives::SharedMemory
            && stage.iter().all(|it| it.agent == stage[0].agent)
    }

    /// As cluster.toml would say it.
    pub fn device(&self) -> String {
        if self.ranks[0].card.is_some() {
            cuda_list(self.ranks.iter().filter_map(|placement| placement.card))
        } else {
            "cpu".into()
        }
    }
}
