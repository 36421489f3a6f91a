//! Virtual time, and every message and timer on its way through it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bulkhead_core::protocol::{Chunk, Command, Order, PeerMessage, Report};
use bulkhead_core::supervision::GroupState;
use bulkhead_core::{AttemptId, Epoch, GroupId, LinkId, StepId, kv, scheduler, supervision};

const USUAL_DELAY: Duration = Duration::from_micros(300);

#[derive(Debug)]
pub enum Mail {
    RouterProcess(ToRouter),
    Group(GroupId, ToGroup),
    Rank(GroupId, usize, ToRank),
}

#[derive(Debug)]
pub enum ToRouter {
    /// For the router that had been restarted this many times.
    Tick(u64),
    View(GroupId, GroupState),
    Attached(GroupId, LinkId),
    Reports(GroupId, LinkId, Vec<Report>),
    Detached(GroupId, LinkId),
    Reconnect(GroupId),
}

#[derive(Debug)]
pub enum ToGroup {
    Attach(LinkId),
    Orders(LinkId, Vec<Order>),
    Detached(LinkId),
    Scheduler(Epoch, scheduler::Event),
    Kv(Epoch, kv::Event),
    Peer { from: GroupId, attempt: AttemptId, message: PeerMessage },
    Supervisor(supervision::Event),
    TickSupervisor,
    TickScheduler(Epoch),
    TickKv(Epoch),
}

/// `pid` names one process of the rank. Its successor ignores what was meant for it.
#[derive(Clone, Debug)]
pub enum ToRank {
    Command {
        pid: u64,
        epoch: Epoch,
        command: Command,
    },
    Loaded {
        pid: u64,
    },
    Computed {
        pid: u64,
        epoch: Epoch,
    },
    /// The oldest copy to or from the host is over.
    Copied {
        pid: u64,
        epoch: Epoch,
    },
    /// The oldest copy to or from the disk is over.
    CopiedWithDisk {
        pid: u64,
        epoch: Epoch,
    },
    /// A peer's part of the step's collective: for each piece of work, what its heads read.
    Part {
        epoch: Epoch,
        step: StepId,
        rank: usize,
        readings: Vec<Vec<u64>>,
    },
    Chunk {
        from: (GroupId, usize),
        put: u64,
        chunk: Chunk,
        cells: Vec<u64>,
    },
    PutAnswered {
        put: u64,
        error: Option<String>,
    },
}

/// Streams on which messages keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    ToRouter(GroupId),
    FromRouter(GroupId),
    WithinGroup(GroupId),
    ToRank(GroupId, usize),
    FromRank(GroupId, usize),
}

/// The chance of each mishap, per message. Streams between a group and its ranks are only ever late.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub lost: f64,
    pub repeated: f64,
    pub late: f64,
    pub latest: Duration,
}

/// What a test's filter does with a message as it arrives.
pub enum Fate {
    Deliver,
    Lose,
    Hold,
}

pub(crate) type Filter = Box<dyn FnMut(&Mail) -> Fate>;

pub(crate) struct Network {
    pub now: Duration,
    /// How far the machines' clocks have jumped, while nothing ran.
    pub slept: Duration,
    pub random: fastrand::Rng,
    pub conditions: Conditions,
    pub filter: Option<Filter>,
    pub held: Vec<Mail>,
    agenda: BTreeMap<(Duration, u64), Mail>,
    lanes_clear_at: HashMap<Lane, Duration>,
    serial: u64,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            slept: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            conditions: Conditions::default(),
            filter: None,
            held: Vec::new(),
            agenda: BTreeMap::new(),
            lanes_clear_at: HashMap::new(),
            serial: 0,
        }
    }

    pub fn unique(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, wait: Duration, mail: Mail) {
        let key = (self.now + wait, self.unique());
        self.agenda.insert(key, mail);
    }

    /// It arrives, once. Without a lane it may pass others.
    pub fn send(&mut self, lane: Option<Lane>, mail: Mail) {
        let is_late = !matches!(lane, Some(Lane::WithinGroup(_))) && self.random.f64() < self.conditions.late;
        let mut due = self.now + if is_late { self.conditions.latest } else { USUAL_DELAY }.mul_f64(self.random.f64());
        if let Some(lane) = lane {
            let clear_at = self.lanes_clear_at.entry(lane).or_default();
            due = due.max(*clear_at);
            *clear_at = due;
        }
        self.after(due - self.now, mail);
    }

    /// It may also be lost, or come again later.
    pub fn risk(&mut self, lane: Option<Lane>, mail: impl Fn() -> Mail) {
        if self.random.f64() >= self.conditions.lost {
            self.send(lane, mail());
        }
        if self.random.f64() < self.conditions.repeated {
            let lane_wait = lane.and_then(|lane| self.lanes_clear_at.get(&lane)).map(|at| at.saturating_sub(self.now));
            let wait = lane_wait.unwrap_or_default() + self.conditions.latest.mul_f64(self.random.f64());
            self.after(wait, mail());
        }
    }

    /// The next message that is due by `limit`. If there is none, time moves on to `limit`.
    pub fn next(&mut self, limit: Duration) -> Option<Mail> {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= limit) {
            let ((due, _), mail) = entry.remove_entry();
            self.now = due;
            match self.filter.as_mut().map_or(Fate::Deliver, |filter| filter(&mail)) {
                Fate::Deliver => return Some(mail),
                Fate::Hold => self.held.push(mail),
                Fate::Lose => {}
            }
        }
        self.now = self.now.max(limit);
        None
    }

    pub fn peek_time(&self) -> Option<Duration> {
        self.agenda.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn is_empty(&self) -> bool {
        self.agenda.is_empty()
    }
}
