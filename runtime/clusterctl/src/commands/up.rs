//! `clusterctl up`. On one machine it becomes the node supervisor. With nodes, it starts one on each.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::join_all;

use super::down;
use bulkhead_agent::banner::greeting;
use bulkhead_agent::bundle::Bundle;
use bulkhead_agent::peers::Absent;
use bulkhead_agent::say;
use bulkhead_agent::signals::Signals;
use bulkhead_agent::task::ServeTask;
use bulkhead_config::{Config, Node};
use bulkhead_control::launcher::Launch;
use bulkhead_control::running::Running;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A node that is merely stopping with the rest is gone for less than this.
const RELAUNCH_AFTER: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// Return once the cluster is ready, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Run one node here, from a file that `clusterctl systemd` or `clusterctl kubernetes` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["detach", "Flags", "file"])]
    bundle: Option<PathBuf>,
    /// Which node of the bundle this is [default: the only one]
    #[arg(long, value_name = "NAME", requires = "bundle")]
    node: Option<String>,
    /// Join the bundle's cluster as one more replica of this group, and leave it again on SIGTERM
    #[arg(long, value_name = "GROUP", requires_all = ["node", "address"])]
    worker: Option<String>,
    /// Where the other nodes reach this worker
    #[arg(long, value_name = "HOST:PORT", requires = "worker")]
    address: Option<String>,
    /// Apply each change of the bundle's file to the running cluster
    #[arg(long, requires = "bundle", conflicts_with = "worker")]
    follow: bool,
}

pub fn run(config: impl FnOnce() -> anyhow::Result<Config>, options: Options) -> anyhow::Result<()> {
    let bundle = options.bundle.as_deref().map_or_else(|| Bundle::issue(config()?), Bundle::load)?;
    if options.bundle.is_none() && (options.detach || bundle.config.has_nodes()) {
        return bulkhead_agent::block_on(launch(bundle, options.detach));
    }
    let only = Some(&bundle.config.nodes).filter(|nodes| nodes.len() == 1).map(|nodes| nodes[0].name.clone());
    let node = options.node.or(only).context("the bundle has several nodes, so say which this is with --node")?;
    let followed = options.bundle.filter(|_| options.follow).map(std::path::absolute).transpose()?;
    let worker = options.worker.zip(options.address);
    bulkhead_agent::node::run(ServeTask { worker, followed, ..ServeTask::new(bundle, node) }, None)
}

fn report(node: &Node, stage: &str) {
    let _ = if node.address.is_some() { say!("{}: {stage}", node.name) } else { Ok(()) };
}

async fn launch(bundle: Bundle, detaches: bool) -> anyhow::Result<()> {
    let name = &bundle.config.name;
    let launched = Instant::now();
    let mut signals = Signals::from_a_person()?;
    let mut running = None;
    if bundle.config.has_nodes() {
        bundle.call_from_outside()?;
        running = Running::look_for(name).await.ok().and_then(Result::ok);
    }
    if let Some(cluster) = &running {
        let missing = Vec::from_iter(missing_nodes(cluster).await.into_iter().map(|(node, _)| node));
        ensure!(
            !missing.is_empty(),
            "a cluster named {name:?} is running already; change it with `clusterctl apply`, or stop it with `clusterctl down`"
        );
        say!(
            "The cluster {name:?} is running, so only its missing nodes are started. `clusterctl apply` makes it match the file."
        )?;
        relaunch(cluster, &missing, signals.next()).await?;
    } else {
        Launch { bundle: &bundle, binary: None, report: &report }
            .run(&Vec::from_iter(&bundle.config.nodes), signals.next())
            .await?;
    }
    let mut cluster = Running::find(name).await?;
    cluster.refresh().await?;
    cluster.remember()?;
    say!("{}", greeting(&cluster.plan, launched.elapsed()))?;
    if detaches {
        return Ok(());
    }
    tokio::select! {
        outcome = watch(&mut cluster) => return outcome,
        () = signals.next() => {}
    }
    let _ = say!("Draining. A second signal leaves that to the nodes.");
    tokio::select! { outcome = down::stop(cluster) => outcome, () = signals.next() => Ok(()) }
}

async fn missing_nodes(cluster: &Running) -> Vec<(&Node, anyhow::Error)> {
    let ask = async |node| cluster.peers.knock(node).await.err().map(|why| (node, why));
    join_all(cluster.plan.config.nodes.iter().filter(|node| !node.is_worker).map(ask))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// With the running cluster's configuration and binary, which may both be later than this process's.
async fn relaunch(cluster: &Running, nodes: &[&Node], interrupted: impl Future) -> anyhow::Result<()> {
    let bundle = &cluster.bundle();
    Launch { bundle, binary: cluster.plan.main_agent().binary.as_deref(), report: &report }
        .run(nodes, interrupted)
        .await
}

/// Starts again any node that is lost, until the whole cluster has stopped.
async fn watch(cluster: &mut Running) -> anyhow::Result<()> {
    let mut whole_at = Instant::now();
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        cluster.refresh().await?;
        let views = cluster.peers.views(&cluster.plan.agents).await;
        let missing = missing_nodes(cluster).await;
        if missing.iter().filter(|(_, why)| why.is::<Absent>()).count()
            == cluster.plan.config.nodes.iter().filter(|it| !it.is_worker).count()
        {
            return Ok(say!("The cluster has stopped.")?);
        }
        // One that is not in the plan yet is being launched by a change.
        let lost: Vec<_> = missing
            .into_iter()
            .map(|(node, _)| node)
            .filter(|node| cluster.plan.present_agent(&node.name).is_some())
            .collect();
        if lost.is_empty() || views.iter().all(Result::is_err) || views.iter().flatten().any(|view| view.draining) {
            whole_at = Instant::now();
        } else if whole_at.elapsed() > RELAUNCH_AFTER {
            for outcome in
                join_all(lost.chunks(1).map(|node| relaunch(cluster, node, std::future::pending::<()>()))).await
            {
                outcome.unwrap_or_else(|error| _ = say!("{error:#}; it will be tried again"));
            }
            whole_at = Instant::now();
        }
    }
}
