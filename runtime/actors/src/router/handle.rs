//! The gateway's end of one request's updates, with back-pressure and cancellation.

use bulkhead_core::router::{Event, Failure, Update};
use bulkhead_core::{RequestId, Tag};
use ractor::ActorRef;
use tokio::sync::mpsc;

use super::client::{Client, SharedBacklog};
use super::message::Message;

/// While it catches up, the router hears of its progress this often, and so does not take it for gone.
const TELL_EVERY: usize = 16;

/// The gateway's end. Dropping it cancels the request.
pub struct RequestHandle {
    request: RequestId,
    router: ActorRef<Message>,
    updates: mpsc::UnboundedReceiver<Update>,
    backlog: SharedBacklog,
}

impl RequestHandle {
    pub(super) fn new(request: RequestId, tag: Tag, router: ActorRef<Message>) -> (Self, Client) {
        let (sender, updates) = mpsc::unbounded_channel();
        let backlog = SharedBacklog::default();
        (
            Self { request, router, updates, backlog: backlog.clone() },
            Client { tag, recovery: None, updates: sender, backlog },
        )
    }

    pub async fn next(&mut self) -> Update {
        let Some(update) = self.updates.recv().await else { return Update::Failed(Failure::ShutDown) };
        let mut backlog = self.backlog.lock();
        backlog.updates -= 1;
        if backlog.paused && backlog.updates.is_multiple_of(TELL_EVERY) {
            backlog.paused = backlog.updates > 0;
            let _ = self.router.cast(Message::Event(Event::Pause { request: self.request, paused: backlog.paused }));
        }
        update
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        if !self.updates.is_closed() {
            let _ = self.router.cast(Message::Event(Event::Cancel { request: self.request }));
        }
    }
}
