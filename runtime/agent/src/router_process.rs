//! The router's process.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_actors::router::{RouterHandle, Wiring};
use bulkhead_core::{AttemptId, router};
use bulkhead_gateway::{Access, Catalog, FAILURES, Quotas, REFUSALS};
use bulkhead_proto::internal::Terms;
use bulkhead_telemetry::usage::Ledger;
use bulkhead_telemetry::{Meters, Reporter, log};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::children::RouterOrders;
use crate::languages::CatalogReader;
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use bulkhead_config::{Config, Secrets, Supervision};

/// Sockets and files that a router has open beside its clients' connections.
const SPARE_DESCRIPTORS: u64 = 320;
const MAX_THREADS: usize = 8;
const CATALOG_RETRY: Duration = Duration::from_secs(1);

pub fn run(run_dir: &RunDir, agent_spec: &AgentSpec, task: RouterOrders) -> anyhow::Result<()> {
    let AgentSpec { config, agent, .. } = agent_spec;
    let RouterOrders { http, grpc, .. } = &task;
    let threads = (bulkhead_platform::usable_cores() / 4).clamp(1, MAX_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let meters = Meters::open(&run_dir.0.join("meters"), config.naming(), &REFUSALS, &FAILURES)?;
    let (reporter, reporting) = runtime.block_on(async { Reporter::start(&agent.address_of("watch"), meters) })?;
    let sink = reporter.clone();
    let _log = log::start("router", config.traces().as_ref(), move |record| sink.record(record))?;
    let (post_terms, mut terms) = watch::channel(Terms::default());
    let folder = run_dir.clone();
    let file = RunDir::secrets_file(agent.id);
    let read_secrets = move || folder.read::<Secrets>(&file)?.open();
    let (post_secrets, secrets) = watch::channel(read_secrets()?);
    let mut reader = CatalogReader { run_dir: run_dir.clone(), agent: agent.clone(), loaded: BTreeMap::new() };
    let (post_catalog, catalog) = watch::channel(name_series(reader.read()?, &reporter.meters));
    runtime.spawn(follow_catalog(reader, terms.clone(), post_catalog, Arc::clone(&reporter.meters)));
    let gateway = gateway(agent_spec, run_dir, &task, (terms.clone(), secrets, catalog))?;
    // It must not go on with a key that has been revoked.
    let take_secrets =
        Box::new(move || _ = post_secrets.send_replace(read_secrets().expect("the node has written them")));
    let outcome = runtime.block_on(async {
        let adopt = |fd| TcpListener::from_std(bulkhead_platform::inherited(fd)?.into());
        let addresses = (&*agent.address(), &*agent.address_of("router"));
        let meters = Arc::clone(&reporter.meters);
        let Supervision { drain_timeout, watchdog, .. } = config.supervision;
        let wiring = Wiring { drain_timeout, watchdog, meters, take_secrets, terms: post_terms };
        let (router, ended) = RouterHandle::start(policy(config), addresses, wiring).await?;
        let mut ended = std::pin::pin!(ended);
        // No request can be judged before the node has said what is admitted.
        tokio::select! { outcome = &mut ended => return outcome, Ok(()) = terms.changed() => {} }
        bulkhead_gateway::serve(gateway, router, reporter.clone(), (adopt(*http)?, adopt(*grpc)?), ended).await
    });
    runtime.block_on(reporter.close(reporting));
    runtime.shutdown_background();
    outcome
}

fn name_series(catalog: Catalog, meters: &Meters) -> Arc<Catalog> {
    let mut models = Vec::from_iter(&catalog.models);
    models.sort_by_key(|model| !(model.is_default && model.is_wanted));
    let mut names = Vec::from_iter(models.into_iter().map(|model| model.name.clone()));
    let mut seen = std::collections::BTreeSet::new();
    names.retain(|name| seen.insert(name.clone()));
    if !names.is_empty() {
        meters.set_models(names);
    }
    Arc::new(catalog)
}

/// A tokenizer takes a while to load, and meanwhile the last catalog serves.
async fn follow_catalog(
    mut reader: CatalogReader,
    mut terms: watch::Receiver<Terms>,
    post: watch::Sender<Arc<Catalog>>,
    meters: Arc<Meters>,
) {
    while terms.changed().await.is_ok() {
        if terms.borrow_and_update().catalog == post.borrow().digest {
            continue;
        }
        match tokio::task::block_in_place(|| reader.read()) {
            Ok(catalog) => _ = post.send_replace(name_series(catalog, &meters)),
            Err(error) => {
                tracing::error!("the router cannot take up its models: {error:#}");
                tokio::time::sleep(CATALOG_RETRY).await;
                terms.mark_changed();
            }
        }
    }
}

fn gateway(
    agent_spec: &AgentSpec,
    run_dir: &RunDir,
    task: &RouterOrders,
    (terms, secrets, catalog): (
        watch::Receiver<Terms>,
        watch::Receiver<bulkhead_gateway::Secrets>,
        watch::Receiver<Arc<Catalog>>,
    ),
) -> anyhow::Result<bulkhead_gateway::GatewayConfig> {
    let AgentSpec { config, agent, .. } = agent_spec;
    let wanted = u64::from(config.router.max_connections);
    let descriptors = bulkhead_platform::raise_open_file_limit(2 * wanted + SPARE_DESCRIPTORS);
    let max_connections = wanted.min((descriptors - SPARE_DESCRIPTORS.min(descriptors / 2)) / 2).max(1);
    if max_connections < wanted {
        tracing::warn!("the limit on open files ({descriptors}) lowers router.max_connections to {max_connections}");
    }
    Ok(bulkhead_gateway::GatewayConfig {
        catalog,
        terms,
        has_predecessor: task.has_predecessor,
        access: Access {
            secrets,
            is_local: config.router.is_local(),
            allowed_origins: config.router.allowed_origins.clone(),
            allowed_hosts: config.router.allowed_hosts.clone(),
        },
        image_hosts: config.router.image_hosts.clone(),
        quotas: Arc::new(Quotas::open(&run_dir.0.join("quotas"))?),
        ledger: Ledger::start(&agent.recorder)?,
        node_address: agent.address(),
        private_address: agent.address_of("api"),
        max_connections: max_connections as usize,
        slow_client_timeout: config.router.slow_client_timeout,
        records_prompts: config.telemetry.record_prompts,
    })
}

/// The groups and the terms of admission then follow the node's view.
fn policy(Config { router, admission, supervision, .. }: &Config) -> router::RouterConfig {
    router::RouterConfig {
        groups: Vec::new(),
        routing: router.routing,
        first_token_budget: admission.first_token_budget,
        max_queued_requests: admission.max_queued_requests,
        max_queued_tokens: admission.max_queued_tokens.into(),
        has_multiple_keys: false,
        recovery_timeout: supervision.recovery_timeout,
        slow_client_timeout: router.slow_client_timeout,
        first_attempt: AttemptId(RandomState::new().hash_one(()) >> 1),
    }
}
