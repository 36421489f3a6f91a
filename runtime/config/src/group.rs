//! A group's settings.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use bulkhead_core::{Parallelism, Role, Split};
use bulkhead_models::ModelConfig;
use serde::{Deserialize, Serialize};
use toml::Value;

use crate::document::fold;
use crate::values::show;

pub const MAX_RANKS: u32 = 256;
pub const MIN_KV_TOKENS: u32 = 128;
pub const KV_TOKENS: RangeInclusive<u32> = MIN_KV_TOKENS..=1 << 30;
pub const RUNNING: RangeInclusive<u32> = 1..=1 << 16;
pub const CHUNK_TOKENS: RangeInclusive<u32> = 16..=1 << 16;
pub const ROLES: [(&str, Role); 3] = [("prefill", Role::Prefill), ("decode", Role::Decode), ("both", Role::Both)];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub role: Role,
    /// Its role follows the load, in the processes that it has.
    #[serde(default)]
    pub has_automatic_role: bool,
    /// `None` is the first.
    #[serde(default)]
    pub model: Option<String>,
    /// Its table's name, where that is not its own.
    #[serde(default)]
    pub replica_of: Option<String>,
    pub tp: u32,
    #[serde(default = "one")]
    pub pp: u32,
    /// `None` takes what the cost model prefers.
    #[serde(default)]
    pub expert_parallel: Option<bool>,
    #[serde(default)]
    pub data_parallel_attention: Option<bool>,
    /// Its ranks are divided among these, in order. The first supervises it.
    pub nodes: Vec<String>,
    pub device: Device,
    pub kv_tokens: Option<u32>,
    pub max_running_requests: u32,
    pub max_chunk_tokens: u32,
    pub collectives: Collectives,
    pub nccl_hand_off: bool,
    pub cuda_graphs: bool,
    pub prefix_cache: bool,
    pub host_cache: HostCache,
    pub writes_through: bool,
    #[serde(default)]
    pub disk_cache: Option<DiskCache>,
    pub numa_node: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub bytes: u64,
}

fn one() -> u32 {
    1
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostCache {
    None,
    /// Times the pool.
    Ratio(f64),
    /// Over all the group's ranks.
    Bytes(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Device {
    Auto,
    Cpu,
    /// Each rank's card, if they are listed.
    Cuda(Option<Vec<usize>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Collectives {
    SharedMemory,
    Network,
}

pub fn role_name(role: Role) -> &'static str {
    ROLES.iter().find(|(_, listed)| *listed == role).expect("every role is listed").0
}

pub fn device(value: &Value) -> Result<Device, String> {
    let text = fold(value.as_str().unwrap_or_default());
    let card = |card: &str| card.trim().trim_start_matches("cuda:").parse().ok();
    let device = match text.split_once(':').map_or((&*text, None), |(kind, cards)| (kind.trim(), Some(cards))) {
        ("auto", None) => Some(Device::Auto),
        ("cpu", None) => Some(Device::Cpu),
        ("cuda", None) => Some(Device::Cuda(None)),
        ("cuda", Some(cards)) => cards.split(',').map(card).collect::<Option<_>>().map(Some).map(Device::Cuda),
        _ => None,
    };
    device.ok_or_else(|| format!("is {}, and must be \"auto\", \"cpu\", \"cuda\" or such as \"cuda:0,1\"", show(value)))
}

/// As `device` would list them.
pub fn cuda_list(ordinals: impl Iterator<Item = usize>) -> String {
    format!("cuda:{}", ordinals.map(|ordinal| ordinal.to_string()).collect::<Vec<_>>().join(","))
}

impl Group {
    /// Whether its processes can be the other's, if they have the same model.
    pub fn runs_as(&self, other: &Self) -> bool {
        let role = if self.has_automatic_role { other.role } else { self.role };
        Self { role, model: other.model.clone(), ..self.clone() } == *other
    }

    pub fn may_decode(&self) -> bool {
        self.role != Role::Prefill || self.has_automatic_role
    }

    pub fn ranks(&self) -> usize {
        (self.tp * self.pp) as usize
    }

    /// Those that its keys allow. The first is the one to take where nothing speaks for another.
    pub fn layouts(&self) -> Vec<Parallelism> {
        let attends_alone = self.data_parallel_attention.or(self.expert_parallel.map(|_| false));
        let allows = |split: &Split| {
            self.expert_parallel.is_none_or(|wanted| wanted == (*split != Split::Tensors))
                && attends_alone.is_none_or(|wanted| wanted == (*split == Split::Requests))
        };
        let all = [Split::Tensors, Split::Experts, Split::Requests].into_iter().filter(allows);
        // A lone rank has every expert whole already.
        let splits = if self.tp == 1 { vec![Split::Tensors] } else { all.collect() };
        splits.into_iter().map(|split| Parallelism { tp: self.tp as usize, pp: self.pp as usize, split }).collect()
    }

    pub fn node_of(&self, rank: usize) -> &str {
        &self.nodes[rank * self.nodes.len() / self.ranks()]
    }

    pub fn ranks_on(&self, node: &str) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(move |rank| self.node_of(*rank) == node)
    }

    pub fn cards(&self) -> Option<Vec<usize>> {
        if let Device::Cuda(cards) = &self.device { cards.clone() } else { None }
    }

    /// A pool's part of `max_chunk_tokens`, or more for a model that must have each input or image in one step.
    pub fn chunk_tokens(&self, model_config: &ModelConfig, parallelism: Parallelism) -> u32 {
        let own = self.max_chunk_tokens.div_ceil(parallelism.pools() as u32);
        own.max(*CHUNK_TOKENS.start()).max(model_config.least_chunk_tokens())
    }

    pub fn running_in_a_pool(&self, parallelism: Parallelism) -> u32 {
        self.max_running_requests / parallelism.pools() as u32
    }

    /// On one rank: a token for every stream, and the chunks of prompts.
    pub fn max_step_tokens(&self, model_config: &ModelConfig, parallelism: Parallelism) -> usize {
        (self.chunk_tokens(model_config, parallelism) + self.running_in_a_pool(parallelism)) as usize
    }

    pub fn keeps_prefixes(&self, model_config: &ModelConfig) -> bool {
        self.prefix_cache && model_config.can_reuse_prefixes()
    }

    pub fn disk_cache_for(&self, model_config: &ModelConfig) -> Option<&DiskCache> {
        self.disk_cache.as_ref().filter(|_| self.keeps_prefixes(model_config))
    }
}
