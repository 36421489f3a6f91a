//! Makes a node's processes, and owns the memory that outlives them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use bulkhead_actors::Launch;
use bulkhead_core::GroupId;
use bulkhead_grammar::Workers;
use bulkhead_platform::{CoreBoard, DescriptorHolder, SharedMemory};

use super::AgentState;
use super::plan_store::PlanStore;
use crate::children::{Child, RankOrders, RouterOrders, grammar_workers};
use crate::peers::VersionedPlan;
use crate::run_dir::RunDir;
use bulkhead_planner::plan::{Deployment, Plan};

pub(super) struct ChildFactory {
    state: Weak<AgentState>,
    plan_store: PlanStore,
    run_dir: RunDir,
    /// By their model's key.
    grammar_workers: Mutex<BTreeMap<u64, Workers>>,
    segments: Kept<Purpose, SharedMemory>,
    /// By rank, for those on cards.
    weight_holders: Kept<usize, DescriptorHolder>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Collectives { stage: usize },
    HostTier { writer: usize },
}

/// Things that last for as long as their group is in the plan.
struct Kept<Key, T>(Mutex<BTreeMap<(u32, Key), T>>);

impl<Key: Ord + Copy, T> Kept<Key, T> {
    fn get<R>(&self, key: (u32, Key), make: impl FnOnce() -> io::Result<T>, read: fn(&T) -> R) -> io::Result<R> {
        let mut all = self.0.lock().expect("nothing panics under this lock");
        let kept = all.remove(&key).map_or_else(make, Ok)?;
        Ok(read(all.entry(key).or_insert(kept)))
    }

    fn tidy(&self, plan: &Plan) {
        self.0.lock().expect("nothing panics under this lock").retain(|(group, _), _| plan.group(*group).is_some());
    }
}

/// A rank's place on the core board, for as long as its process lives.
struct CoreSlot(Arc<CoreBoard>, usize);

impl Drop for CoreSlot {
    fn drop(&mut self) {
        self.0.leave_slot(self.1);
    }
}

impl ChildFactory {
    pub fn new(state: &Arc<AgentState>, plan_store: PlanStore) -> Self {
        Self {
            state: Arc::downgrade(state),
            plan_store,
            run_dir: state.run_dir.clone(),
            grammar_workers: Mutex::default(),
            segments: Kept(Mutex::default()),
            weight_holders: Kept(Mutex::default()),
        }
    }

    /// Lets go of the memory of groups that have left the plan.
    pub fn tidy(&self, plan: &Plan) {
        self.segments.tidy(plan);
        self.weight_holders.tidy(plan);
        self.grammar_workers
            .lock()
            .expect("nothing panics under this lock")
            .retain(|key, _| plan.model(*key).is_some());
    }

    fn present(&self) -> io::Result<(Arc<AgentState>, Arc<VersionedPlan>)> {
        self.state.upgrade().zip(self.plan_store.edition()).ok_or(io::Error::other("the node has stopped"))
    }

    fn segment(&self, group: &Deployment, purpose: Purpose, bytes: usize) -> io::Result<RawFd> {
        self.segments.get((group.id, purpose), || SharedMemory::create(bytes), SharedMemory::fd)
    }
}

impl bulkhead_actors::ChildFactory for ChildFactory {
    fn router(&self) -> Launch {
        let (state, edition) = self.present()?;
        let plan = &edition.plan;
        let own = &state.agent_spec.agent;
        let [http, grpc] =
            state.ports.router.as_ref().expect("a node with a router has its ports").each_ref().map(AsRawFd::as_raw_fd);
        let has_predecessor =
            plan.agents.iter().any(|it| it.node.name == own.node.name && it.id != own.id && !it.is_retiring);
        let child = Child::Router(RouterOrders { http, grpc, has_predecessor });
        Ok((child.command("router", &state.run_dir, own.id)?, Box::new(())))
    }

    fn grammar_workers(&self, model_key: u64) -> Workers {
        let mut all = self.grammar_workers.lock().expect("nothing panics under this lock");
        all.entry(model_key).or_insert_with(|| grammar_workers(&self.run_dir, model_key)).clone()
    }

    fn rank(&self, GroupId(id): GroupId, rank: usize, life: u64) -> Launch {
        let (state, edition) = self.present()?;
        let plan = &edition.plan;
        let own = &state.agent_spec.agent;
        let group =
            plan.group(id).filter(|group| group.ranks.get(rank).is_some_and(|placement| placement.agent == own.id));
        let group = group.ok_or(io::Error::other(format!("the plan of node {} has no such rank", own.node.name)))?;
        let (shard, placement) = (group.shard(rank), group.ranks[rank]);
        let model = plan.model_of(group);
        let stage_bytes = bulkhead_rank::segment_bytes(group.parallelism.tp);
        let collectives = || self.segment(group, Purpose::Collectives { stage: shard.stage() }, stage_bytes);
        let weight_holder = |_| self.weight_holders.get((id, rank), DescriptorHolder::create, DescriptorHolder::fds);
        let host_bytes = group.host_pages as usize * model.shape.cache_shape(shard).page_bytes();
        let host_tier = || self.segment(group, Purpose::HostTier { writer: placement.host_writer }, host_bytes);
        let core_slot = state.cores.take_slot().ok_or(io::Error::other("the node has too many ranks"))?;
        let kept = CoreSlot(Arc::clone(&state.cores), core_slot);
        let child = Child::Rank(Box::new(RankOrders {
            id,
            group: group.config.clone(),
            shard,
            life,
            placement,
            loadout: plan.loadout(group, rank),
            weights: model.settings.weights,
            options: model.settings.options(),
            drafter: plan.local_model(group, rank).drafter_of(&group.config).map(|drafter| drafter.source.clone()),
            tuning: model.settings.tuning,
            max_rows: group.config.max_step_tokens(&model.shape, group.parallelism),
            send_bytes: own.send_bytes(&model.shape),
            supervisor: plan.supervisor_of(group).address(),
            own_address: plan.rank_address(group, rank),
            core_board: (state.cores.fd(), core_slot),
            segment: group.shares_memory(rank).then(collectives).transpose()?,
            host_tier: (host_bytes > 0).then(host_tier).transpose()?,
            weight_holder: placement.card.map(weight_holder).transpose()?,
        }));
        let mut command = child.command(&format!("{}/{rank}", group.config.name), &state.run_dir, own.id)?;
        if let Some(gpus) = own.inventory.hardware.gpus() {
            gpus.environment.apply(command.envs(nccl_host(plan, group, rank).map(|host| ("NCCL_HOSTID", host))))?;
        }
        Ok((command, Box::new(kept)))
    }
}

/// NCCL refuses two ranks on one card of one host. So ranks that share a card are made to look like two hosts.
fn nccl_host(plan: &Plan, group: &Deployment, rank: usize) -> Option<String> {
    let agent = plan.agent(group.ranks[rank].agent);
    let own: Vec<_> = group
        .ranks
        .iter()
        .filter(|placement| placement.agent == agent.id)
        .filter_map(|placement| placement.card)
        .collect();
    let is_shared_in = |cards: &[usize]| own.iter().any(|card| cards.iter().filter(|taken| *taken == card).count() > 1);
    let host = format!("bulkhead-{}-{}-{}", agent.id, group.id, if is_shared_in(&own) { rank } else { 0 });
    is_shared_in(&plan.cards_taken(&agent.node.name)).then_some(host)
}
