//! What the gateway is started with.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::internal::Terms;
use bulkhead_telemetry::usage::Ledger;
use tokio::sync::watch;

use crate::auth::Access;
use crate::catalog::Catalog;
use crate::quota::Quotas;

pub struct GatewayConfig {
    pub catalog: watch::Receiver<Arc<Catalog>>,
    pub terms: watch::Receiver<Terms>,
    /// Another router has the same sockets, so this one leaves them to it until it is ready.
    pub has_predecessor: bool,
    pub access: Access,
    /// Those that images may be fetched from.
    pub image_hosts: Vec<String>,
    pub quotas: Arc<Quotas>,
    pub ledger: Ledger,
    /// Of its node agent.
    pub node_address: String,
    /// The gRPC API is also served here, with no TLS, for `clusterctl`.
    pub private_address: String,
    /// For each port.
    pub max_connections: usize,
    pub slow_client_timeout: Duration,
    /// In traces and in the log.
    pub records_prompts: bool,
}
