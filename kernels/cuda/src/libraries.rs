//! Finds NVIDIA's libraries where people have them, and sets up a process's environment for them.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
const SYSTEM: [&str; 4] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"];
/// The versions of CUDA whose libraries are known to work, newest first.
const CUDA_MAJORS: [i32; 2] = [13, 12];

/// These hold whatever the operator's environment says.
const REQUIRED: [(&str, Option<&str>); 4] = [
    // Otherwise capturing a collective waits for its peers, and a capture cannot be aborted.
    ("NCCL_GRAPH_REGISTER", Some("0")),
    // Otherwise the first collective of each size connects to its peers, also inside a capture.
    ("NCCL_RUNTIME_CONNECT", Some("0")),
    // It would make a dead peer hold a thread for good.
    ("NCCL_COMM_BLOCKING", None),
    // It would give every communicator the same address.
    ("NCCL_COMM_ID", None),
];

/// Lets a child load libraries that suit a driver for this major version of CUDA. `links` is a private folder.
///
/// cudarc tries each name in every folder before it tries the next name, and its first has no version. So the chosen
/// libraries are linked under that name, in a folder that is searched first.
pub fn prepare_environment(command: &mut Command, links: &Path, driver_major: i32) -> io::Result<()> {
    let given: Vec<_> = env::var_os(SEARCH_PATH).iter().flat_map(env::split_paths).collect();
    let majors: Vec<_> = CUDA_MAJORS.into_iter().filter(|major| *major <= driver_major).collect();
    let folders = [given.clone(), installations(&majors)].concat();
    let find = |stem: &str, versions: &[i32]| {
        let mut files =
            folders.iter().flat_map(|folder| versions.iter().map(move |it| folder.join(format!("{stem}.so.{it}"))));
        files.find(|file| file.exists()).map(std::path::absolute).transpose()
    };
    let mut first = Vec::new();
    let mut last = Vec::new();
    for (stem, versions) in [("libnvrtc", &majors[..]), ("libcublasLt", &majors), ("libnccl", &[2])] {
        if let Some(library) = find(stem, versions)? {
            first.push(link(links, &library, &format!("{stem}.so"))?);
            // NVRTC loads its built-ins, whose name has their version, from beside itself.
            last.push(library.with_file_name(""));
        }
    }
    command.env(SEARCH_PATH, env::join_paths([first, given, last].concat()).map_err(io::Error::other)?);
    for (name, value) in REQUIRED {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // With the default of 8, streams share hardware queues, and a hand-off could wait behind a stuck collective.
    set_default(command, "CUDA_DEVICE_MAX_CONNECTIONS", "32");
    Ok(())
}

/// Sets a variable, unless the child would have it already.
pub fn set_default(command: &mut Command, name: &str, value: impl AsRef<OsStr>) {
    if env::var_os(name).is_none() && command.get_envs().all(|(known, _)| known != name) {
        command.env(name, value);
    }
}

/// Returns the link's folder, which is named after its target so that clusters with different libraries can share
/// `links`.
fn link(links: &Path, library: &Path, name: &str) -> io::Result<PathBuf> {
    let folder = links.join(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(library.as_os_str().as_bytes())));
    std::fs::create_dir_all(&folder)?;
    match std::os::unix::fs::symlink(library, folder.join(name)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(folder),
    }
}

/// The active Python environment's wheels, then the toolkits, then the system's packages.
fn installations(majors: &[i32]) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for environment in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os) {
        let lib = Path::new(&environment).join("lib");
        for python in std::fs::read_dir(&lib).into_iter().flatten().flatten() {
            let wheels = python.path().join("site-packages/nvidia");
            folders.extend(["cu13", "cuda_nvrtc", "cublas", "nccl"].map(|package| wheels.join(package).join("lib")));
        }
        folders.push(lib);
    }
    // NCCL's name does not say which CUDA it is for, so a toolkit that does say comes first.
    let versioned = majors.iter().map(|major| PathBuf::from(format!("/usr/local/cuda-{major}")));
    let toolkits =
        env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(versioned).chain(["/usr/local/cuda".into()]);
    folders.extend(toolkits.map(|toolkit| toolkit.join("lib64")));
    folders.extend(SYSTEM.map(PathBuf::from));
    folders
}
