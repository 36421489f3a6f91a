//! The router's process.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bulkhead_actors::router::{RouterHandle, Wiring};
use bulkhead_core::Split;
use bulkhead_core::{AttemptId, router};
use bulkhead_gateway::{Access, FAILURES, REFUSALS};
use bulkhead_models::{ModelConfig, Pooling, Vision};
use bulkhead_proto::internal::Terms;
use bulkhead_telemetry::{Meters, Reporter, log};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::children::{RouterOrders, grammar_workers};
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use bulkhead_config::{Config, HostCache, Secrets, Supervision};
use bulkhead_planner::plan::Plan;

/// Sockets and files that a router has open beside its clients' connections.
const SPARE_DESCRIPTORS: u64 = 320;
const MAX_THREADS: usize = 8;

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
    let gateway = gateway(agent_spec, run_dir, &task, (terms.clone(), secrets))?;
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

fn gateway(
    agent_spec: &AgentSpec,
    run_dir: &RunDir,
    task: &RouterOrders,
    (terms, secrets): (watch::Receiver<Terms>, watch::Receiver<bulkhead_gateway::Secrets>),
) -> anyhow::Result<bulkhead_gateway::GatewayConfig> {
    let AgentSpec { config, agent, .. } = agent_spec;
    let wanted = u64::from(config.router.max_connections);
    let descriptors = bulkhead_platform::raise_open_file_limit(2 * wanted + SPARE_DESCRIPTORS);
    let max_connections = wanted.min((descriptors - SPARE_DESCRIPTORS.min(descriptors / 2)) / 2).max(1);
    if max_connections < wanted {
        tracing::warn!("the limit on open files ({descriptors}) lowers router.max_connections to {max_connections}");
    }
    Ok(bulkhead_gateway::GatewayConfig {
        model_name: config.model.served_name().into(),
        language: agent_spec.language(run_dir)?,
        terms,
        has_predecessor: task.has_predecessor,
        access: Access {
            secrets,
            is_local: config.router.is_local(),
            allowed_origins: config.router.allowed_origins.clone(),
            allowed_hosts: config.router.allowed_hosts.clone(),
        },
        image_hosts: config.router.image_hosts.clone(),
        grammar_workers: grammar_workers(run_dir, agent.id),
        private_address: agent.address_of("api"),
        model_info: model_info(config, &agent.inventory.model),
        server_info: task.server_info.clone(),
        page_tokens: agent_spec.page_tokens,
        keeps_prefixes: config.groups.iter().any(|group| group.prefix_cache),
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

/// Under SGLang's names, as is the next.
fn model_info(config: &Config, checkpoint: &Value) -> Value {
    json!({
        "model_path": config.model.path,
        "tokenizer_path": config.model.path,
        "is_generation": matches!(Pooling::of(checkpoint), Ok(None)),
        "has_image_understanding": Vision::of(checkpoint).is_ok(),
        "has_audio_understanding": false,
        "model_type": checkpoint["model_type"],
        "architectures": checkpoint["architectures"],
    })
}

/// SGLang has one group, so this tells of the first, as it is when the router starts.
pub fn server_info(plan: &Plan, config: &Config, model_config: &ModelConfig) -> Value {
    let first = plan.groups.first();
    let group = first.map_or(&config.groups[0], |first| &first.config);
    let parallelism = first.map_or(group.layouts()[0], |first| first.parallelism);
    let layout = model_config.layout(parallelism);
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model_path": config.model.path,
        "tokenizer_path": config.model.path,
        "served_model_name": config.model.served_name(),
        "device": first.map(|first| first.device()),
        "context_length": config.model.max_context.unwrap_or(model_config.max_context()),
        "max_req_input_len": plan.terms(model_config).longest_request - 1,
        "max_queued_requests": config.admission.max_queued_requests,
        "watchdog_timeout": config.supervision.watchdog.as_secs_f64(),
        "page_size": layout.page_tokens,
        "tp_size": group.tp,
        "pp_size": group.pp,
        "ep_size": if parallelism.split == Split::Tensors { 1 } else { group.tp },
        "dp_size": parallelism.pools(),
        "enable_dp_attention": parallelism.split == Split::Requests,
        "max_total_num_tokens": layout.longest(first.map_or(0, |first| first.pages)),
        "max_running_requests": group.max_running_requests,
        "chunked_prefill_size": group.chunk_tokens(model_config, parallelism),
        "disable_radix_cache": !group.keeps_prefixes(model_config),
        "enable_hierarchical_cache": group.host_cache != HostCache::None,
    })
}
