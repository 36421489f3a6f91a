//! Has replicas follow the load, and drops workers that have vanished.
//!
//! Every node with a router watches, and the first of them that answers acts.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use bulkhead_config::{ReplicaSet, role_name};
use bulkhead_core::Time;
use bulkhead_core::scaling::{Autoscaler, Reading};
use bulkhead_planner::plan::{Agent, Plan};
use bulkhead_telemetry::record::Sample;

use super::plan_store::PlanStore;
use super::workers::LostWorkers;
use crate::amendment::Amendment;
use crate::peers::Peers;

const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// In `scaling.up_after`.
const FEWEST_LOOKS: u32 = 5;

/// Whether it is this agent's turn to change the cluster.
pub(super) async fn has_the_turn(plan: &Plan, own: &Agent, peers: &Peers) -> bool {
    let routers = Vec::from_iter(plan.present_agents().into_iter().filter(|agent| agent.node.router));
    let Some(place) = routers.iter().position(|agent| agent.id == own.id) else { return false };
    peers.views(&routers[..place]).await.iter().all(Result::is_err) && !peers.is_changing(plan, own.id).await
}

pub(super) async fn run(own: &Agent, plan_store: &PlanStore, sampler: impl Fn() -> Sample) -> Infallible {
    let (peers, started) = (Peers::default(), Instant::now());
    let mut scalers = BTreeMap::<String, Autoscaler>::new();
    let mut lost_workers = LostWorkers::default();
    let mut plans = plan_store.held.subscribe();
    let is_watched = |set: &ReplicaSet| set.bounds.is_some() || set.template.has_automatic_role || set.is_of_workers;
    loop {
        let has_work = |plan: &Plan| own.node.router && plan.config.replica_sets.iter().any(is_watched);
        let held = plans.wait_for(|held| held.as_ref().is_some_and(|held| has_work(&held.plan))).await;
        let Some(held) = held.ok().and_then(|held| held.clone()) else { continue };
        let (plan, sample) = (&held.plan, sampler());
        let lost = lost_workers.observe(plan, &sample);
        if !lost.is_empty() && has_the_turn(plan, own, &peers).await {
            LostWorkers::remove(plan, &lost, &peers).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
            continue;
        }
        for set in plan.config.replica_sets.iter().filter(|_| plan.hold().is_none() && !sample.is_draining) {
            let Some((readings, are_all_ready)) = readings(plan, set, &sample) else { continue };
            let count = readings.len() as u32;
            let [least, most] = set.bounds.filter(|_| !set.is_of_workers).unwrap_or([count; 2]);
            // It is the last replica that goes, and that may be the only one that serves.
            let bounds = if are_all_ready { least } else { count }..=most;
            let scaler = scalers.entry(set.name().into()).or_default();
            let terms = (bounds, set.template.has_automatic_role);
            let Some(roles) = scaler.observe(&plan.config.scaling, terms, readings, Time(started.elapsed())) else {
                continue;
            };
            if has_the_turn(plan, own, &peers).await {
                let (group, names) = (set.name(), Vec::from_iter(roles.iter().map(|role| role_name(*role))).join(", "));
                tracing::info!(
                    group,
                    "group {group}: for its load, its {count} replicas become {} ({names})",
                    roles.len()
                );
                let outcome = plan_store.carry_out(Amendment::Scale { set: group.into(), roles }).await;
                outcome.unwrap_or_else(|error| tracing::warn!(group, "group {group} cannot be scaled: {error:#}"));
                break;
            }
        }
        tokio::time::sleep(LONGEST_INTERVAL.min(plan.config.scaling.up_after / FEWEST_LOOKS)).await;
    }
}

/// One for each replica, and whether all are ready. One that is not counts as another of its role that is.
fn readings(plan: &Plan, set: &ReplicaSet, sample: &Sample) -> Option<(Vec<Reading>, bool)> {
    let replicas = Vec::from_iter(plan.config.replicas_of(set.name()));
    let own = Vec::from_iter(replicas.iter().map(|replica| {
        let group = sample.groups.iter().find(|group| group.name == replica.name && group.state == "ready")?;
        Some(Reading::new(replica.role, &group.work, replica.max_running_requests, group.total_tokens))
    }));
    let stand_in = |role| own.iter().flatten().find(|reading| reading.role == role).copied();
    let all = replicas.iter().zip(&own).map(|(replica, own)| own.or(stand_in(replica.role)));
    Some((all.collect::<Option<_>>()?, own.iter().all(Option::is_some)))
}
