//! Makes one planned model of what each node has read.

use anyhow::{Context, bail};
use bulkhead_config::{Config, Model};

use crate::plan::Agent;
use crate::planned_model::{ModelShape, PlannedModel};

impl PlannedModel {
    /// Every node that needs it must have the same checkpoint and the same adapters. It has no pool yet.
    pub fn agreed_by(agents: &[Agent], config: &Config, settings: &Model) -> anyhow::Result<Self> {
        let name = settings.served_name();
        let mut found = Vec::new();
        for agent in agents.iter().filter(|agent| config.models_on(&agent.node.name).contains(&settings)) {
            let lacks =
                || format!("node {} does not answer, and would have to read {name} or its adapters", agent.node.name);
            let own = agent.inventory.model_for(settings).with_context(lacks)?;
            let adapters = config.adapters_of(settings).map(|adapter| own.adapter(adapter).cloned());
            found.push((&agent.node.name, own, adapters.collect::<Option<Vec<_>>>().with_context(lacks)?));
        }
        let (node, first, adapters) = found.first().with_context(|| format!("no node has {name}"))?;
        for (other_node, other, other_adapters) in &found {
            if other.checkpoint != first.checkpoint {
                let [a, b] = [(first, node), (other, other_node)]
                    .map(|(it, node)| format!("{} on node {node}", it.folder.display()));
                bail!("{a} and {b} are not the same checkpoint");
            }
            if let Some((own, _)) = adapters.iter().zip(other_adapters).find(|(a, b)| a.id != b.id) {
                bail!("the adapter {} is not the same on node {node} and on node {other_node}", own.settings.name);
            }
        }
        let shape = ModelShape::try_from((first.config.clone(), settings.options()))?;
        crate::model::context(settings, &shape).with_context(|| format!("model {name}"))?;
        Ok(Self {
            key: first.key(),
            id: first.id,
            settings: settings.clone(),
            is_default: *settings == config.models[0],
            is_wanted: true,
            shape,
            checkpoint: first.checkpoint.clone(),
            adapters: adapters.clone(),
            largest_pool: 0,
        })
    }
}
