//! Reads the `[[group]]` tables.

use std::path::Path;

use bulkhead_core::Role;
use serde::Deserialize;
use toml::Spanned;

use crate::document::ConfigError;
use crate::folders::resolve;
use crate::group::{
    CHUNK_TOKENS, Collectives, Device, DiskCache, Group, HostCache, KV_TOKENS, MAX_RANKS, ROLES, RUNNING, device,
    role_name,
};
use crate::model::{Model, reference};
use crate::node::Node;
use crate::replicas::{MAX_REPLICAS, ReplicaSet};
use crate::values::{Flag, Name, Text, choice, count, list, name, ratio, size, value_types};

const DEFAULT_DISK_BYTES: u64 = 20_000_000_000;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupTable {
    name: Option<Spanned<Name>>,
    role: Option<Spanned<RoleChoice>>,
    model: Option<Spanned<Text>>,
    replicas: Option<Spanned<Replicas>>,
    min_replicas: Option<Spanned<Replicas>>,
    max_replicas: Option<Spanned<Replicas>>,
    replica_nodes: Option<Spanned<NodeLists>>,
    workers: Option<Spanned<Flag>>,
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
    disk_cache_dir: Option<Spanned<Text>>,
    disk_cache_size: Option<Spanned<Size>>,
    numa_node: Option<NumaNode>,
    max_running_requests: Option<RunningRequests>,
    max_chunk_tokens: Option<ChunkTokens>,
    collectives: Option<CollectivesChoice>,
    hand_off: Option<UsesNccl>,
    cuda_graphs: Option<Flag>,
}

