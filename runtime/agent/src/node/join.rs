//! How a node comes by its first plan. Nodes may start in any order.
//!
//! If another has a plan, this one joins that. If all are waiting, the first in the file makes one.

use std::time::Duration;

use anyhow::{Context, anyhow};
use bulkhead_proto::internal::{PlanVersion, Text};
use futures::future::join_all;

use super::{AgentState, workers};
use crate::peers::{NODE_LISTENER, Overtaken, Peers, VersionedPlan, answer};
use crate::task::TaskEvent;
use bulkhead_config::{Config, Node};
use bulkhead_planner::plan::{Agent, Plan};

const POLL: Duration = Duration::from_millis(200);

pub(super) enum Arrival {
    /// It made the plan.
    Founder,
    /// It was in the plan from the start.
    Member,
    /// The cluster was running already.
    Latecomer,
    Successor,
}

/// That of the running cluster, if there is one and it has this node.
pub(super) async fn running_config(config: Config, node: &str) -> anyhow::Result<Config> {
    let workers = workers::recall(&config);
    let others = config.nodes.iter().chain(&workers).filter(|other| other.name != node);
    let running = Peers::default().latest(others, PlanVersion::default()).await?;
    Ok(running.map(|it| it.plan.config).filter(|it| it.node(node).is_some()).unwrap_or(config))
}

pub(super) async fn first_plan(state: &AgentState) -> anyhow::Result<(VersionedPlan, Arrival)> {
    let peers = Peers::default();
    let own = &state.agent_spec.agent;
    let config = &state.config;
    if !state.lifeline.is_first() {
        let plan = state.run_dir.plan()?.context("the running supervisor has no plan")?;
        return Ok((VersionedPlan::of(plan)?, Arrival::Successor));
    }
    state.tell(&TaskEvent::Waiting);
    let others: Vec<_> = config.nodes.iter().filter(|node| node.name != own.node.name).collect();
    let mut reported = None;
    loop {
        let hindrance = match peers.latest(others.iter().copied(), PlanVersion::default()).await? {
            Some(running) if running.plan.find_agent(own.id).is_some() => return Ok((running, Arrival::Member)),
            Some(running) if own.node.is_worker && peers.is_changing(&running.plan, own.id).await => {
                Some(anyhow!("the cluster is being changed"))
            }
            Some(running) => {
                let plan = match config.groups_on(&own.node.name).first().filter(|_| own.node.is_worker) {
                    Some(replica) => running.plan.joined_by_worker(own, replica.set_name())?,
                    None => running.plan.rejoined_by(own)?,
                };
                let others = Vec::from_iter(plan.agents.iter().filter(|other| other.id != own.id).cloned());
                match peers.publish(plan, &others).await {
                    Ok(joined) => return Ok((joined, Arrival::Latecomer)),
                    Err(error) => Some(error).filter(|error| !error.is::<Overtaken>()),
                }
            }
            None if own.node.is_worker => anyhow::bail!("the cluster that it was to join has stopped"),
            None => match join_all(others.iter().map(|node| meet(&peers, node, state)))
                .await
                .into_iter()
                .collect::<Result<Vec<_>, _>>()
            {
                Ok(mut agents) if config.nodes[0].name == own.node.name => {
                    agents.insert(0, own.clone());
                    let mut plan = Plan::empty(config.clone(), Vec::new()).revise(config, agents, &[])?;
                    plan.advance();
                    return Ok((VersionedPlan::of(plan)?, Arrival::Founder));
                }
                outcome => outcome.err(),
            },
        };
        let hindrance = hindrance.map(|error| format!("{error:#}"));
        if hindrance != reported {
            hindrance.iter().for_each(|cause| tracing::info!("waiting, since {cause}"));
            state.tell(&TaskEvent::Hindered(hindrance.clone()));
        }
        reported = hindrance;
        tokio::time::sleep(POLL).await;
    }
}

async fn meet(peers: &Peers, node: &Node, state: &AgentState) -> anyhow::Result<Agent> {
    let mut plan_store = peers.plan_store(node.reach(NODE_LISTENER))?;
    let text = serde_json::to_string(&state.config)?;
    let name = &node.name;
    let address = node.address.as_deref().unwrap_or_default();
    let found = answer(plan_store.describe(Text { text })).await;
    let found = found.map_err(|error| anyhow!("it cannot reach node {name} at {address}: {error}"))?;
    let agent: Agent =
        serde_json::from_str(&found.text).with_context(|| format!("node {name} has another protocol"))?;
    anyhow::ensure!(agent.node.name == *name, "it finds node {} at {address}, where {name} should be", agent.node.name);
    Ok(agent)
}
