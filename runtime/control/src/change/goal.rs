//! What a change is to bring about, and how that differs from what runs.

use std::collections::BTreeSet;

use bulkhead_config::{Config, difference};
use bulkhead_planner::plan::{Agent, Plan};

pub struct Goal {
    pub config: Config,
    /// Groups to start anew, though they have not changed.
    pub renewed: Vec<u32>,
    pub agents: Agents,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Agents {
    Keep,
    /// With the binary that each has.
    Restart,
    /// With this binary.
    Upgrade,
}

impl Goal {
    /// With a line for each difference from what runs. After a change that was cut off, that is not what the plan's
    /// configuration says.
    pub fn of(config: Config, plan: &Plan) -> anyhow::Result<(Self, Vec<String>)> {
        let mut running = plan.config.clone();
        running.nodes.retain(|node| plan.present_agent(&node.name).is_some());
        running.groups = plan.groups.iter().filter(|group| !group.is_draining).map(|it| it.config.clone()).collect();
        let mut lines = difference::between(&running, &config)?;
        let is_outdated =
            |agent: &Agent| config.node(&agent.node.name).is_some() && agent.settings != config.settings();
        let agents = if plan.present_agents().iter().any(is_outdated) { Agents::Restart } else { Agents::Keep };
        if agents == Agents::Restart {
            lines.push(
                "Every process is replaced, a group at a time, since some settings are read only at the start.".into(),
            );
        }
        let names = BTreeSet::from_iter(running.groups.iter().map(|group| &group.name));
        let has_leftovers = plan.agents.len() != plan.config.nodes.len() || plan.groups.len() != names.len();
        if has_leftovers || plan.changed_by.is_some() || plan.models.iter().any(|model| !model.is_wanted) {
            lines.push("An earlier change is under way, or was cut off. What is left of it is tidied up.".into());
        }
        Ok((Self { config, renewed: Vec::new(), agents }, lines))
    }
}
