//! What a group's actors and ranks can be told.

use bulkhead_core::protocol::{Blame, Command, Heartbeat};
use bulkhead_core::{Epoch, LinkId, kv, scheduler, supervision};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::from_rank::{Hello, Loaded};
use bulkhead_proto::internal::{Live, Receipt, Remark, Reports, ToRank, fault};
use ractor::ActorRef;
use tokio::sync::{mpsc, oneshot};

use crate::GroupSpec;
use crate::child::Exit;

pub enum SupervisorMessage {
    Event(supervision::Event),
    /// It counts only if the sender is that rank's present process.
    FromRank {
        sender: Hello,
        report: RankReport,
    },
    Exited {
        rank: usize,
        exit: Exit,
    },
    Drill {
        fault: fault::Kind,
        rank: usize,
    },
    Follow(Box<GroupSpec>),
    /// End the ranks, and stop once they are gone.
    ShutDown,
    KillRanks,
    Tick,
}

pub enum RankReport {
    Enlisted(RankLink),
    Loaded(Loaded),
    CannotLoad(String),
    Heartbeat(Heartbeat),
    /// Whether its NCCL links to other groups have all connected.
    Links(Receipt),
    Remark(Remark),
}

pub enum SchedulerMessage {
    /// The first message. The manager is made after the scheduler, since each needs the other's address.
    Start(ActorRef<KvMessage>),
    Attach(LinkId, mpsc::UnboundedSender<Reports>),
    Event(scheduler::Event),
    End(Blame),
    SubRequests(oneshot::Sender<Vec<Live>>),
    Tick,
    Drill,
}

pub enum KvMessage {
    Event(kv::Event),
    Tick,
    Drill,
}

/// The ordered stream of commands to one rank's process.
#[derive(Clone)]
pub struct RankLink(pub mpsc::UnboundedSender<ToRank>);

impl RankLink {
    pub(super) fn send(&self, epoch: Epoch, command: Command) {
        // A rank that is gone is the supervisor's to notice.
        let _ = self.0.send(ToRank { epoch: epoch.0, command: command.to_wire() });
    }
}
