//! The replicas of a `[[group]]`. Each is a group of its own: the first has the table's name, and the others a number too.

use anyhow::{Context, ensure};
use bulkhead_core::Role;
use serde::{Deserialize, Serialize};

use crate::{Config, Group, Node};

pub const MAX_REPLICAS: u32 = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaSet {
    pub template: Group,
    /// How many it starts with.
    pub replicas: u32,
    /// The least and the most, if their number follows the load.
    pub bounds: Option<[u32; 2]>,
    /// Replicas take these in turn. With none, all have the template's.
    pub nodes: Vec<Vec<String>>,
    /// Each replica is a node that joins and leaves by itself.
    pub is_of_workers: bool,
}

impl ReplicaSet {
    pub fn name(&self) -> &str {
        &self.template.name
    }

    /// Cards that are listed are for one replica on each node.
    pub(crate) fn most_replicas(&self) -> u32 {
        let has_own_cards = self.template.cards().is_none() || self.is_of_workers;
        if has_own_cards { MAX_REPLICAS } else { self.nodes.len().max(1) as u32 }
    }

    /// `roles`, cut or filled up to `count`.
    fn resize(&self, mut roles: Vec<Role>, count: usize) -> Vec<Role> {
        roles.truncate(if self.template.has_automatic_role { count } else { 0 });
        while roles.len() < count {
            let decoding = roles.iter().filter(|role| **role == Role::Decode).count();
            let scarcer = if 2 * decoding > roles.len() { Role::Prefill } else { Role::Decode };
            roles.push(if self.template.has_automatic_role { scarcer } else { self.template.role });
        }
        roles
    }
}

impl Group {
    pub fn set_name(&self) -> &str {
        self.replica_of.as_ref().unwrap_or(&self.name)
    }
}

impl Config {
    pub fn replicas_of<'a>(&'a self, set: &'a str) -> impl Iterator<Item = &'a Group> {
        self.groups.iter().filter(move |group| group.set_name() == set)
    }

    pub fn roles_of(&self, set: &str) -> Vec<Role> {
        self.replicas_of(set).map(|group| group.role).collect()
    }

    /// A group whose table says nothing of replicas is a set of one.
    pub fn replica_set(&self, name: &str) -> anyhow::Result<ReplicaSet> {
        let first_replicas = || self.groups.iter().filter(|group| group.replica_of.is_none());
        let lone = first_replicas().find(|group| group.name == name).map(|group| ReplicaSet {
            template: group.clone(),
            replicas: 1,
            bounds: None,
            nodes: Vec::new(),
            is_of_workers: false,
        });
        self.replica_sets.iter().find(|set| set.name() == name).cloned().or(lone).with_context(|| {
            let of_workers = self.replica_sets.iter().filter(|set| set.is_of_workers).map(ReplicaSet::name);
            let names = Vec::from_iter(first_replicas().map(|group| &*group.name).chain(of_workers));
            format!("there is no [[group]] named {name:?}; there is {}", names.join(", "))
        })
    }

    pub fn scale(&mut self, name: &str, count: u32) -> anyhow::Result<()> {
        let set = self.replica_set(name)?;
        ensure!(
            !set.is_of_workers,
            "each replica of {name} is a worker, so start or stop those; on Kubernetes, use `kubectl scale`"
        );
        let [least, most] = set.bounds.unwrap_or([1, set.most_replicas()]);
        let why = match (set.bounds, most) {
            (Some(_), _) => " (min_replicas and max_replicas)",
            (None, MAX_REPLICAS) => "",
            (None, _) => ", since its device lists its cards",
        };
        ensure!((least..=most).contains(&count), "{name} can have from {least} to {most} replicas{why}");
        self.set_roles(&set, &set.resize(self.roles_of(name), count as usize));
        Ok(())
    }

