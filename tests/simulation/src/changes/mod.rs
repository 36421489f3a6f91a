//! `clusterctl apply` and upgrades in virtual time: the real state machine, against toy nodes.

mod nodes;
mod plan;

use bulkhead_core::AgentId;
use bulkhead_core::change::{Action, Answer, Change, Ending, Failure, Request, Target};
pub use nodes::Nodes;
pub use plan::{File, GroupEntry};
use plan::{Plan, PlannedAgent};

/// One run of `clusterctl apply`. Dropping it is a kill.
pub struct Apply {
    machine: Change,
    outcome: Result<Answer, Failure>,
    goal: File,
    silent: Vec<AgentId>,
    plan: Plan,
    before: Plan,
    target: Plan,
}

impl Apply {
    /// `None` if no agent answers.
    pub fn start(nodes: &Nodes, goal: &File) -> Option<Self> {
        let plan = nodes.latest_plan()?.clone();
        let silent: Vec<_> = plan.agents.iter().map(|agent| agent.id).filter(|id| !nodes.answers(*id)).collect();
        let mut present = goal.nodes.iter().filter_map(|node| plan.present_agent(node));
        let replaces_agents = present.any(|it| (it.release, it.fingerprint) != (goal.release, goal.fingerprint));
        let request = Request { nodes: goal.nodes.clone(), replaces_agents, silent: silent.clone() };
        Some(Self {
            machine: Change::new(request, &plan.summary()),
            outcome: Ok(Answer::Done),
            goal: goal.clone(),
            silent,
            before: plan.clone(),
            target: plan.clone(),
            plan,
        })
    }

    /// Carries out one action.
    pub fn step(&mut self, nodes: &mut Nodes) -> Option<Ending> {
        self.act(nodes, false)
    }

    /// A signal arrives during the next action, so that a publication reaches only one agent.
    pub fn interrupt(&mut self, nodes: &mut Nodes) -> Option<Ending> {
        let known = self.plan.clone();
        let ending = self.act(nodes, true);
        self.plan = known;
        self.outcome = Err(Failure::Interrupted);
        ending
    }

    fn act(&mut self, nodes: &mut Nodes, is_cut_short: bool) -> Option<Ending> {
        let outcome = std::mem::replace(&mut self.outcome, Ok(Answer::Done));
        match self.machine.next(outcome, &self.plan.summary(), nodes.now) {
            Action::Finish(ending) => return Some(ending),
            action => self.outcome = self.perform(action, nodes, is_cut_short),
        }
        None
    }

    fn perform(&mut self, action: Action, nodes: &mut Nodes, is_cut_short: bool) -> Result<Answer, Failure> {
        let mut next = self.plan.clone();
        match action {
            Action::LaunchNodes(names) => {
                for node in names {
                    if nodes.cut_off.contains(&node) {
                        return Err(Failure::Other(format!("node {node} cannot be reached")));
                    }
                    next.agents.push(nodes.start_agent(&node, &self.goal, &self.plan));
                }
            }
            Action::StartSuccessor { node } => {
                if !self.plan.present_agent(&node).is_some_and(|agent| nodes.answers(agent.id)) {
                    return Err(Failure::Other(format!("node {node} does not answer")));
                }
                next.agents.push(nodes.start_agent(&node, &self.goal, &self.plan));
            }
            Action::Publish(edit) => next = self.plan.edited(&edit, &self.target),
            Action::Plan(target) => {
                self.target = self.work_out(target, nodes).map_err(Failure::Other)?;
                return Ok(Answer::Planned(self.target.summary()));
            }
            Action::FindRoom(mut groups) => {
                groups.retain(|id| {
                    let entry = &self.target.group(*id).expect("it asks about the target's groups").entry;
                    self.plan.memory_on(&entry.node) + entry.size <= nodes.capacity
                });
                return Ok(Answer::Fitting(groups));
            }
            Action::Observe { agents, .. } => {
                return Ok(Answer::Observed(agents.into_iter().map(|agent| nodes.status(agent)).collect()));
            }
            Action::AwaitUptake | Action::Report(_) | Action::Finish(_) => return Ok(Answer::Done),
        }
        self.plan = nodes.publish(next, &self.silent, is_cut_short)?;
        Ok(Answer::Done)
    }

    fn work_out(&mut self, target: Target, nodes: &mut Nodes) -> Result<Plan, String> {
        if target == Target::Goal {
            let agents = self.goal.nodes.iter().filter_map(|node| self.plan.present_agent(node)).cloned().collect();
            return self.plan.revise(&self.goal, agents, &mut nodes.random);
        }
        if let Some(later) = nodes.latest_plan().filter(|later| later.order() > self.plan.order()) {
            self.plan = later.clone();
        }
        let still_there = |old: &PlannedAgent| self.plan.agent(old.id).or(self.plan.present_agent(&old.node)).cloned();
        let agents = self.before.file.nodes.iter().filter_map(|node| self.before.present_agent(node));
        self.plan.revise(&self.before.file, agents.filter_map(still_there).collect(), &mut nodes.random)
    }
}
