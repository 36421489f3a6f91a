//! A request as either front hands it over, and the checks at the door. Nothing unchecked reaches a rank.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::router::Submission;
use bulkhead_core::{Bias, Generation, Sampling, Tenant};

use crate::chat::{Chat, Rendered, Thinking};
use crate::error::{Error, require};
use crate::grammar::{self, NamedFormat};
use crate::reader::Reading;
use crate::text::{Start, StopStrings};
use crate::{Config, limits};

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Chat>),
}

#[derive(Default)]
pub struct Ask {
    pub inputs: Vec<Input>,
    /// The number of choices for each input. The default is 1.
    pub n: Option<usize>,
    /// The default is the model's, or else the rest of the context.
    pub max_tokens: Option<u32>,
    pub sampling: Sampling,
    /// The client gave no seed, so copies of a prompt must not get the same samples.
    pub is_seed_drawn: bool,
    pub format: Option<NamedFormat>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub keeps_special_tokens: bool,
    /// Those that the tokenizer would put round a text, such as its beginning.
    pub omits_added_tokens: bool,
    /// The reply starts with the prompt, and with its log-probabilities if those are asked for.
    pub echo: bool,
    /// Output that the client already has.
    pub resume: Vec<u32>,
    pub cache_salt: String,
    pub priority: i32,
    pub tenant: Tenant,
    pub deadline: Option<Duration>,
}

/// One choice of a request, ready for the router.
pub struct Job {
    pub submission: Submission,
    pub reading: Reading,
    pub echo: bool,
}

impl Ask {
    /// It tokenizes and compiles, so it may take a long time.
    pub fn into_jobs(mut self, config: &Config) -> Result<Vec<Job>, Error> {
        self.check(config.language.vocabulary())?;
        let stop = Arc::new(StopStrings::new(std::mem::take(&mut self.stop)));
        if !self.ignore_eos {
            self.stop_token_ids.extend(config.language.end_tokens());
        }
        if !self.inputs.iter().any(|input| matches!(input, Input::Chat(_))) {
            self.sampling.grammar = grammar::compose(&config.language, self.format.as_ref(), Thinking::No, None)?;
        }
        let (mut jobs, mut total_tokens) = (Vec::new(), 0);
        for input in std::mem::take(&mut self.inputs) {
            let (generation, reading) = self.prepare(input, Arc::clone(&stop), config)?;
            for choice in 0..self.n.unwrap_or(1) as u64 {
                total_tokens += u64::from(generation.length());
                let (length, cap, most) =
                    (generation.length(), config.terms.borrow().max_queued_tokens, limits::REQUEST_TOKENS);
                require!(
                    u64::from(length) <= cap,
                    "prompt",
                    "the prompt alone is over admission.max_queued_tokens ({cap} for this router)"
                );
                require!(total_tokens <= most, "prompt", "the choices' prompts have over {most} tokens together");
                let mut generation = generation.clone();
                let offset = if self.is_seed_drawn { jobs.len() as u64 } else { choice };
                generation.sampling.seed = self.sampling.seed.wrapping_add(offset);
                let Self { priority, tenant, deadline, echo, .. } = self;
                let submission = Submission { generation, priority, tenant, deadline, ..Submission::default() };
                jobs.push(Job { submission, reading: reading.clone(), echo });
            }
        }
        Ok(jobs)
    }

