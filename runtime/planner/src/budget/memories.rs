//! A cluster's memories, and what each group's ranks need of each.

use bulkhead_core::Split;
use bulkhead_cuda::Cuda;
use bulkhead_models::{ModelConfig, Shard};
use bulkhead_ops::Backend;
use bulkhead_rank::DISK_QUEUE_BYTES;

use crate::hardware::Gpus;
use crate::plan::{Agent, Deployment, Plan, RankPlacement};
use bulkhead_config::Group;

/// The node agent and the router, with their requests.
const NODE_BYTES: u64 = 96 << 20;
/// A rank's code, stacks and logits, and the KV that it has in flight.
const RANK_BYTES: u64 = 32 << 20;
/// For a rank on a card: the driver, NCCL and pinned memory on the host, and on the card its context, its group's
/// communicator, graphs, and the room for collectives and hand-offs.
const GPU_RANK_HOST_BYTES: u64 = 1 << 30;
const GPU_RANK_CARD_BYTES: u64 = 2 << 30;
/// NCCL's buffers for one link to a rank of another group.
const LINK_BYTES: u64 = 96 << 20;
/// Pools with no stated size share this much of what is left. The rest is for everything else.
const HOST_POOLS_SHARE: f64 = 0.6;
const CARD_POOLS_SHARE: f64 = 0.95;

#[derive(Clone)]
pub(super) struct Memory {
    pub name: String,
    pub available: u64,
    pub pools_share: f64,
    /// What belongs to no group.
    pub overhead: u64,
    pub demands: Vec<Demand>,
}

/// What one group's ranks need of one memory. Some of them may hold the same head.
#[derive(Clone)]
pub(super) struct Demand {
    pub group: usize,
    pub weights: u64,
    pub workspace: u64,
    pub page_bytes: u64,
    pub host_page_bytes: u64,
}

/// Ranks with the same heads share one copy.
pub(super) fn host_page_bytes(group: &Deployment, shard: Shard, model_config: &ModelConfig) -> u64 {
    if group.ranks[shard.rank].host_writer == shard.rank {
        model_config.cache_shape(shard).page_bytes() as u64
    } else {
        0
    }
}

/// For the back end of a vision tower or of a drafter.
const BACKEND_BYTES: u64 = 192 << 20;

pub(super) fn of_node(plan: &Plan, Agent { node, inventory, .. }: &Agent) -> Vec<Memory> {
    let gpus = inventory.hardware.gpus();
    let demands = |is_card: bool, is_here: &dyn Fn(&RankPlacement) -> bool| {
        let demand = |(index, group): (usize, &Deployment)| {
            let is_here =
                |placement: &RankPlacement| plan.agent(placement.agent).node.name == node.name && is_here(placement);
            let places: Vec<_> = Shard::all(group.parallelism).filter(|it| is_here(&group.ranks[it.rank])).collect();
            let model = plan.model_of(group);
            let (model_config, local) = (&model.shape, plan.local_model(group, places.first()?.rank));
            let computes_here = is_card == gpus.is_some();
            let parallelism = group.parallelism;
            // Every pool's rows may choose one rank's experts.
            let tokens = (parallelism.pools() * group.config.max_step_tokens(model_config, parallelism)) as u64;
            let exchanged =
                if parallelism.split == Split::Tensors { 0 } else { model_config.exchange_bytes_per_token() };
            let activations = tokens * (model_config.activation_bytes_per_token() + exchanged);
            let operand_bytes = if gpus.is_some() { 2 } else { 4 };
            let tower = model_config.vision().map(|vision| vision.workspace_bytes(operand_bytes) + BACKEND_BYTES);
            let activations = activations + tower.unwrap_or(0);
            let workspace = match gpus {
                Some(gpus) if is_card => card_workspace(plan, gpus, &group.config, model_config) + activations,
                Some(_) => GPU_RANK_HOST_BYTES,
                None => RANK_BYTES + activations,
            };
            let workspace =
                workspace + if group.config.disk_cache.is_some() && !is_card { DISK_QUEUE_BYTES as u64 } else { 0 };
            let adapters: u64 = model.adapters.iter().map(|adapter| adapter.bytes).sum();
            let page_bytes = places.iter().map(|shard| model_config.cache_shape(*shard).page_bytes() as u64).sum();
            let drafters =
                places.iter().filter(|shard| computes_here && parallelism.reports(shard.rank)).count() as u64;
            let drafter = local.drafter_of(&group.config);
            let own_weights =
                places.iter().filter(|_| computes_here).map(|shard| model_config.weight_bytes(*shard) + adapters);
            Some(Demand {
                group: index,
                weights: own_weights.chain(drafter.map(|drafter| drafters * drafter.weight_bytes)).sum(),
                workspace: places.len() as u64 * workspace
                    + drafter.map_or(0, |it| drafters * (it.workspace_bytes + BACKEND_BYTES)),
                page_bytes: if computes_here { page_bytes } else { 0 },
                host_page_bytes: places
                    .iter()
                    .filter(|_| !is_card)
                    .map(|it| host_page_bytes(group, *it, model_config))
                    .sum(),
            })
        };
        plan.groups.iter().enumerate().filter_map(demand).collect()
    };
    let owner = if plan.config.has_nodes() { format!(" of {}", node.name) } else { String::new() };
    let memory = |name: String, available, pools_share, demands| Memory {
        name: name + &owner,
        available,
        pools_share,
        overhead: 0,
        demands,
    };
    let mut memories = Vec::new();
    for card in gpus.iter().flat_map(|gpus| gpus.usable()) {
        let demands = demands(true, &|placement| placement.card == Some(card.ordinal));
        memories.push(memory(format!("cuda:{}", card.ordinal), card.free_bytes, CARD_POOLS_SHARE, demands));
    }
    for (&id, &available) in &inventory.numa.available_bytes {
        let demands = demands(false, &|placement| placement.numa_node == Some(id));
        memories.push(memory(format!("NUMA node {id}"), available, HOST_POOLS_SHARE, demands));
    }
    memories.retain(|memory| !memory.demands.is_empty());
    let host = memory("the host".into(), inventory.available_bytes, HOST_POOLS_SHARE, demands(false, &|_| true));
    memories.push(Memory { overhead: NODE_BYTES, ..host });
    memories
}

fn card_workspace(plan: &Plan, gpus: &Gpus, own: &Group, model_config: &ModelConfig) -> u64 {
    let peers = plan
        .config
        .groups_of(plan.config.model_named(&own.model))
        .filter(|other| gpus.hands_off_by_nccl(other) != gpus.hands_off_by_nccl(own));
    // A rank's pages overlap those of at most this many of another group's.
    let may_attend_alone = |group: &Group| model_config.has_experts() && group.data_parallel_attention != Some(false);
    let links_to = |other: &Group| {
        let is_any = may_attend_alone(own) || may_attend_alone(other);
        (if is_any { other.tp } else { other.tp.div_ceil(own.tp) + 1 }) * other.pp.min(other.pp.div_ceil(own.pp) + 1)
    };
    let links: u32 = peers.map(links_to).sum();
    // The sampler has a list as large as the logits, and ranks that share the samples send and receive their parts.
    let whole = 4 * Cuda::SAMPLE_ROWS as u64 * u64::from(model_config.vocabulary());
    let logits = 2 * whole + if own.tp > 1 { 2 * whole / u64::from(own.tp) } else { 0 };
    GPU_RANK_CARD_BYTES + logits + LINK_BYTES * u64::from(links)
}
