//! The environment of a process that uses the cards: where its libraries are, and how NCCL reaches its peers.

use std::collections::BTreeMap;
use std::io;
use std::net::{ToSocketAddrs, UdpSocket};
use std::path::PathBuf;
use std::process::Command;

use bulkhead_cuda::set_default;
use serde::{Deserialize, Serialize};

use bulkhead_config::Config;
use bulkhead_config::folders;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CudaEnvironment {
    /// The major version of CUDA that the driver is for.
    driver_major: i32,
    /// A node's own environment goes before these.
    defaults: BTreeMap<String, String>,
}

impl CudaEnvironment {
    pub fn new(config: &Config, node: &str, driver_major: i32) -> Self {
        let mut defaults = config.flags.nccl_environment.clone();
        // Left to itself, NCCL listens on the first interface that it finds, which may be public or lead nowhere.
        if let Some(interface) = interface_to_peers(config, node) {
            defaults.entry("NCCL_SOCKET_IFNAME".into()).or_insert(format!("={interface}"));
        }
        Self { driver_major, defaults }
    }

    pub fn apply(&self, command: &mut Command) -> io::Result<()> {
        self.defaults.iter().for_each(|(name, value)| set_default(command, name, value));
        let links = folders::run_root().map_err(io::Error::other)?.join(".lib");
        bulkhead_cuda::prepare_environment(command, &links, self.driver_major)
    }

    pub fn child_command(&self, subcommand: &str) -> io::Result<Command> {
        let mut command = bulkhead_platform::child_command(Vec::new())?;
        self.apply(command.arg(subcommand)).map(|()| command)
    }
}

/// For compiled kernels and what tuning finds. Without a home, it lasts at least as long as the machine is up.
pub fn cache_folder() -> anyhow::Result<PathBuf> {
    let own = folders::user_folder("XDG_CACHE_HOME", ".cache").map(|folder| folder.join("bulkhead"));
    let can_write = |folder: PathBuf| std::fs::create_dir_all(&folder).is_ok() && tempfile::tempfile_in(folder).is_ok();
    let is_writable = |folder: &PathBuf| ["kernels", "tuning"].into_iter().all(|name| can_write(folder.join(name)));
    own.filter(is_writable).map_or_else(|| Ok(folders::run_root()?.join(".cache")), Ok)
}

/// The one by which this node reaches another, or else its own address.
fn interface_to_peers(config: &Config, node: &str) -> Option<String> {
    let peer = config.nodes.iter().min_by_key(|other| other.name == node)?;
    let target = peer.address.as_deref().unwrap_or("127.0.0.1:1").to_socket_addrs().ok()?.next()?;
    // Connecting a datagram socket only looks up the route. It sends nothing.
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    let own = socket.connect(target).and_then(|()| socket.local_addr()).ok()?.ip();
    if_addrs::get_if_addrs().ok()?.into_iter().find(|interface| interface.ip() == own).map(|interface| interface.name)
}
