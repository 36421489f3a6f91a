//! The router, as its process's servers see it: hand in a request, and get a handle.

mod actor;
mod client;
mod handle;
mod health;
mod links;
mod message;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use actor::Wiring;
use actor::{Outlets, RouterActor};
use bulkhead_core::RequestId;
use bulkhead_core::router::{Event, RouterConfig, Submission};
use bulkhead_proto::internal::router_server::{self, RouterServer};
use bulkhead_proto::internal::{Count, Empty, LiveList, Terms};
use bulkhead_proto::transport;
pub use handle::RequestHandle;
pub use health::Health;
use message::Message;
use ractor::{Actor, ActorRef};
use tokio::sync::{oneshot, watch};
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub struct RouterHandle {
    actor: ActorRef<Message>,
    next_request: Arc<AtomicU64>,
    health: watch::Receiver<Health>,
}

impl RouterHandle {
    /// Also returns a future that ends when a drain is complete, or with an error if the router cannot go on.
    pub async fn start(
        config: RouterConfig,
        (node_address, own_address): (&str, &str),
        wiring: Wiring,
    ) -> anyhow::Result<(Self, impl Future<Output = anyhow::Result<()>> + use<>)> {
        let node = transport::channel(node_address)?;
        let (post_health, health) = watch::channel(Health::default());
        let (drained, is_drained) = oneshot::channel();
        let outlets = Outlets { health: post_health, drained: Some(drained) };
        let terms = wiring.terms.subscribe();
        let (actor, _) = Actor::spawn(None, RouterActor, (config, wiring, outlets)).await?;
        transport::serve(own_address, tonic::service::Routes::new(RouterServer::new(Inquiries(actor.clone(), terms))))?;
        let node_link = tokio::spawn(links::follow_node(node, actor.clone()));
        let ended = async {
            tokio::select! {
                drained = is_drained => drained.map_err(|_| anyhow::anyhow!("the router actor panicked")),
                lost = node_link => Err(anyhow::anyhow!("the link to the node supervisor closed: {}", lost?.message())),
            }
        };
        Ok((Self { actor, next_request: Arc::default(), health }, ended))
    }

    pub fn submit(&self, submission: Submission) -> RequestHandle {
        let request = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let (handle, client) = RequestHandle::new(request, submission.tag.clone(), self.actor.clone());
        // If the actor is gone, so is `client`, and the handle says so.
        let _ = self.actor.cast(Message::Submit { request, submission: Box::new(submission), client });
        handle
    }

    /// No request that is submitted after this finds anything that was cached before it.
    pub fn flush_cache(&self) {
        let _ = self.actor.cast(Message::Event(Event::Flush));
    }

    /// Ends the requests with this id, or all, and returns how many choices that was.
    pub async fn abort(&self, id: Option<String>) -> usize {
        let (reply, count) = oneshot::channel();
        let _ = self.actor.cast(Message::Abort(id, reply));
        count.await.unwrap_or(0)
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.clone()
    }
}

struct Inquiries(ActorRef<Message>, watch::Receiver<Terms>);

#[tonic::async_trait]
impl router_server::Router for Inquiries {
    async fn present_terms(&self, _: Request<Empty>) -> Result<Response<Terms>, Status> {
        Ok(Response::new(*self.1.borrow()))
    }

    async fn unheld_requests(&self, _: Request<Empty>) -> Result<Response<Count>, Status> {
        let (reply, count) = oneshot::channel();
        let _ = self.0.cast(Message::CountUnheld(reply));
        Ok(Response::new(Count { count: count.await.map_err(|_| Status::unavailable("it is stopping"))? as u32 }))
    }

    async fn requests(&self, _: Request<Empty>) -> Result<Response<LiveList>, Status> {
        let (reply, entries) = oneshot::channel();
        let _ = self.0.cast(Message::List(reply));
        Ok(Response::new(LiveList { entries: entries.await.map_err(|_| Status::unavailable("it is stopping"))? }))
    }
}
