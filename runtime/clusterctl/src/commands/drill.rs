//! `clusterctl drill`: breaks something on purpose while probe requests run, and checks them against a quiet run.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bulkhead_core::Role;
use bulkhead_proto::internal::{self, GroupState, GroupView, fault};
use bulkhead_sdk::Client;
use bulkhead_sdk::v1::generate_request::Input;
use bulkhead_sdk::v1::{GenerateRequest, Sampling, Token, TokenIds};
use futures::future::try_join_all;
use serde_json::json;

use bulkhead_agent::peers::answer;
use bulkhead_agent::say;
use bulkhead_control::running::Running;
use bulkhead_planner::plan::Deployment;

/// Short enough for the smallest pool. A model with larger pages may need more for a hand-off.
const LEAST_PROMPT_TOKENS: u32 = 32;
const OUTPUT_TOKENS: u32 = 64;
const POLL: Duration = Duration::from_millis(2);
/// The router may give a group no work, if it is a spare.
const AIM_FOR: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// The group to break [default: the last]
    #[arg(long)]
    group: Option<String>,
    #[arg(long, default_value_t = 0)]
    rank: u32,
    #[arg(long, value_enum, default_value_t = Fault::Kill)]
    fault: Fault,
    /// How long to wait for the group to serve again
    #[arg(long, default_value = "20min", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Fault {
    /// SIGKILL the rank
    Kill,
    /// SIGSTOP the rank, and leave it to the watchdog
    Freeze,
    /// Make the group's scheduler panic
    PanicScheduler,
    /// Make the group's KV cache manager panic
    PanicKvManager,
}

#[derive(Default)]
struct Probe {
    tokens: Vec<Token>,
    first_token: Duration,
    longest_gap: Duration,
}

/// What the probes saw.
pub struct Outcome {
    group: String,
    quiet: Probe,
    probes: Vec<Probe>,
    pub recovery: Duration,
}

impl Outcome {
    pub fn is_identical(&self) -> bool {
        self.probes.iter().all(|probe| probe.tokens == self.quiet.tokens)
    }
}

impl Options {
    pub fn kill(group: &str, timeout: Duration) -> Self {
        Self { group: Some(group.into()), rank: 0, fault: Fault::Kill, timeout, json: false }
    }
}

pub async fn conduct(cluster: &Running, options: &Options) -> anyhow::Result<Outcome> {
    let client = cluster.client()?;
    let groups = &cluster.plan.groups;
    let target = choose_target(cluster, options).await?;
    let probe = async || probe(&client, cluster, target).await;
    let quiet = probe().await.context("the probe failed before anything was broken")?;

    let is_over = Cell::new(false);
    let keep_probing = async || {
        let mut probes = Vec::new();
        while !is_over.get() {
            probes.push(probe().await.context("a probe failed")?);
        }
        anyhow::Ok(probes)
    };
    let strike = async {
        let recovery = strike(cluster, target, options).await;
        is_over.set(true);
        recovery
    };
    // One for each group, so that the least loaded is in the end the target.
    let (recovery, probes) = tokio::try_join!(strike, try_join_all(groups.iter().map(|_| keep_probing())))?;
    Ok(Outcome { group: target.config.name.clone(), quiet, probes: probes.into_iter().flatten().collect(), recovery })
}

pub async fn run(name: &str, options: &Options) -> anyhow::Result<()> {
    let outcome = conduct(&Running::find(name).await?, options).await?;
    let identical = outcome.is_identical();
    let Outcome { group: name, quiet, probes, recovery } = outcome;
    let longest = |of: fn(&Probe) -> Duration| probes.iter().map(of).max().unwrap_or_default().as_secs_f64();
    let pause_s = longest(|probe| probe.longest_gap);
    let first_token_s = longest(|probe| probe.first_token);
    let count = probes.len();
    let recovery_s = recovery.as_secs_f64();
    if options.json {
        say!(
            "{:#}",
            json!({
                "group": name,
                "probes": count,
                "identical": identical,
                "pause_s": pause_s,
                "first_token_s": first_token_s,
                "recovery_s": recovery_s,
            })
        )?;
    } else {
        say!("{name} served again after {recovery_s:.2}s. {count} probes ran through it all.")?;
        say!("Longest pause in a stream: {pause_s:.2}s ({:.2}s when quiet)", quiet.longest_gap.as_secs_f64())?;
        say!(
            "Longest wait for a first token: {first_token_s:.2}s ({:.2}s when quiet)",
            quiet.first_token.as_secs_f64()
        )?;
        say!("Tokens and log-probabilities: {}", if identical { "identical" } else { "DIFFERENT" })?;
    }
    ensure!(identical, "the output changed during the drill");
    Ok(())
}

