//! What a node supervisor is told to be. It starts and stops groups until it matches.

use bulkhead_core::GroupId;
use bulkhead_grammar::Workers;
use bulkhead_proto::internal::{GroupView, Terms};

use crate::Launch;

#[derive(Clone, Default)]
pub struct Topology {
    pub version: u64,
    /// All the cluster's.
    pub groups: Vec<Member>,
    pub neighbours: Vec<Neighbour>,
    pub terms: Terms,
    /// Its router is to finish what it has, and then it is to stop.
    pub is_retiring: bool,
}

#[derive(Clone)]
pub struct Member {
    /// As it is before it has started.
    pub view: GroupView,
    /// Only if this supervisor is its own.
    pub spec: Option<GroupSpec>,
}

#[derive(Clone)]
pub struct GroupSpec {
    pub name: String,
    pub model_key: u64,
    pub scheduler: bulkhead_core::scheduler::SchedulerConfig,
    pub kv: bulkhead_core::kv::KvConfig,
    pub cache: bulkhead_core::kv::CacheConfig,
    pub supervision: bulkhead_core::supervision::SupervisionConfig,
    /// For each rank that is on another node, that node supervisor's address.
    pub hosts: Vec<Option<String>>,
    /// It changes with the weights and with the pool's size, and the ranks then load again in their processes.
    pub loadout: u64,
    /// What each rank is told for that.
    pub rank_loadouts: Vec<String>,
}

/// Another of the cluster's node supervisors.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    pub address: String,
    /// Its node's name, unless that is this node.
    pub node: Option<String>,
}

/// Makes this node's processes.
pub trait ChildFactory: Send + Sync {
    fn router(&self) -> Launch;

    /// All the node's groups of one model share them.
    fn grammar_workers(&self, model_key: u64) -> Workers;

    fn rank(&self, group: GroupId, rank: usize, life: u64) -> Launch;
}

impl Topology {
    pub(crate) fn member(&self, group: GroupId) -> Option<&Member> {
        self.groups.iter().find(|member| member.view.id == group.0)
    }
}
