//! Where a user's clusters keep their files, and how those are kept private.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// The extension of a file that is still being written.
pub const DRAFT: &str = "part";
pub const RUN_DIR_VARIABLE: &str = "BULKHEAD_RUN_DIR";

/// The folder of all this user's clusters.
///
/// Not under `TMPDIR`, which may differ between the service that runs a cluster and the shell that asks after it.
pub fn run_root() -> anyhow::Result<PathBuf> {
    let user = bulkhead_platform::user_id();
    let base = std::env::var_os(RUN_DIR_VARIABLE).filter(|base| !base.is_empty()).map_or("/tmp".into(), PathBuf::from);
    let root = std::path::absolute(base)?.join(format!("bulkhead-{user}"));
    create_private(&root)?;
    let metadata = fs::symlink_metadata(&root)?;
    let is_private = metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o077 == 0;
    ensure!(
        is_private,
        "{} is not a private folder of this user; remove it, or set {RUN_DIR_VARIABLE}",
        root.display()
    );
    Ok(root)
}

/// What is kept here must outlast a reboot, so it is not with the sockets, unless there is no home.
pub fn state_folder() -> PathBuf {
    user_folder("XDG_STATE_HOME", ".local/state")
        .unwrap_or_else(|| run_root().unwrap_or_default().join(".state"))
        .join("bulkhead")
}

pub fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    let given = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    given.or_else(|| Some(std::env::home_dir()?.join(under_home)))
}

/// Only its owner can read it, and nobody ever reads half of it.
pub fn write_private(path: &Path, text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let draft = path.with_extension(format!("{}.{DRAFT}", fastrand::u32(..)));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| file.write_all(text.as_ref())).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| _ = fs::remove_file(&draft)).with_context(|| format!("cannot write {}", path.display()))
}

pub fn create_private(folder: &Path) -> anyhow::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))
}

/// A path as a person writes it: relative to the file, or to their home.
pub fn resolve(base: &Path, path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// The full path, if there is anything there. Otherwise it may be a hub id.
pub fn folder_or_id(base: &Path, path: &str) -> String {
    Some(resolve(base, path)).filter(|folder| folder.exists()).map_or(path.into(), |it| it.display().to_string())
}
