//! The model that one request has been given, with all that depends on it or on who asked.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bulkhead_core::router::Submission;
use bulkhead_core::{AdapterId, Generation, ModelId, Salt};
use sha2::{Digest, Sha256};

use crate::auth::shorten;
use crate::catalog::{Catalog, ServedModel};
use crate::error::Error;
use crate::request::GenerateRequest;
use crate::tenant::Caller;

/// For each model's key and id, and each adapter's id, the requests that have it. It stays for as long as any does.
#[derive(Clone, Default)]
pub struct InUse(Arc<Mutex<BTreeMap<u64, usize>>>);

impl InUse {
    fn counts(&self) -> MutexGuard<'_, BTreeMap<u64, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn ids(&self) -> Vec<u64> {
        let mut counts = self.counts();
        counts.retain(|_, count| *count > 0);
        counts.keys().copied().collect()
    }
}

pub struct ChosenModel {
    model: Arc<ServedModel>,
    adapter: Option<(String, AdapterId)>,
    pub caller: Caller,
    /// For this router.
    pub max_queued_tokens: u64,
    admitted_version: OnceLock<String>,
    in_use: InUse,
}

impl ChosenModel {
    pub fn new(
        (model, adapter): (&Arc<ServedModel>, Option<&str>),
        caller: Caller,
        max_queued_tokens: u64,
        in_use: InUse,
    ) -> Self {
        let adapter = adapter.map(|name| (name.into(), AdapterId(model.adapters[name])));
        let chosen = Self {
            model: Arc::clone(model),
            adapter,
            caller,
            max_queued_tokens,
            admitted_version: OnceLock::new(),
            in_use,
        };
        chosen.ids().for_each(|id| *chosen.in_use.counts().entry(id).or_default() += 1);
        chosen
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        [self.model.id, self.model.key].into_iter().chain(self.adapter.as_ref().map(|(_, id)| id.0))
    }

    /// Its adapter's, if it has one.
    pub fn reply_name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.model.name, |(name, _)| name)
    }

    /// The weights may have been updated while the request was held.
    pub fn note_admission(&self, catalog: &Catalog) {
        let present = catalog.models.iter().find(|model| model.key == self.model.key);
        self.admitted_version.get_or_init(|| present.unwrap_or(&self.model).version.clone());
    }

    /// That of the weights on which it began.
    pub fn version(&self) -> &str {
        self.admitted_version.get().unwrap_or(&self.model.version)
    }

    pub fn too_long(&self, param: &str, what: &str) -> Error {
        let (context, key) = (self.max_context, &self.limiting_key);
        // Clients tell this error by Anthropic's phrase or by OpenAI's, and then shorten the history or change models.
        let message =
            format!("prompt is too long: {what}, and this model's maximum context length is {context} tokens ({key})");
        Error { code: "context_length_exceeded", ..Error::invalid(param, message) }
    }

    /// `terms` has its salt and its place in the queue.
    pub fn submission(&self, generation: Generation, terms: &GenerateRequest) -> Result<Submission, Error> {
        let adapter = self.adapter.as_ref().map(|(_, id)| *id);
        // Each tenant, and each other key that is checked, has its own cache, since a hit shows what another has sent.
        let owner = if self.caller.is_checked { self.caller.id.0 } else { 0 };
        let mut salt = Sha256::new().chain_update(owner.to_le_bytes()).chain_update(terms.cache_salt);
        adapter.iter().for_each(|id| salt.update(id.0.to_le_bytes()));
        Ok(Submission {
            model: ModelId(self.model.id),
            generation: Generation { salt: Salt(shorten(&salt.finalize().into())), adapter, ..generation },
            priority: terms.priority,
            tenant: self.caller.id,
            entitlement: self.caller.entitlement(terms.priority)?,
            deadline: terms.deadline,
            ..Submission::default()
        })
    }
}

impl Deref for ChosenModel {
    type Target = ServedModel;

    fn deref(&self) -> &ServedModel {
        &self.model
    }
}

impl Drop for ChosenModel {
    fn drop(&mut self) {
        self.ids().for_each(|id| *self.in_use.counts().entry(id).or_insert(1) -= 1);
    }
}
