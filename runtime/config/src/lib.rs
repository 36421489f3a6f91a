//! cluster.toml. Every key has a default, and docs/configuration.md describes each.
//!
//! These types are also stored in bundles and sent between releases, so a new field needs a serde default.

mod adapter;
mod admission;
pub mod difference;
mod digest;
mod document;
mod edits;
mod flags;
pub mod folders;
mod group;
mod group_table;
mod keys;
mod model;
mod node;
mod replicas;
mod router;
mod scaling;
mod secrets;
mod supervision;
mod telemetry;
mod tenant;
#[cfg(test)]
mod tests;
pub mod text_file;
mod values;

use std::path::{Path, PathBuf};

pub use adapter::Adapter;
use adapter::{AdapterTable, MAX_ADAPTERS};
pub use admission::Admission;
use admission::AdmissionTable;
use anyhow::anyhow;
use bulkhead_core::scaling::ScalingConfig;
use bulkhead_telemetry::{Naming, trace};
pub use digest::digest_of;
use document::ConfigError;
pub use flags::{Flags, advice_on};
pub use group::{Collectives, Device, Group, HostCache, MIN_KV_TOKENS, cuda_list, role_name};
use group_table::GroupTable;
pub use keys::Keys;
use model::ModelTable;
pub use model::{Model, Quantize, Speculation, Tuning, WeightUpdate};
use node::NodeTable;
pub use node::{GATE_PORT, Node};
pub use replicas::ReplicaSet;
pub use router::Router;
use router::RouterTable;
use scaling::ScalingTable;
pub use secrets::{Secrets, make_key};
use serde::{Deserialize, Serialize};
use serde_aux::serde_introspection::serde_introspect;
pub use supervision::Supervision;
use supervision::SupervisionTable;
pub use telemetry::Telemetry;
use telemetry::TelemetryTable;
use tenant::TenantTable;
use toml::Spanned;
pub use values::parse_size;
use values::{Name, count, value_types};

const DEFAULT_FILE: &str = "cluster.toml";
const FORMAT_VERSION: u32 = 1;
/// Of nodes, and of groups.
const MAX_TABLES: usize = 256;
const MAX_MODELS: usize = 64;
const MAX_TENANTS: usize = 4096;
const LISTS: [&str; 5] = ["model", "adapter", "tenant", "node", "group"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub name: String,
    /// At least one. The first is the default.
    #[serde(alias = "model", deserialize_with = "one_or_more")]
    pub models: Vec<Model>,
    #[serde(default)]
    pub adapters: Vec<Adapter>,
    pub router: Router,
    pub admission: Admission,
    #[serde(default)]
    pub scaling: ScalingConfig,
    pub supervision: Supervision,
    pub telemetry: Telemetry,
    /// At least one.
    pub nodes: Vec<Node>,
    /// One for each replica.
    pub groups: Vec<Group>,
    #[serde(default)]
    pub replica_sets: Vec<ReplicaSet>,
    /// Those that `up` was given. They go on overriding what has not been edited in the file.
    pub flags: Flags,
}

/// A bundle of format 1 has one model, and no list.
fn one_or_more<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Model>, D::Error> {
    let given = serde_json::Value::deserialize(deserializer)?;
    serde_json::from_value(if given.is_array() { given } else { vec![given].into() }).map_err(serde::de::Error::custom)
}

/// What a process reads only when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// These two decide a node's device.
    kernels: Option<String>,
    has_int8: bool,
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
    model: Vec<Spanned<ModelTable>>,
    adapter: Vec<Spanned<AdapterTable>>,
    tenant: Vec<Spanned<TenantTable>>,
    scaling: ScalingTable,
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
        ("adapter.", serde_introspect::<AdapterTable>()),
        ("tenant.", serde_introspect::<TenantTable>()),
        ("scaling.", serde_introspect::<ScalingTable>()),
        ("router.", serde_introspect::<RouterTable>()),
        ("admission.", serde_introspect::<AdmissionTable>()),
        ("supervision.", serde_introspect::<SupervisionTable>()),
        ("telemetry.", serde_introspect::<TelemetryTable>()),
        ("node.", serde_introspect::<NodeTable>()),
        ("group.", serde_introspect::<GroupTable>()),
    ];
    tables.iter().flat_map(|(table, keys)| keys.iter().map(move |key| format!("{table}{key}"))).collect()
}

