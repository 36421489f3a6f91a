//! The KV cache manager's actor.

use std::collections::HashMap;
use std::time::Duration;

use bulkhead_core::kv::{Effect, KvManager};
use bulkhead_core::{Epoch, GroupId, scheduler};
use bulkhead_proto::internal::PeerEnvelope;
use bulkhead_proto::internal::kv_cache_client::KvCacheClient;
use bulkhead_proto::{Wire, transport};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tonic::transport::Channel;

use super::{KvMessage, RankLink, SchedulerMessage};
use crate::board::StatusBoard;
use crate::driver::Driver;

/// Messages to peers are repeated, so one that is slow is simply dropped.
const TELL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Wiring {
    pub group: GroupId,
    pub epoch: Epoch,
    pub ranks: Vec<RankLink>,
    pub scheduler: ActorRef<SchedulerMessage>,
    /// By their supervisors' addresses.
    pub peers: HashMap<String, KvCacheClient<Channel>>,
    pub board: StatusBoard,
}

pub struct KvActor;

impl Actor for KvActor {
    type Msg = KvMessage;
    type State = (Driver<KvManager>, Wiring);
    type Arguments = (KvManager, Wiring);

    async fn pre_start(
        &self,
        myself: ActorRef<KvMessage>,
        (manager, wiring): Self::Arguments,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok((Driver::new(manager, myself, || KvMessage::Tick), wiring))
    }

    async fn handle(
        &self,
        _: ActorRef<KvMessage>,
        message: KvMessage,
        (driver, wiring): &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let effects = match message {
            KvMessage::Event(event) => driver.handle(event),
            KvMessage::Tick => driver.tick(),
            KvMessage::Drill => panic!("a drill asked for this"),
        };
        effects.into_iter().for_each(|effect| wiring.carry_out(effect));
        Ok(())
    }
}

impl Wiring {
    fn peer(&mut self, group: GroupId) -> Option<KvCacheClient<Channel>> {
        let address = self.board.address(group)?;
        if !self.peers.contains_key(&address) {
            self.peers.insert(address.clone(), KvCacheClient::new(transport::channel(&address).ok()?));
        }
        self.peers.get(&address).cloned()
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::ToScheduler(notice) => {
                let _ = self.scheduler.cast(SchedulerMessage::Event(scheduler::Event::Kv(notice)));
            }
            Effect::ToPeer { to, attempt, message } => {
                let envelope =
                    PeerEnvelope { from: self.group.0, to: to.0, attempt: attempt.0, message: message.to_wire() };
                if let Some(mut peer) = self.peer(to) {
                    tokio::spawn(async move { tokio::time::timeout(TELL_TIMEOUT, peer.tell(envelope)).await });
                }
            }
            Effect::ToRank { rank, command } => self.ranks[rank].send(self.epoch, command),
            Effect::Release(pages) => drop(pages),
            Effect::Stalling { to, lasted } => {
                log::alarm(Kind::TransferStalling, Some(&self.board.name(self.group)), lasted, || {
                    format!("a hand-off to {} has had no answer for {lasted:.1?}", self.board.name(to))
                })
            }
        }
    }
}
