//! `clusterctl logs`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use bulkhead_telemetry::log::to_line;
use bulkhead_telemetry::record::{Event, Record, Series};

use super::history::{History, ago, parse_time};
use bulkhead_agent::peers::{Absent, answer};
use bulkhead_agent::say;
use bulkhead_agent::task::HistoryQuestion;
use bulkhead_control::running::Running;
use bulkhead_planner::plan::Agent;
use bulkhead_proto::internal::Text;
use futures::future::join_all;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
/// The records of a node's processes reach it slightly out of order.
const DISORDER_US: u64 = 3_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// How far back to look [default: 1h, or all that is kept for one request]
    #[arg(long, value_parser = parse_time)]
    since: Option<Duration>,
    /// Only this request's lines. Give its x-request-id, or the id of its reply
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// Only this group's lines
    #[arg(long, conflicts_with = "request")]
    group: Option<String>,
    /// Only the lines about this tenant's requests
    #[arg(long, value_name = "NAME", conflicts_with_all = ["group", "events"])]
    tenant: Option<String>,
    /// Go on printing new lines, until the cluster stops
    #[arg(long)]
    follow: bool,
    /// Leave out the lines about single requests
    #[arg(long, conflicts_with = "request")]
    events: bool,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(file: Option<&Path>, options: &Options) -> anyhow::Result<()> {
    let since = options.since.or(options.request.is_none().then_some(Duration::from_hours(1)));
    let series = if options.events { &[Series::Events][..] } else { &[Series::Events, Series::Requests] };
    let history = History::of(file).await?;
    let since_us = since.map_or(0, ago);
    let records = history.read(series, since_us).await?;
    print(&records, options)?;
    match history.cluster.filter(|_| options.follow) {
        Some(cluster) => follow(cluster, (series, since_us), &records, options).await,
        None => Ok(()),
    }
}

async fn follow(
    mut cluster: Running,
    (series, since_us): (&[Series], u64),
    printed: &[Record],
    options: &Options,
) -> anyhow::Result<()> {
    // By node, since each has a clock of its own: the last lines that were printed, with their times.
    let mut latest = BTreeMap::<Option<String>, BTreeSet<(u64, String)>>::new();
    let note = |latest: &mut BTreeMap<_, BTreeSet<_>>, record: &Record| {
        latest.entry(record.node.clone()).or_default().insert((record.at_us, record.to_line()))
    };
    printed.iter().for_each(|record| _ = note(&mut latest, record));
    loop {
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        let floor_us =
            |lines: &BTreeSet<(u64, String)>| lines.last().map_or(0, |(at_us, _)| at_us.saturating_sub(DISORDER_US));
        latest.values_mut().for_each(|lines| *lines = lines.split_off(&(floor_us(lines), String::new())));
        let ask = async |agent: &Agent| {
            let node = agent.node.address.as_ref().map(|_| agent.node.name.clone());
            let since_us = latest.get(&node).map_or(0, floor_us).max(since_us);
            let text =
                serde_json::to_string(&HistoryQuestion { series: series.into(), since_us, is_from_memory: true })?;
            let lines = answer(cluster.peers.plan_store(agent.address())?.history(Text { text })).await?.text;
            let records = lines.lines().filter_map(|line| serde_json::from_str(line).ok());
            anyhow::Ok(Vec::from_iter(records.map(|record| Record { node: node.clone(), ..record })))
        };
        let answers = join_all(cluster.plan.agents.iter().map(ask)).await;
        let version = cluster.plan.version;
        cluster.refresh().await?;
        if answers.iter().all(|it| it.as_ref().is_err_and(|error| error.is::<Absent>()))
            && cluster.plan.version == version
        {
            return Ok(());
        }
        let mut new =
            Vec::from_iter(answers.into_iter().flatten().flatten().filter(|record| note(&mut latest, record)));
        new.sort_by_key(|record| record.at_us);
        print(&new, options)?;
    }
}

fn print(records: &[Record], options: &Options) -> anyhow::Result<()> {
    let names = |given: &String, event: &Event| {
        let ids = ["", "cmpl-", "chatcmpl-"].map(|prefix| given.strip_prefix(prefix));
        event.request.is_some() && ids.contains(&event.request.as_deref())
    };
    let is_wanted = |(_, event): &(&Record, &Event)| {
        options.request.as_ref().is_none_or(|given| names(given, event))
            && (options.group.is_none() || options.group == event.group)
            && (options.tenant.is_none() || options.tenant == event.tenant)
    };
    for (record @ &Record { at_us, ref node, .. }, event) in
        records.iter().filter_map(|record| Some((record, record.event()?))).filter(is_wanted)
    {
        if options.json {
            say!("{}", record.to_log_json().unwrap_or_default())?;
        } else {
            let source = node.as_ref().map_or(event.source.clone(), |node| format!("{node}/{}", event.source));
            say!("{}", to_line(at_us, &Event { source, ..event.clone() }))?;
        }
    }
    Ok(())
}
