//! A group: the real supervisor, scheduler and KV cache manager, wired as their actors wire them.

use std::collections::BTreeSet;

use bulkhead_core::kv::{self, KvManager, PagePool};
use bulkhead_core::protocol::{Blame, Command, RankHeads};
use bulkhead_core::scheduler::{self, GroupStats, Scheduler};
use bulkhead_core::supervision::{self, GroupState, Supervisor};
use bulkhead_core::{Epoch, Fingerprint, GroupId, LinkId};

use crate::disk::Disk;
use crate::driver::Driver;
use crate::matchers::Matchers;
use crate::network::{Lane, Mail, Network, ToGroup, ToRank, ToRouter};
use crate::rank::{self, HostTier, Rank};
use crate::setup::{GroupSetup, Setup};
use crate::toy;

pub(crate) struct Group {
    pub supervisor: Driver<Supervisor>,
    pub actors: Option<EpochActors>,
    pub ranks: Vec<Option<Rank>>,
    pub stats: GroupStats,
    pub page_pools: Vec<PagePool>,
    /// Each rank's. It outlives the rank's process.
    host_tiers: Vec<HostTier>,
    disk: Disk,
    id: GroupId,
    own: GroupSetup,
    setup: Setup,
    announced: GroupState,
}

pub(crate) struct EpochActors {
    pub epoch: Epoch,
    pub scheduler: Driver<Scheduler>,
    kv: Driver<KvManager>,
    matchers: Matchers,
    is_warm: bool,
    links: BTreeSet<LinkId>,
}

impl Group {
    pub fn new(id: GroupId, setup: &Setup, disk: Disk, network: &mut Network) -> Self {
        let own = setup.groups[id.index()];
        let config = supervision::SupervisionConfig {
            ranks: own.parallelism.ranks(),
            watchdog: setup.watchdog,
            max_restarts: setup.max_restarts,
        };
        network.send(None, Mail::Group(id, ToGroup::Supervisor(supervision::Event::Start)));
        Self {
            supervisor: Driver::new(Supervisor::new(config), network, move || Mail::Group(id, ToGroup::TickSupervisor)),
            actors: None,
            ranks: (0..own.parallelism.ranks()).map(|_| None).collect(),
            stats: GroupStats::default(),
            page_pools: (0..own.parallelism.pools()).map(|index| PagePool::new(own.cache(), index)).collect(),
            host_tiers: (0..own.parallelism.ranks()).map(|_| HostTier::default()).collect(),
            disk,
            id,
            own,
            setup: Setup { groups: Vec::new(), ..setup.clone() },
            announced: GroupState::Starting,
        }
    }

    pub fn receive(&mut self, message: ToGroup, network: &mut Network) {
        let id = self.id;
        let actors = self.actors.as_mut();
        match (message, actors) {
            (ToGroup::Supervisor(event), _) => self.run_supervisor(Some(event), network),
            (ToGroup::TickSupervisor, _) => self.run_supervisor(None, network),
            (ToGroup::Attach(link), Some(actors)) if actors.is_warm => {
                actors.links.insert(link);
                self.tell_router(ToRouter::Attached(id, link), network);
            }
            (ToGroup::Attach(link), _) => self.tell_router(ToRouter::Detached(id, link), network),
            (ToGroup::Orders(link, orders), Some(actors)) if actors.links.contains(&link) => {
                self.run_scheduler(Some(scheduler::Event::Orders { link, orders }), network);
            }
            (ToGroup::Detached(link), Some(actors)) => {
                actors.links.remove(&link);
                self.run_scheduler(Some(scheduler::Event::Detached { link }), network);
            }
            (ToGroup::Peer { from, attempt, message }, Some(actors)) => {
                // It joins the manager's mailbox behind what the scheduler has already put there.
                let event = ToGroup::Kv(actors.epoch, kv::Event::Peer { from, attempt, message });
                network.send(Some(Lane::WithinGroup(id)), Mail::Group(id, event));
            }
            (ToGroup::Scheduler(epoch, event), Some(actors)) if epoch == actors.epoch => {
                self.run_scheduler(Some(event), network);
            }
            (ToGroup::TickScheduler(epoch), Some(actors)) if epoch == actors.epoch => {
                assert!(self.page_pools.iter().all(PagePool::audit), "a page is both free and held, or neither");
                self.run_scheduler(None, network);
            }
            (ToGroup::Kv(epoch, event), Some(actors)) if epoch == actors.epoch => self.run_kv(Some(event), network),
            (ToGroup::TickKv(epoch), Some(actors)) if epoch == actors.epoch => self.run_kv(None, network),
            _ => {}
        }
    }

