//! The router's streams: one to the node supervisor, and one to each group's scheduler for each epoch.

use std::time::Duration;

use bulkhead_core::GroupId;
use bulkhead_core::router::{Availability, Event};
use bulkhead_core::supervision::TIME_OUT;
use bulkhead_proto::Wire;
use bulkhead_proto::internal::node_client::NodeClient;
use bulkhead_proto::internal::scheduler_client::SchedulerClient;
use bulkhead_proto::internal::{ClusterView, GroupState, GroupView, Orders};
use bulkhead_proto::transport::{self, MAX_MESSAGE_BYTES};
use ractor::ActorRef;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use super::message::Message;

/// How soon a link that broke is tried again, if the view has not changed by then.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Passes views on until the stream breaks, and returns why it did. Each group in them gets a follower.
pub async fn follow_node(node: Channel, router: ActorRef<Message>) -> Status {
    let (answers, outgoing) = mpsc::unbounded_channel();
    let post = watch::Sender::<ClusterView>::default();
    let follow = async {
        let mut views = NodeClient::new(node).watch(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        while let Some(view) = views.message().await? {
            let _ = router.cast(Message::View(Box::new(view.clone()), answers.clone()));
            let before = post.send_replace(view.clone());
            for new in view.groups.into_iter().filter(|group| before.groups.iter().all(|old| old.id != group.id)) {
                let supervisor = transport::channel(&new.terms.unwrap_or_default().address)?;
                tokio::spawn(follow_group(supervisor, GroupId(new.id), post.subscribe(), router.clone()));
            }
        }
        Ok(())
    };
    follow.await.err().unwrap_or_else(|| Status::unavailable("it has stopped"))
}

/// Until the group leaves the view.
async fn follow_group(
    supervisor: Channel,
    group: GroupId,
    mut views: watch::Receiver<ClusterView>,
    router: ActorRef<Message>,
) {
    let mut client = SchedulerClient::new(supervisor).max_decoding_message_size(MAX_MESSAGE_BYTES);
    while views.has_changed().is_ok() {
        let own = |view: &&GroupView| view.id == group.0;
        let state = views.borrow_and_update().groups.iter().find(own).map(|view| (view.state(), view.unreachable));
        let availability = match state {
            None => return,
            Some((GroupState::Ready, _)) => {
                let _ = attach(&mut client, group, &router).await;
                let _ = router.cast(Message::Detached(group, Availability::Expected));
                let _ = tokio::time::timeout(RETRY_AFTER, views.changed()).await;
                continue;
            }
            // A node that cannot be reached may be back at any moment.
            Some((GroupState::OutOfService, false)) => Availability::OutOfService { retry_in: TIME_OUT },
            Some(_) => Availability::Expected,
        };
        let _ = router.cast(Message::Detached(group, availability));
        let _ = views.changed().await;
    }
}

async fn attach(
    client: &mut SchedulerClient<Channel>,
    group: GroupId,
    router: &ActorRef<Message>,
) -> Result<(), Status> {
    let (orders, outgoing) = mpsc::unbounded_channel();
    let _ = orders.send(Orders { group: group.0, orders: Vec::new() });
    let mut incoming = client.attach(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    // A scheduler that is ready says so with an empty message.
    if incoming.message().await?.is_some() {
        let _ = router.cast(Message::Attached(group, orders));
    }
    while let Some(message) = incoming.message().await? {
        let _ = router.cast(Message::Event(Event::Reports { group, reports: Wire::from_wire(message.reports)? }));
    }
    Ok(())
}