    fn check(&self, vocabulary: u32) -> Result<(), Error> {
        let Sampling { logit_bias, logprobs, min_tokens, .. } = &self.sampling;
        check_ranges(&self.sampling)?;
        let choices = self.inputs.len().saturating_mul(self.n.unwrap_or(1));
        require!(!self.inputs.is_empty(), "prompt", "the prompt is empty");
        require!(choices > 0, "n", "n must be at least 1");
        require!(choices == 1 || self.resume.is_empty(), "n", "only one choice can be resumed at a time");
        require!(!self.echo || self.resume.is_empty(), "echo", "a resumed stream has had its echo");
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        let top_param = if matches!(self.inputs[0], Input::Chat(_)) { "top_logprobs" } else { "logprobs" };
        for (param, count, things, most) in [
            ("n", choices, "choices (n times the number of prompts)", limits::CHOICES),
            ("stop", self.stop.len(), "stop strings", limits::STOP_STRINGS),
            ("stop", longest_stop, "bytes in a stop string", limits::STOP_STRING_BYTES),
            ("stop_token_ids", self.stop_token_ids.len(), "stop tokens", limits::STOP_TOKENS),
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

    fn prepare(
        &mut self,
        input: Input,
        stop: Arc<StopStrings>,
        config: &Config,
    ) -> Result<(Generation, Reading), Error> {
        let language = &config.language;
        let mut reading = Reading {
            start: Start::Continued,
            stop,
            stop_tokens: self.stop_token_ids.clone(),
            min_tokens: self.sampling.min_tokens,
            keeps_special_tokens: self.keeps_special_tokens,
            thinking: Thinking::No,
            dialect: None,
        };
        let (param, tokens) = match input {
            Input::Tokens(tokens) => ("prompt", tokens),
            Input::Text(text) => ("prompt", encode("prompt", &text, !self.omits_added_tokens, config)?),
            Input::Chat(mut chat) => {
                let Rendered { prompt, thinking, dialect } = chat.render(language)?;
                (reading.start, reading.dialect) = (Start::Fresh, dialect);
                reading.thinking = if chat.keeps_reasoning_inline { Thinking::No } else { thinking };
                let (tokens, tools) =
                    (encode("messages", &prompt, false, config)?, dialect.map(|it| (&chat.tools, it)));
                // A chat's grammar has its reasoning and its tools as well as the format.
                self.sampling.grammar = grammar::compose(language, self.format.as_ref(), thinking, tools)?;
                ("messages", tokens)
            }
        };
        let can_end = self.sampling.grammar.is_none() || !self.ignore_eos;
        require!(can_end, "ignore_eos", "ignore_eos cannot be used with tools or a format, which must be able to end");
        Ok((self.generation(param, tokens, config)?, reading))
    }

    fn generation(&self, param: &str, mut tokens: Vec<u32>, config: &Config) -> Result<Generation, Error> {
        require!(!tokens.is_empty(), param, "the prompt is empty");
        check_tokens(param, &tokens, config.language.vocabulary())?;
        let (prompt_length, context, min_tokens) =
            (tokens.len() as u32, config.max_context().0, self.sampling.min_tokens);
        let usual = config.language.default_max_tokens.unwrap_or(u32::MAX);
        let usual = usual.min(config.usual_room_after(prompt_length)).max(min_tokens);
        let max_tokens = self.max_tokens.unwrap_or(context.saturating_sub(prompt_length).min(usual).max(1));
        if prompt_length.saturating_add(max_tokens) > context {
            let what = format!("the prompt has {prompt_length} tokens and the output needs {max_tokens}");
            return Err(too_long(param, &what, config));
        }
        require!(
            min_tokens <= max_tokens,
            "min_tokens",
            "min_tokens is {min_tokens}, and the output has at most {max_tokens}"
        );
        require!(
            self.resume.len() <= max_tokens as usize,
            "resume_token_ids",
            "resume_token_ids is longer than max_tokens"
        );
        tokens.extend(&self.resume);
        Ok(Generation {
            tokens,
            prompt_length,
            max_tokens,
            stop_tokens: self.stop_token_ids.clone(),
            sampling: self.sampling.clone(),
            score_prompt: self.echo && self.sampling.logprobs.is_some(),
            salt: config.access.salt(self.tenant, &self.cache_salt),
        })
    }
}

fn encode(param: &str, text: &str, add_special_tokens: bool, config: &Config) -> Result<Vec<u32>, Error> {
    match config.language.fewest_tokens(text) {
        fewest if fewest > config.max_context().0 as usize => {
            Err(too_long(param, &format!("the prompt has at least {fewest} tokens"), config))
        }
        _ if text.is_empty() => Ok(Vec::new()),
        _ => config.language.encode(text, add_special_tokens).map_err(|error| Error::invalid(param, error)),
    }
}

/// For a client that only counts tokens, so it may be longer than the context.
pub fn tokenize(input: Input, add_special_tokens: bool, config: &Config) -> Result<Vec<u32>, Error> {
    let (text, add_special_tokens) = match input {
        Input::Tokens(tokens) => return Ok(tokens),
        Input::Text(text) => (text, add_special_tokens),
        Input::Chat(mut chat) => (chat.render(&config.language)?.prompt, false),
    };
    config.language.encode(&text, add_special_tokens).map_err(|error| Error::invalid("prompt", error))
}

pub fn detokenize(param: &str, tokens: &[u32], keeps_special_tokens: bool, config: &Config) -> Result<String, Error> {
    check_tokens(param, tokens, config.language.vocabulary())?;
    Ok(config.language.decode(tokens, keeps_special_tokens))
}

fn too_long(param: &str, what: &str, config: &Config) -> Error {
    let (context, setting) = config.max_context();
    // Clients tell this error by Anthropic's phrase or by OpenAI's, and then shorten the history or change models.
    let message =
        format!("prompt is too long: {what}, and this model's maximum context length is {context} tokens ({setting})");
    Error { code: "context_length_exceeded", ..Error::invalid(param, message) }
}

pub fn check_ranges(sampling: &Sampling) -> Result<(), Error> {
    let fixed = [
        ("temperature", sampling.temperature, 0.0, 100.0),
        ("top_p", sampling.top_p, 0.0, 1.0),
        ("min_p", sampling.min_p, 0.0, 1.0),
        ("presence_penalty", sampling.presence_penalty, -2.0, 2.0),
        ("frequency_penalty", sampling.frequency_penalty, -2.0, 2.0),
        ("repetition_penalty", sampling.repetition_penalty, 0.01, 10.0),
    ];
    let biases = sampling.logit_bias.iter().map(|&Bias { bias, .. }| ("logit_bias", bias, -100.0, 100.0));
    for (param, value, least, most) in fixed.into_iter().chain(biases) {
        require!((least..=most).contains(&value), param, "{param} is {value}, and must be from {least} to {most}");
    }
    Ok(())
}

fn check_tokens<'a>(param: &str, tokens: impl IntoIterator<Item = &'a u32>, vocabulary: u32) -> Result<(), Error> {
    match tokens.into_iter().find(|token| **token >= vocabulary) {
        Some(token) => {
            Err(Error::invalid(param, format!("{param} has the token id {token}, and ids must be under {vocabulary}")))
        }
        None => Ok(()),
    }
}
