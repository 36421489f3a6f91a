//! A rank's connections to other ranks, in both directions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::protocol::Chunk;
use bulkhead_proto::Wire;
use bulkhead_proto::internal::rank_client::RankClient;
use bulkhead_proto::internal::rank_server::{Rank, RankServer};
use bulkhead_proto::internal::{Announcement, Empty, GatherPart, KvChunk, Receipt};
use bulkhead_proto::transport::{self, MAX_MESSAGE_BYTES};
use futures::stream::{BoxStream, StreamExt};
use ractor::ActorRef;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use crate::collective::Parts;
use crate::message::Message;
use crate::pages::Payload;
use crate::transfer_worker::ControlStream;

/// The KV cache manager gives a stalled hand-off up well before this. It only bounds the staged copy's life.
const PUT_TIMEOUT: Duration = Duration::from_secs(120);

/// Outgoing connections, by address. A restarted peer has the same address, and is simply connected to again.
#[derive(Default)]
pub struct Peers(HashMap<String, RankClient<Channel>>);

impl Peers {
    pub fn put(&mut self, address: &str, chunk: KvChunk) -> impl Future<Output = Result<(), String>> + use<> {
        let client = self.client(address);
        async move {
            let reply = tokio::time::timeout(PUT_TIMEOUT, client?.put(chunk)).await;
            reply
                .map_err(|_| "the receiver did not answer".to_owned())?
                .map(drop)
                .map_err(|status| transport::cause(&status))
        }
    }

    /// Opens a stream of collective parts. It closes when the sender is dropped.
    pub fn gather(&mut self, address: &str) -> mpsc::UnboundedSender<GatherPart> {
        let (parts, stream) = mpsc::unbounded_channel();
        // The old connection may be to the peer's last process, and not know it yet.
        self.0.remove(address);
        if let Ok(mut client) = self.client(address) {
            tokio::spawn(async move { client.gather(UnboundedReceiverStream::new(stream)).await });
        }
        parts
    }

    pub fn dial(&mut self, address: &str) -> ControlStream<Receipt, Announcement> {
        let (outgoing, stream) = mpsc::unbounded_channel();
        let (receipts, incoming) = mpsc::unbounded_channel();
        if let Ok(mut client) = self.client(address) {
            tokio::spawn(async move {
                if let Ok(reply) = client.carry(UnboundedReceiverStream::new(stream)).await {
                    relay(reply.into_inner(), receipts).await;
                }
            });
        }
        ControlStream { incoming, outgoing }
    }

    fn client(&mut self, address: &str) -> Result<RankClient<Channel>, String> {
        if !self.0.contains_key(address) {
            let channel = transport::channel(address).map_err(|error| error.to_string())?;
            self.0.insert(address.to_owned(), RankClient::new(channel));
        }
        Ok(self.0[address].clone())
    }
}

async fn relay<T>(mut stream: Streaming<T>, to: mpsc::UnboundedSender<T>) {
    while let Ok(Some(message)) = stream.message().await
        && to.send(message).is_ok()
    {}
}

pub fn serve(address: &str, actor: ActorRef<Message>, parts: Arc<Parts>) -> std::io::Result<()> {
    let service = RankServer::new(Service { actor, parts }).max_decoding_message_size(MAX_MESSAGE_BYTES);
    transport::serve(address, tonic::service::Routes::new(service))
}

struct Service {
    actor: ActorRef<Message>,
    parts: Arc<Parts>,
}

#[tonic::async_trait]
impl Rank for Service {
    type CarryStream = BoxStream<'static, Result<Receipt, Status>>;

    async fn put(&self, request: Request<KvChunk>) -> Result<Response<Empty>, Status> {
        let KvChunk { chunk, data } = request.into_inner();
        let (reply, written) = oneshot::channel();
        let _ = self.actor.cast(Message::Chunk(Chunk::from_wire(chunk)?, Payload::Bytes(data), reply));
        let outcome = written.await.map_err(|_| Status::unavailable("the receiving rank is stopping"))?;
        outcome.map(|()| Response::new(Empty {})).map_err(Status::failed_precondition)
    }

    async fn carry(&self, request: Request<Streaming<Announcement>>) -> Result<Response<Self::CarryStream>, Status> {
        let (outgoing, stream) = mpsc::unbounded_channel();
        let (announcements, incoming) = mpsc::unbounded_channel();
        tokio::spawn(relay(request.into_inner(), announcements));
        let _ = self.actor.cast(Message::Dialled(ControlStream { incoming, outgoing }));
        Ok(Response::new(UnboundedReceiverStream::new(stream).map(Ok).boxed()))
    }

    async fn gather(&self, request: Request<Streaming<GatherPart>>) -> Result<Response<Empty>, Status> {
        let mut stream = request.into_inner();
        while let Some(part) = stream.message().await? {
            self.parts.deliver(part);
        }
        Ok(Response::new(Empty {}))
    }
}
