//! The group supervisor's actor. It owns the ranks' processes and links, and starts a scheduler and a KV cache manager
//! for each epoch.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::kv::{KvManager, PagePool};
use bulkhead_core::protocol::{Blame, Command};
use bulkhead_core::scheduler::Scheduler;
use bulkhead_core::supervision::{Effect, Event, Fault, GroupState, Snapshot, Supervisor};
use bulkhead_core::{Epoch, GroupId};
use bulkhead_proto::internal::from_rank::{Hello, Loaded};
use bulkhead_proto::internal::{HostOrder, Receipt, Remark, fault};
use bulkhead_proto::{PROTOCOL_VERSION, Wire};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::watch;

use super::kv::KvActor;
use super::scheduler::SchedulerActor;
use super::thread::GroupThread;
use super::{EpochActors, KvMessage, RankLink, RankReport, SchedulerMessage, SupervisorMessage, kv, scheduler};
use crate::board::StatusBoard;
use crate::child::{Child, Exit};
use crate::driver::Driver;
use crate::node_message::NodeMessage;
use crate::{ChildFactory, GroupSpec};

/// For ranks to finish writing to the disk cache. Their node waits a little longer.
const EXIT_TIMEOUT: Duration = Duration::from_secs(8);

/// A group's place in its node.
pub struct GroupContext {
    pub id: GroupId,
    pub node: ActorRef<NodeMessage>,
    pub board: StatusBoard,
    pub factory: Arc<dyn ChildFactory>,
    pub actors: watch::Sender<Option<EpochActors>>,
}

pub struct Group {
    spec: GroupSpec,
    context: GroupContext,
    myself: ActorRef<SupervisorMessage>,
    driver: Driver<Supervisor>,
    ranks: Vec<Option<Rank>>,
    /// The last epoch's. They are what knows the host tier's contents.
    page_pools: Vec<PagePool>,
    thread: GroupThread,
    announced: (Snapshot, Vec<u32>, u64),
    is_shutting_down: bool,
}

struct Rank {
    process: Child,
    life: u64,
    link: Option<RankLink>,
    /// `None` while it loads.
    loadout: Option<u64>,
    nccl_links: Option<Receipt>,
}

pub struct GroupSupervisor;

impl Actor for GroupSupervisor {
    type Msg = SupervisorMessage;
    type State = Group;
    type Arguments = (GroupSpec, GroupContext);

