//! What Bulkhead asks of the operating system.
//!
//! Every Linux-only call is in `linux`, and has a twin in `portable` that any Unix can run.

#[cfg(target_os = "linux")]
mod cgroup;
mod holder;
#[cfg(target_os = "linux")]
mod linux;
mod numa;
#[cfg(not(target_os = "linux"))]
mod portable;
mod process;
mod shared;

#[cfg(target_os = "linux")]
use linux as os;
#[cfg(not(target_os = "linux"))]
use portable as os;

pub use holder::DescriptorHolder;
pub use numa::{NumaNode, numa_node_of, numa_nodes};
pub use os::{
    available_memory_bytes, beacon, bind_to_numa_node, has_beacon, host_counters, keep_freed_memory, name_process,
    populate, prefer_huge_pages, return_freed_memory, wait_while_equal, wake_all,
};
pub use process::{
    become_child, child_command, exit_at_once, ignores_signal, inherited, lower_thread_priority, raise_open_file_limit,
};
pub use process::{
    detached_command, fork_for_each_socket, own_executable, redirect_errors, send_signal, take_inherited, user_id,
};
pub use shared::{CoreBoard, SharedCounters, SharedMemory};

/// The cores that this process may use, within its affinity mask and its cgroup's CPU quota.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The size of a page of virtual memory.
pub fn page_bytes() -> usize {
    // SAFETY: sysconf only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole machine's. All but the memory count from its boot.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostCounters {
    pub busy_ticks: u64,
    pub all_ticks: u64,
    pub memory_bytes: u64,
    pub oom_kills: u64,
}

/// What this process has used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Unlike the clock's, it does not grow with the machine's load.
    pub processor_time: std::time::Duration,
    /// The most that it has had in memory.
    pub peak_bytes: u64,
}

impl Usage {
    pub fn now() -> Self {
        // SAFETY: all zeros are a valid `rusage`, and the call only writes to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
            usage
        };
        let time = |time: libc::timeval| std::time::Duration::new(time.tv_sec as u64, 1000 * time.tv_usec as u32);
        let unit_bytes = if cfg!(target_os = "macos") { 1 } else { 1024 };
        Self {
            processor_time: time(usage.ru_utime) + time(usage.ru_stime),
            peak_bytes: usage.ru_maxrss as u64 * unit_bytes,
        }
    }
}