fn check_count<T>(tables: &[Spanned<T>], key: &str, most: usize) -> Result<(), ConfigError> {
    let extra = tables.get(most);
    extra.map_or(Ok(()), |extra| Err(ConfigError::at(extra, format!("there may be at most {most} of [[{key}]]"))))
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
        let Self { router, supervision, telemetry, .. } = self.clone();
        let (api_keys, admin_keys, made_admin_key, tenants, tls) = Default::default();
        Settings {
            kernels: self.models[0].kernels.clone(),
            has_int8: self.models.iter().any(|model| model.options().is_int8),
            router: Router { api_keys, admin_keys, made_admin_key, tenants, tls, ..router },
            supervision,
            telemetry: Telemetry { log_requests: None, ..telemetry },
        }
    }

    /// Takes from the running cluster what no file says: the admin key that was made, updated weights, adapters that
    /// came through the API, and the replicas that the load or the workers have decided.
    pub fn carry_over(&mut self, running: &Self) -> anyhow::Result<()> {
        self.router.made_admin_key = running.router.made_admin_key.clone().or(self.router.made_admin_key.take());
        for model in &mut self.models {
            if let Some(same) = running.models.iter().find(|it| it.source_digest() == model.source_digest()) {
                model.update.clone_from(&same.update);
                // The file may be a copy, in another folder.
                if same.draft_path == model.draft_path {
                    model.base.clone_from(&same.base);
                }
            }
        }
        for adapter in running.adapters.iter().filter(|adapter| adapter.load.is_some()) {
            let base = running.model_named(&adapter.model);
            let is_same = |model: &Model| model.source_digest() == base.source_digest();
            if self.models.iter().any(is_same) && adapter.check(&self.models, &self.adapters).is_ok() {
                self.adapters.push(Adapter { model: Some(base.served_name().into()), ..adapter.clone() });
            }
        }
        self.carry_over_replicas(running);
        self.router.keep_or_make_admin_key()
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
        check_count(&file.model, "model", MAX_MODELS)?;
        check_count(&file.adapter, "adapter", MAX_ADAPTERS)?;
        check_count(&file.tenant, "tenant", MAX_TENANTS)?;
        check_count(&file.node, "node", MAX_TABLES)?;
        check_count(&file.group, "group", MAX_TABLES)?;
        let headings = Vec::from_iter(file.model.iter().map(|table| Spanned::new(table.span(), ())));
        let models = model::resolve_all(file.model, base)?;
        let adapters = adapter::resolve_all(file.adapter, &models, base)?;
        let tenants = tenant::resolve_all(file.tenant, (&models, &adapters), (source, base))?;
        let nodes = node::resolve_all(file.node)?;
        let (groups, replica_sets) = group_table::resolve_all(file.group, (&models, &nodes), base)?;
        let mut config = Self {
            name: file.name.map_or("default".into(), |it| it.0),
            models,
            adapters,
            router: file.router.resolve(base, tenants)?,
            admission: file.admission.resolve(),
            scaling: file.scaling.resolve(),
            supervision: file.supervision.resolve(),
            telemetry: file.telemetry.resolve(base),
            nodes,
            groups,
            replica_sets,
            flags: Flags::default(),
        };
        for (model, heading) in config.models.iter().zip(&headings) {
            if config.groups_of(model).next().is_none() {
                return Err(ConfigError::at(heading, format!("no [[group]] has model = {:?}", model.served_name())));
            }
        }
        config.expand_replicas();
        Ok(config)
    }

    /// `None` is the first.
    pub fn model_named(&self, name: &Option<String>) -> &Model {
        self.models.iter().find(|model| Some(model.served_name()) == name.as_deref()).unwrap_or(&self.models[0])
    }

    pub fn groups_of<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = &'a Group> {
        self.groups.iter().filter(|group| self.model_named(&group.model).served_name() == model.served_name())
    }

    pub fn adapters_of<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = &'a Adapter> {
        self.adapters.iter().filter(|adapter| self.model_named(&adapter.model).served_name() == model.served_name())
    }

    /// Those of its ranks, or all if it has a router.
    pub fn models_on(&self, node: &str) -> Vec<&Model> {
        let has_router = self.node(node).is_some_and(|node| node.router);
        Vec::from_iter(self.models.iter().filter(|model| has_router || self.computes_on(model, node)))
    }

    pub fn computes_on(&self, model: &Model, node: &str) -> bool {
        self.groups_of(model).any(|group| group.ranks_on(node).next().is_some())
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
            model: self.models[0].served_name().into(),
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
