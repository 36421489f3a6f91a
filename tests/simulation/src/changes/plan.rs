//! A toy cluster.toml and a toy plan: groups with a size, on nodes with a capacity.

use std::time::Duration;

use bulkhead_core::change::{AgentSummary, Edit, GroupSummary, PlanSummary};
use bulkhead_core::{AgentId, Fingerprint, GroupId};

pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub nodes: Vec<String>,
    pub groups: Vec<GroupEntry>,
    /// Agents read these only at their start, so a change to either replaces them all.
    pub release: u32,
    pub fingerprint: Fingerprint,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupEntry {
    pub name: String,
    pub node: String,
    pub size: u32,
    pub fails_to_load: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub version: u64,
    /// It settles which of two plans of one version is the later.
    pub stamp: u64,
    pub file: File,
    pub agents: Vec<PlannedAgent>,
    pub groups: Vec<PlannedGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedAgent {
    pub id: AgentId,
    pub node: String,
    pub release: u32,
    pub fingerprint: Fingerprint,
    pub is_retiring: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedGroup {
    pub id: GroupId,
    pub entry: GroupEntry,
    pub agent: AgentId,
    pub is_draining: bool,
}

impl Plan {
    pub fn order(&self) -> (u64, u64) {
        (self.version, self.stamp)
    }

    pub fn agent(&self, id: AgentId) -> Option<&PlannedAgent> {
        self.agents.iter().find(|agent| agent.id == id)
    }

    pub fn present_agent(&self, node: &str) -> Option<&PlannedAgent> {
        self.agents.iter().rfind(|agent| agent.node == node && !agent.is_retiring)
    }

    pub fn group(&self, id: GroupId) -> Option<&PlannedGroup> {
        self.groups.iter().find(|group| group.id == id)
    }

    pub fn fingerprint(&self, group: &PlannedGroup) -> Fingerprint {
        self.agent(group.agent).expect("an agent left the plan before its group").fingerprint
    }

    pub fn memory_on(&self, node: &str) -> u32 {
        self.groups.iter().filter(|group| group.entry.node == node).map(|group| group.entry.size).sum()
    }

    /// The plan for `file` on `agents`. A group that already runs as it should is left as it is.
    pub fn revise(&self, file: &File, agents: Vec<PlannedAgent>, random: &mut fastrand::Rng) -> Result<Self, String> {
        let mut groups = Vec::new();
        for entry in &file.groups {
            let agent = agents.iter().find(|agent| agent.node == entry.node).ok_or("its node is not running")?.id;
            let running = self.groups.iter().find(|group| group.entry == *entry && group.agent == agent);
            let id = running.map_or_else(|| GroupId(random.u32(..)), |group| group.id);
            groups.push(PlannedGroup { id, entry: entry.clone(), agent, is_draining: false });
        }
        Ok(Self { file: file.clone(), agents, groups, ..self.clone() })
    }

    pub fn edited(&self, edit: &Edit, target: &Self) -> Self {
        let mut next = self.clone();
        match edit {
            Edit::Configure => {
                next.file = target.file.clone();
                next.groups.iter_mut().for_each(|group| group.is_draining &= target.group(group.id).is_none());
            }
            Edit::AddGroup(id) => next.groups.extend(target.group(*id).cloned()),
            Edit::DrainGroup(id) => next.groups.iter_mut().for_each(|group| group.is_draining |= group.id == *id),
            Edit::RemoveGroup(id) => next.groups.retain(|group| group.id != *id),
            Edit::RetireAgents(ids) => next.agents.iter_mut().for_each(|it| it.is_retiring = ids.contains(&it.id)),
            Edit::Conclude => next.agents.retain(|agent| target.agent(agent.id).is_some()),
        }
        next
    }

    pub fn summary(&self) -> PlanSummary {
        let agent = |it: &PlannedAgent| AgentSummary { id: it.id, node: it.node.clone(), is_retiring: it.is_retiring };
        let group = |group: &PlannedGroup| GroupSummary {
            id: group.id,
            name: group.entry.name.clone(),
            agent: group.agent,
            model: Default::default(),
            fingerprint: self.fingerprint(group),
            is_draining: group.is_draining,
        };
        PlanSummary {
            version: self.version,
            agents: self.agents.iter().map(agent).collect(),
            groups: self.groups.iter().map(group).collect(),
            drain_timeout: DRAIN_TIMEOUT,
        }
    }
}
