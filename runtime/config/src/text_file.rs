//! Reads a text file that a person wrote, however their editor saved it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

const MAX_BYTES: u64 = 4 << 20;

/// UTF-8, or what its byte-order mark says. Any line endings come back as `\n`.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{} is over the limit of {} MiB", path.display(), MAX_BYTES >> 20);
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 that has no mark is its ASCII with zeros between.
    Ok(text.replace('\0', "").replace("\r\n", "\n").replace('\r', "\n"))
}
