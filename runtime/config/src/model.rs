//! The `[[model]]` tables. A lone `[model]` is one.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use bulkhead_core::scheduler::MAX_DRAFT_TOKENS;
use bulkhead_gateway::{REASONING_FORMATS, TOOL_FORMATS};
use bulkhead_models::{ModelOptions, Weights};
use bulkhead_rank::Kernels;
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::digest::digest_of;
use crate::document::ConfigError;
use crate::values::{Text, choice, count, list, share, text, value_types};
use crate::{folders, text_file};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const CONTEXT: RangeInclusive<u32> = 2..=1 << 24;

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
    #[serde(default)]
    pub kv_dtype: KvDtype,
    #[serde(default)]
    pub has_fp8_activations: bool,
    pub speculation: Option<Speculation>,
    /// A hub id or a folder, as it was written.
    #[serde(default)]
    pub draft_path: Option<String>,
    /// `None` takes as many as pay.
    #[serde(default)]
    pub draft_tokens: Option<u32>,
    #[serde(default)]
    pub tuning: Tuning,
    /// Its text, so that nodes need not have the file.
    #[serde(default)]
    pub chat_template: Option<String>,
    /// `None` takes what the template shows.
    #[serde(default)]
    pub tool_format: Option<String>,
    #[serde(default)]
    pub reasoning_format: Option<String>,
    /// `None` takes what the checkpoint says.
    #[serde(default)]
    pub max_image_tokens: Option<u32>,
    #[serde(default)]
    pub aliases: Vec<String>,
    /// It gets `canary_share` of the requests for that model.
    #[serde(default)]
    pub canary_of: Option<String>,
    #[serde(default)]
    pub canary_share: Option<f64>,
    /// It is no key of the file.
    #[serde(default)]
    pub update: Option<WeightUpdate>,
}

/// Weights that have taken the place of a model's own, in the processes that served it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightUpdate {
    pub path: String,
    pub version: Option<String>,
    /// It tells this update from any other, since a trainer may write each to the same folder.
    pub serial: u64,
    /// The model keeps the one that it had.
    pub model_id: u64,
}

/// Of the kernels on a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tuning {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvDtype {
    #[default]
    Bf16,
    Fp8,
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
    Draft,
    Mtp,
    Eagle3,
}

