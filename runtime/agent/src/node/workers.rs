//! Workers are nodes that no file lists. Each joins with one replica, and leaves when it is told to stop.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::bail;
use bulkhead_config::folders::{create_private, write_private};
use bulkhead_config::{Config, Node};
use bulkhead_planner::plan::Plan;
use bulkhead_proto::internal::PlanVersion;
use bulkhead_telemetry::record::Sample;

use super::plan_store::PlanStore;
use crate::peers::Peers;

const POLL: Duration = Duration::from_millis(500);
/// One idle look is not enough, since a request may be on its way from a router that had not heard of the drain.
const IDLE_LOOKS: u32 = 2;

/// It waits for the cluster, which may be starting too.
pub(super) async fn config_to_join(bundled: Config, set: &str, own: Node) -> anyhow::Result<Config> {
    bundled.clone().add_worker(set, own.clone())?;
    let (peers, mut has_said) = (Peers::default(), false);
    loop {
        if let Some(running) = peers.latest(bundled.nodes.iter(), PlanVersion::default()).await? {
            let mut config = running.plan.config;
            return config.add_worker(set, own).map(|()| config);
        }
        if !std::mem::replace(&mut has_said, true) {
            eprintln!("waiting for the cluster {:?} to be launched", bundled.name);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Drains a worker's group, and takes it out of the plan. It does nothing for any other node.
pub(super) async fn leave(plan: Plan, node: &str) -> anyhow::Result<()> {
    let peers = Peers::default();
    let Some(own) = plan.present_agent(node).filter(|own| own.node.is_worker).cloned() else { return Ok(()) };
    let drain = |plan: &Plan| {
        let mut next = plan.clone();
        next.groups.iter_mut().for_each(|group| group.is_draining |= group.ranks[0].agent == own.id);
        Some(next)
    };
    let plan = peers.edit(plan, drain).await?;
    let groups =
        Vec::from_iter(plan.groups.iter().filter(|group| group.ranks[0].agent == own.id).map(|group| group.id));
    let (deadline, mut idle_looks) = (Instant::now() + plan.config.supervision.drain_timeout, 0);
    while idle_looks < IDLE_LOOKS && Instant::now() < deadline {
        tokio::time::sleep(POLL / 2).await;
        let is_busy =
            peers.view(&own).await?.groups.iter().any(|it| groups.contains(&it.id) && it.queued + it.running > 0);
        idle_looks = if is_busy { 0 } else { idle_looks + 1 };
    }
    peers.edit(plan, |plan| Some(plan.without_workers(|other| other.name == node))).await.map(drop)
}

/// Takes out of the plan the workers that have vanished without leaving.
#[derive(Default)]
pub(super) struct LostWorkers(BTreeMap<u32, Instant>);

impl LostWorkers {
    /// The agents that have been out of reach for `supervision.recovery_timeout`.
    pub fn observe(&mut self, plan: &Plan, sample: &Sample) -> Vec<u32> {
        let unreachable =
            sample.groups.iter().filter(|group| group.state == "unreachable").filter_map(|it| plan.group(it.id));
        let lost = unreachable.map(|group| plan.supervisor_of(group)).filter(|agent| agent.node.is_worker);
        self.0 = lost.map(|agent| (agent.id, self.0.get(&agent.id).copied().unwrap_or_else(Instant::now))).collect();
        let patience = plan.config.supervision.recovery_timeout;
        self.0.iter().filter(|(_, since)| since.elapsed() > patience).map(|(id, _)| *id).collect()
    }

    pub async fn remove(plan: &Plan, lost: &[u32], peers: &Peers) -> anyhow::Result<()> {
        // A worker that has come back meanwhile has another id.
        let without = |plan: &Plan| {
            let names = Vec::from_iter(lost.iter().filter_map(|id| plan.find_agent(*id)).map(|agent| &agent.node.name));
            names.iter().for_each(|name| {
                tracing::warn!("worker {name} is taken out, since it has not answered for supervision.recovery_timeout")
            });
            (!names.is_empty()).then(|| plan.without_workers(|node| names.contains(&&node.name)))
        };
        peers.edit(plan.clone(), without).await.map(drop)
    }
}

/// A worker ends if its cluster has been launched anew without it, so that it is started again and joins that.
pub(super) async fn watch_launch(own: &Node, plan_store: &PlanStore) -> anyhow::Result<Infallible> {
    let peers = Peers::default();
    while let Some(held) = plan_store.edition().filter(|_| own.is_worker) {
        tokio::time::sleep(10 * POLL).await;
        let listed = held.plan.config.nodes.iter().filter(|node| !node.is_worker);
        if peers.latest(listed, PlanVersion::default()).await?.is_some_and(|it| it.plan.launch != held.plan.launch) {
            bail!("the cluster has been launched again without this worker");
        }
    }
    std::future::pending().await
}

fn file(config: &Config) -> PathBuf {
    config.recorder_folder().join("workers.json")
}

/// So that a listed node that is restarted finds the running cluster, even if only workers are left of it.
pub(super) fn remember(config: &Config) -> anyhow::Result<()> {
    let workers = Vec::from_iter(config.nodes.iter().filter(|node| node.is_worker).cloned());
    if config.replica_sets.iter().any(|set| set.is_of_workers) && workers != recall(config) {
        create_private(&config.recorder_folder())?;
        write_private(&file(config), serde_json::to_string(&workers)?)?;
    }
    Ok(())
}

pub(super) fn recall(config: &Config) -> Vec<Node> {
    std::fs::read(file(config)).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
}
