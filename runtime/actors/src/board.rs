//! Where a node's actors post how they are, beside what is heard of other nodes. Reading it waits for none of them.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_core::GroupId;
use bulkhead_core::scheduler::Snapshot;
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{ClusterView, GroupState, GroupView};
use bulkhead_telemetry::record::{Group, Sample};
use tokio::sync::watch;

use crate::Topology;

#[derive(Clone)]
pub struct StatusBoard {
    own_address: String,
    view: watch::Sender<ClusterView>,
    work: watch::Sender<BTreeMap<u32, Snapshot>>,
}

impl StatusBoard {
    pub fn new(own_address: String) -> Self {
        Self { own_address, view: watch::Sender::default(), work: watch::Sender::default() }
    }

    /// A group that was there before keeps its state.
    pub fn follow(&self, topology: &Topology) {
        let ids: BTreeSet<_> = topology.groups.iter().map(|member| member.view.id).collect();
        self.work.send_modify(|work| work.retain(|id, _| ids.contains(id)));
        self.announce(|view| {
            let known = |new: &GroupView| view.groups.iter().find(|old| old.id == new.id).unwrap_or(new).clone();
            let groups = topology.groups.iter().map(|it| as_planned(known(&it.view), &it.view));
            view.groups = groups.collect();
            view.terms = Some(topology.terms);
            view.retiring = topology.is_retiring;
        });
    }

    pub fn view(&self) -> ClusterView {
        let mut cluster = self.view.borrow().clone();
        for view in &mut cluster.groups {
            let work = self.work(GroupId(view.id));
            view.queued = work.queued;
            view.running = work.running;
            view.used_tokens = work.used_tokens;
            view.cached_tokens = work.cached_tokens;
            view.host_used_tokens = work.host_tokens;
            view.steps = work.stats.steps;
            view.preemptions = work.stats.preemptions;
            view.hand_offs = work.stats.hand_offs;
            view.failed_hand_offs = work.stats.failed_hand_offs;
            view.work = work.to_wire();
        }
        cluster
    }

    pub fn sample(&self) -> Sample {
        let view = self.view.borrow();
        let group = |view: &GroupView| Group {
            id: view.id,
            is_elsewhere: !is_at(view, &self.own_address),
            name: view.name.clone(),
            model: view.terms.as_ref().map(|terms| terms.model_name.clone()).unwrap_or_default(),
            role: view.role_name().into(),
            state: view.state_name().into(),
            restarts: view.restarts,
            rank_pids: view.rank_pids.clone(),
            total_tokens: view.total_tokens,
            host_total_tokens: view.host_total_tokens,
            work: self.work(GroupId(view.id)),
        };
        let groups = view.groups.iter().map(group).collect();
        Sample {
            router_ready: view.router_ready,
            router_restarts: view.router_restarts,
            is_draining: view.draining,
            groups,
            ..Sample::default()
        }
    }

    /// These views leave out the figures that change with every step.
    pub fn subscribe(&self) -> watch::Receiver<ClusterView> {
        self.view.subscribe()
    }

    /// Makes a change and wakes the watchers.
    pub fn announce(&self, change: impl FnOnce(&mut ClusterView)) {
        self.view.send_modify(change);
    }

    /// The same, unless the group has left the topology.
    pub fn announce_of(&self, group: GroupId, change: impl FnOnce(&mut GroupView)) {
        self.announce(|view| view.groups.iter_mut().find(|view| view.id == group.0).map_or((), change));
    }

    /// Takes a neighbour's word on its own groups.
    pub fn hear_from(&self, address: &str, theirs: ClusterView) {
        for mut heard in theirs.groups.into_iter().filter(|heard| is_at(heard, address)) {
            let group = GroupId(heard.id);
            let gist = |it: &GroupView| (it.state, it.epoch, it.restarts, it.stalled, it.unreachable, it.loadout);
            self.post_work(group, Snapshot::from_wire(heard.work.take()).unwrap_or_default());
            if self.read(group, |known| gist(known) != gist(&heard) || known.rank_pids != heard.rank_pids) == Some(true)
            {
                self.announce_of(group, |known| *known = as_planned(heard, known));
            }
        }
    }

    pub fn lose(&self, address: &str) {
        let is_new_loss = |view: &&GroupView| is_at(view, address) && !view.unreachable;
        let lost: Vec<_> = self.view.borrow().groups.iter().filter(is_new_loss).map(|view| GroupId(view.id)).collect();
        for group in lost {
            self.post_work(group, Snapshot { stats: self.work(group).stats, ..Snapshot::default() });
            self.announce_of(group, |view| {
                view.state = GroupState::OutOfService.into();
                view.unreachable = true;
                view.stalled = false;
            });
        }
    }

    pub fn epoch(&self, group: GroupId) -> Option<u64> {
        self.read(group, |view| view.epoch)
    }

    pub fn name(&self, group: GroupId) -> String {
        self.read(group, |view| view.name.clone()).unwrap_or_default()
    }

    /// Of its supervisor.
    pub fn address(&self, group: GroupId) -> Option<String> {
        self.read(group, |view| Some(view.terms.as_ref()?.address.clone()))?
    }

    pub fn work(&self, group: GroupId) -> Snapshot {
        self.work.borrow().get(&group.0).copied().unwrap_or_default()
    }

    pub fn post_work(&self, group: GroupId, snapshot: Snapshot) {
        self.work.send_modify(|work| _ = work.insert(group.0, snapshot));
    }

    fn read<T>(&self, group: GroupId, read: impl FnOnce(&GroupView) -> T) -> Option<T> {
        self.view.borrow().groups.iter().find(|view| view.id == group.0).map(read)
    }
}

/// With what the plan decides taken from `planned`.
fn as_planned(view: GroupView, planned: &GroupView) -> GroupView {
    GroupView { terms: planned.terms.clone(), role: planned.role, total_tokens: planned.total_tokens, ..view }
}

fn is_at(view: &GroupView, address: &str) -> bool {
    view.terms.as_ref().is_some_and(|terms| terms.address == address)
}
