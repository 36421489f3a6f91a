//! Everything that crosses between processes. `internal.proto` has the same messages under the same names.

mod group;
mod peer;
mod rank;

pub use group::{Blame, Claim, Dispatch, Duty, Order, Output, Presence, Refusal, RefusalReason, Report};
pub use peer::{Chunk, PeerMessage, Shard};
pub use rank::{Activity, Begin, Command, Mask, Plan, Produced, Pulse, StepResult, TransferNote, Work};
