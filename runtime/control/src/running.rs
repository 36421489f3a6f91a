//! The connection that most commands make to a running cluster: from one of its nodes, or from where it was launched.

use anyhow::{Context, anyhow, bail};
use bulkhead_proto::internal::{ClusterView, GroupView, PlanVersion};
use bulkhead_proto::transport::Credentials;
use bulkhead_sdk::Client;

use bulkhead_agent::bundle::Bundle;
use bulkhead_agent::peers::{Absent, NODE_LISTENER, Peers};
use bulkhead_agent::run_dir::RunDir;
use bulkhead_planner::plan::{Agent, Deployment, Plan};

/// Enough to outlast a router's restart.
const CLIENT_RETRIES: u32 = 10;

pub struct Running {
    pub plan: Plan,
    pub peers: Peers,
    pub credentials: Option<Credentials>,
}

impl Running {
    pub async fn find(name: &str) -> anyhow::Result<Self> {
        let not_running = format!("no cluster named {name:?} is running for this user");
        match Self::look_for(name).await? {
            Ok(cluster) => Ok(cluster),
            Err(silence) if silence.is_empty() => bail!("{not_running}; start one with `clusterctl up`"),
            Err(silence) => bail!("{not_running}, or none of its nodes can be reached ({})", silence.join("; ")),
        }
    }

    /// With the latest plan that any of its nodes has.
    pub async fn find_latest(name: &str) -> anyhow::Result<Self> {
        let mut cluster = Self::find(name).await?;
        cluster.refresh().await.map(|()| cluster)
    }

    /// If it is not found: each of its last nodes that may only be out of reach, and why.
    pub async fn look_for(name: &str) -> anyhow::Result<Result<Self, Vec<String>>> {
        let run_dir = RunDir::of(name)?;
        let peers = Peers::default();
        let is_starting = || anyhow!("the cluster {name:?} is still getting its model, or waiting for a node");
        run_dir.wait_for_repair();
        if run_dir.is_claimed() {
            let plan = run_dir.plan()?.ok_or_else(is_starting)?;
            run_dir.move_in()?;
            return Ok(Ok(Self { plan, peers, credentials: run_dir.credentials()? }));
        }
        let Some(bundle) = Bundle::recall(name)? else { return Ok(Err(Vec::new())) };
        bundle.call_from_outside()?;
        let recall = async |node| (node, peers.recall(node, PlanVersion::default()).await);
        let mut answers: futures::stream::FuturesUnordered<_> = bundle.config.nodes.iter().map(recall).collect();
        let mut silence = Vec::new();
        let mut plan = None;
        let mut has_answer = false;
        while let Some((node, answer)) = futures::StreamExt::next(&mut answers).await {
            match answer {
                Ok(edition) => (plan, has_answer) = (edition?.map(|edition| edition.plan), true),
                Err(error) if error.is::<Absent>() => {}
                Err(error) => silence.push(format!("{}: {error}", node.name)),
            }
            if plan.is_some() {
                break;
            }
        }
        drop(answers);
        match plan {
            Some(plan) => Ok(Ok(Self { plan, peers, credentials: bundle.credentials })),
            None if has_answer => Err(is_starting()),
            None => Ok(Err(silence)),
        }
    }

    /// The first node to answer may have missed the last change. So may one of a node's two supervisors, if it was cut
    /// off.
    pub async fn refresh(&mut self) -> anyhow::Result<()> {
        let listeners = self.plan.config.nodes.iter().map(|node| node.reach(NODE_LISTENER));
        let addresses = listeners.chain(self.plan.agents.iter().map(Agent::address));
        if let Some(later) = self.peers.latest_at(addresses, self.plan.edition()).await? {
            self.plan = later.plan;
        }
        Ok(())
    }

    pub fn bundle(&self) -> Bundle {
        Bundle::new(self.plan.config.clone(), self.credentials.clone())
    }

    /// So that later commands find the nodes that it has now.
    pub fn remember(&self) -> anyhow::Result<()> {
        if self.plan.config.has_nodes() {
            self.bundle().remember().context("the list of nodes was not saved")
        } else {
            Ok(())
        }
    }

    /// One for each agent. It is an error if none answers.
    pub async fn views(&self) -> anyhow::Result<Vec<anyhow::Result<ClusterView>>> {
        match &mut self.peers.views(&self.plan.agents).await {
            views if views.iter().any(Result::is_ok) => Ok(std::mem::take(views)),
            views => Err(views.swap_remove(0).unwrap_err()).context("the node supervisor does not answer"),
        }
    }

    /// Each as its own supervisor sees it, or else as the others last did.
    pub fn groups(&self, views: &[anyhow::Result<ClusterView>]) -> Vec<(&Deployment, GroupView)> {
        let seen = |group: &Deployment| {
            let find = |view: &ClusterView| view.groups.iter().find(|view| view.id == group.id).cloned();
            let own = self.plan.agents.iter().position(|agent| agent.id == group.ranks[0].agent)?;
            let hearsay = || Some(GroupView { unreachable: true, ..views.iter().flatten().find_map(find)? });
            views[own].as_ref().map_or_else(|_| hearsay(), find)
        };
        self.plan.groups.iter().filter_map(|group| Some((group, seen(group)?))).collect()
    }

    /// The newest first.
    pub fn routers(&self) -> impl Iterator<Item = &Agent> {
        self.plan.agents.iter().rev().filter(|agent| agent.node.router)
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        self.client_from(0)
    }

    /// It tries this router first. It goes by their internal addresses, so that it needs no certificate of theirs.
    pub fn client_from(&self, router: usize) -> anyhow::Result<Client> {
        let channels = self.routers().map(|agent| self.peers.channel(agent.address_of("api")));
        let mut channels = channels.collect::<Result<Vec<_>, _>>()?;
        channels.rotate_left(router);
        let mut channels = channels.into_iter();
        let client =
            Client::with_channels(channels.next().context("no router is running")?, channels).retries(CLIENT_RETRIES);
        Ok(match self.plan.config.router.secrets()?.key_for_commands() {
            Some(key) => client.api_key(key)?,
            None => client,
        })
    }

    pub fn group_named(&self, name: &str) -> anyhow::Result<&Deployment> {
        let names: Vec<_> = self.plan.groups.iter().map(|group| &*group.config.name).collect();
        let group = self.plan.groups.iter().rfind(|group| group.config.name == name);
        group.with_context(|| format!("there is no group {name:?}; there is {}", names.join(", ")))
    }
}
