//! What an HTTP API for generation consists of: a decoder of its requests, and an encoder of its replies.

use std::sync::Arc;

use axum::http::HeaderMap;
use serde_json::Value;

use super::fields::Fields;
use crate::chosen_model::ChosenModel;
use crate::error::Error;
use crate::output::{OutputChunk, Usage};
use crate::request::GenerateRequest;
use crate::server::Server;
use crate::trace::RequestTrace;

#[derive(Clone, Copy)]
pub struct Api {
    /// One of the names of OpenTelemetry's GenAI conventions.
    pub operation: &'static str,
    pub decode: fn(&Context, Fields) -> Result<Decoded, Error>,
    /// The body of an error that comes before a reply has begun.
    pub error_body: fn(&Error) -> Value,
}

pub struct Context {
    pub server: Arc<Server>,
    pub trace: Arc<RequestTrace>,
    pub headers: HeaderMap,
    pub model: Arc<ChosenModel>,
}

pub struct Decoded {
    /// There are several where prompts have parameters of their own. Their choices are numbered in order.
    pub requests: Vec<GenerateRequest>,
    pub streams: bool,
    pub encoder: Box<dyn Encoder>,
    /// The types of the tools that were offered, and that only their maker's servers could run.
    pub ignored_tools: Vec<String>,
}

impl Decoded {
    /// Whether all the output is kept until the end.
    pub fn is_held_whole(&self) -> bool {
        !self.streams || self.encoder.repeats_output()
    }
}

/// `usages` has an entry for each choice. What is for a stream is any number of whole server-sent events.
pub trait Encoder: Send {
    fn whole(&mut self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String;

    /// It is sent as soon as the request is admitted.
    fn stream_start(&mut self) -> String {
        String::new()
    }

    fn stream_chunk(&mut self, index: usize, chunk: OutputChunk, usages: &[Usage]) -> String;

    fn stream_end(&mut self, usages: &[Usage]) -> String;

    /// In place of the end, so that no client takes the stream for a whole one.
    fn stream_error(&mut self, error: &Error) -> String;

    /// For a stream that waits. Not a comment, since SGLang's clients take every line that is not blank for JSON.
    fn keep_alive(&self) -> String {
        "\n".into()
    }

    /// Whether later events repeat all the output so far.
    fn repeats_output(&self) -> bool {
        false
    }

    /// Whether an abort is one of its finish reasons. Otherwise it is an error.
    fn reports_aborts(&self) -> bool {
        false
    }
}

/// A server-sent event that has no name.
pub fn data_event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

/// One that is named by its `type`.
pub fn named_event(data: &Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap_or_default(), data_event(data))
}
