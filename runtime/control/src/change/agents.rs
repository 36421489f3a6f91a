//! The calls that a change makes to node agents.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bulkhead_agent::binary;
use bulkhead_agent::peers::{answer, within};
use bulkhead_config::{Config, Node};
use bulkhead_core::change::{AgentStatus, GroupStatus};
use bulkhead_core::{AgentId, GroupId};
use bulkhead_planner::plan::Agent;
use bulkhead_proto::internal::router_client::RouterClient;
use bulkhead_proto::internal::{Empty, GroupState, GroupView, Succession, Text};
use futures::future::{join_all, try_join_all};

use super::{Agents, Change, Goal, report};
use crate::launcher::Launch;
use crate::ssh;

/// For looking at cards, and for a router to load its tokenizer.
const NODE_TIMEOUT: Duration = Duration::from_secs(240);
const SECRETS_TIMEOUT: Duration = Duration::from_secs(60);
const SECRETS_POLL: Duration = Duration::from_millis(10);

impl Change {
    pub(super) async fn launch_nodes(&mut self, names: &[String], config: &Config) -> anyhow::Result<()> {
        let new: Vec<_> = config.nodes.iter().filter(|node| names.contains(&node.name)).collect();
        let mut next = self.cluster.plan.clone();
        next.config.nodes.retain(|node| !names.contains(&node.name));
        next.config.nodes.extend(new.iter().copied().cloned());
        // A node chooses its devices by the groups that it will have.
        next.config.groups = config.groups.clone();
        self.publish(next).await?;
        let launch = Launch {
            bundle: &self.cluster.bundle(),
            binary: self.cluster.plan.main_agent().binary.as_deref(),
            report: &|node: &Node, stage: &str| report(&format!("{}: {stage}", node.name)),
        };
        launch.run(&new, std::future::pending::<()>()).await?;
        self.cluster.refresh().await
    }

    pub(super) async fn start_successor(&mut self, name: &str, goal: &Goal) -> anyhow::Result<()> {
        let node = goal.config.node(name).context("the goal has no such node")?;
        let is_upgrade = goal.agents == Agents::Upgrade;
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
        let mut next = self.cluster.plan.clone();
        next.agents.push(successor);
        self.publish(next).await
    }

    pub(super) async fn await_secrets(&self) -> anyhow::Result<()> {
        let plan = &self.cluster.plan;
        let started = Instant::now();
        let wanted = plan.config.router.secrets()?.digest();
        for agent in self.answering(&plan.agents).iter().filter(|agent| agent.node.router) {
            let mut router = RouterClient::new(self.cluster.peers.channel(agent.address_of("router"))?);
            // One that is not running reads them when it starts.
            while answer(router.present_terms(Empty {})).await.is_ok_and(|terms| terms.secrets != wanted) {
                let node = &agent.node.name;
                ensure!(started.elapsed() < SECRETS_TIMEOUT, "the router of {node} has not taken up its keys");
                tokio::time::sleep(SECRETS_POLL).await;
            }
        }
        Ok(())
    }

    /// Each node's present one. A node with cards is asked about any that it has not looked at.
    pub(super) async fn describe_agents(&self, config: &Config) -> anyhow::Result<Vec<Agent>> {
        let plan = &self.cluster.plan;
        let text = serde_json::to_string(config)?;
        let describe = async |node: &Node| {
            let known = plan.present_agent(&node.name).with_context(|| format!("node {} is not running", node.name))?;
            if self.silent.contains(&known.id)
                || known.inventory.hardware.gpus().is_none_or(|gpus| gpus.cards.iter().all(Result::is_ok))
            {
                return Ok(known.clone());
            }
            let answer = within(
                NODE_TIMEOUT,
                self.cluster.peers.plan_store(known.address())?.describe(Text { text: text.clone() }),
            )
            .await;
            // If it is down, a change that does not concern it can still go ahead.
            answer.map_or(Ok(known.clone()), |answer| anyhow::Ok(serde_json::from_str(&answer.text)?))
        };
        try_join_all(config.nodes.iter().map(describe)).await
    }

    pub(super) async fn observe(&self, agents: &[AgentId]) -> Vec<Result<AgentStatus, String>> {
        let ask = async |agent: &AgentId| {
            let agent = self.cluster.plan.find_agent(agent.0).ok_or("it has left the cluster")?;
            let view = self.cluster.peers.view(agent).await.map_err(|error| format!("{error:#}"))?;
            let groups = view.groups.iter().map(|group| (GroupId(group.id), status_of(group))).collect();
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
