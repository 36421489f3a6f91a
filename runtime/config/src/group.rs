//! The `[[group]]` tables.

use std::ops::RangeInclusive;

use bulkhead_core::{Parallelism, Role, Split};
use bulkhead_models::ModelConfig;
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::document::{ConfigError, fold};
use crate::node::Node;
use crate::values::{Flag, Name, choice, count, list, name, ratio, show, size, value_types};

pub const MAX_RANKS: u32 = 256;
pub const MIN_KV_TOKENS: u32 = 128;
pub const KV_TOKENS: RangeInclusive<u32> = MIN_KV_TOKENS..=1 << 30;
pub const RUNNING: RangeInclusive<u32> = 1..=1 << 16;
pub const CHUNK_TOKENS: RangeInclusive<u32> = 16..=1 << 16;
const ROLES: [(&str, Role); 3] = [("prefill", Role::Prefill), ("decode", Role::Decode), ("both", Role::Both)];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    #[serde(with = "RoleName")]
    pub role: Role,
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
    pub numa_node: Option<u32>,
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

#[derive(Serialize, Deserialize)]
#[serde(remote = "Role")]
enum RoleName {
    Prefill,
    Decode,
    Both,
}

pub fn role_name(role: Role) -> &'static str {
    ROLES.iter().find(|(_, listed)| *listed == role).expect("every role is listed").0
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupTable {
    name: Option<Spanned<Name>>,
    role: Option<RoleChoice>,
    node: Option<Spanned<NodeNames>>,
    tp: Option<Ranks>,
    pp: Option<Spanned<Ranks>>,
    expert_parallel: Option<Flag>,
    data_parallel_attention: Option<Spanned<Flag>>,
    device: Option<Spanned<DeviceName>>,
    kv_tokens: Option<KvTokens>,
    prefix_cache: Option<Flag>,
    hicache_ratio: Option<Spanned<Ratio>>,
    hicache_size: Option<Spanned<Size>>,
    hicache_write_policy: Option<Spanned<WritesThrough>>,
    numa_node: Option<NumaNode>,
    max_running_requests: Option<RunningRequests>,
    max_chunk_tokens: Option<ChunkTokens>,
    collectives: Option<CollectivesChoice>,
    hand_off: Option<UsesNccl>,
    cuda_graphs: Option<Flag>,
}

value_types! {
    RoleChoice(Role) = choice(&ROLES);
    NodeNames(Vec<String>) = list(name);
    Ranks(u32) = count(1..=MAX_RANKS);
    DeviceName(Device) = device;
    KvTokens(u32) = count(KV_TOKENS);
    Ratio(f64) = ratio;
    Size(u64) = size;
    WritesThrough(bool) = choice(&[("write-through", true), ("write-back", false)]);
    NumaNode(u32) = count(0..=1023);
    RunningRequests(u32) = count(RUNNING);
    ChunkTokens(u32) = count(CHUNK_TOKENS);
    CollectivesChoice(Collectives) =
        choice(&[("shared-memory", Collectives::SharedMemory), ("network", Collectives::Network)]);
    UsesNccl(bool) = choice(&[("auto", true), ("host", false)]);
}

/// With no table, there is one group that has every default.
pub fn resolve_all(tables: Vec<Spanned<GroupTable>>, nodes: &[Node]) -> Result<Vec<Group>, ConfigError> {
    let mut groups = Vec::new();
    let default = tables.is_empty().then(GroupTable::default);
    for table in tables.into_iter().map(Spanned::into_inner).chain(default) {
        groups.push(table.resolve(&groups, nodes)?);
    }
    Ok(groups)
}

impl GroupTable {
    fn resolve(self, earlier: &[Group], nodes: &[Node]) -> Result<Group, ConfigError> {
        let role = self.role.as_ref().map_or(Role::Both, |it| it.0);
        let prefix_cache = self.prefix_cache.as_ref().is_none_or(|it| it.0);
        let (tp, pp) = self.ranks()?;
        let expert_parallel = self.expert_parallel.as_ref().map(|it| it.0);
        if let Some(given) =
            self.data_parallel_attention.as_ref().filter(|it| it.get_ref().0 && expert_parallel == Some(false))
        {
            return Err(ConfigError::at(given, "group.data_parallel_attention needs expert_parallel, which is false"));
        }
        Ok(Group {
            name: self.unique_name(role, earlier)?,
            role,
            tp,
            pp,
            expert_parallel,
            data_parallel_attention: self.data_parallel_attention.as_ref().map(|it| it.get_ref().0),
            nodes: self.node_names(tp * pp, nodes)?,
            host_cache: self.host_cache(prefix_cache)?,
            device: self.device.map_or(Device::Auto, |it| it.into_inner().0),
            kv_tokens: self.kv_tokens.map(|it| it.0),
            max_running_requests: self.max_running_requests.map_or(256, |it| it.0),
            max_chunk_tokens: self.max_chunk_tokens.map_or(2048, |it| it.0),
            collectives: self.collectives.map_or(Collectives::SharedMemory, |it| it.0),
            nccl_hand_off: self.hand_off.is_none_or(|it| it.0),
            cuda_graphs: self.cuda_graphs.is_none_or(|it| it.0),
            prefix_cache,
            writes_through: self.hicache_write_policy.is_none_or(|it| it.into_inner().0),
            numa_node: self.numa_node.map(|it| it.0),
        })
    }