    async fn pre_start(
        &self,
        myself: ActorRef<SupervisorMessage>,
        (spec, context): Self::Arguments,
    ) -> Result<Group, ActorProcessingErr> {
        myself.cast(SupervisorMessage::Event(Event::Start))?;
        Ok(Group {
            driver: Driver::new(Supervisor::new(spec.supervision), myself.clone(), || SupervisorMessage::Tick),
            ranks: spec.hosts.iter().map(|_| None).collect(),
            page_pools: empty_page_pools(&spec),
            thread: GroupThread::start()?,
            announced: Default::default(),
            is_shutting_down: false,
            spec,
            context,
            myself,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<SupervisorMessage>,
        message: SupervisorMessage,
        group: &mut Group,
    ) -> Result<(), ActorProcessingErr> {
        let effects = group.receive(message);
        if !group.is_shutting_down {
            for effect in effects {
                group.carry_out(effect).await?;
            }
            group.reload_stale_ranks();
            group.announce();
        } else if group.ranks.iter().all(Option::is_none) {
            myself.stop(None);
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<SupervisorMessage>,
        event: SupervisionEvent,
        group: &mut Group,
    ) -> Result<(), ActorProcessingErr> {
        if let (SupervisionEvent::ActorFailed(actor, error), Some(actors)) = (event, &*group.context.actors.borrow()) {
            let name = match actor.get_id() {
                id if id == actors.scheduler.get_id() => "scheduler",
                id if id == actors.kv.get_id() => "KV cache manager",
                _ => return Ok(()),
            };
            let cause = format!("the {name} panicked: {error}");
            myself.cast(SupervisorMessage::Event(Event::ActorFailed { epoch: actors.epoch, cause }))?;
        }
        Ok(())
    }
}

impl Group {
    fn receive(&mut self, message: SupervisorMessage) -> Vec<Effect> {
        let event = match message {
            SupervisorMessage::Tick => return self.driver.tick(),
            SupervisorMessage::Event(event) => Some(event),
            SupervisorMessage::FromRank { sender, report } => self.hear(sender, report),
            SupervisorMessage::Exited { rank, exit: Exit { cause, blame } } => {
                self.ranks[rank] = None;
                Some(Event::Exited { rank, cause, blame })
            }
            SupervisorMessage::Drill { fault, rank } => {
                self.drill(fault, rank);
                None
            }
            SupervisorMessage::Follow(spec) if spec.loadout == self.spec.loadout => None,
            SupervisorMessage::Follow(spec) => {
                tracing::info!(
                    group = spec.name,
                    "group {}: it loads other weights, or a pool of another size",
                    spec.name
                );
                self.page_pools = empty_page_pools(&spec);
                self.spec = *spec;
                Some(Event::Reload)
            }
            SupervisorMessage::ShutDown => {
                self.shut_down();
                None
            }
            SupervisorMessage::KillRanks => {
                self.ranks.iter().flatten().for_each(|rank| rank.process.kill());
                None
            }
        };
        event.map_or_else(Vec::new, |event| self.driver.handle(event))
    }

    fn shut_down(&mut self) {
        if std::mem::replace(&mut self.is_shutting_down, true) {
            return;
        }
        self.end_epoch(Blame::Outside);
        for rank in self.ranks.iter().flatten() {
            match rank.link.as_ref().filter(|_| self.spec.scheduler.has_disk_cache) {
                Some(link) => link.send(Epoch::default(), Command::Exit {}),
                None => rank.process.kill(),
            }
        }
        self.myself.send_after(EXIT_TIMEOUT, || SupervisorMessage::KillRanks);
    }

    /// One that is still loading is told when it has finished.
    fn reload_stale_ranks(&mut self) {
        for (rank, loadout) in self.ranks.iter_mut().zip(&self.spec.rank_loadouts) {
            if let Some(Rank { link: Some(link), loadout: own, .. }) = rank
                && own.take_if(|own| *own != self.spec.loadout).is_some()
            {
                link.send(Epoch::default(), Command::Reload { loadout: loadout.clone() });
            }
        }
    }

    fn hear(&mut self, Hello { rank, pid, life, protocol, .. }: Hello, report: RankReport) -> Option<Event> {
        let rank = rank as usize;
        let present = self.ranks.get_mut(rank)?.as_mut().filter(|present| present.life == life)?;
        let cause = match report {
            _ if protocol != PROTOCOL_VERSION => {
                format!("it speaks version {protocol} of the protocol, and its group speaks {PROTOCOL_VERSION}")
            }
            RankReport::Enlisted(link) => {
                present.link = Some(link);
                present.process.pid = pid;
                return None;
            }
            RankReport::Links(links) => {
                if let Some(cause) = links.error.as_ref().filter(|_| present.nccl_links.as_ref() != Some(&links)) {
                    tracing::warn!("group {}: hand-offs go through host memory, since {cause}", self.spec.name);
                }
                present.nccl_links = Some(links);
                let all = self.ranks.iter().flatten().flat_map(|rank| rank.nccl_links.clone());
                let links = all.max_by_key(|it| it.error.is_some());
                self.context.board.announce_of(self.context.id, |view| view.links = links);
                return None;
            }
            RankReport::Remark(Remark { text, is_warning }) => {
                let group = &*self.spec.name;
                if is_warning {
                    tracing::warn!(group, "group {group}, rank {rank}: {text}");
                } else {
                    tracing::info!(group, "group {group}, rank {rank}: {text}");
                }
                return None;
            }
            RankReport::Heartbeat(heartbeat) => return Some(Event::Heartbeat { rank, heartbeat }),
            RankReport::Loaded(Loaded { loadout, .. }) if loadout != self.spec.loadout => {
                present.loadout = Some(loadout);
                return None;
            }
            RankReport::Loaded(Loaded { fingerprint, loadout }) if fingerprint == self.spec.kv.fingerprint.0 => {
                present.loadout = Some(loadout);
                let group = &*self.spec.name;
                tracing::debug!(group, "group {group}: rank {rank}, process {pid}, has loaded its weights");
                return Some(Event::Loaded { rank });
            }
            RankReport::Loaded(_) => {
                "the checkpoint has changed since the cluster was launched, or the kernels have; `clusterctl restart --rolling` loads it as it is now".into()
            }
            RankReport::CannotLoad(cause) => cause,
        };
        present.process.kill();
        Some(Event::CannotLoad { rank, cause })
    }

    fn drill(&self, fault: fault::Kind, rank: usize) {
        log::notable(Kind::Drill, Some(&self.spec.name), Duration::ZERO, &format!("a drill: {fault:?}, rank {rank}"));
        let process = self.ranks.get(rank).and_then(Option::as_ref).map(|rank| &rank.process);
        match (fault, process, &*self.context.actors.borrow()) {
            (fault::Kind::KillRank, Some(process), _) => process.kill(),
            (fault::Kind::FreezeRank, Some(process), _) => process.freeze(),
            (fault::Kind::PanicScheduler, _, Some(actors)) => _ = actors.scheduler.cast(SchedulerMessage::Drill),
            (fault::Kind::PanicKvManager, _, Some(actors)) => _ = actors.kv.cast(KvMessage::Drill),
            _ => {}
        }
    }

    async fn carry_out(&mut self, effect: Effect) -> Result<(), ActorProcessingErr> {
        let name = &self.spec.name;
        match effect {
            Effect::Spawn { rank } => {
                let myself = self.myself.clone();
                let on_exit = move |exit| _ = myself.cast(SupervisorMessage::Exited { rank, exit });
                let group = self.context.id;
                let life = fastrand::u64(..);
                let order = HostOrder { group: group.0, rank: rank as u32, life, freezes: false };
                let process = match self.spec.hosts[rank].clone() {
                    Some(host) => Some(Child::start_on(host, order, on_exit)),
                    None => Child::start(self.context.factory.rank(group, rank, life), on_exit),
                };
                self.ranks[rank] =
                    process.map(|process| Rank { process, life, link: None, loadout: None, nccl_links: None });
            }
            Effect::Kill { rank } => self.ranks[rank].iter().for_each(|rank| rank.process.kill()),
            Effect::Probe { rank } => {
                if let Some(Rank { link: Some(link), .. }) = &self.ranks[rank] {
                    link.send(Epoch::default(), Command::Probe {});
                }
            }
            Effect::BeginEpoch { epoch } => self.begin_epoch(epoch).await?,
            Effect::EndEpoch { blame } => self.end_epoch(blame),
            Effect::Failed { fault, cause } => {
                let (kind, lasted) = match fault {
                    Fault::RankExited => (Kind::RankExited, Duration::ZERO),
                    Fault::RankHung { lasted } => (Kind::RankHung, lasted),
                    Fault::ActorPanicked => (Kind::ActorPanicked, Duration::ZERO),
                };
                log::notable(kind, Some(name), lasted, &cause);
            }
            Effect::CannotStart { cause } => {
                let cause = format!("group {name} cannot start: {cause}");
                self.context.node.cast(NodeMessage::GroupCannotStart(self.context.id, cause))?;
            }
        }
        Ok(())
    }

    async fn begin_epoch(&mut self, epoch: Epoch) -> Result<(), ActorProcessingErr> {
        self.announce();
        let ranks: Vec<_> = self.links().cloned().collect();
        let addresses: Vec<_> = self.spec.kv.shards.iter().map(|shard| shard.address.clone()).collect();
        ranks.iter().for_each(|rank| rank.send(epoch, Command::Join { peers: addresses.clone() }));

        let wiring = scheduler::Wiring {
            group: self.context.id,
            epoch,
            ranks,
            supervisor: self.myself.clone(),
            board: self.context.board.clone(),
            grammar_workers: self.context.factory.grammar_workers(self.spec.model_key),
            node_runtime: tokio::runtime::Handle::current(),
        };
        let start = start_actors(self.spec.clone(), self.page_pools.clone(), wiring);
        let (EpochActors { scheduler, kv, .. }, page_pools) = self.thread.runtime.spawn(start).await??;
        self.page_pools = page_pools;
        self.context.actors.send_replace(Some(EpochActors { epoch, scheduler: scheduler.clone(), kv: kv.clone() }));
        Ok(scheduler.cast(SchedulerMessage::Start(kv))?)
    }

    fn end_epoch(&self, blame: Blame) {
        let Some(EpochActors { epoch, scheduler, kv }) = self.context.actors.send_replace(None) else { return };
        self.links().for_each(|rank| rank.send(epoch, Command::Leave {}));
        let _ = scheduler.cast(SchedulerMessage::End(blame));
        kv.stop(None);
    }

    fn links(&self) -> impl Iterator<Item = &RankLink> {
        self.ranks.iter().flatten().flat_map(|rank| &rank.link)
    }

    fn announce(&mut self) {
        let pids = self.ranks.iter().map(|rank| rank.as_ref().map_or(0, |rank| rank.process.pid)).collect();
        let report = (self.driver.machine.snapshot().clone(), pids, self.spec.loadout);
        if report == self.announced {
            return;
        }
        let (before, ..) = std::mem::replace(&mut self.announced, report.clone());
        let (Snapshot { state, epoch, restarts, stalled, last_failure }, pids, loadout) = report;
        match (before.state, state) {
            (GroupState::Restarting, GroupState::Ready) => {
                log::notable(Kind::Recovered, Some(&self.spec.name), Duration::ZERO, "it serves again")
            }
            (GroupState::Ready | GroupState::Restarting, GroupState::OutOfService) => {
                let why = last_failure.as_deref().unwrap_or_default();
                let time_out = bulkhead_core::supervision::TIME_OUT;
                tracing::error!("group {} is out of service for {time_out:?}: {why}", self.spec.name);
            }
            _ => {}
        }
        self.context.board.announce_of(self.context.id, |view| {
            view.cannot_start.take_if(|_| state == GroupState::Ready);
            view.state = state.to_wire();
            view.epoch = epoch.0;
            view.restarts = restarts;
            view.stalled = stalled;
            view.last_failure = last_failure;
            view.rank_pids = pids;
            view.loadout = loadout;
        });
    }
}

fn empty_page_pools(spec: &GroupSpec) -> Vec<PagePool> {
    (0..spec.kv.parallelism.pools()).map(|index| PagePool::new(spec.cache, index)).collect()
}

/// It runs on the group's thread, so the last epoch's scheduler is never halfway through a message meanwhile.
async fn start_actors(
    spec: GroupSpec,
    last_page_pools: Vec<PagePool>,
    wiring: scheduler::Wiring,
) -> Result<(EpochActors, Vec<PagePool>), ActorProcessingErr> {
    let scheduler::Wiring { group, epoch, .. } = wiring;
    let ranks = wiring.ranks.clone();
    let board = wiring.board.clone();
    let parent = wiring.supervisor.get_cell();
    let page_pools = Vec::from_iter(last_page_pools.iter().map(PagePool::successor));
    let machine = Scheduler::new(&spec.scheduler, &page_pools, board.work(group).stats);
    let (scheduler, _) = Actor::spawn_linked(None, SchedulerActor, (machine, wiring), parent.clone()).await?;
    let wiring = kv::Wiring { group, epoch, ranks, scheduler: scheduler.clone(), peers: Default::default(), board };
    let (kv, _) = Actor::spawn_linked(None, KvActor, (KvManager::new(spec.kv), wiring), parent).await?;
    Ok((EpochActors { epoch, scheduler, kv }, page_pools))
}
