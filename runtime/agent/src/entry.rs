//! Where each process that `clusterctl` starts from its own image begins.

use std::path::PathBuf;

use anyhow::Context;
use bulkhead_telemetry::recorder;

use crate::children::{Child, LAST_WORDS, VARIABLE, give_up};
use crate::run_dir::RunDir;
use crate::spec::Charter;
use crate::task::{Errand, News, tell};
use crate::{node, rank_process, router_process};
use bulkhead_planner::inventory::Site;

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
    GrammarWorkers { run_dir: PathBuf, station: u32 },
}

impl InternalCommand {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Task => run_task(),
            Self::Child { run_dir, .. } => run_child(&RunDir(run_dir)),
            Self::GpuProbe { question } => bulkhead_planner::gpu_probe::answer(&question),
            Self::Tuner => bulkhead_rank::serve_tuning_request(),
            Self::GrammarWorkers { run_dir, station } => fork_grammar_workers(&RunDir(run_dir), station),
        }
    }
}

fn run_task() -> anyhow::Result<()> {
    bulkhead_platform::name_process();
    let line = std::io::stdin().lines().next().context("there is no errand")??;
    let outcome =
        serde_json::from_str(&line).context("this release cannot read the errand").and_then(|errand| match errand {
            Errand::Serve(orders) => node::run(*orders, Some(tell)),
            Errand::Survey { config, node } => Site::survey_if_downloaded(&config, &node).map(|found| {
                tell(&News::Site(found.map(|(site, _)| Box::new(site))));
            }),
            Errand::History { config, question } => {
                recorder::read(&config.recorder_folder(), &question.series, question.since_us)
                    .map(|all| tell(&News::Records(all)))
            }
        });
    outcome.inspect_err(|error| tell(&News::Failed(format!("{error:#}"))))
}

fn run_child(run_dir: &RunDir) -> anyhow::Result<()> {
    let _ = LAST_WORDS.set(bulkhead_platform::become_child()?);
    let (station, child) = serde_json::from_str(&std::env::var(VARIABLE)?)?;
    run_dir.wait_for_repair();
    let charter = run_dir.move_in().and_then(|()| run_dir.read(&Charter::file(station)));
    let outcome = charter.and_then(|charter| match child {
        Child::Router(orders) => router_process::run(run_dir, &charter, orders),
        Child::Rank(orders) => rank_process::run(&charter, *orders),
    });
    outcome.or_else(|error| give_up(&format!("{error:#}")))
}

fn fork_grammar_workers(run_dir: &RunDir, station: u32) -> anyhow::Result<()> {
    run_dir.wait_for_repair();
    bulkhead_grammar::serve(&run_dir.vocabulary(station))
}
