//! A group: its supervisor, and the scheduler and KV cache manager of the present epoch.

mod kv;
mod messages;
mod scheduler;
mod scheduler_log;
mod supervisor;
mod thread;

use bulkhead_core::Epoch;
pub use messages::{KvMessage, RankLink, RankReport, SchedulerMessage, SupervisorMessage};
use ractor::ActorRef;
pub use supervisor::{GroupContext, GroupSupervisor};
use tokio::sync::watch;

/// How the node's services reach a group. A step's messages go straight to the scheduler, past the supervisor.
#[derive(Clone)]
pub struct GroupHandle {
    pub supervisor: ActorRef<SupervisorMessage>,
    pub actors: watch::Receiver<Option<EpochActors>>,
}

impl GroupHandle {
    pub fn actors(&self) -> Option<EpochActors> {
        self.actors.borrow().clone()
    }
}

/// The actors of one epoch.
#[derive(Clone)]
pub struct EpochActors {
    pub epoch: Epoch,
    pub scheduler: ActorRef<SchedulerMessage>,
    pub kv: ActorRef<KvMessage>,
}
