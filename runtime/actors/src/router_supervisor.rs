//! Keeps a router running. Its listening sockets are the node's, so new connections wait for a dead one's successor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_core::Time;
use bulkhead_core::supervision::{Restart, RestartBudget};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::ChildFactory;
use crate::board::StatusBoard;
use crate::child::{Child, Exit};
use crate::node_message::NodeMessage;

/// Silence is counted in probes, not in seconds, so that a machine's sleep is not taken for a hang.
const PROBES_PER_LIMIT: u32 = 4;
/// A new router has this long, beyond the watchdog's limit, to load its tokenizer.
const START_GRACE: Duration = Duration::from_secs(30);
/// Nothing serves without a router, so it is never left out of service. Past its budget it is restarted this often.
const SLOWEST_RESTART: Duration = Duration::from_secs(5);

pub enum Message {
    Start,
    Probe,
    Answered,
    Exited(Exit),
    /// Let the router finish its requests, and stop when it has exited.
    Drain,
    /// Kill it, and stop when it is gone.
    ShutDown,
}

pub struct Spec {
    pub factory: Arc<dyn ChildFactory>,
    pub watchdog: Duration,
    pub max_restarts: u32,
    pub node: ActorRef<NodeMessage>,
    pub board: StatusBoard,
}

pub struct State {
    spec: Spec,
    launched: Instant,
    budget: RestartBudget,
    process: Option<Child>,
    /// How much more silence the present process is allowed. `None` once it has been killed for that.
    patience: Option<Duration>,
    is_ready: bool,
    has_served: bool,
    is_stopping: bool,
}

pub struct RouterSupervisor;

impl Actor for RouterSupervisor {
    type Msg = Message;
    type State = State;
    type Arguments = Spec;

    async fn pre_start(&self, myself: ActorRef<Message>, spec: Spec) -> Result<State, ActorProcessingErr> {
        myself.cast(Message::Start)?;
        myself.cast(Message::Probe)?;
        Ok(State {
            launched: Instant::now(),
            budget: RestartBudget::new(spec.max_restarts),
            process: None,
            patience: None,
            is_ready: false,
            has_served: false,
            is_stopping: false,
            spec,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Start if state.is_stopping => {}
            Message::Start => state.start(myself.clone()),
            Message::Probe => state.probe(&myself),
            Message::Answered => state.answered(),
            Message::Exited(exit) => state.exited(exit, &myself),
            Message::Drain if state.is_ready => state.is_stopping = true,
            Message::Drain | Message::ShutDown => {
                state.is_stopping = true;
                state.process.iter().for_each(Child::kill);
            }
        }
        if state.is_stopping && state.process.is_none() {
            myself.stop(None);
        }
        Ok(())
    }
}

impl State {
    fn start(&mut self, myself: ActorRef<Message>) {
        self.process = Child::start(self.spec.factory.router(), move |exit| _ = myself.cast(Message::Exited(exit)));
        self.patience = Some(self.spec.watchdog + START_GRACE);
        self.announce();
    }

    /// The router answers every view that it is sent, so announcing one is the probe.
    fn probe(&mut self, myself: &ActorRef<Message>) {
        let interval = self.spec.watchdog / PROBES_PER_LIMIT;
        if let Some(process) = &self.process {
            self.patience = self.patience.and_then(|left| left.checked_sub(interval));
            if self.patience.is_none() {
                process.kill();
            }
        }
        self.announce();
        myself.send_after(interval, || Message::Probe);
    }

    fn answered(&mut self) {
        if self.process.is_none() || self.patience.is_none() {
            return;
        }
        self.patience = Some(self.spec.watchdog);
        if !self.is_ready {
            if self.has_served {
                log::notable(Kind::Recovered, None, Duration::ZERO, "the router serves again");
            }
            self.is_ready = true;
            self.has_served = true;
            self.budget.recovered();
            self.announce();
        }
    }

    fn exited(&mut self, exit: Exit, myself: &ActorRef<Message>) {
        self.process = None;
        self.is_ready = false;
        if self.is_stopping {
            return self.announce();
        }
        let cause = match self.patience {
            Some(_) => format!("the router {}", exit.cause),
            None => format!("the router did not answer for supervision.watchdog ({:?})", self.spec.watchdog),
        };
        if !self.has_served {
            let _ = self.spec.node.cast(NodeMessage::CannotStart(cause));
            return;
        }
        let lasted = if self.patience.is_none() { self.spec.watchdog } else { Duration::ZERO };
        log::notable(Kind::RouterFailed, None, lasted, &cause);
        let backoff = match self.budget.failed(Time(self.launched.elapsed())) {
            Restart::After(backoff) => backoff,
            Restart::Exhausted => SLOWEST_RESTART,
        };
        myself.send_after(backoff, || Message::Start);
        self.spec.board.announce(|view| {
            (view.router_restarts, view.router_last_failure) = (view.router_restarts + 1, Some(cause))
        });
        self.announce();
    }

    fn announce(&self) {
        let pid = self.process.as_ref().map_or(0, |process| process.pid);
        self.spec.board.announce(|view| (view.router_pid, view.router_ready) = (pid, self.is_ready));
    }
}
