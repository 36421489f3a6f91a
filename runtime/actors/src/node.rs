//! The node supervisor: the root of the tree. It makes its groups match the topology, and stops everything in order.
//!
//! The router drains first, since it needs the groups. Every phase of stopping has a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bulkhead_core::GroupId;
use bulkhead_core::supervision::TIME_OUT;
use bulkhead_proto::internal::{ClusterView, GroupState};
use bulkhead_telemetry::record::Sample;
use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::{oneshot, watch};
use tokio::task::AbortHandle;
use tonic::service::Routes;

use crate::board::StatusBoard;
use crate::group::{GroupContext, GroupHandle, GroupSupervisor, SupervisorMessage};
use crate::node_message::NodeMessage;
use crate::router_supervisor::{self, RouterSupervisor};
use crate::services::Services;
use crate::{ChildFactory, Neighbour, Topology, neighbours};

/// Beyond the drain's own timeout, for the router to send its last bytes.
const DRAIN_GRACE: Duration = Duration::from_secs(3);
/// A killed process can be stuck in the kernel, and is not waited for beyond this.
const REAP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct NodeSpec {
    /// Where its services are served.
    pub address: String,
    pub topology: Topology,
    pub factory: Arc<dyn ChildFactory>,
    pub has_router: bool,
    pub watchdog: Duration,
    pub max_restarts: u32,
    pub drain_timeout: Duration,
}

/// A running node. Start it on the process's main thread: children die with the thread that started them.
pub struct Node {
    services: Services,
}

impl Node {
    /// Also returns a future that ends when everything has stopped, with the reason if nobody asked for that.
    pub async fn start(spec: NodeSpec) -> anyhow::Result<(Self, impl Future<Output = anyhow::Result<()>>)> {
        let board = StatusBoard::new(spec.address.clone());
        let factory = Arc::clone(&spec.factory);
        let (outcome, ended) = oneshot::channel();
        let (post_groups, groups) = watch::channel(BTreeMap::new());
        board.follow(&spec.topology);
        let (node, _) = Actor::spawn(None, NodeSupervisor, (spec, board.clone(), post_groups, outcome)).await?;
        let services = Services::new(node, groups, board, factory);
        Ok((Self { services }, async { ended.await.context("the node supervisor panicked")? }))
    }

    /// With the node's services added.
    pub fn routes(&self, routes: Routes) -> Routes {
        self.services.add_to(routes)
    }

    pub fn views(&self) -> watch::Receiver<ClusterView> {
        self.services.board.subscribe()
    }

    pub fn sampler(&self) -> impl Fn() -> Sample + Send + Sync + use<> {
        let board = self.services.board.clone();
        move || board.sample()
    }

    pub fn follow(&self, topology: Topology) {
        let _ = self.services.node.cast(NodeMessage::Follow(Box::new(topology)));
    }

    /// Refuses new requests, finishes the others, and then stops.
    pub fn drain(&self) {
        let _ = self.services.node.cast(NodeMessage::Drain { then_stop: true });
    }

    pub fn stop_now(&self) {
        let _ = self.services.node.cast(NodeMessage::ShutDown);
    }
}

type Groups = watch::Sender<BTreeMap<GroupId, GroupHandle>>;
type Outcome = oneshot::Sender<anyhow::Result<()>>;

struct State {
    spec: NodeSpec,
    myself: ActorRef<NodeMessage>,
    board: StatusBoard,
    router: Option<ActorRef<router_supervisor::Message>>,
    /// Each stays until its supervisor has stopped.
    groups: Groups,
    /// Those that could not start, and will be tried again.
    resting: BTreeSet<GroupId>,
    neighbours: BTreeMap<Neighbour, AbortHandle>,
    stops_after_router: bool,
    is_shutting_down: bool,
    failure: Option<String>,
    outcome: Option<Outcome>,
}

struct NodeSupervisor;

impl Actor for NodeSupervisor {
    type Msg = NodeMessage;
    type State = State;
    type Arguments = (NodeSpec, StatusBoard, Groups, Outcome);

    async fn pre_start(
        &self,
        myself: ActorRef<NodeMessage>,
        (spec, board, groups, outcome): Self::Arguments,
    ) -> Result<State, ActorProcessingErr> {
        let mut router = None;
        if let NodeSpec { has_router: true, watchdog, max_restarts, ref factory, .. } = spec {
            let factory = Arc::clone(factory);
            let node = myself.clone();
            let board = board.clone();
            let spec = router_supervisor::Spec { factory, watchdog, max_restarts, node, board };
            router = Some(Actor::spawn_linked(None, RouterSupervisor, spec, myself.get_cell()).await?.0);
        }
        let resting = BTreeSet::new();
        let neighbours = BTreeMap::new();
        let failure = None;
        let outcome = Some(outcome);
        let stops_after_router = false;
        let is_shutting_down = false;
        let mut state = State {
            spec,
            myself,
            board,
            router,
            groups,
            resting,
            neighbours,
            stops_after_router,
            is_shutting_down,
            failure,
            outcome,
        };
        state.converge().await.map(|()| state)
    }

