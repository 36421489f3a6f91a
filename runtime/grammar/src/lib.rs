//! Structured output, through llguidance.
//!
//! A grammar is a user's program, and llguidance cannot be interrupted. So all work on one is done in a worker process
//! of its own, which ends when it passes a limit or when nobody wants its answer. The router has a [`Draft`] written
//! out and checked, and a group's [`Guides`] then have a mask computed for each token.

mod compiler;
mod draft;
mod expand;
mod fair_semaphore;
mod guides;
mod schema;
mod wire;
mod worker;
mod workers;

pub use compiler::{Compiler, Vocabulary};
pub use draft::{Draft, Flaw, Layout, Slot, Tags};
pub use fair_semaphore::FairSemaphore;
pub use guides::Guides;
pub use llguidance::regex_to_lark;
pub use worker::serve;
pub use workers::{Unwritten, Workers};
