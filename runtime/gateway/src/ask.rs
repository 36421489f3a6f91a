//! A request as either front hands it over, and the checks at the door. Nothing unchecked reaches a rank.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::router::Submission;
use bulkhead_core::{Bias, Generation, Sampling, Tenant};

use crate::chat::{Chat, Rendered, Thinking, Tools};
use crate::error::{Error, require};
use crate::grammar::{NamedFormat, Source, Wanted};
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
    /// All its output is kept until the end.
    pub is_held_whole: bool,
    /// Output that the client already has.
    pub resume: Vec<u32>,
    /// Its SHA-256.
    pub cache_salt: [u8; 32],
    pub priority: i32,
    pub tenant: Tenant,
    pub deadline: Option<Duration>,
}

/// One choice of a request, ready for the router.
pub struct Job {
    pub submission: Submission,
    pub reading: Reading,
    pub echo: bool,
    /// The others share its prompt, which counts once.
    pub is_first_choice: bool,
    /// What an error names if its grammar fails.
    pub suspect: Option<Source>,
}

/// Choices that lack only their grammar, which is the same for all.
pub struct Batch {
    pub jobs: Vec<Job>,
    pub grammar: Option<Wanted>,
}

/// What a request's asks have come to so far.
#[derive(Default)]
struct Totals {
    tokens: u64,
    entries: usize,
}

/// It tokenizes, so it may take a long time.
pub fn prepare(asks: Vec<Ask>, config: &Config) -> Result<Vec<Batch>, Error> {
    let (choices, most) = (asks.iter().map(Ask::choices).fold(0, usize::saturating_add), limits::CHOICES);
    require!(
        choices <= most,
        "n",
        "the request has {choices} choices (n times the number of prompts), and the limit is {most}"
    );
    let mut totals = Totals::default();
    asks.into_iter().map(|ask| ask.into_batch(&mut totals, config)).collect()
}

/// The error for more than [`limits::REPLY_ENTRIES`].
pub fn reply_too_large() -> Error {
    let message = format!(
        "a reply can hold {} tokens and top log-probabilities together; stream it from an OpenAI route or gRPC, or ask for fewer",
        limits::REPLY_ENTRIES
    );
    Error { code: "reply_too_large", ..Error::invalid("stream", message) }
}

impl Ask {
    fn choices(&self) -> usize {
        self.inputs.len().saturating_mul(self.n.unwrap_or(1))
    }

    fn into_batch(mut self, totals: &mut Totals, config: &Config) -> Result<Batch, Error> {
        self.check(config.language.vocabulary())?;
        let stop = Arc::new(StopStrings::new(std::mem::take(&mut self.stop)));
        if !self.ignore_eos {
            self.stop_token_ids.extend(config.language.end_tokens());
        }
        let mut batch = Batch { jobs: Vec::new(), grammar: None };
        for input in std::mem::take(&mut self.inputs) {
            let (generation, reading) = self.prepare(input, Arc::clone(&stop), &mut batch.grammar, config)?;
            for choice in 0..self.n.unwrap_or(1) {
                self.count(&generation, totals, config)?;
                let mut generation = generation.clone();
                let offset = if self.is_seed_drawn { batch.jobs.len() } else { choice };
                generation.sampling.seed = self.sampling.seed.wrapping_add(offset as u64);
                let (Self { priority, tenant, deadline, echo, .. }, is_open_ended) = (&self, self.max_tokens.is_none());
                let submission = Submission {
                    generation,
                    is_open_ended,
                    priority: *priority,
                    tenant: *tenant,
                    deadline: *deadline,
                    ..Submission::default()
                };
                batch.jobs.push(Job {
                    submission,
                    reading: reading.clone(),
                    echo: *echo,
                    is_first_choice: choice == 0,
                    suspect: None,
                });
            }
        }
        let can_end = batch.grammar.is_none() || !self.ignore_eos;
        require!(can_end, "ignore_eos", "ignore_eos cannot be used with tools or a format, which must be able to end");
        Ok(batch)
    }

    fn count(&self, generation: &Generation, totals: &mut Totals, config: &Config) -> Result<(), Error> {
        let (length, cap, most) =
            (u64::from(generation.length()), config.terms.borrow().max_queued_tokens, limits::REQUEST_TOKENS);
        require!(
            length <= cap,
            "prompt",
            "the prompt alone is over admission.max_queued_tokens ({cap} for this router)"
        );
        totals.tokens += length;
        require!(totals.tokens <= most, "prompt", "the choices' prompts have over {most} tokens together");
        // Only what is certain. Echoes may all come at once, and an output that may stop sooner is counted as it comes.
        let certain = if generation.stop_tokens.is_empty() { generation.max_tokens } else { self.sampling.min_tokens };
        let tokens = u32::from(self.echo) * generation.prompt_length + u32::from(self.is_held_whole) * certain;
        totals.entries += tokens as usize * (1 + self.sampling.logprobs.unwrap_or(0) as usize);
        if totals.entries > limits::REPLY_ENTRIES { Err(reply_too_large()) } else { Ok(()) }
    }

