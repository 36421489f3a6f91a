//! What the HTTP and gRPC handlers share.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_actors::router::RouterHandle;
use bulkhead_telemetry::Reporter;
use tokio::sync::{Mutex, watch};

use crate::catalog::{Catalog, Wish};
use crate::chosen_model::{ChosenModel, InUse};
use crate::config::GatewayConfig;
use crate::error::Error;
use crate::lanes::Lanes;
use crate::limits::STORED_RESPONSE_BYTES;
use crate::response_store::ResponseStore;
use crate::tenant::Caller;

pub struct Server {
    pub config: GatewayConfig,
    pub router: RouterHandle,
    pub reporter: Reporter,
    pub lanes: Lanes,
    pub in_use: InUse,
    pub responses: ResponseStore,
    pub started: i64,
    /// Each request of several choices has a receiver.
    pub batches: watch::Sender<()>,
    /// When `/health_generate` last sent a request through, and what came of it.
    pub last_probe: Mutex<Option<(Instant, Option<String>)>>,
}

impl Server {
    pub fn new(config: GatewayConfig, router: RouterHandle, reporter: Reporter) -> Self {
        Self {
            config,
            router,
            reporter,
            lanes: Lanes::new(),
            in_use: InUse::default(),
            responses: ResponseStore::new(STORED_RESPONSE_BYTES),
            batches: watch::Sender::new(()),
            last_probe: Mutex::default(),
            started: chrono::Utc::now().timestamp(),
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.config.catalog.borrow())
    }

    pub fn choose_model(&self, wish: Wish, caller: Caller) -> Result<Arc<ChosenModel>, Error> {
        let serving = self.router.health().borrow().serving_groups.clone();
        let max_queued_tokens = self.config.terms.borrow().max_queued_tokens;
        let catalog = self.config.catalog.borrow();
        let found = catalog.choose(wish, &caller, &serving)?;
        Ok(Arc::new(ChosenModel::new(found, caller, max_queued_tokens, self.in_use.clone())))
    }

    /// Ends the requests with this id, or all. A reply's id has a prefix before its request's.
    pub async fn abort(&self, id: Option<String>) -> usize {
        let bare = id
            .as_ref()
            .and_then(|id| ["chatcmpl-", "cmpl-", "msg_"].iter().find_map(|it| id.strip_prefix(it)))
            .map(String::from);
        match (self.router.abort(id).await, bare) {
            (0, Some(bare)) => self.router.abort(Some(bare)).await,
            (count, _) => count,
        }
    }
}
