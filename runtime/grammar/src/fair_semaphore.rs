//! A semaphore at which tenants take turns.

use std::sync::Arc;

use bulkhead_core::Tenant;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A tenant waits for the shared permits only a few at a time, so its backlog is not everyone's.
pub struct FairSemaphore {
    all: Arc<Semaphore>,
    /// Tenants are hashed into these, so that any number of them takes no more memory.
    by_tenant: [Arc<Semaphore>; 251],
}

impl FairSemaphore {
    pub fn new(permits: usize) -> Self {
        let semaphore = || Arc::new(Semaphore::new(permits));
        Self { all: semaphore(), by_tenant: std::array::from_fn(|_| semaphore()) }
    }

    pub async fn acquire(&self, tenant: Tenant) -> [OwnedSemaphorePermit; 2] {
        let own = Arc::clone(&self.by_tenant[tenant.0 as usize % self.by_tenant.len()]).acquire_owned().await;
        [own, Arc::clone(&self.all).acquire_owned().await].map(|permit| permit.expect("they are never closed"))
    }
}
