//! A group: its supervisor, and the scheduler and KV cache manager of the present epoch.

mod kv;
mod messages;
mod narrator;
mod scheduler;
mod supervisor;
mod thread;

use bulkhead_core::Epoch;
pub use messages::{KvMessage, RankLink, RankNews, SchedulerMessage, SupervisorMessage};
use ractor::ActorRef;
pub use supervisor::{GroupSupervisor, Setting};
use tokio::sync::watch;

/// How the node's services reach a group. A step's messages go straight to the crew, past the supervisor.
#[derive(Clone)]
pub struct GroupHandle {
    pub supervisor: ActorRef<SupervisorMessage>,
    pub crew: watch::Receiver<Option<Crew>>,
}

impl GroupHandle {
    pub fn crew(&self) -> Option<Crew> {
        self.crew.borrow().clone()
    }
}

/// The actors of one epoch.
#[derive(Clone)]
pub struct Crew {
    pub epoch: Epoch,
    pub scheduler: ActorRef<SchedulerMessage>,
    pub kv: ActorRef<KvMessage>,
}
