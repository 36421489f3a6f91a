//! A running cluster's folder: its lock, its plan and its internal sockets. Only its user can enter it.

use std::fs::{self, File, TryLockError};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bulkhead_proto::transport::{self, Credentials, Home, REPAIR_INTERVAL};

use bulkhead_config::Router;
use bulkhead_config::folders::{RUN_DIR_VARIABLE, create_private, run_root, write_private};
use bulkhead_planner::plan::Plan;

/// The shortest limit on a socket's path among Unixes, less the longest socket name.
const MAX_PATH_BYTES: usize = 103 - "/station-4294967295.sock".len();

#[derive(Clone)]
pub struct RunDir(pub PathBuf);

/// While it lives, no other cluster of this name can start. The kernel releases it however its holder ends.
pub struct Claim {
    folder: PathBuf,
    _lock: File,
    /// Unlike the folder, it cannot be deleted.
    _beacon: Option<UnixDatagram>,
}

impl RunDir {
    pub fn of(cluster: &str) -> anyhow::Result<Self> {
        let folder = run_root()?.join(cluster);
        ensure!(
            folder.as_os_str().len() <= MAX_PATH_BYTES,
            "{} is too long for sockets; shorten {RUN_DIR_VARIABLE}",
            folder.display()
        );
        Ok(Self(folder))
    }

    /// The folder itself is what is locked.
    pub fn open(&self) -> anyhow::Result<File> {
        create_private(&self.0)?;
        Ok(File::open(&self.0)?)
    }

    /// If the folder of a running cluster has just been deleted, it is about to be put back.
    pub fn wait_for_repair(&self) {
        let has = |name| self.0.join(name).exists();
        if (!self.is_claimed() || has("plan.json") && !has("node.sock")) && bulkhead_platform::has_beacon(&self.0) {
            std::thread::sleep(REPAIR_INTERVAL.mul_f64(2.5));
        }
    }

    pub fn claim(&self) -> anyhow::Result<Claim> {
        self.wait_for_repair();
        let lock = self.open()?;
        match lock.try_lock() {
            Ok(()) => {
                // A launcher that was killed has left its files.
                empty(&self.0);
                Ok(Claim { folder: self.0.clone(), _lock: lock, _beacon: bulkhead_platform::beacon(&self.0) })
            }
            Err(TryLockError::WouldBlock) => bail!(
                "a cluster named {:?} is running already; stop it with `clusterctl down`, or give this one another name",
                self.0.file_name().unwrap_or_default()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", self.0.display())),
        }
    }

    pub fn is_claimed(&self) -> bool {
        File::open(&self.0).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Makes this process the first of a node, whose others then [`Self::move_in`].
    pub fn found(&self, gate: Option<String>, credentials: Option<Credentials>) -> anyhow::Result<()> {
        write_private(&self.0.join("home.json"), &serde_json::to_string(&(gate, credentials))?)?;
        self.move_in()
    }

    pub fn move_in(&self) -> anyhow::Result<()> {
        let (gate, credentials) = self.read("home.json")?;
        transport::settle(Home { folder: self.0.clone(), gate, credentials });
        Ok(())
    }

    pub fn credentials(&self) -> anyhow::Result<Option<Credentials>> {
        self.read::<(Option<String>, _)>("home.json").map(|(_, credentials)| credentials)
    }

    pub fn vocabulary(&self, model_key: u64) -> PathBuf {
        bulkhead_planner::model::copy_of(&self.0, model_key, "spellings.json")
    }

    pub fn catalog_file(agent: u32) -> String {
        format!("catalog-{agent}.json")
    }

    pub fn save_catalog(&self, agent: u32, plan: &Plan) -> anyhow::Result<()> {
        create_private(&run_root().map(|_| self.0.clone())?)?;
        write_private(&self.0.join(Self::catalog_file(agent)), serde_json::to_string(&plan.catalog())?)
    }

    pub fn secrets_file(agent: u32) -> String {
        format!("secrets-{agent}.json")
    }

    pub fn admin_key(&self) -> PathBuf {
        self.0.join("admin.key")
    }

    pub fn save_secrets(&self, agent: u32, router: &Router) -> anyhow::Result<()> {
        create_private(&run_root().map(|_| self.0.clone())?)?;
        write_private(&self.0.join(Self::secrets_file(agent)), router.secrets()?.to_text())?;
        router.admin_key_in_use().map_or(Ok(()), |key| write_private(&self.admin_key(), format!("{key}\n")))
    }

    pub fn save_plan(&self, text: &str) -> anyhow::Result<()> {
        write_private(&self.0.join("plan.json"), text)
    }

    pub fn plan(&self) -> anyhow::Result<Option<Plan>> {
        fs::read_to_string(self.0.join("plan.json")).ok().as_deref().map(Plan::parse).transpose()
    }

    pub fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> anyhow::Result<T> {
        Ok(serde_json::from_value(bulkhead_models::read_json(&self.0.join(name))?)?)
    }

    /// Removes the files of a group or an agent that is gone. Their names have its id before a `-` or after one.
    pub fn sweep(&self, is_gone: impl Fn(&str, &str) -> bool) {
        for path in fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if path.file_stem().and_then(|stem| stem.to_str()?.split_once('-')).is_some_and(|(a, b)| is_gone(a, b)) {
                delete(&path);
            }
        }
    }
}

impl Drop for Claim {
    /// The folder itself stays: another launcher may have opened it, and be about to lock it.
    fn drop(&mut self) {
        empty(&self.folder);
    }
}

/// It is emptied first, so that it is not put back.
pub(crate) fn delete(path: &Path) {
    let _ = File::options().write(true).truncate(true).open(path);
    let _ = fs::remove_file(path);
}

fn empty(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let _ = fs::remove_file(entry.path());
    }
}
