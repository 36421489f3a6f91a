//! The replies of OpenAI's completions and chat completions.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::http::api::{Encoder, data_event};
use crate::http::errors::openai_error_body;
use crate::http::json::Json;
use crate::output::{CallDelta, FinishReason, FlatOutput, LocatedToken, OutputChunk, Usage};
use crate::server::Server;

pub struct OpenAiEncoder {
    pub server: Arc<Server>,
    pub id: String,
    pub created: i64,
    pub is_chat: bool,
    pub n: usize,
    pub streams: bool,
    pub includes_usage: bool,
    pub continuous_usage: bool,
    pub logprobs: bool,
    pub returns_token_ids: bool,
    /// Whether each choice has had an event.
    pub opened: Vec<bool>,
}

impl Encoder for OpenAiEncoder {
    fn whole(&self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String {
        self.reply(choices.iter().enumerate().map(|(index, chunk)| self.choice(index, chunk, true)), Some(usages))
    }

    fn stream_chunk(&mut self, index: usize, chunk: OutputChunk, usages: &[Usage]) -> String {
        self.opened.resize(usages.len(), false);
        let opens = !std::mem::replace(&mut self.opened[index], true);
        data_event(self.reply([self.choice(index, &chunk, opens)].into_iter(), self.continuous_usage.then_some(usages)))
    }

    fn stream_end(&mut self, usages: &[Usage]) -> String {
        let usage = self.includes_usage.then(|| data_event(self.reply(std::iter::empty(), Some(usages))));
        usage.unwrap_or_default() + &data_event("[DONE]")
    }

    fn stream_error(&mut self, error: &Error) -> String {
        data_event(openai_error_body(error))
    }
}

impl OpenAiEncoder {
    fn reply<'a>(&self, choices: impl Iterator<Item = Json<'a>> + 'a, usages: Option<&[Usage]>) -> String {
        let object = match (self.is_chat, self.streams) {
            (false, _) => "text_completion",
            (true, false) => "chat.completion",
            (true, true) => "chat.completion.chunk",
        };
        let model = &self.server.config.model_name;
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
            choice["text"] = [&*chunk.echoed_text, &output.text].concat().into();
        }
        let logprobs = match (self.logprobs, self.is_chat) {
            (false, _) => Value::Null.into(),
            (true, false) => self.completion_logprobs(chunk.echoed.iter().chain(&chunk.tokens)),
            (true, true) => self.chat_logprobs(&chunk.tokens),
        };
        let choice = Json::from(choice)
            .with("logprobs", logprobs)
            .with("finish_reason", json!(chunk.finish_reason.as_ref().map(FinishReason::name)));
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

    fn completion_logprobs<'a>(&'a self, tokens: impl Iterator<Item = &'a LocatedToken> + Clone + 'a) -> Json<'a> {
        let name = move |id| self.server.config.language.spell(id).to_name();
        // The chosen token is listed too. Where two tokens read the same, the likelier one stands.
        let top = move |LocatedToken { token, .. }: &LocatedToken| {
            let chosen = (token.id, token.logprob?);
            let mut top = Map::new();
            for (id, logprob) in token.top.iter().map(|top| (top.id, top.logprob)).chain([chosen]) {
                top.entry(name(id)).or_insert(logprob.into());
            }
            Some(top)
        };
        Json::from(json!({}))
            .with("tokens", Json::list(tokens.clone().map(move |located| Value::from(name(located.token.id)))))
            .with("token_logprobs", Json::list(tokens.clone().map(|located| Value::from(located.token.logprob))))
            .with("top_logprobs", Json::list(tokens.clone().map(top).map(Value::from)))
            .with("text_offset", Json::list(tokens.map(|located| Value::from(located.offset))))
    }

    fn chat_logprobs<'a>(&'a self, tokens: &'a [LocatedToken]) -> Json<'a> {
        let entry = move |id, logprob| {
            let spelling = self.server.config.language.spell(id);
            json!({"token": spelling.to_text(), "logprob": logprob, "bytes": spelling.bytes})
        };
        let with_top = move |LocatedToken { token, .. }: &LocatedToken| {
            let mut chosen = entry(token.id, token.logprob);
            chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.id, Some(top.logprob))).collect();
            chosen
        };
        Json::from(json!({})).with("content", Json::list(tokens.iter().map(with_top)))
    }
}
