//! The router's fronts. HTTP and gRPC both turn what they are sent into an `Ask`, and stream back `Piece`s.

mod ask;
mod auth;
mod browsers;
mod call;
mod chat;
mod completion;
mod connections;
mod error;
mod front;
mod grammar;
mod grpc;
mod http;
mod json_size;
mod lanes;
pub mod limits;
mod reader;
mod seat;
mod text;
mod tls;

use std::sync::Arc;
use std::time::Duration;

pub use auth::{Access, ApiKeys, Secrets};
use axum::middleware::{from_fn, from_fn_with_state};
use bulkhead_actors::router::RouterHandle;
use bulkhead_grammar::Workers;
use bulkhead_proto::internal::Terms;
use bulkhead_proto::transport;
use bulkhead_telemetry::Reporter;
pub use call::{FAILURES, REFUSALS};
use connections::Connections;
use front::Front;
pub use text::{Language, LanguageFiles};
pub use tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How long the last bytes of finished requests get to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Closing a connection that has only just been accepted would lose its first request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

pub struct Config {
    pub model_name: String,
    pub language: Language,
    pub terms: watch::Receiver<Terms>,
    /// Another router has the same sockets, so this one leaves them to it until it is ready.
    pub has_predecessor: bool,
    /// A prompt no longer than this is not handed off.
    pub page_tokens: u32,
    pub access: Access,
    pub grammar_workers: Workers,
    /// The gRPC API is also served here, with no TLS, for `clusterctl`.
    pub private_address: String,
    /// What `/model_info` and `/server_info` say.
    pub model_info: serde_json::Value,
    pub server_info: serde_json::Value,
    /// For each port.
    pub max_connections: usize,
    pub slow_client_timeout: Duration,
    /// In traces and in the log.
    pub records_prompts: bool,
}

impl Config {
    /// The most tokens of prompt and output together that some group can hold, and the setting that limits it.
    fn max_context(&self) -> (u32, &'static str) {
        let terms = self.terms.borrow();
        (terms.longest_request, terms.limiting_key())
    }
}

/// Serves until `until` ends, or until the router has retired and has no connection left.
pub async fn serve(
    config: Config,
    router: RouterHandle,
    reporter: Reporter,
    (http, grpc): (TcpListener, TcpListener),
    until: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let connections = Connections::new(config.max_connections, config.slow_client_timeout);
    let (mut starting, mut running) = (router.health(), router.health());
    let front = Arc::new(Front::new(config, router, reporter));
    let (grpc_routes, access) = (grpc::routes(&front)?, &front.config.access);
    transport::serve(&front.config.private_address, grpc_routes.clone())?;
    let grpc_routes = grpc_routes.into_axum_router().layer(from_fn_with_state(Arc::clone(&front), grpc::guard));
    let grpc_routes = grpc_routes.layer(from_fn(browsers::guard_grpc));
    let accept = async {
        let _ = starting.wait_for(|health| !front.config.has_predecessor || health.not_ready.is_none()).await;
        tokio::select! {
            never = connections.serve_http(http, access, http::routes(&front), http::routes_when_full(&front)) => never,
            never = connections.serve_grpc(grpc, access, grpc_routes) => never,
        }
    };
    let retire = async {
        tokio::select! {
            never = accept => match never {},
            true = async { running.wait_for(|health| health.is_retiring).await.is_ok() } => {}
        }
        tokio::time::sleep(FIRST_REQUEST_GRACE).await;
        connections.close().await;
    };
    let drain = async {
        until.await?;
        front.batches.closed().await;
        Ok(())
    };
    let outcome = tokio::select! { outcome = drain => outcome, () = retire => Ok(()) };
    let _ = tokio::time::timeout(FLUSH_TIMEOUT, connections.close()).await;
    outcome
}
