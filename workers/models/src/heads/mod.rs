//! Trained heads that draft a model's next tokens. Each is a model of few layers, once its tensors have been renamed.

pub mod deepseek_v4;
pub mod eagle3;
pub mod mtp;

use crate::decoder::Exposed;
use crate::families::Shape;

pub struct Head {
    pub shape: Shape,
    /// By the model that it drafts for.
    pub exposed: Exposed,
}

/// What a checkpoint's other tensors are renamed to start with.
pub const UNUSED: &str = "unused.";
