//! The replies of OpenAI's completions and chat completions.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::chosen_model::ChosenModel;
use crate::error::Error;
use crate::http::api::{Encoder, data_event};
use crate::http::errors::openai_error_body;
use crate::http::json::Json;
use crate::language::Language;
use crate::output::{CallDelta, FinishReason, FlatOutput, LocatedToken, OutputChunk, Usage};

pub struct OpenAiEncoder {
    pub model: Arc<ChosenModel>,
    pub id: String,
    pub created: i64,
    pub is_chat: bool,
    pub n: usize,
    pub streams: bool,
    pub includes_usage: bool,
    pub continuous_usage: bool,
    /// How many of the likeliest tokens are listed beside each of the output's, and each of the prompt's.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub echoes: bool,
    pub returns_token_ids: bool,
    /// Whether each choice has had an event.
    pub opened: Vec<bool>,
}

impl Encoder for OpenAiEncoder {
    fn whole(&mut self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String {
        let each = choices.iter().enumerate().map(|(index, chunk)| self.choice(index, chunk, true));
        let reply = self.reply(each, Some(usages));
        if self.is_chat { self.with_prompt_logprobs(reply, &choices[0]) } else { reply }.into_text()
    }

    fn stream_chunk(&mut self, index: usize, chunk: OutputChunk, usages: &[Usage]) -> String {
        self.opened.resize(usages.len(), false);
        let opens = !std::mem::replace(&mut self.opened[index], true);
        let reply =
            self.reply([self.choice(index, &chunk, opens)].into_iter(), self.continuous_usage.then_some(usages));
        data_event(reply.into_text())
    }

    fn stream_end(&mut self, usages: &[Usage]) -> String {
        let usage = self.includes_usage.then(|| data_event(self.reply(std::iter::empty(), Some(usages)).into_text()));
        usage.unwrap_or_default() + &data_event("[DONE]")
    }

    fn stream_error(&mut self, error: &Error) -> String {
        data_event(openai_error_body(error))
    }
}

impl OpenAiEncoder {
    fn reply<'a>(&self, choices: impl Iterator<Item = Json<'a>> + 'a, usages: Option<&[Usage]>) -> Json<'a> {
        let object = match (self.is_chat, self.streams) {
            (false, _) => "text_completion",
            (true, false) => "chat.completion",
            (true, true) => "chat.completion.chunk",
        };
        let (model, version) = (self.model.reply_name(), self.model.version());
        let head = json!({"id": self.id, "object": object, "created": self.created, "model": model, "system_fingerprint": version});
        let mut reply = Json::from(head).with("choices", Json::list(choices));
        if usages.is_some() || self.includes_usage {
            reply = reply.with("usage", Value::from(usages.map(|usages| self.usage(usages))));
        }
        reply
    }

