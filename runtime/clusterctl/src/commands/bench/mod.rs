//! `clusterctl bench`: loads the running cluster at each of some rates or concurrencies, and reports what clients saw.

mod load;
mod plot;
mod summary;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use load::{Level, Workload};
use summary::{Limits, Summary};

use super::table;
use bulkhead_agent::say;
use bulkhead_agent::signals::Signals;
use bulkhead_control::running::Running;

const MAX_CONCURRENCY: i64 = 10_000;
const MAX_REQUESTS: i64 = 1_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// Requests a second, which come at random whether or not the others are answered. Give several with commas
    #[arg(long, value_delimiter = ',', value_parser = parse_rate)]
    rate: Vec<f64>,
    /// Clients, each of which sends its next request when its last has ended. Give several with commas
    #[arg(long, value_delimiter = ',', default_value = "1,4,16", conflicts_with = "rate")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_CONCURRENCY))]
    concurrency: Vec<u32>,
    /// For each rate or concurrency [default: 30 seconds' worth, or 4 for each client]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=MAX_REQUESTS))]
    requests: Option<u32>,
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: u32,
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    output_tokens: u32,
    /// A request counts towards goodput only if its first token comes within this
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    first_token_limit: Duration,
    /// ...and the mean gap between its tokens is within this
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = humantime::parse_duration)]
    gap_limit: Duration,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
    /// Also draw the results, as SVG
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

fn parse_rate(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|rate| (0.001..=100_000.0).contains(rate))
        .ok_or("give a number from 0.001 to 100000".into())
}

pub async fn run(name: &str, options: &Options) -> anyhow::Result<()> {
    let cluster = Running::find(name).await?;
    let prompt_tokens = options.prompt_tokens;
    let output_tokens = options.output_tokens;
    let model = cluster.client()?.model().await?;
    let asked = u64::from(prompt_tokens) + u64::from(output_tokens);
    let most = model.max_context;
    ensure!(
        asked <= most.into(),
        "a prompt and its output come to {asked} tokens, and the cluster takes at most {most}"
    );
    if let Some(path) = &options.plot {
        ensure!(path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg")), "--plot writes SVG, so name it so");
        // Before the run, which would be lost.
        let opened = std::fs::OpenOptions::new().create(true).append(true).open(path);
        opened.with_context(|| format!("cannot write {}", path.display()))?;
    }

    let levels: Vec<_> = match &options.rate[..] {
        [] => options.concurrency.iter().copied().map(Level::Concurrency).collect(),
        rates => rates.iter().copied().map(Level::Rate).collect(),
    };
    let is_short = |level: &&Level| matches!((level, options.requests), (Level::Concurrency(clients), Some(all)) if all < *clients);
    if let Some(level) = levels.iter().find(is_short) {
        bail!("--requests is too few for {level}");
    }
    let workload = Workload::new(&cluster, prompt_tokens, output_tokens, model.vocabulary_size)?;
    let limits = Limits { first_token: options.first_token_limit, gap: options.gap_limit };
    let mut summaries = Vec::new();
    let measure = async {
        workload.run(Level::Concurrency(1), 1).await?;
        for level in levels {
            let requests = options.requests.unwrap_or(level.usual_requests().min(MAX_REQUESTS as u32));
            eprintln!("Sending {level}, {requests} in all");
            let (replies, took) = workload.run(level, requests).await?;
            let summary = summaries.push_mut(Summary::of(level, &replies, took, limits));
            summary.first_refusal.iter().for_each(|cause| eprintln!("A request was refused: {cause}"));
            summary.first_failure.iter().try_for_each(|cause| Err(anyhow!("a request failed: {cause}")))?;
        }
        Ok(())
    };
    let mut signals = Signals::from_a_person()?;
    let outcome =
        tokio::select! { outcome = measure => outcome, () = signals.next() => Err(anyhow!("it was interrupted")) };
    if summaries.is_empty() { outcome } else { report(&summaries, limits, options).and(outcome) }
}

fn report(summaries: &[Summary], limits: Limits, options: &Options) -> anyhow::Result<()> {
    if options.json {
        let first_token_limit_s = limits.first_token.as_secs_f64();
        let gap_limit_s = limits.gap.as_secs_f64();
        say!(
            "{:#}",
            serde_json::json!({
                "prompt_tokens": options.prompt_tokens,
                "output_tokens": options.output_tokens,
                "first_token_limit_s": first_token_limit_s,
                "gap_limit_s": gap_limit_s,
                "runs": summaries,
            })
        )?;
    } else {
        say!("{}", table(Summary::HEADING, summaries.iter().map(Summary::to_row)))?;
        say!("\nGoodput counts a first token within {:?} and a mean gap within {:?}.", limits.first_token, limits.gap)?;
    }
    let Some(path) = &options.plot else { return Ok(()) };
    std::fs::write(path, plot::draw(summaries)?).with_context(|| format!("cannot write {}", path.display()))
}
