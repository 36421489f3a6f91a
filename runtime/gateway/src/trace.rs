//! One client's request as an operator sees it: its id, its span, its metrics, its usage, and its one line in the log.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_core::Tag;
use bulkhead_telemetry::record::{Kind as Alarm, RequestSummary};
use bulkhead_telemetry::trace::Span;
use bulkhead_telemetry::usage::{Account, Usage};
use bulkhead_telemetry::{Labels, log};
use hyper::HeaderMap;
use serde_json::{Value, json};

use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind, require};
use crate::limits::{self, is_plain_id};
use crate::output::FinishReason;
use crate::quota::{Estimate, Permit};
use crate::request::{GenerateRequest, Input};
use crate::server::Server;
use crate::tenant::{DEFAULT_TENANT, TenantRules};

/// The codes of refusals and of failures that have a series from the start.
pub const REFUSALS: [&str; 11] = [
    "rate_limit_exceeded",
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
    server: Arc<Server>,
    operation: &'static str,
    rules: Option<Arc<TenantRules>>,
    arrived: Instant,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    id: String,
    /// Where that is not the request's.
    reply_id: Option<String>,
    labels: Labels,
    /// With its tenant's account for that.
    model: Option<(Arc<ChosenModel>, Arc<Account>)>,
    permit: Option<Permit>,
    /// As one of its tenant's requests.
    is_counted: bool,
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
    pub fn begin(server: &Arc<Server>, operation: &'static str, headers: &HeaderMap) -> Arc<Self> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let given = header("x-request-id").filter(|id| is_plain_id(id));
        let id = given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), String::from);
        let rules = server.config.access.identify(headers).ok().and_then(|caller| caller.rules);
        let labels = Labels { model: None, tenant: rules.as_ref().map(|rules| rules.name.clone()) };
        let span = Span::serve(operation, header);
        span.set("gen_ai.operation.name", operation).set("gen_ai.provider.name", "bulkhead");
        labels.tenant.clone().map(|name| span.set("bulkhead.tenant", name));
        Arc::new(Self {
            traceparent: span.traceparent(),
            span,
            server: Arc::clone(server),
            operation,
            rules,
            arrived: Instant::now(),
            progress: Mutex::new(Progress { id, labels, ..Progress::default() }),
        })
    }

    pub fn serve_with(&self, model: &Arc<ChosenModel>) {
        let name = model.reply_name().to_owned();
        self.span.rename(format!("{} {name}", self.operation));
        self.span.set("gen_ai.request.model", name.clone()).set("gen_ai.response.model", name.clone());
        let account = self.server.config.ledger.account(model.caller.name().unwrap_or(DEFAULT_TENANT), &name);
        let mut progress = self.progress();
        progress.labels.model = Some(model.name.clone());
        progress.model = Some((Arc::clone(model), account));
    }

    pub async fn check_quota(&self, estimate: Estimate) -> Result<(), Error> {
        match self.take_permit(estimate) {
            // The tenant's last request may have ended on another router a moment ago.
            Err(error) if error.code == "rate_limit_exceeded" && !self.server.catalog().other_routers.is_empty() => {
                self.server.config.quotas.catch_up().await;
                self.take_permit(estimate)
            }
            outcome => outcome,
        }
    }

    fn take_permit(&self, estimate: Estimate) -> Result<(), Error> {
        let mut progress = self.progress();
        let rules = progress.model.as_ref().and_then(|(model, _)| model.caller.rules.as_ref());
        progress.permit = rules.map(|rules| self.server.config.quotas.admit(rules, estimate)).transpose()?;
        progress.is_counted = estimate.is_resumed;
        Ok(())
    }

    /// For its reply: its id, the weights that serve it, and how its tenant's quotas stand.
    pub fn headers(&self) -> HeaderMap {
        let mut all = self.rules.as_ref().map(|rules| self.server.config.quotas.headers(rules)).unwrap_or_default();
        let progress = self.progress();
        let version = progress.model.as_ref().filter(|_| progress.choices.is_some()).map(|(model, _)| model.version());
        for (name, value) in [("x-request-id", Some(&*progress.id)), ("x-model-version", version)] {
            value.and_then(|value| value.parse().ok()).map(|value| all.insert(name, value));
        }
        all
    }

    pub fn id(&self) -> String {
        self.progress().id.clone()
    }

    pub fn age(&self) -> Duration {
        self.arrived.elapsed()
    }

    pub fn tag(&self) -> Tag {
        let tenant = self.rules.as_ref().map(|rules| rules.name.clone()).unwrap_or_default();
        Tag { id: self.id(), trace: self.traceparent.clone(), tenant }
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
        if let Some(input) = inputs.first().filter(|_| self.server.config.records_prompts) {
            let messages = recorded(input).to_string();
            tracing::debug!(request = self.id(), "its prompt is {messages}");
            span.set("gen_ai.input.messages", messages);
        }
    }

    pub fn admitted(&self, choices: usize) {
        let mut progress = self.progress();
        progress.choices = Some(choices);
        progress.permit.iter_mut().for_each(Permit::admitted);
        progress.model.iter().for_each(|(model, _)| model.note_admission(&self.server.catalog()));
    }

    /// A choice's prompt: all its tokens, those from a cache, and those that had been seen before.
    /// `counted` go into its tenant's usage.
    pub fn first_token(&self, tokens @ [prompt, cached, _]: [u32; 3], is_first_choice: bool, counted: u32) {
        let wait = self.age();
        let mut progress = self.progress();
        self.server.reporter.meters.first_token(&progress.labels, wait, tokens);
        let requests = u64::from(!std::mem::replace(&mut progress.is_counted, true));
        let [prompt_tokens, cached_tokens] = [counted, cached.min(counted)].map(u64::from);
        self.server.reporter.meters.prompt_of_tenant(&progress.labels, prompt_tokens, cached_tokens);
        progress.count(Usage { requests, prompt_tokens, cached_tokens, output_tokens: 0 });
        progress.first_token.get_or_insert(wait);
        if is_first_choice {
            progress.prompt_tokens += u64::from(prompt);
            progress.cached_tokens += u64::from(cached);
        }
    }

    pub fn output(&self, tokens: usize, gap: Option<Duration>, finish_reason: Option<&FinishReason>) {
        let mut progress = self.progress();
        self.server.reporter.meters.tokens(&progress.labels, tokens, gap);
        progress.count(Usage { output_tokens: tokens as u64, ..Usage::default() });
        progress.permit.iter_mut().for_each(|permit| permit.output(tokens as u64));
        progress.output_tokens += tokens as u64;
        progress.finishes.extend(finish_reason.map(FinishReason::name));
        // Before its client hears of the end, and sends the next.
        if progress.choices == Some(progress.finishes.len()) {
            progress.permit = None;
        }
    }

    pub fn fail(&self, error: &Error) {
        self.progress().error.get_or_insert_with(|| error.clone());
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress {
    fn count(&self, usage: Usage) {
        self.model.iter().for_each(|(_, account)| account.add(usage));
    }
}

impl Drop for RequestTrace {
    fn drop(&mut self) {
        let Progress {
            id,
            reply_id,
            labels,
            model,
            choices,
            finishes,
            error,
            first_token,
            prompt_tokens,
            cached_tokens,
            output_tokens,
            ..
        } = std::mem::take(&mut *self.progress());
        let is_whole = choices == Some(finishes.len());
        let took = self.age();
        let outcome = error.as_ref().map_or(if is_whole { "ok" } else { "cancelled" }, |it| it.code);
        let meters = &self.server.reporter.meters;
        meters.ended(&labels, outcome, choices.is_some(), took);
        let kind = error.as_ref().map(|error| error.kind);
        meters.ended_for_tenant(
            &labels,
            matches!(kind, Some(Kind::OverQuota { .. })),
            matches!(kind, Some(Kind::Overloaded { .. })),
        );
        if outcome == "cancelled" && choices.is_some() && first_token.is_none() && took > MOMENT {
            meters.abandoned(&labels);
        }

        let span = &self.span;
        span.set("gen_ai.usage.input_tokens", prompt_tokens as i64)
            .set("gen_ai.usage.output_tokens", output_tokens as i64);
        span.set("gen_ai.usage.cache_read.input_tokens", cached_tokens as i64).set("bulkhead.outcome", outcome);
        span.set_list("gen_ai.response.finish_reasons", finishes)
            .set("gen_ai.response.id", reply_id.unwrap_or(id.clone()));
        // Any other error may quote the request.
        let is_ours = |error: &&Error| {
            matches!(
                error.kind,
                Kind::Overloaded { .. } | Kind::OverQuota { .. } | Kind::Unavailable { .. } | Kind::Failed
            )
        };
        let why = error.as_ref().filter(is_ours).inspect(|error| raise_alarm(error)).map(|error| format!(": {error}"));
        if error.is_some() {
            span.set("error.type", outcome).fail(outcome);
        }
        let served = first_token.map(|wait| {
            format!(", with {prompt_tokens} tokens in, {cached_tokens} of them cached, {output_tokens} out, the first after {wait:.1?}")
        });
        let trace = self.traceparent.split('-').nth(1).map(|id| format!(" (trace {id})"));
        let details = String::from_iter([served, why, trace].into_iter().flatten());
        let summary = json!(RequestSummary {
            operation: self.operation.into(),
            outcome: outcome.into(),
            model: model.as_ref().map(|(model, _)| model.reply_name().into()),
            model_version: model.as_ref().map(|(model, _)| model.version().into()),
            duration_s: took.as_secs_f64(),
            first_token_s: first_token.map(|wait| wait.as_secs_f64()),
            prompt_tokens,
            cached_tokens,
            output_tokens,
        });
        tracing::debug!(
            request = id,
            tenant = labels.tenant,
            summary = summary.to_string(),
            "{outcome} after {took:.1?}{details}"
        );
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
