//! What one `clusterctl` asks of another that it has started, here or through ssh.
//!
//! The task is the first line of standard input, so nothing from cluster.toml is ever on a command line. Events come
//! back on standard output. A node that loses its input before a second line commits it stops again.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bulkhead_telemetry::log::printable;
use bulkhead_telemetry::record::{Record, Series};
use bulkhead_telemetry::usage::Totals;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::bundle::Bundle;
use crate::ports::Ports;
use bulkhead_config::Config;
use bulkhead_planner::inventory::Inventory;
use bulkhead_planner::plan::Agent;

const EXIT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_COMPLAINT_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Serve(Box<ServeTask>),
    Survey { config: Box<Config>, node: String },
    History { config: Box<Config>, question: HistoryQuestion },
    Usage { config: Box<Config>, period_us: Range<u64> },
}

#[derive(Serialize, Deserialize)]
pub struct ServeTask {
    pub bundle: Bundle,
    pub node: String,
    pub binary: Option<String>,
    /// For one that takes a running supervisor's place.
    pub inheritance: Option<Inheritance>,
    /// For one that is in no file: the group that it is to be a replica of, and its address.
    pub worker: Option<(String, String)>,
    /// A bundle whose every change is applied to the cluster.
    pub followed: Option<PathBuf>,
}

impl ServeTask {
    pub fn new(bundle: Bundle, node: String) -> Self {
        Self { bundle, node, binary: None, inheritance: None, worker: None, followed: None }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Inheritance {
    pub(crate) ports: Ports<RawFd>,
    pub(crate) cores: RawFd,
    pub(crate) lifeline: RawFd,
    /// The first process's standard output, if it runs in the foreground.
    pub(crate) output: Option<RawFd>,
    #[serde(rename = "site")]
    pub(crate) inventory: Inventory,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HistoryQuestion {
    pub series: Vec<Series>,
    pub since_us: u64,
    /// The latest records will do, so no file is read.
    pub is_from_memory: bool,
}

#[derive(Serialize, Deserialize)]
pub enum TaskEvent {
    Stage(String),
    /// It has all that it needs but the other nodes.
    Waiting,
    /// What keeps it from them, if anything still does.
    Hindered(Option<String>),
    Planned,
    Ready(Box<Agent>),
    Committed,
    Failed(String),
    /// `None` if the model is not there yet.
    #[serde(rename = "Site")]
    Inventory(Option<Box<Inventory>>),
    Records(Vec<Record>),
    Usage(BTreeMap<String, Totals>),
}

/// Whoever started this may be long gone. The first newline ends whatever a login script left unfinished.
pub(crate) fn tell(event: &TaskEvent) {
    let _ = serde_json::to_string(event).map(|line| writeln!(std::io::stdout(), "\n{line}"));
}

pub fn stop_unless_committed() {
    std::thread::spawn(|| match std::io::stdin().lines().next() {
        Some(Ok(_)) => tell(&TaskEvent::Committed),
        _ => bulkhead_platform::send_signal(std::process::id(), libc::SIGTERM),
    });
}

/// The starter's side.
pub struct TaskProcess {
    pub process: Child,
    event: Lines<BufReader<ChildStdout>>,
}

impl TaskProcess {
    pub async fn start(command: &mut Command, task: &Task) -> anyhow::Result<Self> {
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a process")?;
        let event = BufReader::new(process.stdout.take().expect("it was piped")).lines();
        let mut process = Self { process, event };
        // If it has ended already, its news says why.
        let _ = process.say(&serde_json::to_string(task)?).await;
        Ok(process)
    }

    async fn say(&mut self, line: &str) -> std::io::Result<()> {
        self.process.stdin.as_mut().expect("it was piped").write_all(format!("{line}\n").as_bytes()).await
    }

    pub async fn next(&mut self) -> anyhow::Result<TaskEvent> {
        loop {
            // A login script may print anything, in any encoding.
            match self.event.next_line().await.transpose().map(|line| serde_json::from_str(&line.unwrap_or_default())) {
                Some(Ok(TaskEvent::Failed(cause))) => bail!(cause),
                Some(Ok(event)) => return Ok(event),
                Some(Err(_)) => {}
                None => return Err(complaint(&mut self.process).await),
            }
        }
    }

    pub async fn commit(&mut self) -> anyhow::Result<()> {
        self.say("commit").await?;
        while !matches!(self.next().await?, TaskEvent::Committed) {}
        Ok(())
    }

    /// Returns when it has stopped, or when waiting longer is of no use.
    pub async fn dismiss(mut self) {
        let _ = tokio::time::timeout(EXIT_TIMEOUT, self.process.wait()).await;
    }
}

/// The last thing that a process which has failed wrote to a piped standard error.
pub async fn complaint(process: &mut Child) -> anyhow::Error {
    let mut written = Vec::new();
    if let Some(errors) = process.stderr.take() {
        let _ = errors.take(MAX_COMPLAINT_BYTES).read_to_end(&mut written).await;
    }
    match (String::from_utf8_lossy(&written).trim().lines().last(), process.wait().await) {
        (Some(line), _) => anyhow!(printable(line.trim())),
        (None, Ok(status)) => anyhow!("it ended with no word of why ({status})"),
        (None, Err(error)) => error.into(),
    }
}
