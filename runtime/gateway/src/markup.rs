//! The tags in which models write their reasoning and their tool calls. Prompts, grammars and the parser all use them.

pub const THINK: [&str; 2] = ["<think>", "</think>"];
pub const TOOL_CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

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

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// Each call is `{"name": ..., "arguments": ...}` between two tags, among any text. Qwen's is the same.
    Hermes,
    /// The whole answer is one `{"name": ..., "parameters": ...}`.
    Llama3,
    /// DeepSeek's markup: see [`dsml`].
    Dsml,
}

/// Some tokenizers count these as special tokens, and they must still reach the grammar and the parser.
pub fn is_tag(token: &[u8]) -> bool {
    THINK.iter().chain(&TOOL_CALL).chain([&dsml::MARK]).any(|tag| tag.as_bytes() == token)
}

/// How many bytes at the end of `text` are the start of `tag`.
pub fn overlap(text: &str, tag: &str) -> usize {
    (1..=tag.len()).rfind(|length| text.as_bytes().ends_with(&tag.as_bytes()[..*length])).unwrap_or(0)
}

/// DeepSeek's markup for tool calls. Each argument is an element of its own: a string as it is, or any JSON.
pub mod dsml {
    /// A token of its own, in every tag.
    pub const MARK: &str = "｜DSML｜";
    pub const CALLS: [&str; 2] = ["<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"];
    pub const INVOKE: [&str; 2] = ["<｜DSML｜invoke name=\"", "</｜DSML｜invoke>"];
    pub const PARAMETER: [&str; 2] = ["<｜DSML｜parameter name=\"", "</｜DSML｜parameter>"];
    pub const AS_STRING: &str = "\" string=\"true\">";
    pub const AS_JSON: &str = "\" string=\"false\">";
}
