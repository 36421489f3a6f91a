//! How a node agent is replaced while it serves.
//!
//! The successor inherits the node's ports, so no connection is ever refused. The node's first process stays as a
//! stand-in once it has retired, so that a terminal, systemd or a container still has the process that it started.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use bulkhead_platform::{CoreBoard, take_inherited};
use bulkhead_proto::internal::Succession;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::watch;

use super::AgentState;
use crate::binary;
use crate::bundle::Bundle;
use crate::peers::VersionedPlan;
use crate::ports::Ports;
use crate::task::{Inheritance, ServeTask, Task, TaskEvent, TaskProcess};
use bulkhead_planner::inventory::Inventory;
use bulkhead_planner::plan::{Agent, Plan};

const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);

/// A socket pair. The first process has one end, and all its successors share the other. So each side sees when the
/// other is gone.
pub(super) struct Lifeline {
    first_end: Option<UnixStream>,
    successors_end: Mutex<Option<UnixStream>>,
}

impl Inheritance {
    pub(super) fn take_output(&mut self) -> std::io::Result<Option<File>> {
        // SAFETY: the predecessor left it open for this process, and it is taken only once.
        self.output.take().map(|fd| unsafe { take_inherited(fd) }.map(File::from)).transpose()
    }

    pub(super) fn accept(self) -> anyhow::Result<(Ports, CoreBoard, Lifeline, Option<Inventory>)> {
        // SAFETY: the predecessor left each of these open for this process, and this is their one use.
        let take = |fd: &RawFd| unsafe { take_inherited(*fd) };
        let ports = self.ports.try_map(|fd| take(fd).map(Into::into))?;
        let lifeline = UnixStream::from(take(&self.lifeline)?);
        let mut watched = File::from(std::os::fd::OwnedFd::from(lifeline.try_clone()?));
        std::thread::spawn(move || {
            let _ = watched.read_to_end(&mut Vec::new());
            bulkhead_platform::exit_at_once(1)
        });
        let cores = CoreBoard::inherit(take(&self.cores)?.as_raw_fd())?;
        Ok((
            ports,
            cores,
            Lifeline { first_end: None, successors_end: Mutex::new(Some(lifeline)) },
            Some(self.inventory),
        ))
    }
}

impl Lifeline {
    pub fn found() -> std::io::Result<Self> {
        let (first_end, successors_end) = UnixStream::pair()?;
        Ok(Self { first_end: Some(first_end), successors_end: Mutex::new(Some(successors_end)) })
    }

    pub fn is_first(&self) -> bool {
        self.first_end.is_some()
    }

    fn successors_end(&self) -> std::sync::MutexGuard<'_, Option<UnixStream>> {
        self.successors_end.lock().expect("nothing panics under this lock")
    }

    /// A successor's failure becomes the first process's.
    pub fn pass_on(&self, error: &anyhow::Error) {
        if let Some(mut end) = self.successors_end().as_ref().filter(|_| !self.is_first()) {
            let _ = writeln!(end, "{error:#}");
        }
    }

    /// In the first process, it returns when no successor is left, with the last words of any that failed.
    pub async fn outlast(&self) -> anyhow::Result<String> {
        let (Some(end), mut last_words) = (&self.first_end, String::new()) else { return Ok(String::new()) };
        self.successors_end().take();
        end.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(end.try_clone()?)?.read_to_string(&mut last_words).await?;
        Ok(last_words.lines().last().unwrap_or_default().into())
    }
}

/// Kills a successor that no plan has taken in, however the wait for that ends.
struct OnTrial(Option<TaskProcess>);

impl Drop for OnTrial {
    fn drop(&mut self) {
        self.0.as_mut().map(|process| process.process.start_kill());
    }
}

pub(super) async fn start_successor(
    state: &AgentState,
    plan: &Plan,
    mut editions: watch::Receiver<Option<Arc<VersionedPlan>>>,
    Succession { config, binary }: Succession,
) -> anyhow::Result<Agent> {
    let own = plan.find_agent(state.agent_spec.agent.id).unwrap_or(&state.agent_spec.agent);
    let program = binary.as_deref().map_or_else(|| Ok(bulkhead_platform::own_executable()?), binary::installed)?;
    ensure!(program.exists(), "{} is not there; ssh must log in as the user that the node runs as", program.display());
    let lifeline = state.lifeline.successors_end().as_ref().context("it has retired")?.as_raw_fd();
    let inheritance = Inheritance {
        ports: state.ports.descriptors(),
        cores: state.cores.fd(),
        lifeline,
        output: state.output.as_ref().map(AsRawFd::as_raw_fd),
        inventory: own.inventory.clone(),
    };
    let descriptors =
        inheritance.ports.all().copied().chain([inheritance.cores, lifeline]).chain(inheritance.output).collect();
    let task = ServeTask {
        binary: binary.or(own.binary.clone()),
        inheritance: Some(inheritance),
        followed: state.followed.clone(),
        ..ServeTask::new(Bundle::new(serde_json::from_str(&config)?, None), own.node.name.clone())
    };
    let mut command = Command::from(bulkhead_platform::detached_command(&program, descriptors));
    let mut trial = OnTrial(None);
    let process = trial.0.insert(TaskProcess::start(command.arg("errand"), &Task::Serve(Box::new(task))).await?);
    let agent = loop {
        if let TaskEvent::Ready(agent) = process.next().await? {
            break *agent;
        }
    };
    let id = agent.id;
    tokio::spawn(async move {
        // An agent that has stopped holds no plan.
        let is_decided = editions.wait_for(|held| held.as_ref().is_none_or(|held| held.plan.find_agent(id).is_some()));
        let is_adopted =
            matches!(tokio::time::timeout(ADOPTION_TIMEOUT, is_decided).await, Ok(Ok(held)) if held.is_some());
        if let Some(mut process) = trial.0.take_if(|_| is_adopted) {
            let _ = process.process.wait().await;
        }
    });
    Ok(agent)
}
