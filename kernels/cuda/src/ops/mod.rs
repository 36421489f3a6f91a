//! Turns each of a model's operations into launches.

pub mod attention;
pub mod compressed;
pub mod encoder;
pub mod exchange;
pub mod experts;
pub mod gather;
pub mod linear;
pub mod ngrams;
pub mod norm;
pub mod recurrence;
pub mod sample;
pub mod streams;
pub mod weights;
pub mod whole_experts;
