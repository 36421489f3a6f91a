//! The public gRPC services, with reflection and the standard health service.

mod guard;
mod messages;

use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::v1::admin_service_server::{AdminService, AdminServiceServer};
use bulkhead_proto::v1::inference_service_server::{InferenceService, InferenceServiceServer};
use bulkhead_proto::v1::{self, GenerateRequest, GenerateResponse, abort_request, generate_request, tokenize_request};
use futures::stream::{self, BoxStream, StreamExt};
pub use guard::guard;
use prost::Message;
use tonic::metadata::MetadataValue;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tonic_health::ServingStatus;

use crate::ask::{self, Input};
use crate::call::Call;
use crate::completion::Completion;
use crate::error::{Error, Kind};
use crate::front::Front;
use crate::json_size::Allowance;
use crate::{Config, limits};

type Reply<T> = Result<Response<T>, Status>;

pub fn routes(front: &Arc<Front>) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health_service) = tonic_health::server::health_reporter();
    let mut health = front.router.health();
    tokio::spawn(async move {
        let mut reported = None;
        loop {
            let is_ready = health.borrow_and_update().not_ready.is_none();
            if reported.replace(is_ready) != Some(is_ready) {
                for name in ["", InferenceServiceServer::<Service>::NAME] {
                    reporter
                        .set_service_status(
                            name,
                            if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing },
                        )
                        .await;
                }
            }
            if health.changed().await.is_err() {
                return;
            }
        }
    });
    let inference =
        InferenceServiceServer::new(Service(Arc::clone(front))).max_decoding_message_size(limits::BODY_BYTES);
    let routes = Routes::new(inference)
        .add_service(AdminServiceServer::new(Service(Arc::clone(front))))
        .add_service(health_service);
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?).prepare())
}

struct Service(Arc<Front>);

impl Service {
    /// Checks the key, and does what may take long away from the threads that serve streams.
    async fn prepare<M: Message + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        work: impl FnOnce(M, bulkhead_core::Tenant, &Config) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let front = Arc::clone(&self.0);
        let tenant = front.config.access.identify(request.metadata().as_ref())?;
        let (bytes, mut room) = (request.get_ref().encoded_len(), front.lanes.room());
        room.grow_to(bytes)?;
        self.0.lanes.run(bytes, move || work(request.into_inner(), tenant, &front.config)).await
    }

    async fn admit(
        &self,
        call: &Arc<Call>,
        request: Request<GenerateRequest>,
    ) -> Result<(u64, Vec<Completion>), Error> {
        let deadline = request.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let observed = Arc::clone(call);
        let prepared = self.prepare(request, move |request, tenant, config| {
            let _span = observed.part("tokenize");
            let ask = ask::Ask { tenant, deadline, ..messages::to_ask(request, &config.language.default_sampling)? };
            observed.describe(&ask);
            Ok((ask.sampling.seed, ask::prepare(vec![ask], config)?))
        });
        let (seed, batches) = prepared.await?;
        Ok((seed, self.0.admit(call, batches).await?))
    }
}

#[tonic::async_trait]
impl InferenceService for Service {
    type GenerateStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Reply<Self::GenerateStream> {
        let is_chat = matches!(request.get_ref().input, Some(generate_request::Input::Chat(_)));
        let call = Call::begin(&self.0, if is_chat { "chat" } else { "text_completion" }, request.metadata().as_ref());
        let (seed, choices) = self.admit(&call, request).await.inspect_err(|error| call.fail(error))?;
        let admitted = GenerateResponse { seed: Some(seed), id: call.id(), ..GenerateResponse::default() };
        let responses =
            Completion::merge(choices).map(|(index, piece, usage)| Ok(messages::to_response(index, piece?, usage)));
        Ok(Response::new(stream::iter([Ok(admitted)]).chain(responses).boxed()))
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let tokens = self.prepare(request, |request, _, config| {
            let input = match request.input.ok_or_else(|| Error::invalid("prompt", "the input is missing"))? {
                tokenize_request::Input::Prompt(text) => Input::Text(text),
                tokenize_request::Input::Chat(chat) => messages::to_chat(chat, &Allowance::for_schemas())?,
            };
            ask::tokenize(vec![input], request.add_special_tokens.unwrap_or(true), config)
        });
        Ok(Response::new(v1::TokenizeResponse { token_ids: tokens.await?.concat() }))
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let text = self.prepare(request, |request, _, config| {
            ask::detokenize("token_ids", &[request.token_ids], request.keep_special_tokens, config)
        });
        Ok(Response::new(v1::DetokenizeResponse { text: text.await?.concat() }))
    }

    async fn get_model(&self, request: Request<v1::GetModelRequest>) -> Reply<v1::GetModelResponse> {
        let Config { access, model_name, language, .. } = &self.0.config;
        access.identify(request.metadata().as_ref())?;
        let (name, vocabulary_size) = (model_name.clone(), language.vocabulary());
        Ok(Response::new(v1::GetModelResponse { name, max_context: self.0.config.max_context().0, vocabulary_size }))
    }
}

#[tonic::async_trait]
impl AdminService for Service {
    async fn flush_cache(&self, request: Request<v1::FlushCacheRequest>) -> Reply<v1::FlushCacheResponse> {
        self.0.config.access.require_admin(request.metadata().as_ref())?;
        self.0.router.flush_cache();
        Ok(Response::new(v1::FlushCacheResponse {}))
    }

    async fn abort(&self, request: Request<v1::AbortRequest>) -> Reply<v1::AbortResponse> {
        self.0.config.access.require_admin(request.metadata().as_ref())?;
        let id = match request.into_inner().target {
            Some(abort_request::Target::Id(id)) => Some(id),
            Some(abort_request::Target::All(true)) => None,
            _ => return Err(Error::invalid("id", "give an id, or set all").into()),
        };
        Ok(Response::new(v1::AbortResponse { aborted: self.0.abort(id).await as u32 }))
    }
}

/// At most eight digits, then a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count = u64::from(digits.parse::<u32>().ok()?);
    Some(match unit {
        "H" => Duration::from_hours(count),
        "M" => Duration::from_mins(count),
        "S" => Duration::from_secs(count),
        "m" => Duration::from_millis(count),
        "u" => Duration::from_micros(count),
        "n" => Duration::from_nanos(count),
        _ => return None,
    })
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            Kind::Invalid | Kind::TooLarge => Code::InvalidArgument,
            Kind::Unauthenticated => Code::Unauthenticated,
            Kind::NotFound | Kind::WrongMethod => Code::NotFound,
            Kind::Forbidden => Code::PermissionDenied,
            Kind::TooSlow | Kind::Aborted => Code::Aborted,
            Kind::Overloaded { .. } => Code::ResourceExhausted,
            Kind::Unavailable { .. } => Code::Unavailable,
            Kind::Failed => Code::Internal,
        };
        let mut status = Self::new(code, &error.message);
        status.metadata_mut().insert("error-code", MetadataValue::from_static(error.code));
        if let Some(seconds) = error.retry_after_s() {
            status.metadata_mut().insert("retry-after", seconds.into());
            status.metadata_mut().insert("grpc-retry-pushback-ms", (seconds * 1000).into());
        }
        status
    }
}
