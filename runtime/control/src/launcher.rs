//! Starts node supervisors that outlive this process: all of them, or none.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::future::{join_all, try_join_all};
use tokio::process::Command;

use crate::ssh;
use bulkhead_agent::bundle::Bundle;
use bulkhead_agent::peers::Peers;
use bulkhead_agent::task::ServeTask;
use bulkhead_agent::task::{Task, TaskEvent, TaskProcess};
use bulkhead_config::Node;

/// From when every node has the model, until they must have found each other.
const MEETING_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(250);
const ADDRESS_ADVICE: &str = "check node.address, and that no firewall closes its port";

pub struct Launch<'a> {
    pub bundle: &'a Bundle,
    /// One that a node may have already, and should then run in place of this one.
    pub binary: Option<&'a str>,
    pub report: &'a dyn Fn(&Node, &str),
}

impl Launch<'_> {
    /// If `interrupted` ends first, it fails.
    pub async fn run(&self, nodes: &[&Node], interrupted: impl Future) -> anyhow::Result<()> {
        let mut processes = Vec::from_iter(nodes.iter().map(|_| None));
        let preparing = Cell::new(nodes.len());
        let each = nodes.iter().zip(&mut processes).map(async |(node, process)| {
            let outcome = self.bring_up(node, process, &preparing).await;
            if node.address.is_some() { outcome.with_context(|| format!("node {}", node.name)) } else { outcome }
        });
        let outcome = tokio::select! {
            outcome = try_join_all(each) => outcome,
            _ = interrupted => Err(anyhow!("the launch was interrupted")),
        };
        if let Err(error) = outcome {
            join_all(processes.into_iter().flatten().map(TaskProcess::dismiss)).await;
            return Err(error);
        }
        let commits = nodes.iter().zip(processes.iter_mut().flatten()).map(async |(node, process)| {
            process
                .commit()
                .await
                .with_context(|| format!("node {} was lost at the last moment; run `up` again", node.name))
        });
        join_all(commits).await.into_iter().collect()
    }

    async fn start(&self, node: &Node) -> anyhow::Result<TaskProcess> {
        let task = |binary: Option<&str>| {
            let binary = binary.map(String::from);
            Task::Serve(Box::new(ServeTask { binary, ..ServeTask::new(self.bundle.clone(), node.name.clone()) }))
        };
        if node.address.is_none() {
            let command = bulkhead_platform::detached_command(&bulkhead_platform::own_executable()?, Vec::new());
            return TaskProcess::start(
                Command::from(command).arg("errand").stderr(std::process::Stdio::piped()),
                &task(None),
            )
            .await;
        }
        (self.report)(node, "connecting");
        let digest = match self.binary {
            Some(digest) if ssh::has_binary(node, digest).await? => digest,
            _ => ssh::install(node, || (self.report)(node, "copying the binary")).await?,
        };
        ssh::start(node, digest, &task(Some(digest))).await
    }

    async fn bring_up(
        &self,
        node: &Node,
        process: &mut Option<TaskProcess>,
        preparing: &Cell<usize>,
    ) -> anyhow::Result<()> {
        let process = process.insert(self.start(node).await?);
        let mut hindrance = None;
        let mut waited = Duration::ZERO;
        let mut is_planned = false;
        loop {
            match tokio::time::timeout(POLL, process.next()).await.ok().transpose()? {
                Some(TaskEvent::Stage(stage)) => (self.report)(node, &stage),
                Some(TaskEvent::Waiting) => preparing.set(preparing.get() - 1),
                Some(TaskEvent::Hindered(cause)) => hindrance = cause,
                Some(TaskEvent::Planned) => {
                    is_planned = true;
                    check_reach(node).await?;
                    (self.report)(node, "loading");
                }
                Some(TaskEvent::Ready(_)) => break,
                None if !is_planned && preparing.get() == 0 => waited += POLL,
                _ => {}
            }
            // Another node may have more to say.
            match &hindrance {
                Some(cause) if waited > MEETING_TIMEOUT => bail!("{cause}; {ADDRESS_ADVICE}"),
                None if waited > 2 * MEETING_TIMEOUT => bail!("it has had no plan from the first node"),
                _ => {}
            }
        }
        (self.report)(node, "ready");
        Ok(())
    }
}

/// Every later command goes this way.
async fn check_reach(node: &Node) -> anyhow::Result<()> {
    let Some(address) = &node.address else { return Ok(()) };
    Peers::default()
        .knock(node)
        .await
        .map_err(|error| anyhow!("this machine cannot reach it at {address}: {error}; {ADDRESS_ADVICE}"))
}
