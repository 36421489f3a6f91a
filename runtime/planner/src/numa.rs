//! A machine's NUMA nodes, and which of them each rank is bound to.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::ensure;
use bulkhead_cuda::Card;
use bulkhead_platform::{numa_node_of, numa_nodes};
use serde::{Deserialize, Serialize};

use bulkhead_config::Group;

pub const SYSFS: &str = "/sys";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Numa {
    /// Of each node that has CPUs.
    pub available_bytes: BTreeMap<u32, u64>,
    /// Each card's node, by its ordinal.
    of_cards: BTreeMap<usize, u32>,
}

impl Numa {
    pub fn read(sys: &Path, cards: &[Card]) -> Self {
        let usable = numa_nodes(sys).into_iter().filter(|node| !node.cpus.is_empty());
        let mut numa =
            Self { available_bytes: usable.map(|it| (it.id, it.available_bytes)).collect(), ..Self::default() };
        numa.locate(sys, cards);
        numa
    }

    /// With one node there is nothing for a rank to follow.
    pub fn locate(&mut self, sys: &Path, cards: &[Card]) {
        let is_usable = |node: &u32| self.available_bytes.len() > 1 && self.available_bytes.contains_key(node);
        let locate = |card: &Card| Some((card.ordinal, numa_node_of(sys, &card.bus_id).filter(is_usable)?));
        self.of_cards = cards.iter().filter_map(locate).collect();
    }

    /// A host whose memory is divided equally among the nodes up to the last that a group names.
    pub fn imagine(groups: &[&Group], host_bytes: u64) -> Self {
        let count = groups.iter().filter_map(|group| group.numa_node).max().map_or(0, |last| last + 1);
        Self { available_bytes: (0..count).map(|id| (id, host_bytes / u64::from(count))).collect(), ..Self::default() }
    }

    /// A rank follows its card unless its group names a node.
    pub fn place(&self, group: &Group, card: Option<usize>) -> anyhow::Result<Option<u32>> {
        let Some(node) = group.numa_node else { return Ok(card.and_then(|card| self.of_cards.get(&card).copied())) };
        let name = &group.name;
        let usable = Vec::from_iter(self.available_bytes.keys());
        ensure!(usable.contains(&&node), "group {name} has numa_node = {node}, and those with CPUs are {usable:?}");
        Ok(Some(node))
    }
}
