//! What a gateway and the rest of its cluster ask of each other.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::router::HoldMode;
use bulkhead_proto::internal::gateway_client::GatewayClient;
use bulkhead_proto::internal::gateway_server::Gateway;
use bulkhead_proto::internal::keeper_client::KeeperClient;
use bulkhead_proto::internal::{Empty, Text};
use bulkhead_proto::transport;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tonic::{Code, Request, Response, Status};

use crate::error::{Error, Kind};
use crate::server::Server;

const SPENDING_INTERVAL: Duration = Duration::from_millis(250);
/// So that a flood of refusals does not become one of calls between routers.
const SHORTEST_ROUND: Duration = Duration::from_millis(5);

/// A change to the cluster that an operator asks for over HTTP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdminOrder {
    Pause(HoldMode),
    Continue,
    UpdateWeights(WeightOrder),
    LoadAdapter { name: String, path: String, model: Option<String>, replaces: bool },
    UnloadAdapter { name: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightOrder {
    /// `None` is the default one.
    pub model: Option<String>,
    pub path: String,
    pub version: Option<String>,
    /// For the requests that have begun.
    pub mode: HoldMode,
    pub stays_paused: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Holdings {
    pub catalog: u64,
    /// The ids and the keys of the models, and the ids of the adapters, that requests have.
    pub in_use: Vec<u64>,
}

impl Server {
    /// Returns when the whole cluster has followed it.
    pub(crate) async fn order(&self, order: &AdminOrder) -> Result<(), Error> {
        let call =
            async { KeeperClient::new(transport::channel(&self.config.node_address)?).amend(text_of(order)).await };
        call.await.map(drop).map_err(|status| {
            let later = Kind::Unavailable { retry_after: Duration::from_secs(1) };
            let (kind, code) = if status.code() == Code::FailedPrecondition {
                (Kind::Invalid, "not_done")
            } else {
                (later, "unavailable")
            };
            Error::new(kind, code, transport::cause(&status))
        })
    }

    /// Keeps this router's quotas up to date with the others' traffic.
    pub(crate) async fn follow_spending(&self) -> Infallible {
        let (mut clients, mut catalogs) = (HashMap::new(), self.config.catalog.clone());
        loop {
            let is_alone = self.catalog().other_routers.is_empty();
            let _waiting = tokio::select! {
                waiting = self.config.quotas.next_round(if is_alone { Duration::MAX } else { SPENDING_INTERVAL }) => waiting,
                Ok(()) = catalogs.changed() => Vec::new(),
            };
            let (catalog, tenants) = (self.catalog(), self.config.access.tenants_with_quotas());
            clients.retain(|address, _| catalog.other_routers.contains(address) && !tenants.is_empty());
            for address in catalog.other_routers.iter().filter(|_| !tenants.is_empty()) {
                if let Some(Ok(channel)) = (!clients.contains_key(address)).then(|| transport::channel(address)) {
                    clients.insert(address.clone(), GatewayClient::new(channel));
                }
            }
            let (quotas, tenants) = (&self.config.quotas, &tenants);
            let asks = clients.iter_mut().map(|(address, client)| async move {
                let answer = client.spending(Empty {}).await.ok()?;
                serde_json::from_str(&answer.get_ref().text).ok().map(|theirs| quotas.hear(address, theirs, tenants))
            });
            let asks = tokio::time::timeout(2 * SPENDING_INTERVAL, join_all(asks));
            let _ = tokio::join!(asks, tokio::time::sleep(SHORTEST_ROUND));
        }
    }
}

fn text_of(data: &impl Serialize) -> Text {
    Text { text: serde_json::to_string(data).expect("it is plain data") }
}

pub(crate) struct Inquiries(pub Arc<Server>);

#[tonic::async_trait]
impl Gateway for Inquiries {
    async fn holdings(&self, _: Request<Empty>) -> Result<Response<Text>, Status> {
        // In this order, since a request takes what it uses under the catalog's lock.
        let catalog = self.0.catalog().digest;
        Ok(Response::new(text_of(&Holdings { catalog, in_use: self.0.in_use.ids() })))
    }

    async fn spending(&self, _: Request<Empty>) -> Result<Response<Text>, Status> {
        let config = &self.0.config;
        Ok(Response::new(text_of(&config.quotas.spending(&config.access.tenants_with_quotas()))))
    }

    async fn flush_usage(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        self.0.config.ledger.flush(false).await;
        Ok(Response::new(Empty {}))
    }
}
