//! This binary, and where a node keeps the copies that it is sent.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};

/// The folder of [`installed`], as a shell says it.
pub const FOLDER_IN_SHELL: &str = r#""${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/bin""#;

pub fn open() -> anyhow::Result<File> {
    bulkhead_platform::own_executable().and_then(File::open).context("cannot read this binary")
}

/// Its SHA-256.
pub fn digest() -> anyhow::Result<&'static str> {
    static DIGEST: OnceLock<String> = OnceLock::new();
    if let Some(digest) = DIGEST.get() {
        return Ok(digest);
    }
    let mut file = open()?;
    let mut hasher = Sha256::new();
    let mut block = vec![0; 1 << 20];
    while let length @ 1.. = file.read(&mut block)? {
        hasher.update(&block[..length]);
    }
    Ok(DIGEST.get_or_init(|| hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()))
}

/// A digest goes into paths and into a shell's script.
pub fn check_digest(digest: &str) -> anyhow::Result<()> {
    ensure!(digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()), "{digest:?} is not a SHA-256");
    Ok(())
}

pub fn installed(digest: &str) -> anyhow::Result<PathBuf> {
    check_digest(digest)?;
    let caches =
        bulkhead_config::folders::user_folder("XDG_CACHE_HOME", ".cache").context("there is no home folder")?;
    Ok(caches.join("bulkhead/bin").join(digest))
}

pub fn install_here() -> anyhow::Result<()> {
    let path = installed(digest()?)?;
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_extension(std::process::id().to_string());
    bulkhead_config::folders::create_private(path.parent().expect("it is in a folder"))?;
    let copied = bulkhead_platform::own_executable().and_then(|own| fs::copy(own, &draft));
    copied.and_then(|_| fs::rename(&draft, &path)).with_context(|| format!("cannot write {}", path.display()))
}
