//! Keeps a flag of `up` from undoing what has since been edited in the file.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Config;

/// A digest of each value that a flag can override, by its table or group and its field, as the file had it at launch.
pub type FileAtLaunch = BTreeMap<String, String>;

const TABLES: [&str; 4] = ["router", "admission", "supervision", "telemetry"];
/// No digest equals it, so an edit stands even if it is later taken back.
const EDITED: &str = "edited";

pub fn digests(file: &Config) -> FileAtLaunch {
    let mut file = file.clone();
    // What counts is the keys, and not their file's name. One that a flag overrides need not be there.
    let _ = file.router.read_secrets();
    let digest = |value: &Value| Sha256::digest(value.to_string()).iter().map(|byte| format!("{byte:02x}")).collect();
    fields(&mut to_json(&file)).map(|(name, value)| (name, digest(value))).collect()
}

/// The file under the flags, but for the values that have been edited in it.
pub fn overlay(file: &Config, flagged: Config) -> anyhow::Result<Config> {
    let mut at_launch = flagged.flags.file_at_launch.clone();
    let now = digests(file);
    let mut own = to_json(file);
    let mut merged = to_json(&flagged);
    for ((name, value), (_, in_file)) in fields(&mut merged).zip(fields(&mut own)) {
        if let Some(then) = at_launch.get_mut(&name).filter(|then| **then != now[&name]) {
            *value = in_file.take();
            *then = EDITED.into();
        }
    }
    let mut config: Config = serde_json::from_value(merged)?;
    config.flags.file_at_launch = at_launch;
    Ok(config)
}

fn to_json(config: &impl Serialize) -> Value {
    serde_json::to_value(config).unwrap_or_default()
}

fn fields(config: &mut Value) -> impl Iterator<Item = (String, &mut Value)> {
    let tables = config.as_object_mut().into_iter().flatten().flat_map(|(name, table)| match name.as_str() {
        "groups" => {
            table.as_array_mut().into_iter().flatten().map(|it| (format!("group {}", it["name"]), it)).collect()
        }
        "replica_sets" => {
            let templates = table.as_array_mut().into_iter().flatten().map(|set| &mut set["template"]);
            templates.map(|it| (format!("replicas {}", it["name"]), it)).collect()
        }
        "models" => {
            let numbered = table.as_array_mut().into_iter().flatten().enumerate();
            numbered
                .map(|(index, it)| (if index == 0 { "model".into() } else { format!("model {index}") }, it))
                .collect()
        }
        _ => Vec::from_iter(TABLES.contains(&name.as_str()).then(|| (name.clone(), table))),
    });
    tables.flat_map(|(table, fields)| {
        fields.as_object_mut().into_iter().flatten().map(move |(field, value)| (format!("{table}.{field}"), value))
    })
}
