//! A folder of safetensors files.
//!
//! Tensors are read with `pread`, not mapped: a rank then holds its share of the weights once, in packed form, and
//! a file that is cut short under it gives an error instead of a signal. Only those that are stored transposed or
//! interleaved are mapped, while they are loaded.

mod formats;
mod fused;
mod matrix;
mod packed;
mod tensor;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bulkhead_ops::Encoding;
use formats::Module;
pub use matrix::Matrix;
use matrix::Stored;
use packed::Packed;
use safetensors::tensor::{Dtype, Metadata};
use serde_json::Value;
pub use tensor::Tensor;
use tensor::WeightsFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use crate::architecture::{Kind, Spec};
use crate::config::read_json;
use crate::quantization::{HINT_TENSORS, Quantization};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DIGESTED_BYTES_PER_END: u64 = 512;
const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    packed: HashMap<String, Packed>,
    files: Vec<Arc<WeightsFile>>,
    digest: u64,
    /// The type of some matrix that is rounded to bf16.
    pub rounded_dtype: Option<Dtype>,
}

/// The files that an index names. Each is a plain name, so an index cannot point outside its folder.
pub fn shard_names(index: &Path) -> anyhow::Result<BTreeSet<String>> {
    let map: BTreeMap<String, String> = serde_json::from_value(read_json(index)?["weight_map"].take())
        .with_context(|| format!("{} has no valid weight_map", index.display()))?;
    for name in map.values() {
        let plain = Path::new(name).file_name().is_some_and(|file| file == name.as_str());
        ensure!(plain, "{} names {name:?}, which is not a file beside it", index.display());
    }
    Ok(map.into_values().collect())
}

