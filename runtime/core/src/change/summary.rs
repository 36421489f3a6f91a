//! As much of a plan as a change needs to decide its steps.

use std::time::Duration;

use crate::{AgentId, Fingerprint, GroupId, ModelId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanSummary {
    pub version: u64,
    /// A node has two during an upgrade, the newer one last.
    pub agents: Vec<AgentSummary>,
    pub groups: Vec<GroupSummary>,
    pub drain_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentSummary {
    pub id: AgentId,
    pub node: String,
    pub is_retiring: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSummary {
    pub id: GroupId,
    pub name: String,
    /// The one that supervises it.
    pub agent: AgentId,
    pub model: ModelId,
    pub fingerprint: Fingerprint,
    pub is_draining: bool,
}

impl PlanSummary {
    pub fn agent(&self, id: AgentId) -> Option<&AgentSummary> {
        self.agents.iter().find(|agent| agent.id == id)
    }

    pub fn group(&self, id: GroupId) -> Option<&GroupSummary> {
        self.groups.iter().find(|group| group.id == id)
    }

    /// Whether the node has an agent that can take new groups.
    pub fn has_node(&self, node: &str) -> bool {
        self.agents.iter().any(|agent| agent.node == node && !agent.is_retiring)
    }
}
