//! The third tier of the prefix cache. Pages are copied to and from buffers here, and other threads read and write those.

mod entries;
mod eviction;
mod io_threads;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bulkhead_core::protocol::DiskKey;
use bulkhead_core::rank::PagePart;
use bulkhead_core::{Epoch, Fingerprint, PageId};
use bulkhead_models::ModelConfig;
use bulkhead_ops::Halt;
use entries::Entries;
use eviction::Eviction;
pub use io_threads::QUEUED_BYTES as DISK_QUEUE_BYTES;
use io_threads::{Found, IoThreads, entries_of, state_after};

use crate::RankConfig;
use crate::copier::Copier;
use crate::pages::{Pages, Payload};
use crate::status::RankStatus;
use crate::transfers::Fence;

/// A disk that gives no page for this long is not waited for.
const STALL: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub bytes: u64,
    /// A digest of every byte of the weights.
    pub weights: String,
}

pub struct Fetch {
    pub epoch: Epoch,
    pub after: Fence,
    pub keys: Vec<DiskKey>,
    pub pages: Vec<PageId>,
    pub state: Vec<PageId>,
    pub patience: Duration,
}

#[derive(Clone)]
pub struct DiskTier {
    /// One stores and one fetches, so that no page is held while the disk is waited for.
    pub copiers: [Copier; 2],
    threads: IoThreads,
    pages: Pages,
    part: PagePart,
    is_writer: bool,
    status: Arc<RankStatus>,
}

impl DiskTier {
    pub fn start(
        (config, cache): (&RankConfig, &DiskCache),
        (model_config, fingerprint): (&ModelConfig, Fingerprint),
        pages: Pages,
        status: Arc<RankStatus>,
        warn: impl Fn(String) + Send + 'static,
    ) -> std::io::Result<Self> {
        let shard = config.shard;
        let (heads, bytes) = (model_config.cache_heads(shard), model_config.cache_bytes(shard));
        let part = PagePart { heads: 0..heads.len(), bytes: 0..bytes.len() };
        let identity = format!("{}-{:016x}-{}", cache.weights, fingerprint.0, shard.parallelism.pp);
        let entries = Entries::new(&cache.folder, identity, heads, bytes);
        let threads = IoThreads::start(entries, Eviction::new(cache.bytes, shard.parallelism.ranks()), warn)?;
        let copiers =
            [Copier::start("disk-store", Arc::clone(&status))?, Copier::start("disk-fetch", Arc::clone(&status))?];
        Ok(Self { copiers, threads, pages, part, is_writer: config.keeps_host_tier, status })
    }

    /// It goes on when its epoch ends, since the pages stay as they are until the next one has drained the copiers.
    pub fn store(
        &self,
        (keys, pages, state): (Vec<DiskKey>, Vec<PageId>, Vec<PageId>),
        done: impl FnOnce(Result<(), Halt>) + Send + 'static,
    ) {
        let tier = self.clone();
        self.copiers[0].give(move || done(if tier.is_writer { tier.copy_out(&keys, &pages, &state) } else { Ok(()) }));
    }

    fn copy_out(&self, keys: &[DiskKey], pages: &[PageId], state: &[PageId]) -> Result<(), Halt> {
        let checkpoint = || keys.last().into_iter().flat_map(|last| state_after(*last, state.len()));
        let new = entries_of(&keys[keys.len() - pages.len()..]).zip(pages).chain(checkpoint().zip(state));
        for (entry, page) in new.take_while(|_| self.threads.has_room()) {
            // SAFETY: only finished pages are stored, and the page pool holds them until this is over.
            if let Payload::Bytes(data) = unsafe { self.pages.read(&[*page], &self.part, false) }? {
                self.threads.write(entry, data);
            }
            self.status.progress.fetch_add(1, Relaxed);
        }
        if keys.len() > pages.len() {
            self.threads.mark_used(entries_of(keys).chain(checkpoint()).collect());
        }
        Ok(())
    }

    /// `done` gets the number of leading pages that were filled.
    pub fn fetch(&self, fetch: Fetch, done: impl FnOnce(Result<usize, Halt>) + Send + 'static) {
        let (tier, deadline) = (self.clone(), Instant::now() + fetch.patience);
        self.copiers[1].give(move || done(tier.copy_in(&fetch, deadline)));
    }

    fn copy_in(
        &self,
        Fetch { epoch, after, keys, pages, state, .. }: &Fetch,
        deadline: Instant,
    ) -> Result<usize, Halt> {
        let Some(found) = self.threads.read(keys.clone(), state.len()) else { return Ok(0) };
        let Some(Found::Count(count)) = self.next(&found, *epoch, deadline)? else { return Ok(0) };
        after.wait();
        let mut filled = 0;
        for page in state.iter().chain(&pages[..count]) {
            let Some(Found::Page(data)) = self.next(&found, *epoch, deadline)? else { break };
            // SAFETY: the page pool holds the pages for this copy alone.
            unsafe { self.pages.write(&[*page], &self.part, &Payload::Bytes(data.into())) }?;
            filled += 1;
        }
        let usable = match state.len() {
            0 => filled,
            state_pages => count * usize::from(filled == state_pages + count),
        };
        if let Some(last) = keys[..usable].last() {
            self.threads.mark_used(entries_of(&keys[..usable]).chain(state_after(*last, state.len())).collect());
        }
        Ok(usable)
    }

    fn next(&self, found: &mpsc::Receiver<Found>, epoch: Epoch, deadline: Instant) -> Result<Option<Found>, Halt> {
        let deadline = deadline.min(Instant::now() + STALL);
        loop {
            self.status.check_epoch(epoch)?;
            self.status.progress.fetch_add(1, Relaxed);
            match found.recv_timeout(POLL) {
                Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                outcome => return Ok(outcome.ok().filter(|_| Instant::now() < deadline)),
            }
        }
    }

    pub fn clear(&self) {
        let threads = self.threads.clone();
        threads.stop_reading();
        self.copiers[0].give(move || threads.clear());
    }

    /// Returns when all that it was given is written.
    pub fn finish(&self) {
        self.copiers[0].drain();
        self.threads.flush();
    }
}
