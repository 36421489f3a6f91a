//! Serves a request to generate, for any API: decodes it, has it admitted, and sends its output whole or as a stream.
//!
//! If the client leaves, all of it is dropped, and that cancels the work.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bulkhead_core::Tenant;
use futures::stream::{self, BoxStream, SelectAll, StreamExt};

use super::api::{Api, Context, Decoded, Encoder};
use super::errors::error_response;
use super::fields::Fields;
use super::with_images;
use crate::admission::admit;
use crate::choice::{ChoiceStream, Progress};
use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind};
use crate::limits::{REPLY_ENTRIES, is_plain_id};
use crate::output::{FinishReason, OutputChunk, Usage};
use crate::prepare::{prepare, reply_too_large};
use crate::request::GenerateRequest;
use crate::server::Server;
use crate::trace::RequestTrace;

/// Well under the idle timeouts that proxies have by default.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// Roughly what a token or a log-probability comes to in JSON.
const ENTRY_BYTES: usize = 32;
/// So that the header stays within what proxies take.
const MAX_IGNORED_TOOLS: usize = 16;

struct Choices {
    progress: SelectAll<BoxStream<'static, Progress>>,
    usages: Vec<Usage>,
    encoder: Box<dyn Encoder>,
    /// The entries so far, if all are kept.
    held: Option<usize>,
}

pub async fn generate(server: Arc<Server>, api: Api, request: Request) -> Response {
    let trace = RequestTrace::begin(&server, api.operation, request.headers());
    let response = try_generate(&server, &trace, api, request).await.unwrap_or_else(|error| {
        trace.fail(&error);
        error_response(&error, (api.error_body)(&error))
    });
    (trace.headers(), response).into_response()
}

async fn try_generate(
    server: &Arc<Server>,
    trace: &Arc<RequestTrace>,
    api: Api,
    request: Request,
) -> Result<Response, Error> {
    let (own_server, own_trace) = (Arc::clone(server), Arc::clone(trace));
    let decode = move |fields: Fields, headers, model| {
        own_trace.serve_with(&model);
        let context = Context { server: own_server, trace: own_trace, headers, model };
        let span = context.trace.child_span("tokenize");
        let decoded = (api.decode)(&context, fields)?;
        context.trace.describe(&decoded.requests[0]);
        Ok((decoded, context, span))
    };
    let finish = |(mut decoded, Context { model, .. }, _span): (Decoded, _, _), _: &ChosenModel| {
        let is_held_whole = decoded.is_held_whole();
        let requests = decoded.requests.drain(..).map(|request| GenerateRequest { is_held_whole, ..request });
        Ok((prepare(requests.collect(), &model)?, decoded, model))
    };
    let (prepared, decoded, model) =
        with_images(server, request, decode, |it| &mut it.0.requests[0].inputs, finish).await?;
    let tenant = model.caller.id;
    let admitted = admit(server, trace, &model, prepared).await?;
    let usages = admitted.iter().map(|choice| choice.usage).collect();
    let held = decoded.is_held_whole().then_some(0);
    let Decoded { streams, encoder, ignored_tools, .. } = decoded;
    let choices = Choices { progress: ChoiceStream::merge(admitted), usages, encoder, held };
    let response = if streams { choices.into_stream() } else { choices.into_whole(server, tenant).await? };
    Ok((ignored_tools_header(ignored_tools), response).into_response())
}

/// The types are the client's own text, so only plain ones are named.
fn ignored_tools_header(types: Vec<String>) -> Option<[(&'static str, String); 1]> {
    let types = BTreeSet::from_iter(types.into_iter().map(|it| if is_plain_id(&it) { it } else { "unknown".into() }));
    let listed = Vec::from_iter(types.into_iter().take(MAX_IGNORED_TOOLS)).join(", ");
    (!listed.is_empty()).then_some([("x-ignored-tools", listed)])
}

impl Choices {
    fn into_stream(mut self) -> Response {
        let start = stream::iter([self.encoder.stream_start()]);
        let events = start.chain(stream::unfold(Some(self), Self::next_events)).map(Ok::<_, Infallible>);
        let headers = [
            (CONTENT_TYPE.as_str(), "text/event-stream"),
            (CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }

    async fn into_whole(mut self, server: &Server, tenant: Tenant) -> Result<Response, Error> {
        let mut wholes: Vec<_> = self.usages.iter().map(|_| OutputChunk::default()).collect();
        while let Some((index, chunk)) = self.next().await? {
            wholes[index].append(chunk);
        }
        let bytes = ENTRY_BYTES * self.held.unwrap_or(0);
        let write = move || self.encoder.whole(wholes, &self.usages);
        Ok(([(CONTENT_TYPE, "application/json")], server.lanes.write_reply(tenant, bytes, write).await?)
            .into_response())
    }

    async fn next(&mut self) -> Result<Option<(usize, OutputChunk)>, Error> {
        let Some((index, chunk, usage)) = self.progress.next().await else { return Ok(None) };
        self.usages[index] = usage;
        self.held = self.held.map(|held| held + chunk.as_ref().map_or(0, OutputChunk::entries));
        match chunk {
            _ if self.held > Some(REPLY_ENTRIES) => Err(reply_too_large()),
            Err(Error { kind: Kind::Aborted, .. }) if self.encoder.reports_aborts() => {
                Ok(Some((index, OutputChunk { finish_reason: Some(FinishReason::Aborted), ..OutputChunk::default() })))
            }
            chunk => Ok(Some((index, chunk?))),
        }
    }

    async fn next_events(choices: Option<Self>) -> Option<(String, Option<Self>)> {
        let mut choices = choices?;
        Some(match tokio::time::timeout(KEEP_ALIVE, choices.next()).await {
            Err(_) => (choices.encoder.keep_alive(), Some(choices)),
            Ok(Ok(Some((index, chunk)))) => {
                (choices.encoder.stream_chunk(index, chunk, &choices.usages), Some(choices))
            }
            Ok(Ok(None)) => (choices.encoder.stream_end(&choices.usages), None),
            Ok(Err(error)) => (choices.encoder.stream_error(&error), None),
        })
    }
}
