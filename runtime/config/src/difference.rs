//! How a file differs from the running cluster, in the file's own words.

use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{Config, Group, HostCache, Node, cuda_list, role_name};

/// They decide a node's ports, its files or its model.
const FIXED: [&str; 11] = [
    "model.path",
    "model.revision",
    "model.weights",
    "router.http",
    "router.grpc",
    "telemetry.node_metrics",
    "telemetry.recorder_dir",
    "node.address",
    "node.router",
    "node.http",
    "node.grpc",
];
const KEYS_OF_FIELDS: [(&str, &str); 5] = [
    ("api_keys", "api_key_file"),
    ("admin_keys", "admin_key_file"),
    ("tls", "tls_cert_file"),
    ("recorder_bytes", "recorder_size"),
    ("nodes", "node"),
];

/// A line for each difference. It is an error if one cannot be made while the cluster runs.
pub fn between(running: &Config, wanted: &Config) -> anyhow::Result<Vec<String>> {
    ensure!(
        running.has_nodes() == wanted.has_nodes(),
        "adding the first [[node]], or removing the last, needs `down` and `up`"
    );
    let mut all = Lines::default();
    let both = [running, wanted];
    all.compare("model", None, both.map(|it| fields(&it.model)))?;
    all.compare("router", None, both.map(|it| fields(&it.router)))?;
    all.compare("supervision", None, both.map(|it| fields(&it.supervision)))?;
    all.compare("telemetry", None, both.map(|it| fields(&it.telemetry)))?;
    all.compare("admission", None, both.map(|it| fields(&it.admission)))?;
    let node = |node: &Node| (node.name.clone(), fields(node));
    all.compare_lists("node", both.map(|it| it.nodes.iter().map(node).collect()))?;
    let group = |group: &Group| (group.name.clone(), group_fields(group));
    all.compare_lists("group", both.map(|it| it.groups.iter().map(group).collect()))?;
    Ok(all.0)
}

#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    fn compare_lists(&mut self, table: &str, [old, new]: [Vec<(String, Map<String, Value>)>; 2]) -> anyhow::Result<()> {
        for (name, fields) in &new {
            match old.iter().find(|(other, _)| other == name) {
                Some((_, before)) => self.compare(table, Some(name), [before.clone(), fields.clone()])?,
                None => self.0.push(format!("+ {table} {name}")),
            }
        }
        let gone = old.iter().filter(|(name, _)| new.iter().all(|(other, _)| other != name));
        self.0.extend(gone.map(|(name, _)| format!("- {table} {name}")));
        Ok(())
    }

    fn compare(&mut self, table: &str, name: Option<&str>, [old, new]: [Map<String, Value>; 2]) -> anyhow::Result<()> {
        for (field, after) in new.iter().filter(|(field, after)| old.get(*field) != Some(after)) {
            let key = KEYS_OF_FIELDS.iter().find(|(known, _)| known == field).map_or(&**field, |(_, key)| key);
            let what = name.map_or(format!("{table}.{key}"), |name| format!("{table} {name}: {key}"));
            let how = match key.ends_with("_file") || key == "chat_template" {
                true => if after.is_null() { "is removed" } else { "has changed" }.into(),
                false => format!("from {} to {}", show(&old[field]), show(after)),
            };
            ensure!(!FIXED.contains(&&*format!("{table}.{key}")), "{what} would go {how}, which needs `down` and `up`");
            self.0.push(format!("~ {what} {how}"));
        }
        Ok(())
    }
}

fn fields(table: &impl Serialize) -> Map<String, Value> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(table) else { return Map::new() };
    // Neither is a key of the file.
    fields.retain(|field, _| !["base", "made_admin_key"].contains(&field.as_str()));
    fields
}

fn group_fields(group: &Group) -> Map<String, Value> {
    let mut all = fields(group);
    let (ratio, size) = match group.host_cache {
        HostCache::None => (None, None),
        HostCache::Ratio(ratio) => (Some(ratio), None),
        HostCache::Bytes(bytes) => {
            (None, Some(indicatif::HumanBytes(bytes).to_string() + &format!(" ({bytes} bytes)")))
        }
    };
    let device = group
        .cards()
        .map_or(format!("{:?}", group.device).to_lowercase().replace("(none)", ""), |it| cuda_list(it.into_iter()));
    all.retain(|field, _| !["host_cache", "nccl_hand_off", "writes_through"].contains(&&**field));
    let own_words: [(_, Value); 6] = [
        ("role", role_name(group.role).into()),
        ("device", device.into()),
        ("hicache_ratio", ratio.into()),
        ("hicache_size", size.into()),
        ("hicache_write_policy", if group.writes_through { "write-through" } else { "write-back" }.into()),
        ("hand_off", if group.nccl_hand_off { "auto" } else { "host" }.into()),
    ];
    all.extend(own_words.map(|(key, value)| (key.into(), value)));
    all
}

fn show(value: &Value) -> String {
    match serde_json::from_value::<Duration>(value.clone()) {
        Ok(time) if value.is_object() => humantime::format_duration(time).to_string(),
        _ if value.is_null() => "none".into(),
        _ => value.to_string(),
    }
}
