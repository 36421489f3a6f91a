//! The responses that a router remembers, for `previous_response_id`. Each key sees only its own.
//!
//! When it is full, the key that holds the most loses its oldest. So one key cannot push out another's share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_core::Tenant;

/// For the maps' own memory.
const OVERHEAD_BYTES: usize = 256;

/// All of it is JSON. A response shares its earlier items with the one before it, and outlives that one.
pub struct StoredResponse {
    pub response: String,
    pub input: Vec<Arc<str>>,
    pub output: Vec<Arc<str>>,
}

pub struct ResponseStore {
    limit_bytes: usize,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    by_key: HashMap<Tenant, KeyContents>,
    bytes: usize,
    clock: u64,
}

#[derive(Default)]
struct KeyContents {
    /// Each with when it was stored.
    by_id: HashMap<String, (u64, Arc<StoredResponse>)>,
    by_age: BTreeMap<u64, String>,
    largest_bytes: usize,
    bytes: usize,
}

impl StoredResponse {
    /// As if it shared nothing.
    fn bytes(&self) -> usize {
        let items = self.input.iter().chain(&self.output).map(|item| item.len() + size_of::<[Arc<str>; 2]>());
        OVERHEAD_BYTES + self.response.capacity() + items.sum::<usize>()
    }
}

impl ResponseStore {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, contents: Mutex::default() }
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("nothing panics under this lock")
    }

    /// `id` is a new one.
    pub fn insert(&self, tenant: Tenant, id: String, response: StoredResponse) {
        let contents = &mut *self.contents();
        let own = contents.by_key.entry(tenant).or_default();
        contents.clock += 1;
        contents.bytes += response.bytes();
        own.bytes += response.bytes();
        own.largest_bytes = own.largest_bytes.max(response.bytes());
        own.by_age.insert(contents.clock, id.clone());
        own.by_id.insert(id, (contents.clock, Arc::new(response)));
        while contents.bytes > self.limit_bytes {
            let (&tenant, largest) = contents.by_key.iter().max_by_key(|(_, it)| it.bytes).expect("it is not empty");
            let oldest = largest.by_age.values().next().expect("a key with none is removed").clone();
            contents.remove(tenant, &oldest);
        }
    }

    pub fn get(&self, tenant: Tenant, id: &str) -> Option<Arc<StoredResponse>> {
        self.contents().by_key.get(&tenant)?.by_id.get(id).map(|(_, response)| Arc::clone(response))
    }

    /// Of any that the key has stored.
    pub fn largest_bytes(&self, tenant: Tenant) -> usize {
        self.contents().by_key.get(&tenant).map_or(0, |own| own.largest_bytes)
    }

    pub fn remove(&self, tenant: Tenant, id: &str) -> Option<Arc<StoredResponse>> {
        self.contents().remove(tenant, id)
    }
}

impl Contents {
    fn remove(&mut self, tenant: Tenant, id: &str) -> Option<Arc<StoredResponse>> {
        let own = self.by_key.get_mut(&tenant)?;
        let (age, response) = own.by_id.remove(id)?;
        own.by_age.remove(&age);
        own.bytes -= response.bytes();
        self.bytes -= response.bytes();
        if own.by_id.is_empty() {
            self.by_key.remove(&tenant);
        }
        Some(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_floods_it_loses_its_own_oldest() {
        let response = || StoredResponse { response: "x".repeat(744), input: Vec::new(), output: Vec::new() };
        let store = ResponseStore::new(10_000);
        let [quiet, loud] = [Tenant(1), Tenant(2)];
        store.insert(quiet, "kept".into(), response());
        (0..100).for_each(|number| store.insert(loud, number.to_string(), response()));
        let left = (0..100).filter(|number| store.get(loud, &number.to_string()).is_some());
        assert_eq!(Vec::from_iter(left), Vec::from_iter(91..100));
        assert!(store.get(loud, "kept").is_none() && store.remove(loud, "kept").is_none());
        assert!(store.remove(quiet, "kept").is_some() && store.get(quiet, "kept").is_none());
        assert_eq!(store.contents().bytes, 9000);
    }
}
