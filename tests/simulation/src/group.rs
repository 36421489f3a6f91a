//! A group: the real supervisor, scheduler and KV cache manager, wired as their actors wire them.

use std::collections::BTreeSet;

use bulkhead_core::kv::{self, KvManager, Ledger};
use bulkhead_core::protocol::{Blame, Command, Shard};
use bulkhead_core::scheduler::{self, Experience, Scheduler};
use bulkhead_core::supervision::{self, GroupState, Supervisor};
use bulkhead_core::{Epoch, Fingerprint, GroupId, LinkId};

use crate::driver::Driver;
use crate::guides::Guides;
use crate::post::{Lane, Mail, Post, ToFront, ToGroup, ToRank};
use crate::rank::{self, HostTier, Rank};
use crate::setup::{GroupSetup, Setup};
use crate::toy;

pub(crate) struct Group {
    pub supervisor: Driver<Supervisor>,
    pub crew: Option<Crew>,
    pub ranks: Vec<Option<Rank>>,
    pub experience: Experience,
    pub ledger: Ledger,
    /// Each rank's. It outlives the rank's process.
    host_tiers: Vec<HostTier>,
    id: GroupId,
    own: GroupSetup,
    setup: Setup,
    announced: GroupState,
}

pub(crate) struct Crew {
    pub epoch: Epoch,
    pub scheduler: Driver<Scheduler>,
    kv: Driver<KvManager>,
    guides: Guides,
    is_warm: bool,
    links: BTreeSet<LinkId>,
}

impl Group {
    pub fn new(id: GroupId, setup: &Setup, post: &mut Post) -> Self {
        let own = setup.groups[id.index()];
        let config =
            supervision::Config { ranks: own.ranks, watchdog: setup.watchdog, max_restarts: setup.max_restarts };
        post.send(None, Mail::Group(id, ToGroup::Supervisor(supervision::Event::Start)));
        Self {
            supervisor: Driver::new(Supervisor::new(config), post, move || Mail::Group(id, ToGroup::TickSupervisor)),
            crew: None,
            ranks: (0..own.ranks).map(|_| None).collect(),
            experience: Experience::default(),
            ledger: Ledger::new(own.cache()),
            host_tiers: (0..own.ranks).map(|_| HostTier::default()).collect(),
            id,
            own,
            setup: Setup { groups: Vec::new(), ..setup.clone() },
            announced: GroupState::Starting,
        }
    }

    pub fn receive(&mut self, message: ToGroup, post: &mut Post) {
        let (id, crew) = (self.id, self.crew.as_mut());
        match (message, crew) {
            (ToGroup::Supervisor(event), _) => self.run_supervisor(Some(event), post),
            (ToGroup::TickSupervisor, _) => self.run_supervisor(None, post),
            (ToGroup::Attach(link), Some(crew)) if crew.is_warm => {
                crew.links.insert(link);
                self.tell_front(ToFront::Attached(id, link), post);
            }
            (ToGroup::Attach(link), _) => self.tell_front(ToFront::Detached(id, link), post),
            (ToGroup::Orders(link, orders), Some(crew)) if crew.links.contains(&link) => {
                self.run_scheduler(Some(scheduler::Event::Orders { link, orders }), post);
            }
            (ToGroup::Detached(link), Some(crew)) => {
                crew.links.remove(&link);
                self.run_scheduler(Some(scheduler::Event::Detached { link }), post);
            }
            (ToGroup::Peer { from, attempt, message }, Some(crew)) => {
                // It joins the manager's mailbox behind what the scheduler has already put there.
                let event = ToGroup::Kv(crew.epoch, kv::Event::Peer { from, attempt, message });
                post.send(Some(Lane::WithinGroup(id)), Mail::Group(id, event));
            }
            (ToGroup::Scheduler(epoch, event), Some(crew)) if epoch == crew.epoch => {
                self.run_scheduler(Some(event), post);
            }
            (ToGroup::TickScheduler(epoch), Some(crew)) if epoch == crew.epoch => {
                assert!(self.ledger.audit(), "a page is both free and held, or neither");
                self.run_scheduler(None, post);
            }
            (ToGroup::Kv(epoch, event), Some(crew)) if epoch == crew.epoch => self.run_kv(Some(event), post),
            (ToGroup::TickKv(epoch), Some(crew)) if epoch == crew.epoch => self.run_kv(None, post),
            _ => {}
        }
    }

