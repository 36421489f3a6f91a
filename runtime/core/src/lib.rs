//! Bulkhead's policy, as state machines with no I/O: an event and the time go in, and effects come out.
//!
//! The actors are thin shells round these machines, and the simulator drives the same code in virtual time.

pub mod change;
mod ids;
mod image;
pub mod kv;
mod parallelism;
pub mod protocol;
pub mod rank;
mod request;
pub mod router;
pub mod scaling;
pub mod scheduler;
pub mod supervision;
mod time;

pub use ids::{
    AdapterId, AgentId, AttemptId, Epoch, Fingerprint, GroupId, LinkId, ModelId, PageId, RequestId, Salt, SequenceId,
    StepId, Tenant,
};
pub use image::Image;
pub use parallelism::{Parallelism, Split};
pub use request::{BadWord, Bias, Candidate, Entitlement, Finish, Generation, Role, Sampling, Tag, Token};
pub use time::{AwakeClock, TICK, Time};

/// The smallest page, which is the unit in which KV is held, cached and moved.
pub const PAGE_TOKENS: u32 = 16;

/// A piece of policy. Its effects must be carried out in order.
pub trait Machine {
    type Event;
    type Effect;

    fn handle(&mut self, event: Self::Event, now: Time) -> Vec<Self::Effect>;

    /// Called about every [`TICK`] while [`Machine::wants_ticks`].
    fn tick(&mut self, now: Time) -> Vec<Self::Effect>;

    /// False when nothing can time out, so that an idle cluster does not wake.
    fn wants_ticks(&self) -> bool;
}
