//! Takes a running cluster from its plan to another, a group at a time, and back again if that fails.
//!
//! The machine only ever compares what runs with what should. So an upgrade, a rollback and the tidying up after a
//! change that was cut off are all the same steps. It asks for one [`Action`] at a time, and is told how that went.
//!
//! A change has three stages. It prepares agents and moves groups, all of which can be undone. Then it retires the
//! agents that it has replaced, which cannot.

mod protocol;
mod summary;
mod wait;

use std::collections::VecDeque;
use std::time::Duration;

pub use protocol::{Action, AgentStatus, Answer, Edit, Ending, Failure, GroupStatus, Progress, Target};
pub use summary::{AgentSummary, GroupSummary, PlanSummary};
use wait::{Condition, Wait};

use crate::{AgentId, GroupId, Time};

/// What a change must do besides moving groups.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The nodes that the cluster should have in the end.
    pub nodes: Vec<String>,
    /// Whether each node gets a new agent, as in an upgrade.
    pub replaces_agents: bool,
    /// The agents that did not answer at the start. No step waits for them.
    pub silent: Vec<AgentId>,
}

enum Step {
    Do(Action),
    Await(Condition),
}

enum Stage {
    Moving,
    Retiring,
    RollingBack { cause: Failure },
}

pub struct Change {
    silent: Vec<AgentId>,
    stage: Stage,
    /// Empty until the first [`Action::Plan`] is answered.
    target: PlanSummary,
    steps: VecDeque<Step>,
    wait: Option<Wait>,
    /// Whether `steps` holds the last steps of the change.
    is_concluding: bool,
}

impl Change {
    pub fn new(request: Request, plan: &PlanSummary) -> Self {
        let mut steps = VecDeque::new();
        let new_nodes: Vec<_> = request.nodes.iter().filter(|node| !plan.has_node(node)).cloned().collect();
        if !new_nodes.is_empty() {
            steps.push_back(Step::Do(Action::LaunchNodes(new_nodes)));
        }
        // Every node gets its new agent before any group moves, since a group may have ranks on several.
        if request.replaces_agents {
            steps.extend(request.nodes.into_iter().map(|node| Step::Do(Action::StartSuccessor { node })));
        }
        steps.push_back(Step::Do(Action::Plan(Target::Goal)));
        let target = PlanSummary::default();
        Self { silent: request.silent, stage: Stage::Moving, target, steps, wait: None, is_concluding: false }
    }

    /// The next action, given the outcome of the last one and the plan as it stands. Begin with [`Answer::Done`].
    pub fn next(&mut self, outcome: Result<Answer, Failure>, plan: &PlanSummary, now: Time) -> Action {
        if let Err(failure) = outcome.and_then(|answer| self.take_answer(answer, plan, now)) {
            return self.fail(failure);
        }
        loop {
            if let Some(wait) = &self.wait {
                return wait.action(plan, &self.silent);
            }
            match self.steps.pop_front() {
                Some(Step::Do(action)) => return action,
                Some(Step::Await(condition)) => self.wait = Some(Wait::new(condition, now)),
                None if self.is_concluding => return Action::Finish(self.ending()),
                None => self.compare(plan),
            }
        }
    }

    fn take_answer(&mut self, answer: Answer, plan: &PlanSummary, now: Time) -> Result<(), Failure> {
        match answer {
            Answer::Done => {}
            Answer::Planned(target) => {
                self.target = target;
                self.steps.extend([Step::Do(Action::Publish(Edit::Configure)), Step::Do(Action::AwaitUptake)]);
            }
            Answer::Fitting(groups) => self.make_progress(groups.first().copied(), plan),
            Answer::Observed(statuses) => {
                if self.wait.as_mut().map(|wait| wait.is_over(&statuses, plan, now)).transpose()? == Some(true) {
                    self.wait = None;
                }
            }
        }
        Ok(())
    }

    fn incoming<'a>(&'a self, plan: &'a PlanSummary) -> impl Iterator<Item = &'a GroupSummary> {
        self.target.groups.iter().filter(|group| plan.group(group.id).is_none())
    }

