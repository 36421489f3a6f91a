//! The protobuf messages and gRPC services that a cluster's processes use among themselves.

mod mirror;
pub mod transport;
mod wire;

pub use wire::{Malformed, Wire};

/// Of the internal messages and the plan. It goes up with any change that an earlier release could not work beside.
pub const PROTOCOL_VERSION: u32 = 2;

/// What a cluster's processes say to each other.
pub mod internal {
    tonic::include_proto!("bulkhead.internal.v1");

    impl GroupView {
        pub fn state_name(&self) -> &'static str {
            match self.state() {
                _ if self.unreachable => "unreachable",
                GroupState::Ready if self.terms.as_ref().is_some_and(|terms| terms.draining) => "draining",
                GroupState::Ready if self.stalled => "stalled",
                GroupState::Ready => "ready",
                GroupState::Starting => "starting",
                GroupState::Restarting => "restarting",
                GroupState::OutOfService => "out_of_service",
            }
        }

        pub fn role_name(&self) -> &'static str {
            match self.role() {
                Role::Both => "both",
                Role::Prefill => "prefill",
                Role::Decode => "decode",
            }
        }
    }
}
