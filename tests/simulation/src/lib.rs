//! A whole cluster in virtual time: the real state machines, a toy model, and a network that can be made hostile.
//!
//! Everything random comes from one seed, so a seed replays a run. A broken promise is a panic.
//! With `SIMULATION_TRACE` set, every message and fault is printed.

pub mod changes;
pub mod chaos;
mod client;
mod cluster;
mod driver;
mod front;
mod group;
mod guides;
mod post;
mod rank;
mod setup;
pub mod toy;

pub use client::{Client, Outcome};
pub use cluster::{Cluster, Fault};
pub use guides::grammar;
pub use post::{Fate, Mail, ToFront, ToGroup, ToRank, Weather};
pub use setup::{GroupSetup, Setup, Speed};
