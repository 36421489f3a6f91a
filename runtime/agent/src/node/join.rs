//! How a node comes by its first plan. Nodes may start in any order.
//!
//! If another has a plan, this one joins that. If all are waiting, the first in the file makes one.

use std::time::Duration;

use anyhow::{Context, anyhow};
use bulkhead_proto::internal::{PlanVersion, Text};
use futures::future::join_all;

use super::Post;
use crate::peers::{Edition, FRONT_DESK, Overtaken, Peers, answer};
use crate::task::News;
use bulkhead_config::Node;
use bulkhead_planner::plan::{Plan, Station};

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

pub(super) async fn first_plan(post: &Post) -> anyhow::Result<(Edition, Arrival)> {
    let (peers, own, config) = (Peers::default(), &post.charter.station, &post.config);
    if !post.lineage.is_first() {
        let plan = post.run_dir.plan()?.context("the running supervisor has no plan")?;
        return Ok((Edition::of(plan)?, Arrival::Successor));
    }
    post.tell(&News::Waiting);
    let others: Vec<_> = config.nodes.iter().filter(|node| node.name != own.node.name).collect();
    let mut reported = None;
    loop {
        let hindrance = match peers.latest(others.iter().copied(), PlanVersion::default()).await? {
            Some(running) if running.plan.find_station(own.id).is_some() => return Ok((running, Arrival::Member)),
            Some(running) => {
                let plan = running.plan.rejoined_by(own)?;
                let others = Vec::from_iter(plan.stations.iter().filter(|other| other.id != own.id).cloned());
                match peers.publish(plan, &others).await {
                    Ok(joined) => return Ok((joined, Arrival::Latecomer)),
                    Err(error) => Some(error).filter(|error| !error.is::<Overtaken>()),
                }
            }
            None => match join_all(others.iter().map(|node| meet(&peers, node, post)))
                .await
                .into_iter()
                .collect::<Result<Vec<_>, _>>()
            {
                Ok(mut stations) if config.nodes[0].name == own.node.name => {
                    stations.insert(0, own.clone());
                    let mut plan =
                        Plan::empty(config.clone(), Vec::new()).revise(config, stations, &[], &post.blueprint)?;
                    plan.advance();
                    return Ok((Edition::of(plan)?, Arrival::Founder));
                }
                outcome => outcome.err(),
            },
        };
        let hindrance = hindrance.map(|error| format!("{error:#}"));
        if hindrance != reported {
            hindrance.iter().for_each(|cause| tracing::info!("waiting, since {cause}"));
            post.tell(&News::Hindered(hindrance.clone()));
        }
        reported = hindrance;
        tokio::time::sleep(POLL).await;
    }
}

async fn meet(peers: &Peers, node: &Node, post: &Post) -> anyhow::Result<Station> {
    let (mut keeper, text) = (peers.keeper(node.reach(FRONT_DESK))?, serde_json::to_string(&post.config)?);
    let (name, address) = (&node.name, node.address.as_deref().unwrap_or_default());
    let found = answer(keeper.describe(Text { text })).await;
    let found = found.map_err(|error| anyhow!("it cannot reach node {name} at {address}: {error}"))?;
    let station: Station =
        serde_json::from_str(&found.text).with_context(|| format!("node {name} has another protocol"))?;
    anyhow::ensure!(
        station.node.name == *name,
        "it finds node {} at {address}, where {name} should be",
        station.node.name
    );
    Ok(station)
}
