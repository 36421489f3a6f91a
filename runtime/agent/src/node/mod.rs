//! A node agent's process. Whatever can be found wrong is found before a child is started.
//!
//! It takes its ports and its model, finds the cluster's plan in [`join`], and then follows each plan that comes.

mod child_factory;
mod join;
mod node_info;
mod plan_store;
mod repair;
mod serve;
mod succession;
mod systemd;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use bulkhead_models::ModelConfig;
use bulkhead_platform::CoreBoard;
use bulkhead_proto::internal::PlanVersion;
use bulkhead_telemetry::{Journal, log};
use repair::RunDirRepair;
use succession::Lifeline;

use crate::bundle::Bundle;
use crate::peers::Peers;
use crate::ports::Ports;
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use crate::task::{self, Inheritance, ServeTask, TaskEvent};
use bulkhead_config::Config;
use bulkhead_config::folders::{create_private, write_private};
use bulkhead_planner::hardware::Hardware;
use bulkhead_planner::inventory::Inventory;
use bulkhead_planner::model::{self, Source};
use bulkhead_planner::plan::Agent;

/// All that an agent holds for as long as it serves.
struct AgentState {
    /// The cluster's, with no port filled in.
    config: Config,
    agent_spec: AgentSpec,
    model_config: ModelConfig,
    run_dir: RunDir,
    repair: RunDirRepair,
    ports: Ports,
    cores: Arc<CoreBoard>,
    lifeline: Arc<Lifeline>,
    journal: Journal,
    launched: Instant,
    /// To whoever started it by a task.
    event: Option<fn(&TaskEvent)>,
}

pub fn run(
    ServeTask { bundle, node, binary, inheritance }: ServeTask,
    event: Option<fn(&TaskEvent)>,
) -> anyhow::Result<()> {
    let Bundle { mut config, credentials, .. } = bundle;
    let run_dir = RunDir::of(&config.name)?;
    let _claim = inheritance.is_none().then(|| run_dir.claim()).transpose()?;
    if inheritance.is_some() {
        run_dir.move_in()?;
    } else {
        run_dir.found(own_entry(&config, &node)?.address.clone(), credentials)?;
        if event.is_some() {
            task::stop_unless_committed();
            detach_errors(&config);
        }
        // The cluster may have been changed since this node's bundle was written.
        let peers = Peers::default();
        let others = config.nodes.iter().filter(|other| other.name != node);
        let running = crate::block_on(peers.latest(others, PlanVersion::default()))?;
        config = running.map(|it| it.plan.config).filter(|it| it.node(&node).is_some()).unwrap_or(config);
    }
    let journal = Journal::open(config.recorder_folder(), config.telemetry.recorder_bytes)?;
    let sink = journal.clone();
    let _log = log::start("node", config.traces().as_ref(), move |record| sink.add(record))?;
    let outcome = AgentState::take_up(config, (&node, binary), inheritance, (run_dir, journal.clone()), event)
        .and_then(|state| {
            let lifeline = Arc::clone(&state.lifeline);
            crate::block_on(serve::serve(state)).inspect_err(|error| lifeline.pass_on(error))
        });
    journal.flush();
    outcome
}

fn own_entry<'a>(config: &'a Config, node: &str) -> anyhow::Result<&'a bulkhead_config::Node> {
    let names = || config.nodes.iter().map(|node| &*node.name).collect::<Vec<_>>().join(", ");
    config.node(node).with_context(|| format!("there is no node {node:?}; there is {}", names()))
}

/// Libraries and panics write to standard error, which is about to lose its reader.
fn detach_errors(config: &Config) {
    let folder = config.recorder_folder();
    let file = create_private(&folder).ok().and_then(|()| File::create(folder.join("stderr.log")).ok());
    file.or_else(|| File::create("/dev/null").ok()).iter().for_each(bulkhead_platform::redirect_errors);
}

impl AgentState {
    fn take_up(
        config: Config,
        (node, binary): (&str, Option<String>),
        inheritance: Option<Inheritance>,
        (run_dir, journal): (RunDir, Journal),
        event: Option<fn(&TaskEvent)>,
    ) -> anyhow::Result<Self> {
        let entry = own_entry(&config, node)?.clone();
        let stage = |it: &str| event.map(|tell| tell(&TaskEvent::Stage(it.into())));
        let (ports, cores, lifeline, earlier) = match inheritance {
            Some(inheritance) => inheritance.accept()?,
            None => (
                Ports::open(&config, &entry)?,
                CoreBoard::create(bulkhead_platform::usable_cores())?,
                Lifeline::found()?,
                None,
            ),
        };
        let folder = match &earlier {
            Some(inventory) => inventory.folder.clone(),
            None => match model::source(&config.model)? {
                Source::Folder(folder) => folder,
                Source::Hub(model) => model.fetch(|| _ = stage("getting the model"))?,
            },
        };
        let drafter =
            model::drafter_source(&config.model, |on_hub| on_hub.fetch(|| _ = stage("getting the drafter")).map(Some))?;
        let launched = Instant::now();
        stage("checking the model, the devices and the memory");
        let (mut inventory, model_config) = Inventory::survey(&config, node, folder, drafter)?;
        model_config.caveats().iter().for_each(|caveat| tracing::warn!("the model is served with a change: {caveat}"));
        if let Some(earlier) = &earlier {
            inventory.remember_memory(earlier);
        } else {
            model::copy_language(&inventory.folder, &run_dir.0)?;
            if let Hardware::Cuda(gpus) = &mut inventory.hardware {
                gpus.try_out(&config, node)?;
            }
        }

        let (router_ports, metrics_port) = ports.addresses()?;
        let mut bound = config.clone();
        if let Some([http, grpc]) = router_ports.clone() {
            bound.router.http = http;
            bound.router.grpc = grpc;
            if !bound.router.is_local() && config.router.api_keys.is_none() {
                tracing::warn!(
                    "the router listens beyond loopback with no router.api_key_file, so anyone who can reach it can use it"
                );
            }
        }
        let agent = Agent {
            binary,
            router_ports,
            metrics_port,
            recorder: config.recorder_folder(),
            ..Agent::new(&config, entry, inventory)
        };
        let vocabulary = model_config.vocabulary();
        let page_tokens = model_config.layout(bulkhead_core::Parallelism::ALONE).page_tokens;
        let agent_spec =
            AgentSpec { send_bytes: agent.send_bytes(&model_config), config: bound, agent, vocabulary, page_tokens };
        write_private(&run_dir.0.join(AgentSpec::file(agent_spec.agent.id)), &serde_json::to_string(&agent_spec)?)?;
        // Otherwise the router does it, and no request comes before that.
        if agent_spec.config.has_nodes() {
            agent_spec.language(&run_dir)?;
        }
        let cores = Arc::new(cores);
        let lifeline = Arc::new(lifeline);
        let repair = RunDirRepair::new(run_dir.clone());
        Ok(Self { config, agent_spec, model_config, run_dir, repair, ports, cores, lifeline, journal, launched, event })
    }

    fn tell(&self, event: &TaskEvent) {
        self.event.iter().for_each(|tell| tell(event));
    }
}
