//! cluster.toml. Every key has a default, and docs/configuration.md describes each.
//!
//! These types are also stored in bundles and sent between releases, so a new field needs a serde default.

mod edits;
mod flags;
mod group;
mod node;
mod router;
mod secrets;
mod section;
mod telemetry;
mod values;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use bulkhead_models::Weights;
use bulkhead_rank::Kernels;
pub use flags::{Flags, advice_on};
pub use group::{Collectives, Device, Group, HostCache, role_name};
pub use node::{GATE_PORT, Node};
pub use router::Router;
pub use secrets::{Keys, Secrets, make_key};
use section::{Mistake, Section};
use serde::{Deserialize, Serialize};
pub use telemetry::Telemetry;
use toml::de::DeValue;
pub use values::parse_size;
use values::{choice, count, duration, name, text};

use crate::text_file;

const DEFAULT_FILE: &str = "cluster.toml";
const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const FORMAT_VERSION: u32 = 1;
const MAX_NODES: usize = 256;
const MAX_GROUPS: usize = 256;
const MAX_RANKS: u32 = 256;
pub const MIN_KV_TOKENS: u32 = 128;
const CONTEXT: RangeInclusive<u32> = 2..=1 << 24;
const RUNNING: RangeInclusive<u32> = 1..=1 << 16;
const CHUNK_TOKENS: RangeInclusive<u32> = 16..=1 << 16;
const KV_TOKENS: RangeInclusive<u32> = MIN_KV_TOKENS..=1 << 30;
const QUEUED: RangeInclusive<u32> = 1..=1 << 20;
const WEIGHTS: [(&str, Weights); 2] = [("checkpoint", Weights::Checkpoint), ("random", Weights::Random)];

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// A hub id or a folder, as it was written.
    pub path: String,
    /// A branch, a tag or a commit on the hub.
    #[serde(default)]
    pub revision: Option<String>,
    pub name: Option<String>,
    /// What a relative folder is relative to.
    pub base: PathBuf,
    pub weights: Weights,
    pub max_context: Option<u32>,
    /// The name of an instruction path. `None` takes the fastest.
    pub kernels: Option<String>,
    pub quantize: Option<Quantize>,
    pub speculation: Option<Speculation>,
    #[serde(default)]
    pub tuning: Tuning,
}

/// Of the kernels on a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tuning {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speculation {
    Ngram,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    pub max_queued_requests: u32,
    pub max_queued_tokens: u32,
    pub first_token_budget: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Supervision {
    pub watchdog: Duration,
    pub max_restarts: u32,
    pub drain_timeout: Duration,
    pub recovery_timeout: Duration,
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
        Self::parse(&source, &base).map_err(|mistake| anyhow!("{}, {}", path.display(), mistake.locate(&source)))
    }

    fn parse(source: &str, base: &Path) -> Result<Self, Mistake> {
        Section::document(source, |file| {
            file.take("version", |value| match count(1..=u32::MAX)(value)? {
                FORMAT_VERSION => Ok(()),
                later => Err(format!("is {later}, and this release reads only version {FORMAT_VERSION}")),
            })?;
            let nodes = match file.take("node", |_| Ok(()))? {
                Some(()) => file.sections("node", MAX_NODES, Node::read)?,
                None => vec![Node::local()],
            };
            file.take("node", |_| node::check(&nodes))?;
            Ok(Self {
                name: file.take("name", name)?.unwrap_or_else(|| "default".into()),
                model: file.section("model", |section| Model::read(section, base))?,
                router: file.section("router", |section| Router::read(section, base))?,
                admission: file.section("admission", Admission::read)?,
                supervision: file.section("supervision", Supervision::read)?,
                telemetry: file.section("telemetry", |section| Telemetry::read(section, base))?,
                groups: file.sections("group", MAX_GROUPS, |section, earlier| Group::read(section, earlier, &nodes))?,
                nodes,
                flags: Flags::default(),
            })
        })
    }
}

impl Model {
    pub fn is_int8(&self) -> bool {
        self.quantize == Some(Quantize::Int8)
    }

    pub fn served_name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.path)
    }

    fn read(section: &mut Section, base: &Path) -> Result<Self, Mistake> {
        let names = Kernels::ALL.map(|kernels| kernels.to_string());
        let kernels: Vec<_> =
            [("auto", None)].into_iter().chain(names.iter().map(|name| (&**name, Some(name.clone())))).collect();
        Ok(Self {
            path: section.take("path", text)?.unwrap_or_else(|| DEFAULT_MODEL.into()),
            revision: section.take("revision", revision)?,
            name: section.take("name", text)?,
            base: base.to_owned(),
            weights: section.take("weights", choice(&WEIGHTS))?.unwrap_or(Weights::Checkpoint),
            max_context: section.take("max_context", count(CONTEXT))?,
            kernels: section.take("kernels", choice(&kernels))?.flatten(),
            quantize: section.take("quantize", choice(&[("none", None), ("int8", Some(Quantize::Int8))]))?.flatten(),
            speculation: section
                .take("speculation", choice(&[("none", None), ("ngram", Some(Speculation::Ngram))]))?
                .flatten(),
            tuning: section
                .take("tuning", choice(&[("auto", Tuning::Auto), ("off", Tuning::Off)]))?
                .unwrap_or_default(),
        })
    }
}

impl Admission {
    fn read(section: &mut Section) -> Result<Self, Mistake> {
        let budget = section.take("first_token_budget", |value| {
            choice(&[("off", None)])(value).or_else(|_| duration(value).map(Some))
        })?;
        Ok(Self {
            max_queued_requests: section.take("max_queued_requests", count(QUEUED))?.unwrap_or(256),
            max_queued_tokens: section.take("max_queued_tokens", count(1..=u32::MAX))?.unwrap_or(1 << 22),
            first_token_budget: budget.unwrap_or(Some(Duration::from_secs(30))),
        })
    }
}

impl Supervision {
    fn read(section: &mut Section) -> Result<Self, Mistake> {
        Ok(Self {
            watchdog: section.take("watchdog", watchdog)?.unwrap_or(Duration::from_secs(10)),
            max_restarts: section.take("max_restarts", count(0..=u32::MAX))?.unwrap_or(5),
            drain_timeout: section.take("drain_timeout", values::duration_or_zero)?.unwrap_or(Duration::from_secs(30)),
            recovery_timeout: section.take("recovery_timeout", duration)?.unwrap_or(Duration::from_secs(60)),
        })
    }
}

/// It becomes part of a path.
fn revision(value: &DeValue) -> Result<String, String> {
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.+".contains(&it))
    };
    match text(value)? {
        revision if revision.split('/').all(is_plain) => Ok(revision),
        other => Err(format!("is {other:?}, and must be a branch, a tag or a commit")),
    }
}

/// Ranks are probed on ticks of 100 ms, and a limit of only a few would fire on healthy ones.
fn watchdog(value: &DeValue) -> Result<Duration, String> {
    Some(duration(value)?).filter(|limit| *limit >= Duration::from_millis(500)).ok_or("must be at least 500ms".into())
}

/// A path as a person writes it: relative to the file, or to their home.
pub fn resolve(base: &Path, path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

#[cfg(test)]
mod tests;