value_types! {
    RoleChoice(Option<Role>) = choice(&[&ROLES.map(|(name, role)| (name, Some(role)))[..], &[("auto", None)]].concat());
    Replicas(u32) = count(1..=MAX_REPLICAS);
    NodeLists(Vec<Vec<String>>) = list(|value| list(name)(value));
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

/// One group for each table, and the sets of those that have replicas. With no table, each model has a group with every
/// default.
pub fn resolve_all(
    tables: Vec<Spanned<GroupTable>>,
    (models, nodes): (&[Model], &[Node]),
    base: &Path,
) -> Result<(Vec<Group>, Vec<ReplicaSet>), ConfigError> {
    let default = |model: &Model| GroupTable {
        model: Some(Spanned::new(0..0, Text(model.served_name().into()))),
        ..GroupTable::default()
    };
    let defaults = Vec::from_iter(models.iter().filter(|_| tables.is_empty()).map(default));
    let (mut groups, mut sets) = (Vec::new(), Vec::new());
    for table in tables.into_iter().map(Spanned::into_inner).chain(defaults) {
        let mut group = table.resolve(&groups, (models, nodes), base)?;
        if let Some(set) = table.replica_set(&group, nodes)? {
            group.nodes = set.nodes.first().cloned().unwrap_or(group.nodes);
            sets.push(set);
        }
        groups.push(group);
    }
    Ok((groups, sets))
}

impl GroupTable {
    fn resolve(
        &self,
        earlier: &[Group],
        (models, nodes): (&[Model], &[Node]),
        base: &Path,
    ) -> Result<Group, ConfigError> {
        let role = self.role.as_ref().map_or(Some(Role::Both), |it| it.get_ref().0);
        let prefix_cache = self.prefix_cache.as_ref().is_none_or(|it| it.0);
        let (tp, pp) = self.ranks()?;
        let expert_parallel = self.expert_parallel.as_ref().map(|it| it.0);
        if let Some(given) =
            self.data_parallel_attention.as_ref().filter(|it| it.get_ref().0 && expert_parallel == Some(false))
        {
            return Err(ConfigError::at(given, "group.data_parallel_attention needs expert_parallel, which is false"));
        }
        let own_nodes = self.node.as_ref().map(|it| check_nodes("node", it, &it.get_ref().0, tp * pp, nodes));
        Ok(Group {
            name: self.unique_name(role.map_or("auto", role_name), earlier)?,
            role: role.unwrap_or(Role::Decode),
            has_automatic_role: role.is_none(),
            model: reference("group.model", self.model.as_ref(), models)?,
            replica_of: None,
            tp,
            pp,
            expert_parallel,
            data_parallel_attention: self.data_parallel_attention.as_ref().map(|it| it.get_ref().0),
            nodes: own_nodes.transpose()?.unwrap_or(vec![nodes[0].name.clone()]),
            host_cache: self.host_cache(prefix_cache)?,
            disk_cache: self.disk_cache(prefix_cache, base)?,
            device: self.device.as_ref().map_or(Device::Auto, |it| it.get_ref().0.clone()),
            kv_tokens: self.kv_tokens.as_ref().map(|it| it.0),
            max_running_requests: self.max_running_requests.as_ref().map_or(256, |it| it.0),
            max_chunk_tokens: self.max_chunk_tokens.as_ref().map_or(2048, |it| it.0),
            collectives: self.collectives.as_ref().map_or(Collectives::SharedMemory, |it| it.0),
            // Two groups that sent to each other over NCCL could each wait for the other.
            nccl_hand_off: role.is_some() && self.hand_off.as_ref().is_none_or(|it| it.0),
            cuda_graphs: self.cuda_graphs.as_ref().is_none_or(|it| it.0),
            prefix_cache,
            writes_through: self.hicache_write_policy.as_ref().is_none_or(|it| it.get_ref().0),
            numa_node: self.numa_node.as_ref().map(|it| it.0),
        })
    }

    /// `None` if it says nothing of replicas.
    fn replica_set(&self, group: &Group, nodes: &[Node]) -> Result<Option<ReplicaSet>, ConfigError> {
        let counts = [&self.max_replicas, &self.replicas, &self.min_replicas];
        let [most, stated, least] = counts.map(|given| given.as_ref().map(|it| it.get_ref().0));
        let workers = self.workers.as_ref().filter(|it| it.get_ref().0);
        let automatic = self.role.as_ref().filter(|_| group.has_automatic_role);
        let others =
            [self.replica_nodes.as_ref().map(Spanned::span), workers.map(Spanned::span), automatic.map(Spanned::span)];
        let mut places = counts.into_iter().flatten().map(Spanned::span).chain(others.into_iter().flatten());
        let Some(place) = places.next().map(|span| Spanned::new(span, ())) else { return Ok(None) };

        let mut set_nodes = Vec::new();
        if let Some(given) = &self.replica_nodes {
            if self.node.is_some() || workers.is_some() {
                return Err(ConfigError::at(given, "group.replica_nodes cannot be set together with node or workers"));
            }
            let check = |own: &Vec<String>| check_nodes("replica_nodes", given, own, group.ranks() as u32, nodes);
            set_nodes = given.get_ref().0.iter().map(check).collect::<Result<_, _>>()?;
        }
        if let Some(given) = workers.filter(|_| self.node.is_some() || nodes[0].address.is_none()) {
            return Err(ConfigError::at(given, "group.workers needs a [[node]] to join, and no group.node"));
        }
        let fewest = if group.has_automatic_role { 2 } else { 1 };
        let bounds = most.map(|most| [least.unwrap_or(fewest), most]);
        let replicas =
            stated.or(least).unwrap_or(if bounds.is_some() { fewest } else { fewest.max(set_nodes.len() as u32) });
        let set = ReplicaSet {
            template: group.clone(),
            replicas,
            bounds,
            nodes: set_nodes,
            is_of_workers: workers.is_some(),
        };
        let [lowest, highest] = bounds.unwrap_or([replicas; 2]);
        let problem = if least.is_some() && most.is_none() {
            "group.min_replicas needs max_replicas"
        } else if lowest < fewest || highest < fewest {
            "role = \"auto\" needs at least 2 replicas"
        } else if !(lowest..=highest).contains(&replicas) {
            "group.max_replicas must be at least min_replicas, and replicas must lie between them"
        } else if highest > set.most_replicas() {
            "replicas on one node cannot share the cards that group.device lists; set device = \"cuda\""
        } else {
            return Ok(Some(set));
        };
        Err(ConfigError::at(&place, problem))
    }

    fn disk_cache(&self, prefix_cache: bool, base: &Path) -> Result<Option<DiskCache>, ConfigError> {
        match (&self.disk_cache_dir, &self.disk_cache_size) {
            (None, None) => Ok(None),
            (None, Some(size)) => Err(ConfigError::at(size, "group.disk_cache_size needs disk_cache_dir")),
            (Some(folder), _) if !prefix_cache => {
                Err(ConfigError::at(folder, "group.disk_cache_dir needs prefix_cache to be true"))
            }
            (Some(folder), size) => Ok(Some(DiskCache {
                folder: resolve(base, &folder.get_ref().0),
                bytes: size.as_ref().map_or(DEFAULT_DISK_BYTES, |it| it.get_ref().0),
            })),
        }
    }

    fn unique_name(&self, role: &str, earlier: &[Group]) -> Result<String, ConfigError> {
        let is_taken = |name: &str| earlier.iter().any(|group| group.name == name);
        match self.name.as_ref().map(|given| (given, &given.get_ref().0)) {
            Some((given, name)) if is_taken(name) => {
                Err(ConfigError::at(given, format!("group.name is {name:?}, and so is an earlier group's")))
            }
            Some((_, name)) => Ok(name.clone()),
            None => Ok((0..).map(|number| format!("{role}-{number}")).find(|name| !is_taken(name)).unwrap_or_default()),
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

fn check_nodes<T>(
    key: &str,
    place: &Spanned<T>,
    own: &[String],
    ranks: u32,
    nodes: &[Node],
) -> Result<Vec<String>, ConfigError> {
    let names: Vec<_> = nodes.iter().filter(|node| node.address.is_some()).map(|node| &*node.name).collect();
    let problem = match own.iter().find(|name| !names.contains(&name.as_str())) {
        Some(name) if names.is_empty() => format!("is {name:?}, and there is no [[node]]"),
        Some(name) => format!("names {name:?}, and the nodes are {}", names.join(", ")),
        None if own.is_empty() || own.len() > ranks as usize => format!("must name from 1 to tp × pp ({ranks}) nodes"),
        None => return Ok(own.to_vec()),
    };
    Err(ConfigError::at(place, format!("group.{key} {problem}")))
}
