//! Checks and tokenizes a request, and makes each of its choices ready for the router. Nothing unchecked reaches a
//! rank.

use std::sync::Arc;

use bulkhead_core::router::Submission;
use bulkhead_core::{BadWord, Generation, Image};

use crate::checks::check_tokens;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::grammar::{GrammarSpec, Source};
use crate::limits;
use crate::output::{CallableTools, DecodeOptions, ParseOptions};
use crate::pooling::wrong_route;
use crate::prompt::Prompt;
use crate::request::{GenerateRequest, Input, Truncation};
use crate::text::{Start, StopStrings};

/// One choice of a request, ready for the router.
pub struct PreparedChoice {
    pub submission: Submission,
    pub options: DecodeOptions,
    pub echo: bool,
    /// The others share its prompt, which counts once.
    pub is_first_choice: bool,
    /// Those of its prompt, and any resumed ones, that its tenant's usage and quota get.
    pub counted_tokens: u32,
    /// A router has counted its request already.
    pub is_resumed: bool,
    /// What an error names if its grammar fails.
    pub suspect: Option<Source>,
}

/// Choices that lack only their grammar, which is the same for all.
pub struct PreparedRequest {
    pub choices: Vec<PreparedChoice>,
    pub grammar: Option<GrammarSpec>,
}

/// What an HTTP request's parts have come to so far.
#[derive(Default)]
struct Totals {
    tokens: u64,
    entries: usize,
    pixels: u64,
}

/// It tokenizes, so it may take a long time.
pub fn prepare(requests: Vec<GenerateRequest>, model: &ChosenModel) -> Result<Vec<PreparedRequest>, Error> {
    if model.language.pooling().is_some() {
        return Err(wrong_route(model));
    }
    let choices = requests.iter().map(GenerateRequest::choices).fold(0, usize::saturating_add);
    let most = limits::CHOICES;
    require!(
        choices <= most,
        "n",
        "the request has {choices} choices (n times the number of prompts), and the limit is {most}"
    );
    let mut totals = Totals::default();
    requests.into_iter().map(|request| request.into_choices(&mut totals, model)).collect()
}

/// The error for more than [`limits::REPLY_ENTRIES`].
pub fn reply_too_large() -> Error {
    let message = format!(
        "a reply can hold {} tokens and top log-probabilities together; stream it from an OpenAI route or gRPC, or ask for fewer",
        limits::REPLY_ENTRIES
    );
    Error { code: "reply_too_large", ..Error::invalid("stream", message) }
}

impl GenerateRequest {
    fn into_choices(mut self, totals: &mut Totals, model: &ChosenModel) -> Result<PreparedRequest, Error> {
        self.check(model.language.vocabulary())?;
        let stop = Arc::new(StopStrings::new(std::mem::take(&mut self.stop)));
        if !self.ignore_eos {
            self.stop_token_ids.extend(model.language.end_tokens());
        }
        self.sampling.bad_words = encode_bad_words(&self.bad_words, model)?;
        let mut prepared = PreparedRequest { choices: Vec::new(), grammar: None };
        for input in std::mem::take(&mut self.inputs) {
            let (generation, options) = self.prepare_input(input, Arc::clone(&stop), &mut prepared.grammar, model)?;
            for choice in 0..self.n.unwrap_or(1) {
                self.count(&generation, totals, model)?;
                let mut generation = generation.clone();
                let offset = if self.is_seed_random { prepared.choices.len() } else { choice };
                generation.sampling.seed = self.sampling.seed.wrapping_add(offset as u64);
                let counted_tokens = if choice == 0 { generation.length() } else { 0 };
                let is_open_ended = self.max_tokens.is_none() || self.is_max_tokens_a_ceiling;
                prepared.choices.push(PreparedChoice {
                    submission: Submission { is_open_ended, ..model.submission(generation, &self)? },
                    counted_tokens,
                    is_resumed: false,
                    options: options.clone(),
                    echo: self.echo,
                    is_first_choice: choice == 0,
                    suspect: None,
                });
            }
        }
        let can_end = prepared.grammar.is_none() || !self.ignore_eos;
        require!(can_end, "ignore_eos", "ignore_eos cannot be used with tools or a format, which must be able to end");
        Ok(prepared)
    }

    fn count(&self, generation: &Generation, totals: &mut Totals, model: &ChosenModel) -> Result<(), Error> {
        let length = u64::from(generation.length());
        let cap = model.max_queued_tokens;
        let most = limits::REQUEST_TOKENS;
        require!(
            length <= cap,
            "prompt",
            "the prompt alone is over admission.max_queued_tokens ({cap} for this router)"
        );
        totals.tokens += length;
        require!(totals.tokens <= most, "prompt", "the choices' prompts have over {most} tokens together");
        totals.pixels += generation.images.iter().map(|image| u64::from(image.width * image.height)).sum::<u64>();
        let most = limits::RESIZED_PIXELS;
        require!(totals.pixels <= most, "n", "the choices' images have over {most} pixels together; ask for fewer");
        // Only what is certain. Echoes may all come at once, and an output that may stop sooner is counted as it comes.
        let certain = if generation.stop_tokens.is_empty() { generation.max_tokens } else { self.sampling.min_tokens };
        let tokens = u32::from(self.echo) * generation.prompt_length + u32::from(self.is_held_whole) * certain;
        totals.entries += tokens as usize * (1 + self.sampling.logprobs.unwrap_or(0) as usize);
        if totals.entries > limits::REPLY_ENTRIES { Err(reply_too_large()) } else { Ok(()) }
    }

