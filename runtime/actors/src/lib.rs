//! Supervisors, scheduler, KV cache manager and router, as actors. Each is a thin shell round a machine from
//! `bulkhead_core`: it turns messages into events, and carries out the effects.
//!
//! ```text
//! node ─┬─ router supervisor ── router process
//!       └─ group supervisor ─┬─ scheduler and KV cache manager, new for each epoch
//!                            └─ rank processes, here or on other nodes
//! ```

mod board;
mod child;
mod driver;
mod group;
mod neighbours;
mod node;
mod node_message;
pub mod router;
mod router_supervisor;
mod services;
mod topology;

pub use child::Launch;
pub use node::{Node, NodeSpec};
pub use topology::{ChildFactory, GroupSpec, Member, Neighbour, Topology};
