//! How a cluster explains itself. Nothing here can make an actor wait: what cannot be kept up with is dropped.
//!
//! ```text
//! any process ── log ──▶ standard error      trace ──▶ the OTLP collector
//! router ── Meters, log ──▶ Reporter ──┐
//! node's actors ── figures, log ──▶ Observatory ──▶ recorder ──▶ diagnosis
//!                                        └──▶ metrics, the live page
//! ```

mod cluster_events;
pub mod dashboard;
pub mod diagnosis;
mod hardware;
pub mod log;
mod metrics;
mod observatory;
mod overview;
pub mod record;
pub mod recorder;
mod reporter;
pub mod trace;
mod traffic;

pub use metrics::{DEFAULT_PREFIX, METRICS_CONTENT_TYPE, Naming};
pub use observatory::{Journal, Observatory, Surroundings};
pub use overview::PAGE;
pub use reporter::Reporter;
pub use traffic::Meters;
