//! Runs parsing, tokenizing and the writing of whole replies away from the threads that serve streams.
//!
//! Large requests have a lane of their own, at a low priority, so that small ones never wait behind them. Large replies
//! have another, so that finished work never waits behind new work.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::{Error, Kind};
use crate::limits::BUFFERED_BYTES;

/// About ten milliseconds of tokenizing.
const LARGE_BYTES: usize = 32 << 10;
const SMALL_AT_ONCE: usize = 4;

pub struct Lanes {
    buffer: Arc<Semaphore>,
    small: Arc<Semaphore>,
    large_requests: Arc<Semaphore>,
    large_replies: Arc<Semaphore>,
}

/// Room for a request's bytes, from their arrival until they have been tokenized.
pub struct Room(OwnedSemaphorePermit);

impl Lanes {
    pub fn new() -> Self {
        let [buffer, small, large_requests, large_replies] =
            [BUFFERED_BYTES, SMALL_AT_ONCE, 1, 1].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { buffer, small, large_requests, large_replies }
    }

    pub fn room(&self) -> Room {
        Room(Arc::clone(&self.buffer).try_acquire_many_owned(0).expect("the semaphore is never closed"))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_in(&self.large_requests, bytes, work).await
    }

    pub async fn write_reply(
        &self,
        bytes: usize,
        write: impl FnOnce() -> String + Send + 'static,
    ) -> Result<String, Error> {
        self.run_in(&self.large_replies, bytes, || Ok(write())).await
    }

    async fn run_in<T: Send + 'static>(
        &self,
        large_lane: &Arc<Semaphore>,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let is_large = bytes > LARGE_BYTES;
        let turn = Arc::clone(if is_large { large_lane } else { &self.small }).acquire_owned().await;
        let (done, outcome) = oneshot::channel();
        let work = move || {
            let _turn = turn;
            let _ = done.send(work());
        };
        if is_large {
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
}

impl Room {
    /// Small requests are bounded by the number of connections, and large ones cannot shut them out.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Error> {
        let missing = bytes.saturating_sub(LARGE_BYTES + self.0.num_permits());
        let more = Arc::clone(self.0.semaphore()).try_acquire_many_owned(missing as u32).map_err(|_| {
            Error::busy("buffer_full", format!("{} MiB of large requests are waiting to be read", BUFFERED_BYTES >> 20))
        })?;
        self.0.merge(more);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_large_reply_is_written_while_a_large_request_has_its_lane() {
        let (lanes, (written, wait)) = (Lanes::new(), std::sync::mpsc::channel());
        let request = lanes.run(LARGE_BYTES + 1, move || Ok(wait.recv_timeout(Duration::from_secs(60))));
        let reply = lanes.write_reply(LARGE_BYTES + 1, move || format!("{:?}", written.send(())));
        assert!(matches!(futures::join!(request, reply), (Ok(Ok(())), Ok(_))));
    }
}
