//! OpenAI's two generation routes: their own parameters, and their replies.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::Incoming;
use super::fields::Fields;
use super::json::Json;
use super::params;
use super::reply::{Form, Reply};
use crate::ask::Ask;
use crate::chat::{CallPart, Parts};
use crate::completion::Usage;
use crate::error::{Error, require};
use crate::front::Front;
use crate::reader::{Ending, Piece, Placed};

/// OpenAI's default for `/v1/completions`.
const DEFAULT_MAX_TOKENS: u32 = 16;
const IMMATERIAL: [&str; 12] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
    "keep_alive",
    "request_id",
];
const NEUTRAL: [(&str, &[&str]); 17] = [
    ("best_of", &["1"]),
    ("suffix", &["\"\""]),
    ("functions", &["[]"]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("modalities", &["[\"text\"]"]),
    ("verbosity", &["\"medium\""]),
    ("echo", &["false"]),
    ("add_generation_prompt", &["true"]),
    ("no_stop_trim", &["false"]),
    ("include_stop_str_in_output", &["false"]),
    ("stream_reasoning", &["true"]),
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1", "1.0"]),
    ("repeat_penalty", &["1", "1.0"]),
    ("return_hidden_states", &["false"]),
    ("spaces_between_special_tokens", &["true"]),
    ("lora_path", &["\"\""]),
];

pub struct OpenAi {
    front: Arc<Front>,
    id: String,
    created: i64,
    is_chat: bool,
    n: usize,
    streams: bool,
    includes_usage: bool,
    continuous_usage: bool,
    logprobs: bool,
    returns_token_ids: bool,
    /// Whether each choice has had an event.
    opened: Vec<bool>,
}

pub fn read(
    Incoming { front, call, headers }: &Incoming,
    mut fields: Fields,
    is_chat: bool,
) -> Result<(Vec<Ask>, Reply), Error> {
    let rest = &mut fields;
    params::check_model(rest.take::<String>("model")?.as_deref(), &front.config)?;
    let mut ask = params::generation(rest, &front.config)?;
    params::scheduling(std::slice::from_mut(&mut ask), rest, headers)?;
    let limit = rest.take_limit("max_completion_tokens")?.or(rest.take_limit("max_tokens")?);
    if is_chat {
        ask.max_tokens = limit.flatten();
        ask.inputs = vec![params::chat(rest)?];
        require!(
            rest.take("add_special_tokens")? != Some(true),
            "add_special_tokens",
            "a chat has its template's special tokens and no others"
        );
        let (wanted, top) = (rest.take("logprobs")?.unwrap_or(false), rest.take("top_logprobs")?.unwrap_or(0));
        require!(wanted || top == 0, "top_logprobs", "top_logprobs needs logprobs to be true");
        ask.sampling.logprobs = wanted.then_some(top);
    } else {
        ask.inputs = params::prompts(rest, "prompt")?.0;
        ask.max_tokens = limit.unwrap_or(Some(DEFAULT_MAX_TOKENS.max(ask.sampling.min_tokens)));
        ask.omits_added_tokens = rest.take("add_special_tokens")? == Some(false);
        ask.sampling.logprobs = rest.take("logprobs")?;
        ask.echo = rest.take("echo")?.unwrap_or(false);
    }
    rest.take("rid")?.map(|id| call.rename("rid", id)).transpose()?;
    let (streams, mut options) = (rest.take("stream")?.unwrap_or(false), rest.take_object("stream_options")?);
    let form = OpenAi {
        front: Arc::clone(front),
        id: format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, call.id()),
        created: chrono::Utc::now().timestamp(),
        is_chat,
        n: ask.n.unwrap_or(1),
        streams,
        includes_usage: options.take("include_usage")?.unwrap_or(false),
        continuous_usage: options.take("continuous_usage_stats")?.unwrap_or(false),
        logprobs: ask.sampling.logprobs.is_some(),
        returns_token_ids: rest.take("return_token_ids")?.unwrap_or(false),
        opened: Vec::new(),
    };
    options.finish(&["include_obfuscation"], &[])?;
    fields.finish(&IMMATERIAL, &NEUTRAL)?;
    call.name_reply(form.id.clone());
    Ok((vec![ask], Reply { streams, form: Box::new(form) }))
}

impl Form for OpenAi {
    fn whole(&self, choices: Vec<Piece>, usages: &[Usage]) -> String {
        self.reply(choices.iter().enumerate().map(|(index, piece)| self.choice(index, piece, true)), Some(usages))
    }

    fn event(&mut self, index: usize, piece: Piece, usages: &[Usage]) -> String {
        self.opened.resize(usages.len(), false);
        let opens = !std::mem::replace(&mut self.opened[index], true);
        self.reply([self.choice(index, &piece, opens)].into_iter(), self.continuous_usage.then_some(usages))
    }

