//! A thread that makes copies between the pages and a slower tier, one after another, so that no step waits for one.

use std::sync::{Arc, mpsc};

use crate::status::RankStatus;

#[derive(Clone)]
pub struct Copier {
    jobs: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    status: Arc<RankStatus>,
}

impl Copier {
    pub fn start(name: &str, status: Arc<RankStatus>) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let copier = Self { jobs, status: Arc::clone(&status) };
        std::thread::Builder::new().name(name.into()).spawn(move || {
            for job in queue {
                job();
                status.job_done();
            }
        })?;
        Ok(copier)
    }

    pub fn give(&self, job: impl FnOnce() + Send + 'static) {
        self.status.job_given();
        let _ = self.jobs.send(Box::new(job));
    }

    /// Returns when every copy so far is over, so that none from an old epoch can touch a new one's pages.
    pub fn drain(&self) {
        let (done, is_over) = mpsc::channel();
        self.give(move || _ = done.send(()));
        let _ = is_over.recv();
    }
}
