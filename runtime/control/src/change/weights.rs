//! Replaces a model's weights in the processes that serve it, and pauses generation.
//!
//! Requests are held at every router until none is at work, so no token comes from two sets of weights unasked, and no
//! page outlives the weights that made it.

use std::time::Duration;

use anyhow::{Context, ensure};
use bulkhead_agent::peers::answer;
use bulkhead_config::WeightUpdate;
use bulkhead_core::router::HoldMode;
use bulkhead_gateway::WeightOrder;
use bulkhead_planner::plan::Plan;
use bulkhead_planner::planned_model::PlannedModel;
use bulkhead_proto::internal::Empty;

use super::Change;

const POLL: Duration = Duration::from_millis(10);

impl Change {
    /// `None` continues.
    pub async fn pause(mut self, mode: Option<HoldMode>) -> anyhow::Result<()> {
        let edit = |plan: &Plan| (plan.pause != mode).then(|| Plan { pause: mode, ..plan.clone() });
        self.cluster.plan = self.cluster.peers.edit(self.cluster.plan.clone(), edit).await?;
        self.await_hold().await
    }

    pub async fn update_weights(mut self, order: WeightOrder) -> anyhow::Result<()> {
        ensure!(self.silent.is_empty(), "a node does not answer, and would be left with the old weights");
        let before = self.cluster.plan.clone();
        let is_named = |model: &&PlannedModel| {
            model.is_wanted && model.settings.names().any(|it| Some(it) == order.model.as_deref())
        };
        let model = match &order.model {
            Some(name) if name != "default" => {
                before.models.iter().find(is_named).with_context(|| format!("there is no model {name:?}"))?
            }
            _ => before.default_model(),
        };
        let update =
            WeightUpdate { path: order.path, version: order.version, serial: fastrand::u64(1..), model_id: model.id };
        let mut after = before.clone();
        let settings = after
            .config
            .models
            .iter_mut()
            .find(|it| it.served_name() == model.name())
            .context("it is being replaced")?;
        settings.update = Some(update);
        let settings = settings.clone();
        let agents = self.describe_agents(&after.config).await?;
        let updated = PlannedModel {
            largest_pool: model.largest_pool,
            ..PlannedModel::agreed_by(&agents, &after.config, &settings)?
        };
        after.models.iter_mut().filter(|it| it.key == model.key).for_each(|it| *it = updated.clone());
        for agent in &mut after.agents {
            agents.iter().filter(|it| it.id == agent.id).for_each(|it| agent.inventory.update(&it.inventory));
        }

        self.publish(Plan {
            update_hold: Some((order.mode, model.id)),
            changed_by: Some(self.changer),
            ..before.clone()
        })
        .await?;
        self.await_hold().await?;
        let mut outcome = self.load(&after).await;
        if outcome.is_err() {
            let rollback = self.load(&before).await;
            outcome = outcome.context(if rollback.is_ok() {
                "the old weights serve again"
            } else {
                "the old weights cannot be loaded either"
            });
        }
        let pause =
            self.cluster.plan.pause.or(Some(HoldMode::Retract).filter(|_| order.stays_paused && outcome.is_ok()));
        self.publish(Plan { pause, update_hold: None, changed_by: None, ..self.cluster.plan.clone() }).await?;
        self.await_uptake().await.and(outcome)
    }

    async fn load(&mut self, wanted: &Plan) -> anyhow::Result<()> {
        let Plan { config, agents, models, .. } = wanted.clone();
        self.publish(Plan { config, agents, models, ..self.cluster.plan.clone() }).await?;
        self.await_uptake().await
    }

    /// It has no limit: a stream that has begun may run to its end.
    async fn await_hold(&mut self) -> anyhow::Result<()> {
        self.await_uptake().await?;
        for agent in self.routers() {
            let mut router = self.cluster.peers.router(&agent)?;
            // One that is not running has no requests.
            while answer(router.unheld_requests(Empty {})).await.is_ok_and(|unheld| unheld.count > 0) {
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }
}
