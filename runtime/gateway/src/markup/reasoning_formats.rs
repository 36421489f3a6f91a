//! How each family of models sets its reasoning apart.

#[derive(Debug, PartialEq)]
pub struct ReasoningFormat {
    pub name: &'static str,
    /// What SGLang's and vLLM's `--reasoning-parser` call it.
    pub aliases: &'static [&'static str],
    pub open: &'static str,
    pub close: &'static str,
    pub channels: Option<Channels>,
}

/// In Harmony an answer is several messages. Each has a header, and the format's `close` comes between them.
#[derive(Debug, PartialEq)]
pub struct Channels {
    /// Patterns for the header of the last message.
    pub answers: &'static [&'static str],
    /// The pattern for that of a remark to the user, before a call.
    pub aside: &'static str,
}

const THINK: ReasoningFormat = ReasoningFormat {
    name: "think",
    aliases: &[
        "qwen3",
        "qwen3-thinking",
        "deepseek-r1",
        "deepseek-v3",
        "deepseek-v4",
        "deepseek-v41",
        "glm45",
        "kimi_k2",
        "minimax",
        "minimax_m2",
        "nemotron_3",
        "nemotron_v3",
        "step3",
    ],
    open: "<think>",
    close: "</think>",
    channels: None,
};

pub const REASONING_FORMATS: [&ReasoningFormat; 5] = [
    &ReasoningFormat {
        name: "harmony",
        aliases: &["gpt-oss", "openai_gptoss"],
        open: "<|channel|>analysis<|message|>",
        close: "<|end|><|start|>assistant",
        channels: Some(Channels {
            answers: &["<|channel|>final~<|message|>", "<|channel|>final <|constrain|>$ID~<|message|>"],
            aside: "<|channel|>commentary~<|message|>",
        }),
    },
    &THINK,
    &ReasoningFormat { name: "gemma4", aliases: &[], open: "<|channel>thought", close: "<channel|>", ..THINK },
    &ReasoningFormat { name: "mistral", aliases: &[], open: "[THINK]", close: "[/THINK]", ..THINK },
    &ReasoningFormat { name: "seed_oss", aliases: &[], open: "<seed:think>", close: "</seed:think>", ..THINK },
];

impl ReasoningFormat {
    pub fn named(name: &str) -> Option<&'static Self> {
        REASONING_FORMATS.into_iter().find(|format| format.name == name)
    }

    /// The patterns that begin a message of text.
    pub fn headers(&self) -> impl Iterator<Item = &'static str> {
        self.channels.iter().flat_map(|channels| channels.answers.iter().copied().chain([channels.aside]))
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &'static str> {
        [self.open, self.close].into_iter().chain(self.headers())
    }
}
