//! The CPU back end.
//!
//! Every product with weights or with plain attention's pages goes through `tile`, or for int8 weights through `int8`.
//! Both vectorise across output features and add along the inputs in order, so an element's sum is the same whatever
//! else is in the batch.

mod adapters;
mod attention;
mod backend;
mod compressed;
mod draft_heads;
mod encoder;
mod executor;
mod experts;
mod int8;
mod linear;
mod matrix;
mod ngrams;
mod norm;
mod packed;
mod pages;
mod pool;
mod recurrence;
mod sample;
mod simd;
mod streams;
mod strip;
mod tensor;
mod tile;

pub use backend::Cpu;
pub use pages::KvPages;
pub use pool::Pool;
pub use simd::Path;
pub use tensor::Tensor;

/// Goes up whenever a change to a kernel changes any result, or the form in which ranks exchange activations. It is
/// part of the numerics fingerprint.
pub const NUMERICS_VERSION: u32 = 2;
