//! Starts node supervisors that outlive this process: all of them, or none.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::future::{join_all, try_join_all};
use tokio::process::Command;

use crate::ssh;
use bulkhead_agent::bundle::Bundle;
use bulkhead_agent::peers::Peers;
use bulkhead_agent::task::Orders;
use bulkhead_agent::task::{Errand, News, Runner};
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
        let (mut runners, preparing) = (Vec::from_iter(nodes.iter().map(|_| None)), Cell::new(nodes.len()));
        let each = nodes.iter().zip(&mut runners).map(async |(node, runner)| {
            let outcome = self.bring_up(node, runner, &preparing).await;
            if node.address.is_some() { outcome.with_context(|| format!("node {}", node.name)) } else { outcome }
        });
        let outcome = tokio::select! {
            outcome = try_join_all(each) => outcome,
            _ = interrupted => Err(anyhow!("the launch was interrupted")),
        };
        if let Err(error) = outcome {
            join_all(runners.into_iter().flatten().map(Runner::dismiss)).await;
            return Err(error);
        }
        let commits = nodes.iter().zip(runners.iter_mut().flatten()).map(async |(node, runner)| {
            runner
                .commit()
                .await
                .with_context(|| format!("node {} was lost at the last moment; run `up` again", node.name))
        });
        join_all(commits).await.into_iter().collect()
    }

    async fn start(&self, node: &Node) -> anyhow::Result<Runner> {
        let errand = |binary: Option<&str>| {
            let (bundle, node, binary) = (self.bundle.clone(), node.name.clone(), binary.map(String::from));
            Errand::Serve(Box::new(Orders { bundle, node, binary, inheritance: None }))
        };
        if node.address.is_none() {
            let command = bulkhead_platform::detached_command(&bulkhead_platform::own_executable()?, Vec::new());
            return Runner::start(
                Command::from(command).arg("errand").stderr(std::process::Stdio::piped()),
                &errand(None),
            )
            .await;
        }
        (self.report)(node, "connecting");
        let digest = match self.binary {
            Some(digest) if ssh::has_binary(node, digest).await? => digest,
            _ => ssh::install(node, || (self.report)(node, "copying the binary")).await?,
        };
        ssh::start(node, digest, &errand(Some(digest))).await
    }

    async fn bring_up(&self, node: &Node, runner: &mut Option<Runner>, preparing: &Cell<usize>) -> anyhow::Result<()> {
        let runner = runner.insert(self.start(node).await?);
        let (mut hindrance, mut waited, mut is_planned) = (None, Duration::ZERO, false);
        loop {
            match tokio::time::timeout(POLL, runner.next()).await.ok().transpose()? {
                Some(News::Stage(stage)) => (self.report)(node, &stage),
                Some(News::Waiting) => preparing.set(preparing.get() - 1),
                Some(News::Hindered(cause)) => hindrance = cause,
                Some(News::Planned) => {
                    is_planned = true;
                    check_reach(node).await?;
                    (self.report)(node, "loading");
                }
                Some(News::Ready(_)) => break,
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
