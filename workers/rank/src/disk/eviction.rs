//! Keeps the disk cache within its size. Ranks that share it do not talk: each looks at the whole folder now and then.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A group looks again when it has written one part in this many of the size.
const LOOKS: u64 = 32;
/// What is left free at each look is enough for this many groups.
const GROUPS: u64 = 4;

pub struct Eviction {
    bytes: u64,
    look_after_bytes: u64,
    /// Since the last look.
    written: u64,
}

impl Eviction {
    /// The first write is followed by a look.
    pub fn new(bytes: u64, ranks: usize) -> Self {
        let look_after_bytes = bytes / LOOKS / ranks as u64;
        Self { bytes, look_after_bytes, written: look_after_bytes }
    }

    pub fn note_written(&mut self, bytes: u64, root: &Path) {
        self.written += bytes;
        if self.written < self.look_after_bytes {
            return;
        }
        self.written = 0;
        let mut files = Vec::new();
        list(root, &mut files);
        files.sort_unstable();
        let mut kept = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            if kept > self.bytes - self.bytes / LOOKS * GROUPS {
                let _ = fs::remove_file(path);
            }
        }
    }
}

fn list(folder: &Path, files: &mut Vec<(SystemTime, u64, PathBuf)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(about) if about.is_dir() => {
                let before = files.len();
                list(&entry.path(), files);
                // Each version of the weights has folders of its own.
                if files.len() == before {
                    let _ = fs::remove_dir(entry.path());
                }
            }
            Ok(about) => files.push((about.modified().unwrap_or(SystemTime::UNIX_EPOCH), about.len(), entry.path())),
            Err(_) => {}
        }
    }
}
