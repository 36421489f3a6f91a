//! Collectives through memory that a node's ranks share.
//!
//! Each rank has a stamp and two slots. It fills a slot, raises its stamp, and reads the others' slots once their
//! stamps have come as far. A rank can be at most one round ahead, so the slot that it fills is never being read.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

use bulkhead_core::Epoch;
use bulkhead_ops::{Aborted, Collective, Place};
use bulkhead_platform::{SharedMemory, wait_while_equal, wake_all};

use super::ABORT_POLL;
use crate::status::RankStatus;

const SLOT_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 128;
const RANK_BYTES: usize = HEADER_BYTES + 2 * SLOT_BYTES;
/// A peer on its own core is usually this close behind. One that shares ours gets the core at each yield.
const YIELD_FOR: Duration = Duration::from_micros(200);
/// A peer that is further behind has more to do, and it takes about as long to start a thread for it.
const LEND_AFTER: Duration = Duration::from_micros(10);

// The words of a header.
const EPOCH: usize = 0;
const ROUND: usize = 1;
const SLEEPERS: usize = 2;

/// The size of the segment that a stage of this many ranks needs.
pub fn segment_bytes(ranks: usize) -> usize {
    ranks * RANK_BYTES
}

pub struct SharedCollective {
    memory: Arc<SharedMemory>,
    place: Place,
    epoch: Epoch,
    round: u32,
    status: Arc<RankStatus>,
}

impl SharedCollective {
    /// Make it on the compute thread, after the last epoch's work there has ended.
    pub fn join(memory: Arc<SharedMemory>, place: Place, epoch: Epoch, status: Arc<RankStatus>) -> Self {
        let collective = Self { memory, place, epoch, round: 0, status };
        collective.word(place.rank, ROUND).store(0, SeqCst);
        collective.word(place.rank, SLEEPERS).store(0, SeqCst);
        collective.word(place.rank, EPOCH).store(epoch.0 as u32, SeqCst);
        collective
    }

    fn word(&self, rank: usize, word: usize) -> &AtomicU32 {
        self.memory.word(rank * RANK_BYTES / 4 + word)
    }

    fn slot(&self, rank: usize, length: usize) -> *mut u8 {
        self.memory.range(rank * RANK_BYTES + HEADER_BYTES + self.round as usize % 2 * SLOT_BYTES, length)
    }

    /// Publishes a slot's worth of the pieces, from their byte `start` on.
    fn publish(&mut self, pieces: &[&[u8]], start: usize) {
        self.round = self.round.wrapping_add(1);
        let (mut skipped, mut filled) = (0, 0);
        for piece in pieces {
            let rest = &piece[piece.len().min(start - skipped)..];
            skipped += piece.len() - rest.len();
            let length = rest.len().min(SLOT_BYTES - filled);
            // SAFETY: the slot is inside the segment, only this rank writes it, and no peer of this epoch reads it now.
            unsafe {
                self.slot(self.place.rank, SLOT_BYTES).add(filled).copy_from_nonoverlapping(rest.as_ptr(), length)
            };
            filled += length;
        }
        let stamp = self.word(self.place.rank, ROUND);
        stamp.store(self.round, SeqCst);
        if self.word(self.place.rank, SLEEPERS).swap(0, SeqCst) != 0 {
            wake_all(stamp);
        }
    }

    /// Waits for the peer's slot of this round, and copies `piece` from its byte `first` on.
    fn collect(&self, peer: usize, first: usize, piece: &mut [u8]) -> Result<(), Aborted> {
        let in_epoch = || self.word(peer, EPOCH).load(Acquire) == self.epoch.0 as u32;
        let stamp = self.word(peer, ROUND);
        let mut since = None;
        self.status.wait_for_peers(self.epoch, || {
            let joined = in_epoch();
            let round = stamp.load(Acquire);
            if joined && round.wrapping_sub(self.round) <= 1 {
                return Some(());
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited >= LEND_AFTER {
                self.status.lend_cores();
            }
            if waited < YIELD_FOR {
                std::thread::yield_now();
            } else {
                self.word(peer, SLEEPERS).store(1, SeqCst);
                wait_while_equal(stamp, round, ABORT_POLL);
            }
            None
        })?;
        // SAFETY: the slot is inside the segment, and its owner leaves it alone until this rank's next round.
        unsafe {
            self.slot(peer, first + piece.len()).add(first).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len())
        };
        // Unless the peer has moved on to a later epoch, in which case those bytes must not be used.
        fence(Acquire);
        if self.word(peer, EPOCH).load(Relaxed) == self.epoch.0 as u32 { Ok(()) } else { Err(Aborted) }
    }
}

impl Collective for SharedCollective {
    fn all_gather(&mut self, mine: &[u8], parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        let longest = parts.iter().map(Vec::len).max().unwrap_or(0);
        for start in (0..longest).step_by(SLOT_BYTES) {
            let piece = |length: usize| start.min(length)..(start + SLOT_BYTES).min(length);
            self.publish(&[mine], start);
            for (peer, part) in parts.iter_mut().enumerate().filter(|(peer, _)| *peer != self.place.rank) {
                let piece = piece(part.len());
                self.collect(peer, 0, &mut part[piece])?;
            }
        }
        Ok(())
    }

    /// Each rank publishes where its parts start and end, and then the parts. A peer copies only its own.
    fn all_to_all(&mut self, parts: &mut [Vec<u8>]) -> Result<(), Aborted> {
        let Place { rank: own, ranks, .. } = self.place;
        let others = || (0..ranks).filter(move |peer| *peer != own);
        let mut edges = vec![(ranks + 1) * size_of::<usize>()];
        (0..ranks).for_each(|peer| edges.push(edges[peer] + if peer == own { 0 } else { parts[peer].len() }));
        let own_edges = edges.clone();
        let take = |(peer, part): (usize, &mut Vec<u8>)| if peer == own { Vec::new() } else { std::mem::take(part) };
        let sent = Vec::from_iter(parts.iter_mut().enumerate().map(take));
        let mine = Vec::from_iter([bytemuck::cast_slice(&own_edges)].into_iter().chain(sent.iter().map(Vec::as_slice)));
        let mut wanted = vec![0..0; ranks];
        let (mut start, mut longest) = (0, edges[ranks]);
        while start < longest {
            self.publish(&mine, start);
            for peer in others() {
                if start == 0 {
                    self.collect(peer, 0, bytemuck::cast_slice_mut(&mut edges))?;
                    wanted[peer] = edges[own]..edges[own + 1];
                    parts[peer].resize(wanted[peer].len(), 0);
                    longest = longest.max(edges[ranks]);
                }
                let within = |byte: usize| byte.clamp(wanted[peer].start, wanted[peer].end) - wanted[peer].start;
                let first = wanted[peer].start.clamp(start, start + SLOT_BYTES) - start;
                self.collect(peer, first, &mut parts[peer][within(start)..within(start + SLOT_BYTES)])?;
            }
            start += SLOT_BYTES;
        }
        Ok(())
    }

    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted> {
        self.status.wait_until(self.epoch, is_over)
    }
}
