//! One client's request as an operator sees it: its id, its span, its metrics, and its one line in the log.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_core::Tag;
use bulkhead_telemetry::record::Kind as Alarm;
use bulkhead_telemetry::trace::Span;
use bulkhead_telemetry::{Meters, log};
use hyper::HeaderMap;
use serde_json::{Value, json};

use crate::error::{Error, Kind, require};
use crate::limits::{self, is_plain_id};
use crate::output::FinishReason;
use crate::request::{GenerateRequest, Input};
use crate::server::Server;

/// The codes of refusals and of failures that have a series from the start.
pub const REFUSALS: [&str; 10] = [
    "backlog",
    "kv_full",
    "deadline",
    "long_lane",
    "fair_share",
    "queue_cap",
    "connections",
    "buffer_full",
    "unavailable",
    "draining",
];
pub const FAILURES: [&str; 6] = ["poison", "interrupted", "unavailable", "slow_client", "aborted", "shut_down"];
/// A client that leaves sooner than this has changed its mind, and has not given up waiting.
const MOMENT: Duration = Duration::from_secs(1);
/// Of a prompt that is recorded. A collector takes messages of 4 MiB, with many spans in each.
const RECORDED_PROMPT_BYTES: usize = 4096;

/// Its choices share it, and it ends when the last is dropped.
pub struct RequestTrace {
    traceparent: String,
    span: Span,
    meters: Arc<Meters>,
    arrived: Instant,
    records_prompts: bool,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    id: String,
    /// Where that is not the request's.
    reply_id: Option<String>,
    /// `None` until it is admitted.
    choices: Option<usize>,
    finishes: Vec<&'static str>,
    error: Option<Error>,
    first_token: Option<Duration>,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
}

