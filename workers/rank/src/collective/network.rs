//! Collectives over gRPC streams, one from each rank to each other, for ranks that share no memory.
//!
//! A rank is at most one collective ahead of its peers, so the queues here never hold more than two parts.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};

use bulkhead_core::Epoch;
use bulkhead_models::Shard;
use bulkhead_ops::{Aborted, Collective};
use bulkhead_proto::internal::GatherPart;
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use super::ABORT_POLL;
use crate::status::RankStatus;

/// Parts that have arrived, by epoch and sender. A peer may send before this rank has heard of the epoch.
#[derive(Default)]
pub struct Parts {
    queues: Mutex<BTreeMap<(Epoch, usize), Vec<Bytes>>>,
    arrived: Condvar,
}

impl Parts {
    pub fn deliver(&self, part: GatherPart) {
        let mut queues = self.queues.lock().expect("nothing panics under this lock");
        queues.entry((Epoch(part.epoch), part.rank as usize)).or_default().insert(0, part.data);
        self.arrived.notify_one();
    }

    fn take(&self, epoch: Epoch, peer: usize) -> Option<Bytes> {
        let mut queues = self.queues.lock().expect("nothing panics under this lock");
        queues.retain(|(of, _), _| *of >= epoch);
        let part = queues.get_mut(&(epoch, peer)).and_then(Vec::pop);
        if part.is_none() {
            drop(self.arrived.wait_timeout(queues, ABORT_POLL));
        }
        part
    }
}

pub struct NetworkCollective {
    pub shard: Shard,
    pub epoch: Epoch,
    /// A stream to each peer. If one breaks, the wait for that peer is the watchdog's to end.
    pub streams: Vec<UnboundedSender<GatherPart>>,
    pub parts: Arc<Parts>,
    pub status: Arc<RankStatus>,
}

impl Collective for NetworkCollective {
    fn all_gather(&mut self, mine: &[u8], parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        let part = GatherPart { epoch: self.epoch.0, rank: self.shard.rank as u32, data: Bytes::copy_from_slice(mine) };
        self.streams.iter().for_each(|stream| _ = stream.send(part.clone()));
        for (peer, part) in parts.iter_mut().enumerate().filter(|(peer, _)| *peer != self.shard.rank) {
            part.copy_from_slice(&self.status.wait_for_peers(self.epoch, || self.parts.take(self.epoch, peer))?);
        }
        Ok(())
    }

    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted> {
        self.status.wait_until(self.epoch, is_over)
    }
}
