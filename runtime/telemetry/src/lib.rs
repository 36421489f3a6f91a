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
mod journal;
pub mod log;
mod metrics;
mod node_info;
mod observatory;
mod overview;
pub mod record;
pub mod recorder;
mod reporter;
mod request_lines;
pub mod trace;
mod traffic;
pub mod usage;

pub use journal::Journal;
pub use metrics::{DEFAULT_PREFIX, METRICS_CONTENT_TYPE, Naming};
pub use node_info::NodeInfo;
pub use observatory::Observatory;
pub use overview::PAGE;
pub use reporter::Reporter;
pub use request_lines::RequestLines;
pub use traffic::{Labels, Meters};
