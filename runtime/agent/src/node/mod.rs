//! A node agent's process. Whatever can be found wrong is found before a child is started.
//!
//! It takes its ports and its models, finds the cluster's plan in [`join`], and then follows each plan that comes.

mod autoscale;
mod child_factory;
mod follow;
mod join;
mod model_files;
mod node_info;
mod plan_store;
mod repair;
mod serve;
mod succession;
mod systemd;
mod workers;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use bulkhead_platform::CoreBoard;
use bulkhead_telemetry::{Journal, log};
use repair::RunDirRepair;
use succession::Lifeline;

use crate::bundle::Bundle;
use crate::languages;
use crate::ports::Ports;
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use crate::task::{self, Inheritance, ServeTask, TaskEvent};
use bulkhead_config::folders::{create_private, write_private};
use bulkhead_config::{Config, Node};
use bulkhead_planner::hardware::Hardware;
use bulkhead_planner::plan::Agent;
use bulkhead_planner::survey::Survey;

/// All that an agent holds for as long as it serves.
struct AgentState {
    /// The cluster's, with no port filled in.
    config: Config,
    agent_spec: AgentSpec,
    run_dir: RunDir,
    repair: RunDirRepair,
    ports: Ports,
    cores: Arc<CoreBoard>,
    lifeline: Arc<Lifeline>,
    journal: Journal,
    launched: Instant,
    /// Where request lines go.
    output: Option<File>,
    followed: Option<PathBuf>,
    /// To whoever started it by a task.
    event: Option<fn(&TaskEvent)>,
}

pub fn run(
    ServeTask { bundle, node, binary, inheritance, worker, followed }: ServeTask,
    event: Option<fn(&TaskEvent)>,
) -> anyhow::Result<()> {
    let Bundle { mut config, credentials, .. } = bundle;
    let run_dir = RunDir::of(&config.name)?;
    let _claim = inheritance.is_none().then(|| run_dir.claim()).transpose()?;
    if inheritance.is_some() {
        run_dir.move_in()?;
    } else {
        let worker = worker.map(|(set, address)| Node::worker(&node, &address).map(|own| (set, own))).transpose()?;
        let entry = worker.as_ref().map_or_else(|| own_entry(&config, &node), |(_, own)| Ok(own))?;
        run_dir.found(entry.address.clone(), credentials)?;
        if event.is_some() {
            task::stop_unless_committed();
            detach_errors(&config);
        }
        // The cluster may have been changed since this node's bundle was written.
        config = match worker {
            Some((set, own)) => crate::block_on(workers::config_to_join(config, &set, own))?,
            None => crate::block_on(join::running_config(config, &node))?,
        };
    }
    let journal = Journal::open(config.recorder_folder(), config.telemetry.recorder_bytes)?;
    let sink = journal.clone();
    let _log = log::start("node", config.traces().as_ref(), move |record| sink.add(record))?;
    let outcome = AgentState::take_up(config, (&node, binary), inheritance, (run_dir, journal.clone()), event)
        .and_then(|state| {
            let state = AgentState { followed, ..state };
            let lifeline = Arc::clone(&state.lifeline);
            crate::block_on(serve::serve(state)).inspect_err(|error| lifeline.pass_on(error))
        });
    journal.flush();
    outcome
}

fn own_entry<'a>(config: &'a Config, node: &str) -> anyhow::Result<&'a Node> {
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
        mut inheritance: Option<Inheritance>,
        (run_dir, journal): (RunDir, Journal),
        event: Option<fn(&TaskEvent)>,
    ) -> anyhow::Result<Self> {
        let entry = own_entry(&config, node)?.clone();
        let stage = |it: &str| event.map(|tell| tell(&TaskEvent::Stage(it.into())));
        let output = match &mut inheritance {
            Some(inheritance) => inheritance.take_output()?,
            None => std::io::stdout().as_fd().try_clone_to_owned().ok().filter(|_| event.is_none()).map(File::from),
        };
        let (ports, cores, lifeline, earlier) = match inheritance {
            Some(inheritance) => inheritance.accept()?,
            None => (
                Ports::open(&config, &entry)?,
                CoreBoard::create(bulkhead_platform::usable_cores())?,
                Lifeline::found()?,
                None,
            ),
        };
        let launched = Instant::now();
        let on_download = &|what: &str| _ = stage(&format!("getting {what}"));
        stage("checking the model, the devices and the memory");
        let mut inventory =
            Survey { config: &config, node, run_dir: Some(&run_dir.0), on_download }.node(earlier.as_ref())?;
        for caveat in inventory.models.iter().flat_map(|model| &model.caveats) {
            tracing::warn!("the model is served with a change: {caveat}");
        }
        // A lone node's router checks them as it starts, and no request comes before that.
        let checks = config.has_nodes() || earlier.is_some();
        languages::keep(&config, &inventory, &run_dir, |_| false, checks)?;
        if let Some(earlier) = &earlier {
            inventory.remember_memory(earlier);
        } else if let Hardware::Cuda(gpus) = &mut inventory.hardware {
            gpus.try_out(&config, node)?;
        }

        let (router_ports, metrics_port) = ports.addresses()?;
        let mut bound = config.clone();
        if let Some([http, grpc]) = router_ports.clone() {
            bound.router.http = http;
            bound.router.grpc = grpc;
            if !bound.router.is_local() && !config.router.has_keys() {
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
        let agent_spec = AgentSpec { config: bound, agent };
        write_private(&run_dir.0.join(AgentSpec::file(agent_spec.agent.id)), &serde_json::to_string(&agent_spec)?)?;
        let cores = Arc::new(cores);
        let lifeline = Arc::new(lifeline);
        let repair = RunDirRepair::new(run_dir.clone());
        Ok(Self {
            config,
            agent_spec,
            run_dir,
            repair,
            ports,
            cores,
            lifeline,
            journal,
            launched,
            output,
            followed: None,
            event,
        })
    }

    fn tell(&self, event: &TaskEvent) {
        self.event.iter().for_each(|tell| tell(event));
    }
}