    /// Gives the set a replica for each role. It is the last ones that go.
    pub fn set_roles(&mut self, set: &ReplicaSet, roles: &[Role]) {
        let mut roles_left = roles.iter();
        self.groups.retain_mut(|group| {
            group.set_name() != set.name() || roles_left.next().map(|role| group.role = *role).is_some()
        });
        for (index, role) in roles.iter().enumerate().skip(self.replicas_of(set.name()).count()) {
            self.add_replica(set, *role, set.nodes.iter().cycle().nth(index).unwrap_or(&set.template.nodes).clone());
        }
    }

    fn add_replica(&mut self, set: &ReplicaSet, role: Role, nodes: Vec<String>) {
        let is_taken = |name: &String| self.groups.iter().any(|group| group.name == *name);
        let numbered = (u32::from(!set.is_of_workers)..).map(|number| format!("{}.{number}", set.name()));
        let own = (!set.is_of_workers).then(|| set.name().to_owned());
        let name = own.into_iter().chain(numbered).find(|name| !is_taken(name)).unwrap_or_default();
        let replica_of = (name != set.name()).then(|| set.name().to_owned());
        let last = self.groups.iter().rposition(|group| group.set_name() == set.name());
        let replica = Group { name, replica_of, role, nodes, ..set.template.clone() };
        self.groups.insert(last.map_or(self.groups.len(), |last| last + 1), replica);
    }

    /// In place of any worker of that name or at that address.
    pub fn add_worker(&mut self, set: &str, node: Node) -> anyhow::Result<()> {
        let set = self.replica_set(set)?;
        ensure!(set.is_of_workers, "group {} does not have workers = true", set.name());
        let is_namesake = |other: &Node| other.name == node.name || other.address == node.address;
        self.remove_workers(is_namesake);
        ensure!(!self.nodes.iter().any(is_namesake), "a [[node]] has the worker's name or its address");
        let roles = self.roles_of(set.name());
        ensure!(roles.len() < MAX_REPLICAS as usize, "group {} has its {MAX_REPLICAS} replicas", set.name());
        self.add_replica(&set, set.resize(roles.clone(), roles.len() + 1)[roles.len()], vec![node.name.clone()]);
        self.nodes.push(node);
        Ok(())
    }

    pub fn remove_workers(&mut self, is_gone: impl Fn(&Node) -> bool) {
        let gone = Vec::from_iter(self.nodes.extract_if(.., |node| node.is_worker && is_gone(node)));
        self.groups.retain(|group| gone.iter().all(|node| group.nodes[0] != node.name));
    }

    /// What the load or the workers have decided, as far as this file allows.
    pub(crate) fn carry_over_replicas(&mut self, running: &Self) {
        for set in self.replica_sets.clone() {
            let roles = running.roles_of(set.name());
            if !set.is_of_workers {
                let follows_load = set.bounds.filter(|_| !roles.is_empty());
                let count = follows_load.map_or(set.replicas, |[least, most]| (roles.len() as u32).clamp(least, most));
                let were_automatic = running.replicas_of(set.name()).all(|group| group.has_automatic_role);
                self.set_roles(&set, &set.resize(if were_automatic { roles } else { Vec::new() }, count as usize));
                continue;
            }
            for Group { name, replica_of, nodes, role, .. } in running.replicas_of(set.name()).cloned() {
                let Some(worker) = running.node(&nodes[0]).filter(|node| node.is_worker) else { continue };
                let role = if set.template.has_automatic_role && role != Role::Both { role } else { set.template.role };
                self.nodes.push(worker.clone());
                self.groups.push(Group { name, replica_of, nodes, role, ..set.template.clone() });
            }
        }
    }

    /// For the first time, from tables that each gave one group.
    pub fn expand_replicas(&mut self) {
        for set in self.replica_sets.clone() {
            let count = if set.is_of_workers { 0 } else { set.replicas };
            self.set_roles(&set, &set.resize(Vec::new(), count as usize));
        }
    }
}