    fn outgoing<'a>(&self, plan: &'a PlanSummary) -> impl Iterator<Item = &'a GroupSummary> {
        plan.groups.iter().filter(|group| self.target.group(group.id).is_none())
    }

    fn compare(&mut self, plan: &PlanSummary) {
        let incoming: Vec<_> = self.incoming(plan).map(|group| group.id).collect();
        let has_outgoing = self.outgoing(plan).next().is_some();
        match (incoming.first().copied(), has_outgoing) {
            (None, false) => self.conclude(plan),
            (Some(_), true) => self.steps.push_back(Step::Do(Action::FindRoom(incoming))),
            (first, _) => self.make_progress(first, plan),
        }
    }

    /// Starts `fitting` and then stops the group that it replaces. If nothing fits, it stops a group to make room.
    fn make_progress(&mut self, fitting: Option<GroupId>, plan: &PlanSummary) {
        let namesake = |new: &GroupSummary| self.outgoing(plan).find(|old| old.name == new.name);
        let new = fitting.and_then(|id| self.target.group(id));
        let old = match new {
            Some(new) => namesake(new),
            None => self.incoming(plan).next().and_then(namesake).or_else(|| self.outgoing(plan).next()),
        };
        let starting = new.map(start_steps).into_iter().flatten();
        // A change that was cut off may have left the replacement in the plan, and still loading.
        let left_over = |old: &GroupSummary| {
            let new = self.target.groups.iter().find(|new| new.name == old.name && plan.group(new.id).is_some())?;
            Some(Step::Await(Condition::Replaced { old: old.clone(), new: new.clone() }))
        };
        let starting = starting.chain(old.and_then(left_over));
        let stopping = old.map(|old| self.stop_steps(old, new, plan)).into_iter().flatten();
        self.steps.extend(starting.chain(stopping));
    }

    /// Streams that are left after the drain move to another group, and go on with the same bits. Where no other group
    /// gives those, they are all waited for. One that is leaving too counts only while it is ready: it may never load.
    fn stop_steps(&self, group: &GroupSummary, replacement: Option<&GroupSummary>, plan: &PlanSummary) -> [Step; 5] {
        let is_alike = |other: &GroupSummary| (other.model, other.fingerprint) == (group.model, group.fingerprint);
        let stays = |other: &&GroupSummary| other.id != group.id && other.model == group.model && !other.is_draining;
        let is_silent = self.silent.contains(&group.agent);
        let heirs = (!is_silent && !self.target.groups.iter().any(is_alike))
            .then(|| Vec::from_iter(plan.groups.iter().filter(stays).filter(|it| is_alike(it)).map(|it| it.id)));
        let can_move = heirs.as_ref().is_none_or(|heirs| !heirs.is_empty());
        // With no other group, a drain would only keep new requests waiting for longer.
        let has_other = plan.groups.iter().find(stays).or(replacement).is_some();
        let patience = if has_other && !is_silent { plan.drain_timeout } else { Duration::ZERO };
        [
            Step::Do(Action::Report(Progress::Draining { group: group.name.clone(), to_the_last_stream: !can_move })),
            Step::Do(Action::Publish(Edit::DrainGroup(group.id))),
            Step::Await(Condition::Idle { group: group.clone(), patience, heirs }),
            Step::Do(Action::Publish(Edit::RemoveGroup(group.id))),
            Step::Await(Condition::AllHavePlan),
        ]
    }

    fn conclude(&mut self, plan: &PlanSummary) {
        if matches!(self.stage, Stage::Moving) {
            self.stage = Stage::Retiring;
        }
        self.is_concluding = true;
        let leaving = plan.agents.iter().filter(|agent| self.target.agent(agent.id).is_none());
        let (agents, nodes): (Vec<_>, Vec<_>) = leaving.map(|agent| (agent.id, agent.node.clone())).unzip();
        if !agents.is_empty() {
            self.steps.extend([
                Step::Do(Action::Report(Progress::Retiring { nodes })),
                Step::Do(Action::Publish(Edit::RetireAgents(agents.clone()))),
                Step::Await(Condition::Stopped(agents)),
            ]);
        }
        self.steps.extend([Step::Do(Action::Publish(Edit::Conclude)), Step::Do(Action::AwaitUptake)]);
    }

    fn ending(&self) -> Ending {
        match &self.stage {
            Stage::RollingBack { cause } => Ending::RolledBack { cause: cause.clone() },
            Stage::Moving | Stage::Retiring => Ending::Done,
        }
    }

    fn fail(&mut self, failure: Failure) -> Action {
        match (&self.stage, failure) {
            (Stage::RollingBack { cause }, second) => {
                Action::Finish(Ending::RollbackFailed { cause: cause.clone(), second })
            }
            // What runs now is someone else's doing, and not this change's to undo.
            (_, Failure::Overtaken) => Action::Finish(Ending::Overtaken),
            (Stage::Retiring, cause) => Action::Finish(Ending::HalfDone { cause }),
            (Stage::Moving, cause) => {
                self.stage = Stage::RollingBack { cause: cause.clone() };
                self.wait = None;
                self.steps = VecDeque::from([Step::Do(Action::Plan(Target::Before))]);
                Action::Report(Progress::RollingBack { cause })
            }
        }
    }
}

fn start_steps(group: &GroupSummary) -> [Step; 4] {
    [
        Step::Do(Action::Report(Progress::Starting { group: group.name.clone() })),
        Step::Do(Action::Publish(Edit::AddGroup(group.id))),
        Step::Await(Condition::Loaded(group.clone())),
        Step::Await(Condition::AllSeeReady(group.id)),
    ]
}
