//! `clusterctl apply`, `restart` and `scale`.

use std::io::IsTerminal;

use anyhow::ensure;

use bulkhead_agent::banner::admin_key_notice;
use bulkhead_agent::say;
use bulkhead_config::Config;
use bulkhead_control::change::{Agents, Change, Goal};
use bulkhead_control::running::Running;
use bulkhead_planner::plan::Changer;

const UNFINISHED: &str = "an earlier change is under way, or was cut off; run `clusterctl apply` first";

#[derive(clap::Args)]
pub struct Options {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct Restart {
    /// The group to restart
    #[arg(required_unless_present = "rolling")]
    group: Option<String>,
    /// Replace every process with one from this binary, a group at a time
    #[arg(long, conflicts_with = "group")]
    rolling: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Scale {
    /// The name of a [[group]]
    group: String,
    /// How many replicas it should have
    #[arg(required_unless_present = "replicas", conflicts_with = "replicas")]
    count: Option<u32>,
    /// The same, as kubectl has it
    #[arg(long, value_name = "COUNT")]
    replicas: Option<u32>,
    /// It never asks
    #[arg(short, long, hide = true)]
    yes: bool,
}

pub async fn apply(file: Config, options: &Options) -> anyhow::Result<()> {
    let cluster = Running::find_latest(&file.name).await?;
    let running = &cluster.plan.config;
    let mut config = running.flags.clone().apply_again(&file)?;
    config.carry_over(running)?;
    config.router.read_secrets()?;
    let (goal, lines) = Goal::of(config, &cluster.plan)?;
    if cluster
        .plan
        .present_agents()
        .iter()
        .any(|agent| !agent.node.is_worker && agent.binary != cluster.plan.main_agent().binary)
    {
        say!("The nodes do not all run one binary; `clusterctl restart --rolling` gives them this one.")?;
    }
    if lines.is_empty() {
        return Ok(say!("The cluster is as the file says.")?);
    }
    carry_out(cluster, &goal, &lines, options).await
}

pub async fn scale(name: &str, Scale { group, count, replicas, .. }: &Scale) -> anyhow::Result<()> {
    let cluster = Running::find_latest(name).await?;
    let mut config = cluster.plan.config.clone();
    ensure!(Goal::of(config.clone(), &cluster.plan)?.1.is_empty(), UNFINISHED);
    config.scale(group, count.or(*replicas).unwrap_or_default())?;
    let (goal, lines) = Goal::of(config, &cluster.plan)?;
    if lines.is_empty() {
        return Ok(say!("It has that many already.")?);
    }
    carry_out(cluster, &goal, &lines, &Options { yes: true }).await
}

pub async fn restart(name: &str, Restart { group, options, .. }: &Restart) -> anyhow::Result<()> {
    let cluster = Running::find_latest(name).await?;
    let mut config = cluster.plan.config.clone();
    config.router.keep_or_make_admin_key()?;
    let (mut goal, mut lines) = Goal::of(config, &cluster.plan)?;
    if let Some(group) = group {
        ensure!(lines.is_empty(), UNFINISHED);
        goal.renewed.push(cluster.group_named(group)?.id);
        lines.push(format!("~ group {group} is restarted"));
    } else {
        let from = &cluster.plan.main_agent().release;
        let to = env!("CARGO_PKG_VERSION");
        goal.agents = Agents::Upgrade;
        lines.push(format!("~ every process goes from release {from} to this binary, release {to}"));
    }
    carry_out(cluster, &goal, &lines, options).await
}

async fn carry_out(cluster: Running, goal: &Goal, lines: &[String], options: &Options) -> anyhow::Result<()> {
    let before = cluster.plan.clone();
    let change = Change::new(cluster, Changer::Operator).await?;
    say!("{}", lines.join("\n"))?;
    change.foresee(goal).await?.iter().try_for_each(|line| say!("{line}"))?;
    if !options.yes {
        ensure!(std::io::stdin().is_terminal(), "nothing was changed; give --yes to go ahead with no terminal");
        eprint!("Go ahead? [y/N] ");
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
        ensure!(
            ["y", "yes"].contains(&answer.unwrap_or_default().trim().to_lowercase().as_str()),
            "nothing was changed"
        );
    }
    change.run(goal).await?;
    if before.config.router.admin_key_in_use().is_none() {
        admin_key_notice(&goal.config).iter().try_for_each(|notice| say!("{notice}"))?;
    }
    Ok(say!("Done.")?)
}
