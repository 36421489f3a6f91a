//! `clusterctl usage`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::ensure;
use bulkhead_agent::say;
use bulkhead_telemetry::usage::Usage;
use serde_json::{Value, json};

use super::history::{History, ago, parse_time};
use super::table;

#[derive(clap::Args)]
pub struct Options {
    /// The period's start: a day or a time in UTC, such as 2027-01-01 or 2027-01-01T12:00:00Z, or how long ago, such as 24h
    /// [default: the first record]
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    since: Option<u64>,
    /// Its end, which is not part of it [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    until: Option<u64>,
    /// Print JSON, for programs. It also has each model's part
    #[arg(long)]
    json: bool,
}

fn parse_moment(text: &str) -> Result<u64, String> {
    let text = text.trim().to_uppercase();
    let moment =
        ["", ":00", "T00:00:00"].iter().find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    let since_epoch = moment.and_then(|moment| moment.duration_since(UNIX_EPOCH).ok()).map(|it| it.as_micros() as u64);
    since_epoch
        .or(parse_time(&text).ok().map(ago))
        .ok_or("give a day or a time in UTC, such as 2027-01-01, or a span such as 24h".into())
}

pub async fn run(file: Option<&Path>, options: &Options) -> anyhow::Result<()> {
    let period_us = options.since.unwrap_or(0)..options.until.unwrap_or(u64::MAX);
    ensure!(!period_us.is_empty(), "--since must be before --until");
    let history = History::of(file).await?;
    let mut tenants = history.usage(&period_us).await?.0;
    history.config.router.tenants.iter().for_each(|tenant| _ = tenants.entry(tenant.rules.name.clone()).or_default());
    let sum = |models: &BTreeMap<String, Usage>| {
        let mut all = Usage::default();
        models.values().for_each(|usage| all += *usage);
        all
    };
    if options.json {
        let named = |name: &String, usage: Usage| {
            let Usage { requests, prompt_tokens, cached_tokens, output_tokens } = usage;
            json!({"name": name, "requests": requests, "prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens, "output_tokens": output_tokens})
        };
        let entries = tenants.iter().map(|(name, models)| {
            let mut entry = named(name, sum(models));
            entry["models"] = models.iter().map(|(model, usage)| named(model, *usage)).collect();
            entry
        });
        return Ok(say!("{:#}", json!({"tenants": Value::from_iter(entries)}))?);
    }
    let rows = tenants.iter().map(|(name, models)| {
        let Usage { requests, prompt_tokens, cached_tokens, output_tokens } = sum(models);
        let [requests, prompt, cached, output] =
            [requests, prompt_tokens, cached_tokens, output_tokens].map(|it| it.to_string());
        [name.clone(), requests, prompt, cached, output]
    });
    Ok(say!("{}", table(["TENANT", "REQUESTS", "PROMPT TOKENS", "OF THEM CACHED", "OUTPUT TOKENS"], rows))?)
}