    async fn handle(
        &self,
        myself: ActorRef<NodeMessage>,
        message: NodeMessage,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            NodeMessage::RouterAnswered => {
                state.tell_router(router_supervisor::Message::Answered);
                return Ok(());
            }
            NodeMessage::Follow(topology) => {
                state.board.follow(&topology);
                if topology.is_retiring {
                    state.tell_router(router_supervisor::Message::Drain);
                }
                state.stops_after_router = state.stops_after_router || topology.is_retiring;
                for (id, group) in state.groups.borrow().iter() {
                    let spec = topology.member(*id).and_then(|member| member.spec.clone());
                    spec.map(|spec| group.supervisor.cast(SupervisorMessage::Follow(Box::new(spec))));
                }
                state.spec.topology = *topology;
            }
            NodeMessage::Drain { then_stop } => {
                state.stops_after_router |= then_stop;
                state.tell_router(router_supervisor::Message::Drain);
                state.board.announce(|view| view.draining = true);
                myself.send_after(state.spec.drain_timeout + DRAIN_GRACE, || NodeMessage::ShutDown);
            }
            // Only a launch fails for that. In a running cluster the others go on, and whoever added it is told.
            NodeMessage::GroupCannotStart(group, cause) if state.spec.topology.version > 1 => state.rest(group, cause),
            NodeMessage::CannotStart(cause) | NodeMessage::GroupCannotStart(_, cause) => {
                state.failure.get_or_insert(cause);
                state.shut_down();
            }
            NodeMessage::TryAgain(group) => _ = state.resting.remove(&group),
            NodeMessage::ShutDown => state.shut_down(),
            NodeMessage::StopWaiting => state.finish(),
        }
        state.converge().await
    }

    /// A supervisor stops only when it is told to. One that panics takes the node with it, loudly.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<NodeMessage>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match event {
            SupervisionEvent::ActorFailed(actor, error) => {
                state.failure.get_or_insert(format!("a supervisor failed: {error}"));
                state.forget(actor.get_id());
                state.shut_down();
            }
            SupervisionEvent::ActorTerminated(actor, ..) => state.forget(actor.get_id()),
            _ => return Ok(()),
        }
        state.converge().await
    }
}

impl State {
    async fn converge(&mut self) -> Result<(), ActorProcessingErr> {
        if self.stops_after_router && self.router.is_none() {
            self.shut_down();
        }
        if self.is_shutting_down {
            if self.router.is_none() && self.groups.borrow().is_empty() {
                self.finish();
            }
            return Ok(());
        }
        self.follow_neighbours();
        let topology = &self.spec.topology;
        let leaving: Vec<_> =
            self.groups.borrow().keys().copied().filter(|id| topology.member(*id).is_none()).collect();
        leaving.iter().for_each(|group| self.stop_group(*group));
        if leaving.is_empty() {
            self.board.announce(|view| view.plan_version = topology.version);
        }
        for (id, spec) in topology.groups.iter().filter_map(|it| Some((GroupId(it.view.id), it.spec.as_ref()?))) {
            if !self.groups.borrow().contains_key(&id) && !self.resting.contains(&id) {
                let (post, actors) = watch::channel(None);
                let factory = Arc::clone(&self.spec.factory);
                let context =
                    GroupContext { id, node: self.myself.clone(), board: self.board.clone(), factory, actors: post };
                let (supervisor, _) =
                    Actor::spawn_linked(None, GroupSupervisor, (spec.clone(), context), self.myself.get_cell()).await?;
                self.groups.send_modify(|groups| _ = groups.insert(id, GroupHandle { supervisor, actors }));
            }
        }
        Ok(())
    }

    fn follow_neighbours(&mut self) {
        let wanted = &self.spec.topology.neighbours;
        self.neighbours.extract_if(.., |neighbour, _| !wanted.contains(neighbour)).for_each(|(_, task)| task.abort());
        for neighbour in wanted {
            let follow = || tokio::spawn(neighbours::follow(neighbour.clone(), self.board.clone())).abort_handle();
            self.neighbours.entry(neighbour.clone()).or_insert_with(follow);
        }
    }

    fn rest(&mut self, group: GroupId, cause: String) {
        if self.resting.insert(group) {
            tracing::error!("{cause}");
            self.stop_group(group);
            self.board.announce_of(group, |view| {
                view.state = GroupState::OutOfService.into();
                view.last_failure = Some(cause.clone());
                view.cannot_start = Some(cause);
            });
            self.myself.send_after(TIME_OUT, move || NodeMessage::TryAgain(group));
        }
    }

    fn stop_group(&self, group: GroupId) {
        self.groups.borrow().get(&group).map(|group| group.supervisor.cast(SupervisorMessage::ShutDown));
    }

    fn tell_router(&self, message: router_supervisor::Message) {
        self.router.as_ref().map(|router| router.cast(message));
    }

    fn forget(&mut self, actor: ActorId) {
        self.router.take_if(|router| router.get_id() == actor);
        self.groups.send_modify(|groups| groups.retain(|_, group| group.supervisor.get_id() != actor));
    }

    fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.is_shutting_down, true) {
            self.tell_router(router_supervisor::Message::ShutDown);
            self.groups.borrow().values().for_each(|group| _ = group.supervisor.cast(SupervisorMessage::ShutDown));
            self.neighbours.values().for_each(AbortHandle::abort);
            self.myself.send_after(REAP_TIMEOUT, || NodeMessage::StopWaiting);
        }
    }

    fn finish(&mut self) {
        if let Some(outcome) = self.outcome.take() {
            let _ = outcome.send(self.failure.take().map_or(Ok(()), |cause| Err(anyhow!(cause))));
            self.myself.stop(None);
        }
    }
}
