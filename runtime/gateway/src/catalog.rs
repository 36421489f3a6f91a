//! The models and adapters that a router serves, and which of them a request gets.
//!
//! While a model is being replaced, two answer to its name. Requests go to the one with more groups that serve, and
//! to the newer if they have as many.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use bulkhead_grammar::Workers;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::language::Language;
use crate::tenant::Caller;

#[derive(Default)]
pub struct Catalog {
    pub digest: u64,
    pub models: Vec<Arc<ServedModel>>,
    /// What `/server_info` says.
    pub server_info: Value,
    /// The private addresses of the cluster's other routers.
    pub other_routers: Vec<String>,
}

/// What a plan says of a model. It is the same on every node.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelCard {
    /// Unlike `id`, it changes with any setting.
    pub key: u64,
    pub id: u64,
    pub name: String,
    pub version: String,
    pub aliases: Vec<String>,
    pub is_default: bool,
    /// The model whose requests it gets a share of, and that share.
    pub canary: Option<(String, f64)>,
    /// Otherwise it is being replaced.
    pub is_wanted: bool,
    /// Its last group is draining, so it takes only resumed streams.
    pub is_closed: bool,
    /// Their ids, by name.
    pub adapters: BTreeMap<String, u64>,
    /// The most tokens of prompt and output together that some group can hold, and the key that limits it.
    pub max_context: u32,
    pub limiting_key: String,
    /// A prompt no longer than this is not handed off.
    pub page_tokens: u32,
    /// Some group has a prefix cache.
    pub keeps_prefixes: bool,
    /// What `/model_info` says.
    pub info: Value,
}

pub struct ServedModel {
    pub card: ModelCard,
    pub language: Arc<Language>,
    pub grammar_workers: Workers,
}

impl Deref for ServedModel {
    type Target = ModelCard;

    fn deref(&self) -> &ModelCard {
        &self.card
    }
}

/// What a request says of the model that it wants.
#[derive(Clone, Copy, Default)]
pub struct Wish<'a> {
    pub model: Option<&'a str>,
    pub adapter: Option<&'a str>,
    /// Its API's clients send names of their own, which do no harm where there is only one model to mean.
    pub takes_any_name: bool,
    /// Only such a request may go to a canary.
    pub computes: bool,
    /// The id of the model that a resumed stream began on.
    pub resumes_on: Option<u64>,
}

type Found<'a> = (&'a Arc<ServedModel>, Option<&'a str>);

impl ModelCard {
    fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub(crate) fn allows(&self, caller: &Caller, adapter: Option<&str>) -> bool {
        caller.may_use(|listed| match adapter {
            None => self.answers_to(listed),
            Some(adapter) => {
                let own = listed.rsplit_once(':').filter(|(model, _)| self.answers_to(model)).map(|(_, own)| own);
                listed == adapter || own == Some(adapter) || own == Some("*")
            }
        })
    }

    fn adapter(&self, name: &str) -> Option<&str> {
        self.adapters.get_key_value(name).map(|(name, _)| &**name)
    }
}

