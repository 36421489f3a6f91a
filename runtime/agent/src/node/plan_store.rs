//! Holds a node's plan, and answers for it and for the node itself.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_planner::plan::{Changer, Plan};
use bulkhead_planner::survey::Survey;
use bulkhead_proto::internal::keeper_server::{self, KeeperServer};
use bulkhead_proto::internal::{Empty, PlanVersion, Succession, Text};
use bulkhead_proto::transport::MAX_MESSAGE_BYTES;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::{AgentState, succession};
use crate::amendment::{AmendTask, Amendment};
use crate::languages;
use crate::peers::{Overtaken, Peers, VersionedPlan};
use crate::task::HistoryQuestion;

const GOSSIP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct PlanStore {
    /// Weak, so that a connection that lingers does not keep the node's ports open.
    state: std::sync::Weak<AgentState>,
    /// Its node makes one change at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
    pub held: watch::Sender<Option<Arc<VersionedPlan>>>,
}

impl PlanStore {
    pub fn new(state: &Arc<AgentState>) -> Self {
        Self { state: Arc::downgrade(state), turn: Arc::default(), held: watch::Sender::default() }
    }

    pub fn routes(&self) -> Routes {
        Routes::new(KeeperServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub fn edition(&self) -> Option<Arc<VersionedPlan>> {
        self.held.borrow().clone()
    }

    pub fn take_if_later(&self, edition: VersionedPlan) {
        if self.edition().is_none_or(|held| edition.plan.is_later_than(held.plan.edition())) {
            self.held.send_replace(Some(Arc::new(edition)));
        }
    }

    /// So a node that missed a change, while it was cut off, catches up.
    pub async fn gossip(&self, own: &str) -> std::convert::Infallible {
        let peers = Peers::default();
        let mut changes = self.held.subscribe();
        loop {
            let has_others =
                |held: &Option<Arc<VersionedPlan>>| held.as_ref().is_some_and(|it| it.plan.config.nodes.len() > 1);
            let Some(held) = changes.wait_for(has_others).await.ok().and_then(|held| held.clone()) else { continue };
            let others = held.plan.config.nodes.iter().filter(|node| node.name != own);
            if let Ok(Some(later)) = peers.latest(others, held.plan.edition()).await {
                self.take_if_later(later);
            }
            tokio::time::sleep(GOSSIP_INTERVAL).await;
        }
    }

    pub async fn carry_out(&self, amendment: Amendment) -> anyhow::Result<()> {
        let task = self.state().map(|state| AmendTask {
            cluster: state.config.name.clone(),
            agent: state.agent_spec.agent.id,
            amendment,
        })?;
        if !task.amendment.waits_its_turn() {
            return task.run().await;
        }
        let _turn = self.turn.lock().await;
        let outcome = task.run().await;
        // One that was killed must not keep requests held, or other changes waiting.
        let abandon = |plan: &Plan| {
            (plan.changed_by == Some(Changer::Agent(task.agent))).then(|| Plan {
                changed_by: None,
                update_hold: None,
                ..plan.clone()
            })
        };
        if let Some(held) = self.edition() {
            Peers::default().edit(held.plan.clone(), abandon).await?;
        }
        outcome
    }

    fn state(&self) -> Result<Arc<AgentState>, Status> {
        self.state.upgrade().ok_or_else(|| Status::unavailable("it has stopped"))
    }
}

fn reply(text: anyhow::Result<String>) -> Result<Response<Text>, Status> {
    text.map(|text| Response::new(Text { text })).map_err(|error| Status::failed_precondition(format!("{error:#}")))
}

async fn off_this_thread(
    work: impl FnOnce() -> anyhow::Result<String> + Send + 'static,
) -> Result<Response<Text>, Status> {
    reply(tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())))
}

#[tonic::async_trait]
impl keeper_server::Keeper for PlanStore {
    async fn describe(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        let state = self.state()?;
        let (own, run_dir) = (&state.agent_spec.agent, state.run_dir.clone());
        let mut agent =
            self.edition().and_then(|held| held.plan.find_agent(own.id).cloned()).unwrap_or_else(|| own.clone());
        off_this_thread(move || {
            let (config, node) = (&serde_json::from_str(&request.into_inner().text)?, &*agent.node.name);
            let before = agent.inventory.clone();
            agent.inventory.look_further(config, node)?;
            let on_download = &|what: &str| tracing::info!("getting {what} for a change");
            Survey { config, node, run_dir: Some(&run_dir.0), on_download }.extend(&mut agent.inventory)?;
            languages::keep(config, &agent.inventory, &run_dir, |key| before.model(key).is_none(), true)?;
            Ok(serde_json::to_string(&agent)?)
        })
        .await
    }

    async fn recall(&self, request: Request<PlanVersion>) -> Result<Response<Text>, Status> {
        let later = self.edition().filter(|held| held.plan.is_later_than(*request.get_ref()));
        reply(Ok(later.map(|held| held.text.clone()).unwrap_or_default()))
    }

    async fn adopt(&self, request: Request<Text>) -> Result<Response<Empty>, Status> {
        let offered =
            VersionedPlan::parse(request.into_inner().text).map_err(|it| Status::invalid_argument(it.to_string()))?;
        if self.edition().is_some_and(|held| held.plan.launch != offered.plan.launch) {
            return Err(Status::failed_precondition("it is left over from another launch"));
        }
        let is_rival =
            |held: Arc<VersionedPlan>| held.plan.version >= offered.plan.version && held.text != offered.text;
        if self.edition().is_some_and(is_rival) {
            return Err(Status::aborted(Overtaken.to_string()));
        }
        self.take_if_later(offered);
        Ok(Response::new(Empty {}))
    }

    async fn succeed(&self, request: Request<Succession>) -> Result<Response<Text>, Status> {
        let state = self.state()?;
        let held = self.edition().ok_or_else(|| Status::unavailable("it has no plan yet"))?;
        let agent = succession::start_successor(&state, &held.plan, self.held.subscribe(), request.into_inner()).await;
        reply(agent.and_then(|agent| Ok(serde_json::to_string(&agent)?)))
    }

    async fn history(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        let journal = self.state()?.journal.clone();
        off_this_thread(move || {
            let HistoryQuestion { series, since_us, is_from_memory } =
                serde_json::from_str(&request.into_inner().text)?;
            let records =
                if is_from_memory { journal.latest(&series, since_us) } else { journal.history(&series, since_us) };
            Ok(records.iter().map(|record| record.to_line()).collect())
        })
        .await
    }

    async fn usage(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        let folder = self.state()?.agent_spec.agent.recorder.clone();
        off_this_thread(move || {
            let period_us = serde_json::from_str(&request.into_inner().text)?;
            Ok(serde_json::to_string(&bulkhead_telemetry::usage::read(&folder, &period_us)?)?)
        })
        .await
    }

    async fn amend(&self, request: Request<Text>) -> Result<Response<Empty>, Status> {
        let order =
            serde_json::from_str(&request.into_inner().text).map_err(|it| Status::invalid_argument(it.to_string()))?;
        tracing::info!("an operator asks for {order:?}");
        let store = self.clone();
        // It goes on if its caller leaves.
        let done = tokio::spawn(async move { store.carry_out(Amendment::Order(order)).await }).await;
        reply(done.unwrap_or_else(|error| Err(error.into())).map(|()| String::new())).map(|_| Response::new(Empty {}))
    }
}
