//! A node agent at work: it follows each plan, obeys signals, and tells whoever started it how it is.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use bulkhead_actors::{Node, NodeSpec};
use bulkhead_proto::internal::{ClusterView, Empty, GroupState, GroupView};
use bulkhead_proto::transport;
use bulkhead_telemetry::record::Kind;
use bulkhead_telemetry::{Observatory, RequestLines, log};

use super::child_factory::ChildFactory;
use super::join::{self, Arrival};
use super::node_info::NodeInfo;
use super::plan_store::PlanStore;
use super::{AgentState, autoscale, follow, model_files, systemd, workers};
use crate::banner::greeting;
use crate::peers::{NODE_LISTENER, Peers, answer};
use crate::run_dir::RunDir;
use crate::say;
use crate::signals::Signals;
use crate::task::TaskEvent;
use bulkhead_config::Router;

pub(super) async fn serve(state: AgentState) -> anyhow::Result<()> {
    let lifeline = Arc::clone(&state.lifeline);
    let run_dir = state.run_dir.clone();
    let own = state.agent_spec.agent.clone();
    let feeder = AbortOnDrop(tokio::spawn(systemd::feed_watchdog()));
    let outcome = hold(Arc::new(state)).await;
    drop(feeder);
    transport::leave();
    run_dir.sweep(|_, id| id == own.id.to_string());
    let (mut signals, has_retired) = outcome?;
    let obey = async {
        signals.next().await;
        leave(&run_dir, &own.node.name, &mut signals).await;
        stop_agents(&run_dir, &own.node.name).await;
        signals.next().await;
    };
    let last_words = tokio::select! { last_words = lifeline.outlast() => last_words?, () = obey => String::new() };
    // A successor that failed while this one served on has been reported already.
    ensure!(!has_retired || last_words.is_empty(), last_words);
    Ok(())
}

/// Returns whether it ended by retiring.
async fn hold(state: Arc<AgentState>) -> anyhow::Result<(Signals, bool)> {
    let plan_store = PlanStore::new(&state);
    let own = &state.agent_spec.agent;
    let gate = state.ports.gate.as_ref().map(|gate| gate.try_clone().and_then(tokio::net::TcpListener::from_std));
    let _gate = gate.transpose()?.map(|gate| AbortOnDrop(tokio::spawn(transport::keep_gate(gate))));
    if state.lifeline.is_first() {
        transport::serve(NODE_LISTENER, plan_store.routes())?;
    }
    let (edition, arrival) = join::first_plan(&state).await?;
    let topology = edition.plan.topology(own);
    let hardware = edition.plan.describe_hardware(own);
    bulkhead_platform::raise_open_file_limit(
        1024 + 16 * edition.plan.groups.iter().map(|it| it.ranks.len() as u64).sum::<u64>(),
    );
    let saved = edition.plan.config.router.clone();
    state.run_dir.save_secrets(own.id, &saved)?;
    state.run_dir.save_catalog(own.id, &edition.plan)?;
    plan_store.take_if_later(edition);
    let note = |kind, message: &str| log::notable(kind, None, Duration::ZERO, message);
    match arrival {
        Arrival::Founder => note(Kind::Launched, &format!("launched version {}, on {hardware}", own.release)),
        Arrival::Member => tracing::debug!("joined the launch with version {}, on {hardware}", own.release),
        Arrival::Latecomer | Arrival::Successor => {
            tracing::info!("joined the running cluster with version {}, on {hardware}", own.release)
        }
    }

    let factory = Arc::new(ChildFactory::new(&state, plan_store.clone()));
    let limits = &state.config.supervision;
    let mut signals = Signals::new()?;
    let (node, ended) = Node::start(NodeSpec {
        address: own.address(),
        topology,
        factory: factory.clone(),
        has_router: own.node.router,
        watchdog: limits.watchdog,
        max_restarts: limits.max_restarts,
        drain_timeout: limits.drain_timeout,
    })
    .await?;
    transport::serve(&own.address(), node.routes(plan_store.routes()))?;
    let observatory = Observatory {
        naming: state.config.naming(),
        request_lines: state.output.as_ref().map(std::fs::File::try_clone).transpose()?.map(RequestLines::new),
        journal: state.journal.clone(),
        node_info: Arc::new(NodeInfo {
            own: own.clone(),
            plan_store: plan_store.clone(),
            sampler: Box::new(node.sampler()),
        }),
    };
    let _watch = observatory.start(&own.address_of("watch"), state.ports.metrics.try_clone()?)?;
    state.tell(&TaskEvent::Planned);

    let obey = async {
        signals.next().await;
        tracing::info!("draining for up to {:?}; a second signal stops at once", limits.drain_timeout);
        systemd::say_stopping();
        leave(&state.run_dir, &own.node.name, &mut signals).await;
        node.drain();
        tokio::join!(stop_agents(&state.run_dir, &own.node.name), signals.next());
        node.stop_now();
    };
    let background = async {
        let once_ready = async {
            announce(&state, &plan_store, &node, &arrival).await;
            tokio::join!(follow::run(&state, &plan_store), autoscale::run(own, &plan_store, node.sampler()))
        };
        let tidy = model_files::keep_tidy(&state.run_dir, &plan_store);
        tokio::join!(plan_store.gossip(&own.node.name), obey, once_ready, tidy).0
    };
    let mut ended = pin!(ended);
    let outcome = tokio::select! {
        outcome = &mut ended => outcome,
        never = background => match never {},
        never = state.repair.keep_tending() => match never {},
        Err(error) = async {
            tokio::try_join!(follow_plans(&state, &plan_store, &node, (&factory, saved)), workers::watch_launch(&own.node, &plan_store))
        } => {
            node.stop_now();
            ended.await.and(Err(error))
        }
    };
    plan_store.held.send_replace(None);
    let has_retired = node.views().borrow().retiring;
    match &outcome {
        Err(error) if matches!(arrival, Arrival::Successor) => {
            tracing::warn!("the new supervisor has failed: {error:#}")
        }
        Ok(()) if has_retired => tracing::info!("the supervisor of version {} has retired", own.release),
        _ => {
            outcome.as_ref().err().inspect(|error| note(Kind::CannotStart, &format!("{error:#}")));
            note(Kind::Stopped, "stopped");
        }
    }
    outcome.map(|()| (signals, has_retired))
}

