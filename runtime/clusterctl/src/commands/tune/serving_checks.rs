//! Starts a private cluster on the cards, with a small random model that takes the real one's kernels, and holds it to
//! the promise of the same bits: in a crowd, through a hand-off and through a killed rank.

use std::fs::{self, File};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bulkhead_models::ModelConfig;
use bulkhead_proto::internal::{GroupState, GroupView, Receipt};
use bulkhead_rank::CheckOutcome;
use bulkhead_sdk::v1::generate_request::Input;
use bulkhead_sdk::v1::{GenerateRequest, Sampling, Token, TokenIds};
use futures::future::try_join_all;

use crate::commands::drill;
use bulkhead_agent::run_dir::RunDir;
use bulkhead_agent::signals::Signals;
use bulkhead_config::Config;
use bulkhead_config::cuda_list;
use bulkhead_control::running::Running;
use bulkhead_planner::hardware::Gpus;

/// For a start, which may tune, and for each check.
const TIMEOUT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(20);
/// The last has whole pages of any model to hand off, and more than one split of attention.
const PROMPT_TOKENS: [u32; 4] = [1, 17, 40, 270];
const OUTPUT_TOKENS: u32 = 6;
const NAMES: [&str; 3] = ["the same bits in a crowd", "a hand-off", "a killed rank"];

/// Its ranks end with it, and nothing of it is worth draining.
struct Supervisor(Child, RunDir);

pub fn run(config: &Config, gpus: &Gpus, architecture: u32, real: &ModelConfig) -> anyhow::Result<Vec<CheckOutcome>> {
    bulkhead_agent::block_on(async {
        let mut signals = Signals::from_a_person()?;
        tokio::select! {
            outcomes = start_and_check(config, gpus, architecture, real) => outcomes,
            () = signals.next() => bail!("the checks were interrupted"),
        }
    })
}

async fn start_and_check(
    config: &Config,
    gpus: &Gpus,
    architecture: u32,
    real: &ModelConfig,
) -> anyhow::Result<Vec<CheckOutcome>> {
    let name = format!("tune-{}", std::process::id());
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    fs::write(folder.join("config.json"), real.miniature_config().to_string())?;
    fs::write(folder.join("cluster.toml"), cluster_file(config, gpus, architecture, &name))?;
    let log = File::create(folder.join("log"))?;
    let mut command = bulkhead_platform::child_command(Vec::new())?;
    command.arg("up").current_dir(folder).env("XDG_STATE_HOME", folder).stdout(log.try_clone()?).stderr(log);
    let mut supervisor = Supervisor(command.spawn().context("cannot start a cluster")?, RunDir::of(&name)?);
    let Ok(Some(cluster)) = tokio::time::timeout(TIMEOUT, supervisor.started(&name)).await else {
        let log = fs::read_to_string(folder.join("log"))?;
        let cause = log.lines().last().unwrap_or("it said nothing");
        return Ok(NAMES
            .map(|name| CheckOutcome::new(name, Err(anyhow::anyhow!("the cluster did not start: {cause}"))))
            .into());
    };
    let in_time =
        |outcome: Result<_, _>| outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("it took more than {TIMEOUT:?}")));
    let outcomes = [
        in_time(tokio::time::timeout(TIMEOUT, crowd(&cluster)).await),
        in_time(tokio::time::timeout(TIMEOUT, hand_off(&cluster, gpus)).await),
        in_time(tokio::time::timeout(TIMEOUT, killed_rank(&cluster)).await),
    ];
    Ok(NAMES.into_iter().zip(outcomes).map(|(name, outcome)| CheckOutcome::new(name, outcome)).collect())
}

/// The decode group has two ranks if there is NCCL. With fewer than three cards, ranks share them.
fn cluster_file(config: &Config, gpus: &Gpus, architecture: u32, name: &str) -> String {
    let cards: Vec<_> =
        gpus.usable().into_iter().filter(|card| card.architecture == architecture).map(|card| card.ordinal).collect();
    let group = |role: &str, first: usize, ranks: usize| {
        let device = cuda_list(cards.iter().copied().cycle().skip(first).take(ranks));
        format!(
            "[[group]]\nname = {role:?}\nrole = {role:?}\ndevice = {device:?}\nkv_tokens = 4096\nmax_chunk_tokens = 56\nmax_running_requests = 8\n"
        )
    };
    let watchdog = config.supervision.watchdog.as_millis();
    let decode_ranks = if gpus.nccl.is_some() { 2 } else { 1 };
    format!(
        "name = {name:?}\n[model]\npath = \".\"\nweights = \"random\"\n[router]\nhttp = \"127.0.0.1:0\"\ngrpc = \"127.0.0.1:0\"\n\
         [admission]\nfirst_token_budget = \"off\"\n[supervision]\nwatchdog = \"{watchdog}ms\"\n{}{}",
        group("prefill", 0, 1),
        group("decode", 1, decode_ranks)
    )
}