    fn check(&self, vocabulary: u32) -> Result<(), Error> {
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
        grammar: &mut Option<Wanted>,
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
            tool_names: Arc::default(),
        };
        let (param, tokens, thinking, tools) = match input {
            Input::Tokens(tokens) => ("prompt", tokens, Thinking::No, None),
            Input::Text(text) => {
                ("prompt", encode("prompt", &text, !self.omits_added_tokens, config)?, Thinking::No, None)
            }
            Input::Chat(mut chat) => {
                let Rendered { prompt, thinking, dialect } = chat.render(language)?;
                (reading.start, reading.dialect) = (Start::Fresh, dialect);
                reading.thinking = if chat.keeps_reasoning_inline { Thinking::No } else { thinking };
                let Tools { all, allowed, .. } = &chat.tools;
                reading.tool_names = if allowed.is_empty() {
                    all.iter().map(|it| it.name.clone()).collect()
                } else {
                    allowed[..].into()
                };
                ("messages", encode("messages", &prompt, false, config)?, thinking, dialect.map(|it| (chat.tools, it)))
            }
        };
        // A chat is its request's only prompt.
        if grammar.is_none() {
            *grammar = Wanted::of(self.format.take(), thinking, tools)?;
        }
        Ok((self.generation(param, tokens, config)?, reading))
    }

    fn generation(&self, param: &str, mut tokens: Vec<u32>, config: &Config) -> Result<Generation, Error> {
        require!(!tokens.is_empty(), param, "the prompt is empty");
        check_tokens(param, &tokens, config.language.vocabulary())?;
        let (prompt_length, context, min_tokens) =
            (tokens.len() as u32, config.max_context().0, self.sampling.min_tokens);
        let usual = config.language.default_max_tokens.unwrap_or(u32::MAX).max(min_tokens);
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
    let (context, fewest) = (config.max_context().0 as usize, config.language.fewest_tokens(text));
    let tokens = match text.is_empty() || fewest > context {
        true => Vec::new(),
        false => {
            config.language.encode(text, add_special_tokens, context).map_err(|error| Error::invalid(param, error))?
        }
    };
    match fewest.max(tokens.len()) {
        count if count > context => Err(too_long(param, &format!("the prompt has at least {count} tokens"), config)),
        _ => Ok(tokens),
    }
}

/// For a client that only counts tokens, so they may be longer than the context.
pub fn tokenize(inputs: Vec<Input>, add_special_tokens: bool, config: &Config) -> Result<Vec<Vec<u32>>, Error> {
    let mut room = limits::CONVERTED_TOKENS;
    let each = |input| {
        let (text, add_special_tokens) = match input {
            Input::Tokens(_) => return Err(Error::invalid("prompt", "prompt must be text")),
            Input::Text(text) => (text, add_special_tokens),
            Input::Chat(mut chat) => (chat.render(&config.language)?.prompt, false),
        };
        let tokens =
            config.language.encode(&text, add_special_tokens, room).map_err(|it| Error::invalid("prompt", it))?;
        require!(tokens.len() <= room, "prompt", "the text has more than {} tokens", limits::CONVERTED_TOKENS);
        room -= tokens.len();
        Ok(tokens)
    };
    inputs.into_iter().map(each).collect()
}

pub fn detokenize(
    param: &str,
    lists: &[Vec<u32>],
    keeps_special_tokens: bool,
    config: &Config,
) -> Result<Vec<String>, Error> {
    let (count, most, mut room) =
        (lists.iter().map(Vec::len).sum::<usize>(), limits::CONVERTED_TOKENS, limits::BODY_BYTES);
    require!(count <= most, param, "{param} has {count} tokens, and the limit is {most}");
    let each = |tokens: &Vec<u32>| {
        check_tokens(param, tokens, config.language.vocabulary())?;
        let too_long = || Error::invalid(param, format!("the text would be over {} MiB", limits::BODY_BYTES >> 20));
        config
            .language
            .decode(tokens, keeps_special_tokens, room)
            .inspect(|text| room = room.saturating_sub(text.len()))
            .ok_or_else(too_long)
    };
    lists.iter().map(each).collect()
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
