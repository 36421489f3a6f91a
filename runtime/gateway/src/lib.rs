//! The router's HTTP and gRPC APIs.
//!
//! ```text
//! JSON or protobuf ─ decode ─▶ GenerateRequest ─ prepare ─▶ admission ─▶ router
//!                  ◀─ encode ─ OutputChunk ◀─ OutputDecoder ◀─ ChoiceStream ◀─┘
//! ```
//!
//! Only the decoders and encoders, in `http` and `grpc`, know any API's forms.

mod admission;
mod auth;
mod body;
mod catalog;
mod checks;
mod choice;
mod chosen_model;
mod config;
mod connections;
mod conversation;
mod error;
mod grammar;
mod grpc;
mod http;
mod images;
mod internal;
mod json_size;
mod lanes;
mod language;
pub mod limits;
mod markup;
mod output;
mod pooling;
mod prepare;
mod prompt;
mod quota;
mod request;
mod response_store;
mod server;
mod submission;
mod tenant;
mod text;
mod tls;
mod tokenize;
mod trace;

use std::sync::Arc;
use std::time::Duration;

pub use auth::{Access, ApiKeys, ClientKeys, Secrets};
use axum::middleware::{from_fn, from_fn_with_state};
use bulkhead_actors::router::RouterHandle;
use bulkhead_proto::internal::gateway_server::GatewayServer;
use bulkhead_proto::transport;
use bulkhead_telemetry::Reporter;
pub use catalog::{Catalog, ModelCard, ServedModel};
pub use config::GatewayConfig;
use connections::Connections;
pub use internal::{AdminOrder, Holdings, WeightOrder};
pub use language::{Language, LanguageFiles};
pub use markup::{REASONING_FORMATS, TOOL_FORMATS};
pub use quota::Quotas;
use server::Server;
pub use tenant::{DEFAULT_TENANT, OPERATOR_TENANT, TenantRules};
pub use tls::Tls;
use tokio::net::TcpListener;
pub use trace::{FAILURES, REFUSALS};

/// How long the last bytes of finished requests get to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Closing a connection that has only just been accepted would lose its first request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

/// Serves until `until` ends, or until the router has retired and has no connection left.
pub async fn serve(
    config: GatewayConfig,
    router: RouterHandle,
    reporter: Reporter,
    (http, grpc): (TcpListener, TcpListener),
    until: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let connections = Connections::new(config.max_connections, config.slow_client_timeout);
    let mut starting = router.health();
    let mut running = router.health();
    let server = Arc::new(Server::new(config, router, reporter));
    let grpc_routes = grpc::routes(&server)?;
    let access = &server.config.access;
    let inquiries = GatewayServer::new(internal::Inquiries(Arc::clone(&server)));
    transport::serve(&server.config.private_address, grpc_routes.clone().add_service(inquiries))?;
    let grpc_routes = grpc_routes.into_axum_router().layer(from_fn_with_state(Arc::clone(&server), grpc::guard));
    let grpc_routes = grpc_routes.layer(from_fn(http::browsers::guard_grpc));
    let accept = async {
        let _ = starting.wait_for(|health| !server.config.has_predecessor || health.not_ready.is_none()).await;
        tokio::select! {
            never = connections.serve_http(http, access, http::routes(&server), http::routes_when_full(&server)) => never,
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
        server.batches.closed().await;
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = drain => outcome,
        () = retire => Ok(()),
        never = server.follow_spending() => match never {},
    };
    let _ = tokio::time::timeout(FLUSH_TIMEOUT, connections.close()).await;
    let _ = tokio::time::timeout(FLUSH_TIMEOUT, server.config.ledger.flush(true)).await;
    outcome
}
