//! Calls to a cluster's node agents, each with a deadline, and the way that a new plan reaches them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, bail};
use bulkhead_gateway::Holdings;
use bulkhead_proto::internal::gateway_client::GatewayClient;
use bulkhead_proto::internal::keeper_client::KeeperClient;
use bulkhead_proto::internal::node_client::NodeClient;
use bulkhead_proto::internal::router_client::RouterClient;
use bulkhead_proto::internal::{ClusterView, Empty, PlanVersion, Text};
use bulkhead_proto::transport::{self, MAX_MESSAGE_BYTES};
use futures::future::join_all;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use bulkhead_config::Node;
use bulkhead_planner::plan::{Agent, Changer, Plan};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Whichever supervisor a node has answers to this name, even before there is a plan.
pub const NODE_LISTENER: &str = "node";

/// Keeps its connections.
#[derive(Default)]
pub struct Peers(std::sync::Mutex<BTreeMap<String, Channel>>);

/// A plan, and the text that it came as. That is what is passed on, since a later release may have added to it.
pub struct VersionedPlan {
    pub plan: Plan,
    pub text: String,
}

#[derive(Debug, thiserror::Error)]
#[error("something else changed the cluster at the same time")]
pub struct Overtaken;

/// Its machine is there, so it has certainly stopped. Any other silence may be a partition.
#[derive(Debug, thiserror::Error)]
#[error("nothing is listening")]
pub struct Absent;

impl VersionedPlan {
    pub fn of(plan: Plan) -> anyhow::Result<Self> {
        Ok(Self { text: plan.to_text()?, plan })
    }

    pub fn parse(text: String) -> anyhow::Result<Self> {
        Ok(Self { plan: Plan::parse(&text)?, text })
    }
}

pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> anyhow::Result<T> {
    let reply = tokio::time::timeout(limit, call).await.map_err(|_| anyhow!("it gave no answer in {limit:?}"))?;
    reply.map(Response::into_inner).map_err(|status| match status.code() {
        Code::Aborted => Overtaken.into(),
        _ if transport::is_absent(&status) => Absent.into(),
        _ => anyhow!(transport::cause(&status)),
    })
}

pub async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> anyhow::Result<T> {
    within(ANSWER_TIMEOUT, call).await
}

impl Peers {
    pub fn channel(&self, address: String) -> anyhow::Result<Channel> {
        let mut channels = self.0.lock().expect("nothing panics under this lock");
        let channel = channels.get(&address).cloned().map_or_else(|| transport::channel(&address), Ok)?;
        Ok(channels.entry(address).or_insert(channel).clone())
    }

    pub fn plan_store(&self, address: String) -> anyhow::Result<KeeperClient<Channel>> {
        Ok(KeeperClient::new(self.channel(address)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub fn node(&self, agent: &Agent) -> anyhow::Result<NodeClient<Channel>> {
        Ok(NodeClient::new(self.channel(agent.address())?))
    }

    pub fn router(&self, agent: &Agent) -> anyhow::Result<RouterClient<Channel>> {
        Ok(RouterClient::new(self.channel(agent.address_of("router"))?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub fn gateway(&self, agent: &Agent) -> anyhow::Result<GatewayClient<Channel>> {
        Ok(GatewayClient::new(self.channel(agent.address_of("api"))?))
    }

    pub async fn holdings(&self, agent: &Agent) -> anyhow::Result<Holdings> {
        Ok(serde_json::from_str(&answer(self.gateway(agent)?.holdings(Empty {})).await?.text)?)
    }

    /// Whether anyone but the agent `own` is still at work on a change.
    pub async fn is_changing(&self, plan: &Plan, own: u32) -> bool {
        match plan.changed_by {
            Some(Changer::Agent(id)) => match plan.find_agent(id).filter(|_| id != own) {
                Some(agent) => self.view(agent).await.is_ok(),
                None => false,
            },
            changer => changer.is_some(),
        }
    }

    pub async fn view(&self, agent: &Agent) -> anyhow::Result<ClusterView> {
        answer(self.node(agent)?.status(Empty {})).await
    }

    /// One for each agent.
    pub async fn views(&self, agents: &[Agent]) -> Vec<anyhow::Result<ClusterView>> {
        join_all(agents.iter().map(|agent| self.view(agent))).await
    }

    /// A node's plan, if it has one that is later than `known`. The outer error is that it does not answer.
    pub async fn recall(
        &self,
        node: &Node,
        known: PlanVersion,
    ) -> anyhow::Result<anyhow::Result<Option<VersionedPlan>>> {
        self.recall_from(node.reach(NODE_LISTENER), known).await
    }

    async fn recall_from(
        &self,
        address: String,
        known: PlanVersion,
    ) -> anyhow::Result<anyhow::Result<Option<VersionedPlan>>> {
        let Text { text } = answer(self.plan_store(address)?.recall(known)).await?;
        Ok(Some(text).filter(|text| !text.is_empty()).map(VersionedPlan::parse).transpose())
    }

    pub async fn knock(&self, node: &Node) -> anyhow::Result<()> {
        self.recall(node, PlanVersion { version: u64::MAX, ..PlanVersion::default() }).await.map(drop)
    }

    /// The latest plan that any of these nodes has.
    pub async fn latest(
        &self,
        nodes: impl Iterator<Item = &Node>,
        known: PlanVersion,
    ) -> anyhow::Result<Option<VersionedPlan>> {
        self.latest_at(nodes.map(|node| node.reach(NODE_LISTENER)), known).await
    }

    pub async fn latest_at(
        &self,
        addresses: impl Iterator<Item = String>,
        known: PlanVersion,
    ) -> anyhow::Result<Option<VersionedPlan>> {
        let answers = join_all(addresses.map(|address| self.recall_from(address, known))).await.into_iter().flatten();
        let editions = answers.collect::<Result<Vec<_>, _>>()?.into_iter().flatten();
        Ok(editions.reduce(|best, other| if other.plan.is_later_than(best.plan.edition()) { other } else { best }))
    }

    /// Publishes one small edit of the latest plan, and makes it again if something else comes first. An edit that gives
    /// no plan has nothing to do.
    pub async fn edit(&self, mut plan: Plan, edit: impl Fn(&Plan) -> Option<Plan>) -> anyhow::Result<Plan> {
        loop {
            let Some(next) = edit(&plan) else { return Ok(plan) };
            let agents = next.agents.clone();
            match self.publish(next, &agents).await {
                Err(error) if error.is::<Overtaken>() => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(10..100))).await
                }
                outcome => return outcome.map(|published| published.plan),
            }
            plan = self
                .latest_at(plan.agents.iter().map(Agent::address), plan.edition())
                .await?
                .map_or(plan, |it| it.plan);
        }
    }

    /// Makes it the next version. The first of `agents` that answers decides between rival changes, and those that
    /// do not answer will hear of it from the rest.
    pub async fn publish(&self, mut plan: Plan, agents: &[Agent]) -> anyhow::Result<VersionedPlan> {
        plan.advance();
        let edition = VersionedPlan::of(plan)?;
        let tell = async |agent: &Agent| {
            answer(self.plan_store(agent.address())?.adopt(Text { text: edition.text.clone() })).await
        };
        for (index, agent) in agents.iter().enumerate() {
            match tell(agent).await {
                Err(error) if error.is::<Overtaken>() => return Err(error),
                Err(_) => {}
                Ok(Empty {}) => {
                    join_all(agents[index + 1..].iter().map(tell)).await;
                    return Ok(edition);
                }
            }
        }
        bail!("no node supervisor answers")
    }
}
