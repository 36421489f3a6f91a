//! Collectives over gRPC streams, one from each rank to each other, for ranks that share no memory.
//!
//! A rank is at most one collective ahead of its peers, and a stage at most a few steps ahead of the next. So the queues
//! here stay short.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};

use bulkhead_core::Epoch;
use bulkhead_ops::{Aborted, Collective};
use bulkhead_proto::internal::GatherPart;
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use super::ABORT_POLL;
use crate::status::RankStatus;

/// Anything longer goes in several messages. A shorter one ends it.
const PIECE_BYTES: usize = 4 << 20;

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

/// One rank's streams to some others of its group, for one epoch.
pub struct Streams {
    pub rank: usize,
    pub epoch: Epoch,
    /// If one breaks, the wait for that peer is the watchdog's to end.
    pub outgoing: BTreeMap<usize, UnboundedSender<GatherPart>>,
    pub parts: Arc<Parts>,
    pub status: Arc<RankStatus>,
}

impl Streams {
    pub(super) fn send(&self, peer: usize, data: &Bytes) {
        for start in (0..=data.len()).step_by(PIECE_BYTES) {
            let data = data.slice(start..data.len().min(start + PIECE_BYTES));
            let _ = self.outgoing[&peer].send(GatherPart { epoch: self.epoch.0, rank: self.rank as u32, data });
        }
    }

    pub(super) fn receive(&self, peer: usize, data: &mut Vec<u8>) -> Result<(), Aborted> {
        data.clear();
        loop {
            self.status.lend_cores();
            let piece = self.status.wait_for_peers(self.epoch, || self.parts.take(self.epoch, peer))?;
            data.extend_from_slice(&piece);
            if piece.len() < PIECE_BYTES {
                return Ok(());
            }
        }
    }
}

pub struct NetworkCollective {
    /// To the others of its stage.
    pub streams: Streams,
    /// The stage's first.
    pub first_rank: usize,
}

impl NetworkCollective {
    fn receive_all(&self, parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        self.streams
            .outgoing
            .keys()
            .try_for_each(|&peer| self.streams.receive(peer, &mut parts[peer - self.first_rank]))
    }
}

impl Collective for NetworkCollective {
    fn all_gather(&mut self, mine: &[u8], parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        let mine = Bytes::copy_from_slice(mine);
        self.streams.outgoing.keys().for_each(|&peer| self.streams.send(peer, &mine));
        self.receive_all(parts)
    }

    fn all_to_all(&mut self, parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        for &peer in self.streams.outgoing.keys() {
            self.streams.send(peer, &std::mem::take(&mut parts[peer - self.first_rank]).into());
        }
        self.receive_all(parts)
    }

    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted> {
        self.streams.status.wait_until(self.streams.epoch, is_over)
    }
}