    pub fn pass_to_rank(&mut self, rank: usize, message: ToRank, post: &mut Post) {
        match (&mut self.ranks[rank], message) {
            (Some(process), message) => {
                if process.receive(message, post).is_err() {
                    self.end_process(rank, Blame::Fault, post);
                }
            }
            (None, ToRank::Chunk { from, put, .. }) => {
                rank::answer_put(from, put, Some("no such process".into()), post)
            }
            (None, _) => {}
        }
    }

    pub fn end_process(&mut self, rank: usize, blame: Blame, post: &mut Post) {
        if self.ranks[rank].take().is_some() {
            let exited = ToGroup::Supervisor(supervision::Event::Exited { rank, cause: "died".into(), blame });
            post.send(Some(Lane::FromRank(self.id, rank)), Mail::Group(self.id, exited));
        }
    }

    /// The routers learn of it only by their links closing.
    pub fn panic(&mut self, post: &mut Post) {
        if let Some(epoch) = self.crew.as_ref().map(|crew| crew.epoch) {
            self.disband(post);
            self.run_supervisor(Some(supervision::Event::ActorFailed { epoch, cause: "a panic".into() }), post);
        }
    }

    fn run_supervisor(&mut self, event: Option<supervision::Event>, post: &mut Post) {
        for effect in self.supervisor.run(event, post) {
            match effect {
                supervision::Effect::Spawn { rank } => {
                    assert!(self.ranks[rank].is_none(), "a rank was started beside its last process");
                    self.ranks[rank] = Some(Rank::spawn(
                        self.id,
                        rank,
                        &self.own,
                        self.setup.speed,
                        self.host_tiers[rank].clone(),
                        post,
                    ));
                }
                supervision::Effect::Kill { rank } => self.end_process(rank, Blame::Outside, post),
                supervision::Effect::Probe { rank } => self.command(rank, Epoch(0), Command::Probe {}, post),
                supervision::Effect::BeginEpoch { epoch } => self.begin_epoch(epoch, post),
                supervision::Effect::EndEpoch { blame } => {
                    let links = self.crew.iter().flat_map(|crew| crew.links.iter().copied()).collect();
                    self.run_scheduler(Some(scheduler::Event::EndEpoch { blame, links }), post);
                    self.disband(post);
                }
                supervision::Effect::Failed { .. } => {}
                supervision::Effect::CannotStart { cause } => panic!("a group could not start: {cause}"),
            }
        }
        let state = self.supervisor.machine.snapshot().state;
        if std::mem::replace(&mut self.announced, state) != state {
            self.tell_front(ToFront::View(self.id, state), post);
        }
    }

    fn begin_epoch(&mut self, epoch: Epoch, post: &mut Post) {
        let (id, own) = (self.id, self.own);
        let shard = |rank| Shard { address: rank::address(id, rank), heads: toy::kv_heads(rank, own.ranks) };
        let manager = KvManager::new(kv::Config {
            fingerprint: Fingerprint(1),
            shards: (0..own.ranks).map(shard).collect(),
            pages_per_send: self.setup.pages_per_send,
            sends_at_once: self.setup.sends_at_once,
            timeout: self.setup.watchdog,
        });
        let config = scheduler::Config {
            ranks: own.ranks,
            max_chunk_tokens: own.max_chunk_tokens,
            max_running: own.max_running,
            speculates: self.setup.speculates,
            cost_shape: self.setup.speed.shape,
            vocabulary: 1000,
        };
        self.ledger = self.ledger.successor();
        let scheduler = Scheduler::new(config, self.ledger.clone(), self.experience);
        self.crew = Some(Crew {
            epoch,
            scheduler: Driver::new(scheduler, post, move || Mail::Group(id, ToGroup::TickScheduler(epoch))),
            kv: Driver::new(manager, post, move || Mail::Group(id, ToGroup::TickKv(epoch))),
            guides: Guides::default(),
            is_warm: false,
            links: BTreeSet::new(),
        });
        self.command_all(epoch, &Command::Join { peers: Vec::new() }, post);
        self.run_scheduler(Some(scheduler::Event::Start), post);
    }

