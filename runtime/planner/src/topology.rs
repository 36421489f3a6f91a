//! What a plan asks of one node agent.

use bulkhead_actors::{GroupSpec, Member, Neighbour, Topology};
use bulkhead_config::Speculation;
use bulkhead_core::protocol::RankHeads;
use bulkhead_core::scheduler::DraftSource;
use bulkhead_core::{Fingerprint, kv, scheduler, supervision};
use bulkhead_models::{DrafterSource, Shard};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{GroupTerms, GroupView, Terms};
use bulkhead_rank::{DiskCache, Loadout};

use crate::plan::{Agent, Deployment, Plan};

const CPU_SENDS_AT_ONCE: usize = 4;

impl Plan {
    /// Until `own` is in the plan it is told of no group, so its router is not ready and accepts nobody.
    pub fn topology(&self, own: &Agent) -> Topology {
        let member = |group: &Deployment| Member {
            view: self.first_view(group),
            spec: (self.supervisor_of(group).id == own.id).then(|| self.spec(group)),
        };
        let neighbour = |agent: &Agent| Neighbour {
            address: agent.address(),
            node: Some(agent.node.name.clone()).filter(|name| *name != own.node.name && !agent.is_retiring),
        };
        Topology {
            version: self.version,
            groups: self.groups.iter().filter(|_| self.find_agent(own.id).is_some()).map(member).collect(),
            neighbours: self.agents.iter().filter(|agent| agent.id != own.id).map(neighbour).collect(),
            terms: self.terms(),
            is_retiring: self.find_agent(own.id).is_some_and(|agent| agent.is_retiring),
        }
    }

    /// Schedulers keep the first-token budget for all routers. The hard caps are divided among them.
    pub fn terms(&self) -> Terms {
        let admission = &self.config.admission;
        let routers = self.config.nodes.iter().filter(|node| node.router).count() as u32;
        let secrets = self.config.router.secrets().ok();
        Terms {
            max_queued_requests: (admission.max_queued_requests / routers).max(1),
            max_queued_tokens: (admission.max_queued_tokens / routers).max(1).into(),
            first_token_budget: admission.first_token_budget.map(|budget| budget.as_micros() as u64),
            catalog: self.catalog().digest,
            hold: self.hold().map(Wire::to_wire),
            has_multiple_keys: secrets.as_ref().is_some_and(|secrets| secrets.owners() > 1),
            secrets: secrets.map_or(0, |secrets| secrets.digest()),
        }
    }

    pub fn loadout(&self, group: &Deployment, rank: usize) -> Loadout {
        let local = self.local_model(group, rank);
        let disk_cache = group.config.disk_cache_for(&self.model_of(group).shape).map(|cache| DiskCache {
            folder: cache.folder.clone(),
            bytes: cache.bytes,
            weights: local.checkpoint.clone(),
        });
        Loadout {
            id: self.loadout_of(group),
            model: local.folder.clone(),
            stamps: local.stamps.clone(),
            weights_serial: local.weights_serial,
            pages: group.pages,
            disk_cache,
        }
    }

    fn first_view(&self, group: &Deployment) -> GroupView {
        let model = self.model_of(group);
        let model_config = &model.shape;
        let (layout, pools) = (model_config.layout(group.parallelism), group.parallelism.pools() as u64);
        let supervisor = self.supervisor_of(group);
        GroupView {
            id: group.id,
            name: group.config.name.clone(),
            role: group.config.role.to_wire(),
            rank_pids: vec![0; group.ranks.len()],
            total_tokens: pools * layout.tokens(group.pages),
            host_total_tokens: pools * layout.tokens(group.host_pages),
            terms: Some(GroupTerms {
                address: supervisor.address(),
                longest_request: layout.longest(group.pages),
                page_tokens: layout.page_tokens,
                state_pages: layout.state_pages,
                keeps_prefixes: group.config.keeps_prefixes(model_config),
                fingerprint: self.local_model(group, 0).fingerprint,
                model: model.id,
                model_key: model.key,
                model_name: model.name().into(),
                draining: group.is_draining,
            }),
            ..GroupView::default()
        }
    }

    fn spec(&self, group: &Deployment) -> GroupSpec {
        let (model, local) = (self.model_of(group), self.local_model(group, 0));
        let model_config = &model.shape;
        let config = &group.config;
        let limits = &self.config.supervision;
        let (ranks, parallelism) = (group.ranks.len(), group.parallelism);
        let layout = model_config.layout(parallelism);
        let supervisor = self.supervisor_of(group);
        let shard = |shard: Shard| RankHeads {
            address: self.rank_address(group, shard.rank),
            heads: model_config.cache_heads(shard),
            bytes: model_config.cache_bytes(shard),
        };
        let page_bytes = Shard::all(parallelism).map(|shard| model_config.cache_shape(shard).page_bytes());
        let host = |agent| (agent != supervisor.id).then(|| self.agent(agent).address());
        let drafter = local.drafter_of(config);
        let source = match (model.settings.speculation, drafter.map(|drafter| &drafter.source)) {
            (Some(Speculation::Ngram), _) => Some(DraftSource::Ngram),
            (_, Some(DrafterSource::Model(_))) => Some(DraftSource::Model),
            (_, source) => source.map(|_| DraftSource::Head),
        };
        // It is on one rank. On the CPU that has every core while the others wait, and on cards it has only its own.
        let slowdown = if group.ranks[0].card.is_some() { (parallelism.tp / parallelism.pools()) as f64 } else { 1.0 };
        GroupSpec {
            name: config.name.clone(),
            model_key: model.key,
            loadout: self.loadout_of(group),
            rank_loadouts: (0..ranks).map(|rank| serde_json::json!(self.loadout(group, rank)).to_string()).collect(),
            scheduler: scheduler::SchedulerConfig {
                parallelism,
                max_chunk_tokens: config.chunk_tokens(model_config, parallelism),
                has_disk_cache: config.disk_cache_for(model_config).is_some(),
                is_causal: model_config.is_causal(),
                max_running: config.running_in_a_pool(parallelism),
                speculation: source.map(|source| scheduler::Speculation {
                    source,
                    draft_tokens: model.settings.draft_tokens,
                    recomputes: model_config.has_irreversible_state(),
                }),
                cost_shape: model_config.cost_shape(drafter.map_or(0.0, |drafter| slowdown * drafter.cost_share)),
                vocabulary: model_config.vocabulary(),
            },
            kv: kv::KvConfig {
                fingerprint: Fingerprint(local.fingerprint),
                parallelism,
                state_stages: if layout.has_state() { config.pp } else { 0 },
                shards: Shard::all(parallelism).map(shard).collect(),
                pages_per_send: (supervisor.send_bytes(model_config) / page_bytes.max().unwrap_or(1)) as u32,
                // A card has room for few transfer buffers.
                sends_at_once: if group.ranks[0].card.is_some() { 1 } else { CPU_SENDS_AT_ONCE },
                timeout: limits.watchdog,
            },
            cache: kv::CacheConfig {
                layout,
                device_pages: group.pages,
                host_pages: group.host_pages,
                keeps_prefixes: config.keeps_prefixes(model_config),
                writes_through: config.writes_through,
            },
            supervision: supervision::SupervisionConfig {
                ranks,
                watchdog: limits.watchdog,
                max_restarts: limits.max_restarts,
            },
            hosts: group.ranks.iter().map(|placement| host(placement.agent)).collect(),
        }
    }
}
