//! A rank: one process that holds a shard of a model and of its KV cache, and does as its group tells it.
//!
//! The actor owns the link to the group and the hand-offs. A compute thread runs plans and nothing else, so no step
//! waits for the network, and the actor answers the watchdog however long a step takes.

mod actor;
mod card;
mod collective;
mod compute;
mod copier;
mod cpu;
mod disk;
mod failure;
mod host_tier;
mod link_retries;
mod message;
mod pages;
mod peers;
mod runner;
mod status;
mod transfer_worker;
mod transfers;

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

pub use actor::run;
use bulkhead_core::{Fingerprint, GroupId};
pub use bulkhead_cpu::Path as Kernels;
use bulkhead_models::{DrafterSource, ModelOptions, Shard, Stamps, Weights};
pub use card::{CheckOutcome, Checks, TuningJob, TuningSupervisor, serve_tuning_request};
pub use collective::segment_bytes;
pub use disk::{DISK_QUEUE_BYTES, DiskCache};
pub use runner::Runner;

const _: () = assert!(bulkhead_core::PAGE_TOKENS as usize == bulkhead_ops::SUBPAGE_TOKENS);

#[derive(Clone)]
pub struct RankConfig {
    pub group: GroupId,
    pub shard: Shard,
    /// Tells this process from an earlier one in its place.
    pub life: u64,
    pub loadout: Loadout,
    pub weights: Weights,
    /// Its group's. Only a rank that reports tokens loads it.
    pub drafter: Option<DrafterSource>,
    pub options: ModelOptions,
    pub device: Device,
    /// Where the node leaves adapters.
    pub run_dir: PathBuf,
    pub node_address: String,
    pub own_address: String,
    /// The node's [`bulkhead_platform::CoreBoard`], and this rank's slot on it.
    pub core_board: (RawFd, usize),
    /// Its stage's shared segment for collectives. Without one they use the network.
    pub segment: Option<RawFd>,
    /// The segment for this rank's heads of the host tier, if its group has one.
    pub host_tier: Option<RawFd>,
    /// It writes to that segment, for all the ranks that share it.
    pub keeps_host_tier: bool,
    /// Ends the process, and leaves its supervisor the cause.
    pub give_up: fn(&str) -> !,
}

/// What a rank can be told to change while its process lives.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Loadout {
    /// The same for all of a group's ranks. It changes with any of the rest.
    pub id: u64,
    pub model: PathBuf,
    pub stamps: Stamps,
    /// It changes whenever the weights are replaced.
    pub weights_serial: u64,
    pub pages: u32,
    pub disk_cache: Option<DiskCache>,
}

#[derive(Clone)]
pub enum Device {
    Cpu(Kernels),
    Cuda(Gpu),
}

#[derive(Clone)]
pub struct Gpu {
    pub ordinal: usize,
    /// This rank's [`bulkhead_platform::DescriptorHolder`].
    pub weight_holder: [RawFd; 2],
    /// In a step.
    pub max_rows: usize,
    /// No chunk of any hand-off is larger.
    pub transfer_buffer_bytes: usize,
    pub graphs: bool,
    /// The folder for compiled kernels and for what tuning finds.
    pub cache: PathBuf,
    pub watchdog: Duration,
    /// `None` takes the plain kernels.
    pub tuning: Option<TuningSupervisor>,
    /// Otherwise its pages leave through host memory.
    pub hands_off_by_nccl: bool,
}

pub fn cpu_arithmetic(kernels: Kernels) -> String {
    format!("cpu {} {}", bulkhead_cpu::NUMERICS_VERSION, kernels.arithmetic())
}

/// What must be equal for two ranks to give the same bits.
pub fn fingerprint(checkpoint_digest: u64, arithmetic: &str) -> Fingerprint {
    Fingerprint(xxhash_rust::xxh3::xxh3_64(format!("{checkpoint_digest:x} {arithmetic}").as_bytes()))
}