/// `saved` is the table whose secrets are in the run folder.
async fn follow_plans(
    state: &AgentState,
    plan_store: &PlanStore,
    node: &Node,
    (factory, mut saved): (&ChildFactory, Router),
) -> anyhow::Result<Infallible> {
    let own = &state.agent_spec.agent;
    let mut editions = plan_store.held.subscribe();
    let mut is_adopted = false;
    let mut has_listener = state.lifeline.is_first();
    loop {
        let edition = editions.borrow_and_update().clone().expect("it has joined");
        let plan = &edition.plan;
        let topology = edition.plan.topology(own);
        match plan.find_agent(own.id) {
            Some(_) => is_adopted = true,
            None if !is_adopted => {}
            None if node.views().borrow().retiring || node.views().borrow().draining => {
                return std::future::pending().await;
            }
            None => return Err(anyhow!("the cluster has gone on without this supervisor")),
        }
        let is_present = plan.present_agent(&own.node.name).is_some_and(|present| present.id == own.id);
        if is_present && !has_listener {
            transport::serve(NODE_LISTENER, plan_store.routes())?;
        }
        has_listener = is_present;
        if is_present {
            state.run_dir.save_plan(&edition.text).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            state.run_dir.sweep(|group, _| group.parse().is_ok_and(|group| plan.group(group).is_none()));
            workers::remember(&plan.config).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        state.run_dir.save_catalog(own.id, plan)?;
        if plan.config.router != saved {
            state.run_dir.save_secrets(own.id, &plan.config.router)?;
            saved.clone_from(&plan.config.router);
        }
        state.repair.tend();
        factory.tidy(plan);
        node.follow(topology);
        editions.changed().await?;
    }
}

async fn announce(state: &AgentState, plan_store: &PlanStore, node: &Node, arrival: &Arrival) {
    let own = &state.agent_spec.agent;
    let is_own = |group: &GroupView| group.terms.as_ref().is_some_and(|terms| terms.address == own.address());
    let is_settled = |group: &GroupView| match arrival {
        Arrival::Founder | Arrival::Member => group.state() == GroupState::Ready,
        Arrival::Latecomer | Arrival::Successor => {
            !is_own(group) || group.state() == GroupState::Ready || group.cannot_start.is_some()
        }
    };
    let is_ready = |view: &ClusterView| (view.router_ready || !own.node.router) && view.groups.iter().all(is_settled);
    if node.views().wait_for(is_ready).await.is_err() {
        return;
    }
    state.repair.tend();
    systemd::say_ready();
    state.tell(&TaskEvent::Ready(Box::new(own.clone())));
    if let Some(edition) = plan_store.edition().filter(|_| state.event.is_none()) {
        let text = greeting(&edition.plan, state.launched.elapsed());
        // Off this thread, since whoever reads the output may not be reading.
        std::thread::spawn(move || say!("{text}"));
    }
}

/// A second signal cuts it short.
async fn leave(run_dir: &RunDir, node: &str, signals: &mut Signals) {
    let Some(plan) = run_dir.plan().ok().flatten() else { return };
    tokio::select! {
        left = workers::leave(plan, node) => left.unwrap_or_else(|error| tracing::warn!("it could not leave the cluster: {error:#}")),
        () = signals.next() => {}
    }
}

/// During an upgrade a node has two, and a signal to either is meant for both.
async fn stop_agents(run_dir: &RunDir, node: &str) {
    let peers = Peers::default();
    let plan = run_dir.plan().ok().flatten();
    for agent in plan.iter().flat_map(|plan| &plan.agents).filter(|agent| agent.node.name == node) {
        if let Ok(mut client) = peers.node(agent) {
            let _ = answer(client.stop(Empty {})).await;
        }
    }
}

struct AbortOnDrop(tokio::task::JoinHandle<()>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
