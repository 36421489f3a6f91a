//! How a batch gets to the card.

mod in_flight;
mod page_tables;
mod shape;
mod staging;
mod tables;

pub use in_flight::InFlight;
pub use shape::{Bucket, SHORT_SPAN_TOKENS, Step, attention_block, is_narrow};
pub use staging::Staging;
pub use tables::StepTables;
