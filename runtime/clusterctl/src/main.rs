//! `clusterctl`: the one binary. It runs a cluster, operates a running one, and is each of its processes.

mod commands;
mod grafana;
mod json_api;

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_agent::block_on;
use bulkhead_agent::entry::InternalCommand;
use bulkhead_config::{Config, Flags};
use clap::error::ContextKind;
use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    apply, bench, chat, check, dashboard, diagnose, down, drill, kubernetes, logs, requests, status, systemd, tune, up,
    usage, verify,
};

/// Runs and operates a Bulkhead cluster.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The cluster's file [default: cluster.toml, or built-in defaults if there is none]
    #[arg(short, long, global = true)]
    file: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the cluster, and stay in the foreground until SIGINT or SIGTERM drains it
    Up {
        #[command(flatten)]
        options: up::Options,
        #[command(flatten)]
        flags: Flags,
    },
    /// Drain the running cluster, and wait until it has stopped
    Down,
    /// Show how the file differs from the running cluster, and then change the cluster to match, a group at a time
    Apply(apply::Options),
    /// Restart one group, or upgrade the whole cluster to this binary, while it serves
    Restart(apply::Restart),
    /// Give a group this many replicas, while it serves
    Scale(apply::Scale),
    /// Show the state of each node, router and group
    Status(status::Options),
    /// Validate the file, the model and the memory plan, and start nothing
    Check {
        #[command(flatten)]
        options: check::Options,
        #[command(flatten)]
        flags: Flags,
    },
    /// Tune the kernels for this machine's cards, check them, and print what they reach. It needs no download
    Tune {
        #[command(flatten)]
        options: tune::Options,
        #[command(flatten)]
        flags: Flags,
    },
    /// Talk to the running cluster
    Chat(chat::Options),
    /// Load the running cluster at a rate or a concurrency, and report its latencies and goodput
    Bench(bench::Options),
    /// Break a rank under probe traffic, and report the pause and whether the output was identical
    Drill(drill::Options),
    /// Name the cause of the latest incident, with the evidence. It works when the cluster is down too
    Diagnose(diagnose::Options),
    /// List the live requests, and what each waits for
    Requests(requests::Options),
    /// Show every process's log in the order of time. It works when the cluster is down too
    Logs(logs::Options),
    /// Show what each tenant has used. It works when the cluster is down too
    Usage(usage::Options),
    /// Print a Grafana dashboard or Prometheus alert rules, or upload the dashboard
    Dashboard {
        #[command(flatten)]
        options: dashboard::Options,
        #[command(flatten)]
        flags: Flags,
    },
    /// Compare the running cluster with another server of the same model, on log-probabilities and long-range recall
    Verify(verify::Options),
    /// Write a systemd unit for each node
    Systemd {
        #[command(flatten)]
        options: systemd::Options,
        #[command(flatten)]
        flags: Flags,
    },
    /// Print Kubernetes manifests, which hold the cluster's secrets
    Kubernetes(kubernetes::Options),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Amend,
    #[command(flatten)]
    Internal(InternalCommand),
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse().map_err(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        bulkhead_config::advice_on(&flag)
            .map_or_else(|| error.exit(), |advice| anyhow::anyhow!("there is no {flag}: {advice}"))
    });
    match arguments.and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { file, command }: Arguments) -> anyhow::Result<()> {
    let config = |flags: Flags| flags.apply(Config::load(file.as_deref())?);
    let name = || Config::name(file.as_deref());
    match command {
        Command::Up { options, flags } => up::run(|| config(flags.with_environment()), options),
        Command::Apply(options) => block_on(apply::apply(Config::load_existing(file.as_deref())?, &options)),
        Command::Restart(options) => block_on(apply::restart(&name()?, &options)),
        Command::Scale(options) => block_on(apply::scale(&name()?, &options)),
        Command::Usage(options) => block_on(usage::run(file.as_deref(), &options)),
        Command::Amend => block_on(bulkhead_control::amend::run(serde_json::from_reader(std::io::stdin().lock())?)),
        Command::Systemd { options, flags } => systemd::run(config(flags)?, &options),
        Command::Kubernetes(options) => {
            kubernetes::run(config(Flags::default())?, &bulkhead_config::read_source(file.as_deref())?.1, &options)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "clusterctl", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
        Command::Check { options, flags } => check::run(&config(flags)?, &options),
        Command::Tune { options, flags } => tune::run(&config(flags)?, &options),
        Command::Down => block_on(down::run(&name()?)),
        Command::Status(options) => block_on(status::run(&name()?, &options)),
        Command::Chat(options) => block_on(chat::run(&name()?, options)),
        Command::Bench(options) => block_on(bench::run(&name()?, &options)),
        Command::Drill(options) => block_on(drill::run(&name()?, &options)),
        Command::Diagnose(options) => block_on(diagnose::run(file.as_deref(), &options)),
        Command::Requests(options) => block_on(requests::run(&name()?, &options)),
        Command::Logs(options) => block_on(logs::run(file.as_deref(), &options)),
        Command::Dashboard { options, flags } => dashboard::run(config(flags.clone())?, flags, &options),
        Command::Verify(options) => block_on(verify::run(&name()?, &options)),
        Command::Internal(command) => command.run(),
    }
}
