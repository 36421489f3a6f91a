//! What a plan asks of one node supervisor.

use bulkhead_actors::{GroupSpec, Member, Neighbour, Roster};
use bulkhead_core::protocol::Shard;
use bulkhead_core::{Fingerprint, kv, scheduler, supervision};
use bulkhead_models::{Blueprint, Place};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{GroupTerms, GroupView, Terms};

use crate::plan::{Deployment, Plan, Station};

const CPU_SENDS_AT_ONCE: usize = 4;

impl Plan {
    /// Until `own` is in the plan it is told of no group, so its router is not ready and accepts nobody.
    pub fn roster(&self, own: &Station, blueprint: &Blueprint) -> Roster {
        let member = |group: &Deployment| Member {
            view: self.first_view(group, blueprint),
            spec: (self.supervisor_of(group).id == own.id).then(|| self.spec(group, blueprint)),
        };
        let neighbour = |station: &Station| Neighbour {
            address: station.address(),
            node: Some(station.node.name.clone()).filter(|name| *name != own.node.name && !station.is_retiring),
        };
        Roster {
            version: self.version,
            groups: self.groups.iter().filter(|_| self.find_station(own.id).is_some()).map(member).collect(),
            neighbours: self.stations.iter().filter(|station| station.id != own.id).map(neighbour).collect(),
            terms: self.terms(blueprint),
            is_retiring: self.find_station(own.id).is_some_and(|station| station.is_retiring),
        }
    }

    /// Schedulers keep the first-token budget for all routers. The hard caps are divided among them.
    pub fn terms(&self, blueprint: &Blueprint) -> Terms {
        let (admission, pool) = (&self.config.admission, blueprint.layout().longest(self.largest_pool));
        let routers = self.config.nodes.iter().filter(|node| node.router).count() as u32;
        let context = self.config.model.max_context.unwrap_or(blueprint.max_context());
        let secrets = self.config.router.secrets().ok();
        Terms {
            max_queued_requests: (admission.max_queued_requests / routers).max(1),
            max_queued_tokens: (admission.max_queued_tokens / routers).max(1).into(),
            first_token_budget: admission.first_token_budget.map(|budget| budget.as_micros() as u64),
            longest_request: context.min(pool),
            is_limited_by_pool: pool < context,
            is_shared: secrets.as_ref().and_then(|it| it.api_keys.as_ref()).is_some_and(|keys| keys.len() > 1),
            secrets: secrets.map_or(0, |secrets| secrets.digest()),
        }
    }

    fn first_view(&self, group: &Deployment, blueprint: &Blueprint) -> GroupView {
        let (layout, supervisor) = (blueprint.layout(), self.supervisor_of(group));
        GroupView {
            id: group.id,
            name: group.config.name.clone(),
            role: group.config.role.to_wire(),
            rank_pids: vec![0; group.ranks.len()],
            total_tokens: layout.tokens(group.pages),
            host_total_tokens: layout.tokens(group.host_pages),
            terms: Some(GroupTerms {
                address: supervisor.address(),
                longest_request: layout.longest(group.pages),
                page_tokens: layout.page_tokens,
                state_pages: layout.state_pages,
                keeps_prefixes: group.config.prefix_cache,
                fingerprint: supervisor.site.fingerprint,
                draining: group.is_draining,
            }),
            ..GroupView::default()
        }
    }

    fn spec(&self, group: &Deployment, blueprint: &Blueprint) -> GroupSpec {
        let (config, limits, ranks) = (&group.config, &self.config.supervision, group.ranks.len());
        let supervisor = self.supervisor_of(group);
        let shard =
            |place: Place| Shard { address: self.rank_address(group, place.rank), heads: blueprint.kv_heads(place) };
        let page_bytes = Place::all(ranks).map(|place| blueprint.cache_shape(place).page_bytes());
        let host = |station| (station != supervisor.id).then(|| self.station(station).address());
        GroupSpec {
            name: config.name.clone(),
            scheduler: scheduler::Config {
                ranks,
                max_chunk_tokens: config.max_chunk_tokens,
                max_running: config.max_running_requests,
                speculates: self.config.model.speculation.is_some(),
                cost_shape: blueprint.cost_shape(),
                vocabulary: blueprint.vocabulary(),
            },
            kv: kv::Config {
                fingerprint: Fingerprint(supervisor.site.fingerprint),
                shards: Place::all(ranks).map(shard).collect(),
                pages_per_send: (supervisor.send_bytes(blueprint) / page_bytes.max().unwrap_or(1)) as u32,
                // A card has room for few parcels.
                sends_at_once: if group.ranks[0].card.is_some() { 1 } else { CPU_SENDS_AT_ONCE },
                timeout: limits.watchdog,
            },
            cache: kv::CacheConfig {
                layout: blueprint.layout(),
                device_pages: group.pages,
                host_pages: group.host_pages,
                keeps_prefixes: config.prefix_cache,
                writes_through: config.writes_through,
            },
            supervision: supervision::Config { ranks, watchdog: limits.watchdog, max_restarts: limits.max_restarts },
            hosts: group.ranks.iter().map(|seat| host(seat.station)).collect(),
        }
    }
}
