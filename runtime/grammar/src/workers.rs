//! Starts worker processes, and shares the processor and memory among them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream as Socket;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_core::Tenant;
use prost::Message;
use sendfd::SendWithFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::fair_semaphore::FairSemaphore;
use crate::wire::{Answer, Task, Verdict, WorkerJob, frame};
use crate::{Flaw, Outline};

/// Nearly every grammar is written within this. One that is not starts again in the slow lane, with the whole limit.
const QUICK_WRITE: Duration = Duration::from_millis(100);
const MAX_WRITE: Duration = Duration::from_secs(1);
const QUICK_AT_ONCE: usize = 4;
/// A worker that is silent for this long has been stopped from outside.
const SILENCE: Duration = Duration::from_secs(60);
/// A worker that is killed from outside is replaced, this many times in a row.
pub(crate) const TRIES: u32 = 3;
/// Past this for all workers together, one is ended if it has more than a little and its tenant has a large part.
const MAX_TOTAL_BYTES: u64 = 2 << 30;
const LITTLE_BYTES: u64 = 16 << 20;
const LARGE_PART_BYTES: u64 = MAX_TOTAL_BYTES / 8;

type Launch = dyn Fn() -> io::Result<Command> + Send + Sync;

#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    launch: Box<Launch>,
    /// It is started when the first grammar comes.
    forker: Mutex<Option<(Socket, tokio::process::Child)>>,
    quick: FairSemaphore,
    slow: FairSemaphore,
    bytes_by_tenant: Mutex<HashMap<Tenant, u64>>,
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
            quick: FairSemaphore::new(QUICK_AT_ONCE),
            slow: FairSemaphore::new((bulkhead_platform::usable_cores() / 4).max(1)),
            bytes_by_tenant: Mutex::default(),
        }))
    }

    /// As [`Outline::write`]. Dropping the future stops the work.
    pub async fn write(&self, tenant: Tenant, outline: &Outline) -> Result<(String, Flaw), Unwritten> {
        let task = Task::Write(serde_json::to_string(outline).expect("a draft is plain data"));
        let run = async |lane: &FairSemaphore, limit| {
            let _turn = lane.acquire(tenant).await;
            let mut tries = 1;
            loop {
                match async { self.start(tenant)?.run(task.clone(), limit).await }.await {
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

    pub(crate) fn slow_lane(&self) -> &FairSemaphore {
        &self.0.slow
    }

    pub(crate) fn start(&self, tenant: Tenant) -> io::Result<Worker> {
        let (ours, theirs) = Socket::pair()?;
        let hand_over = |control: &Socket| control.send_with_fd(&[0], &[theirs.as_raw_fd()]);
        let mut forker = self.forker();
        if forker.as_ref().is_none_or(|(control, _)| hand_over(control).is_err()) {
            let (control, input) = Socket::pair()?;
            let mut command = tokio::process::Command::from((self.0.launch)()?);
            let process = command.stdin(OwnedFd::from(input)).stdout(Stdio::null()).kill_on_drop(true).spawn()?;
            control.set_nonblocking(true)?;
            hand_over(&forker.insert((control, process)).0)?;
        }
        ours.set_nonblocking(true)?;
        Ok(Worker {
            workers: self.clone(),
            tenant,
            socket: BufReader::new(UnixStream::from_std(ours)?),
            bytes: 0,
            closed: Vec::new(),
        })
    }

    fn bytes_by_tenant(&self) -> MutexGuard<'_, HashMap<Tenant, u64>> {
        self.0.bytes_by_tenant.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn forker(&self) -> MutexGuard<'_, Option<(Socket, tokio::process::Child)>> {
        self.0.forker.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it ends the process, whatever that is doing.
pub(crate) struct Worker {
    workers: Workers,
    tenant: Tenant,
    socket: BufReader<UnixStream>,
    pub bytes: u64,
    /// Outputs that it has not been told are over.
    pub closed: Vec<u64>,
}

impl Worker {
    pub async fn run(&mut self, task: Task, limit: Duration) -> io::Result<Answer> {
        let job = WorkerJob {
            limit_us: limit.as_micros() as u64,
            task: Some(task),
            closed: std::mem::take(&mut self.closed),
        };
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
        if grown > 0 && self.grow(grown) {
            let cause = format!("all formats together take more than {} GiB of memory", MAX_TOTAL_BYTES >> 30);
            answer.set_verdict(Verdict::OverMemory);
            answer.flaw = serde_json::to_string(&Flaw { cause, ..Flaw::default() })?;
        }
        Ok(answer)
    }

    /// Returns whether it must end, to leave room for others.
    fn grow(&mut self, bytes: u64) -> bool {
        self.bytes += bytes;
        let mut by_tenant = self.workers.bytes_by_tenant();
        *by_tenant.entry(self.tenant).or_default() += bytes;
        self.bytes > LITTLE_BYTES
            && by_tenant[&self.tenant] > LARGE_PART_BYTES
            && by_tenant.values().sum::<u64>() > MAX_TOTAL_BYTES
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut by_tenant = self.workers.bytes_by_tenant();
        by_tenant.entry(self.tenant).and_modify(|bytes| *bytes -= self.bytes);
        by_tenant.retain(|_, bytes| *bytes > 0);
    }
}