    fn disband(&mut self, post: &mut Post) {
        let Some(crew) = self.crew.take() else { return };
        self.command_all(crew.epoch, &Command::Leave {}, post);
        crew.links.into_iter().for_each(|link| self.tell_front(ToFront::Detached(self.id, link), post));
    }

    fn run_scheduler(&mut self, event: Option<scheduler::Event>, post: &mut Post) {
        let Some(crew) = &mut self.crew else { return };
        let (id, epoch, effects) = (self.id, crew.epoch, crew.scheduler.run(event, post));
        self.experience = crew.scheduler.machine.snapshot().experience;
        crew.is_warm |= effects.iter().any(|effect| matches!(effect, scheduler::Effect::Warm));
        for effect in effects {
            let within = match effect {
                scheduler::Effect::ToRouter { link, reports } => {
                    post.risk(Some(Lane::ToFront(id)), || Mail::Front(ToFront::Reports(id, link, reports.clone())));
                    continue;
                }
                scheduler::Effect::ToRanks(command) => {
                    self.command_all(epoch, &command, post);
                    continue;
                }
                scheduler::Effect::ToKv(instruction) => ToGroup::Kv(epoch, kv::Event::Scheduler(instruction)),
                scheduler::Effect::ToGuides(order) => {
                    let answer = self.crew.as_mut().and_then(|crew| crew.guides.obey(order));
                    answer
                        .into_iter()
                        .for_each(|(wait, event)| post.after(wait, Mail::Group(id, ToGroup::Scheduler(epoch, event))));
                    continue;
                }
                scheduler::Effect::MaskTimer { step, after } => {
                    post.after(
                        after,
                        Mail::Group(id, ToGroup::Scheduler(epoch, scheduler::Event::MasksOverdue { step })),
                    );
                    continue;
                }
                scheduler::Effect::Alarm(_) => continue,
                scheduler::Effect::Warm => ToGroup::Supervisor(supervision::Event::Warm { epoch }),
                scheduler::Effect::Busy(busy) => ToGroup::Supervisor(supervision::Event::Busy { epoch, busy }),
            };
            post.send(Some(Lane::WithinGroup(id)), Mail::Group(id, within));
        }
    }

    fn run_kv(&mut self, event: Option<kv::Event>, post: &mut Post) {
        let Some(crew) = &mut self.crew else { return };
        let (id, epoch) = (self.id, crew.epoch);
        for effect in crew.kv.run(event, post) {
            match effect {
                kv::Effect::ToScheduler(notice) => {
                    let notice = ToGroup::Scheduler(epoch, scheduler::Event::Kv(notice));
                    post.send(Some(Lane::WithinGroup(id)), Mail::Group(id, notice));
                }
                kv::Effect::ToPeer { to, attempt, message } => {
                    post.risk(None, || Mail::Group(to, ToGroup::Peer { from: id, attempt, message: message.clone() }));
                }
                kv::Effect::ToRank { rank, command } => self.command(rank, epoch, command, post),
                kv::Effect::Release(pages) => drop(pages),
                kv::Effect::Stalling { .. } => {}
            }
        }
    }

    fn command_all(&self, epoch: Epoch, command: &Command, post: &mut Post) {
        (0..self.ranks.len()).for_each(|rank| self.command(rank, epoch, command.clone(), post));
    }

    fn command(&self, rank: usize, epoch: Epoch, command: Command, post: &mut Post) {
        if let Some(process) = &self.ranks[rank] {
            let message = ToRank::Command { pid: process.pid, epoch, command };
            post.send(Some(Lane::ToRank(self.id, rank)), Mail::Rank(self.id, rank, message));
        }
    }

    fn tell_front(&self, message: ToFront, post: &mut Post) {
        post.send(Some(Lane::ToFront(self.id)), Mail::Front(message));
    }
}
