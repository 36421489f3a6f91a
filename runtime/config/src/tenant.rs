//! The `[[tenant]]` tables.

use std::path::Path;

use bulkhead_gateway::{DEFAULT_TENANT, OPERATOR_TENANT, TenantRules};
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::adapter::Adapter;
use crate::document::{ConfigError, Line};
use crate::folders::resolve;
use crate::keys::Keys;
use crate::model::Model;
use crate::values::{Name, Text, count, list, ratio, show, text, value_types};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    #[serde(flatten)]
    pub rules: TenantRules,
    pub keys: Keys,
    /// That of `key_file`, which is read later.
    pub line: Line,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantTable {
    name: Option<Spanned<Name>>,
    key_file: Option<Spanned<Text>>,
    tokens_per_minute: Option<Quota>,
    max_running_requests: Option<Quota>,
    weight: Option<Weight>,
    max_priority: Option<Priority>,
    models: Option<Spanned<ModelNames>>,
}

value_types! {
    Quota(u32) = count(1..=u32::MAX);
    Weight(f64) = ratio;
    Priority(i32) = priority;
    ModelNames(Vec<String>) = list(text);
}

pub fn resolve_all(
    tables: Vec<Spanned<TenantTable>>,
    (models, adapters): (&[Model], &[Adapter]),
    (source, base): (&str, &Path),
) -> Result<Vec<Tenant>, ConfigError> {
    let mut tenants = Vec::<Tenant>::new();
    for table in tables {
        let own = table.get_ref();
        let (Some(given), Some(key_file)) = (&own.name, &own.key_file) else {
            return Err(ConfigError::at(&table, "each [[tenant]] needs a name and a key_file"));
        };
        let name = given.get_ref().0.clone();
        if tenants.iter().any(|earlier| earlier.rules.name == name) {
            return Err(ConfigError::at(given, format!("tenant.name is {name:?}, and so is an earlier tenant's")));
        }
        if [DEFAULT_TENANT, OPERATOR_TENANT].contains(&&*name) {
            return Err(ConfigError::at(given, format!("tenant.name is {name:?}, which is for keys of no tenant")));
        }
        own.models.iter().try_for_each(|listed| check_names(listed, models, adapters))?;
        let rules = TenantRules {
            name,
            tokens_per_minute: own.tokens_per_minute.as_ref().map(|it| it.0),
            max_running_requests: own.max_running_requests.as_ref().map(|it| it.0),
            weight: own.weight.as_ref().map_or(1.0, |it| it.0),
            max_priority: own.max_priority.as_ref().map(|it| it.0),
            models: own.models.as_ref().map(|it| it.get_ref().0.clone()),
        };
        let keys = Keys::File(resolve(base, &key_file.get_ref().0));
        tenants.push(Tenant { rules, keys, line: Line::of(key_file, source) });
    }
    Ok(tenants)
}

/// `MODEL:NAME` may be an adapter that is loaded later.
fn check_names(listed: &Spanned<ModelNames>, models: &[Model], adapters: &[Adapter]) -> Result<(), ConfigError> {
    let known = Vec::from_iter(models.iter().flat_map(Model::names).chain(adapters.iter().map(|it| &*it.name)));
    let is_known = |name: &&String| {
        let base = name.rsplit_once(':').map(|(base, _)| base);
        known.contains(&name.as_str()) || models.iter().flat_map(Model::names).any(|model| Some(model) == base)
    };
    match listed.get_ref().0.iter().find(|name| !is_known(name)) {
        Some(name) => Err(ConfigError::at(listed, format!("tenant.models has {name:?}, and there is {known:?}"))),
        None => Ok(()),
    }
}

fn priority(value: &Value) -> Result<i32, String> {
    let given = value.as_integer().or(value.as_str().and_then(|text| text.trim().parse().ok()));
    given.and_then(|it| it.try_into().ok()).ok_or_else(|| format!("is {}, and must be a whole number", show(value)))
}
