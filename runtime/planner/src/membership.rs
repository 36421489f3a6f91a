//! The plans by which a node joins a running cluster, and a worker leaves it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use bulkhead_config::Node;

use crate::plan::{Agent, Plan};

impl Plan {
    /// With `agent` in place of its node's earlier ones. Their groups start again, under new ids.
    pub fn rejoined_by(&self, agent: &Agent) -> anyhow::Result<Self> {
        let name = &agent.node.name;
        let is_listed = self.config.node(name).is_some_and(|listed| listed.address == agent.node.address);
        ensure!(is_listed, "the running cluster has no node {name} at this address; `clusterctl apply` adds one");
        let mut next = self.clone();
        let earlier: Vec<_> = next.agents.extract_if(.., |it| it.node.name == *name).map(|it| it.id).collect();
        next.agents.push(agent.clone());
        for own in &agent.inventory.models {
            let planned = self.model(own.key()).filter(|planned| planned.checkpoint == own.checkpoint);
            // A change that adds this node may bring a model with it.
            let is_new = self.models.iter().all(|planned| planned.settings.settings_digest() != own.settings_digest);
            ensure!(planned.is_some() || is_new, "its checkpoint is not the running cluster's");
            for adapter in planned.iter().flat_map(|planned| &planned.adapters) {
                let is_same = own.adapter(&adapter.settings).is_some_and(|own| own.id == adapter.id);
                ensure!(is_same, "its adapter {} is not the running cluster's", adapter.settings.name);
            }
        }
        // It has not read a model that is being replaced.
        next.groups.retain(|group| {
            agent.inventory.model(group.model).is_some() || group.ranks.iter().all(|it| !earlier.contains(&it.agent))
        });
        let mut renamed = BTreeMap::new();
        for group in &mut next.groups {
            for placement in group.ranks.iter_mut().filter(|placement| earlier.contains(&placement.agent)) {
                let has_device = match (placement.card, agent.inventory.hardware.gpus()) {
                    (Some(card), Some(gpus)) => gpus.card(card).is_ok(),
                    (card, gpus) => card.is_none() && gpus.is_none(),
                };
                ensure!(has_device, "it no longer has the device on which group {} ran", group.config.name);
                placement.agent = agent.id;
                renamed.entry(group.id).or_insert_with(|| fastrand::u32(1 << 16..));
            }
            group.id = renamed.get(&group.id).copied().unwrap_or(group.id);
        }
        Ok(next)
    }

    /// With one more replica of `set`. Every other group stays as it is.
    pub fn joined_by_worker(&self, agent: &Agent, set: &str) -> anyhow::Result<Self> {
        let mut next = self.without_workers(|node| node.name == agent.node.name || node.address == agent.node.address);
        next.config.add_worker(set, agent.node.clone())?;
        next.agents.push(agent.clone());
        let revised = next.revise(&next.config, next.present_agents(), &[])?;
        let own =
            revised.groups.into_iter().find(|group| group.ranks[0].agent == agent.id).context("it has no group")?;
        let key = own.model;
        ensure!(next.model(key).is_some(), "its checkpoint is not the running cluster's");
        next.groups.push(own);
        next.measure_pools(|model| model.key == key);
        Ok(next)
    }

    pub fn without_workers(&self, is_gone: impl Fn(&Node) -> bool) -> Self {
        let mut next = self.clone();
        next.config.remove_workers(&is_gone);
        let gone = Vec::from_iter(next.agents.extract_if(.., |agent| agent.node.is_worker && is_gone(&agent.node)));
        next.groups.retain(|group| gone.iter().all(|agent| agent.id != group.ranks[0].agent));
        next
    }
}
