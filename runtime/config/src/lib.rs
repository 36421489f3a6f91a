//! cluster.toml. Every key has a default, and docs/configuration.md describes each.
//!
//! These types are also stored in bundles and sent between releases, so a new field needs a serde default.

mod admission;
pub mod difference;
mod document;
mod edits;
mod flags;
pub mod folders;
mod group;
mod model;
mod node;
mod router;
mod secrets;
mod supervision;
mod telemetry;
#[cfg(test)]
mod tests;
pub mod text_file;
mod values;

use std::path::{Path, PathBuf};

pub use admission::Admission;
use admission::AdmissionTable;
use anyhow::anyhow;
use bulkhead_telemetry::{Naming, trace};
use document::ConfigError;
pub use flags::{Flags, advice_on};
use group::GroupTable;
pub use group::{Collectives, Device, Group, HostCache, MIN_KV_TOKENS, cuda_list, role_name};
use model::ModelTable;
pub use model::{Model, Quantize, Speculation, Tuning};
use node::NodeTable;
pub use node::{GATE_PORT, Node};
use router::RouterTable;
pub use router::{Keys, Router};
pub use secrets::{Secrets, make_key};
use serde::{Deserialize, Serialize};
use serde_aux::serde_introspection::serde_introspect;
pub use supervision::Supervision;
use supervision::SupervisionTable;
pub use telemetry::Telemetry;
use telemetry::TelemetryTable;
use toml::Spanned;
pub use values::parse_size;
use values::{Name, count, value_types};

const DEFAULT_FILE: &str = "cluster.toml";
const FORMAT_VERSION: u32 = 1;
/// Of nodes, and of groups.
const MAX_TABLES: usize = 256;
const LISTS: [&str; 2] = ["node", "group"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub name: String,
    pub model: Model,
    pub router: Router,
    pub admission: Admission,
    pub supervision: Supervision,
    pub telemetry: Telemetry,
    /// At least one.
    pub nodes: Vec<Node>,
    pub groups: Vec<Group>,
    /// Those that `up` was given. They go on overriding what has not been edited in the file.
    pub flags: Flags,
}

/// What a process reads only when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    model: Model,
    router: Router,
    supervision: Supervision,
    telemetry: Telemetry,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<Version>,
    name: Option<Name>,
    model: ModelTable,
    router: RouterTable,
    admission: AdmissionTable,
    supervision: SupervisionTable,
    telemetry: TelemetryTable,
    node: Vec<Spanned<NodeTable>>,
    group: Vec<Spanned<GroupTable>>,
}

/// It is read by itself first, since a later version's keys would be unknown.
#[derive(Deserialize)]
struct Head {
    #[serde(rename = "version")]
    _version: Option<Version>,
}

value_types! {
    Version(u32) = |value| match count(1..=u32::MAX)(value)? {
        FORMAT_VERSION => Ok(FORMAT_VERSION),
        later => Err(format!("is {later}, and this release reads only version {FORMAT_VERSION}")),
    };
}

fn known_keys() -> Vec<String> {
    let tables = [
        ("", serde_introspect::<File>()),
        ("model.", serde_introspect::<ModelTable>()),
        ("router.", serde_introspect::<RouterTable>()),
        ("admission.", serde_introspect::<AdmissionTable>()),
        ("supervision.", serde_introspect::<SupervisionTable>()),
        ("telemetry.", serde_introspect::<TelemetryTable>()),
        ("node.", serde_introspect::<NodeTable>()),
        ("group.", serde_introspect::<GroupTable>()),
    ];
    tables.iter().flat_map(|(table, keys)| keys.iter().map(move |key| format!("{table}{key}"))).collect()
}

fn check_count<T>(tables: &[Spanned<T>], key: &str) -> Result<(), ConfigError> {
    let extra = tables.get(MAX_TABLES);
    extra.map_or(Ok(()), |extra| Err(ConfigError::at(extra, format!("there may be at most {MAX_TABLES} of [[{key}]]"))))
}

pub fn read_source(file: Option<&Path>) -> anyhow::Result<(&Path, String)> {
    let path = file.unwrap_or(Path::new(DEFAULT_FILE));
    Ok((path, if file.is_some() || path.exists() { text_file::read(path)? } else { String::new() }))
}

impl Config {
    /// A mistake further down the file must not keep anyone from a cluster that is running.
    pub fn name(file: Option<&Path>) -> anyhow::Result<String> {
        let (_, source) = read_source(file)?;
        let head: Vec<_> = source.lines().take_while(|line| !line.trim_start().starts_with('[')).collect();
        Self::parse(&head.join("\n"), Path::new("")).or_else(|_| Self::load(file)).map(|config| config.name)
    }

    pub fn settings(&self) -> Settings {
        let Self { model, router, supervision, telemetry, .. } = self.clone();
        let router = Router { api_keys: None, admin_keys: None, made_admin_key: None, tls: None, ..router };
        Settings { model, router, supervision, telemetry }
    }

    /// There are no defaults to fall back on.
    pub fn load_existing(file: Option<&Path>) -> anyhow::Result<Self> {
        Self::load(Some(file.unwrap_or(Path::new(DEFAULT_FILE))))
    }

    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let (path, source) = read_source(file)?;
        let base = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Self::parse(&source, &base).map_err(|error| anyhow!("{}, {}", path.display(), error.locate(&source)))
    }

    fn parse(source: &str, base: &Path) -> Result<Self, ConfigError> {
        document::deserialize::<Head>(source, &LISTS, &[])?;
        let file: File = document::deserialize(source, &LISTS, &known_keys())?;
        check_count(&file.node, "node")?;
        check_count(&file.group, "group")?;
        let nodes = node::resolve_all(file.node)?;
        Ok(Self {
            name: file.name.map_or("default".into(), |it| it.0),
            model: file.model.resolve(base)?,
            router: file.router.resolve(base)?,
            admission: file.admission.resolve(),
            supervision: file.supervision.resolve(),
            telemetry: file.telemetry.resolve(base),
            groups: group::resolve_all(file.group, &nodes)?,
            nodes,
            flags: Flags::default(),
        })
    }

    pub fn has_nodes(&self) -> bool {
        self.nodes[0].address.is_some()
    }

    pub fn groups_on(&self, node: &str) -> Vec<&Group> {
        self.groups.iter().filter(|group| group.nodes.iter().any(|own| own == node)).collect()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    pub fn naming(&self) -> Naming {
        Naming {
            prefix: self.telemetry.metric_prefix.clone(),
            cluster: self.name.clone(),
            model: self.model.served_name().into(),
        }
    }

    pub fn traces(&self) -> Option<trace::TraceConfig> {
        let Telemetry { otlp, sample_ratio, .. } = self.telemetry.clone();
        let variable = |name: &str| std::env::var(name).ok().or_else(|| self.flags.otel_environment.get(name).cloned());
        trace::TraceConfig::new(self.name.clone(), otlp?, sample_ratio, variable)
    }

    pub fn recorder_folder(&self) -> PathBuf {
        self.telemetry.recorder_dir.clone().unwrap_or_else(folders::state_folder).join(&self.name)
    }
}
