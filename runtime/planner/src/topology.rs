//! What a plan asks of one node agent.

use bulkhead_actors::{GroupSpec, Member, Neighbour, Topology};
use bulkhead_config::Speculation;
use bulkhead_core::protocol::RankHeads;
use bulkhead_core::scheduler::DraftSource;
use bulkhead_core::{Fingerprint, kv, scheduler, supervision};
use bulkhead_models::{DrafterSource, ModelConfig, Shard};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{GroupTerms, GroupView, Terms};

use crate::plan::{Agent, Deployment, Plan};

const CPU_SENDS_AT_ONCE: usize = 4;

impl Plan {
    /// Until `own` is in the plan it is told of no group, so its router is not ready and accepts nobody.
    pub fn topology(&self, own: &Agent, model_config: &ModelConfig) -> Topology {
        let member = |group: &Deployment| Member {
            view: self.first_view(group, model_config),
            spec: (self.supervisor_of(group).id == own.id).then(|| self.spec(group, model_config)),
        };
        let neighbour = |agent: &Agent| Neighbour {
            address: agent.address(),
            node: Some(agent.node.name.clone()).filter(|name| *name != own.node.name && !agent.is_retiring),
        };
        Topology {
            version: self.version,
            groups: self.groups.iter().filter(|_| self.find_agent(own.id).is_some()).map(member).collect(),
            neighbours: self.agents.iter().filter(|agent| agent.id != own.id).map(neighbour).collect(),
            terms: self.terms(model_config),
            is_retiring: self.find_agent(own.id).is_some_and(|agent| agent.is_retiring),
        }
    }

    /// Schedulers keep the first-token budget for all routers. The hard caps are divided among them.
    pub fn terms(&self, model_config: &ModelConfig) -> Terms {
        let admission = &self.config.admission;
        let pool = self.largest_pool;
        let routers = self.config.nodes.iter().filter(|node| node.router).count() as u32;
        let context = self.config.model.max_context.unwrap_or(model_config.max_context());
        let secrets = self.config.router.secrets().ok();
        Terms {
            max_queued_requests: (admission.max_queued_requests / routers).max(1),
            max_queued_tokens: (admission.max_queued_tokens / routers).max(1).into(),
            first_token_budget: admission.first_token_budget.map(|budget| budget.as_micros() as u64),
            longest_request: context.min(pool),
            is_limited_by_pool: pool < context,
            has_multiple_keys: secrets.as_ref().and_then(|it| it.api_keys.as_ref()).is_some_and(|keys| keys.len() > 1),
            secrets: secrets.map_or(0, |secrets| secrets.digest()),
        }
    }

    fn first_view(&self, group: &Deployment, model_config: &ModelConfig) -> GroupView {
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
                fingerprint: supervisor.inventory.fingerprint,
                draining: group.is_draining,
            }),
            ..GroupView::default()
        }
    }

    fn spec(&self, group: &Deployment, model_config: &ModelConfig) -> GroupSpec {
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
        let drafter = supervisor.inventory.drafter_of(config);
        let source = match (self.config.model.speculation, drafter.map(|drafter| &drafter.source)) {
            (Some(Speculation::Ngram), _) => Some(DraftSource::Ngram),
            (_, Some(DrafterSource::Model(_))) => Some(DraftSource::Model),
            (_, source) => source.map(|_| DraftSource::Head),
        };
        // It is on one rank. On the CPU that has every core while the others wait, and on cards it has only its own.
        let slowdown = if group.ranks[0].card.is_some() { (parallelism.tp / parallelism.pools()) as f64 } else { 1.0 };
        GroupSpec {
            name: config.name.clone(),
            scheduler: scheduler::SchedulerConfig {
                parallelism,
                max_chunk_tokens: config.chunk_tokens(model_config, parallelism),
                is_causal: model_config.is_causal(),
                max_running: config.running_in_a_pool(parallelism),
                speculation: source.map(|source| scheduler::Speculation {
                    source,
                    draft_tokens: self.config.model.draft_tokens,
                    recomputes: model_config.has_irreversible_state(),
                }),
                cost_shape: model_config.cost_shape(drafter.map_or(0.0, |drafter| slowdown * drafter.cost_share)),
                vocabulary: model_config.vocabulary(),
            },
            kv: kv::KvConfig {
                fingerprint: Fingerprint(supervisor.inventory.fingerprint),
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
