//! The rank actor. It takes its group's commands strictly in order, which is what keeps a hand-off's reads and
//! writes off pages that have been given to someone else.

use std::sync::{Arc, Mutex};

use anyhow::Context;
use bulkhead_core::protocol::{Chunk, Command, RankHeads, TransferNote};
use bulkhead_core::rank::Delivery;
use bulkhead_core::{AttemptId, Epoch, PageId};
use bulkhead_ops::{Alone, Collective, Halt};
use bulkhead_platform::SharedMemory;
use bulkhead_proto::internal::from_rank::{Hello, Kind};
use bulkhead_proto::internal::group_client::GroupClient;
use bulkhead_proto::internal::{FromRank, KvChunk, Receipt};
use bulkhead_proto::{PROTOCOL_VERSION, Wire, transport};
use futures::future::{Either, try_join_all};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::collective::{NetworkCollective, Parts, SharedCollective, StageLink, Streams};
use crate::compute::{ComputeEvent, ComputeJob, ComputeThread};
use crate::disk::{DiskTier, Fetch};
use crate::host_tier::HostCopy;
use crate::link_retries::LinkRetries;
use crate::message::{Cache, Message};
use crate::pages::{Pages, Payload};
use crate::peers::{self, Peers};
use crate::status::RankStatus;
use crate::transfer_worker::TransferWorkers;
use crate::transfers::Fence;
use crate::{Device, RankConfig};

