//! A group's supervisor: which ranks to start and kill, and when an epoch begins and ends.
//!
//! Any failure ends the epoch, and with it the scheduler, the KV cache manager and the communicator. Only the rank
//! that failed is restarted. The others keep their weights, and a new epoch begins once all are loaded.

mod restarts;
mod watchdog;

use std::time::Duration;

pub use restarts::{Restart, RestartBudget, TIME_OUT};
use watchdog::{Hang, LastHeartbeat};

use crate::protocol::{Blame, Heartbeat};
use crate::{Epoch, Machine, Time};

/// A new process has this long, beyond the watchdog's limit, to give its first answer.
const EXEC_GRACE: Duration = Duration::from_secs(2);
const PROBES_PER_LIMIT: u32 = 20;

#[derive(Clone, Copy, Debug)]
pub struct SupervisionConfig {
    pub ranks: usize,
    pub watchdog: Duration,
    /// Per minute.
    pub max_restarts: u32,
}

/// An event about a rank is always about its present process: `Exited` is the last for each.
#[derive(Debug)]
pub enum Event {
    Start,
    /// The ranks are told to load again, in the processes that they have. It is no failure.
    Reload,
    Loaded {
        rank: usize,
    },
    Heartbeat {
        rank: usize,
        heartbeat: Heartbeat,
    },
    Exited {
        rank: usize,
        cause: String,
        blame: Blame,
    },
    /// A rank says that it cannot load. It will exit.
    CannotLoad {
        rank: usize,
        cause: String,
    },
    Warm {
        epoch: Epoch,
    },
    Busy {
        epoch: Epoch,
        busy: bool,
    },
    /// The scheduler or the KV cache manager has panicked.
    ActorFailed {
        epoch: Epoch,
        cause: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Spawn {
        rank: usize,
    },
    Kill {
        rank: usize,
    },
    Probe {
        rank: usize,
    },
    BeginEpoch {
        epoch: Epoch,
    },
    EndEpoch {
        blame: Blame,
    },
    /// For the log.
    Failed {
        fault: Fault,
        cause: String,
    },
    /// The group has never served and will not, so the launch should fail.
    CannotStart {
        cause: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    RankExited,
    RankHung { lasted: Duration },
    ActorPanicked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupState {
    #[default]
    Starting,
    Ready,
    Restarting,
    OutOfService,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub state: GroupState,
    pub epoch: Epoch,
    pub restarts: u32,
    /// It has work, and has shown no progress for half of the watchdog's limit.
    pub stalled: bool,
    pub last_failure: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum Rank {
    Down,
    Up {
        loaded: bool,
        last_heartbeat: LastHeartbeat,
        /// It was running when the group last failed, and has not served since. Its own failure is of that event.
        saw_failure: bool,
    },
    /// Killed for hanging. That was the failure, so its exit is not another.
    Dying,
}

#[derive(Debug)]
pub struct Supervisor {
    config: SupervisionConfig,
    ranks: Vec<Rank>,
    budget: RestartBudget,
    snapshot: Snapshot,
    has_served: bool,
    in_epoch: bool,
    busy: bool,
    /// Nothing is started before this.
    hold_until: Time,
    probed_at: Time,
    /// What each rank said before it exited, which is more use than its exit status.
    last_words: Vec<Option<String>>,
    effects: Vec<Effect>,
}

impl Supervisor {
    pub fn new(config: SupervisionConfig) -> Self {
        Self {
            config,
            ranks: vec![Rank::Down; config.ranks],
            budget: RestartBudget::new(config.max_restarts),
            snapshot: Snapshot::default(),
            has_served: false,
            in_epoch: false,
            busy: false,
            hold_until: Time::default(),
            probed_at: Time::default(),
            last_words: vec![None; config.ranks],
            effects: Vec::new(),
        }
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn is_current(&self, epoch: Epoch) -> bool {
        self.in_epoch && epoch == self.snapshot.epoch
    }

    /// One event may take many ranks, and is charged to the budget once.
    fn fail(&mut self, fault: Fault, cause: String, blame: Blame, is_new_event: bool, now: Time) {
        if std::mem::take(&mut self.in_epoch) {
            self.effects.push(Effect::EndEpoch { blame });
        }
        self.effects.push(Effect::Failed { fault, cause: cause.clone() });
        self.busy = false;
        self.snapshot.stalled = false;
        self.snapshot.restarts += 1;
        self.snapshot.last_failure = Some(cause.clone());
        if !is_new_event {
            return;
        }
        self.mark_ranks(true);
        match self.budget.failed(now) {
            Restart::After(_) if self.snapshot.state == GroupState::OutOfService => {}
            Restart::After(backoff) => {
                self.hold_until = self.hold_until.max(now + backoff);
                self.snapshot.state = self.returning_state();
            }
            Restart::Exhausted if !self.has_served => self.effects.push(Effect::CannotStart { cause }),
            Restart::Exhausted => {
                let limit = self.config.max_restarts;
                self.snapshot.last_failure =
                    Some(format!("{cause}, after supervision.max_restarts ({limit}) restarts in a minute"));
                self.snapshot.state = GroupState::OutOfService;
                self.hold_until = now + TIME_OUT;
            }
        }
    }

    fn mark_ranks(&mut self, have_seen_failure: bool) {
        for rank in &mut self.ranks {
            if let Rank::Up { saw_failure, .. } = rank {
                *saw_failure = have_seen_failure;
            }
        }
    }

    fn returning_state(&self) -> GroupState {
        if self.has_served { GroupState::Restarting } else { GroupState::Starting }
    }

    /// Starts whatever is missing, if it is time to.
    fn converge(&mut self, now: Time) -> Vec<Effect> {
        if !self.in_epoch && now >= self.hold_until {
            self.snapshot.state = self.returning_state();
            for (rank, state) in self.ranks.iter_mut().enumerate().filter(|(_, state)| matches!(state, Rank::Down)) {
                *state = Rank::Up {
                    loaded: false,
                    last_heartbeat: LastHeartbeat::new(now + EXEC_GRACE),
                    saw_failure: false,
                };
                self.effects.push(Effect::Spawn { rank });
            }
            let is_free = |rank: &Rank| matches!(rank, Rank::Up { loaded: true, last_heartbeat, .. } if !last_heartbeat.is_under_suspicion());
            if self.ranks.iter().all(is_free) {
                self.in_epoch = true;
                self.snapshot.epoch.take_next();
                self.effects.push(Effect::BeginEpoch { epoch: self.snapshot.epoch });
            }
        }
        std::mem::take(&mut self.effects)
    }

    fn watch(&mut self, now: Time) {
        let up = |(rank, state): (usize, &Rank)| match state {
            Rank::Up { last_heartbeat, .. } => Some((rank, *last_heartbeat)),
            Rank::Down | Rank::Dying => None,
        };
        let (ranks, all): (Vec<_>, Vec<_>) = self.ranks.iter().enumerate().filter_map(up).unzip();
        let limit = self.config.watchdog;
        self.snapshot.stalled = all.iter().any(|last_heartbeat| last_heartbeat.hang(&all, limit / 2, now).is_some());
        let hung = ranks
            .iter()
            .zip(&all)
            .find_map(|(&rank, last_heartbeat)| Some((rank, last_heartbeat.hang(&all, limit, now)?)));
        if let Some((rank, hang)) = hung {
            let (what, blame) = match hang {
                Hang::Frozen => ("did not answer", Blame::Outside),
                Hang::Stuck => ("had work and made no progress", Blame::Fault),
                Hang::Deadlocked => ("waited for peers that were doing nothing", Blame::Outside),
            };
            let is_new_event =
                hang == Hang::Deadlocked || !matches!(self.ranks[rank], Rank::Up { saw_failure: true, .. });
            // In a deadlock all look alike. Ending the epoch frees the healthy, and whoever still waits is hung.
            if hang != Hang::Deadlocked || !self.in_epoch {
                self.ranks[rank] = Rank::Dying;
                self.effects.push(Effect::Kill { rank });
            }
            let fault = Fault::RankHung { lasted: if hang == Hang::Deadlocked { 2 * limit } else { limit } };
            let cause = format!("rank {rank} {what} for supervision.watchdog ({limit:?})");
            self.fail(fault, cause, blame, is_new_event, now);
            // Those who waited with it get the time to notice that the epoch is over.
            for state in &mut self.ranks {
                if let Rank::Up { last_heartbeat, .. } = state {
                    last_heartbeat.excuse_waiting(hang == Hang::Deadlocked, now);
                }
            }
        } else if now - self.probed_at >= limit / PROBES_PER_LIMIT {
            self.probed_at = now;
            self.effects.extend(ranks.into_iter().map(|rank| Effect::Probe { rank }));
        }
    }
}

impl Machine for Supervisor {
    type Event = Event;
    type Effect = Effect;

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        let was_watching = self.wants_ticks();
        match event {
            Event::Start => {}
            Event::Reload => {
                // What is loaded now may be the cure for what failed.
                self.hold_until = now;
                self.budget = RestartBudget::new(self.config.max_restarts);
                if std::mem::take(&mut self.in_epoch) {
                    self.effects.push(Effect::EndEpoch { blame: Blame::Outside });
                }
                self.busy = false;
                for rank in &mut self.ranks {
                    if let Rank::Up { loaded, .. } = rank {
                        *loaded = false;
                    }
                }
            }
            Event::Loaded { rank } => {
                if let Rank::Up { loaded, .. } = &mut self.ranks[rank] {
                    *loaded = true;
                }
            }
            Event::Heartbeat { rank, heartbeat } => {
                if let Rank::Up { last_heartbeat, .. } = &mut self.ranks[rank] {
                    last_heartbeat.record(heartbeat, now);
                }
            }
            Event::Exited { rank, cause, blame } => {
                let cause = self.last_words[rank].take().unwrap_or(cause);
                if let Rank::Up { saw_failure, .. } = std::mem::replace(&mut self.ranks[rank], Rank::Down) {
                    self.fail(Fault::RankExited, format!("rank {rank} {cause}"), blame, !saw_failure, now);
                }
            }
            Event::CannotLoad { rank, cause } if self.has_served => {
                self.last_words[rank] = Some(format!("cannot load: {cause}"))
            }
            Event::CannotLoad { cause, .. } => self.effects.push(Effect::CannotStart { cause }),
            Event::Warm { epoch } if self.is_current(epoch) => {
                self.snapshot.state = GroupState::Ready;
                self.has_served = true;
                self.budget.recovered();
                self.mark_ranks(false);
            }
            Event::Busy { epoch, busy } if self.is_current(epoch) => self.busy = busy,
            Event::ActorFailed { epoch, cause } if self.is_current(epoch) => {
                self.fail(Fault::ActorPanicked, cause, Blame::Fault, true, now)
            }
            Event::Warm { .. } | Event::Busy { .. } | Event::ActorFailed { .. } => {}
        }
        if !was_watching {
            for state in &mut self.ranks {
                if let Rank::Up { last_heartbeat, .. } = state {
                    last_heartbeat.checkpoints(now);
                }
            }
        }
        self.converge(now)
    }

    fn tick(&mut self, now: Time) -> Vec<Effect> {
        // The last tick of a busy spell must not probe, or the wait for the answer would call for another.
        if self.wants_ticks() {
            self.watch(now);
        }
        self.converge(now)
    }

    /// A rank that was asked and has not answered stays under watch, even if the work that it held up is cancelled.
    fn wants_ticks(&self) -> bool {
        let owes_answer = |rank: &Rank| matches!(rank, Rank::Up { last_heartbeat, .. } if last_heartbeat.is_silent_since(self.probed_at));
        self.busy
            || self.snapshot.state != GroupState::Ready
            || self.snapshot.stalled
            || self.ranks.iter().any(owes_answer)
    }
}