pub const SPECULATIONS: [(&str, Option<Speculation>); 5] = [
    ("none", None),
    ("ngram", Some(Speculation::Ngram)),
    ("draft", Some(Speculation::Draft)),
    ("mtp", Some(Speculation::Mtp)),
    ("eagle3", Some(Speculation::Eagle3)),
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelTable {
    path: Option<Text>,
    revision: Option<Revision>,
    name: Option<Text>,
    aliases: Option<Spanned<Aliases>>,
    canary_of: Option<Spanned<Text>>,
    canary_share: Option<Spanned<Share>>,
    weights: Option<WeightsName>,
    max_context: Option<Context>,
    kernels: Option<KernelsName>,
    quantize: Option<QuantizeName>,
    kv_dtype: Option<KvDtypeName>,
    activations: Option<AreFp8>,
    speculation: Option<Spanned<SpeculationName>>,
    draft_path: Option<Spanned<Text>>,
    draft_tokens: Option<Spanned<DraftTokens>>,
    tuning: Option<TuningName>,
    chat_template: Option<Spanned<Text>>,
    tool_format: Option<ToolFormatName>,
    reasoning_format: Option<ReasoningFormatName>,
    max_image_tokens: Option<ImageTokens>,
}

value_types! {
    Aliases(Vec<String>) = list(text);
    Share(f64) = share;
    Revision(String) = revision;
    WeightsName(Weights) = choice(&[("checkpoint", Weights::Checkpoint), ("random", Weights::Random)]);
    Context(u32) = count(CONTEXT);
    ImageTokens(u32) = count(0..=16_384);
    KernelsName(Option<String>) = kernels;
    QuantizeName(Option<Quantize>) = choice(&[("none", None), ("int8", Some(Quantize::Int8))]);
    SpeculationName(Option<Speculation>) = choice(&SPECULATIONS);
    KvDtypeName(KvDtype) = kv_dtype;
    AreFp8(bool) = choice(&[("bf16", false), ("fp8", true)]);
    DraftTokens(u32) = count(1..=MAX_DRAFT_TOKENS);
    ToolFormatName(Option<String>) = tool_format;
    ReasoningFormatName(Option<String>) = reasoning_format;
    TuningName(Tuning) = choice(&[("auto", Tuning::Auto), ("off", Tuning::Off)]);
}

/// With no table, there is one model that has every default.
pub fn resolve_all(tables: Vec<Spanned<ModelTable>>, base: &Path) -> Result<Vec<Model>, ConfigError> {
    let default = tables.is_empty().then(|| Spanned::new(0..0, ModelTable::default()));
    let mut models = Vec::<Model>::new();
    let mut canaries = Vec::new();
    for table in tables.into_iter().chain(default) {
        let heading = Spanned::new(table.span(), ());
        let aliases = Spanned::new(table.get_ref().aliases.as_ref().map_or(table.span(), Spanned::span), ());
        canaries.extend(table.get_ref().canary_of.as_ref().map(|of| (Spanned::new(of.span(), ()), models.len())));
        let model = table.into_inner().resolve(base)?;
        if let Some(name) = model.names().find(|name| models.iter().flat_map(Model::names).any(|it| it == *name)) {
            let place = if name == model.served_name() { &heading } else { &aliases };
            return Err(ConfigError::at(place, format!("two models answer to {name:?}; give each a name of its own")));
        }
        if models.first().is_some_and(|first| first.kernels != model.kernels) {
            return Err(ConfigError::at(&heading, "model.kernels must be the same for every model"));
        }
        models.push(model);
    }
    for (place, index) in canaries {
        let of = &models[index].canary_of;
        let shares: f64 = models.iter().filter(|it| it.canary_of == *of).filter_map(|it| it.canary_share).sum();
        let problem = match models.iter().find(|model| Some(model.served_name()) == of.as_deref()) {
            _ if index == 0 => "cannot be in the first [[model]], which is the default",
            None => "must be the name of another [[model]]",
            Some(other) if other.canary_of.is_some() => "names a model that is a canary itself",
            Some(_) if shares > 1.0 + 1e-9 => "names a model whose canaries' shares come to more than all of it",
            Some(_) => continue,
        };
        return Err(ConfigError::at(&place, format!("model.canary_of {problem}")));
    }
    Ok(models)
}

/// A key that names a model. A lone model needs no name, so that a flag can give it another.
pub fn reference(key: &str, given: Option<&Spanned<Text>>, models: &[Model]) -> Result<Option<String>, ConfigError> {
    let Some(given) = given else { return Ok(None) };
    let name = &given.get_ref().0;
    match models.iter().find(|model| model.names().any(|own| own == name)) {
        Some(model) => Ok((models.len() > 1).then(|| model.served_name().into())),
        None => {
            let names = Vec::from_iter(models.iter().map(Model::served_name));
            Err(ConfigError::at(given, format!("{key} is {name:?}, and there is {names:?}")))
        }
    }
}

impl ModelTable {
    fn resolve(self, base: &Path) -> Result<Model, ConfigError> {
        let template = |file: Spanned<Text>| {
            chat_template(base, &file.get_ref().0).map_err(|error| ConfigError::at(&file, format!("{error:#}")))
        };
        let speculation = self.speculation.as_ref().and_then(|it| it.get_ref().0);
        match (speculation.is_some_and(Speculation::has_path), &self.speculation, &self.draft_path, &self.draft_tokens)
        {
            (true, Some(given), None, _) => return Err(ConfigError::at(given, NEEDS_PATH)),
            (false, _, Some(given), _) => return Err(ConfigError::at(given, UNUSED_PATH)),
            (.., Some(given)) if speculation.is_none() => {
                return Err(ConfigError::at(given, "model.draft_tokens needs model.speculation"));
            }
            _ => {}
        }
        match (&self.canary_of, &self.canary_share) {
            (Some(given), None) => return Err(ConfigError::at(given, "model.canary_of needs canary_share")),
            (None, Some(given)) => return Err(ConfigError::at(given, "model.canary_share needs canary_of")),
            _ => {}
        }
        Ok(Model {
            path: self.path.map_or(DEFAULT_MODEL.into(), |it| it.0),
            revision: self.revision.map(|it| it.0),
            name: self.name.map(|it| it.0),
            base: base.to_owned(),
            weights: self.weights.map_or(Weights::Checkpoint, |it| it.0),
            max_context: self.max_context.map(|it| it.0),
            kernels: self.kernels.and_then(|it| it.0),
            quantize: self.quantize.and_then(|it| it.0),
            kv_dtype: self.kv_dtype.map_or(KvDtype::Bf16, |it| it.0),
            has_fp8_activations: self.activations.is_some_and(|it| it.0),
            speculation,
            draft_path: self.draft_path.map(|it| it.into_inner().0),
            draft_tokens: self.draft_tokens.map(|it| it.into_inner().0),
            tuning: self.tuning.map_or(Tuning::Auto, |it| it.0),
            chat_template: self.chat_template.map(template).transpose()?,
            tool_format: self.tool_format.and_then(|it| it.0),
            reasoning_format: self.reasoning_format.and_then(|it| it.0),
            max_image_tokens: self.max_image_tokens.map(|it| it.0),
            aliases: self.aliases.map_or(Vec::new(), |it| it.into_inner().0),
            canary_of: self.canary_of.map(|it| it.into_inner().0),
            canary_share: self.canary_share.map(|it| it.into_inner().0),
            update: None,
        })
    }
}

const NEEDS_PATH: &str = "this model.speculation needs model.draft_path";
const UNUSED_PATH: &str = "model.draft_path needs model.speculation to be \"draft\" or \"eagle3\"";

impl Speculation {
    pub fn has_path(self) -> bool {
        matches!(self, Self::Draft | Self::Eagle3)
    }
}

impl Model {
    pub fn options(&self) -> ModelOptions {
        ModelOptions {
            is_int8: self.quantize == Some(Quantize::Int8),
            is_kv_fp8: self.kv_dtype == KvDtype::Fp8,
            has_fp8_activations: self.has_fp8_activations,
            max_image_tokens: self.max_image_tokens,
        }
    }

    pub fn served_name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.path)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.served_name()).chain(self.aliases.iter().map(String::as_str))
    }

    /// Of its name and of where its own weights come from.
    pub fn source_digest(&self) -> u64 {
        digest_of(&(self.served_name(), &self.path, &self.revision, self.weights))
    }

    /// Of all that its groups are started with.
    pub fn settings_digest(&self) -> u64 {
        let (aliases, canary_of, canary_share, update, base) = Default::default();
        digest_of(&Self { aliases, canary_of, canary_share, update, base, ..self.clone() })
    }

    pub fn weights_serial(&self) -> u64 {
        self.update.as_ref().map_or(0, |update| update.serial)
    }

    /// The hub id or the folder of the weights that it has now, for an operator.
    pub fn origin(&self) -> String {
        match (&self.update, &self.revision) {
            (Some(update), _) => update.path.clone(),
            (None, Some(revision)) => format!("{}@{revision}", self.path),
            (None, None) => self.path.clone(),
        }
    }
}

