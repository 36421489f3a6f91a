//! The markup in which models write their reasoning and their tool calls.
//!
//! Each format is one short description, from which come its parser, its grammar and its writer.

pub mod pattern;
mod reasoning_formats;
mod tool_formats;

pub use reasoning_formats::{Channels, REASONING_FORMATS, ReasoningFormat};
pub use tool_formats::{Arguments, CallIds, Elements, HERMES, Placement, TOOL_FORMATS, ToolFormat};

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    No,
    /// If it opens with the tag.
    Maybe,
    /// The prompt has opened the tag.
    Begun,
}

/// One model's.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    pub tools: &'static ToolFormat,
    pub reasoning: Option<&'static ReasoningFormat>,
}

impl Markup {
    pub const PLAIN: Self = Self { tools: &HERMES, reasoning: None };

    /// Some tokenizers count tags as special tokens, and they must still reach the grammar and the parser.
    pub fn has_tag(&self, token: &[u8]) -> bool {
        let reasoning = self.reasoning.into_iter().flat_map(ReasoningFormat::texts);
        str::from_utf8(token).is_ok_and(|token| self.tools.texts().chain(reasoning).any(|text| text.contains(token)))
    }
}

/// How many bytes at the end of `text` are the start of `tag`.
pub fn overlap(text: &str, tag: &str) -> usize {
    (1..=tag.len()).rfind(|length| text.as_bytes().ends_with(&tag.as_bytes()[..*length])).unwrap_or(0)
}
