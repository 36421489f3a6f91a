//! Submits one choice to the router, and receives its output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bulkhead_actors::router::{RequestHandle, RouterHandle};
use bulkhead_core::protocol::Output;
use bulkhead_core::router::{Failure, Submission, Update};
use tokio::sync::{Mutex, watch};

use crate::error::{Error, Kind};

/// A later choice is still bound by the hard caps, and tries them this often for up to a minute.
const RETRY_AFTER: Duration = Duration::from_millis(100);
const RETRIES: u32 = 600;

/// What a request's choices share.
#[derive(Default)]
pub struct SiblingChoices {
    /// Those that found no room go in one at a time, each when the one before has its first token.
    turn: Mutex<()>,
    /// The router can abort only those that it holds.
    is_aborted: AtomicBool,
    /// Holds off the end of a drain, since between two choices the router may have nothing left.
    _hold: Option<watch::Receiver<()>>,
}

impl SiblingChoices {
    pub fn holding(hold: Option<watch::Receiver<()>>) -> Arc<Self> {
        Arc::new(Self { _hold: hold, ..Self::default() })
    }
}

pub struct RouterSubmission {
    router: RouterHandle,
    siblings: Arc<SiblingChoices>,
    waiting: Option<Submission>,
    /// Dropping it is what stops the ranks.
    handle: Option<RequestHandle>,
    pub repeated_tokens: u32,
}

impl RouterSubmission {
    pub fn new(router: RouterHandle, siblings: Arc<SiblingChoices>, submission: Submission) -> Self {
        Self { router, siblings, waiting: Some(submission), handle: None, repeated_tokens: 0 }
    }

    pub async fn submit(&mut self) -> Result<(), Error> {
        let Some(submission) = &self.waiting else { return Ok(()) };
        if self.siblings.is_aborted.load(Ordering::Relaxed) {
            return Err(Failure::Aborted.into());
        }
        let mut handle = self.router.submit(submission.clone());
        match handle.next().await {
            Update::Admitted { repeated_tokens } => {
                (self.waiting, self.handle, self.repeated_tokens) = (None, Some(handle), repeated_tokens)
            }
            Update::Refused(refusal) => return Err(refusal.into()),
            Update::Failed(failure) => return Err(self.fail(failure)),
            Update::Output(_) => unreachable!("a request is admitted before it has output"),
        }
        Ok(())
    }

    pub fn follow_if_waiting(&mut self) {
        self.waiting.iter_mut().for_each(|submission| submission.follows = true);
    }

    /// `None` once it has been cancelled.
    pub async fn next(&mut self) -> Option<Result<Output, Error>> {
        let siblings = Arc::clone(&self.siblings);
        let _turn = if self.waiting.is_some() { Some(siblings.turn.lock().await) } else { None };
        for retries_left in (0..RETRIES).rev() {
            match self.submit().await {
                Ok(()) => break,
                Err(Error { kind: Kind::Overloaded { .. }, .. }) if retries_left > 0 => {
                    tokio::time::sleep(RETRY_AFTER).await
                }
                // The request was admitted, so this is a failure and no refusal.
                Err(Error { kind: Kind::Overloaded { retry_after }, message, .. }) => {
                    let message = format!("one of this request's choices found no room for a minute: {message}");
                    return Some(Err(Error::new(Kind::Unavailable { retry_after }, "unavailable", message)));
                }
                Err(error) => return Some(Err(error)),
            }
        }
        Some(match self.handle.as_mut()?.next().await {
            Update::Output(output) => Ok(output),
            Update::Failed(failure) => Err(self.fail(failure)),
            Update::Admitted { .. } | Update::Refused(_) => unreachable!("a request is admitted or refused once"),
        })
    }

    pub fn cancel(&mut self) {
        self.waiting = None;
        self.handle = None;
    }

    fn fail(&self, failure: Failure) -> Error {
        self.siblings.is_aborted.fetch_or(failure == Failure::Aborted, Ordering::Relaxed);
        failure.into()
    }
}
