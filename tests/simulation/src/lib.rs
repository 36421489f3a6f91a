//! A whole cluster in virtual time: the real state machines, a toy model, and a network that can be made hostile.
//!
//! Everything random comes from one seed, so a seed replays a run. A broken promise is a panic.
//! With `SIMULATION_TRACE` set, every message and fault is printed.

pub mod changes;
pub mod chaos;
mod client;
mod cluster;
pub mod day;
mod disk;
mod driver;
mod group;
mod matchers;
mod network;
mod rank;
mod router;
mod setup;
pub mod toy;

pub use client::{Client, Outcome};
pub use cluster::{Cluster, Fault};
pub use matchers::grammar;
pub use network::{Conditions, Fate, Mail, ToGroup, ToRank, ToRouter};
pub use setup::{GroupSetup, Setup, Speed};
