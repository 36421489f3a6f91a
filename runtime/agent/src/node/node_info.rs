//! What a node's observatory is told of its node and of the others.

use bulkhead_models::Shard;
use bulkhead_planner::planned_model::PlannedModel;
use bulkhead_telemetry::record::Sample;

use super::plan_store::PlanStore;
use bulkhead_planner::plan::{Agent, Plan};

pub(super) struct NodeInfo {
    pub own: Agent,
    pub plan_store: PlanStore,
    pub sampler: Box<dyn Fn() -> Sample + Send + Sync>,
}

impl NodeInfo {
    fn of_plan<T: Default>(&self, read: impl FnOnce(&Plan) -> T) -> T {
        self.plan_store.edition().map(|held| read(&held.plan)).unwrap_or_default()
    }

    fn is_here(&self, agent: &Agent) -> bool {
        agent.node.name == self.own.node.name
    }
}

impl bulkhead_telemetry::NodeInfo for NodeInfo {
    fn sample(&self) -> Sample {
        (self.sampler)()
    }

    fn node(&self) -> Option<String> {
        self.own.node.address.as_ref().map(|_| self.own.node.name.clone())
    }

    fn logs_requests(&self) -> Option<bool> {
        self.of_plan(|plan| plan.config.telemetry.log_requests)
    }

    fn token_bytes(&self) -> Vec<(String, u64)> {
        self.of_plan(|plan| {
            let of = |model: &PlannedModel| {
                let cache = model.shape.cache_shape(Shard::ALONE);
                (model.name().into(), (cache.page_bytes() / cache.page_tokens) as u64)
            };
            std::iter::once(plan.default_model()).chain(&plan.models).map(of).collect()
        })
    }

    fn groups_here(&self) -> Vec<u32> {
        self.of_plan(|plan| {
            plan.groups.iter().filter(|it| self.is_here(plan.supervisor_of(it))).map(|it| it.id).collect()
        })
    }

    fn cards(&self) -> Vec<(u32, String)> {
        self.of_plan(|plan| {
            let taken = plan.cards_taken(&self.own.node.name);
            let gpus = plan.find_agent(self.own.id).unwrap_or(&self.own).inventory.hardware.gpus();
            let used = gpus.into_iter().flat_map(|gpus| gpus.usable()).filter(|card| taken.contains(&card.ordinal));
            used.map(|card| (card.ordinal as u32, card.bus_id)).collect()
        })
    }

    fn predecessor(&self) -> Option<String> {
        self.of_plan(|plan| {
            let eldest = plan.agents.iter().find(|agent| self.is_here(agent))?;
            (eldest.id != self.own.id).then(|| eldest.address_of("watch"))
        })
    }

    fn other_nodes(&self) -> Vec<(String, String)> {
        self.of_plan(|plan| {
            let others = plan.config.nodes.iter().filter_map(|node| plan.present_agent(&node.name));
            others.filter(|it| !self.is_here(it)).map(|it| (it.node.name.clone(), it.address_of("watch"))).collect()
        })
    }
}