impl Checkpoint {
    /// A tensor in one of the `subfolders` has that and a slash before its name.
    pub fn open<'a>(folder: &Path, subfolders: impl Iterator<Item = &'a str>, config: &Value) -> anyhow::Result<Self> {
        let names = if folder.join(WEIGHTS_FILE).exists() {
            BTreeSet::from([WEIGHTS_FILE.to_owned()])
        } else {
            let index = folder.join(INDEX_FILE);
            ensure!(index.exists(), "{} has neither {WEIGHTS_FILE} nor {INDEX_FILE}", folder.display());
            shard_names(&index)?
        };
        let mut tensors = BTreeMap::new();
        let mut files = Vec::new();
        let own = names.into_iter().map(|name| (String::new(), name));
        for (prefix, name) in own.chain(subfolders.map(|it| (format!("{it}/"), WEIGHTS_FILE.into()))) {
            let path = folder.join(&prefix).join(name);
            let (file, listed) = read_header(&path).with_context(|| format!("cannot use {}", path.display()))?;
            files.push(file);
            tensors.extend(listed.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        }
        let mut digest = Xxh3::new();
        digest.update(config.to_string().as_bytes());
        for (name, tensor) in &tensors {
            digest.update(format!("{name}{:?}", tensor.shape).as_bytes());
            let mut end = vec![0; tensor.bytes().min(DIGESTED_BYTES_PER_END) as usize];
            for offset in [0, tensor.bytes() - end.len() as u64] {
                tensor.read(offset, &mut end).with_context(|| format!("cannot read {name}"))?;
                digest.update(&end);
            }
        }
        Ok(Self { tensors, packed: HashMap::new(), files, digest: digest.digest(), rounded_dtype: None })
    }

    /// The same weights on every rank and in every run, with no file.
    pub fn random(specs: Vec<Spec>, config: &Value, quantization: &Quantization) -> Self {
        let digest = xxh3_64(format!("random {config}").as_bytes());
        let mut own =
            Self { tensors: BTreeMap::new(), packed: HashMap::new(), files: Vec::new(), digest, rounded_dtype: None };
        // A layer's experts are all quantized alike, and matching each one's name would take long.
        let mut known = HashMap::new();
        for Spec { name, shape, kind } in specs {
            let module = name.trim_end_matches(".weight");
            let first = module
                .split_once(".experts.")
                .and_then(|(layer, rest)| Some(format!("{layer}.experts.0.{}", rest.split_once('.')?.1)));
            let mut expect = |usual| {
                *known
                    .entry(first.clone().unwrap_or(module.into()))
                    .or_insert_with_key(|it| quantization.encoding(it, usual))
            };
            let (dtype, bound, encoding) = match kind {
                Kind::Indices { below } => (Dtype::I32, below, Encoding::Bf16),
                Kind::Matrix { usual, .. } => (Dtype::BF16, 0, expect(usual)),
                Kind::Table { is_looked_up: false, .. } => (Dtype::BF16, 0, expect(Some(Encoding::Bf16))),
                Kind::Rows { .. } if expect(None) == Encoding::Fp8 => (Dtype::BF16, 0, Encoding::Fp8),
                Kind::Table { .. } | Kind::Rows { .. } | Kind::Vector => (Dtype::BF16, 0, Encoding::Bf16),
                Kind::Computed => continue,
            };
            if encoding.is_packed() {
                own.packed.insert(name.clone(), Packed::random(&name, [shape[0], shape[1]], encoding));
            } else {
                own.tensors.insert(name.clone(), Tensor::random(&name, dtype, shape, bound));
            }
        }
        own
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// For what decides the results, and is in none of its files.
    pub fn add_to_digest(&mut self, bytes: &[u8]) {
        self.digest = xxh3_64_with_seed(bytes, self.digest);
    }

    pub fn rename(&mut self, rename: impl Fn(&str) -> String) {
        self.tensors = std::mem::take(&mut self.tensors).into_iter().map(|(name, it)| (rename(&name), it)).collect();
    }

    pub fn borrow_if_absent(&mut self, name: &str, other: &Self) {
        self.tensors.entry(name.into()).or_insert_with(|| other.tensor(name).clone());
    }

    pub fn split_experts(&mut self, interleaves_gates_and_ups: bool) -> anyhow::Result<()> {
        fused::split_experts(&mut self.tensors, interleaves_gates_and_ups)
    }

    /// Whether it has this tensor, in any format.
    pub fn has(&self, name: &str) -> bool {
        let module = name.trim_end_matches("weight");
        self.tensors.range(module.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(module))
    }

    /// Whether it has both, and they are not the same.
    pub fn differ(&self, names: [&str; 2]) -> anyhow::Result<bool> {
        const BLOCK_BYTES: u64 = 1 << 20;
        let [Some(first), Some(second)] = names.map(|name| self.tensors.get(name)) else { return Ok(false) };
        if (first.dtype, &first.shape) != (second.dtype, &second.shape) {
            return Ok(true);
        }
        let mut blocks = [Vec::new(), Vec::new()];
        for start in (0..first.bytes()).step_by(BLOCK_BYTES as usize) {
            for (tensor, block) in [first, second].into_iter().zip(&mut blocks) {
                block.resize(BLOCK_BYTES.min(first.bytes() - start) as usize, 0);
                tensor.read(start, block)?;
            }
            if blocks[0] != blocks[1] {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Checks that the tensors are exactly those `expected`, apart from any that are `ignorable`, and gives each packed
    /// one its scales.
    pub fn check(
        &mut self,
        expected: Vec<Spec>,
        ignorable: impl Fn(&str) -> bool,
        quantization: &Quantization,
    ) -> anyhow::Result<()> {
        let mut rest = std::mem::take(&mut self.tensors);
        for Spec { name, shape, kind } in expected.into_iter().filter(|spec| !matches!(spec.kind, Kind::Computed)) {
            if let Kind::Matrix { .. } | Kind::Table { is_looked_up: false, .. } | Kind::Rows { .. } = kind {
                let module = name.trim_end_matches(".weight");
                let mut module = Module { tensors: &mut rest, name: module, shape: [shape[0], shape[1]], quantization };
                let is_looked_up = matches!(kind, Kind::Rows { .. });
                if let Some(packed) = if is_looked_up { module.take_fp8_rows()? } else { module.take_packed()? } {
                    self.packed.insert(name, packed);
                    continue;
                }
            }
            let tensor = rest.remove(&name).with_context(|| format!("the tensor {name} is missing"))?;
            if let Kind::Indices { below } = kind {
                tensor.expect(&name, &[Dtype::I64, Dtype::I32], &shape)?;
                let is_inside = tensor.read_indices()?.iter().all(|index| (*index as usize) < below);
                ensure!(is_inside, "the tensor {name} has a number that is not from 0 to {}", below - 1);
            } else {
                tensor.expect(&name, &FLOATS, &shape)?;
            }
            if matches!(kind, Kind::Matrix { .. } | Kind::Table { .. } | Kind::Rows { .. })
                && tensor.dtype != Dtype::BF16
            {
                self.rounded_dtype = Some(tensor.dtype);
            }
            self.tensors.insert(name, tensor);
        }
        let unused = rest.keys().find(|name| !ignorable(name) && !HINT_TENSORS.iter().any(|end| name.ends_with(end)));
        unused.map_or(Ok(()), |name| anyhow::bail!("the tensor {name} has no place in what config.json describes"))
    }

    pub fn tensor(&self, name: &str) -> &Tensor {
        self.tensors.get(name).expect("only tensors that were checked are loaded")
    }

    pub fn matrix(&self, name: &str) -> Matrix<'_> {
        Matrix(self.packed.get(name).map_or_else(|| Stored::Floats(self.tensor(name)), Stored::Packed))
    }

    /// Those of its quantized matrices.
    pub fn encodings(&self) -> BTreeSet<Encoding> {
        self.packed.values().map(|packed| packed.encoding).collect()
    }

    /// Once the weights are loaded.
    pub fn unmap(&self) {
        self.files.iter().for_each(|file| file.unmap());
    }
}

type Listing = Vec<(String, Tensor)>;

pub fn read_tensors(path: &Path) -> anyhow::Result<BTreeMap<String, Tensor>> {
    let (_, listed) = read_header(path).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(listed.into_iter().collect())
}

fn read_header(path: &Path) -> anyhow::Result<(Arc<WeightsFile>, Listing)> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut prefix = [0; 8];
    ensure!(length >= 8, "it is cut off: it has only {length} bytes; download it again");
    file.read_exact_at(&mut prefix, 0)?;
    ensure!(&prefix != b"version ", "it is a Git LFS pointer, not the weights; run `git lfs pull`");
    let header_bytes = u64::from_le_bytes(prefix);
    ensure!(header_bytes <= MAX_HEADER_BYTES, "it is not a safetensors file");
    ensure!(8 + header_bytes <= length, "it is cut off inside its header; download it again");
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is not valid")?;
    let data_start = 8 + header_bytes;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    ensure!(length >= expected, "it is cut off: it has {length} of {expected} bytes; download it again");
    let file = WeightsFile::new(file);
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let tensor = Tensor::in_file(Arc::clone(&file), data_start, &name, info);
        (name, tensor)
    });
    Ok((Arc::clone(&file), tensors.collect()))
}
