//! A card's kernels. Each is compiled when it is first asked for, and cached on disk.

pub mod arguments;
mod copy;
mod declare;
mod source;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use bulkhead_ops::Halt;
pub use copy::QUAD_BYTES;
pub use declare::{Arguments, Quad};
pub use source::{ADA, File, HOPPER, Unit, digest as source_digest, scales_blocks};
use xxhash_rust::xxh3::{Xxh3DefaultBuilder, xxh3_64};

use crate::Result;
use crate::driver::{Card, Device, Function, Launch, Module, nvrtc_for};

#[derive(Clone)]
pub struct Kernels {
    pub(crate) device: Device,
    pub card: Card,
    pub nvrtc: (i32, i32),
    cache: PathBuf,
    loaded: Arc<Mutex<HashMap<Unit, Loaded, Xxh3DefaultBuilder>>>,
}

struct Loaded {
    module: Module,
    functions: Vec<(&'static str, Function)>,
}

impl Kernels {
    /// `cache` is a folder. If it cannot be written, it is done without.
    pub fn open(ordinal: usize, cache: &Path) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let card = device.card()?;
        Ok(Self {
            nvrtc: nvrtc_for(card.architecture)?,
            device,
            card,
            cache: cache.join("kernels"),
            loaded: Arc::default(),
        })
    }

    pub(crate) fn launch<A: Arguments>(&self, unit: &Unit, grid: [usize; 3], arguments: A) -> Result<Launch> {
        Ok(self.function::<A>(unit)?.launch(grid, arguments))
    }

    pub(crate) fn function<A: Arguments>(&self, unit: &Unit) -> Result<Function> {
        let mut all = self.loaded.lock().expect("a panic ends the process");
        let loaded = match all.get_mut(unit) {
            Some(loaded) => loaded,
            None => {
                let module = Module::load(self.device, &self.machine_code(unit)?)?;
                all.entry(unit.clone()).or_insert(Loaded { module, functions: Vec::new() })
            }
        };
        if let Some((_, function)) = loaded.functions.iter().find(|(name, _)| *name == A::KERNEL) {
            return Ok(*function);
        }
        let function = loaded.module.function(A::KERNEL, unit.shared_bytes)?;
        loaded.functions.push((A::KERNEL, function));
        Ok(function)
    }

    /// Fills the cache on every core, and calls `progress` after each. One that fails is left to fail where it is used.
    pub(crate) fn compile_ahead(&self, units: &[Unit], progress: &(dyn Fn() + Sync)) {
        const MOST_THREADS: usize = 16;
        let next = AtomicUsize::new(0);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 0..cores.min(MOST_THREADS) {
                scope.spawn(|| {
                    while let Some(unit) = units.get(next.fetch_add(1, Ordering::Relaxed)) {
                        let _ = self.machine_code(unit);
                        progress();
                    }
                });
            }
        });
    }

    /// A file ends in its checksum, so one that is torn is compiled again.
    fn machine_code(&self, unit: &Unit) -> Result<Vec<u8>> {
        let key = format!("{:?} {:?} {}", self.nvrtc, source::options(self.card.architecture), unit.source());
        let path = self.cache.join(format!("{:016x}.cubin", xxh3_64(key.as_bytes())));
        if let Ok(file) = fs::read(&path)
            && let Some((cubin, checksum)) = file.split_last_chunk()
            && xxh3_64(cubin).to_le_bytes() == *checksum
        {
            return Ok(cubin.to_vec());
        }
        let (cubin, _) =
            unit.compile(self.card.architecture).map_err(|halt| Halt::Device(format!("{unit}: {halt}")))?;
        let _ = replace_file(&path, &[&cubin[..], &xxh3_64(&cubin).to_le_bytes()].concat());
        Ok(cubin)
    }
}

/// Readers see the old file or the new one, whole.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    io::Write::write_all(&mut draft, bytes)?;
    Ok(draft.persist(path).map(drop)?)
}
