//! What a choice's tokens become on their way to the client, in the one form that every API is encoded from.
//!
//! A whole reply is its chunks joined, so it always equals the stream.

mod arguments;
mod decoder;
mod events;
mod flat;
mod parser;

pub use arguments::CallableTools;
use bulkhead_core::Token;
pub use decoder::{DecodeOptions, OutputDecoder};
pub use events::{Block, Event, Events};
pub use flat::{CallDelta, FlatOutput};
pub use parser::{BlockParser, ParseOptions, is_own_call_id};

#[derive(Debug, Default, PartialEq)]
pub struct OutputChunk {
    pub events: Events,
    /// The prompt, in the first chunk of an echo.
    pub echoed: Vec<LocatedToken>,
    pub echoed_text: String,
    pub tokens: Vec<LocatedToken>,
    pub finish_reason: Option<FinishReason>,
}

/// A token, and where its text starts in the choice's, in characters.
#[derive(Debug, PartialEq)]
pub struct LocatedToken {
    pub token: Token,
    pub offset: usize,
    /// It has added to the answer's text, and not to its reasoning or a call.
    pub is_in_text: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    StopToken(u32),
    StopString(String),
    Length,
    ToolCalls,
    Aborted,
}

impl FinishReason {
    /// OpenAI's, and SGLang's for an abort.
    pub fn name(&self) -> &'static str {
        match self {
            Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
            Self::Aborted => "abort",
        }
    }
}

impl OutputChunk {
    /// As [`crate::limits::REPLY_ENTRIES`] counts them.
    pub fn entries(&self) -> usize {
        self.echoed.iter().chain(&self.tokens).map(|located| 1 + located.token.top.len()).sum()
    }

    pub fn append(&mut self, next: Self) {
        self.events.append(next.events);
        self.echoed.extend(next.echoed);
        self.echoed_text += &next.echoed_text;
        self.tokens.extend(next.tokens);
        self.finish_reason = next.finish_reason;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    pub cached_tokens: u32,
    /// Of the completion's.
    pub reasoning_tokens: u32,
}
