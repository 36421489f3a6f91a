//! The two threads that touch the disk. They never touch a page, so a disk that hangs holds nothing up.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_core::protocol::DiskKey;
use bytes::Bytes;

use super::entries::{Entries, Entry};
use super::eviction::Eviction;

/// Beyond this, pages are not written.
pub const QUEUED_BYTES: usize = 256 << 20;
const READ_AHEAD_PAGES: usize = 16;
const WARN_EVERY: Duration = Duration::from_secs(60);

/// What a read gives, in this order.
pub enum Found {
    /// How many leading pages it will try.
    Count(usize),
    /// Each page of the state checkpoint after those, and then each of those.
    Page(Vec<u8>),
}

enum Write {
    Page(Entry, Bytes),
    /// The first is to be evicted last.
    MarkUsed(Vec<Entry>),
    Clear,
    Flush(mpsc::Sender<()>),
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    clears: AtomicU32,
    reads: AtomicU32,
}

#[derive(Clone)]
pub struct IoThreads {
    reads: mpsc::Sender<(Vec<DiskKey>, usize, mpsc::SyncSender<Found>)>,
    writes: mpsc::Sender<Write>,
    backlog: Arc<Backlog>,
}

impl IoThreads {
    pub fn start(
        entries: Entries,
        eviction: Eviction,
        warn: impl Fn(String) + Send + 'static,
    ) -> std::io::Result<Self> {
        let ((reads, to_read), (writes, to_write)) = (mpsc::channel(), mpsc::channel());
        let threads = Self { reads, writes, backlog: Arc::default() };
        let (entries, backlog) = (Arc::new(entries), Arc::clone(&threads.backlog));
        let shared = (Arc::clone(&entries), Arc::clone(&backlog));
        std::thread::Builder::new().name("disk-reader".into()).spawn(move || {
            for (keys, state_pages, found) in to_read {
                shared.0.make_root().ok().and_then(|()| read(&shared.0, &keys, state_pages, &found));
                shared.1.reads.fetch_sub(1, Relaxed);
            }
        })?;
        let write = move || keep_writing(&entries, eviction, to_write, &backlog, warn);
        std::thread::Builder::new().name("disk-writer".into()).spawn(write)?;
        Ok(threads)
    }

    /// `None` if the last read has still not ended, or if the entries are being deleted.
    pub fn read(&self, keys: Vec<DiskKey>, state_pages: usize) -> Option<mpsc::Receiver<Found>> {
        // One that was given up ends at its next page, which is about now unless the disk hangs.
        if self.backlog.reads.load(Relaxed) > 1 || self.backlog.clears.load(Relaxed) > 0 {
            return None;
        }
        let (found, pages) = mpsc::sync_channel(READ_AHEAD_PAGES);
        self.backlog.reads.fetch_add(1, Relaxed);
        self.reads.send((keys, state_pages, found)).ok().map(|()| pages)
    }

    pub fn has_room(&self) -> bool {
        self.backlog.bytes.load(Relaxed) < QUEUED_BYTES
    }

    pub fn write(&self, entry: Entry, data: Bytes) {
        self.backlog.bytes.fetch_add(data.len(), Relaxed);
        let _ = self.writes.send(Write::Page(entry, data));
    }

    pub fn mark_used(&self, entries: Vec<Entry>) {
        if self.has_room() {
            self.backlog.bytes.fetch_add(size_of_val(&*entries), Relaxed);
            let _ = self.writes.send(Write::MarkUsed(entries));
        }
    }

    /// Nothing is read from now on, until [`Self::clear`] has been called and is over.
    pub fn stop_reading(&self) {
        self.backlog.clears.fetch_add(1, Relaxed);
    }

    pub fn clear(&self) {
        let _ = self.writes.send(Write::Clear);
    }

    pub fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        let _ = self.writes.send(Write::Flush(done));
        let _ = is_done.recv();
    }
}

pub fn entries_of(keys: &[DiskKey]) -> impl Iterator<Item = Entry> {
    keys.iter().map(|key| Entry { key: *key, state_page: None })
}

pub fn state_after(key: DiskKey, state_pages: usize) -> impl Iterator<Item = Entry> {
    (0..state_pages).map(move |page| Entry { key, state_page: Some(page) })
}

fn read(entries: &Entries, keys: &[DiskKey], state_pages: usize, found: &mpsc::SyncSender<Found>) -> Option<()> {
    let keys = match state_pages {
        0 => keys,
        _ => {
            let present = entries_of(keys).take_while(|entry| entries.exists(*entry)).count();
            let has_state = |key: &DiskKey| state_after(*key, state_pages).all(|entry| entries.exists(entry));
            &keys[..=keys[..present].iter().rposition(has_state)?]
        }
    };
    found.send(Found::Count(keys.len())).ok()?;
    let mut all = state_after(*keys.last()?, state_pages).chain(entries_of(keys));
    all.try_for_each(|entry| found.send(Found::Page(entries.read(entry)?)).ok())
}

fn keep_writing(
    entries: &Entries,
    mut eviction: Eviction,
    queue: mpsc::Receiver<Write>,
    backlog: &Backlog,
    warn: impl Fn(String),
) {
    let mut warned_at = None::<Instant>;
    let mut is_private = false;
    for write in queue {
        match write {
            Write::Page(entry, data) => {
                let checked = if is_private { Ok(()) } else { entries.make_root() };
                is_private = checked.is_ok();
                match checked.and_then(|()| entries.write(entry, &data)) {
                    Ok(bytes) => eviction.note_written(bytes, &entries.root),
                    Err(_) if warned_at.is_some_and(|then| then.elapsed() < WARN_EVERY) => {}
                    Err(error) => {
                        warned_at = Some(Instant::now());
                        warn(format!("the disk cache cannot write in {}: {error}", entries.root.display()));
                    }
                }
                backlog.bytes.fetch_sub(data.len(), Relaxed);
            }
            Write::MarkUsed(all) => {
                let now = SystemTime::now();
                (0..)
                    .zip(&all)
                    .for_each(|(index, entry)| entries.mark_used(*entry, now - Duration::from_micros(index)));
                backlog.bytes.fetch_sub(size_of_val(&*all), Relaxed);
            }
            Write::Clear => {
                entries.clear();
                backlog.clears.fetch_sub(1, Relaxed);
            }
            Write::Flush(done) => _ = done.send(()),
        }
    }
}