impl Supervisor {
    /// `None` if it has ended.
    async fn started(&mut self, name: &str) -> Option<Running> {
        while self.0.try_wait().ok()?.is_none() {
            if let Ok(cluster) = Running::find(name).await
                && views(&cluster).await.is_ok_and(|views| views.iter().all(|view| view.state() == GroupState::Ready))
                && generate(&cluster, vec![1], 1).await.is_ok()
            {
                return Some(cluster);
            }
            tokio::time::sleep(POLL).await;
        }
        None
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait()).and_then(|_| fs::remove_dir_all(&self.1.0));
    }
}

async fn crowd(cluster: &Running) -> anyhow::Result<String> {
    let mut alone = Vec::new();
    for length in PROMPT_TOKENS {
        alone.push(generate(cluster, prompt(length), OUTPUT_TOKENS).await?);
    }
    let together = try_join_all(PROMPT_TOKENS.map(|length| generate(cluster, prompt(length), OUTPUT_TOKENS))).await?;
    ensure!(together == alone, "streams that ran together differ from the same ones alone");
    Ok(format!("{} streams together equal each alone", alone.len()))
}

/// What the decode group makes of the pages that it was handed must be what the prefill group makes of its own.
async fn hand_off(cluster: &Running, gpus: &Gpus) -> anyhow::Result<String> {
    let prompt = prompt(PROMPT_TOKENS[3]);
    let started = Instant::now();
    let route = loop {
        match (&gpus.nccl_problem, &views(cluster).await?[0].links) {
            (Some(cause), _) => break format!("through host memory, since {cause}"),
            (None, Some(Receipt { error: Some(cause) })) => bail!("NCCL did not connect: {cause}"),
            (None, Some(_)) => break "over NCCL".into(),
            (None, None) => ensure!(started.elapsed() < TIMEOUT / 2, "NCCL did not connect"),
        }
        generate(cluster, prompt.clone(), 2).await?;
    };
    let before = views(cluster).await?.swap_remove(1);
    let decoded = generate(cluster, prompt.clone(), OUTPUT_TOKENS).await?;
    let after = views(cluster).await?.swap_remove(1);
    ensure!(after.hand_offs > before.hand_offs && after.failed_hand_offs == 0, "the pages did not arrive {route}");
    let scored =
        generate(cluster, prompt.iter().copied().chain(decoded.iter().map(|token| token.id)).collect(), 0).await?;
    ensure!(
        scored.get(prompt.len()..) == Some(&decoded),
        "tokens that followed a hand-off {route} have other log-probabilities"
    );
    Ok(format!("the same bits {route}"))
}

async fn killed_rank(cluster: &Running) -> anyhow::Result<String> {
    let outcome = drill::conduct(cluster, &drill::Options::kill("decode", TIMEOUT)).await?;
    ensure!(outcome.is_identical(), "the output changed");
    Ok(format!("the same bits, and its group served again after {:.1}s", outcome.recovery.as_secs_f64()))
}

/// The prefill group's, and the decode group's.
async fn views(cluster: &Running) -> anyhow::Result<Vec<GroupView>> {
    let views = cluster.peers.view(cluster.plan.main_agent()).await?.groups;
    ensure!(views.len() == 2, "the groups have not started");
    Ok(views)
}

fn prompt(length: u32) -> Vec<u32> {
    (0..length).map(|position| (position * 37 + length) % 256).collect()
}

/// With no output, it scores the prompt.
async fn generate(cluster: &Running, ids: Vec<u32>, max_tokens: u32) -> anyhow::Result<Vec<Token>> {
    let request = GenerateRequest {
        input: Some(Input::PromptTokenIds(TokenIds { ids })),
        max_tokens: Some(max_tokens),
        sampling: Some(Sampling { seed: Some(1), top_p: Some(0.9), ..Sampling::default() }),
        ignore_eos: true,
        echo: max_tokens == 0,
        cache_salt: fastrand::u64(..).to_string(),
        logprobs: Some(0),
        ..GenerateRequest::default()
    };
    let mut generation = cluster.client()?.stream(request).await?;
    let mut tokens = Vec::new();
    while let Some(response) = generation.next().await? {
        tokens.extend(response.prompt_tokens.into_iter().chain(response.tokens));
    }
    Ok(tokens)
}
