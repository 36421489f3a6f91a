//! `clusterctl down`. Every router drains before any group stops, since each needs them all.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use bulkhead_proto::internal::{ClusterView, Empty};
use futures::future::join_all;

use bulkhead_agent::peers::{Absent, answer};
use bulkhead_agent::run_dir::RunDir;
use bulkhead_agent::say;
use bulkhead_control::running::Running;
use bulkhead_planner::plan::Agent;

/// More than the node supervisor's own deadlines after the drain add up to.
const GRACE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(20);

pub async fn run(name: &str) -> anyhow::Result<()> {
    match Running::look_for(name).await? {
        Ok(cluster) => stop(cluster).await,
        Err(silence) if silence.is_empty() => Ok(say!("No cluster named {name:?} is running.")?),
        Err(silence) => {
            bail!("the cluster {name:?} may still be running where it cannot be reached ({})", silence.join("; "))
        }
    }
}

pub async fn stop(mut cluster: Running) -> anyhow::Result<()> {
    cluster.refresh().await?;
    let Running { plan, peers, .. } = &cluster;
    let name = &plan.config.name;
    let run_dir = RunDir::of(&plan.config.name)?;
    let deadline = Instant::now() + plan.config.supervision.drain_timeout + GRACE;
    let drain = async |agent: &Agent| answer(peers.node(agent)?.drain(Empty {})).await;
    let asked = join_all(plan.agents.iter().map(drain)).await;
    let told: Vec<_> =
        plan.agents.iter().zip(&asked).filter(|(_, asked)| asked.is_ok()).map(|(it, _)| it.clone()).collect();
    let wait_while = async |condition: fn(&ClusterView) -> bool| {
        while peers.views(&told).await.iter().flatten().any(condition) && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
    };
    wait_while(|view| view.router_pid != 0).await;
    let stop = async |agent: &Agent| answer(peers.node(agent)?.stop(Empty {})).await;
    // A rank finishes its writes to the disk cache only if its own node outlasts its group's.
    let cached = plan.groups.iter().filter(|group| group.config.disk_cache.is_some());
    let hosts = Vec::from_iter(
        cached.flat_map(|group| group.ranks.iter().map(|it| it.agent).filter(|id| *id != group.ranks[0].agent)),
    );
    let (last, first): (Vec<_>, Vec<_>) = told.iter().cloned().partition(|agent| hosts.contains(&agent.id));
    join_all(first.iter().map(stop)).await;
    while !last.is_empty() && peers.views(&first).await.iter().any(Result::is_ok) && Instant::now() < deadline {
        tokio::time::sleep(POLL).await;
    }
    join_all(last.iter().map(stop)).await;
    wait_while(|_| true).await;
    // A supervisor that was stopping already may be gone before it answers.
    let deadline = if told.is_empty() { Instant::now() + 50 * POLL } else { deadline };
    while run_dir.is_claimed() && Instant::now() < deadline {
        tokio::time::sleep(POLL).await;
    }
    let has_stopped = !run_dir.is_claimed() && peers.views(&told).await.iter().all(Result::is_err);
    ensure!(has_stopped, "the cluster {name:?} was told to stop, and has not");
    let is_in_doubt = |error: &&anyhow::Error| plan.config.has_nodes() && !error.is::<Absent>();
    let doubt = |(agent, asked): (&Agent, &anyhow::Result<_>)| {
        Some(format!(
            "{}: {}",
            agent.node.name,
            asked.as_ref().err().filter(is_in_doubt).filter(|_| !agent.is_retiring)?
        ))
    };
    let untold: Vec<_> = plan.agents.iter().zip(&asked).filter_map(doubt).collect();
    ensure!(
        untold.is_empty(),
        "the rest has stopped, but some nodes were not told ({}); run `down` again when they are back",
        untold.join("; ")
    );
    Ok(say!("The cluster {name:?} has stopped.")?)
}
