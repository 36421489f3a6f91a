//! Hand-offs from card to card, over NCCL.
//!
//! Each pair of ranks has a communicator, with a thread at each end and a gRPC stream beside it. The sender announces
//! a chunk and sends it, and the receiver always receives it, and only then asks whether it is still wanted. So a
//! cancellation never leaves a send without its receive. If the stream closes or an epoch ends, both ends abort.
//!
//! Chunks go through host memory while a link is connecting, and if it cannot connect.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_core::protocol::Chunk;
use bulkhead_cuda::{DevicePages, Link, NcclId, TransferBuffer};
use bulkhead_ops::Halt;
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{Announcement, Receipt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};

use crate::link_retries::LinkRetries;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);
/// Or `watchdog`, if that is less: a transfer that hangs holds its card's NCCL lock, and with that the rank's steps.
const CARRY_TIMEOUT: Duration = Duration::from_secs(8);
/// NCCL makes its connections at their first use.
const GREETING_BYTES: usize = 16;

type Outcome = Result<(), String>;

/// One end of the gRPC stream.
pub struct ControlStream<In, Out> {
    pub incoming: mpsc::UnboundedReceiver<In>,
    pub outgoing: mpsc::UnboundedSender<Out>,
}

/// A rank's links, for one epoch. Dropping it ends them all.
pub struct TransferWorkers {
    pages: Arc<DevicePages>,
    carry_timeout: Duration,
    epoch: watch::Sender<()>,
    senders: HashMap<String, mpsc::UnboundedSender<SendJob>>,
    /// How each peer's last attempt to connect went. One that is connecting has no entry.
    connected: Arc<Mutex<BTreeMap<String, Outcome>>>,
    retries: Arc<Mutex<LinkRetries>>,
    report: Arc<dyn Fn(Outcome) + Send + Sync>,
}

struct SendJob {
    chunk: Chunk,
    transfer_buffer: TransferBuffer,
    done: oneshot::Sender<Outcome>,
}

impl TransferWorkers {
    /// `report` hears whether every link that was tried has connected.
    pub fn new(
        pages: Arc<DevicePages>,
        watchdog: Duration,
        retries: Arc<Mutex<LinkRetries>>,
        report: impl Fn(Outcome) + Send + Sync + 'static,
    ) -> Self {
        let epoch = watch::Sender::new(());
        let senders = HashMap::new();
        Self {
            pages,
            carry_timeout: CARRY_TIMEOUT.min(watchdog),
            epoch,
            senders,
            connected: Arc::default(),
            retries,
            report: Arc::new(report),
        }
    }

    /// Whether there is a link to this rank. If there is none, it starts one on the line that `dial` opens.
    pub fn reaches(&mut self, address: &str, dial: impl FnOnce() -> ControlStream<Receipt, Announcement>) -> bool {
        let mut connected = self.connected.lock().expect("a panic ends the process");
        if self.senders.get(address).is_some_and(|jobs| !jobs.is_closed()) {
            return connected.get(address) == Some(&Ok(()));
        }
        let retries = self.retries.lock().expect("a panic ends the process");
        if !retries.may_try(address, Instant::now()) {
            if let Some(cause) = retries.cause(address).filter(|_| !connected.contains_key(address)) {
                connected.insert(address.into(), Err(cause));
                (self.report)(connected.values().try_for_each(Clone::clone));
            }
            return false;
        }
        connected.remove(address);
        let (jobs, queue) = mpsc::unbounded_channel();
        self.senders.insert(address.into(), jobs);
        let address = address.to_owned();
        let all = Arc::clone(&self.connected);
        let report = Arc::clone(&self.report);
        let retries = Arc::clone(&self.retries);
        self.start(dial(), move |end| {
            end.send_all(queue, |outcome| {
                let mut all = all.lock().expect("a panic ends the process");
                let mut retries = retries.lock().expect("a panic ends the process");
                retries.note(&address, outcome, Instant::now());
                all.insert(address.clone(), retries.cause(&address).map_or(Ok(()), Err));
                report(all.values().try_for_each(Clone::clone));
            });
        });
        false
    }

    pub fn send(
        &self,
        address: &str,
        chunk: Chunk,
        transfer_buffer: TransferBuffer,
    ) -> impl Future<Output = Outcome> + use<> {
        let (done, outcome) = oneshot::channel();
        let _ = self.senders[address].send(SendJob { chunk, transfer_buffer, done });
        async { outcome.await.unwrap_or_else(|_| Err("the NCCL link broke".into())) }
    }

    /// Takes chunks from a peer that has dialled, and has `deliver` write each.
    pub fn accept(
        &self,
        line: ControlStream<Announcement, Receipt>,
        deliver: impl Fn(Chunk, TransferBuffer) -> Outcome + Send + 'static,
    ) {
        self.start(line, move |mut end| {
            let error = end.receive_all(deliver).err().map(|halt| halt.to_string());
            let _ = end.line.outgoing.send(Receipt { error });
        });
    }

    fn start<In: Send + 'static, Out: Send + 'static>(
        &self,
        line: ControlStream<In, Out>,
        run: impl FnOnce(End<In, Out>) + Send + 'static,
    ) {
        let end = End {
            line,
            pages: Arc::clone(&self.pages),
            carry_timeout: self.carry_timeout,
            epoch: self.epoch.subscribe(),
            runtime: Handle::current(),
        };
        // With no thread the line closes, and the chunks go through host memory.
        let _ = std::thread::Builder::new().name("transfer".into()).spawn(|| run(end));
    }
}

