//! Where each process that `clusterctl` starts from its own image begins.

use std::path::PathBuf;

use anyhow::Context;
use bulkhead_telemetry::{recorder, usage};

use crate::children::{Child, LAST_WORDS, VARIABLE, give_up};
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use crate::task::{Task, TaskEvent, tell};
use crate::{node, rank_process, router_process};
use bulkhead_planner::survey::Survey;

/// They are hidden subcommands.
#[derive(clap::Subcommand)]
pub enum InternalCommand {
    /// An earlier release calls it by this name, in an upgrade.
    #[command(hide = true, name = "errand")]
    Task,
    #[command(hide = true)]
    Child {
        /// Only for people who read the list of processes.
        label: String,
        run_dir: PathBuf,
    },
    #[command(hide = true)]
    GpuProbe { question: String },
    #[command(hide = true)]
    Tuner,
    #[command(hide = true)]
    GrammarWorkers { run_dir: PathBuf, model_key: u64 },
}

impl InternalCommand {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Task => run_task(),
            Self::Child { run_dir, .. } => run_child(&RunDir(run_dir)),
            Self::GpuProbe { question } => bulkhead_planner::gpu_probe::answer(&question),
            Self::Tuner => bulkhead_rank::serve_tuning_request(),
            Self::GrammarWorkers { run_dir, model_key } => fork_grammar_workers(&RunDir(run_dir), model_key),
        }
    }
}

fn run_task() -> anyhow::Result<()> {
    bulkhead_platform::name_process();
    let line = std::io::stdin().lines().next().context("there is no task")??;
    let outcome =
        serde_json::from_str(&line).context("this release cannot read the task").and_then(|task| match task {
            Task::Serve(task) => node::run(*task, Some(tell)),
            Task::Survey { config, node } => {
                Survey::if_downloaded(&config, &node).map(|found| tell(&TaskEvent::Inventory(found.map(Box::new))))
            }
            Task::Usage { config, period_us } => {
                usage::read(&config.recorder_folder(), &period_us).map(|all| tell(&TaskEvent::Usage(all)))
            }
            Task::History { config, question } => {
                recorder::read(&config.recorder_folder(), &question.series, question.since_us)
                    .map(|all| tell(&TaskEvent::Records(all)))
            }
        });
    outcome.inspect_err(|error| tell(&TaskEvent::Failed(format!("{error:#}"))))
}

fn run_child(run_dir: &RunDir) -> anyhow::Result<()> {
    let _ = LAST_WORDS.set(bulkhead_platform::become_child()?);
    let (agent, child) = serde_json::from_str(&std::env::var(VARIABLE)?)?;
    run_dir.wait_for_repair();
    let agent_spec = run_dir.move_in().and_then(|()| run_dir.read(&AgentSpec::file(agent)));
    let outcome = agent_spec.and_then(|agent_spec| match child {
        Child::Router(task) => router_process::run(run_dir, &agent_spec, task),
        Child::Rank(task) => rank_process::run(run_dir, &agent_spec, *task),
    });
    outcome.or_else(|error| give_up(&format!("{error:#}")))
}

fn fork_grammar_workers(run_dir: &RunDir, model_key: u64) -> anyhow::Result<()> {
    run_dir.wait_for_repair();
    bulkhead_grammar::serve(&run_dir.vocabulary(model_key))
}
