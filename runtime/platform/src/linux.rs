//! The calls that only Linux has.

use std::fs::{self, File};
use std::io;
use std::os::fd::FromRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::{Advice, MmapMut};

use crate::{NumaNode, cgroup};

/// The memory that can still be taken without swapping or passing a cgroup's limit.
pub fn available_memory_bytes() -> io::Result<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let kibibytes = cgroup::field(&meminfo, "MemAvailable:")
        .ok_or_else(|| io::Error::other("/proc/meminfo has no MemAvailable line"))?;
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let headroom = cgroup::memory_headroom(Path::new("/sys/fs/cgroup"), &membership);
    Ok(headroom.unwrap_or(u64::MAX).min(kibibytes * 1024))
}

/// Keeps the calling thread, and all that it starts, to this node's CPUs and memory.
pub fn bind_to_numa_node(node: &NumaNode) -> io::Result<()> {
    let mask = |bits: &[usize]| {
        let mut words = vec![0_u64; bits.iter().max().map_or(1, |last| last / 64 + 1)];
        bits.iter().for_each(|bit| words[bit / 64] |= 1 << (bit % 64));
        words
    };
    let check = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let cpus = mask(&node.cpus);
    let nodes = mask(&[node.id as usize]);
    // SAFETY: each mask is as long as its call is told, and the second takes one bit more than it reads.
    unsafe {
        check(libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&*cpus), cpus.as_ptr()))?;
        check(libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), 64 * nodes.len() + 1))
    }
}

/// Asks for huge pages, which spare the TLB while weights stream through.
pub fn prefer_huge_pages(memory: &MmapMut) {
    // Only advice: a kernel without transparent huge pages refuses it, and all still works.
    let _ = memory.advise(Advice::HugePage);
}

/// Sleeps until `word` may have left `value`, or for `timeout`. It works across processes, and may return early.
pub fn wait_while_equal(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
    // SAFETY: both pointers are valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const timeout) };
}

/// Wakes everyone in [`wait_while_equal`] on `word`.
pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the pointer is valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// A mark under this name that is in no folder, and lasts as long as it is held. Any user can make one, so it is a
/// hint.
pub fn beacon(name: &Path) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&beacon_address(name)?).ok()
}

pub fn has_beacon(name: &Path) -> bool {
    beacon_address(name).is_some_and(|address| UnixDatagram::unbound().and_then(|it| it.connect_addr(&address)).is_ok())
}

fn beacon_address(name: &Path) -> Option<SocketAddr> {
    SocketAddr::from_abstract_name(name.as_os_str().as_encoded_bytes()).ok()
}

/// A file with no name: it takes no room in /dev/shm, and goes when its last holder does.
pub(crate) fn anonymous_file() -> io::Result<File> {
    // SAFETY: the name is a valid C string.
    match unsafe { libc::memfd_create(c"bulkhead".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

/// The running image, even after its file was replaced or deleted.
pub(crate) fn own_executable() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// Has the kernel kill this process when the thread that started it ends. It reaches a stopped process too.
pub(crate) fn die_with_parent() {
    // SAFETY: this prctl takes an integer and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}

/// Without this, `top` would call a process started from /proc/self/exe "exe".
pub fn name_process() {
    // SAFETY: the name is a valid C string of under 16 bytes.
    unsafe { libc::prctl(libc::PR_SET_NAME, c"clusterctl".as_ptr()) };
}

pub(crate) fn lower_thread_priority() {
    // SAFETY: plain integers. On Linux a nice value belongs to the calling thread alone.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 5) };
}

pub fn host_counters() -> Option<crate::HostCounters> {
    let read = |name| std::fs::read_to_string(format!("/proc/{name}")).ok();
    let stat = read("stat")?;
    // After the eighth come guests' times, which the first two include.
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(8).map_while(|word| word.parse().ok()).collect();
    let all_ticks = ticks.iter().sum();
    let idle_ticks = ticks.get(3..5)?.iter().sum::<u64>();
    Some(crate::HostCounters {
        busy_ticks: all_ticks - idle_ticks,
        all_ticks,
        memory_bytes: 1024 * cgroup::field(&read("meminfo")?, "MemTotal:")?,
        oom_kills: read("vmstat").and_then(|text| cgroup::field(&text, "oom_kill")).unwrap_or(0),
    })
}

/// Gives this range real memory now, and leaves its contents as they are. It does nothing before Linux 5.14.
pub fn populate(memory: &memmap2::MmapRaw, range: std::ops::Range<usize>) {
    let _ = memory.advise_range(memmap2::Advice::PopulateWrite, range.start, range.len());
}

/// Has the allocator keep freed buffers of a few megabytes. Mapping each anew halves the speed of a hand-off.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (option, bytes) in [(libc::M_MMAP_THRESHOLD, 16 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)] {
        // SAFETY: plain integers.
        unsafe { libc::mallopt(option, bytes) };
    }
}

pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