async fn choose_target<'a>(cluster: &'a Running, options: &Options) -> anyhow::Result<&'a Deployment> {
    let target = match &options.group {
        None => cluster.plan.groups.last().context("no group is running")?,
        Some(name) => cluster.group_named(name)?,
    };
    let name = &target.config.name;
    let ranks = target.ranks.len();
    ensure!((options.rank as usize) < ranks, "{name} has no rank {}; its last is {}", options.rank, ranks - 1);
    ensure!(
        look_at(cluster, target).await?.state() == GroupState::Ready,
        "{name} is not ready, so there is nothing to drill"
    );
    Ok(target)
}

async fn look_at(cluster: &Running, group: &Deployment) -> anyhow::Result<GroupView> {
    let view =
        cluster.peers.view(cluster.plan.supervisor_of(group)).await.context("its node supervisor does not answer")?;
    view.groups.into_iter().find(|view| view.id == group.id).context("the group was replaced during the drill")
}

/// Breaks the group while it has work, and returns how long it took to serve again.
async fn strike(cluster: &Running, target: &Deployment, options: &Options) -> anyhow::Result<Duration> {
    let wait_for = async |limit: Duration, condition: &dyn Fn(&GroupView) -> bool| {
        let started = Instant::now();
        loop {
            let group = look_at(cluster, target).await?;
            if condition(&group) || started.elapsed() > limit {
                return anyhow::Ok(group);
            }
            tokio::time::sleep(POLL.max(started.elapsed() / 100)).await;
        }
    };
    let steps = look_at(cluster, target).await?.steps;
    // A few steps in, streams have begun, so a pause shows as one.
    let before = wait_for(AIM_FOR, &|group| group.running > 0 && group.steps > steps + 4).await?;
    ensure!(
        before.steps > steps || !matches!(options.fault, Fault::Freeze),
        "{} got none of the probes, and the watchdog notices a frozen rank only when it has work; nothing was frozen",
        before.name
    );
    let kind = match options.fault {
        Fault::Kill => fault::Kind::KillRank,
        Fault::Freeze => fault::Kind::FreezeRank,
        Fault::PanicScheduler => fault::Kind::PanicScheduler,
        Fault::PanicKvManager => fault::Kind::PanicKvManager,
    };
    let struck = Instant::now();
    let mut node = cluster.peers.node(cluster.plan.supervisor_of(target))?;
    answer(node.drill(internal::Fault { kind: kind.into(), group: target.id, rank: options.rank })).await?;
    let has_recovered = |group: &GroupView| group.epoch > before.epoch && group.state() == GroupState::Ready;
    let after = wait_for(options.timeout, &has_recovered).await?;
    if !has_recovered(&after) {
        bail!("{} did not serve again within {:?}; `clusterctl status` has its state", after.name, options.timeout);
    }
    Ok(struck.elapsed())
}

async fn probe(client: &Client, cluster: &Running, target: &Deployment) -> anyhow::Result<Probe> {
    let model = cluster.plan.model_of(target);
    // Only a prompt of more than a page is handed off.
    let for_hand_off = model.shape.layout(target.parallelism).page_tokens + 1;
    let length = LEAST_PROMPT_TOKENS.max(if target.config.role == Role::Prefill { for_hand_off } else { 0 });
    let request = GenerateRequest {
        input: Some(Input::PromptTokenIds(TokenIds {
            ids: (100..100 + LEAST_PROMPT_TOKENS).cycle().take(length as usize).collect(),
        })),
        model: if model.is_default || model.shape.pooling().is_some() { String::new() } else { model.name().into() },
        max_tokens: Some(OUTPUT_TOKENS),
        sampling: Some(Sampling { seed: Some(1), ..Sampling::default() }),
        ignore_eos: true,
        // From a cache it would not be handed off, and so would miss a prefill group.
        cache_salt: fastrand::u64(..).to_string(),
        logprobs: Some(0),
        ..GenerateRequest::default()
    };
    let mut probe = Probe::default();
    let mut last = Instant::now();
    let mut generation = client.stream(request).await?;
    while let Some(response) = generation.next().await? {
        let waited = std::mem::replace(&mut last, Instant::now()).elapsed();
        let longest = if probe.tokens.is_empty() { &mut probe.first_token } else { &mut probe.longest_gap };
        *longest = waited.max(*longest);
        probe.tokens.extend(response.tokens);
    }
    Ok(probe)
}
