//! The calls that a change makes to node agents.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bulkhead_agent::binary;
use bulkhead_agent::peers::{answer, within};
use bulkhead_config::{Config, Node};
use bulkhead_core::change::{AgentStatus, GroupStatus};
use bulkhead_core::{AgentId, GroupId};
use bulkhead_planner::plan::{Agent, Changer, Deployment};
use bulkhead_proto::internal::{Empty, GroupState, GroupView, Succession, Text};
use futures::future::{join_all, try_join_all};

use super::{Agents, Change, Goal, report};
use crate::launcher::Launch;
use crate::ssh;

/// For looking at cards, and for a router to load its tokenizer.
const NODE_TIMEOUT: Duration = Duration::from_secs(240);
/// For a node to download a model.
const DESCRIBE_TIMEOUT: Duration = Duration::from_hours(24);
/// For a node that something else starts.
const JOIN_TIMEOUT: Duration = Duration::from_mins(30);
const JOIN_POLL: Duration = Duration::from_millis(500);
const UPTAKE_TIMEOUT: Duration = Duration::from_secs(60);
const UPTAKE_POLL: Duration = Duration::from_millis(10);

impl Change {
    pub(super) async fn launch_nodes(&mut self, names: &[String], config: &Config) -> anyhow::Result<()> {
        let new: Vec<_> = config.nodes.iter().filter(|node| names.contains(&node.name)).collect();
        let mut next = self.marked();
        next.config.nodes.retain(|node| !names.contains(&node.name));
        next.config.nodes.extend(new.iter().copied().cloned());
        // A node chooses its devices by the groups that it will have.
        next.config.groups = config.groups.clone();
        next.config.models = config.models.clone();
        next.config.adapters = config.adapters.clone();
        self.publish(next).await?;
        if self.changer != Changer::Operator {
            return self.await_nodes(names).await;
        }
        let launch = Launch {
            bundle: &self.cluster.bundle(),
            binary: self.cluster.plan.main_agent().binary.as_deref(),
            report: &|node: &Node, stage: &str| report(&format!("{}: {stage}", node.name)),
        };
        launch.run(&new, std::future::pending::<()>()).await?;
        self.cluster.refresh().await
    }

    async fn await_nodes(&mut self, names: &[String]) -> anyhow::Result<()> {
        let started = Instant::now();
        while let Some(name) = names.iter().find(|name| self.cluster.plan.present_agent(name).is_none()) {
            ensure!(started.elapsed() < JOIN_TIMEOUT, "node {name} has not been started");
            tokio::time::sleep(JOIN_POLL).await;
            self.cluster.refresh().await?;
        }
        Ok(())
    }

    pub(super) async fn start_successor(&mut self, name: &str, goal: &Goal) -> anyhow::Result<()> {
        let node = goal.config.node(name).context("the goal has no such node")?;
        // No ssh reaches a worker. It gets a new binary by being replaced.
        let is_upgrade = goal.agents == Agents::Upgrade && !node.is_worker;
        let binary = is_upgrade.then(binary::digest).transpose()?.map(String::from);
        let start = async {
            match &node.address {
                Some(_) if is_upgrade => {
                    _ = ssh::install(node, || report(&format!("Copying the binary to {name}"))).await?
                }
                None if is_upgrade => binary::install_here()?,
                _ => {}
            }
            report(&format!("Starting a new supervisor{} on {name}", if node.router { " and router" } else { "" }));
            let present = self.cluster.plan.present_agent(name).context("it is not running")?;
            let succession = Succession { config: serde_json::to_string(&goal.config)?, binary };
            let Text { text } =
                within(NODE_TIMEOUT, self.cluster.peers.plan_store(present.address())?.succeed(succession)).await?;
            Ok(serde_json::from_str(&text)?)
        };
        let successor = self.cluster.plan.on_node(name, start.await)?;
        let mut next = self.marked();
        next.agents.push(successor);
        self.publish(next).await
    }

    /// Until each router has the plan's keys, hold and models, and each group that loads again serves.
    pub(super) async fn await_uptake(&mut self) -> anyhow::Result<()> {
        let reloading = std::mem::take(&mut self.reloading);
        loop {
            self.await_uptake_or_later_plan(&reloading).await?;
            if !self.take_up_pause().await? {
                return Ok(());
            }
        }
    }

