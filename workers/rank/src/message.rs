//! What the rank actor can be told.

use bulkhead_core::protocol::{Chunk, Command};
use bulkhead_core::rank::Inbox;
use bulkhead_core::{AttemptId, Epoch};
use bulkhead_proto::internal::{Announcement, Receipt};
use tokio::sync::oneshot;

use crate::disk::DiskTier;
use crate::failure::DeviceFailure;
use crate::host_tier::HostTier;
use crate::pages::{Pages, Payload};
use crate::transfer_worker::ControlStream;
use crate::transfers::Transfers;

pub enum Message {
    Command(Epoch, Command),
    Chunk(Chunk, Payload, oneshot::Sender<Result<(), String>>),
    /// A peer wants an NCCL link.
    Dialled(ControlStream<Announcement, Receipt>),
    Loaded(Box<Cache>),
    /// These pages of a hand-off have been copied out, for each of these peers.
    Read {
        epoch: Epoch,
        attempt: AttemptId,
        first: u32,
        chunks: Vec<(String, Chunk, Payload)>,
    },
}

/// The rank's KV, once its model has loaded.
pub struct Cache {
    pub pages: Pages,
    pub inbox: Inbox,
    pub host_tier: Option<HostTier>,
    pub disk_tier: Option<DiskTier>,
    pub transfers: Transfers,
    pub failure: DeviceFailure,
}
