//! The live page, and the data that it shows.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::diagnosis::{diagnose_last_launch, present_trouble};
use crate::metrics::Naming;
use crate::record::{Group, Kind, Record, Spread, Traffic};

/// Each file's path, type and text.
pub const PAGE: [(&str, &str, &str); 3] = [
    ("/ui", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/ui/page.css", "text/css; charset=utf-8", include_str!("../page/page.css")),
    ("/ui/page.js", "text/javascript; charset=utf-8", include_str!("../page/page.js")),
];

const POINT_US: u64 = 2_000_000;
const POINTS: u64 = 150;
const EVENTS: usize = 30;

/// `records` are in the order of time, and the last is a sample of this moment.
pub(crate) fn of(naming: &Naming, records: &[&Record]) -> Value {
    let now_us = records.last().map_or(0, |record| record.at_us);
    let since = |at_us: u64| &records[records.partition_point(|record| record.at_us < at_us)..];
    let first_us = (now_us / POINT_US).saturating_sub(POINTS) * POINT_US;
    let point = |number: u64| {
        let from_us = first_us + number * POINT_US;
        let to_us = first_us + (number + 1) * POINT_US;
        let mut traffic = Traffic::default();
        let within = since(from_us).iter().take_while(|record| record.at_us < to_us);
        within.filter_map(|record| record.traffic()).for_each(|more| traffic.add(more));
        let sample = records[..records.len() - since(to_us).len()].iter().rev().find_map(|record| record.sample())?;
        // By name, since groups come and go. One that is being replaced shares its name, and the later stands.
        let each = |read: fn(&Group) -> f64| Value::from_iter(sample.groups.iter().map(|it| (&it.name, read(it))));
        let spread = |it: Spread| (it.count > 0).then(|| json!([it.sum_s / it.count as f32, it.worst_s]));
        Some(json!({
            "at_s": to_us / 1_000_000,
            "pending_tokens": each(|group| group.work.pending_tokens as f64),
            "kv_use": each(|group| group.work.used_tokens as f64 / group.total_tokens as f64),
            "first_token_s": spread(traffic.first_token),
            "token_gap_s": spread(traffic.token_gap),
            "tokens_per_s": traffic.generated_tokens * 1_000_000 / POINT_US,
            "outcomes": traffic.outcomes,
        }))
    };
    let is_shown =
        |record: &&&Record| record.event().is_some_and(|it| it.level != "debug" || it.kind == Some(Kind::Launched));
    let now = records.last().and_then(|record| record.sample());
    let models = BTreeSet::from_iter(now.iter().flat_map(|sample| &sample.groups).map(|group| &*group.model));
    let mut traffic = Traffic::default();
    since(first_us).iter().filter_map(|record| record.traffic()).for_each(|more| traffic.add(more));
    json!({
        "cluster": naming.cluster,
        "model": Vec::from_iter(models).join(", "),
        "tenants": traffic.tenants,
        "now": now,
        "trouble": present_trouble(records),
        "diagnosis": diagnose_last_launch(records, true),
        "points": Value::from_iter((0..POINTS).filter_map(point)),
        "events": Vec::from_iter(records.iter().rev().filter(is_shown).take(EVENTS)),
    })
}
