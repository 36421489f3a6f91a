//! Tells whether a folder's weights are still the ones that were checked, and what they are in full.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::bail;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

const RELOAD: &str = "`clusterctl restart --rolling` loads it as it is now";

/// Each file of weights, with its size and when it was written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamps(BTreeMap<PathBuf, (u64, SystemTime)>);

impl Stamps {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        let stamp = |path: PathBuf| path.metadata().and_then(|file| Ok((path, (file.len(), file.modified()?)))).ok();
        Ok(Self(
            paths.filter(|path| path.extension().is_some_and(|it| it == "safetensors")).filter_map(stamp).collect(),
        ))
    }

    pub fn check_unchanged(&self, folder: &Path) -> anyhow::Result<()> {
        let present = Self::of(folder)?;
        match self.0.iter().find(|(path, stamp)| present.0.get(*path) != Some(stamp)) {
            Some((path, _)) => {
                let path = path.display();
                bail!("{path} has changed since the cluster was launched, and may give other bits; {RELOAD}")
            }
            None => Ok(()),
        }
    }

    /// Of every byte. Each file's is noted in the folder `notes`, so it is read again only when it has changed.
    pub fn full_digest(&self, notes: &Path) -> io::Result<u128> {
        let paths = Vec::from_iter(self.0.keys());
        let each = paths.len().div_ceil(std::thread::available_parallelism()?.get()).max(1);
        let read = |own: &[&PathBuf]| own.iter().map(|path| noted_digest(path, notes)).collect::<io::Result<Vec<_>>>();
        let digests = std::thread::scope(|scope| {
            let readers = Vec::from_iter(paths.chunks(each).map(|own| scope.spawn(move || read(own))));
            readers.into_iter().map(|reader| reader.join().expect("it does not panic")).collect::<io::Result<Vec<_>>>()
        })?;
        Ok(xxh3_128(digests.concat().as_flattened()))
    }
}

fn noted_digest(path: &Path, notes: &Path) -> io::Result<[u8; 16]> {
    let file = File::open(path)?;
    let about = file.metadata()?;
    // Unlike the time of writing, a file's `ctime` cannot be set back.
    let identity = (path, about.ino(), about.len(), about.ctime(), about.ctime_nsec());
    let note = notes.join(format!("{:032x}", xxh3_128(format!("{identity:?}").as_bytes())));
    let known = std::fs::read(&note).ok().and_then(|bytes| <[u8; 16]>::try_from(bytes).ok());
    let digest = known.map_or_else(|| digest_of(file), Ok)?;
    let _ = std::fs::create_dir_all(notes).and_then(|()| std::fs::write(note, digest));
    Ok(digest)
}

fn digest_of(file: File) -> io::Result<[u8; 16]> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(1 << 20, file), Xxh3::new());
    while let block @ [_, ..] = reader.fill_buf()? {
        let length = block.len();
        hasher.update(block);
        reader.consume(length);
    }
    Ok(hasher.digest128().to_le_bytes())
}