    /// A prompt counts once, as its first choice found it.
    fn usage(&self, usages: &[Usage]) -> Value {
        let sum = |step, of: fn(&Usage) -> u32| usages.iter().step_by(step).map(of).map(u64::from).sum::<u64>();
        let prompt_tokens = sum(self.n, |it| it.prompt_tokens);
        let completion_tokens = sum(1, |it| it.completion_tokens);
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self.n, |it| it.cached_tokens)},
        })
    }

    /// `opens` says that this is the choice's first chunk.
    fn choice<'a>(&'a self, index: usize, chunk: &'a OutputChunk, opens: bool) -> Json<'a> {
        let mut choice = json!({"index": index});
        let output = FlatOutput::of(&chunk.events);
        if self.is_chat {
            choice[if self.streams { "delta" } else { "message" }] = self.message(output, opens);
        } else {
            choice["text"] = [if self.echoes { &*chunk.echoed_text } else { "" }, &output.text].concat().into();
        }
        let echoed = if self.echoes { &chunk.echoed[..] } else { &[] };
        let skipped = if self.echoes { 0 } else { chunk.echoed_text.chars().count() };
        let logprobs = match (self.logprobs, self.is_chat) {
            (None, _) => Value::Null.into(),
            (Some(top), false) => self.completion_logprobs(echoed.iter().chain(&chunk.tokens), top, skipped),
            (Some(top), true) => {
                let entry = move |located| token_logprobs(&self.model.language, located, top);
                Json::from(json!({})).with("content", Json::list(chunk.tokens.iter().map(entry)))
            }
        };
        let choice = Json::from(choice)
            .with("logprobs", logprobs)
            .with("finish_reason", json!(chunk.finish_reason.as_ref().map(FinishReason::name)));
        let choice = if self.is_chat { choice } else { self.with_prompt_logprobs(choice, chunk) };
        let ids = Json::list(chunk.tokens.iter().map(|located| json!(located.token.id)));
        if self.returns_token_ids { choice.with("token_ids", ids) } else { choice }
    }

    fn message(&self, FlatOutput { text, reasoning, calls }: FlatOutput, opens: bool) -> Value {
        let mut message = if opens { json!({"role": "assistant"}) } else { json!({}) };
        message["content"] = (!text.is_empty() || calls.is_empty()).then_some(text).into();
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        let call = |CallDelta { header, is_new, arguments }| {
            let mut call = match is_new {
                true => json!({"id": header.id, "type": "function", "function": {"name": header.name}}),
                false => json!({"function": {}}),
            };
            call["function"]["arguments"] = arguments.into();
            if self.streams {
                call["index"] = header.index.into();
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(call).collect();
        }
        message
    }

    /// `skipped` is the characters that come before the text that the client gets.
    fn completion_logprobs<'a>(
        &'a self,
        tokens: impl Iterator<Item = &'a LocatedToken> + Clone + 'a,
        count: usize,
        skipped: usize,
    ) -> Json<'a> {
        let name = move |id| self.model.language.spell(id).to_name();
        // The chosen token is listed too. Where two tokens read the same, the likelier one stands.
        let top = move |LocatedToken { token, .. }: &LocatedToken| {
            let chosen = (token.id, token.logprob?);
            let mut top = Map::new();
            for (id, logprob) in token.top.iter().take(count).map(|top| (top.id, top.logprob)).chain([chosen]) {
                top.entry(name(id)).or_insert(logprob.into());
            }
            Some(top)
        };
        Json::from(json!({}))
            .with("tokens", Json::list(tokens.clone().map(move |located| Value::from(name(located.token.id)))))
            .with("token_logprobs", Json::list(tokens.clone().map(|located| Value::from(located.token.logprob))))
            .with("top_logprobs", Json::list(tokens.clone().map(top).map(Value::from)))
            .with("text_offset", Json::list(tokens.map(move |located| Value::from(located.offset - skipped))))
    }

    /// In vLLM's form. The rank of a token that is not among the likeliest is not known.
    fn with_prompt_logprobs<'a>(&'a self, object: Json<'a>, chunk: &'a OutputChunk) -> Json<'a> {
        let Some(count) = self.prompt_logprobs else { return object };
        let position = move |LocatedToken { token, .. }: &LocatedToken| {
            let entry = |(id, logprob): (u32, f32)| {
                let rank = token.top.iter().position(|top| top.id == id).map(|index| index + 1);
                let text = self.model.language.spell(id).to_text();
                (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": text}))
            };
            let top = token.top.iter().take(count).map(|top| (top.id, top.logprob));
            Some(Map::from_iter([(token.id, token.logprob?)].into_iter().chain(top).map(entry)))
        };
        object.with("prompt_logprobs", Json::list(chunk.echoed.iter().map(position).map(Value::from)))
    }
}

/// One token, as chat completions and responses list it.
pub fn token_logprobs(language: &Language, LocatedToken { token, .. }: &LocatedToken, count: usize) -> Value {
    let entry = |id, logprob| {
        let spelling = language.spell(id);
        json!({"token": spelling.to_text(), "logprob": logprob, "bytes": spelling.bytes})
    };
    let mut chosen = entry(token.id, token.logprob);
    chosen["top_logprobs"] = token.top.iter().take(count).map(|top| entry(top.id, Some(top.logprob))).collect();
    chosen
}