    fn last_event(&self, usages: &[Usage]) -> Option<String> {
        self.includes_usage.then(|| self.reply(std::iter::empty(), Some(usages)))
    }
}

impl OpenAi {
    fn reply<'a>(&self, choices: impl Iterator<Item = Json<'a>> + 'a, usages: Option<&[Usage]>) -> String {
        let object = match (self.is_chat, self.streams) {
            (false, _) => "text_completion",
            (true, false) => "chat.completion",
            (true, true) => "chat.completion.chunk",
        };
        let model = &self.front.config.model_name;
        let head = json!({"id": self.id, "object": object, "created": self.created, "model": model});
        let mut reply = Json::from(head).with("choices", Json::list(choices));
        if usages.is_some() || self.includes_usage {
            reply = reply.with("usage", Value::from(usages.map(|usages| self.usage(usages))));
        }
        reply.into_text()
    }

    /// A prompt counts once, as its first choice found it.
    fn usage(&self, usages: &[Usage]) -> Value {
        let sum = |step, of: fn(&Usage) -> u32| usages.iter().step_by(step).map(of).map(u64::from).sum::<u64>();
        let (prompt_tokens, completion_tokens) =
            (sum(self.n, |it| it.prompt_tokens), sum(1, |it| it.completion_tokens));
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self.n, |it| it.cached_tokens)},
        })
    }

    /// `opens` says that this is the choice's first piece.
    fn choice<'a>(&'a self, index: usize, piece: &'a Piece, opens: bool) -> Json<'a> {
        let mut choice = json!({"index": index});
        if self.is_chat {
            choice[if self.streams { "delta" } else { "message" }] = self.message(piece.parts.clone(), opens);
        } else {
            choice["text"] = [&*piece.echoed_text, &piece.parts.text].concat().into();
        }
        let logprobs = match (self.logprobs, self.is_chat) {
            (false, _) => Value::Null.into(),
            (true, false) => self.completion_logprobs(piece.echoed.iter().chain(&piece.tokens)),
            (true, true) => self.chat_logprobs(&piece.tokens),
        };
        let choice = Json::from(choice)
            .with("logprobs", logprobs)
            .with("finish_reason", json!(piece.ending.as_ref().map(Ending::name)));
        let ids = Json::list(piece.tokens.iter().map(|placed| json!(placed.token.id)));
        if self.returns_token_ids { choice.with("token_ids", ids) } else { choice }
    }

    fn message(&self, Parts { text, reasoning, calls }: Parts, opens: bool) -> Value {
        let mut message = if opens { json!({"role": "assistant"}) } else { json!({}) };
        message["content"] = (!text.is_empty() || calls.is_empty()).then_some(text).into();
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        let call = |CallPart { index, id_and_name, arguments }| {
            let mut call = match id_and_name {
                Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
                None => json!({"function": {}}),
            };
            call["function"]["arguments"] = arguments.into();
            if self.streams {
                call["index"] = index.into();
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(call).collect();
        }
        message
    }

    fn completion_logprobs<'a>(&'a self, tokens: impl Iterator<Item = &'a Placed> + Clone + 'a) -> Json<'a> {
        let name = move |id| self.front.config.language.spell(id).to_name();
        // The chosen token is listed too. Where two tokens read the same, the likelier one stands.
        let top = move |Placed { token, .. }: &Placed| {
            let (chosen, mut top) = ((token.id, token.logprob?), Map::new());
            for (id, logprob) in token.top.iter().map(|top| (top.id, top.logprob)).chain([chosen]) {
                top.entry(name(id)).or_insert(logprob.into());
            }
            Some(top)
        };
        Json::from(json!({}))
            .with("tokens", Json::list(tokens.clone().map(move |placed| Value::from(name(placed.token.id)))))
            .with("token_logprobs", Json::list(tokens.clone().map(|placed| Value::from(placed.token.logprob))))
            .with("top_logprobs", Json::list(tokens.clone().map(top).map(Value::from)))
            .with("text_offset", Json::list(tokens.map(|placed| Value::from(placed.offset))))
    }

    fn chat_logprobs<'a>(&'a self, tokens: &'a [Placed]) -> Json<'a> {
        let entry = move |id, logprob| {
            let spelling = self.front.config.language.spell(id);
            json!({"token": spelling.to_text(), "logprob": logprob, "bytes": spelling.bytes})
        };
        let with_top = move |Placed { token, .. }: &Placed| {
            let mut chosen = entry(token.id, token.logprob);
            chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.id, Some(top.logprob))).collect();
            chosen
        };
        Json::from(json!({})).with("content", Json::list(tokens.iter().map(with_top)))
    }
}
