//! Copies a hand-off's KV between the pages and its transfer buffers, in the order in which the copies were asked for.
//!
//! A card's copies wait for the card, so they run on a thread of their own. The group may give pages to someone else as
//! soon as it has sent the command that ends their use, so whatever comes after that command waits at a [`Fence`].

use std::sync::{Arc, Condvar, Mutex, mpsc};

use crate::pages::Pages;
use crate::status::RankStatus;

type Copy = Box<dyn FnOnce() + Send>;

pub struct Transfers {
    /// `None` where a copy is only a `memcpy`, and is made at once.
    queue: Option<mpsc::Sender<Copy>>,
    given: u64,
    done: Arc<Done>,
    status: Arc<RankStatus>,
}

#[derive(Default)]
struct Done {
    count: Mutex<u64>,
    changed: Condvar,
}

/// The end of every copy up to some point. The default has none before it.
#[derive(Clone, Default)]
pub struct Fence(Option<(Arc<Done>, u64)>);

impl Transfers {
    pub fn start(pages: &Pages, status: Arc<RankStatus>) -> std::io::Result<Self> {
        let mut transfers = Self { queue: None, given: 0, done: Arc::default(), status: Arc::clone(&status) };
        if matches!(pages, Pages::Cuda(_)) {
            let (queue, copies) = mpsc::channel::<Copy>();
            let done = Arc::clone(&transfers.done);
            std::thread::Builder::new().name("transfers".into()).spawn(move || {
                for copy in copies {
                    copy();
                    *done.count.lock().expect("nothing panics under this lock") += 1;
                    done.changed.notify_all();
                    status.progress.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                    status.job_done();
                }
            })?;
            transfers.queue = Some(queue);
        }
        Ok(transfers)
    }

    pub fn run(&mut self, copy: impl FnOnce() + Send + 'static) {
        let Some(queue) = &self.queue else { return copy() };
        self.given += 1;
        self.status.job_given();
        let _ = queue.send(Box::new(copy));
    }

    pub fn fence(&self) -> Fence {
        Fence(self.queue.as_ref().map(|_| (Arc::clone(&self.done), self.given)))
    }
}

impl Fence {
    pub fn wait(&self) {
        if let Some((done, wanted)) = &self.0 {
            drop(
                done.changed
                    .wait_while(done.count.lock().expect("nothing panics under this lock"), |count| *count < *wanted),
            );
        }
    }
}
