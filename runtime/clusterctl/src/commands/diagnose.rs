//! `clusterctl diagnose`.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use bulkhead_telemetry::diagnosis::{DEFAULT_WINDOW, diagnose, diagnose_last_launch};
use bulkhead_telemetry::record::{Entry, Event, Kind, Record, Series};

use super::history::{History, ago, parse_time};
use bulkhead_agent::say;

const SERIES: [Series; 2] = [Series::Events, Series::Gauges];

#[derive(clap::Args)]
pub struct Options {
    /// How far back to look, such as 15min or 1h [default: the last 3 hours of the latest launch]
    #[arg(long, value_parser = parse_time)]
    since: Option<Duration>,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

pub async fn run(file: Option<&Path>, options: &Options) -> anyhow::Result<()> {
    let history = History::of(file).await?;
    let mut records = history.read(&SERIES, ago(options.since.unwrap_or(DEFAULT_WINDOW))).await?;
    if records.is_empty() && options.since.is_none() {
        let last_us = history.read(&[Series::Events], 0).await?.last().map_or(0, |record| record.at_us);
        records = history.read(&SERIES, last_us.saturating_sub(DEFAULT_WINDOW.as_micros() as u64)).await?;
    }
    for node in &history.silent {
        let message = if history.has_nodes() {
            format!("node {node} does not answer")
        } else {
            "the node supervisor has a process, and does not answer".into()
        };
        records.push(Record::now(Entry::Event(Event { kind: Some(Kind::NodeLost), message, ..Event::default() })));
    }
    ensure!(!records.is_empty(), "the flight recorder {} has nothing from that time", history.whereabouts());

    let records = Vec::from_iter(&records);
    let diagnose = if options.since.is_some() { diagnose } else { diagnose_last_launch };
    let diagnosis = diagnose(&records, history.is_running());
    Ok(if options.json { say!("{}", serde_json::to_string_pretty(&diagnosis)?) } else { say!("{diagnosis}") }?)
}
