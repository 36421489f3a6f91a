//! The replies of the Responses API. Each block of the answer is one item.

use std::sync::Arc;

use bulkhead_core::Tenant;
use serde_json::{Value, json};

use super::stored::item_id;
use super::tools::{INPUT, ToolKind, Toolbox};
use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind};
use crate::http::api::{Encoder, named_event};
use crate::http::openai::token_logprobs;
use crate::output::{Block, Event, FinishReason, OutputChunk, Usage};
use crate::response_store::StoredResponse;
use crate::server::Server;

pub struct ResponsesEncoder {
    server: Arc<Server>,
    model: Arc<ChosenModel>,
    /// Its fields that never change.
    response: Value,
    toolbox: Toolbox,
    top_logprobs: Option<u32>,
    /// Its owner and its input, if it is to be stored.
    to_store: Option<(Tenant, Vec<Arc<str>>)>,
    output: Vec<Value>,
    /// Of the open item.
    text: String,
    logprobs: Vec<Value>,
    is_cut_off: bool,
    /// `None` unless it is streamed.
    events: Option<String>,
    sequence_number: u64,
}

impl ResponsesEncoder {
    pub fn new(
        server: Arc<Server>,
        model: Arc<ChosenModel>,
        response: Value,
        toolbox: Toolbox,
        top_logprobs: Option<u32>,
        to_store: Option<(Tenant, Vec<Arc<str>>)>,
    ) -> Self {
        Self {
            server,
            model,
            response,
            toolbox,
            top_logprobs,
            to_store,
            output: Vec::new(),
            text: String::new(),
            logprobs: Vec::new(),
            is_cut_off: false,
            events: None,
            sequence_number: 0,
        }
    }

    fn emit(&mut self, kind: &str, fields: Value) {
        let (Some(events), Value::Object(fields)) = (&mut self.events, fields) else { return };
        let mut event = json!({"type": format!("response.{kind}"), "sequence_number": self.sequence_number});
        fields.into_iter().for_each(|(name, value)| event[name] = value);
        self.sequence_number += 1;
        *events += &named_event(&event);
    }

    /// An event about the content of the open item.
    fn emit_within(&mut self, block: &Block, kind: &str, mut fields: Value) {
        fields["item_id"] = self.item_id(block).into();
        fields["output_index"] = self.output.len().into();
        if !matches!(block, Block::ToolCall(_)) {
            fields["content_index"] = 0.into();
        }
        self.emit(kind, fields);
    }

    fn take_events(&mut self) -> String {
        self.events.replace(String::new()).unwrap_or_default()
    }

    fn tool_kind(&self, block: &Block) -> Option<ToolKind> {
        if let Block::ToolCall(call) = block { Some(self.toolbox.origin(&call.name).kind) } else { None }
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match (block, self.tool_kind(block)) {
            (Block::Text, _) => "msg",
            (Block::Reasoning, _) => "rs",
            (_, Some(ToolKind::Custom)) => "ctc",
            (Block::ToolCall(_), _) => "fc",
        };
        item_id(prefix, self.response["id"].as_str().unwrap_or_default(), self.output.len())
    }

