//! A node supervisor at work: it follows each plan, obeys signals, and tells whoever started it how it is.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use bulkhead_actors::{Node, NodeSpec};
use bulkhead_models::Place;
use bulkhead_proto::internal::{ClusterView, Empty, GroupState, GroupView};
use bulkhead_proto::transport;
use bulkhead_telemetry::record::Kind;
use bulkhead_telemetry::{Observatory, log};

use super::child_factory::Workshop;
use super::join::{self, Arrival};
use super::node_info::Surroundings;
use super::plan_store::Keeper;
use super::{Post, systemd};
use crate::banner::greeting;
use crate::peers::{FRONT_DESK, Peers, answer};
use crate::run_dir::RunDir;
use crate::say;
use crate::signals::Signals;
use crate::task::News;
use bulkhead_config::Router;

pub(super) async fn serve(post: Post) -> anyhow::Result<()> {
    let (lineage, run_dir, own) = (Arc::clone(&post.lineage), post.run_dir.clone(), post.charter.station.clone());
    let feeder = AbortOnDrop(tokio::spawn(systemd::feed_watchdog()));
    let outcome = hold(Arc::new(post)).await;
    drop(feeder);
    transport::leave();
    run_dir.sweep(|_, id| id == own.id.to_string());
    let (mut signals, has_retired) = outcome?;
    let obey = async {
        signals.next().await;
        stop_stations(&run_dir, &own.node.name).await;
        signals.next().await;
    };
    let last_words = tokio::select! { last_words = lineage.outlast() => last_words?, () = obey => String::new() };
    // A successor that failed while this one served on has been reported already.
    ensure!(!has_retired || last_words.is_empty(), last_words);
    Ok(())
}

/// Returns whether it ended by retiring.
async fn hold(post: Arc<Post>) -> anyhow::Result<(Signals, bool)> {
    let (keeper, own) = (Keeper::new(&post), &post.charter.station);
    let gate = post.ports.gate.as_ref().map(|gate| gate.try_clone().and_then(tokio::net::TcpListener::from_std));
    let _gate = gate.transpose()?.map(|gate| AbortOnDrop(tokio::spawn(transport::keep_gate(gate))));
    if post.lineage.is_first() {
        transport::serve(FRONT_DESK, keeper.routes())?;
    }
    let (edition, arrival) = join::first_plan(&post).await?;
    let (roster, hardware) = (edition.plan.roster(own, &post.blueprint), edition.plan.describe_hardware(own));
    bulkhead_platform::raise_open_file_limit(
        1024 + 16 * edition.plan.groups.iter().map(|it| it.ranks.len() as u64).sum::<u64>(),
    );
    let saved = edition.plan.config.router.clone();
    post.run_dir.save_secrets(own.id, &saved)?;
    keeper.take_if_later(edition);
    let note = |kind, message: &str| log::notable(kind, None, Duration::ZERO, message);
    match arrival {
        Arrival::Founder => note(Kind::Launched, &format!("launched version {}, on {hardware}", own.release)),
        Arrival::Member => tracing::debug!("joined the launch with version {}, on {hardware}", own.release),
        Arrival::Latecomer | Arrival::Successor => {
            tracing::info!("joined the running cluster with version {}, on {hardware}", own.release)
        }
    }

    let (workshop, limits) = (Arc::new(Workshop::new(&post, keeper.clone())), &post.config.supervision);
    let mut signals = Signals::new()?;
    let (node, ended) = Node::start(NodeSpec {
        address: own.address(),
        roster,
        workshop: workshop.clone(),
        has_router: own.node.router,
        watchdog: limits.watchdog,
        max_restarts: limits.max_restarts,
        drain_timeout: limits.drain_timeout,
    })
    .await?;
    transport::serve(&own.address(), node.routes(keeper.routes()))?;
    let token_bytes =
        post.blueprint.cache_shape(Place::ALONE).page_bytes() as u64 / u64::from(post.charter.page_tokens);
    let observatory = Observatory {
        naming: post.config.naming(),
        token_bytes,
        journal: post.journal.clone(),
        surroundings: Arc::new(Surroundings {
            own: own.clone(),
            keeper: keeper.clone(),
            sampler: Box::new(node.sampler()),
        }),
    };
    let _watch = observatory.start(&own.address_of("watch"), post.ports.metrics.try_clone()?)?;
    post.tell(&News::Planned);

    let obey = async {
        signals.next().await;
        tracing::info!("draining for up to {:?}; a second signal stops at once", limits.drain_timeout);
        systemd::say_stopping();
        node.drain();
        tokio::join!(stop_stations(&post.run_dir, &own.node.name), signals.next());
        node.stop_now();
    };
    let background =
        async { tokio::join!(obey, announce(&post, &keeper, &node, &arrival), keeper.gossip(&own.node.name)).2 };
    let mut ended = pin!(ended);
    let outcome = tokio::select! {
        outcome = &mut ended => outcome,
        never = background => match never {},
        never = post.caretaker.keep_tending() => match never {},
        Err(error) = follow_plans(&post, &keeper, &node, (&workshop, saved)) => {
            node.stop_now();
            ended.await.and(Err(error))
        }
    };
    keeper.held.send_replace(None);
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
    post: &Post,
    keeper: &Keeper,
    node: &Node,
    (workshop, mut saved): (&Workshop, Router),
) -> anyhow::Result<Infallible> {
    let (own, mut editions) = (&post.charter.station, keeper.held.subscribe());
    let (mut is_adopted, mut has_desk) = (false, post.lineage.is_first());
    loop {
        let edition = editions.borrow_and_update().clone().expect("it has joined");
        let (plan, roster) = (&edition.plan, edition.plan.roster(own, &post.blueprint));
        match plan.find_station(own.id) {
            Some(_) => is_adopted = true,
            None if !is_adopted => {}
            None if node.views().borrow().retiring => return std::future::pending().await,
            None => return Err(anyhow!("the cluster has gone on without this supervisor")),
        }
        let is_present = plan.present_station(&own.node.name).is_some_and(|present| present.id == own.id);
        if is_present && !has_desk {
            transport::serve(FRONT_DESK, keeper.routes())?;
        }
        has_desk = is_present;
        if is_present {
            post.run_dir.save_plan(&edition.text).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            post.run_dir.sweep(|group, _| group.parse().is_ok_and(|group| plan.group(group).is_none()));
        }
        if plan.config.router != saved {
            post.run_dir.save_secrets(own.id, &plan.config.router)?;
            saved.clone_from(&plan.config.router);
        }
        post.caretaker.tend();
        workshop.tidy(plan);
        node.follow(roster);
        editions.changed().await?;
    }
}

async fn announce(post: &Post, keeper: &Keeper, node: &Node, arrival: &Arrival) {
    let own = &post.charter.station;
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
    post.caretaker.tend();
    systemd::say_ready();
    post.tell(&News::Ready(Box::new(own.clone())));
    if let Some(edition) = keeper.edition().filter(|_| post.news.is_none()) {
        let text = greeting(&edition.plan, post.launched.elapsed());
        // Off this thread, since whoever reads the output may not be reading.
        std::thread::spawn(move || say!("{text}"));
    }
}

/// During an upgrade a node has two, and a signal to either is meant for both.
async fn stop_stations(run_dir: &RunDir, node: &str) {
    let (peers, plan) = (Peers::default(), run_dir.plan().ok().flatten());
    for station in plan.iter().flat_map(|plan| &plan.stations).filter(|station| station.node.name == node) {
        if let Ok(mut client) = peers.node(station) {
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
