//! Carries out a change to a running cluster. [`bulkhead_core::change`] decides each step, and this does it.

mod agents;
mod edits;
mod goal;
mod room;
mod weights;

use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use bulkhead_agent::peers::Overtaken;
use bulkhead_agent::signals::Signals;
use bulkhead_config::{Group, Model, digest_of};
use bulkhead_core::change::{self, Action, Answer, Edit, Ending, Failure, Progress, Request, Target};
use bulkhead_core::{AgentId, GroupId, Time};
use bulkhead_planner::plan::{Agent, Changer, Deployment, Plan};
pub use goal::{Agents, Goal};

use crate::running::Running;

pub struct Change {
    cluster: Running,
    changer: Changer,
    /// The groups that have been told to load again, and have not been seen to.
    reloading: Vec<u32>,
    /// The agents that did not answer at the start.
    silent: Vec<u32>,
    before: Plan,
    /// The plan that the cluster is moving to: at first the goal's, and in a rollback the one from before.
    target: Plan,
}

fn report(step: &str) {
    let _ = bulkhead_agent::say!("{step}");
}

impl Change {
    pub async fn new(cluster: Running, changer: Changer) -> anyhow::Result<Self> {
        let mut silent = Vec::new();
        for (agent, view) in cluster.plan.agents.iter().zip(cluster.views().await?) {
            if let Err(error) = view {
                silent.push(agent.id);
                let node = &agent.node.name;
                report(&format!("A supervisor on {node} does not answer ({error}), and is not waited for."));
            }
        }
        Ok(Self {
            changer,
            reloading: Vec::new(),
            silent,
            before: cluster.plan.clone(),
            target: cluster.plan.clone(),
            cluster,
        })
    }

    /// What an operator should know of the way there. It is an error if there is none, as far as that can be told
    /// without the nodes that are not running yet.
    pub async fn foresee(&self, goal: &Goal) -> anyhow::Result<Vec<String>> {
        let plan = &self.cluster.plan;
        let rolls = goal.agents != Agents::Keep;
        let stays =
            |group: &Group| plan.groups.iter().any(|it| it.config.runs_as(group) && !goal.renewed.contains(&it.id));
        for Agent { node, .. } in plan.present_agents().iter().filter(|it| self.silent.contains(&it.id)) {
            ensure!(
                goal.config.node(&node.name).is_none()
                    || !rolls && goal.config.groups_on(&node.name).into_iter().all(stays),
                "this change needs node {}; start it with `clusterctl up`, or take it out of the file first",
                node.name
            );
        }
        if goal.config.nodes.iter().any(|node| plan.present_agent(&node.name).is_none()) {
            return Ok(Vec::new());
        }
        let all = Vec::from_iter(plan.groups.iter().map(|group| group.id));
        let renewed = if rolls { &all } else { &goal.renewed };
        let target = plan.revise(&goal.config, self.describe_agents(&goal.config).await?, renewed)?;
        let mut lines = room::foresee(&edits::apply(&Edit::Configure, plan, &target), &target)?;
        let is_kept = |name: &&str| goal.config.models.iter().flat_map(Model::names).any(|own| own == *name);
        let dropped = plan.config.models.iter().flat_map(Model::names).filter(|name| !is_kept(name));
        lines.extend(
            dropped.map(|name| format!("Requests that name {name} will get a 404, unless it becomes an alias.")),
        );
        if plan.pause.is_some() && rolls {
            lines.push(
                "Generation is paused, so requests that are open keep this waiting until it is continued.".into(),
            );
        }
        let is_reloaded = |old: &Deployment| {
            target.group(old.id).is_none() && target.models.iter().any(|model| model.id == plan.model_of(old).id)
        };
        if matches!(&plan.groups[..], [only] if is_reloaded(only)) {
            lines.push(
                "This is the only group. Unless there is memory for both, requests wait while the new one loads."
                    .into(),
            );
        }
        Ok(lines)
    }

    pub async fn run(mut self, goal: &Goal) -> anyhow::Result<()> {
        let mut signals = Signals::from_a_person()?;
        let agents = self.answering(&self.before.agents);
        let nodes = agents.iter().map(|agent| &agent.node);
        let later = self.cluster.peers.latest(nodes, self.before.edition()).await?;
        ensure!(
            later.is_none() || self.take_up_pause().await?,
            "nothing was done, since the cluster has changed meanwhile; try again"
        );

        let request = Request {
            nodes: goal.config.nodes.iter().map(|node| node.name.clone()).collect(),
            replaces_agents: goal.agents != Agents::Keep,
            silent: self.silent.iter().copied().map(AgentId).collect(),
        };
        let mut machine = change::Change::new(request, &self.before.summary());
        let started = Instant::now();
        let mut outcome = Ok(Answer::Done);
        loop {
            let action = machine.next(outcome, &self.cluster.plan.summary(), Time(started.elapsed()));
            if let Action::Finish(ending) = action {
                return explain(ending).and(self.cluster.remember());
            }
            outcome = tokio::select! {
                outcome = self.perform(action, goal) => outcome.map_err(classify),
                () = signals.next() => Err(Failure::Interrupted),
            };
        }
    }

