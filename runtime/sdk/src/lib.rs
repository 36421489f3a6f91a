//! A gRPC client for Bulkhead. Its streams outlive a lost connection or a router's crash.
//!
//! ```no_run
//! use bulkhead_sdk::{Client, Request};
//!
//! # async fn example() -> Result<(), bulkhead_sdk::Error> {
//! let client = Client::new("http://127.0.0.1:8001")?;
//! let mut stream = client.stream(Request::chat([("user", "Why is the sky blue?")]).max_tokens(64)).await?;
//! while let Some(part) = stream.next().await? {
//!     print!("{}", part.text);
//! }
//! # Ok(()) }
//! ```

mod error;
mod request;
mod routers;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use bulkhead_api::v1;
pub use error::Error;
pub use request::Request;
use routers::Routers;
pub use stream::Stream;
use tokio::time::{Instant, sleep};
use tonic::metadata::{MetadataKey, MetadataMap};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const DEFAULT_RETRIES: u32 = 2;
/// After a failure for which the server gave no time.
const BACKOFF: Duration = Duration::from_millis(200);
/// Whatever a server or a proxy asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    routers: Arc<Routers>,
    metadata: MetadataMap,
    retries: u32,
}

impl Client {
    /// It connects when it is first used. Call it inside a tokio runtime. An `https` URL trusts the system's
    /// authorities.
    ///
    /// Give several routers' URLs with commas between, and it moves on to the next whenever one is unavailable.
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::with_tls(url, ClientTlsConfig::new().with_native_roots())
    }

    /// For a server whose certificate comes from this authority, given as PEM.
    pub fn with_authority(url: &str, pem: &[u8]) -> Result<Self, Error> {
        Self::with_tls(url, ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }

    /// For connections that were made some other way.
    pub fn with_channels(first: Channel, others: impl IntoIterator<Item = Channel>) -> Self {
        let routers = Arc::new(Routers::new([first].into_iter().chain(others)));
        Self { routers, metadata: MetadataMap::new(), retries: DEFAULT_RETRIES }
    }

    fn with_tls(urls: &str, tls: ClientTlsConfig) -> Result<Self, Error> {
        let channels = urls.split(',').map(|url| Self::channel(url.trim(), tls.clone()));
        let mut channels = channels.collect::<Result<Vec<_>, _>>()?;
        Ok(Self::with_channels(channels.remove(0), channels))
    }

    fn channel(url: &str, tls: ClientTlsConfig) -> Result<Channel, Error> {
        let url = if url.contains("://") || url.starts_with("unix:") { url.into() } else { format!("http://{url}") };
        let endpoint = Endpoint::from_shared(url.clone());
        let endpoint = if url.starts_with("https:") { endpoint.and_then(|it| it.tls_config(tls)) } else { endpoint };
        let endpoint = endpoint.map_err(|error| Error::Invalid(format!("cannot use the URL {url:?}: {error}")))?;
        let endpoint = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_INTERVAL);
        Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy())
    }

    pub fn api_key(mut self, key: &str) -> Result<Self, Error> {
        let value = format!("Bearer {}", key.trim()).parse();
        let mut value: tonic::metadata::AsciiMetadataValue =
            value.map_err(|_| Error::Invalid("the API key has a character that cannot be sent".into()))?;
        value.set_sensitive(true);
        self.metadata.insert("authorization", value);
        Ok(self)
    }

    /// How often a refused request is sent again, each time after the wait that the server named. The default is 2.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Returns once the request is admitted. Dropping the stream cancels it.
    pub async fn stream(&self, request: impl Into<Request>) -> Result<Stream, Error> {
        Stream::open(self, request.into()).await
    }

    /// The whole of the first choice. [`Stream::collect`] gives all of them.
    pub async fn generate(&self, request: impl Into<Request>) -> Result<v1::GenerateResponse, Error> {
        Ok(self.stream(request).await?.collect().await?.swap_remove(0))
    }

    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let input = Some(v1::tokenize_request::Input::Prompt(text.into()));
        self.tokenize_with(v1::TokenizeRequest { input, ..Default::default() }).await
    }

    /// For a conversation, or for text with no special tokens.
    pub async fn tokenize_with(&self, message: v1::TokenizeRequest) -> Result<Vec<u32>, Error> {
        Ok(self.unary(message, |mut it, request| async move { it.inference.tokenize(request).await }).await?.token_ids)
    }

    pub async fn detokenize(&self, token_ids: &[u32]) -> Result<String, Error> {
        self.detokenize_with(v1::DetokenizeRequest { token_ids: token_ids.into(), ..Default::default() }).await
    }

    pub async fn detokenize_with(&self, message: v1::DetokenizeRequest) -> Result<String, Error> {
        Ok(self.unary(message, |mut it, request| async move { it.inference.detokenize(request).await }).await?.text)
    }

    pub async fn model(&self) -> Result<v1::GetModelResponse, Error> {
        self.model_named("").await
    }

    pub async fn model_named(&self, name: &str) -> Result<v1::GetModelResponse, Error> {
        self.unary(v1::GetModelRequest { model: name.into() }, |mut it, request| async move {
            it.inference.get_model(request).await
        })
        .await
    }

    /// This and [`Self::abort`] take the admin key.
    pub async fn flush_cache(&self) -> Result<(), Error> {
        self.unary(v1::FlushCacheRequest {}, |mut it, request| async move { it.admin.flush_cache(request).await })
            .await
            .map(drop)
    }

    /// Returns the number of choices that one router has ended.
    pub async fn abort(&self, target: v1::abort_request::Target) -> Result<u32, Error> {
        let message = v1::AbortRequest { target: Some(target) };
        Ok(self.unary(message, |mut it, request| async move { it.admin.abort(request).await }).await?.aborted)
    }

    async fn unary<M: Clone, R, F: Future<Output = Result<tonic::Response<R>, tonic::Status>>>(
        &self,
        message: M,
        call: impl Fn(routers::Service, tonic::Request<M>) -> F,
    ) -> Result<R, Error> {
        let call = |service| {
            let reply = call(service, self.wrap(message.clone()));
            async { Ok(reply.await?.into_inner()) }
        };
        self.retrying(None, call).await
    }

    /// With the key, and the present OpenTelemetry context as the global propagator writes it.
    fn wrap<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        let mut context = HashMap::<String, String>::new();
        *request.metadata_mut() = self.metadata.clone();
        opentelemetry::global::get_text_map_propagator(|propagator| propagator.inject(&mut context));
        for (name, value) in context {
            if let (Ok(name), Ok(value)) = (MetadataKey::from_bytes(name.as_bytes()), value.parse()) {
                request.metadata_mut().insert(name, value);
            }
        }
        request
    }

    async fn retrying<T, F: Future<Output = Result<T, Error>>>(
        &self,
        deadline: Option<Instant>,
        call: impl Fn(routers::Service) -> F,
    ) -> Result<T, Error> {
        let mut retries = 0..self.retries;
        loop {
            match self.routers.ask(&call).await {
                Err(error) if retries.next().is_some() => wait_out(error, deadline).await?,
                outcome => return outcome,
            }
        }
    }
}

/// Waits until it is worth trying again, or gives the error back if it never will be in time.
async fn wait_out(error: Error, deadline: Option<Instant>) -> Result<(), Error> {
    let wait = match error {
        Error::Overloaded { retry_after, .. } => Some(retry_after),
        Error::Unavailable { retry_after, .. } => Some(retry_after.unwrap_or(BACKOFF)),
        _ => None,
    };
    let wait = wait.map(|wait| wait.min(LONGEST_WAIT));
    sleep(wait.filter(|wait| deadline.is_none_or(|deadline| Instant::now() + *wait < deadline)).ok_or(error)?).await;
    Ok(())
}
