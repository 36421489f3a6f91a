//! What a change asks of whoever drives it, and what it is told in return.

use std::time::Duration;

use super::summary::PlanSummary;
use crate::{AgentId, GroupId};

/// Each is answered with [`Answer::Done`], unless it says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Start an agent on each of these nodes. They add themselves to the plan.
    LaunchNodes(Vec<String>),
    /// Have the node's agent start the one that will replace it, and add that to the plan.
    StartSuccessor {
        node: String,
    },
    /// Work out the plan to move to, and answer with [`Answer::Planned`].
    Plan(Target),
    /// Answer with [`Answer::Fitting`]: those of the target's groups for which there is memory beside all that run.
    FindRoom(Vec<GroupId>),
    /// Make the next version of the plan, and send it to the agents.
    Publish(Edit),
    /// Wait until every router has the plan's keys and models, and every group the size of its pool.
    AwaitUptake,
    /// Ask these agents how they are, and answer with [`Answer::Observed`].
    Observe {
        agents: Vec<AgentId>,
        after: Duration,
    },
    Report(Progress),
    /// The last action.
    Finish(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Goal,
    /// The cluster as it was when the change began. Fetch the latest plan first, since a publication may have been
    /// cut off.
    Before,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// Take the target's settings. A group that is draining and that the target keeps serves again.
    Configure,
    AddGroup(GroupId),
    DrainGroup(GroupId),
    RemoveGroup(GroupId),
    RetireAgents(Vec<AgentId>),
    /// Drop the agents and nodes that the target does not have.
    Conclude,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Planned(PlanSummary),
    Fitting(Vec<GroupId>),
    /// For each agent that was asked, its status or why it gave none.
    Observed(Vec<Result<AgentStatus, String>>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentStatus {
    pub plan_version: u64,
    /// Its own groups, and what it has heard of the others.
    pub groups: Vec<(GroupId, GroupStatus)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GroupStatus {
    /// For the first time, or after a failure.
    Starting {
        requests: u32,
    },
    Ready {
        requests: u32,
    },
    Failed {
        cause: String,
    },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the change was interrupted")]
    Interrupted,
    #[error("something else changed the cluster at the same time")]
    Overtaken,
    #[error("{0}")]
    Other(String),
}

/// A line for the operator.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Starting { group: String },
    Draining { group: String, to_the_last_stream: bool },
    Retiring { nodes: Vec<String> },
    RollingBack { cause: Failure },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Done,
    RolledBack {
        cause: Failure,
    },
    RollbackFailed {
        cause: Failure,
        second: Failure,
    },
    /// The groups have moved, and agents that were replaced may be left.
    HalfDone {
        cause: Failure,
    },
    Overtaken,
}
