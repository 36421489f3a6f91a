//! What a change waits for between its actions, and for how long.

use std::time::Duration;

use super::protocol::{Action, AgentStatus, Failure, GroupStatus};
use super::summary::{GroupSummary, PlanSummary};
use crate::{AgentId, GroupId, Time};

const POLL: Duration = Duration::from_millis(50);
/// The other agents hear of a group's state within this.
const STATE_TIMEOUT: Duration = Duration::from_secs(5);
const PLAN_TIMEOUT: Duration = Duration::from_secs(20);
/// One idle poll is not enough, since a request may be on its way from a router that had not heard of the drain.
const IDLE_POLLS: u32 = 3;

pub(super) enum Condition {
    /// It has no limit: however long the weights take, the watchdog ends a load that makes no progress.
    Loaded(GroupSummary),
    /// `new` has loaded, or `old` does not serve either.
    Replaced {
        old: GroupSummary,
        new: GroupSummary,
    },
    AllSeeReady(GroupId),
    Idle {
        group: GroupSummary,
        patience: Duration,
        /// If given, its patience ends only while one of these is ready to take its streams.
        heirs: Option<Vec<GroupId>>,
    },
    AllHavePlan,
    /// It has no limit: a router that retires accepts nothing more, and finishes its streams however long they take.
    Stopped(Vec<AgentId>),
}

pub(super) struct Wait {
    condition: Condition,
    since: Time,
    has_polled: bool,
    idle_polls: u32,
}

impl Wait {
    pub fn new(condition: Condition, now: Time) -> Self {
        Self { condition, since: now, has_polled: false, idle_polls: 0 }
    }

    pub fn action(&self, plan: &PlanSummary, silent: &[AgentId]) -> Action {
        let mut agents = match &self.condition {
            Condition::Loaded(group) | Condition::Idle { group, .. } => vec![group.agent],
            Condition::Replaced { new, .. } => vec![new.agent],
            Condition::AllSeeReady(_) | Condition::AllHavePlan => plan.agents.iter().map(|agent| agent.id).collect(),
            Condition::Stopped(agents) => agents.clone(),
        };
        agents.retain(|agent| !silent.contains(agent));
        Action::Observe { agents, after: if self.has_polled { POLL } else { Duration::ZERO } }
    }

    pub fn is_over(
        &mut self,
        statuses: &[Result<AgentStatus, String>],
        plan: &PlanSummary,
        now: Time,
    ) -> Result<bool, Failure> {
        self.has_polled = true;
        let answers = || statuses.iter().flatten();
        // What this waits for may never come, if the later plan has taken it back.
        if answers().any(|status| status.plan_version > plan.version) {
            return Err(Failure::Overtaken);
        }
        let waited = now - self.since;
        Ok(match &self.condition {
            Condition::Loaded(group) => is_loaded(group, statuses.first())?,
            Condition::Replaced { old, new } => {
                !answers().any(|status| status.is_ready(old.id)) || is_loaded(new, statuses.first())?
            }
            Condition::AllSeeReady(group) => answers().all(|status| status.is_ready(*group)) || waited >= STATE_TIMEOUT,
            Condition::Idle { group, patience, heirs } => {
                let is_ready = |heir: &GroupId| answers().any(|status| status.is_ready(*heir));
                let can_move = heirs.as_ref().is_none_or(|heirs| heirs.iter().any(is_ready));
                let is_busy = answers().filter_map(|status| status.group(group.id)).any(GroupStatus::has_requests);
                self.idle_polls = if is_busy { 0 } else { self.idle_polls + 1 };
                self.idle_polls > IDLE_POLLS || can_move && waited >= *patience
            }
            Condition::AllHavePlan => {
                answers().all(|status| status.plan_version == plan.version) || waited >= PLAN_TIMEOUT
            }
            Condition::Stopped(_) => answers().next().is_none(),
        })
    }
}

fn is_loaded(group: &GroupSummary, status: Option<&Result<AgentStatus, String>>) -> Result<bool, Failure> {
    let silence = format!("the node of {} does not answer", group.name);
    match status {
        None => Err(Failure::Other(silence)),
        Some(Err(cause)) => Err(Failure::Other(format!("{silence}: {cause}"))),
        Some(Ok(status)) => match status.group(group.id) {
            Some(GroupStatus::Failed { cause }) => Err(Failure::Other(cause.clone())),
            Some(GroupStatus::Ready { .. }) => Ok(true),
            Some(GroupStatus::Starting { .. }) | None => Ok(false),
        },
    }
}

impl AgentStatus {
    fn is_ready(&self, group: GroupId) -> bool {
        matches!(self.group(group), Some(GroupStatus::Ready { .. }))
    }

    fn group(&self, id: GroupId) -> Option<&GroupStatus> {
        self.groups.iter().find(|(group, _)| *group == id).map(|(_, status)| status)
    }
}

impl GroupStatus {
    fn has_requests(&self) -> bool {
        matches!(self, Self::Starting { requests } | Self::Ready { requests } if *requests > 0)
    }
}
