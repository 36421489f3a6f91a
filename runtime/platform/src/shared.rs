//! Memory that the processes of one node share.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::MmapRaw;

use crate::{inherited, os};

/// A segment with no name. Children inherit it by descriptor, so nothing is left behind when they all die.
pub struct SharedMemory {
    file: File,
    map: MmapRaw,
}

impl SharedMemory {
    /// A new segment of zeros.
    pub fn create(bytes: usize) -> io::Result<Self> {
        let file = os::anonymous_file()?;
        file.set_len(bytes as u64)?;
        Self::map(file)
    }

    /// The segment that the parent passed down as `fd`.
    pub fn inherit(fd: RawFd) -> io::Result<Self> {
        Self::map(inherited(fd)?.into())
    }

    fn map(file: File) -> io::Result<Self> {
        Ok(Self { map: MmapRaw::map_raw(&file)?, file })
    }

    pub fn fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn bytes(&self) -> usize {
        self.map.len()
    }

    /// The segment as words. Whatever is also written through [`Self::range`] must not be used as a word.
    pub fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: `range` checks the bounds, a mapping is page-aligned, and any bits are a valid AtomicU32.
        unsafe { AtomicU32::from_ptr(self.range(index * 4, 4).cast()) }
    }

    /// A pointer to `length` bytes at `offset`.
    pub fn range(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.map.len(), "a range lies outside the shared segment");
        self.map.as_mut_ptr().wrapping_add(offset)
    }
}

/// Counters in a file, each found by its key. Processes that follow each other, or overlap, count on from the same
/// ones.
pub struct SharedCounters(SharedMemory);

impl SharedCounters {
    const SLOTS: usize = 1 << 18;

    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.set_len(16 * Self::SLOTS as u64)?;
        SharedMemory::map(file).map(Self)
    }

    /// A key is never 0, which marks a free slot.
    pub fn get(&self, key: u64) -> &AtomicU64 {
        // SAFETY: `range` checks the bounds, a mapping is page-aligned, and any bits are a valid AtomicU64.
        let word = |index: usize| unsafe { AtomicU64::from_ptr(self.0.range(8 * index, 8).cast()) };
        let is_own = |slot: &usize| {
            word(2 * slot)
                .compare_exchange(0, key, Ordering::Relaxed, Ordering::Relaxed)
                .map_or_else(|taken| taken == key, |_| true)
        };
        let mut slots = (0..Self::SLOTS).map(|step| (key as usize % Self::SLOTS + step) % Self::SLOTS);
        word(2 * slots.find(is_own).expect("there are far more slots than counters") + 1)
    }
}

/// One CPU budget for a node. Each rank posts whether it is computing, and takes its share of the cores from that.
///
/// A lone busy rank gets every core, and busy ranks never have more threads between them than there are cores,
/// or one each. Results do not depend on the number of threads, so a share may change between any two kernels.
pub struct CoreBoard(SharedMemory);

impl CoreBoard {
    const CORES: usize = 0;
    const SLOTS: usize = 1;
    const FIRST_SLOT: usize = 2;
    /// As many ranks as a cluster can have.
    const MAX_SLOTS: usize = 1 << 16;
    const FREE: u32 = 0;
    const IDLE: u32 = 1;
    const BUSY: u32 = 2;

    pub fn create(cores: usize) -> io::Result<Self> {
        let memory = SharedMemory::create((Self::FIRST_SLOT + Self::MAX_SLOTS) * 4)?;
        memory.word(Self::CORES).store(cores as u32, Ordering::Relaxed);
        Ok(Self(memory))
    }

    pub fn inherit(fd: RawFd) -> io::Result<Self> {
        SharedMemory::inherit(fd).map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.fd()
    }

    pub fn cores(&self) -> usize {
        self.read(Self::CORES)
    }

    /// During an upgrade, two node supervisors take slots on one board.
    pub fn take_slot(&self) -> Option<usize> {
        let take =
            |word: &AtomicU32| word.compare_exchange(Self::FREE, Self::IDLE, Ordering::Relaxed, Ordering::Relaxed);
        let slot = (0..Self::MAX_SLOTS).find(|slot| take(self.0.word(Self::FIRST_SLOT + slot)).is_ok())?;
        self.0.word(Self::SLOTS).fetch_max(slot as u32 + 1, Ordering::Relaxed);
        Some(slot)
    }

    pub fn leave_slot(&self, slot: usize) {
        self.0.word(Self::FIRST_SLOT + slot).store(Self::FREE, Ordering::Relaxed);
    }

    pub fn set_busy(&self, slot: usize, busy: bool) {
        self.0.word(Self::FIRST_SLOT + slot).store(if busy { Self::BUSY } else { Self::IDLE }, Ordering::Relaxed);
    }

    /// The number of threads that the rank in `slot` should use now.
    pub fn share(&self, slot: usize) -> usize {
        let is_busy = |slot: &usize| self.read(Self::FIRST_SLOT + slot) == Self::BUSY as usize;
        let busy_among = |slots: std::ops::Range<usize>| slots.filter(is_busy).count();
        let before = busy_among(0..slot);
        let busy = before + 1 + busy_among(slot + 1..self.read(Self::SLOTS));
        (self.cores() / busy + usize::from(before < self.cores() % busy)).max(1)
    }

    fn read(&self, word: usize) -> usize {
        self.0.word(word).load(Ordering::Relaxed) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_ranks_split_the_cores_and_idle_ones_take_none() {
        let board = CoreBoard::create(8).unwrap();
        let other_view = CoreBoard::inherit(board.fd()).unwrap();
        assert_eq!([&board, &other_view, &board, &board].map(|it| it.take_slot().unwrap()), [0, 1, 2, 3]);
        board.set_busy(0, true);
        assert_eq!(other_view.share(0), 8);
        board.set_busy(1, true);
        board.set_busy(3, true);
        assert_eq!([0, 1, 3].map(|slot| other_view.share(slot)), [3, 3, 2]);
        board.leave_slot(1);
        assert_eq!((board.share(0), board.take_slot()), (4, Some(1)));
    }
}
