//! What a client asks for and gets, in tokens.

use std::sync::Arc;

use crate::{AdapterId, Image, Salt};

/// Everything that decides a request's output, and nothing about where or when it runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// The prompt, then the output so far. That is all that is needed to go on, anywhere.
    pub tokens: Vec<u32>,
    pub prompt_length: u32,
    /// The most tokens of output, those so far included.
    pub max_tokens: u32,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// The prompt's own log-probabilities are still wanted. They come with the next output.
    pub score_prompt: bool,
    /// It covers the adapter too.
    pub salt: Salt,
    pub adapter: Option<AdapterId>,
    /// Those of the prompt, in order.
    pub images: Vec<Image>,
}

impl Generation {
    pub fn length(&self) -> u32 {
        self.tokens.len() as u32
    }

    pub fn generated(&self) -> u32 {
        self.length() - self.prompt_length
    }

    pub fn remaining(&self) -> u32 {
        self.max_tokens.saturating_sub(self.generated())
    }

    /// The most tokens that it can come to.
    pub fn final_length(&self) -> u32 {
        self.prompt_length + self.max_tokens
    }

    /// Why it is over, if it is.
    pub fn finish(&self) -> Option<Finish> {
        match self.tokens[self.prompt_length as usize..].last() {
            Some(last) if self.stop_tokens.contains(last) => Some(Finish::Stop),
            _ => (self.remaining() == 0).then_some(Finish::Length),
        }
    }
}

/// What an operator has granted a request, beside other tenants'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entitlement {
    /// Tenants that compete get shares in proportion to it.
    pub weight: u32,
    /// Higher goes first in a queue, whoever's the other request is.
    pub precedence: i32,
}

impl Entitlement {
    pub const USUAL_WEIGHT: u32 = 100;
}

impl Default for Entitlement {
    fn default() -> Self {
        Self { weight: Self::USUAL_WEIGHT, precedence: 0 }
    }
}

/// What logs and traces know a request by. It has no bearing on what happens to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    pub id: String,
    /// A W3C `traceparent`, or nothing if the request is not traced.
    pub trace: String,
    /// Its name.
    pub tenant: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 picks the likeliest token.
    pub temperature: f32,
    pub top_k: Option<u32>,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Divides the logit of each token that the prompt or the output has used, or multiplies a negative one.
    pub repetition_penalty: f32,
    pub logit_bias: Vec<Bias>,
    pub bad_words: Vec<BadWord>,
    /// No stop token is picked until the output has this many.
    pub min_tokens: u32,
    /// What the output must match, in llguidance's Lark syntax. A scheduler keeps it, and its ranks get only masks.
    pub grammar: Option<Arc<str>>,
    /// Asks for each token's log-probability, with this many of the likeliest beside it.
    pub logprobs: Option<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            bad_words: Vec::new(),
            min_tokens: 0,
            grammar: None,
            logprobs: None,
        }
    }
}

/// Its last token is not picked where the output ends with the others.
#[derive(Clone, Debug, PartialEq)]
pub struct BadWord {
    pub tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bias {
    pub token: u32,
    pub bias: f32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprob: Option<f32>,
    pub top: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: u32,
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
    /// Its grammar cannot go on from here, by a count that is the same in every run. This and the next two are errors.
    Stuck,
    /// Its grammar has passed a limit of time or memory.
    TooCostly,
    /// No process could be kept running to follow its grammar.
    MatcherLost,
}

/// The work that the router prefers to give a group. Any group can do any work when it has to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Role {
    Prefill,
    Decode,
    Both,
}
