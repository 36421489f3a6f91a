//! Everything that crosses between processes. `internal.proto` has the same messages under the same names.

mod group;
mod peer;
mod rank;

pub use group::{
    AdmissionMode, Blame, Dispatch, Order, Output, Presence, Refusal, RefusalReason, Report, SubRequestRole,
};
pub use peer::{Chunk, PeerMessage, RankHeads};
pub use rank::{
    Activity, Begin, Command, DiskKey, Drafting, Heartbeat, JointStep, Mask, MaskedSample, Plan, Produced, StepResult,
    TransferNote, Work,
};
