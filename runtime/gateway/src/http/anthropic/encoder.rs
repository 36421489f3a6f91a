//! The replies of the Messages API.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::chosen_model::ChosenModel;
use crate::error::Error;
use crate::http::api::{Encoder, named_event};
use crate::http::errors::anthropic_error_body;
use crate::output::{Block, Event, FinishReason, OutputChunk, Usage};

/// Clients insist on one, and only send it back.
const SIGNATURE: &str = "unsigned";

pub struct MessagesEncoder {
    model: Arc<ChosenModel>,
    id: String,
    /// A client that has not asked for it takes the first block for the answer.
    shows_thinking: bool,
    asks_for_caching: bool,
    has_started: bool,
    blocks_ended: usize,
    finish_reason: Option<FinishReason>,
}

impl MessagesEncoder {
    pub fn new(model: Arc<ChosenModel>, id: String, shows_thinking: bool, asks_for_caching: bool) -> Self {
        Self { model, id, shows_thinking, asks_for_caching, has_started: false, blocks_ended: 0, finish_reason: None }
    }

    fn shown<'a>(&self, chunk: &'a OutputChunk) -> impl Iterator<Item = &'a Event> + use<'a> {
        let shows_thinking = self.shows_thinking;
        chunk.events.iter().filter(move |event| shows_thinking || *event.block() != Block::Reasoning)
    }

    fn message(&self, content: Vec<Value>, usage: Usage) -> Value {
        let mut message = json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model.reply_name(),
            "content": content,
            "usage": self.usage(usage),
        });
        [message["stop_reason"], message["stop_sequence"]] = self.stop();
        message
    }

    fn stop(&self) -> [Value; 2] {
        let (reason, sequence) = match &self.finish_reason {
            None => return Default::default(),
            Some(FinishReason::StopToken(_) | FinishReason::Aborted) => ("end_turn", None),
            Some(FinishReason::StopString(string)) => ("stop_sequence", Some(&**string)),
            Some(FinishReason::Length) => ("max_tokens", None),
            Some(FinishReason::ToolCalls) => ("tool_use", None),
        };
        [reason.into(), sequence.into()]
    }

    /// The three counts of input add up to the prompt.
    fn usage(&self, Usage { prompt_tokens, completion_tokens, cached_tokens, .. }: Usage) -> Value {
        let model = &self.model;
        let cacheable = prompt_tokens.saturating_sub(1) / model.page_tokens * model.page_tokens;
        let written =
            if self.asks_for_caching && model.keeps_prefixes { cacheable.saturating_sub(cached_tokens) } else { 0 };
        json!({
            "input_tokens": prompt_tokens - cached_tokens - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": completion_tokens,
        })
    }
}

/// With all that it has grown by.
fn content_block(block: &Block, text: &str) -> Value {
    match block {
        Block::Text => json!({"type": "text", "text": text}),
        Block::Reasoning => {
            json!({"type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { SIGNATURE }})
        }
        Block::ToolCall(call) => {
            // A call that was cut off has no input that a client could use.
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
        }
    }
}

impl Encoder for MessagesEncoder {
    fn whole(&mut self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String {
        self.finish_reason.clone_from(&choices[0].finish_reason);
        let mut content = Vec::new();
        let mut text = "";
        for event in self.shown(&choices[0]) {
            match event {
                Event::Start(_) => text = "",
                Event::Delta(_, all) => text = all,
                Event::End(block) => content.push(content_block(block, text)),
            }
        }
        self.message(content, usages[0]).to_string()
    }

    fn stream_chunk(&mut self, _: usize, chunk: OutputChunk, usages: &[Usage]) -> String {
        let mut events = Vec::new();
        // Only the first output tells how much of the prompt was cached.
        if !std::mem::replace(&mut self.has_started, true) {
            let message = self.message(Vec::new(), Usage { completion_tokens: 0, ..usages[0] });
            events.push(json!({"type": "message_start", "message": message}));
        }
        for event in self.shown(&chunk) {
            let index = self.blocks_ended;
            let delta = |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
            events.push(match event {
                Event::Start(block) => {
                    json!({"type": "content_block_start", "index": index, "content_block": content_block(block, "")})
                }
                Event::Delta(Block::Text, text) => delta(json!({"type": "text_delta", "text": text})),
                Event::Delta(Block::Reasoning, text) => delta(json!({"type": "thinking_delta", "thinking": text})),
                Event::Delta(Block::ToolCall(_), json) => {
                    delta(json!({"type": "input_json_delta", "partial_json": json}))
                }
                Event::End(_) => json!({"type": "content_block_stop", "index": index}),
            });
            if *event == Event::End(Block::Reasoning) {
                events.insert(events.len() - 1, delta(json!({"type": "signature_delta", "signature": SIGNATURE})));
            }
            self.blocks_ended += usize::from(matches!(event, Event::End(_)));
        }
        self.finish_reason = chunk.finish_reason;
        events.iter().map(named_event).collect()
    }

    fn stream_end(&mut self, usages: &[Usage]) -> String {
        let [reason, sequence] = self.stop();
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        named_event(&json!({"type": "message_delta", "delta": delta, "usage": self.usage(usages[0])}))
            + &named_event(&json!({"type": "message_stop"}))
    }

    fn stream_error(&mut self, error: &Error) -> String {
        named_event(&anthropic_error_body(error))
    }

    fn keep_alive(&self) -> String {
        named_event(&json!({"type": "ping"}))
    }
}
