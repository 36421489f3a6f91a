//! The public gRPC services, with reflection and the standard health service.

mod guard;
mod messages;

use std::sync::Arc;
use std::time::Duration;

use bulkhead_api::v1::admin_service_server::{AdminService, AdminServiceServer};
use bulkhead_api::v1::inference_service_server::{InferenceService, InferenceServiceServer};
use bulkhead_api::v1::{self, GenerateResponse, abort_request, generate_request, tokenize_request};
use futures::stream::{self, BoxStream, StreamExt};
pub use guard::guard;
use prost::Message;
use tonic::metadata::MetadataValue;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tonic_health::ServingStatus;

use crate::admission::admit;
use crate::choice::ChoiceStream;
use crate::error::{Error, Kind};
use crate::json_size::Allowance;
use crate::prepare::prepare;
use crate::request::{GenerateRequest, Input};
use crate::server::Server;
use crate::tokenize::{detokenize, tokenize};
use crate::trace::RequestTrace;
use crate::{GatewayConfig, limits};

type Reply<T> = Result<Response<T>, Status>;

pub fn routes(server: &Arc<Server>) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health_service) = tonic_health::server::health_reporter();
    let mut health = server.router.health();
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
        InferenceServiceServer::new(Service(Arc::clone(server))).max_decoding_message_size(limits::BODY_BYTES);
    let routes = Routes::new(inference)
        .add_service(AdminServiceServer::new(Service(Arc::clone(server))))
        .add_service(health_service);
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?).prepare())
}

struct Service(Arc<Server>);

impl Service {
    /// Checks the key, and does what may take long away from the threads that serve streams.
    async fn off_thread<M: Message + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        work: impl FnOnce(M, bulkhead_core::Tenant, &GatewayConfig) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let server = Arc::clone(&self.0);
        let tenant = server.config.access.identify(request.metadata().as_ref())?;
        let bytes = request.get_ref().encoded_len();
        let mut room = server.lanes.reserve(tenant);
        room.grow_to(bytes)?;
        self.0.lanes.run(tenant, bytes, move || work(request.into_inner(), tenant, &server.config)).await
    }

    async fn admit(
        &self,
        trace: &Arc<RequestTrace>,
        request: Request<v1::GenerateRequest>,
    ) -> Result<(u64, Vec<ChoiceStream>), Error> {
        let deadline = request.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let observed = Arc::clone(trace);
        let prepared = self.off_thread(request, move |request, tenant, config| {
            let _span = observed.child_span("tokenize");
            let request = GenerateRequest {
                tenant,
                deadline,
                ..messages::decode_request(request, &config.language.default_sampling)?
            };
            observed.describe(&request);
            Ok((request.sampling.seed, prepare(vec![request], config)?))
        });
        let (seed, prepared) = prepared.await?;
        Ok((seed, admit(&self.0, trace, prepared).await?))
    }
}

#[tonic::async_trait]
impl InferenceService for Service {
    type GenerateStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(&self, request: Request<v1::GenerateRequest>) -> Reply<Self::GenerateStream> {
        let is_chat = matches!(request.get_ref().input, Some(generate_request::Input::Chat(_)));
        let trace =
            RequestTrace::begin(&self.0, if is_chat { "chat" } else { "text_completion" }, request.metadata().as_ref());
        let (seed, choices) = self.admit(&trace, request).await.inspect_err(|error| trace.fail(error))?;
        let admitted = GenerateResponse { seed: Some(seed), id: trace.id(), ..GenerateResponse::default() };
        let responses =
            ChoiceStream::merge(choices).map(|(index, chunk, usage)| Ok(messages::encode_chunk(index, &chunk?, usage)));
        Ok(Response::new(stream::iter([Ok(admitted)]).chain(responses).boxed()))
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let tokens = self.off_thread(request, |request, _, config| {
            let input = match request.input.ok_or_else(|| Error::invalid("prompt", "the input is missing"))? {
                tokenize_request::Input::Prompt(text) => Input::Text(text),
                tokenize_request::Input::Chat(chat) => messages::decode_conversation(chat, &Allowance::for_schemas())?,
            };
            tokenize(vec![input], request.add_special_tokens.unwrap_or(true), config)
        });
        Ok(Response::new(v1::TokenizeResponse { token_ids: tokens.await?.concat() }))
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let text = self.off_thread(request, |request, _, config| {
            detokenize("token_ids", &[request.token_ids], request.keep_special_tokens, config)
        });
        Ok(Response::new(v1::DetokenizeResponse { text: text.await?.concat() }))
    }

    async fn get_model(&self, request: Request<v1::GetModelRequest>) -> Reply<v1::GetModelResponse> {
        let GatewayConfig { access, model_name, language, .. } = &self.0.config;
        access.identify(request.metadata().as_ref())?;
        let name = model_name.clone();
        let vocabulary_size = language.vocabulary();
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
