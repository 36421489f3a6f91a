//! The parts of turning text into tokens and back.

mod detokenize;
mod encode;
mod python;
mod python_json;
mod stop;
mod template;
pub mod tiktoken;

pub use detokenize::{Alphabet, Detokenizer, Spelling, Start};
pub use encode::encode;
pub use python_json::python_json;
pub use stop::{StopStrings, StopWatch};
pub use template::{ChatTemplate, special_token};