    fn prepare_input(
        &mut self,
        input: Input,
        stop: Arc<StopStrings>,
        grammar: &mut Option<GrammarSpec>,
        model: &ChosenModel,
    ) -> Result<(Generation, DecodeOptions), Error> {
        let language = &model.language;
        let mut options = DecodeOptions {
            start: Start::Continued,
            stop,
            stop_tokens: self.stop_token_ids.clone(),
            min_tokens: self.sampling.min_tokens,
            keeps_special_tokens: self.keeps_special_tokens,
            keeps_stop: self.keeps_stop,
            parse: ParseOptions::default(),
        };
        let mut tools = None;
        let mut images = Vec::new();
        let mut answer_so_far = String::new();
        let (param, mut tokens) = match input {
            Input::Tokens(tokens) => ("prompt", tokens),
            Input::Text(text) => ("prompt", self.encode("prompt", &text, !self.omits_added_tokens, model)?),
            Input::Chat(mut chat) => {
                let format = language.chat()?;
                let Prompt { text, thinking, begun, placeholders } =
                    format.render(&mut chat, language.images.as_ref().ok())?;
                tools = Some(chat.tools).filter(|tools| !tools.offered().is_empty());
                tools.iter().try_for_each(|_| format.require_parsable_calls())?;
                let callable = tools.as_ref().map(|tools| {
                    Arc::new(CallableTools::new(tools.callable().map(|tool| (&*tool.name, tool.parameters.as_ref()))))
                });
                options.start = Start::Fresh;
                options.parse = ParseOptions {
                    markup: format.markup(),
                    thinking,
                    keeps_reasoning_inline: chat.keeps_reasoning_inline,
                    tools: callable,
                };
                answer_so_far = begun;
                let mut tokens = self.encode("messages", &text, false, model)?;
                images = language.place_images(&mut tokens, &placeholders, &chat.images.decoded)?;
                ("messages", tokens)
            }
        };
        let kept = match self.truncation {
            None => u32::MAX,
            Some(Truncation::To(kept)) => kept,
            Some(Truncation::ToFit) => model.max_context.saturating_sub(self.max_tokens.unwrap_or(1)).max(1),
        };
        keep_last(kept, &mut tokens, &mut images);
        // A chat is its request's only prompt.
        if grammar.is_none() {
            let ParseOptions { markup, thinking, .. } = options.parse;
            *grammar = GrammarSpec::of(self.format.take(), markup, thinking, &answer_so_far, tools.as_ref())?;
        }
        Ok((Generation { images, ..self.generation(param, tokens, model)? }, options))
    }

    fn generation(&self, param: &str, mut tokens: Vec<u32>, model: &ChosenModel) -> Result<Generation, Error> {
        require!(!tokens.is_empty(), param, "the prompt is empty");
        check_tokens(param, &tokens, model.language.vocabulary())?;
        let prompt_length = tokens.len() as u32;
        let context = model.max_context;
        let min_tokens = self.sampling.min_tokens;
        let usual = model.language.default_max_tokens.unwrap_or(u32::MAX).max(min_tokens);
        let room = context.saturating_sub(prompt_length).max(1);
        let max_tokens = match self.max_tokens {
            Some(ceiling) if self.is_max_tokens_a_ceiling => ceiling.min(room),
            given => given.unwrap_or(room.min(usual).max(1)),
        };
        if prompt_length.saturating_add(max_tokens) > context {
            let what = format!("the prompt has {prompt_length} tokens and the output needs {max_tokens}");
            return Err(model.too_long(param, &what));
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
            ..Generation::default()
        })
    }

    fn encode(
        &self,
        param: &str,
        text: &str,
        add_special_tokens: bool,
        model: &ChosenModel,
    ) -> Result<Vec<u32>, Error> {
        let most = if self.truncation.is_some() { limits::CONVERTED_TOKENS } else { model.max_context as usize };
        let fewest = model.language.fewest_tokens(text);
        let tokens = match text.is_empty() || fewest > most {
            true => Vec::new(),
            false => model.language.encode(text, add_special_tokens, most).map_err(|it| Error::invalid(param, it))?,
        };
        match fewest.max(tokens.len()) {
            count if count > most => Err(model.too_long(param, &format!("the prompt has at least {count} tokens"))),
            _ => Ok(tokens),
        }
    }
}

/// An image that would be cut is left out whole.
fn keep_last(kept: u32, tokens: &mut Vec<u32>, images: &mut Vec<Image>) {
    let least = (tokens.len() as u32).saturating_sub(kept);
    let dropped = images.extract_if(.., |image| image.positions.start < least);
    let cut = dropped.fold(least, |cut, image| cut.max(image.positions.end));
    tokens.drain(..cut as usize);
    images.iter_mut().for_each(|Image { positions, .. }| *positions = positions.start - cut..positions.end - cut);
}

/// Each as it is written at the start of a text, and after a space.
fn encode_bad_words(words: &[String], model: &ChosenModel) -> Result<Vec<BadWord>, Error> {
    const PARAM: &str = "bad_words";
    let mut all = Vec::new();
    for word in words.iter().map(|word| word.trim_start()) {
        require!(!word.is_empty(), PARAM, "{PARAM} has an empty word");
        for text in [word, &format!(" {word}")] {
            let tokens = model.language.encode(text, false, usize::MAX).map_err(|it| Error::invalid(PARAM, it))?;
            check_tokens(PARAM, &tokens, model.language.vocabulary())?;
            all.push(BadWord { tokens });
        }
    }
    Ok(all)
}
