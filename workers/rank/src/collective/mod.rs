//! Communicators between host processes. A new one is made for each epoch, and each gives up as soon as that ends.
//! Ranks on cards use theirs only to agree on NCCL's.

mod network;
mod shared;
mod stages;

use std::time::Duration;

pub use network::{NetworkCollective, Parts, Streams};
pub use shared::{SharedCollective, segment_bytes};
pub use stages::StageLink;

/// How often a rank that is asleep in a collective looks at its epoch.
const ABORT_POLL: Duration = Duration::from_millis(10);
