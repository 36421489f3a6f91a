//! What a node's observatory is told of its node and of the others.

use bulkhead_telemetry::record::Sample;

use super::plan_store::Keeper;
use bulkhead_planner::plan::{Plan, Station};

pub(super) struct Surroundings {
    pub own: Station,
    pub keeper: Keeper,
    pub sampler: Box<dyn Fn() -> Sample + Send + Sync>,
}

impl Surroundings {
    fn of_plan<T: Default>(&self, read: impl FnOnce(&Plan) -> T) -> T {
        self.keeper.edition().map(|held| read(&held.plan)).unwrap_or_default()
    }

    fn is_here(&self, station: &Station) -> bool {
        station.node.name == self.own.node.name
    }
}

impl bulkhead_telemetry::Surroundings for Surroundings {
    fn sample(&self) -> Sample {
        (self.sampler)()
    }

    fn node(&self) -> Option<String> {
        self.own.node.address.as_ref().map(|_| self.own.node.name.clone())
    }

    fn groups_here(&self) -> Vec<u32> {
        self.of_plan(|plan| {
            plan.groups.iter().filter(|it| self.is_here(plan.supervisor_of(it))).map(|it| it.id).collect()
        })
    }

    fn cards(&self) -> Vec<(u32, String)> {
        self.of_plan(|plan| {
            let taken = plan.cards_taken(&self.own.node.name);
            let gpus = plan.find_station(self.own.id).unwrap_or(&self.own).site.hardware.gpus();
            let used = gpus.into_iter().flat_map(|gpus| gpus.usable()).filter(|card| taken.contains(&card.ordinal));
            used.map(|card| (card.ordinal as u32, card.bus_id)).collect()
        })
    }

    fn predecessor(&self) -> Option<String> {
        self.of_plan(|plan| {
            let eldest = plan.stations.iter().find(|station| self.is_here(station))?;
            (eldest.id != self.own.id).then(|| eldest.address_of("watch"))
        })
    }

    fn other_nodes(&self) -> Vec<(String, String)> {
        self.of_plan(|plan| {
            let others = plan.config.nodes.iter().filter_map(|node| plan.present_station(&node.name));
            others.filter(|it| !self.is_here(it)).map(|it| (it.node.name.clone(), it.address_of("watch"))).collect()
        })
    }
}