    async fn perform(&mut self, action: Action, goal: &Goal) -> anyhow::Result<Answer> {
        match action {
            Action::LaunchNodes(names) => self.launch_nodes(&names, &goal.config).await?,
            Action::StartSuccessor { node } => self.start_successor(&node, goal).await?,
            Action::Plan(target) => {
                self.target = self.plan(target, goal).await?;
                return Ok(Answer::Planned(self.target.summary()));
            }
            Action::FindRoom(groups) => {
                return Ok(Answer::Fitting(groups.into_iter().filter(|group| self.fits(*group)).collect()));
            }
            Action::Publish(edit) => self.edit(&edit).await?,
            Action::AwaitUptake => self.await_uptake().await?,
            Action::Observe { agents, after } => {
                tokio::time::sleep(after).await;
                let statuses = self.observe(&agents).await;
                if statuses.iter().flatten().any(|status| status.plan_version > self.cluster.plan.version) {
                    self.take_up_pause().await?;
                }
                return Ok(Answer::Observed(statuses));
            }
            Action::Report(progress) => report(&describe(progress)),
            Action::Finish(_) => unreachable!("`run` returns at this action"),
        }
        Ok(Answer::Done)
    }

    async fn plan(&mut self, target: Target, goal: &Goal) -> anyhow::Result<Plan> {
        if target == Target::Goal {
            let agents = self.describe_agents(&goal.config).await?;
            return self.cluster.plan.revise(&goal.config, agents, &goal.renewed);
        }
        self.cluster.refresh().await?;
        let mut plan = self.cluster.plan.clone();
        plan.groups
            .iter_mut()
            .for_each(|group| group.pages = self.before.group(group.id).map_or(group.pages, |it| it.pages));
        let still_there = |agent: &Agent| plan.find_agent(agent.id).or(plan.present_agent(&agent.node.name)).cloned();
        let agents = self.before.present_agents().iter().filter_map(still_there).collect();
        plan.revise(&self.before.config, agents, &[])
    }

    fn fits(&self, group: GroupId) -> bool {
        self.target.group(group.0).is_some_and(|new| room::fits(&self.cluster.plan, new, &self.target))
    }

    async fn edit(&mut self, edit: &Edit) -> anyhow::Result<()> {
        if matches!(edit, Edit::AddGroup(_) | Edit::Conclude) {
            self.shrink_pools(&self.target.clone()).await?;
        }
        match edit {
            Edit::AddGroup(id) => self.add_group(self.target.group(id.0).context("the target has it")?.clone()).await,
            _ => self.publish(edits::apply(edit, &self.marked(), &self.target)).await,
        }
    }

    /// The plan, as one that is being changed.
    fn marked(&self) -> Plan {
        Plan { changed_by: Some(self.changer), ..self.cluster.plan.clone() }
    }

    async fn publish(&mut self, mut next: Plan) -> anyhow::Result<()> {
        let plan = &self.cluster.plan;
        let reloads =
            |new: &&Deployment| plan.group(new.id).is_some_and(|old| plan.loadout_of(old) != next.loadout_of(new));
        self.reloading.extend(next.groups.iter().filter(reloads).map(|group| group.id));
        let agents = self.answering(&next.agents);
        let own_pause = (next.pause != plan.pause).then_some(next.pause);
        loop {
            match self.cluster.peers.publish(next.clone(), &agents).await {
                Err(error) if error.is::<Overtaken>() && self.take_up_pause().await? => {
                    let Plan { version, pause, .. } = self.cluster.plan;
                    next = Plan { version, pause: own_pause.unwrap_or(pause), ..next };
                }
                outcome => return outcome.map(|published| self.cluster.plan = published.plan),
            }
        }
    }

    /// A pause may begin or end during a change. It returns whether there is a later plan that differs only in that.
    async fn take_up_pause(&mut self) -> anyhow::Result<bool> {
        let own = &self.cluster.plan;
        let agents = self.answering(&own.agents);
        let later = self.cluster.peers.latest_at(agents.iter().map(Agent::address), own.edition()).await?;
        let gist = |plan: &Plan| digest_of(&Plan { version: 0, stamp: 0, pause: None, ..plan.clone() });
        let Some(later) = later.filter(|later| gist(&later.plan) == gist(own)) else { return Ok(false) };
        self.cluster.plan = later.plan;
        Ok(true)
    }

    fn routers(&self) -> Vec<Agent> {
        self.answering(&self.cluster.plan.agents).into_iter().filter(|agent| agent.node.router).collect()
    }

    fn answering(&self, agents: &[Agent]) -> Vec<Agent> {
        agents.iter().filter(|agent| !self.silent.contains(&agent.id)).cloned().collect()
    }
}

fn classify(error: anyhow::Error) -> Failure {
    if error.is::<Overtaken>() { Failure::Overtaken } else { Failure::Other(format!("{error:#}")) }
}

fn describe(progress: Progress) -> String {
    match progress {
        Progress::Starting { group } => format!("Starting {group}"),
        Progress::Draining { group, to_the_last_stream: false } => format!("Draining {group}"),
        Progress::Draining { group, to_the_last_stream: true } => {
            format!("Draining {group} to the last stream, since no other group gives its bits")
        }
        Progress::Retiring { nodes } => {
            format!("Retiring a supervisor on {}, once its streams have ended", nodes.join(", "))
        }
        Progress::RollingBack { cause } => format!("Rolling back, since {cause}"),
    }
}

fn explain(ending: Ending) -> anyhow::Result<()> {
    let what_happened = match ending {
        Ending::Done => return Ok(()),
        Ending::RolledBack { cause } => bail!("{cause}; the change was rolled back"),
        Ending::Overtaken => bail!("{Overtaken}; look at `clusterctl status`, and then try again"),
        Ending::HalfDone { cause: Failure::Interrupted }
        | Ending::RollbackFailed { second: Failure::Interrupted, .. } => "the change was left half done".into(),
        Ending::HalfDone { cause } => cause.to_string(),
        Ending::RollbackFailed { cause, second } => format!("{cause}; and the rollback failed: {second}"),
    };
    Err(anyhow!("{what_happened}; `clusterctl apply` goes on from here"))
}