fn kernels(value: &Value) -> Result<Option<String>, String> {
    let names = Kernels::ALL.map(|kernels| kernels.to_string());
    let named = names.iter().map(|name| (&**name, Some(name.clone())));
    choice(&Vec::from_iter([("auto", None)].into_iter().chain(named)))(value)
}

/// It also takes the names that SGLang and vLLM have for them.
pub fn kv_dtype(value: &Value) -> Result<KvDtype, String> {
    let theirs = [("auto", KvDtype::Bf16), ("bfloat16", KvDtype::Bf16), ("fp8_e4m3", KvDtype::Fp8)];
    choice(&theirs)(value).or_else(|_| choice(&[("bf16", KvDtype::Bf16), ("fp8", KvDtype::Fp8)])(value))
}

pub fn chat_template(base: &Path, file: &str) -> anyhow::Result<String> {
    text_file::read(&folders::resolve(base, file)).context("model.chat_template must be a file with a Jinja template")
}

pub fn tool_format(value: &Value) -> Result<Option<String>, String> {
    format_name(value, &TOOL_FORMATS.map(|format| (format.name, format.aliases)))
}

pub fn reasoning_format(value: &Value) -> Result<Option<String>, String> {
    format_name(value, &REASONING_FORMATS.map(|format| (format.name, format.aliases)))
}

/// A format's own name, given that or what SGLang or vLLM calls it.
fn format_name(value: &Value, formats: &[(&'static str, &[&'static str])]) -> Result<Option<String>, String> {
    let own = |name: &str| Some(name.to_owned());
    let names = [("auto", None)].into_iter().chain(formats.iter().map(|(name, _)| (*name, own(name))));
    let aliases = formats.iter().flat_map(|(name, aliases)| aliases.iter().map(|alias| (*alias, own(name))));
    choice(&Vec::from_iter(aliases))(value).or_else(|_| choice(&Vec::from_iter(names))(value))
}

/// It becomes part of a path.
pub fn revision(value: &Value) -> Result<String, String> {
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
