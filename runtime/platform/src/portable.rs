//! Stand-ins for the Linux-only calls, in plain POSIX.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use memmap2::MmapMut;

/// Three quarters of physical memory, since POSIX cannot say how much is free.
pub fn available_memory_bytes() -> io::Result<u64> {
    // SAFETY: sysconf only reads a constant.
    match unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } {
        -1 => Err(io::Error::last_os_error()),
        pages => Ok(pages as u64 * crate::page_bytes() as u64 / 4 * 3),
    }
}

/// There are no nodes to bind to.
pub fn bind_to_numa_node(_: &crate::NumaNode) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Does nothing: there is no portable way to ask.
pub fn prefer_huge_pages(_: &MmapMut) {}

/// Naps briefly. Callers check again, as they must after any early return.
pub fn wait_while_equal(word: &AtomicU32, value: u32, timeout: Duration) {
    if word.load(Ordering::Acquire) == value {
        std::thread::sleep(timeout.min(Duration::from_micros(50)));
    }
}

/// Does nothing: waiters poll.
pub fn wake_all(_: &AtomicU32) {}

/// Every name is in some folder.
pub fn beacon(_: &std::path::Path) -> Option<std::os::unix::net::UnixDatagram> {
    None
}

pub fn has_beacon(_: &std::path::Path) -> bool {
    false
}

pub(crate) fn anonymous_file() -> io::Result<File> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let name = format!("bulkhead-{}-{}", std::process::id(), SERIAL.fetch_add(1, Ordering::Relaxed));
    let path = std::env::temp_dir().join(name);
    let file = File::options().read(true).write(true).create_new(true).open(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

pub(crate) fn own_executable() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// A child still exits when its standard input closes; only a stopped one can outlive its parent.
pub(crate) fn die_with_parent() {}

pub fn name_process() {}

pub(crate) fn lower_thread_priority() {}

pub fn host_counters() -> Option<crate::HostCounters> {
    None
}

pub fn populate(_: &memmap2::MmapRaw, _: std::ops::Range<usize>) {}

pub fn keep_freed_memory() {}

pub fn return_freed_memory() {}
