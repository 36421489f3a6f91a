//! The router's end of one request's updates.

use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_core::Tag;
use bulkhead_core::router::Update;
use bulkhead_telemetry::trace::Span;
use tokio::sync::mpsc;

/// A stream is paused when its client is this many updates behind, and goes on when it has caught up.
const PAUSE_AT: usize = 256;

#[derive(Default)]
pub struct Backlog {
    pub updates: usize,
    pub paused: bool,
}

#[derive(Clone, Default)]
pub struct SharedBacklog(Arc<Mutex<Backlog>>);

impl SharedBacklog {
    pub fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

pub struct Client {
    pub tag: Tag,
    /// From a loss until the next output.
    pub recovery: Option<Span>,
    pub updates: mpsc::UnboundedSender<Update>,
    pub backlog: SharedBacklog,
}

impl Client {
    /// Returns whether the stream should now be paused.
    pub fn send(&mut self, update: Update) -> bool {
        self.recovery = None;
        let mut backlog = self.backlog.lock();
        backlog.updates += 1;
        let _ = self.updates.send(update);
        backlog.updates >= PAUSE_AT && !std::mem::replace(&mut backlog.paused, true)
    }
}