    fn part(&self, block: &Block) -> Value {
        match block {
            Block::Reasoning => json!({"type": "reasoning_text", "text": self.text}),
            _ => json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}),
        }
    }

    /// The open item, as far as it has come.
    fn item(&self, block: &Block, status: &str) -> Value {
        let content = Vec::from_iter((!self.text.is_empty()).then(|| self.part(block)));
        let mut item = match block {
            Block::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Block::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Block::ToolCall(call) => {
                let origin = self.toolbox.origin(&call.name);
                let parsed = || serde_json::from_str(&self.text).unwrap_or(json!({}));
                let mut item = match origin.kind {
                    ToolKind::Function => json!({"type": "function_call", "name": origin.name, "arguments": self.text}),
                    ToolKind::Custom => {
                        json!({"type": "custom_tool_call", "name": origin.name, "input": parsed()[INPUT].as_str().unwrap_or_default()})
                    }
                    ToolKind::Search => {
                        json!({"type": "tool_search_call", "execution": "client", "arguments": parsed()})
                    }
                };
                item["call_id"] = call.id.clone().into();
                origin.namespace.iter().for_each(|namespace| item["namespace"] = namespace.clone().into());
                item
            }
        };
        item["id"] = self.item_id(block).into();
        item["status"] = status.into();
        item
    }

    fn start_item(&mut self, block: &Block) {
        self.emit(
            "output_item.added",
            json!({"output_index": self.output.len(), "item": self.item(block, "in_progress")}),
        );
        if self.tool_kind(block).is_none() {
            self.emit_within(block, "content_part.added", json!({"part": self.part(block)}));
        }
    }

    fn grow_item(&mut self, block: &Block, delta: &str, logprobs: &mut Vec<Value>) {
        self.text += delta;
        match (block, self.tool_kind(block)) {
            (Block::Text, _) => {
                self.emit_within(block, "output_text.delta", json!({"delta": delta, "logprobs": logprobs}));
                self.logprobs.append(logprobs);
            }
            (Block::Reasoning, _) => self.emit_within(block, "reasoning_text.delta", json!({"delta": delta})),
            (_, Some(ToolKind::Function)) => {
                self.emit_within(block, "function_call_arguments.delta", json!({"delta": delta}))
            }
            (Block::ToolCall(_), _) => {}
        }
    }

    fn end_item(&mut self, block: &Block, status: &str) {
        let item = self.item(block, status);
        match (block, self.tool_kind(block)) {
            (Block::Text, _) => {
                self.emit_within(block, "output_text.done", json!({"text": self.text, "logprobs": self.logprobs}))
            }
            (Block::Reasoning, _) => self.emit_within(block, "reasoning_text.done", json!({"text": self.text})),
            (_, Some(ToolKind::Function)) => {
                self.emit_within(
                    block,
                    "function_call_arguments.done",
                    json!({"name": item["name"], "arguments": self.text}),
                );
            }
            (_, Some(ToolKind::Custom)) => {
                self.emit_within(block, "custom_tool_call_input.delta", json!({"delta": item["input"]}));
                self.emit_within(block, "custom_tool_call_input.done", json!({"input": item["input"]}));
            }
            (Block::ToolCall(_), _) => {}
        }
        if self.tool_kind(block).is_none() {
            self.emit_within(block, "content_part.done", json!({"part": self.part(block)}));
        }
        self.emit("output_item.done", json!({"output_index": self.output.len(), "item": item}));
        self.output.push(item);
        self.text.clear();
        self.logprobs.clear();
    }

    fn take_chunk(&mut self, chunk: &OutputChunk) {
        self.is_cut_off = chunk.finish_reason == Some(FinishReason::Length);
        let entry = |token, top| token_logprobs(&self.model.language, token, top as usize);
        let in_text = chunk.tokens.iter().filter(|token| token.is_in_text);
        let mut logprobs = Vec::from_iter(in_text.filter_map(|token| Some(entry(token, self.top_logprobs?))));
        let mut events = chunk.events.iter().peekable();
        while let Some(event) = events.next() {
            match event {
                Event::Start(block) => self.start_item(block),
                Event::Delta(block, delta) => self.grow_item(block, delta, &mut logprobs),
                Event::End(block) => self.end_item(
                    block,
                    if self.is_cut_off && events.peek().is_none() { "incomplete" } else { "completed" },
                ),
            }
        }
    }

    fn snapshot(&self, status: &str, usage: Option<Usage>) -> Value {
        let mut response = self.response.clone();
        response["status"] = status.into();
        response["output"] = self.output.clone().into();
        response["error"] = Value::Null;
        response["incomplete_details"] =
            (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})).into();
        response["usage"] = Value::from(usage.map(|usage| {
            json!({
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            })
        }));
        response
    }

    /// It is stored before the client hears of its end, so that the next request finds it.
    fn finish(&mut self, usage: Usage) -> Value {
        let response = self.snapshot(if self.is_cut_off { "incomplete" } else { "completed" }, Some(usage));
        if let Some((tenant, input)) = self.to_store.take() {
            let output = self.output.iter().map(|item| item.to_string().into()).collect();
            let id = response["id"].as_str().unwrap_or_default().into();
            self.server.responses.insert(tenant, id, StoredResponse { response: response.to_string(), input, output });
        }
        response
    }
}

impl Encoder for ResponsesEncoder {
    fn whole(&mut self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String {
        self.take_chunk(&choices[0]);
        self.finish(usages[0]).to_string()
    }

    fn stream_start(&mut self) -> String {
        self.events = Some(String::new());
        for kind in ["created", "in_progress"] {
            self.emit(kind, json!({"response": self.snapshot("in_progress", None)}));
        }
        self.take_events()
    }

    fn stream_chunk(&mut self, _: usize, chunk: OutputChunk, _: &[Usage]) -> String {
        self.take_chunk(&chunk);
        self.take_events()
    }

    fn stream_end(&mut self, usages: &[Usage]) -> String {
        let response = self.finish(usages[0]);
        self.emit(if self.is_cut_off { "incomplete" } else { "completed" }, json!({"response": response}));
        self.take_events()
    }

    fn stream_error(&mut self, error: &Error) -> String {
        let mut response = self.snapshot("failed", None);
        let code = if error.kind == Kind::Invalid { "invalid_prompt" } else { "server_error" };
        response["error"] = json!({"code": code, "message": error.message});
        self.emit("failed", json!({"response": response}));
        self.take_events()
    }

    fn repeats_output(&self) -> bool {
        true
    }
}
