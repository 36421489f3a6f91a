//! `clusterctl logs`.

use std::path::Path;
use std::time::Duration;

use bulkhead_telemetry::log::to_line;
use bulkhead_telemetry::record::{Event, Record, Series, timestamp};

use super::history::{History, ago, parse_time};
use bulkhead_agent::say;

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
    let records = History::of(file).await?.read(series, since.map_or(0, ago)).await?;
    let names = |given: &String, event: &Event| {
        let ids = ["", "cmpl-", "chatcmpl-"].map(|prefix| given.strip_prefix(prefix));
        event.request.is_some() && ids.contains(&event.request.as_deref())
    };
    let is_wanted = |(_, event): &(&Record, &Event)| {
        options.request.as_ref().is_none_or(|given| names(given, event))
            && (options.group.is_none() || options.group == event.group)
    };
    for (&Record { at_us, ref node, .. }, event) in
        records.iter().filter_map(|record| Some((record, record.event()?))).filter(is_wanted)
    {
        if options.json {
            let mut line = serde_json::to_value(event)?;
            line["time"] = timestamp(at_us).into();
            node.iter().for_each(|node| line["node"] = node.as_str().into());
            say!("{line}")?;
        } else {
            let source = node.as_ref().map_or(event.source.clone(), |node| format!("{node}/{}", event.source));
            say!("{}", to_line(at_us, &Event { source, ..event.clone() }))?;
        }
    }
    Ok(())
}
