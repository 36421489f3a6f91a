//! The public gRPC services, with reflection and the standard health service.

mod guard;
mod messages;
mod receipt;

use std::sync::Arc;
use std::time::Duration;

use bulkhead_api::v1::admin_service_server::{AdminService, AdminServiceServer};
use bulkhead_api::v1::inference_service_server::{InferenceService, InferenceServiceServer};
use bulkhead_api::v1::{self, GenerateResponse, abort_request, generate_request, tokenize_request};
use futures::stream::{self, BoxStream, StreamExt};
pub use guard::guard;
use prost::Message;
use receipt::Receipts;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tonic_health::ServingStatus;

use crate::admission::admit;
use crate::catalog::Wish;
use crate::choice::ChoiceStream;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind};
use crate::json_size::Allowance;
use crate::limits;
use crate::prepare::prepare;
use crate::request::{GenerateRequest, Input};
use crate::server::Server;
use crate::tokenize::{detokenize, tokenize};
use crate::trace::RequestTrace;

type Reply<T> = Result<Response<T>, Status>;
type Responses = BoxStream<'static, Result<GenerateResponse, Status>>;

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

fn named(model: &str) -> Wish<'_> {
    Wish { model: Some(model), ..Wish::default() }
}

impl Service {
    /// Checks the key, chooses the model, and does what may take long away from the threads that serve streams.
    async fn off_thread<M: Message + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        wish: fn(&M) -> Wish<'_>,
        work: impl FnOnce(M, Arc<ChosenModel>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let server = &self.0;
        let caller = server.config.access.identify(request.metadata().as_ref())?;
        let (tenant, bytes) = (caller.id, request.get_ref().encoded_len());
        let model = server.choose_model(wish(request.get_ref()), caller)?;
        let mut room = server.lanes.reserve(tenant);
        room.grow_to(bytes)?;
        server.lanes.run(tenant, bytes, move || work(request.into_inner(), model)).await
    }

    async fn admit(
        &self,
        trace: &Arc<RequestTrace>,
        request: Request<v1::GenerateRequest>,
    ) -> Result<Responses, Error> {
        let deadline = request.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let observed = Arc::clone(trace);
        let key = self.0.config.access.secrets.borrow().receipt_key.clone();
        let prepared = self.off_thread(
            request,
            |it| Wish { computes: true, resumes_on: receipt::model_of(&it.resume_receipt), ..named(&it.model) },
            move |mut request, model| {
                observed.serve_with(&model);
                let _span = observed.child_span("tokenize");
                let presented = std::mem::take(&mut request.resume_receipt);
                let request = GenerateRequest {
                    deadline,
                    ..messages::decode_request(request, &model.language.default_sampling)?
                };
                observed.describe(&request);
                let seed = request.sampling.seed;
                let mut prepared = prepare(vec![request], &model)?;
                let choices = &mut prepared[0].choices;
                let receipts = vec![Receipts::start(&key, &model, &mut choices[0], &presented); choices.len()];
                Ok((seed, prepared, receipts, model))
            },
        );
        let (seed, prepared, mut receipts, model) = prepared.await?;
        let choices = admit(&self.0, trace, &model, prepared).await?;
        let admitted = GenerateResponse {
            seed: Some(seed),
            id: trace.id(),
            model: model.reply_name().into(),
            model_version: model.version().into(),
            receipt: receipts[0].before_output(),
            ..GenerateResponse::default()
        };
        let responses = ChoiceStream::merge(choices).map(move |(index, chunk, usage)| {
            let response = messages::encode_chunk(index, &chunk?, usage);
            Ok(GenerateResponse {
                receipt: receipts[index].after(response.tokens.iter().map(|token| token.id)),
                ..response
            })
        });
        Ok(stream::iter([Ok(admitted)]).chain(responses).boxed())
    }
}

#[tonic::async_trait]
impl InferenceService for Service {
    type GenerateStream = Responses;

    async fn generate(&self, request: Request<v1::GenerateRequest>) -> Reply<Responses> {
        let is_chat = matches!(request.get_ref().input, Some(generate_request::Input::Chat(_)));
        let trace =
            RequestTrace::begin(&self.0, if is_chat { "chat" } else { "text_completion" }, request.metadata().as_ref());
        let responses = self.admit(&trace, request).await.inspect_err(|error| trace.fail(error))?;
        Ok(Response::from_parts(MetadataMap::from_headers(trace.headers()), responses, Default::default()))
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let tokens = self.off_thread(
            request,
            |it| named(&it.model),
            |request, model| {
                let input = match request.input.ok_or_else(|| Error::invalid("prompt", "the input is missing"))? {
                    tokenize_request::Input::Prompt(text) => Input::Text(text),
                    tokenize_request::Input::Chat(chat) => {
                        messages::decode_conversation(chat, &Allowance::for_schemas())?
                    }
                };
                tokenize(vec![input], request.add_special_tokens.unwrap_or(true), &model)
            },
        );
        Ok(Response::new(v1::TokenizeResponse { token_ids: tokens.await?.concat() }))
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let text = self.off_thread(
            request,
            |it| named(&it.model),
            |request, model| detokenize("token_ids", &[request.token_ids], request.keep_special_tokens, &model),
        );
        Ok(Response::new(v1::DetokenizeResponse { text: text.await?.concat() }))
    }

    async fn get_model(&self, request: Request<v1::GetModelRequest>) -> Reply<v1::GetModelResponse> {
        let caller = self.0.config.access.identify(request.metadata().as_ref())?;
        let model = self.0.choose_model(named(&request.get_ref().model), caller)?;
        Ok(Response::new(v1::GetModelResponse {
            name: model.reply_name().into(),
            max_context: model.max_context,
            vocabulary_size: model.language.vocabulary(),
            version: model.version().into(),
        }))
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
            Kind::Overloaded { .. } | Kind::OverQuota { .. } => Code::ResourceExhausted,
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
