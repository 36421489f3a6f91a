//! The node's gRPC services. Each only decodes a message and passes it to the actor that it is for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bulkhead_core::protocol::Blame;
use bulkhead_core::{AttemptId, GroupId, LinkId, kv, scheduler};
use bulkhead_proto::internal::from_rank::{Hello, Kind};
use bulkhead_proto::internal::group_server::{Group, GroupServer};
use bulkhead_proto::internal::kv_cache_server::{KvCache, KvCacheServer};
use bulkhead_proto::internal::node_server::{Node, NodeServer};
use bulkhead_proto::internal::scheduler_server::{Scheduler, SchedulerServer};
use bulkhead_proto::internal::{
    ClusterView, Empty, Fault, FromRank, HostOrder, HostedExit, LiveList, Orders, PeerEnvelope, Reports, ToRank,
};
use bulkhead_proto::transport::MAX_MESSAGE_BYTES;
use bulkhead_proto::{Malformed, Wire};
use futures::stream::{BoxStream, Stream, StreamExt};
use ractor::{ActorRef, ActorStatus};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::{UnboundedReceiverStream, WatchStream};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::ChildFactory;
use crate::board::StatusBoard;
use crate::child::{Child, Exit};
use crate::group::{GroupHandle, KvMessage, RankLink, RankReport, SchedulerMessage, SupervisorMessage};
use crate::node_message::NodeMessage;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// A group's own node may hear of a new plan a moment before a node that is to host one of its ranks.
const TOPOLOGY_LAG: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Services {
    pub node: ActorRef<NodeMessage>,
    pub board: StatusBoard,
    groups: watch::Receiver<BTreeMap<GroupId, GroupHandle>>,
    factory: Arc<dyn ChildFactory>,
    next_link: Arc<AtomicU64>,
}

impl Services {
    pub fn new(
        node: ActorRef<NodeMessage>,
        groups: watch::Receiver<BTreeMap<GroupId, GroupHandle>>,
        board: StatusBoard,
        factory: Arc<dyn ChildFactory>,
    ) -> Self {
        Self { node, board, groups, factory, next_link: Arc::default() }
    }

    pub fn add_to(&self, routes: Routes) -> Routes {
        routes
            .add_service(SchedulerServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(GroupServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(KvCacheServer::new(self.clone()))
            .add_service(NodeServer::new(self.clone()))
    }

    fn group(&self, id: u32) -> Result<GroupHandle, Status> {
        let group = self.groups.borrow().get(&GroupId(id)).cloned();
        group.ok_or_else(|| Status::not_found(format!("there is no group {id}")))
    }
}

fn reply_with<T: 'static>(stream: impl Stream<Item = T> + Send + 'static) -> Result<Response<Replies<T>>, Status> {
    Ok(Response::new(stream.map(Ok).boxed()))
}

#[tonic::async_trait]
impl Scheduler for Services {
    type AttachStream = Replies<Reports>;