/// What a link's thread has.
struct End<In, Out> {
    line: ControlStream<In, Out>,
    pages: Arc<DevicePages>,
    carry_timeout: Duration,
    epoch: watch::Receiver<()>,
    runtime: Handle,
}

impl<In, Out> End<In, Out> {
    fn next(&mut self, limit: Duration) -> Result<In, Halt> {
        let message = self.runtime.block_on(async {
            tokio::select! {
                message = tokio::time::timeout(limit, self.line.incoming.recv()) => message.ok().flatten(),
                _ = self.epoch.changed() => None,
            }
        });
        message.ok_or_else(|| Halt::Device("the other rank went away".into()))
    }

    /// Waits for NCCL for as long as the other end is there.
    fn wait(&self, limit: Duration) -> impl Fn(&mut dyn FnMut() -> bool) -> Result<(), Halt> {
        let deadline = Instant::now() + limit;
        move |is_over| loop {
            match is_over() {
                true => return Ok(()),
                false if self.epoch.has_changed().is_err() => return Err(Halt::Aborted),
                false if self.line.incoming.is_closed() => return Err(Halt::Device("the other rank went away".into())),
                false if Instant::now() > deadline => return Err(Halt::Device(format!("no answer in {limit:?}"))),
                false => {}
            }
        }
    }

    /// Whoever holds the lock gives it up in good time, so the wait for it does not count against this link.
    fn carry(&self, link: Link, transfer_buffer: &TransferBuffer, announce: impl FnOnce()) -> Result<Link, Halt> {
        link.lock(&self.wait(CONNECT_TIMEOUT))?;
        announce();
        link.carry(transfer_buffer, &self.wait(self.carry_timeout))
    }

    fn transfer_buffer(&self, bytes: usize) -> Result<TransferBuffer, Halt> {
        let mut transfer_buffer = None;
        self.wait(CARRY_TIMEOUT)(&mut || {
            transfer_buffer = self.pages.transfer_buffer(bytes);
            if transfer_buffer.is_none() {
                std::thread::sleep(Duration::from_millis(1));
            }
            transfer_buffer.is_some()
        })?;
        transfer_buffer.ok_or(Halt::Aborted)
    }
}

impl End<Receipt, Announcement> {
    fn announce(&self, announcement: Announcement) {
        let _ = self.line.outgoing.send(announcement);
    }

    fn connect(&self) -> Result<Link, Halt> {
        let id = NcclId::new()?;
        let wait = self.wait(CONNECT_TIMEOUT);
        self.announce(Announcement { nccl_id: id.0.to_vec().into(), ..Announcement::default() });
        let link = Link::connect(self.pages.device(), id, true, &wait)?;
        self.carry(link, &self.transfer_buffer(GREETING_BYTES)?, || self.announce(Announcement::default()))
    }

    fn send_all(mut self, mut jobs: mpsc::UnboundedReceiver<SendJob>, report: impl FnOnce(Outcome)) {
        let mut link = match self.connect() {
            Ok(link) => link,
            Err(own) => {
                let theirs = self.line.incoming.try_recv().ok().and_then(|receipt| receipt.error);
                return report(Err(theirs.unwrap_or_else(|| own.to_string())));
            }
        };
        report(Ok(()));
        while let Some(SendJob { chunk, transfer_buffer, done }) = self.runtime.block_on(async {
            tokio::select! {
                job = jobs.recv() => job,
                _ = self.line.incoming.recv() => None,
            }
        }) {
            let chunk = chunk.to_wire();
            let bytes = transfer_buffer.bytes as u64;
            let announce = || self.announce(Announcement { chunk, bytes, ..Announcement::default() });
            let Ok(intact) = self.carry(link, &transfer_buffer, announce) else { return };
            drop(transfer_buffer);
            self.announce(Announcement::default());
            let Ok(receipt) = self.next(CARRY_TIMEOUT) else { return };
            let _ = done.send(receipt.error.map_or(Ok(()), Err));
            link = intact;
        }
    }
}

impl End<Announcement, Receipt> {
    fn receive_all(&mut self, deliver: impl Fn(Chunk, TransferBuffer) -> Outcome) -> Result<(), Halt> {
        let malformed = || Halt::Device("the other rank's announcement makes no sense".into());
        let id = self.next(CONNECT_TIMEOUT)?.nccl_id[..].try_into().map_err(|_| malformed())?;
        let link = Link::connect(self.pages.device(), NcclId(id), false, &self.wait(CONNECT_TIMEOUT))?;
        self.next(CONNECT_TIMEOUT)?;
        let mut link = self.carry(link, &self.transfer_buffer(GREETING_BYTES)?, || {})?;
        loop {
            let Announcement { chunk, bytes, .. } = self.next(Duration::MAX)?;
            let chunk = Chunk::from_wire(chunk).map_err(|_| malformed())?;
            let transfer_buffer = self.transfer_buffer(bytes as usize)?;
            link = self.carry(link, &transfer_buffer, || {})?;
            // A send that is aborted can still complete its receive, with junk.
            self.next(CARRY_TIMEOUT)?;
            let _ = self.line.outgoing.send(Receipt { error: deliver(chunk, transfer_buffer).err() });
        }
    }
}