    pub fn pass_to_rank(&mut self, rank: usize, message: ToRank, network: &mut Network) {
        match (&mut self.ranks[rank], message) {
            (Some(process), message) => {
                if process.receive(message, network).is_err() {
                    self.end_process(rank, Blame::Fault, network);
                }
            }
            (None, ToRank::Chunk { from, put, .. }) => {
                rank::answer_put(from, put, Some("no such process".into()), network)
            }
            (None, _) => {}
        }
    }

    pub fn end_process(&mut self, rank: usize, blame: Blame, network: &mut Network) {
        if self.ranks[rank].take().is_some() {
            let exited = ToGroup::Supervisor(supervision::Event::Exited { rank, cause: "died".into(), blame });
            network.send(Some(Lane::FromRank(self.id, rank)), Mail::Group(self.id, exited));
        }
    }

    /// The routers learn of it only by their links closing.
    pub fn panic(&mut self, network: &mut Network) {
        if let Some(epoch) = self.actors.as_ref().map(|actors| actors.epoch) {
            self.disband(network);
            self.run_supervisor(Some(supervision::Event::ActorFailed { epoch, cause: "a panic".into() }), network);
        }
    }

    fn run_supervisor(&mut self, event: Option<supervision::Event>, network: &mut Network) {
        for effect in self.supervisor.run(event, network) {
            match effect {
                supervision::Effect::Spawn { rank } => {
                    assert!(self.ranks[rank].is_none(), "a rank was started beside its last process");
                    self.ranks[rank] = Some(Rank::spawn(
                        self.id,
                        rank,
                        &self.own,
                        self.setup.speed,
                        (self.host_tiers[rank].clone(), self.disk.clone()),
                        network,
                    ));
                }
                supervision::Effect::Kill { rank } => self.end_process(rank, Blame::Outside, network),
                supervision::Effect::Probe { rank } => self.command(rank, Epoch(0), Command::Probe {}, network),
                supervision::Effect::BeginEpoch { epoch } => self.begin_epoch(epoch, network),
                supervision::Effect::EndEpoch { blame } => {
                    let links = self.actors.iter().flat_map(|actors| actors.links.iter().copied()).collect();
                    self.run_scheduler(Some(scheduler::Event::EndEpoch { blame, links }), network);
                    self.disband(network);
                }
                supervision::Effect::Failed { .. } => {}
                supervision::Effect::CannotStart { cause } => panic!("a group could not start: {cause}"),
            }
        }
        let state = self.supervisor.machine.snapshot().state;
        if std::mem::replace(&mut self.announced, state) != state {
            self.tell_router(ToRouter::View(self.id, state), network);
        }
    }

    fn begin_epoch(&mut self, epoch: Epoch, network: &mut Network) {
        let id = self.id;
        let own = self.own;
        let shard = |rank| {
            let [heads, bytes] = toy::part(rank, own.parallelism);
            RankHeads { address: rank::address(id, rank), heads, bytes }
        };
        let manager = KvManager::new(kv::KvConfig {
            fingerprint: Fingerprint(1),
            parallelism: own.parallelism,
            state_stages: if own.layout.has_state() { own.parallelism.pp as u32 } else { 0 },
            shards: (0..own.parallelism.ranks()).map(shard).collect(),
            pages_per_send: self.setup.pages_per_send,
            sends_at_once: self.setup.sends_at_once,
            timeout: self.setup.watchdog,
        });
        let config = scheduler::SchedulerConfig {
            parallelism: own.parallelism,
            max_chunk_tokens: own.max_chunk_tokens,
            is_causal: true,
            has_disk_cache: own.has_disk_cache,
            max_running: own.max_running,
            speculation: self.setup.speculation,
            cost_shape: self.setup.speed.shape,
            vocabulary: 1000,
        };
        self.page_pools = self.page_pools.iter().map(PagePool::successor).collect();
        let scheduler = Scheduler::new(&config, &self.page_pools, self.stats);
        self.actors = Some(EpochActors {
            epoch,
            scheduler: Driver::new(scheduler, network, move || Mail::Group(id, ToGroup::TickScheduler(epoch))),
            kv: Driver::new(manager, network, move || Mail::Group(id, ToGroup::TickKv(epoch))),
            matchers: Matchers::default(),
            is_warm: false,
            links: BTreeSet::new(),
        });
        self.command_all(epoch, &Command::Join { peers: Vec::new() }, network);
        self.run_scheduler(Some(scheduler::Event::Start), network);
    }

