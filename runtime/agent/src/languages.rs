//! The tokenizers and chat templates of a node's models, which it keeps in its run folder.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_config::folders::write_private;
use bulkhead_config::{Config, Model};
use bulkhead_gateway::{Catalog, Language, ServedModel};
use bulkhead_grammar::Workers;
use bulkhead_models::ModelConfig;
use bulkhead_planner::catalog::CatalogFile;
use bulkhead_planner::inventory::Inventory;
use bulkhead_planner::model::{self, copy_of};
use bulkhead_planner::plan::Agent;

use crate::children::grammar_workers;
use crate::run_dir::RunDir;

/// Copies those that it has no copy of, and those for which `is_new` holds. It loads the new ones if `checks`.
pub fn keep(
    config: &Config,
    inventory: &Inventory,
    run_dir: &RunDir,
    is_new: impl Fn(u64) -> bool,
    checks: bool,
) -> anyhow::Result<()> {
    for (settings, local) in
        config.models.iter().filter_map(|settings| Some((settings, inventory.model_for(settings)?)))
    {
        if is_new(local.key()) || !has_copy(run_dir, local.key()) {
            model::copy_language(&local.language_folder, &run_dir.0, local.key())?;
            let check = || load(run_dir, inventory, local.key(), (settings, &ModelConfig::random(&local.config)?));
            checks.then(check).transpose()?;
        }
    }
    Ok(())
}

fn has_copy(run_dir: &RunDir, key: u64) -> bool {
    copy_of(&run_dir.0, key, "config.json").exists()
}

/// It also leaves the tokens' bytes where grammar workers look for them.
fn load(
    run_dir: &RunDir,
    inventory: &Inventory,
    key: u64,
    (settings, shape): (&Model, &ModelConfig),
) -> anyhow::Result<Language> {
    let from = |path_of: &dyn Fn(&str) -> _| model::language(settings, shape.config(), shape.vocabulary(), path_of);
    // An error should name the user's own file, and not the copy.
    let in_original = || inventory.model(key).and_then(|local| from(&|name| local.language_folder.join(name)).err());
    let language = from(&|name| copy_of(&run_dir.0, key, name)).map_err(|error| in_original().unwrap_or(error))?;
    write_private(&run_dir.vocabulary(key), serde_json::to_string(&language.for_grammars())?)?;
    Ok(language)
}

/// A router's. It reads each catalog that its node writes, and loads only the languages that are new.
pub struct CatalogReader {
    pub run_dir: RunDir,
    pub agent: Agent,
    pub loaded: BTreeMap<u64, (Arc<Language>, Workers)>,
}

impl CatalogReader {
    pub fn read(&mut self) -> anyhow::Result<Catalog> {
        let CatalogFile { digest, models, server_info, mut routers } =
            self.run_dir.read(&RunDir::catalog_file(self.agent.id))?;
        self.loaded.retain(|key, _| models.iter().any(|(card, ..)| card.key == *key));
        let mut served = Vec::new();
        // A node that joined during a change may not have all of its models yet.
        for (card, settings, shape) in models.into_iter().filter(|(card, ..)| has_copy(&self.run_dir, card.key)) {
            if !self.loaded.contains_key(&card.key) {
                let language = load(&self.run_dir, &self.agent.inventory, card.key, (&settings, &shape))?;
                self.loaded.insert(card.key, (Arc::new(language), grammar_workers(&self.run_dir, card.key)));
            }
            let (language, grammar_workers) = self.loaded[&card.key].clone();
            served.push(Arc::new(ServedModel { card, language, grammar_workers }));
        }
        routers.retain(|address| *address != self.agent.address_of("api"));
        Ok(Catalog { digest, models: served, server_info, other_routers: routers })
    }
}
