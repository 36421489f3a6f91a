//! The `[[adapter]]` tables.

use std::path::Path;

use bulkhead_gateway::limits::{REQUEST_ID_BYTES, is_plain_id};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::document::ConfigError;
use crate::folders::folder_or_id;
use crate::model::{Model, reference};
use crate::values::Text;

pub const MAX_ADAPTERS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub name: String,
    /// A hub id or a folder.
    pub path: String,
    /// `None` is the first.
    pub model: Option<String>,
    /// For one that came through the API, it tells this load from any other.
    pub load: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterTable {
    name: Option<Spanned<Text>>,
    path: Option<Text>,
    model: Option<Spanned<Text>>,
}

pub fn resolve_all(
    tables: Vec<Spanned<AdapterTable>>,
    models: &[Model],
    base: &Path,
) -> Result<Vec<Adapter>, ConfigError> {
    let mut adapters = Vec::new();
    for table in tables {
        let AdapterTable { name: Some(name), path: Some(path), model } = table.get_ref() else {
            return Err(ConfigError::at(&table, "each [[adapter]] needs a name and a path"));
        };
        let model = reference("adapter.model", model.as_ref(), models)?;
        let adapter = Adapter { name: name.get_ref().0.clone(), path: folder_or_id(base, &path.0), model, load: None };
        adapter.check(models, &adapters).map_err(|problem| ConfigError::at(name, problem))?;
        adapters.push(adapter);
    }
    Ok(adapters)
}

impl Adapter {
    /// Whether it can be added to these.
    pub fn check(&self, models: &[Model], others: &[Self]) -> Result<(), String> {
        let name = &*self.name;
        let mut taken = models.iter().flat_map(Model::names).chain(others.iter().map(|other| &*other.name));
        if name.contains(':') || !is_plain_id(&name.replace('/', "_")) {
            Err(format!("an adapter's name must be up to {REQUEST_ID_BYTES} letters, digits, `_`, `-`, `.` or `/`"))
        } else if name == "default" || taken.any(|other| other == name) {
            Err(format!("there is a model or an adapter named {name:?} already"))
        } else if others.len() >= MAX_ADAPTERS {
            Err(format!("there may be at most {MAX_ADAPTERS} adapters"))
        } else {
            Ok(())
        }
    }
}