impl Catalog {
    /// `serving` has the groups that serve, by their model's key.
    pub(crate) fn choose(&self, wish: Wish, caller: &Caller, serving: &BTreeMap<u64, u32>) -> Result<Found<'_>, Error> {
        let groups = |model: &ModelCard| serving.get(&model.key).copied().unwrap_or(0);
        let rank = |model: &ModelCard| (groups(model), model.is_wanted);
        let candidates = self.candidates(wish, caller)?;
        let (best, adapter) = *candidates.iter().max_by_key(|(model, _)| rank(model)).expect("it is not empty");
        let is_canary = |model: &&Arc<ServedModel>| model.canary.as_ref().is_some_and(|(of, _)| *of == best.name);
        let canaries = self.models.iter().filter(is_canary).filter(|_| wish.computes && adapter.is_none());
        if let Some(id) = wish.resumes_on {
            let mut all = candidates.into_iter().chain(canaries.map(|canary| (canary, None)));
            let message = "the weights on which this stream began are no longer served, so it cannot be resumed";
            return all
                .find(|(model, _)| model.id == id)
                .ok_or_else(|| Error::new(Kind::Aborted, "model_replaced", message));
        }
        let mut canaries = Vec::from_iter(canaries.filter(|canary| groups(canary) > 0));
        canaries.sort_by_key(|canary| (&canary.name, std::cmp::Reverse(rank(canary))));
        canaries.dedup_by_key(|canary| &canary.name);
        let mut draw = fastrand::f64();
        let drawn = canaries.into_iter().find(|canary| {
            draw -= canary.canary.as_ref().map_or(0.0, |(_, share)| *share);
            draw < 0.0
        });
        Ok((drawn.unwrap_or(best), adapter))
    }

    /// There is at least one.
    fn candidates(&self, wish: Wish, caller: &Caller) -> Result<Vec<Found<'_>>, Error> {
        // "default" is what SGLang's clients send.
        let is_named =
            |name: &&str| !name.is_empty() && (*name != "default" || self.models.iter().any(|it| it.answers_to(name)));
        let (name, adapter) = (wish.model.filter(is_named), wish.adapter.filter(|name| !name.is_empty()));
        let mut found = self.named(name, adapter);
        found.retain(|(model, _)| !model.is_closed || wish.resumes_on == Some(model.id));
        let usable = || {
            self.models.iter().filter(|model| !model.is_closed && model.canary.is_none() && model.allows(caller, None))
        };
        if found.is_empty()
            && wish.takes_any_name
            && usable().filter(|model| model.is_wanted).count() == 1
            && !self.is_adapter_of_a_model(name)
        {
            return self.candidates(Wish { model: None, takes_any_name: false, ..wish }, caller);
        }
        let asked = adapter.or(name).unwrap_or("default");
        let param = if adapter.is_some() { "lora_path" } else { "model" };
        let error = |kind, code, message| Error { kind, code, ..Error::invalid(param, message) };
        if found.is_empty() {
            let names = Vec::from_iter(self.listed(caller).into_keys());
            let has =
                if let [only] = names[..] { format!("the model {only:?}") } else { format!("the models {names:?}") };
            return Err(error(Kind::NotFound, "model_not_found", format!("this server has {has}, not {asked:?}")));
        }
        found.retain(|(model, adapter)| model.allows(caller, *adapter));
        if let Some(first) = usable().next().filter(|_| found.is_empty() && name.or(adapter).is_none()) {
            found = self.named(Some(&first.name), None);
        }
        let tenant = caller.name().unwrap_or_default();
        let forbidden =
            || error(Kind::Forbidden, "model_not_allowed", format!("tenant {tenant} may not use the model {asked:?}"));
        if found.is_empty() { Err(forbidden()) } else { Ok(found) }
    }

    /// An adapter has its own name, or `MODEL:ADAPTER`.
    fn named(&self, name: Option<&str>, adapter: Option<&str>) -> Vec<Found<'_>> {
        let each = self.models.iter().filter_map(|model| {
            let own = match (name, adapter) {
                (None, None) => model.is_default.then_some(None)?,
                (None, Some(adapter)) => Some(model.adapter(adapter)?),
                (Some(name), None) if model.answers_to(name) => None,
                (Some(name), Some(adapter)) if model.answers_to(name) => Some(model.adapter(adapter)?),
                (Some(name), _) => {
                    let qualified = name.rsplit_once(':').filter(|(base, _)| model.answers_to(base));
                    Some(
                        model
                            .adapter(qualified.map_or(name, |(_, own)| own))
                            .filter(|own| adapter.is_none_or(|it| it == *own))?,
                    )
                }
            };
            Some((model, own))
        });
        each.collect()
    }

    fn is_adapter_of_a_model(&self, name: Option<&str>) -> bool {
        name.and_then(|name| name.rsplit_once(':'))
            .is_some_and(|(base, _)| self.models.iter().any(|it| it.answers_to(base)))
    }

    /// Each name that a caller may ask for, with its model, and whether it is an adapter's.
    pub(crate) fn listed(&self, caller: &Caller) -> BTreeMap<&str, (&ServedModel, bool)> {
        let mut all = BTreeMap::new();
        for model in self.models.iter().filter(|model| !model.is_closed) {
            let own = std::iter::once(&model.name).chain(&model.aliases).filter(|_| model.allows(caller, None));
            let adapters = model.adapters.keys().filter(|adapter| model.allows(caller, Some(adapter)));
            let names = own.map(|name| (name, false)).chain(adapters.map(|name| (name, true)));
            all.extend(names.map(|(name, is_adapter)| (&**name, (&**model, is_adapter))));
        }
        all
    }
}