    fn unique_name(&self, role: Role, earlier: &[Group]) -> Result<String, ConfigError> {
        let is_taken = |name: &str| earlier.iter().any(|group| group.name == name);
        match self.name.as_ref().map(|given| (given, &given.get_ref().0)) {
            Some((given, name)) if is_taken(name) => {
                Err(ConfigError::at(given, format!("group.name is {name:?}, and so is an earlier group's")))
            }
            Some((_, name)) => Ok(name.clone()),
            None => Ok((0..)
                .map(|number| format!("{}-{number}", role_name(role)))
                .find(|name| !is_taken(name))
                .unwrap_or_default()),
        }
    }

    fn ranks(&self) -> Result<(u32, u32), ConfigError> {
        let (tp, pp) = (self.tp.as_ref().map(|it| it.0), self.pp.as_ref().map_or(1, |it| it.get_ref().0));
        if let Some(given) = self.pp.as_ref().filter(|_| tp.unwrap_or(1) * pp > MAX_RANKS) {
            return Err(ConfigError::at(given, format!("group.pp times tp must be at most {MAX_RANKS}")));
        }
        let Some((device, Device::Cuda(Some(cards)))) = self.device.as_ref().map(|it| (it, &it.get_ref().0)) else {
            return Ok((tp.unwrap_or(1), pp));
        };
        let listed = cards.len() as u32;
        let tp = tp.unwrap_or(listed.min(MAX_RANKS) / pp);
        let problem =
            || format!("group.device lists {listed} cards, and must list one for each of the group's tp × pp ranks");
        if listed == tp * pp { Ok((tp, pp)) } else { Err(ConfigError::at(device, problem())) }
    }

    fn node_names(&self, ranks: u32, nodes: &[Node]) -> Result<Vec<String>, ConfigError> {
        let Some(given) = &self.node else { return Ok(vec![nodes[0].name.clone()]) };
        let own = &given.get_ref().0;
        let names: Vec<_> = nodes.iter().filter(|node| node.address.is_some()).map(|node| &*node.name).collect();
        let problem = match own.iter().find(|name| !names.contains(&name.as_str())) {
            Some(name) if names.is_empty() => format!("is {name:?}, and there is no [[node]]"),
            Some(name) => format!("names {name:?}, and the nodes are {}", names.join(", ")),
            None if own.is_empty() || own.len() > ranks as usize => {
                format!("must name from 1 to tp × pp ({ranks}) nodes")
            }
            None => return Ok(own.clone()),
        };
        Err(ConfigError::at(given, format!("group.node {problem}")))
    }

    fn host_cache(&self, prefix_cache: bool) -> Result<HostCache, ConfigError> {
        match (&self.hicache_ratio, &self.hicache_size, &self.hicache_write_policy) {
            (Some(_), Some(size), _) => {
                Err(ConfigError::at(size, "group.hicache_size cannot be set together with hicache_ratio"))
            }
            (Some(ratio), ..) if !prefix_cache => {
                Err(ConfigError::at(ratio, "group.hicache_ratio needs prefix_cache to be true"))
            }
            (_, Some(size), _) if !prefix_cache => {
                Err(ConfigError::at(size, "group.hicache_size needs prefix_cache to be true"))
            }
            (Some(ratio), ..) => Ok(HostCache::Ratio(ratio.get_ref().0)),
            (_, Some(size), _) => Ok(HostCache::Bytes(size.get_ref().0)),
            (.., Some(policy)) => {
                Err(ConfigError::at(policy, "group.hicache_write_policy needs hicache_ratio or hicache_size"))
            }
            (None, None, None) => Ok(HostCache::None),
        }
    }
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
    pub fn ranks(&self) -> usize {
        (self.tp * self.pp) as usize
    }

    /// Those that its keys allow. The first is the one to take where nothing speaks for another.
    pub fn layouts(&self) -> Vec<Parallelism> {
        let allows = |split: &Split| {
            self.expert_parallel.is_none_or(|wanted| wanted == (*split != Split::Tensors))
                && self.data_parallel_attention.is_none_or(|wanted| wanted == (*split == Split::Requests))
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
        self.max_running_requests.div_ceil(parallelism.pools() as u32)
    }

    /// On one rank: a token for every stream, and the chunks of prompts.
    pub fn max_step_tokens(&self, model_config: &ModelConfig, parallelism: Parallelism) -> usize {
        (self.chunk_tokens(model_config, parallelism) + self.running_in_a_pool(parallelism)) as usize
    }

    pub fn keeps_prefixes(&self, model_config: &ModelConfig) -> bool {
        self.prefix_cache && model_config.can_reuse_prefixes()
    }
}
