//! A request to generate, in the one form that every API is decoded into.

use std::time::Duration;

use bulkhead_core::Sampling;

use crate::checks::{check_ranges, check_tokens};
use crate::conversation::Conversation;
use crate::error::{Error, require};
use crate::grammar::NamedFormat;
use crate::limits;

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
}

/// How many of a prompt's last tokens are kept.
#[derive(Clone, Copy)]
pub enum Truncation {
    To(u32),
    /// As many as leave room for the output.
    ToFit,
}

#[derive(Default)]
pub struct GenerateRequest {
    pub inputs: Vec<Input>,
    /// The number of choices for each input. The default is 1.
    pub n: Option<usize>,
    /// The default is the model's, or else the rest of the context.
    pub max_tokens: Option<u32>,
    /// `max_tokens` may be more than the context has room for.
    pub is_max_tokens_a_ceiling: bool,
    pub truncation: Option<Truncation>,
    pub sampling: Sampling,
    pub bad_words: Vec<String>,
    /// The client gave no seed, so copies of a prompt must not get the same samples.
    pub is_seed_random: bool,
    pub format: Option<NamedFormat>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub keeps_stop: bool,
    pub ignore_eos: bool,
    pub keeps_special_tokens: bool,
    /// Those that the tokenizer would put round a text, such as its beginning.
    pub omits_added_tokens: bool,
    /// The reply starts with the prompt, and with its log-probabilities if those are asked for.
    pub echo: bool,
    /// All its output is kept until the end.
    pub is_held_whole: bool,
    /// Output that the client already has.
    pub resume: Vec<u32>,
    /// Its SHA-256.
    pub cache_salt: [u8; 32],
    pub priority: i32,
    pub deadline: Option<Duration>,
}

impl GenerateRequest {
    pub fn choices(&self) -> usize {
        self.inputs.len().saturating_mul(self.n.unwrap_or(1))
    }

    pub fn check(&self, vocabulary: u32) -> Result<(), Error> {
        let Sampling { logit_bias, logprobs, min_tokens, .. } = &self.sampling;
        check_ranges(&self.sampling)?;
        let choices = self.choices();
        require!(!self.inputs.is_empty(), "prompt", "the prompt is empty");
        require!(choices > 0, "n", "n must be at least 1");
        require!(choices == 1 || self.resume.is_empty(), "n", "only one choice can be resumed at a time");
        require!(!self.echo || self.resume.is_empty(), "echo", "a resumed stream has had its echo");
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        let top_param = if matches!(self.inputs[0], Input::Chat(_)) { "top_logprobs" } else { "logprobs" };
        for (param, count, things, most) in [
            ("stop", self.stop.len(), "stop strings", limits::STOP_STRINGS),
            ("stop", longest_stop, "bytes in a stop string", limits::STOP_STRING_BYTES),
            ("stop_token_ids", self.stop_token_ids.len(), "stop tokens", limits::STOP_TOKENS),
            ("bad_words", self.bad_words.iter().map(String::len).sum(), "bytes of bad words", limits::BAD_WORD_BYTES),
            ("logit_bias", logit_bias.len(), "logit biases", limits::LOGIT_BIASES),
            (top_param, logprobs.unwrap_or(0) as usize, "top log-probabilities", limits::TOP_LOGPROBS as usize),
        ] {
            require!(count <= most, param, "the request has {count} {things}, and the limit is {most}");
        }
        let leaves_a_token = *min_tokens == 0 || self.stop_token_ids.len() < vocabulary as usize / 2;
        require!(leaves_a_token, "min_tokens", "min_tokens cannot be met with so many stop tokens");
        check_tokens("logit_bias", logit_bias.iter().map(|bias| &bias.token), vocabulary)?;
        check_tokens("stop_token_ids", &self.stop_token_ids, vocabulary)?;
        check_tokens("resume_token_ids", &self.resume, vocabulary)
    }
}
