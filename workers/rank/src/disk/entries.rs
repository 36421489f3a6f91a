//! The disk cache's files. There is one for each page, with a slot for each KV head: a checksum, and then its bytes.
//!
//! A rank reads and writes only its own heads' slots, so groups share files whatever their `tp`. Nothing is locked or
//! synced. The checksum covers the slot's whole name, so a torn, moved or foreign file is only a miss.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bulkhead_core::protocol::DiskKey;
use xxhash_rust::xxh3::Xxh3;

const FORMAT_VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 16;

/// A page, or one page of the state checkpoint after it.
#[derive(Clone, Copy)]
pub struct Entry {
    pub key: DiskKey,
    pub state_page: Option<usize>,
}

pub struct Entries {
    /// All of this user's entries, of any model.
    pub root: PathBuf,
    /// Of the weights and the arithmetic.
    identity: String,
    heads: Range<u32>,
    bytes: Range<u32>,
}

impl Entries {
    pub fn new(folder: &Path, identity: String, heads: Range<u32>, bytes: Range<u32>) -> Self {
        let root = folder.join(format!("bulkhead-{}-v{FORMAT_VERSION}", bulkhead_platform::user_id()));
        Self { root, identity, heads, bytes }
    }

    /// KV gives its prompt away, so the folder must be this user's alone.
    pub fn make_root(&self) -> io::Result<()> {
        make_private(&self.root)?;
        let about = fs::symlink_metadata(&self.root)?;
        let is_private = about.is_dir() && about.uid() == bulkhead_platform::user_id() && about.mode() & 0o077 == 0;
        if is_private { Ok(()) } else { Err(io::Error::other("it is not a private folder of this user")) }
    }

    fn name(&self, Entry { key, state_page }: Entry) -> String {
        let key = u128::from_be_bytes(key.0);
        let state = state_page.map(|page| format!("-state{page}")).unwrap_or_default();
        format!("{}/{:02x}/{key:032x}-{}-{}{state}", self.identity, key >> 120, self.bytes.start, self.bytes.end)
    }

    /// A link is not followed, and a pipe does not block.
    fn open(&self, name: &str, options: &mut OpenOptions) -> io::Result<File> {
        options.read(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(self.root.join(name))
    }

    fn offset(&self, head: u32) -> u64 {
        u64::from(head) * (CHECKSUM_BYTES + self.bytes.len()) as u64
    }

    pub fn exists(&self, entry: Entry) -> bool {
        self.root.join(self.name(entry)).exists()
    }

    /// Head after head. A file that is damaged is deleted, so that it is written afresh.
    pub fn read(&self, entry: Entry) -> Option<Vec<u8>> {
        let name = self.name(entry);
        let file = self.open(&name, &mut OpenOptions::new()).ok()?;
        let mut data = vec![0; self.heads.len() * self.bytes.len()];
        for (head, own) in self.heads.clone().zip(data.chunks_mut(self.bytes.len())) {
            let mut stored = [0; CHECKSUM_BYTES];
            file.read_exact_at(&mut stored, self.offset(head)).ok().filter(|()| stored != [0; _])?;
            let is_whole = file.read_exact_at(own, self.offset(head) + CHECKSUM_BYTES as u64).is_ok();
            if !is_whole || stored != checksum(&name, head, own) {
                let _ = fs::remove_file(self.root.join(name));
                return None;
            }
        }
        Some(data)
    }

    /// It returns the bytes that were not there already.
    pub fn write(&self, entry: Entry, data: &[u8]) -> io::Result<u64> {
        let name = self.name(entry);
        let create = || self.open(&name, OpenOptions::new().write(true).create(true));
        let file = create().or_else(|_| {
            let path = self.root.join(&name);
            let _ = fs::remove_file(&path);
            self.make_root().and_then(|()| make_private(path.parent().expect("a name has folders")))?;
            create()
        })?;
        let mut written = 0;
        for (head, own) in self.heads.clone().zip(data.chunks(self.bytes.len())) {
            let (wanted, mut stored) = (checksum(&name, head, own), [0; CHECKSUM_BYTES]);
            if file.read_exact_at(&mut stored, self.offset(head)).is_err() || stored != wanted {
                // The checksum comes last, so that a reader takes half a slot for none.
                file.write_all_at(own, self.offset(head) + CHECKSUM_BYTES as u64)?;
                file.write_all_at(&wanted, self.offset(head))?;
                written += own.len() as u64;
            }
        }
        Ok(written)
    }

    pub fn mark_used(&self, entry: Entry, when: SystemTime) {
        let _ = self.open(&self.name(entry), &mut OpenOptions::new()).and_then(|file| file.set_modified(when));
    }

    pub fn clear(&self) {
        // Other ranks are deleting the same files.
        let _ = fs::remove_dir_all(self.root.join(&self.identity));
    }
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn checksum(name: &str, head: u32, data: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = Xxh3::with_seed(head.into());
    hasher.update(name.as_bytes());
    hasher.update(data);
    hasher.digest128().to_le_bytes()
}
