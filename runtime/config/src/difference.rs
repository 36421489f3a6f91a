//! How a file differs from the running cluster, in the file's own words.

use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Config, Group, HostCache, ReplicaSet, cuda_list, role_name};

/// They decide a node's ports or its files.
const FIXED: [&str; 8] = [
    "router.http",
    "router.grpc",
    "telemetry.node_metrics",
    "telemetry.recorder_dir",
    "node.address",
    "node.router",
    "node.http",
    "node.grpc",
];
const KEYS_OF_FIELDS: [(&str, &str); 6] = [
    ("keys", "key_file"),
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
    if both.iter().all(|it| it.models.len() == 1) {
        all.compare("model", None, both.map(|it| fields(&it.models[0])))?;
    } else {
        all.compare_lists("model", both.map(|it| &it.models[..]), |it| (it.served_name().into(), fields(it)))?;
        all.compare(
            "model",
            None,
            both.map(|it| Map::from_iter([("default".into(), it.models[0].served_name().into())])),
        )?;
    }
    let adapter = |config: &Config, it: &crate::Adapter| {
        (it.name.clone(), fields(&json!({"path": it.path, "model": config.model_named(&it.model).served_name()})))
    };
    let adapters = both.map(|config| Vec::from_iter(config.adapters.iter().map(|it| adapter(config, it))));
    all.compare_lists("adapter", adapters.each_ref().map(Vec::as_slice), Clone::clone)?;
    all.compare_lists("tenant", both.map(|it| &it.router.tenants[..]), |it| (it.rules.name.clone(), fields(it)))?;
    all.compare("router", None, both.map(|it| fields(&it.router)))?;
    all.compare("supervision", None, both.map(|it| fields(&it.supervision)))?;
    all.compare("telemetry", None, both.map(|it| fields(&it.telemetry)))?;
    all.compare("admission", None, both.map(|it| fields(&it.admission)))?;
    all.compare("scaling", None, both.map(|it| fields(&it.scaling)))?;
    all.compare_lists("node", both.map(|it| &it.nodes[..]), |it| (it.name.clone(), fields(it)))?;
    let groups =
        both.map(|config| Vec::from_iter(config.groups.iter().map(|it| (it.name.clone(), group_fields(it, config)))));
    all.compare_lists("group", groups.each_ref().map(Vec::as_slice), Clone::clone)?;
    let sets = both
        .map(|config| Vec::from_iter(config.replica_sets.iter().map(|it| (it.name().into(), set_fields(it, config)))));
    all.compare_lists("replicas of", sets.each_ref().map(Vec::as_slice), Clone::clone)?;
    Ok(all.0)
}

#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    fn compare_lists<T>(
        &mut self,
        table: &str,
        both: [&[T]; 2],
        describe: fn(&T) -> (String, Map<String, Value>),
    ) -> anyhow::Result<()> {
        let [old, new] = both.map(|all| Vec::from_iter(all.iter().map(describe)));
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
                false => format!("from {} to {}", show(old.get(field).unwrap_or(&Value::Null)), show(after)),
            };
            ensure!(!FIXED.contains(&&*format!("{table}.{key}")), "{what} would go {how}, which needs `down` and `up`");
            self.0.push(format!("~ {what} {how}"));
        }
        Ok(())
    }
}

fn fields(table: &impl Serialize) -> Map<String, Value> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(table) else { return Map::new() };
    // None is a key of its table.
    fields.retain(|field, _| !["base", "update", "made_admin_key", "tenants", "line"].contains(&field.as_str()));
    fields
}

/// Workers to come have no group yet in which a change would show.
fn set_fields(set: &ReplicaSet, config: &Config) -> Map<String, Value> {
    let [least, most] = [0, 1].map(|side| set.bounds.map(|bounds| bounds[side]));
    let own =
        json!({"min_replicas": least, "max_replicas": most, "replica_nodes": set.nodes, "workers": set.is_of_workers});
    let mut all = fields(&own);
    if set.is_of_workers {
        all.extend(group_fields(&set.template, config));
    }
    all
}

fn group_fields(group: &Group, config: &Config) -> Map<String, Value> {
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
    let inner = ["host_cache", "nccl_hand_off", "writes_through", "disk_cache", "has_automatic_role", "replica_of"];
    all.retain(|field, _| !inner.contains(&&**field));
    let model = config.model_named(&group.model).served_name();
    let own_words: [(_, Value); 9] = [
        ("role", if group.has_automatic_role { "auto" } else { role_name(group.role) }.into()),
        ("model", model.into()),
        ("disk_cache_dir", json!(group.disk_cache.as_ref().map(|cache| &cache.folder))),
        ("disk_cache_size", json!(group.disk_cache.as_ref().map(|cache| cache.bytes))),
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
