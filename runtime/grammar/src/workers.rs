//! Starts worker processes, and shares the processor and memory among them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream as Socket;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_core::Tenant;
use prost::Message;
use sendfd::SendWithFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::wire::{Answer, Job, Task, Verdict, frame};
use crate::{Draft, Flaw};

/// Nearly every grammar is written within this. One that is not starts again in the slow lane, with the whole limit.
const QUICK_WRITE: Duration = Duration::from_millis(100);
const MAX_WRITE: Duration = Duration::from_secs(1);
const QUICK_AT_ONCE: usize = 4;
/// A worker that is silent for this long has been stopped from outside.
const SILENCE: Duration = Duration::from_secs(60);
/// A worker that is killed from outside is replaced, this many times in a row.
pub(crate) const TRIES: u32 = 3;
/// Past this for all workers together, one that has more than a little is ended.
const MAX_TOTAL_BYTES: u64 = 2 << 30;
const LITTLE_BYTES: u64 = 16 << 20;

type Launch = dyn Fn() -> io::Result<Command> + Send + Sync;

#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    launch: Box<Launch>,
    /// It is started when the first grammar comes.
    forker: Mutex<Option<(Socket, tokio::process::Child)>>,
    quick: Lane,
    slow: Lane,
    total_bytes: AtomicU64,
}

/// Lets a few run at once. A tenant waits in it only a few at a time, so its backlog is not everyone's.
pub(crate) struct Lane {
    all: Semaphore,
    by_tenant: [Semaphore; 64],
}

impl Lane {
    fn new(at_once: usize) -> Self {
        Self { all: Semaphore::new(at_once), by_tenant: std::array::from_fn(|_| Semaphore::new(at_once)) }
    }

    pub async fn enter(&self, tenant: Tenant) -> [Option<SemaphorePermit<'_>>; 2] {
        [self.by_tenant[tenant.0 as usize % self.by_tenant.len()].acquire().await.ok(), self.all.acquire().await.ok()]
    }
}

#[derive(Debug)]
pub enum Unwritten {
    Flawed(Flaw),
    /// It is not the grammar's fault.
    NoWorker(io::Error),
}

impl Workers {
    /// `launch` gives a command that runs [`crate::serve`].
    pub fn new(launch: impl Fn() -> io::Result<Command> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared {
            launch: Box::new(launch),
            forker: Mutex::default(),
            quick: Lane::new(QUICK_AT_ONCE),
            slow: Lane::new((bulkhead_platform::usable_cores() / 4).max(1)),
            total_bytes: AtomicU64::new(0),
        }))
    }

    /// As [`Draft::write`]. Dropping the future stops the work.
    pub async fn write(&self, tenant: Tenant, draft: &Draft) -> Result<(String, Flaw), Unwritten> {
        let task = Task::Write(serde_json::to_string(draft).expect("a draft is plain data"));
        let run = async |lane: &Lane, limit| {
            let _turn = lane.enter(tenant).await;
            let mut tries = 1;
            loop {
                match async { self.start()?.run(task.clone(), limit).await }.await {
                    Err(_) if tries < TRIES => tries += 1,
                    outcome => return outcome.map_err(Unwritten::NoWorker),
                }
            }
        };
        let mut answer = run(&self.0.quick, QUICK_WRITE).await?;
        if answer.verdict() == Verdict::OverTime {
            answer = run(&self.0.slow, MAX_WRITE).await?;
        }
        let flaw = serde_json::from_str(&answer.flaw).unwrap_or_default();
        if answer.verdict() == Verdict::Done { Ok((answer.lark, flaw)) } else { Err(Unwritten::Flawed(flaw)) }
    }

    pub(crate) fn slow_lane(&self) -> &Lane {
        &self.0.slow
    }

    pub(crate) fn start(&self) -> io::Result<Worker> {
        let (ours, theirs) = Socket::pair()?;
        let hand_over = |control: &Socket| control.send_with_fd(&[0], &[theirs.as_raw_fd()]);
        let mut forker = self.forker();
        if forker.as_ref().is_none_or(|(control, _)| hand_over(control).is_err()) {
            let ((control, input), mut command) = (Socket::pair()?, tokio::process::Command::from((self.0.launch)()?));
            let process = command.stdin(OwnedFd::from(input)).stdout(Stdio::null()).kill_on_drop(true).spawn()?;
            control.set_nonblocking(true)?;
            hand_over(&forker.insert((control, process)).0)?;
        }
        ours.set_nonblocking(true)?;
        Ok(Worker {
            workers: self.clone(),
            socket: BufReader::new(UnixStream::from_std(ours)?),
            bytes: 0,
            closed: Vec::new(),
        })
    }

    fn forker(&self) -> MutexGuard<'_, Option<(Socket, tokio::process::Child)>> {
        self.0.forker.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it ends the process, whatever that is doing.
pub(crate) struct Worker {
    workers: Workers,
    socket: BufReader<UnixStream>,
    bytes: u64,
    /// Outputs that it has not been told are over.
    pub closed: Vec<u64>,
}

impl Worker {
    pub async fn run(&mut self, task: Task, limit: Duration) -> io::Result<Answer> {
        let job =
            Job { limit_us: limit.as_micros() as u64, task: Some(task), closed: std::mem::take(&mut self.closed) };
        let exchange = async {
            self.socket.write_all(&frame(&job)).await?;
            let mut bytes = vec![0; self.socket.read_u32_le().await? as usize];
            self.socket.read_exact(&mut bytes).await?;
            io::Result::Ok(Answer::decode(&*bytes)?)
        };
        // It may never have been forked. Its parent's end is also the end of any worker that is frozen.
        let mut answer =
            tokio::time::timeout(SILENCE, exchange).await.inspect_err(|_| *self.workers.forker() = None)??;
        let grown = answer.memory_bytes.saturating_sub(self.bytes);
        self.bytes += grown;
        let total = self.workers.0.total_bytes.fetch_add(grown, Relaxed) + grown;
        if total > MAX_TOTAL_BYTES && grown > 0 && self.bytes > LITTLE_BYTES {
            let cause = format!("all formats together take more than {} GiB of memory", MAX_TOTAL_BYTES >> 30);
            answer.set_verdict(Verdict::OverMemory);
            answer.flaw = serde_json::to_string(&Flaw { cause, ..Flaw::default() })?;
        }
        Ok(answer)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.workers.0.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