    fn disband(&mut self, network: &mut Network) {
        let Some(actors) = self.actors.take() else { return };
        self.command_all(actors.epoch, &Command::Leave {}, network);
        actors.links.into_iter().for_each(|link| self.tell_router(ToRouter::Detached(self.id, link), network));
    }

    fn run_scheduler(&mut self, event: Option<scheduler::Event>, network: &mut Network) {
        let Some(actors) = &mut self.actors else { return };
        let id = self.id;
        let epoch = actors.epoch;
        let effects = actors.scheduler.run(event, network);
        self.stats = actors.scheduler.machine.snapshot().stats;
        actors.is_warm |= effects.iter().any(|effect| matches!(effect, scheduler::Effect::Warm));
        for effect in effects {
            let within = match effect {
                scheduler::Effect::ToRouter { link, reports } => {
                    network.risk(Some(Lane::ToRouter(id)), || {
                        Mail::RouterProcess(ToRouter::Reports(id, link, reports.clone()))
                    });
                    continue;
                }
                scheduler::Effect::ToRank { rank, command } => {
                    self.command(rank, epoch, command, network);
                    continue;
                }
                scheduler::Effect::ToKv(instruction) => ToGroup::Kv(epoch, kv::Event::Scheduler(instruction)),
                scheduler::Effect::ToMatchers(order) => {
                    let answer = self.actors.as_mut().and_then(|actors| actors.matchers.obey(order));
                    answer.into_iter().for_each(|(wait, event)| {
                        network.after(wait, Mail::Group(id, ToGroup::Scheduler(epoch, event)))
                    });
                    continue;
                }
                scheduler::Effect::MaskTimer { step, after } => {
                    network.after(
                        after,
                        Mail::Group(id, ToGroup::Scheduler(epoch, scheduler::Event::MasksOverdue { step })),
                    );
                    continue;
                }
                scheduler::Effect::Alarm(_) => continue,
                scheduler::Effect::Warm => ToGroup::Supervisor(supervision::Event::Warm { epoch }),
                scheduler::Effect::Busy(busy) => ToGroup::Supervisor(supervision::Event::Busy { epoch, busy }),
            };
            network.send(Some(Lane::WithinGroup(id)), Mail::Group(id, within));
        }
    }

    fn run_kv(&mut self, event: Option<kv::Event>, network: &mut Network) {
        let Some(actors) = &mut self.actors else { return };
        let id = self.id;
        let epoch = actors.epoch;
        for effect in actors.kv.run(event, network) {
            match effect {
                kv::Effect::ToScheduler(notice) => {
                    let notice = ToGroup::Scheduler(epoch, scheduler::Event::Kv(notice));
                    network.send(Some(Lane::WithinGroup(id)), Mail::Group(id, notice));
                }
                kv::Effect::ToPeer { to, attempt, message } => {
                    network
                        .risk(None, || Mail::Group(to, ToGroup::Peer { from: id, attempt, message: message.clone() }));
                }
                kv::Effect::ToRank { rank, command } => self.command(rank, epoch, command, network),
                kv::Effect::Release(pages) => drop(pages),
                kv::Effect::Stalling { .. } => {}
            }
        }
    }

    fn command_all(&self, epoch: Epoch, command: &Command, network: &mut Network) {
        (0..self.ranks.len()).for_each(|rank| self.command(rank, epoch, command.clone(), network));
    }

    fn command(&self, rank: usize, epoch: Epoch, command: Command, network: &mut Network) {
        if let Some(process) = &self.ranks[rank] {
            let message = ToRank::Command { pid: process.pid, epoch, command };
            network.send(Some(Lane::ToRank(self.id, rank)), Mail::Rank(self.id, rank, message));
        }
    }

    fn tell_router(&self, message: ToRouter, network: &mut Network) {
        network.send(Some(Lane::ToRouter(self.id)), Mail::RouterProcess(message));
    }
}
