//! A rank's own bookkeeping. It decides nothing, and consults no clock.

mod inbox;
mod sequences;

pub use inbox::{Delivery, Inbox, PagePart, Rejected};
pub use sequences::{Sequence, Sequences};
