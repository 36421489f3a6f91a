//! Carries out a change that a node has asked for.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use bulkhead_agent::amendment::{AmendTask, Amendment};
use bulkhead_agent::peers::Overtaken;
use bulkhead_config::{Adapter, Config};
use bulkhead_gateway::AdminOrder;
use bulkhead_planner::plan::Changer;

use crate::change::{Change, Goal};
use crate::running::Running;

/// For another change to end.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

pub async fn run(AmendTask { cluster, agent, amendment }: AmendTask) -> anyhow::Result<()> {
    let mut cluster = Running::find_latest(&cluster).await?;
    let started = Instant::now();
    while amendment.waits_its_turn() && cluster.peers.is_changing(&cluster.plan, agent).await {
        ensure!(
            started.elapsed() < PATIENCE,
            "{Overtaken}; if that change was cut off, `clusterctl apply` finishes it"
        );
        tokio::time::sleep(POLL).await;
        cluster.refresh().await?;
    }
    let mut config = cluster.plan.config.clone();
    let plan = cluster.plan.clone();
    let change = Change::new(cluster, Changer::Agent(agent)).await?;
    match amendment {
        Amendment::Order(AdminOrder::Pause(mode)) => return change.pause(Some(mode)).await,
        Amendment::Order(AdminOrder::Continue) => return change.pause(None).await,
        Amendment::Order(AdminOrder::UpdateWeights(order)) => return change.update_weights(order).await,
        Amendment::Order(AdminOrder::LoadAdapter { name, path, model, replaces }) => {
            config.adapters.retain(|adapter| !replaces || adapter.name != name);
            add_adapter(&mut config, Adapter { name, path, model, load: Some(fastrand::u64(..)) })?;
        }
        Amendment::Order(AdminOrder::UnloadAdapter { name }) => {
            let place = config.adapters.iter().position(|adapter| adapter.name == name);
            config.adapters.remove(place.with_context(|| format!("there is no adapter {name:?}"))?);
        }
        Amendment::Scale { set, roles } => {
            let set = config.replica_set(&set)?;
            ensure!(!set.is_of_workers || roles.len() == config.replicas_of(set.name()).count(), Overtaken);
            config.set_roles(&set, &roles);
        }
        Amendment::Follow(file) => {
            config = *file;
            config.carry_over(&plan.config)?;
            if Goal::of(config.clone(), &plan)?.1.is_empty() {
                return Ok(());
            }
        }
    }
    let (goal, _) = Goal::of(config, &plan)?;
    change.foresee(&goal).await?;
    change.run(&goal).await
}

fn add_adapter(config: &mut Config, mut adapter: Adapter) -> anyhow::Result<()> {
    if let Some(name) = adapter.model.take().filter(|name| name != "default") {
        let model = config.models.iter().find(|model| model.names().any(|own| own == name));
        adapter.model = Some(model.with_context(|| format!("there is no model {name:?}"))?.served_name().into());
    }
    adapter.check(&config.models, &config.adapters).map_err(|problem| anyhow!(problem))?;
    config.adapters.push(adapter);
    Ok(())
}
