//! Puts a run folder back when a cleaner of `/tmp` has taken it, or some of its files.
//!
//! It holds each file open, which keeps its contents. Each listener binds its own socket again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use bulkhead_proto::transport::REPAIR_INTERVAL;

use crate::run_dir::RunDir;
use bulkhead_config::folders::{DRAFT, run_root, write_private};

pub(super) struct RunDirRepair {
    run_dir: RunDir,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    files: BTreeMap<PathBuf, File>,
    /// On a folder that it has made anew.
    _lock: Option<File>,
}

impl RunDirRepair {
    pub fn new(run_dir: RunDir) -> Self {
        Self { run_dir, held: Mutex::default() }
    }

    pub async fn keep_tending(&self) -> Infallible {
        loop {
            tokio::time::sleep(REPAIR_INTERVAL).await;
            self.tend();
        }
    }

    /// If it fails, it does better the next time.
    pub fn tend(&self) {
        let _ = self.try_to_tend(&mut self.held.lock().unwrap_or_else(PoisonError::into_inner));
    }

    fn try_to_tend(&self, held: &mut Held) -> anyhow::Result<()> {
        let new_lock =
            if self.run_dir.is_claimed() { None } else { Some(run_root().and_then(|_| self.run_dir.open())?) };
        // A file that is swept on purpose is emptied first.
        held.files.retain(|_, file| file.metadata().is_ok_and(|it| it.len() > 0));
        let missing = Vec::from_iter(held.files.iter().filter(|(path, _)| !path.exists()));
        for (path, mut file) in missing.iter().copied() {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
            write_private(path, bytes)?;
        }
        if !missing.is_empty() {
            tracing::warn!("something deleted files of {}, and they have been put back", self.run_dir.0.display());
        }
        // Last, since commands take the lock as a sign that the rest is there.
        held._lock = new_lock.filter(|lock| lock.try_lock().is_ok()).or(held._lock.take());
        for entry in
            fs::read_dir(&self.run_dir.0)?.flatten().filter(|it| it.file_type().is_ok_and(|kind| kind.is_file()))
        {
            if entry.path().extension().is_none_or(|extension| extension != DRAFT) {
                held.files.insert(entry.path(), File::open(entry.path())?);
            }
        }
        Ok(())
    }
}
