//! What the router's actor can be told.

use bulkhead_core::router::{Availability, Event, Submission};
use bulkhead_core::{GroupId, RequestId};
use bulkhead_proto::internal::{ClusterView, Empty, Live, Orders};
use tokio::sync::{mpsc, oneshot};

use super::client::Client;

pub enum Message {
    Submit {
        request: RequestId,
        submission: Box<Submission>,
        client: Client,
    },
    Event(Event),
    Attached(GroupId, mpsc::UnboundedSender<Orders>),
    Detached(GroupId, Availability),
    /// The answer shows the node that this actor is alive, and not only its process.
    View(Box<ClusterView>, mpsc::UnboundedSender<Empty>),
    /// The answer is how many choices it ended.
    Abort(Option<String>, oneshot::Sender<usize>),
    List(oneshot::Sender<Vec<Live>>),
    CountUnheld(oneshot::Sender<usize>),
    Tick,
    /// It comes several times in each `supervision.watchdog`.
    Look,
}
