//! Structured output, through llguidance.
//!
//! A grammar is a user's program, and llguidance cannot be interrupted. So all work on one is done in a worker process
//! of its own, which ends when it passes a limit or when nobody wants its answer. The router has a [`Outline`] written
//! out and checked, and a group's [`Matchers`] then have a mask computed for each token.

mod compiler;
mod expand;
mod fair_semaphore;
mod matchers;
mod outline;
mod schema;
mod wire;
mod worker;
mod workers;

pub use compiler::{Compiler, Vocabulary};
pub use fair_semaphore::FairSemaphore;
pub use llguidance::regex_to_lark;
pub use matchers::Matchers;
pub use outline::{Flaw, JsonStyle, Outline, Slot, Tags};
pub use worker::serve;
pub use workers::{Unwritten, Workers};
