//! A socket in the run folder, which is bound again if its file is deleted.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior};

pub const REPAIR_INTERVAL: Duration = Duration::from_secs(1);

static HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// This process serves no more, so its sockets' files may go.
pub fn leave() {
    HAS_LEFT.store(true, Ordering::Relaxed);
}

pub(super) struct Bound<T> {
    socket: T,
    path: PathBuf,
    bind: fn(&Path) -> io::Result<T>,
    /// That of its file, until another process has taken the name over.
    inode: Option<u64>,
    looks: Interval,
}

impl<T> Bound<T> {
    /// In place of any earlier process's.
    pub fn new(path: PathBuf, bind: fn(&Path) -> io::Result<T>) -> io::Result<Self> {
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let mut looks = tokio::time::interval(REPAIR_INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self { socket: bind(&path)?, inode: Some(path.metadata()?.ino()), path, bind, looks })
    }

    /// `wait` is begun again after each look at the file.
    pub async fn wait<U>(&mut self, wait: impl Fn(&T, &mut std::task::Context) -> std::task::Poll<U>) -> U {
        loop {
            tokio::select! {
                outcome = std::future::poll_fn(|context| wait(&self.socket, context)) => return outcome,
                _ = self.looks.tick(), if self.inode.is_some() => self.look(),
            }
        }
    }

    pub fn socket(&self) -> &T {
        &self.socket
    }

    fn look(&mut self) {
        match self.path.metadata() {
            _ if HAS_LEFT.load(Ordering::Relaxed) => self.inode = None,
            Ok(file) => _ = self.inode.take_if(|own| *own != file.ino()),
            // It fails until the folder is back.
            Err(_) => {
                if let Ok(socket) = (self.bind)(&self.path) {
                    self.socket = socket;
                    self.inode = self.path.metadata().map(|file| file.ino()).ok().or(self.inode);
                }
            }
        }
    }
}