    async fn await_uptake_or_later_plan(&self, reloading: &[u32]) -> anyhow::Result<()> {
        let (plan, peers, started) = (&self.cluster.plan, &self.cluster.peers, Instant::now());
        let is_overtaken =
            async |agent: &Agent| peers.view(agent).await.is_ok_and(|view| view.plan_version > plan.version);
        let wanted = plan.terms();
        for agent in self.routers() {
            let mut router = peers.router(&agent)?;
            // One that is not running reads them when it starts.
            while (answer(router.present_terms(Empty {}))
                .await
                .is_ok_and(|it| (it.secrets, it.hold) != (wanted.secrets, wanted.hold))
                || peers.holdings(&agent).await.is_ok_and(|holdings| holdings.catalog != wanted.catalog))
                && !is_overtaken(&agent).await
            {
                let node = &agent.node.name;
                ensure!(
                    started.elapsed() < UPTAKE_TIMEOUT,
                    "the router of {node} has not taken up its keys and its models"
                );
                tokio::time::sleep(UPTAKE_POLL).await;
            }
        }
        for group in
            reloading.iter().filter_map(|id| plan.group(*id)).filter(|it| !self.silent.contains(&it.ranks[0].agent))
        {
            while !self.has_reloaded(group).await? && !is_overtaken(plan.supervisor_of(group)).await {
                tokio::time::sleep(UPTAKE_POLL).await;
            }
        }
        Ok(())
    }

    async fn has_reloaded(&self, group: &Deployment) -> anyhow::Result<bool> {
        let (plan, name) = (&self.cluster.plan, &group.config.name);
        let view = self
            .cluster
            .peers
            .view(plan.supervisor_of(group))
            .await
            .with_context(|| format!("the node of {name} does not answer"))?;
        match view.groups.iter().find(|it| it.id == group.id && it.loadout == plan.loadout_of(group)).map(status_of) {
            Some(GroupStatus::Failed { cause }) => anyhow::bail!(cause),
            status => Ok(matches!(status, Some(GroupStatus::Ready { .. }))),
        }
    }

    /// Each node's present one, once it has read the configuration's models and looked at its cards.
    pub(super) async fn describe_agents(&self, config: &Config) -> anyhow::Result<Vec<Agent>> {
        let plan = &self.cluster.plan;
        let text = serde_json::to_string(config)?;
        let describe = async |node: &Node| {
            let known = plan.present_agent(&node.name).with_context(|| format!("node {} is not running", node.name))?;
            // If it is down, a change that does not concern it can still go ahead.
            if self.silent.contains(&known.id) {
                return Ok(known.clone());
            }
            let mut plan_store = self.cluster.peers.plan_store(known.address())?;
            let answer = within(DESCRIBE_TIMEOUT, plan_store.describe(Text { text: text.clone() })).await;
            anyhow::Ok(serde_json::from_str(&plan.on_node(&node.name, answer)?.text)?)
        };
        try_join_all(config.nodes.iter().map(describe)).await
    }

    /// A model's last group is busy for as long as any request has that model, even one that has not reached it.
    async fn awaited_groups(&self) -> Vec<u32> {
        let plan = &self.cluster.plan;
        let is_last = |group: &&Deployment| {
            let model = plan.model_of(group);
            plan.groups_of(model).all(|it| it.is_draining) && self.target.models.iter().all(|it| it.id != model.id)
        };
        let last = Vec::from_iter(plan.groups.iter().filter(is_last));
        let routers = if last.is_empty() { Vec::new() } else { self.routers() };
        let holdings = join_all(routers.iter().map(|agent| self.cluster.peers.holdings(agent))).await;
        let is_in_use =
            |group: &&Deployment| holdings.iter().flatten().any(|it| it.in_use.contains(&plan.model_of(group).id));
        last.into_iter().filter(is_in_use).map(|group| group.id).collect()
    }

    pub(super) async fn observe(&self, agents: &[AgentId]) -> Vec<Result<AgentStatus, String>> {
        let awaited = self.awaited_groups().await;
        let status = |view: &GroupView| {
            status_of(&GroupView { queued: view.queued + u32::from(awaited.contains(&view.id)), ..view.clone() })
        };
        let ask = async |agent: &AgentId| {
            let agent = self.cluster.plan.find_agent(agent.0).ok_or("it has left the cluster")?;
            let view = self.cluster.peers.view(agent).await.map_err(|error| format!("{error:#}"))?;
            let groups = view.groups.iter().map(|group| (GroupId(group.id), status(group))).collect();
            Ok(AgentStatus { plan_version: view.plan_version, groups })
        };
        join_all(agents.iter().map(ask)).await
    }
}

fn status_of(view: &GroupView) -> GroupStatus {
    let requests = view.queued + view.running;
    match (&view.cannot_start, view.state()) {
        (Some(cause), _) => GroupStatus::Failed { cause: cause.clone() },
        (None, GroupState::OutOfService) => {
            GroupStatus::Failed { cause: format!("{} is out of service: {}", view.name, view.last_failure()) }
        }
        (None, GroupState::Ready) => GroupStatus::Ready { requests },
        (None, _) => GroupStatus::Starting { requests },
    }
}
