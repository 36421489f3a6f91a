//! `clusterctl apply` and `clusterctl restart`.

use std::collections::BTreeSet;
use std::io::IsTerminal;

use anyhow::ensure;

use bulkhead_agent::banner::admin_key_notice;
use bulkhead_agent::say;
use bulkhead_config::Config;
use bulkhead_config::difference;
use bulkhead_control::change::{Agents, Change, Goal};
use bulkhead_control::running::Running;
use bulkhead_planner::plan::{Agent, Plan};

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

async fn find(name: &str) -> anyhow::Result<Running> {
    let mut cluster = Running::find(name).await?;
    cluster.refresh().await.map(|()| cluster)
}

pub async fn apply(file: Config, options: &Options) -> anyhow::Result<()> {
    let cluster = find(&file.name).await?;
    let running = &cluster.plan.config;
    let mut config = running.flags.clone().apply_again(&file)?;
    config.router.made_admin_key.clone_from(&running.router.made_admin_key);
    config.router.keep_or_make_admin_key()?;
    config.router.read_secrets()?;
    config.model.base.clone_from(&running.model.base);
    let (lines, agents) = compare(&cluster.plan, &config)?;
    if cluster.plan.present_agents().iter().any(|agent| agent.binary != cluster.plan.main_agent().binary) {
        say!("The nodes do not all run one binary; `clusterctl restart --rolling` gives them this one.")?;
    }
    if lines.is_empty() {
        return Ok(say!("The cluster is as the file says.")?);
    }
    carry_out(cluster, &Goal { config, renewed: Vec::new(), agents }, &lines, options).await
}

pub async fn restart(name: &str, Restart { group, options, .. }: &Restart) -> anyhow::Result<()> {
    let cluster = find(name).await?;
    let mut config = cluster.plan.config.clone();
    config.router.keep_or_make_admin_key()?;
    let (mut lines, mut agents) = compare(&cluster.plan, &config)?;
    let mut renewed = Vec::new();
    if let Some(group) = group {
        ensure!(lines.is_empty(), "an earlier change is under way, or was cut off; run `clusterctl apply` first");
        renewed.push(cluster.group_named(group)?.id);
        lines.push(format!("~ group {group} is restarted"));
    } else {
        let from = &cluster.plan.main_agent().release;
        let to = env!("CARGO_PKG_VERSION");
        agents = Agents::Upgrade;
        lines.push(format!("~ every process goes from release {from} to this binary, release {to}"));
    }
    carry_out(cluster, &Goal { config, renewed, agents }, &lines, options).await
}

/// With what runs. After a change that was cut off, that is not what the plan's configuration says.
fn compare(plan: &Plan, wanted: &Config) -> anyhow::Result<(Vec<String>, Agents)> {
    let mut running = plan.config.clone();
    running.nodes.retain(|node| plan.present_agent(&node.name).is_some());
    running.groups = plan.groups.iter().filter(|group| !group.is_draining).map(|group| group.config.clone()).collect();
    let mut lines = difference::between(&running, wanted)?;
    let is_outdated = |agent: &Agent| wanted.node(&agent.node.name).is_some() && agent.settings != wanted.settings();
    let agents = if plan.present_agents().iter().any(is_outdated) { Agents::Restart } else { Agents::Keep };
    if agents == Agents::Restart {
        lines.push(
            "Every process is replaced, a group at a time, since some settings are read only at the start.".into(),
        );
    }
    let names = BTreeSet::from_iter(running.groups.iter().map(|group| &group.name));
    if plan.agents.len() != plan.config.nodes.len() || plan.groups.len() != names.len() {
        lines.push("An earlier change is under way, or was cut off. What is left of it is tidied up.".into());
    }
    Ok((lines, agents))
}

async fn carry_out(cluster: Running, goal: &Goal, lines: &[String], options: &Options) -> anyhow::Result<()> {
    let before = cluster.plan.clone();
    let change = Change::new(cluster, goal).await?;
    let target = change.foresee(goal).await?;
    say!("{}", lines.join("\n"))?;
    if target.is_some_and(|target| before.groups.len() == 1 && target.group(before.groups[0].id).is_none()) {
        say!("This is the only group. Unless there is memory for both, requests wait while the new one loads.")?;
    }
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
