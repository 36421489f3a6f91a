//! Takes a running cluster from its plan to another, a group at a time, and back again if that fails.
//!
//! It only ever compares what runs with what should, so a rollback is one more change, and so is tidying up after a
//! change that was cut off.

pub mod difference;
mod groups;
mod nodes;

use anyhow::{anyhow, bail, ensure};
use bulkhead_models::Blueprint;

use crate::commands::Running;
use crate::config::{Config, Group};
use crate::peers::Overtaken;
use crate::plan::{Plan, Station};
use crate::signals::Signals;

pub struct Goal {
    pub config: Config,
    /// Groups to start anew, though they have not changed.
    pub renewed: Vec<u32>,
    pub supervisors: Supervisors,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Supervisors {
    Keep,
    /// With the binary that each has.
    Restart,
    /// With this binary.
    Upgrade,
}

pub struct Change {
    cluster: Running,
    blueprint: Blueprint,
    /// The stations that did not answer at the start. No step waits for them.
    silent: Vec<u32>,
}

fn report(step: &str) {
    let _ = crate::commands::say!("{step}");
}

impl Change {
    pub async fn new(cluster: Running, goal: &Goal) -> anyhow::Result<Self> {
        let mut silent = Vec::new();
        for (station, view) in cluster.plan.stations.iter().zip(cluster.views().await?) {
            if let Err(error) = view {
                silent.push(station.id);
                report(&format!(
                    "A supervisor on {} does not answer ({error}), and is not waited for.",
                    station.node.name
                ));
            }
        }
        Ok(Self { blueprint: cluster.plan.blueprint(&goal.config)?, cluster, silent })
    }

    /// The plan that the goal comes to, unless it needs nodes that are not running yet.
    pub async fn foresee(&self, goal: &Goal) -> anyhow::Result<Option<Plan>> {
        let (plan, rolls) = (&self.cluster.plan, goal.supervisors != Supervisors::Keep);
        let stays = |group: &Group| plan.groups.iter().any(|it| it.config == *group && !goal.renewed.contains(&it.id));
        for Station { node, .. } in plan.present_stations().iter().filter(|it| self.silent.contains(&it.id)) {
            ensure!(
                goal.config.node(&node.name).is_none()
                    || !rolls && goal.config.groups_on(&node.name).into_iter().all(stays),
                "this change needs node {}; start it with `clusterctl up`, or take it out of the file first",
                node.name
            );
        }
        if goal.config.nodes.iter().any(|node| plan.present_station(&node.name).is_none()) {
            return Ok(None);
        }
        let all = Vec::from_iter(plan.groups.iter().map(|group| group.id));
        let renewed = if rolls { &all } else { &goal.renewed };
        plan.revise(&goal.config, self.describe_stations(&goal.config).await?, renewed, &self.blueprint).map(Some)
    }

    pub async fn run(mut self, goal: &Goal) -> anyhow::Result<()> {
        let (before, mut signals) = (self.cluster.plan.clone(), Signals::from_a_person()?);
        let (nodes, peers) = (self.answering(&before.stations), &self.cluster.peers);
        let later = peers.latest(nodes.iter().map(|station| &station.node), before.edition()).await?;
        ensure!(later.is_none(), "nothing was done, since the cluster has changed meanwhile; try again");
        let outcome = tokio::select! {
            outcome = self.reach(goal) => outcome,
            () = signals.next() => Err(anyhow!("the change was interrupted")),
        };
        let finish = async {
            let error = match outcome {
                Ok(target) => return self.retire_all_but(&target).await,
                // What runs now is someone else's doing, and not this change's to undo.
                Err(error) if error.is::<Overtaken>() => {
                    bail!("{error:#}; look at `clusterctl status`, and then try again")
                }
                Err(error) => error,
            };
            report(&format!("Rolling back, since {error:#}"));
            match self.restore(&before).await {
                Ok(()) => Err(anyhow!("{error:#}; the change was rolled back")),
                Err(second) => {
                    Err(anyhow!("{error:#}; and the rollback failed: {second:#}; `clusterctl apply` goes on from here"))
                }
            }
        };
        let outcome = tokio::select! {
            outcome = finish => outcome,
            () = signals.next() => Err(anyhow!("the change was left half done; `clusterctl apply` goes on from here")),
        };
        outcome.and(self.cluster.remember())
    }

    /// Up to here, all that the change replaces can be brought back.
    async fn reach(&mut self, goal: &Goal) -> anyhow::Result<Plan> {
        self.add_nodes(&goal.config).await?;
        if goal.supervisors != Supervisors::Keep {
            self.start_successors(goal).await?;
        }
        let stations = self.describe_stations(&goal.config).await?;
        self.move_to(&goal.config, stations, &goal.renewed).await
    }

    async fn restore(&mut self, before: &Plan) -> anyhow::Result<()> {
        self.cluster.refresh().await?;
        let plan = &self.cluster.plan;
        let still_there =
            |station: &Station| plan.find_station(station.id).or(plan.present_station(&station.node.name)).cloned();
        let target = self
            .move_to(&before.config, before.present_stations().iter().filter_map(still_there).collect(), &[])
            .await?;
        self.retire_all_but(&target).await
    }

    async fn move_to(&mut self, config: &Config, stations: Vec<Station>, renewed: &[u32]) -> anyhow::Result<Plan> {
        let target = self.cluster.plan.revise(config, stations, renewed, &self.blueprint)?;
        self.publish(|plan| {
            // Nodes that are leaving stay listed until they have stopped.
            let leaving = plan.config.nodes.iter().filter(|node| config.node(&node.name).is_none()).cloned();
            plan.config = Config { nodes: config.nodes.iter().cloned().chain(leaving).collect(), ..config.clone() };
            plan.largest_pool = plan.largest_pool.max(target.largest_pool);
            plan.groups.iter_mut().for_each(|group| group.is_draining &= target.group(group.id).is_none());
            for station in &mut plan.stations {
                target.find_station(station.id).inspect(|described| station.site = described.site.clone());
            }
        })
        .await?;
        self.wait_for_secrets().await?;
        self.move_groups(&target).await.map(|()| target)
    }

    async fn publish(&mut self, edit: impl FnOnce(&mut Plan)) -> anyhow::Result<()> {
        let mut next = self.cluster.plan.clone();
        edit(&mut next);
        let stations = self.answering(&next.stations);
        self.cluster.plan = self.cluster.peers.publish(next, &stations).await?.plan;
        Ok(())
    }

    fn answering(&self, stations: &[Station]) -> Vec<Station> {
        stations.iter().filter(|station| !self.silent.contains(&station.id)).cloned().collect()
    }
}
