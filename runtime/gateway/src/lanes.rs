//! Runs parsing, tokenizing and the writing of whole replies away from the threads that serve streams.
//!
//! Work is sorted into lanes by its size, so that an ordinary request never waits behind a huge one. Replies have lanes
//! of their own, so that finished work never waits behind new work. In each lane, tenants take turns.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bulkhead_core::Tenant;
use bulkhead_grammar::FairSemaphore;
use tokio::sync::oneshot;

use crate::error::{Error, Kind};
use crate::limits::BUFFERED_BYTES;

/// About ten milliseconds of tokenizing.
const LARGE_BYTES: usize = 32 << 10;
/// About a second of it, and more text than most models can take.
const HUGE_BYTES: usize = 1 << 20;
const SMALL_AT_ONCE: usize = 4;
const FETCHES_AT_ONCE: usize = 32;

pub struct Lanes {
    buffered: Buffered,
    small: FairSemaphore,
    /// For the large, and for the huge.
    requests: [FairSemaphore; 2],
    replies: [FairSemaphore; 2],
    fetches: FairSemaphore,
    images: FairSemaphore,
}

/// The bytes that each tenant's large requests hold.
#[derive(Clone, Default)]
struct Buffered(Arc<Mutex<HashMap<Tenant, usize>>>);

/// Room for a request's bytes, from their arrival until they have been tokenized.
pub struct Reservation {
    buffered: Buffered,
    tenant: Tenant,
    bytes: usize,
}

impl Lanes {
    pub fn new() -> Self {
        let [requests, replies] = [[1, 1]; 2].map(|lanes| lanes.map(FairSemaphore::new));
        Self {
            buffered: Buffered::default(),
            small: FairSemaphore::new(SMALL_AT_ONCE),
            requests,
            replies,
            fetches: FairSemaphore::new(FETCHES_AT_ONCE),
            images: FairSemaphore::new((bulkhead_platform::usable_cores() / 4).clamp(1, 4)),
        }
    }

    pub fn reserve(&self, tenant: Tenant) -> Reservation {
        Reservation { buffered: self.buffered.clone(), tenant, bytes: 0 }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        tenant: Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_in(&self.requests, tenant, bytes, work).await
    }

    pub async fn write_reply(
        &self,
        tenant: Tenant,
        bytes: usize,
        write: impl FnOnce() -> String + Send + 'static,
    ) -> Result<String, Error> {
        self.run_in(&self.replies, tenant, bytes, || Ok(write())).await
    }

    pub async fn fetch<T: Send + 'static>(
        &self,
        tenant: Tenant,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        take_turn(&self.fetches, true, tenant, work).await
    }

    /// A small file may be a huge image, so the body's size says nothing.
    pub async fn decode_images<T: Send + 'static>(
        &self,
        tenant: Tenant,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        take_turn(&self.images, true, tenant, work).await
    }

    async fn run_in<T: Send + 'static>(
        &self,
        large_lanes: &[FairSemaphore; 2],
        tenant: Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let is_large = bytes > LARGE_BYTES;
        let lane = if is_large { &large_lanes[usize::from(bytes > HUGE_BYTES)] } else { &self.small };
        take_turn(lane, is_large, tenant, work).await
    }
}

async fn take_turn<T: Send + 'static>(
    lane: &FairSemaphore,
    is_long: bool,
    tenant: Tenant,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let turn = lane.acquire(tenant).await;
    let (done, outcome) = oneshot::channel();
    let work = move || {
        let _turn = turn;
        let _ = done.send(work());
    };
    if is_long {
        // A thread's priority cannot be raised again, so this one is not from the pool.
        let _ = std::thread::Builder::new().name("tokenizer".into()).spawn(move || {
            bulkhead_platform::lower_thread_priority();
            work();
        });
    } else {
        tokio::task::spawn_blocking(work);
    }
    outcome.await.map_err(|_| Error::new(Kind::Failed, "internal", "the request could not be prepared"))?
}

impl Buffered {
    fn lock(&self) -> MutexGuard<'_, HashMap<Tenant, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    /// Small requests are bounded by the number of connections. A tenant's large ones may hold no more than is left
    /// free, so there is always room for another tenant's.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Error> {
        let missing = bytes.saturating_sub(LARGE_BYTES + self.bytes);
        if missing == 0 {
            return Ok(());
        }
        let mut by_tenant = self.buffered.lock();
        let free = BUFFERED_BYTES.saturating_sub(by_tenant.values().sum::<usize>() + missing);
        let own = by_tenant.get(&self.tenant).copied().unwrap_or(0) + missing;
        if own > free {
            let message = format!(
                "this API key's large requests have their share of the {} MiB that can wait to be read",
                BUFFERED_BYTES >> 20
            );
            return Err(Error::busy("buffer_full", message));
        }
        by_tenant.insert(self.tenant, own);
        self.bytes += missing;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut by_tenant = self.buffered.lock();
        by_tenant.entry(self.tenant).and_modify(|bytes| *bytes -= self.bytes);
        by_tenant.retain(|_, bytes| *bytes > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_huge_request_holds_up_neither_a_reply_nor_a_large_request() {
        let lanes = Lanes::new();
        let (done, wait) = std::sync::mpsc::channel();
        let also_done = done.clone();
        let huge = lanes
            .run(Tenant(1), HUGE_BYTES + 1, move || Ok([(); 2].map(|()| wait.recv_timeout(Duration::from_secs(60)))));
        let reply = lanes.write_reply(Tenant(1), HUGE_BYTES + 1, move || format!("{:?}", done.send(())));
        let large = lanes.run(Tenant(1), HUGE_BYTES, move || Ok(also_done.send(())));
        assert!(matches!(futures::join!(huge, reply, large), (Ok([Ok(()), Ok(())]), Ok(_), Ok(_))));
    }

    #[test]
    fn one_tenants_unfinished_bodies_leave_room_for_anothers() {
        let lanes = Lanes::new();
        let body = |tenant| {
            let mut reservation = lanes.reserve(Tenant(tenant));
            reservation.grow_to(crate::limits::BODY_BYTES).ok().map(|()| reservation)
        };
        let held = Vec::from_iter(std::iter::from_fn(|| body(1)));
        assert!(held.len() == 8 && body(2).is_some());
        drop(held);
        assert!(body(1).is_some());
    }
}