impl RequestTrace {
    /// `operation` is one of the GenAI conventions' names. The id is the client's `x-request-id`, if that is plain.
    pub fn begin(server: &Server, operation: &'static str, headers: &HeaderMap) -> Arc<Self> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let given = header("x-request-id").filter(|id| is_plain_id(id));
        let id = given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), String::from);
        let model = &server.config.model_name;
        let span = Span::serve(&format!("{operation} {model}"), header);
        span.set("gen_ai.operation.name", operation).set("gen_ai.provider.name", "bulkhead");
        span.set("gen_ai.request.model", model.clone()).set("gen_ai.response.model", model.clone());
        Arc::new(Self {
            traceparent: span.traceparent(),
            span,
            meters: Arc::clone(&server.reporter.meters),
            arrived: Instant::now(),
            records_prompts: server.config.records_prompts,
            progress: Mutex::new(Progress { id, ..Progress::default() }),
        })
    }

    pub fn id(&self) -> String {
        self.progress().id.clone()
    }

    pub fn age(&self) -> Duration {
        self.arrived.elapsed()
    }

    pub fn tag(&self) -> Tag {
        Tag { id: self.id(), trace: self.traceparent.clone() }
    }

    /// For a request that has its id in its body.
    pub fn rename(&self, param: &str, id: String) -> Result<(), Error> {
        let most = limits::REQUEST_ID_BYTES;
        require!(is_plain_id(&id), param, "{param} must be up to {most} letters, digits, `_`, `-`, `.` or `:`");
        self.progress().id = id;
        Ok(())
    }

    pub fn name_reply(&self, id: String) {
        self.progress().reply_id = Some(id);
    }

    pub fn child_span(&self, name: &str) -> Span {
        Span::under(&self.traceparent, name)
    }

    pub fn describe(&self, GenerateRequest { sampling, max_tokens, n, inputs, .. }: &GenerateRequest) {
        let span = &self.span;
        span.set("gen_ai.request.temperature", f64::from(sampling.temperature));
        span.set("gen_ai.request.top_p", f64::from(sampling.top_p));
        span.set("gen_ai.request.seed", sampling.seed.cast_signed());
        span.set("gen_ai.request.choice.count", n.unwrap_or(1) as i64);
        max_tokens.map(|most| span.set("gen_ai.request.max_tokens", i64::from(most)));
        if let Some(input) = inputs.first().filter(|_| self.records_prompts) {
            let messages = recorded(input).to_string();
            tracing::debug!(request = self.id(), "its prompt is {messages}");
            span.set("gen_ai.input.messages", messages);
        }
    }

    pub fn admitted(&self, choices: usize) {
        self.progress().choices = Some(choices);
    }

    /// A choice's prompt: all its tokens, those from a cache, and those that had been seen before.
    pub fn first_token(&self, tokens @ [prompt, cached, _]: [u32; 3], is_first_choice: bool) {
        let wait = self.age();
        let mut progress = self.progress();
        self.meters.first_token(wait, tokens);
        progress.first_token.get_or_insert(wait);
        if is_first_choice {
            progress.prompt_tokens += u64::from(prompt);
            progress.cached_tokens += u64::from(cached);
        }
    }

    pub fn output(&self, tokens: usize, gap: Option<Duration>, finish_reason: Option<&FinishReason>) {
        self.meters.tokens(tokens, gap);
        let mut progress = self.progress();
        progress.output_tokens += tokens as u64;
        progress.finishes.extend(finish_reason.map(FinishReason::name));
    }

    pub fn fail(&self, error: &Error) {
        self.progress().error.get_or_insert_with(|| error.clone());
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for RequestTrace {
    fn drop(&mut self) {
        let Progress {
            id,
            reply_id,
            choices,
            finishes,
            error,
            first_token,
            prompt_tokens,
            cached_tokens,
            output_tokens,
        } = std::mem::take(&mut *self.progress());
        let is_whole = choices == Some(finishes.len());
        let took = self.age();
        let outcome = error.as_ref().map_or(if is_whole { "ok" } else { "cancelled" }, |it| it.code);
        self.meters.ended(outcome, choices.is_some(), took);
        if outcome == "cancelled" && choices.is_some() && first_token.is_none() && took > MOMENT {
            self.meters.abandoned();
        }

        let span = &self.span;
        span.set("gen_ai.usage.input_tokens", prompt_tokens as i64)
            .set("gen_ai.usage.output_tokens", output_tokens as i64);
        span.set("gen_ai.usage.cache_read.input_tokens", cached_tokens as i64).set("bulkhead.outcome", outcome);
        span.set_list("gen_ai.response.finish_reasons", finishes)
            .set("gen_ai.response.id", reply_id.unwrap_or(id.clone()));
        // Any other error may quote the request.
        let is_ours =
            |error: &&Error| matches!(error.kind, Kind::Overloaded { .. } | Kind::Unavailable { .. } | Kind::Failed);
        let why = error.as_ref().filter(is_ours).inspect(|error| raise_alarm(error)).map(|error| format!(": {error}"));
        if error.is_some() {
            span.set("error.type", outcome).fail(outcome);
        }
        let served = first_token.map(|wait| {
            format!(", with {prompt_tokens} tokens in, {cached_tokens} of them cached, {output_tokens} out, the first after {wait:.1?}")
        });
        let trace = self.traceparent.split('-').nth(1).map(|id| format!(" (trace {id})"));
        let details = String::from_iter([served, why, trace].into_iter().flatten());
        tracing::debug!(request = id, "{outcome} after {took:.1?}{details}");
    }
}

pub fn raise_alarm(error: &Error) {
    let (kind, what) = match error.code {
        "backlog" | "long_lane" | "fair_share" | "queue_cap" => (Alarm::Refused, "are being refused"),
        "kv_full" => (Alarm::RefusedForPages, "are being refused"),
        "connections" | "buffer_full" => (Alarm::ConnectionLimit, "are being refused"),
        "poison" | "interrupted" | "unavailable" | "internal" => (Alarm::RequestFailed, "are failing"),
        _ => return,
    };
    log::alarm(kind, None, Duration::ZERO, || format!("requests {what}: {error}"));
}

/// In the GenAI conventions' form. The last messages get the room first.
fn recorded(input: &Input) -> Value {
    let mut room = RECORDED_PROMPT_BYTES;
    let mut message = |role: &str, text: &str| {
        let text = &text[..text.floor_char_boundary(room.checked_sub(1)?)];
        room = room.saturating_sub(text.len() + 64);
        Some(json!({"role": role, "parts": [{"type": "text", "content": text}]}))
    };
    let mut messages: Vec<_> = match input {
        Input::Text(text) => Vec::from_iter(message("user", text)),
        Input::Tokens(ids) => Vec::from_iter(message("user", &format!("{:?}", &ids[..ids.len().min(1024)]))),
        Input::Chat(chat) => chat.messages.iter().rev().map_while(|it| message(it.role.name(), &it.content)).collect(),
    };
    messages.reverse();
    messages.into()
}
