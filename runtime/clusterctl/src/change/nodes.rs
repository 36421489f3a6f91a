//! Adds, replaces and retires node supervisors.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bulkhead_proto::internal::router_client::RouterClient;
use bulkhead_proto::internal::{Empty, Succession, Text};
use futures::future::try_join_all;

use super::{Change, Goal, Supervisors, report};
use crate::config::{Config, Node};
use crate::launcher::Launch;
use crate::peers::{answer, within};
use crate::plan::{Plan, Station};
use crate::{binary, ssh};

/// For looking at cards, and for a router to load its tokenizer.
const NODE_TIMEOUT: Duration = Duration::from_secs(240);
const SECRETS_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

impl Change {
    pub(super) async fn add_nodes(&mut self, config: &Config) -> anyhow::Result<()> {
        let new: Vec<_> =
            config.nodes.iter().filter(|it| self.cluster.plan.present_station(&it.name).is_none()).collect();
        if new.is_empty() {
            return Ok(());
        }
        self.publish(|plan| {
            plan.config.nodes.retain(|node| new.iter().all(|new| new.name != node.name));
            plan.config.nodes.extend(new.iter().copied().cloned());
            // A node chooses its devices by the groups that it will have.
            plan.config.groups = config.groups.clone();
        })
        .await?;
        let (bundle, report) =
            (&self.cluster.bundle(), &|node: &Node, stage: &str| report(&format!("{}: {stage}", node.name)));
        let binary = self.cluster.plan.main_station().binary.as_deref();
        Launch { bundle, binary, report }.run(&new, std::future::pending::<()>()).await?;
        self.cluster.refresh().await
    }

    /// Every node gets its new supervisor before any group moves, since a group may have ranks on several.
    pub(super) async fn start_successors(&mut self, goal: &Goal) -> anyhow::Result<()> {
        let is_upgrade = goal.supervisors == Supervisors::Upgrade;
        for node in &goal.config.nodes {
            let (name, binary) = (&node.name, is_upgrade.then(binary::digest).transpose()?.map(String::from));
            let start = async {
                match &node.address {
                    Some(_) if is_upgrade => {
                        _ = ssh::install(node, || report(&format!("Copying the binary to {name}"))).await?
                    }
                    None if is_upgrade => binary::install_here()?,
                    _ => {}
                }
                report(&format!("Starting a new supervisor{} on {name}", if node.router { " and router" } else { "" }));
                let present = self.cluster.plan.present_station(name).context("it is not running")?;
                let succession = Succession { config: serde_json::to_string(&goal.config)?, binary };
                let Text { text } =
                    within(NODE_TIMEOUT, self.cluster.peers.keeper(present.address())?.succeed(succession)).await?;
                Ok(serde_json::from_str(&text)?)
            };
            let successor = self.cluster.plan.on_node(name, start.await)?;
            self.publish(|plan| plan.stations.push(successor)).await?;
        }
        Ok(())
    }

    /// So that a key which is revoked no longer works when the change is over.
    pub(super) async fn wait_for_secrets(&self) -> anyhow::Result<()> {
        let (plan, started) = (&self.cluster.plan, Instant::now());
        let wanted = plan.config.router.secrets()?.digest();
        for station in self.answering(&plan.stations).iter().filter(|station| station.node.router) {
            let mut router = RouterClient::new(self.cluster.peers.channel(station.address_of("router"))?);
            // One that is not running reads them when it starts.
            while answer(router.present_terms(Empty {})).await.is_ok_and(|terms| terms.secrets != wanted) {
                ensure!(
                    started.elapsed() < SECRETS_TIMEOUT,
                    "the router of {} has not taken up its keys",
                    station.node.name
                );
                tokio::time::sleep(POLL / 10).await;
            }
        }
        Ok(())
    }

    /// Each node's present one. A node with cards is asked about any that it has not looked at.
    pub(super) async fn describe_stations(&self, config: &Config) -> anyhow::Result<Vec<Station>> {
        let (plan, text) = (&self.cluster.plan, serde_json::to_string(config)?);
        let describe = async |node: &Node| {
            let known =
                plan.present_station(&node.name).with_context(|| format!("node {} is not running", node.name))?;
            if self.silent.contains(&known.id)
                || known.site.hardware.gpus().is_none_or(|gpus| gpus.cards.iter().all(Result::is_ok))
            {
                return Ok(known.clone());
            }
            let answer =
                within(NODE_TIMEOUT, self.cluster.peers.keeper(known.address())?.describe(Text { text: text.clone() }))
                    .await;
            // If it is down, a change that does not concern it can still go ahead.
            answer.map_or(Ok(known.clone()), |answer| anyhow::Ok(serde_json::from_str(&answer.text)?))
        };
        try_join_all(config.nodes.iter().map(describe)).await
    }

    /// A router that retires accepts nothing more, and finishes its streams however long they take.
    pub(super) async fn retire_all_but(&mut self, target: &Plan) -> anyhow::Result<()> {
        let is_leaving = |station: &Station| target.find_station(station.id).is_none();
        let leaving: Vec<_> = self.cluster.plan.stations.iter().filter(|it| is_leaving(it)).cloned().collect();
        if !leaving.is_empty() {
            let names: Vec<_> = leaving.iter().map(|station| &*station.node.name).collect();
            report(&format!("Retiring a supervisor on {}, once its streams have ended", names.join(", ")));
            self.publish(|plan| plan.stations.iter_mut().for_each(|it| it.is_retiring = is_leaving(it))).await?;
            while self.cluster.peers.views(&self.answering(&leaving)).await.iter().any(Result::is_ok) {
                tokio::time::sleep(POLL).await;
            }
        }
        self.publish(|plan| {
            (plan.config, plan.largest_pool) = (target.config.clone(), target.largest_pool);
            plan.stations.retain(|station| !is_leaving(station));
            plan.groups.sort_by_key(|group| target.groups.iter().position(|it| it.id == group.id));
        })
        .await
    }
}