    async fn attach(&self, request: Request<Streaming<Orders>>) -> Result<Response<Replies<Reports>>, Status> {
        let mut incoming = request.into_inner();
        let group = incoming.message().await?.ok_or(Malformed("Orders"))?.group;
        let actors = self.group(group)?.actors().ok_or_else(|| Status::unavailable("the group is between epochs"))?;
        let link = LinkId(self.next_link.fetch_add(1, Ordering::Relaxed));
        let (reports, outgoing) = mpsc::unbounded_channel();
        let _ = actors.scheduler.cast(SchedulerMessage::Attach(link, reports));
        tokio::spawn(async move {
            let tell = |event| actors.scheduler.cast(SchedulerMessage::Event(event)).is_ok();
            while let Ok(Some(message)) = incoming.message().await
                && let Ok(orders) = Wire::from_wire(message.orders)
                && tell(scheduler::Event::Orders { link, orders })
            {}
            tell(scheduler::Event::Detached { link });
        });
        reply_with(UnboundedReceiverStream::new(outgoing))
    }
}

#[tonic::async_trait]
impl KvCache for Services {
    async fn tell(&self, request: Request<PeerEnvelope>) -> Result<Response<Empty>, Status> {
        let PeerEnvelope { from, to, attempt, message } = request.into_inner();
        let event =
            kv::Event::Peer { from: GroupId(from), attempt: AttemptId(attempt), message: Wire::from_wire(message)? };
        if let Some(actors) = self.group(to)?.actors() {
            let _ = actors.kv.cast(KvMessage::Event(event));
        }
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl Group for Services {
    type EnlistStream = Replies<ToRank>;

    async fn enlist(&self, request: Request<Streaming<FromRank>>) -> Result<Response<Replies<ToRank>>, Status> {
        let mut incoming = request.into_inner();
        let Some(FromRank { kind: Some(Kind::Hello(hello)), .. }) = incoming.message().await? else {
            return Err(Malformed("Hello").into());
        };
        let group = self.group(hello.group)?;
        let (commands, outgoing) = mpsc::unbounded_channel();
        tell_supervisor(&group, hello, RankReport::Enlisted(RankLink(commands)));
        tokio::spawn(async move {
            while let Ok(Some(message)) = incoming.message().await
                && relay(&group, hello, message).is_ok()
            {}
        });
        reply_with(UnboundedReceiverStream::new(outgoing))
    }
}

fn relay(group: &GroupHandle, sender: Hello, FromRank { epoch, kind }: FromRank) -> Result<(), Malformed> {
    let rank = sender.rank as usize;
    let actors = group.actors().filter(|actors| actors.epoch.0 == epoch);
    match (kind.ok_or(Malformed("FromRank"))?, actors) {
        (Kind::Stepped(result), Some(actors)) => {
            let event = scheduler::Event::Stepped { rank, result: Wire::from_wire(result)? };
            let _ = actors.scheduler.cast(SchedulerMessage::Event(event));
        }
        (Kind::Transfer(note), Some(actors)) => {
            let _ = actors.kv.cast(KvMessage::Event(kv::Event::Rank { rank, note: Wire::from_wire(note)? }));
        }
        (Kind::Links(links), Some(_)) => tell_supervisor(group, sender, RankReport::Links(links)),
        (Kind::Stepped(_) | Kind::Transfer(_) | Kind::Links(_), None) | (Kind::Hello(_), _) => {}
        (Kind::Loaded(loaded), _) => tell_supervisor(group, sender, RankReport::Loaded(loaded)),
        (Kind::Remark(remark), _) => tell_supervisor(group, sender, RankReport::Remark(remark)),
        (Kind::CannotLoad(cause), _) => tell_supervisor(group, sender, RankReport::CannotLoad(cause)),
        (Kind::Heartbeat(heartbeat), _) => {
            tell_supervisor(group, sender, RankReport::Heartbeat(Wire::from_wire(heartbeat)?))
        }
    }
    Ok(())
}

fn tell_supervisor(group: &GroupHandle, sender: Hello, report: RankReport) {
    let _ = group.supervisor.cast(SupervisorMessage::FromRank { sender, report });
}

#[tonic::async_trait]
impl Node for Services {
    type WatchStream = Replies<ClusterView>;

    async fn watch(&self, request: Request<Streaming<Empty>>) -> Result<Response<Replies<ClusterView>>, Status> {
        let mut answers = request.into_inner();
        let node = self.node.clone();
        tokio::spawn(async move {
            while let Ok(Some(Empty {})) = answers.message().await {
                let _ = node.cast(NodeMessage::RouterAnswered);
            }
        });
        reply_with(WatchStream::new(self.board.subscribe()))
    }

    async fn status(&self, _: Request<Empty>) -> Result<Response<ClusterView>, Status> {
        // The process may stay, as a stand-in for a successor.
        if self.node.get_status() > ActorStatus::Running {
            return Err(Status::unavailable("it has stopped"));
        }
        Ok(Response::new(self.board.view()))
    }

    async fn stop(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        let _ = self.node.cast(NodeMessage::Drain { then_stop: true });
        Ok(Response::new(Empty {}))
    }

    async fn drain(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        let _ = self.node.cast(NodeMessage::Drain { then_stop: false });
        Ok(Response::new(Empty {}))
    }

    async fn host(&self, request: Request<Streaming<HostOrder>>) -> Result<Response<HostedExit>, Status> {
        let mut orders = request.into_inner();
        let mut views = self.board.subscribe();
        let HostOrder { group, rank, life, .. } = orders.message().await?.ok_or(Malformed("HostOrder"))?;
        let is_known = views.wait_for(|view| view.groups.iter().any(|known| known.id == group));
        let _ = tokio::time::timeout(TOPOLOGY_LAG, is_known).await.map(drop);
        let (on_exit, mut exited) = oneshot::channel();
        let launch = self.factory.rank(GroupId(group), rank as usize, life);
        let process = Child::start(launch, |exit| _ = on_exit.send(exit));
        loop {
            tokio::select! {
                Ok(Exit { cause, blame }) = &mut exited => {
                    return Ok(Response::new(HostedExit { cause, is_own_fault: blame == Blame::Fault }));
                }
                order = orders.message() => match order? {
                    Some(HostOrder { freezes: true, .. }) => process.iter().for_each(Child::freeze),
                    Some(_) => process.iter().for_each(Child::kill),
                    None => return Err(Status::cancelled("its group has let it go")),
                },
            }
        }
    }

    async fn sub_requests(&self, _: Request<Empty>) -> Result<Response<LiveList>, Status> {
        let mut entries = Vec::new();
        let crews: Vec<_> = self.groups.borrow().values().filter_map(GroupHandle::actors).collect();
        for actors in crews {
            let (reply, sub_requests) = oneshot::channel();
            let _ = actors.scheduler.cast(SchedulerMessage::SubRequests(reply));
            entries.extend(sub_requests.await.unwrap_or_default());
        }
        Ok(Response::new(LiveList { entries }))
    }

    async fn drill(&self, request: Request<Fault>) -> Result<Response<Empty>, Status> {
        let fault = request.into_inner();
        let message = SupervisorMessage::Drill { fault: fault.kind(), rank: fault.rank as usize };
        let _ = self.group(fault.group)?.supervisor.cast(message);
        Ok(Response::new(Empty {}))
    }
}