/// Serves until the link to the group closes.
pub async fn run(config: RankConfig) -> anyhow::Result<()> {
    bulkhead_platform::keep_freed_memory();
    let (group, outgoing) = mpsc::unbounded_channel();
    let group = GroupLink(group);
    let rank = config.shard.rank as u32;
    let pid = std::process::id();
    let hello = Hello { group: config.group.0, rank, pid, life: config.life, protocol: PROTOCOL_VERSION };
    group.send(Epoch::default(), Kind::Hello(hello));
    let mut client = GroupClient::new(transport::channel(&config.node_address)?)
        .max_decoding_message_size(transport::MAX_MESSAGE_BYTES);
    let (actor, stopped) = Actor::spawn(None, RankActor, (config, group)).await?;
    let relay = async {
        let mut commands = client.enlist(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        while let Ok(Some(message)) = commands.message().await {
            let _ = actor.cast(Message::Command(Epoch(message.epoch), Wire::from_wire(message.command)?));
        }
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = relay => outcome.context("the link to the group failed"),
        _ = stopped => anyhow::bail!("the rank actor stopped"),
    }
}

#[derive(Clone)]
struct GroupLink(mpsc::UnboundedSender<FromRank>);

impl GroupLink {
    fn send(&self, epoch: Epoch, kind: Kind) {
        // If the link has closed, the process is about to exit.
        let _ = self.0.send(FromRank { epoch: epoch.0, kind: Some(kind) });
    }

    fn note(&self, epoch: Epoch, note: TransferNote) {
        self.send(epoch, Kind::Transfer(note.to_wire()));
    }
}

struct RankActor;

struct Rank {
    config: RankConfig,
    group: GroupLink,
    epoch: Epoch,
    status: Arc<RankStatus>,
    compute: ComputeThread,
    cache: Option<Cache>,
    peers: Peers,
    /// A rank on a card has them during an epoch.
    transfer_workers: Option<TransferWorkers>,
    link_retries: Arc<Mutex<LinkRetries>>,
    /// After every copy whose pages the group may have given to someone else.
    fence: Fence,
    segment: Option<Arc<SharedMemory>>,
    parts: Arc<Parts>,
}

impl Actor for RankActor {
    type Msg = Message;
    type State = Rank;
    type Arguments = (RankConfig, GroupLink);

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        (config, group): Self::Arguments,
    ) -> Result<Rank, ActorProcessingErr> {
        let status = Arc::<RankStatus>::default();
        let parts = Arc::<Parts>::default();
        peers::serve(&config.own_address, myself.clone(), Arc::clone(&parts))?;
        let link = group.clone();
        let compute = ComputeThread::start(config.clone(), Arc::clone(&status), move |event| match event {
            ComputeEvent::Loaded(loaded, cache) => {
                let _ = myself.cast(Message::Loaded(cache));
                link.send(Epoch::default(), Kind::Loaded(loaded));
            }
            ComputeEvent::CannotLoad(error) => link.send(Epoch::default(), Kind::CannotLoad(format!("{error:#}"))),
            ComputeEvent::Remark(remark) => link.send(Epoch::default(), Kind::Remark(remark)),
            ComputeEvent::Stepped(epoch, result) => link.send(epoch, Kind::Stepped(result.to_wire())),
        })?;
        let segment = config.segment.map(SharedMemory::inherit).transpose()?.map(Arc::new);
        Ok(Rank {
            config,
            group,
            epoch: Epoch::default(),
            status,
            compute,
            cache: None,
            peers: Peers::default(),
            transfer_workers: None,
            link_retries: Arc::default(),
            fence: Fence::default(),
            segment,
            parts,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        rank: &mut Rank,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Loaded(cache) => rank.cache = Some(*cache),
            Message::Command(epoch, command) => rank.obey(epoch, command, myself),
            Message::Chunk(chunk, payload, reply) => rank.receive(&chunk, payload, reply),
            Message::Read { epoch, attempt, first, chunks } => rank.send(epoch, attempt, first, chunks),
            Message::Dialled(line) => {
                let deliver = move |chunk, transfer_buffer| {
                    let (reply, written) = oneshot::channel();
                    let _ = myself.cast(Message::Chunk(chunk, Payload::TransferBuffer(transfer_buffer), reply));
                    written.blocking_recv().map_err(|_| "the receiving rank is stopping")?
                };
                if let Some(transfer_workers) = &rank.transfer_workers {
                    transfer_workers.accept(line, deliver);
                }
            }
        }
        Ok(())
    }
}

impl Rank {
    fn obey(&mut self, epoch: Epoch, command: Command, myself: ActorRef<Message>) {
        match command {
            Command::Probe {} => self.group.send(epoch, Kind::Heartbeat(self.status.heartbeat().to_wire())),
            Command::Join { peers } => self.join(epoch, &peers),
            Command::Reload { loadout } => {
                self.cache = None;
                let loadout = serde_json::from_str(&loadout).expect("its group speaks the same protocol");
                self.compute.give(ComputeJob::Reload(loadout));
            }
            Command::Exit {} => {
                let disk_tier = self.cache.as_ref().and_then(|cache| cache.disk_tier.clone());
                std::thread::spawn(move || {
                    disk_tier.iter().for_each(DiskTier::finish);
                    bulkhead_platform::exit_at_once(0)
                });
            }
            _ if self.status.check_epoch(epoch).is_err() => {}
            Command::Leave {} => {
                self.status.set_epoch(None);
                self.transfer_workers = None;
                self.cache().inbox.close_all();
            }
            Command::Step { plan } => self.compute.give(ComputeJob::Step(epoch, plan, self.fence.clone())),
            Command::Masks { masks } => self.compute.give(ComputeJob::Masks(epoch, masks)),
            Command::ReleaseMemory { pages } => self.rest(&pages),
            Command::Expect { attempt, pages } => {
                self.cache().pages.make_ready(&pages);
                self.cache().inbox.expect(attempt, pages);
                self.group.note(epoch, TransferNote::Expecting { attempt });
            }
            Command::Close { attempt } => {
                self.cache().inbox.close(attempt);
                self.raise_fence();
            }
            Command::Send { attempt, first, pages, routes } => self.read(attempt, first, pages, routes, myself),
            Command::Copy { copy_id, to_host, pages, slots } => {
                let done = Box::new(self.after_copy(move |()| TransferNote::Copied { copy_id }));
                let host_copy = HostCopy {
                    epoch,
                    after: self.fence.clone(),
                    to_host,
                    pairs: pages.into_iter().zip(slots).collect(),
                    done,
                };
                self.cache().host_tier.as_ref().expect("only a group with a host tier copies").give(host_copy);
            }
            Command::Store { copy_id, keys, pages, state } => {
                let done = self.after_copy(move |()| TransferNote::Copied { copy_id });
                self.disk_tier().store((keys, pages, state), done);
            }
            Command::Fetch { copy_id, keys, pages, state, patience } => {
                let done = self.after_copy(move |pages: usize| TransferNote::Fetched { copy_id, pages: pages as u32 });
                let fetch = Fetch { epoch, after: self.fence.clone(), keys, pages, state, patience };
                self.disk_tier().fetch(fetch, done);
            }
            Command::ClearDisk {} => self.disk_tier().clear(),
        }
    }

    /// What a copy between tiers ends with.
    fn after_copy<T, Note: FnOnce(T) -> TransferNote>(
        &mut self,
        note: Note,
    ) -> impl FnOnce(Result<T, Halt>) + use<T, Note> {
        let (group, epoch, failure) = (self.group.clone(), self.epoch, self.cache().failure.clone());
        move |outcome| match outcome {
            Ok(done) => group.note(epoch, note(done)),
            Err(Halt::Aborted) => {}
            Err(Halt::Device(cause)) => failure.exit(&cause),
        }
    }

    fn disk_tier(&mut self) -> &DiskTier {
        self.cache().disk_tier.as_ref().expect("only a group with a disk cache uses one")
    }

    fn join(&mut self, epoch: Epoch, addresses: &[String]) {
        self.epoch = epoch;
        self.status.set_epoch(Some(epoch));
        self.raise_fence();
        let group = self.group.clone();
        let retries = Arc::clone(&self.link_retries);
        if let (Pages::Cuda(pages), Device::Cuda(gpu)) = (self.cache().pages.clone(), &self.config.device) {
            let report = move |outcome: Result<_, _>| group.send(epoch, Kind::Links(Receipt { error: outcome.err() }));
            self.transfer_workers = Some(TransferWorkers::new(pages, gpu.watchdog, retries, report));
        }
        let shard = self.config.shard;
        let (place, status) = (shard.place(), Arc::clone(&self.status));
        let connect: Box<dyn FnOnce() -> Box<dyn Collective> + Send> = match self.segment.clone() {
            _ if place.ranks == 1 => Box::new(|| Box::new(Alone)),
            Some(memory) => Box::new(move || Box::new(SharedCollective::join(memory, place, epoch, status))),
            None => {
                let first_rank = shard.rank - place.rank;
                let others = (first_rank..).take(place.ranks).filter(|peer| *peer != shard.rank);
                let streams = self.streams(others, addresses);
                Box::new(move || Box::new(NetworkCollective { streams, first_rank }))
            }
        };
        let next = (!shard.is_last_stage()).then_some(shard.rank + place.ranks);
        let stage_link =
            (shard.parallelism.pp > 1).then(|| StageLink { shard, streams: self.streams(next.into_iter(), addresses) });
        self.compute.give(ComputeJob::Join(epoch, connect, stage_link));
    }

    fn streams(&mut self, to: impl Iterator<Item = usize>, addresses: &[String]) -> Streams {
        Streams {
            rank: self.config.shard.rank,
            epoch: self.epoch,
            outgoing: to.map(|peer| (peer, self.peers.gather(&addresses[peer]))).collect(),
            parts: Arc::clone(&self.parts),
            status: Arc::clone(&self.status),
        }
    }

    fn rest(&mut self, pages: &[PageId]) {
        self.compute.give(ComputeJob::ForgetSequences);
        bulkhead_platform::return_freed_memory();
        // SAFETY: the pages are free, and any command that uses them again comes after this one.
        unsafe { self.cache().pages.discard(pages) };
    }

    /// The manager may release the pages as soon as it has sent this command.
    fn read(
        &mut self,
        attempt: AttemptId,
        first: u32,
        pages: Vec<PageId>,
        routes: Vec<RankHeads>,
        myself: ActorRef<Message>,
    ) {
        let may_use_nccl = matches!(&self.config.device, Device::Cuda(gpu) if gpu.hands_off_by_nccl);
        let mut is_linked = |address: &str| {
            let transfer_workers = self.transfer_workers.as_mut().filter(|_| may_use_nccl);
            transfer_workers
                .is_some_and(|transfer_workers| transfer_workers.reaches(address, || self.peers.dial(address)))
        };
        let routes: Vec<_> = routes.into_iter().map(|route| (is_linked(&route.address), route)).collect();
        let epoch = self.epoch;
        let failure = self.cache().failure.clone();
        let cache = self.cache();
        let pool = cache.pages.clone();
        let locate = |route: &RankHeads| cache.inbox.locate(&route.heads, &route.bytes).expect("a rank sends its own");
        let routes = Vec::from_iter(routes.into_iter().map(|(is_linked, route)| (is_linked, locate(&route), route)));
        cache.transfers.run(move || {
            let read = |(is_linked, part, RankHeads { address, heads, bytes })| {
                // SAFETY: only finished pages are sent, and whatever reuses them comes after this copy.
                let payload = unsafe { pool.read(&pages, &part, is_linked) };
                let chunk = Chunk { attempt, pages: first..first + pages.len() as u32, heads, bytes };
                (address, chunk, payload.unwrap_or_else(|halt| failure.exit(&halt)))
            };
            let _ =
                myself.cast(Message::Read { epoch, attempt, first, chunks: routes.into_iter().map(read).collect() });
        });
        self.raise_fence();
    }

    fn send(&mut self, epoch: Epoch, attempt: AttemptId, first: u32, chunks: Vec<(String, Chunk, Payload)>) {
        if self.status.check_epoch(epoch).is_err() {
            return;
        }
        let put = |(address, chunk, payload): (String, Chunk, Payload)| match payload {
            Payload::Bytes(data) => Either::Left(self.peers.put(&address, KvChunk { chunk: chunk.to_wire(), data })),
            Payload::TransferBuffer(transfer_buffer) => Either::Right(
                self.transfer_workers.as_ref().expect("it is linked").send(&address, chunk, transfer_buffer),
            ),
        };
        let puts = Vec::from_iter(chunks.into_iter().map(put));
        let group = self.group.clone();
        tokio::spawn(async move {
            group.note(epoch, TransferNote::Sent { attempt, first, error: try_join_all(puts).await.err() });
        });
    }

    fn receive(&mut self, chunk: &Chunk, payload: Payload, reply: oneshot::Sender<Result<(), String>>) {
        let delivery = match self.accept(chunk, &payload) {
            Ok(delivery) => delivery,
            Err(why) => return drop(reply.send(Err(why))),
        };
        let group = self.group.clone();
        let epoch = self.epoch;
        let attempt = chunk.attempt;
        let failure = self.cache().failure.clone();
        let pool = self.cache().pages.clone();
        self.cache().transfers.run(move || {
            // SAFETY: the pages of an open hand-off are held for it alone, and whatever follows its closing comes after
            // this copy.
            unsafe { pool.write(&delivery.pages, &delivery.part, &payload) }.unwrap_or_else(|halt| failure.exit(&halt));
            if delivery.completes {
                group.note(epoch, TransferNote::Received { attempt });
            }
            let _ = reply.send(Ok(()));
        });
    }

    fn accept(&mut self, chunk: &Chunk, payload: &Payload) -> Result<Delivery, String> {
        let cache = self.cache.as_mut().ok_or("the receiving rank is still loading")?;
        let page_bytes = chunk.heads.len() * chunk.bytes.len();
        if page_bytes.checked_mul(chunk.pages.len()) != Some(payload.bytes()) {
            return Err("the chunk's size does not match its pages and heads".into());
        }
        cache.inbox.accept(chunk).map_err(|why| why.to_string())
    }

    fn raise_fence(&mut self) {
        self.fence = self.cache().transfers.fence();
    }

    fn cache(&mut self) -> &mut Cache {
        self.cache.as_mut().expect("an epoch begins only when every rank has loaded")
    }
}
