//! A folder of safetensors files.
//!
//! Tensors are read with `pread`, not mapped: a rank then holds its share of the weights once, in packed form, and
//! a file that is cut short under it gives an error instead of a signal.

mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bulkhead_ops::{Encoding, SLAB_INPUTS};
use safetensors::tensor::{Dtype, Metadata};
use serde_json::Value;
pub use tensor::Tensor;
use xxhash_rust::xxh3::Xxh3;

use crate::architecture::{Kind, Spec};
use crate::config::read_json;
use crate::quantization::{HINT_TENSORS, Quantization};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DIGESTED_BYTES_PER_END: u64 = 512;
const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
const SCALES: [Dtype; 4] = [Dtype::F8_E8M0, Dtype::F32, Dtype::BF16, Dtype::F16];
const FP4_BLOCK: [usize; 2] = [1, SLAB_INPUTS];

pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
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
        let own = names.into_iter().map(|name| (String::new(), name));
        for (prefix, name) in own.chain(subfolders.map(|it| (format!("{it}/"), WEIGHTS_FILE.into()))) {
            let path = folder.join(&prefix).join(name);
            let listed = read_header(&path).with_context(|| format!("cannot use {}", path.display()))?;
            tensors.extend(listed.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        }
        Self::digested(tensors, config)
    }

    /// The same weights on every rank and in every run, with no file.
    pub fn random(specs: Vec<Spec>, config: &Value) -> anyhow::Result<Self> {
        Self::digested(specs.into_iter().map(|spec| (spec.name.clone(), Tensor::random(spec))).collect(), config)
    }

    fn digested(tensors: BTreeMap<String, Tensor>, config: &Value) -> anyhow::Result<Self> {
        let mut digest = Xxh3::new();
        digest.update(config.to_string().as_bytes());
        for (name, tensor) in &tensors {
            digest.update(format!("{name}{:?}", tensor.shape).as_bytes());
            let mut end = vec![0; tensor.bytes.min(DIGESTED_BYTES_PER_END) as usize];
            for offset in [0, tensor.bytes - end.len() as u64] {
                tensor.read(offset, &mut end).with_context(|| format!("cannot read {name}"))?;
                digest.update(&end);
            }
        }
        Ok(Self { tensors, digest: digest.digest(), rounded_dtype: None })
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn rename(&mut self, rename: impl Fn(&str) -> String) {
        self.tensors = std::mem::take(&mut self.tensors).into_iter().map(|(name, it)| (rename(&name), it)).collect();
    }

    /// Whether it has both, and they are not the same.
    pub fn differ(&self, names: [&str; 2]) -> anyhow::Result<bool> {
        const BLOCK_BYTES: u64 = 1 << 20;
        let [Some(first), Some(second)] = names.map(|name| self.tensors.get(name)) else { return Ok(false) };
        if (first.dtype, &first.shape) != (second.dtype, &second.shape) {
            return Ok(true);
        }
        let mut blocks = [Vec::new(), Vec::new()];
        for start in (0..first.bytes).step_by(BLOCK_BYTES as usize) {
            for (tensor, block) in [first, second].into_iter().zip(&mut blocks) {
                block.resize(BLOCK_BYTES.min(first.bytes - start) as usize, 0);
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
        quantization: Option<Quantization>,
    ) -> anyhow::Result<()> {
        let mut rest = std::mem::take(&mut self.tensors);
        for Spec { name, shape, kind } in expected {
            let mut tensor = rest.remove(&name).with_context(|| format!("the tensor {name} is missing"))?;
            match (tensor.dtype, kind, quantization) {
                (Dtype::F8_E4M3, Kind::Matrix { .. }, Some(Quantization { block })) => {
                    tensor.expect(&name, &[Dtype::F8_E4M3], &shape)?;
                    tensor.unpack_with(Encoding::Fp8, block, take_scales(&mut rest, &name, &shape, block, &SCALES)?);
                }
                (Dtype::I8 | Dtype::U8, Kind::Matrix { encoding: Encoding::Fp4, .. }, _) => {
                    tensor.expect(&name, &[Dtype::I8, Dtype::U8], &[shape[0], shape[1] / 2])?;
                    let scales = take_scales(&mut rest, &name, &shape, FP4_BLOCK, &[Dtype::F8_E8M0])?;
                    tensor.unpack_with(Encoding::Fp4, FP4_BLOCK, scales);
                }
                (_, Kind::Indices { below }, _) => {
                    tensor.expect(&name, &[Dtype::I64, Dtype::I32], &shape)?;
                    let is_inside = tensor.read_indices()?.iter().all(|index| (*index as usize) < below);
                    ensure!(is_inside, "the tensor {name} has a number that is not from 0 to {}", below - 1);
                }
                _ => tensor.expect(&name, &FLOATS, &shape)?,
            }
            if matches!(kind, Kind::Matrix { .. } | Kind::Table { .. }) && FLOATS[1..].contains(&tensor.dtype) {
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
}

/// DeepSeek names them one way, and transformers another.
fn take_scales(
    tensors: &mut BTreeMap<String, Tensor>,
    weights: &str,
    shape: &[usize],
    block: [usize; 2],
    dtypes: &[Dtype],
) -> anyhow::Result<Tensor> {
    ensure!(
        shape[1].is_multiple_of(SLAB_INPUTS),
        "the rows of {weights} are packed, and not a multiple of {SLAB_INPUTS}"
    );
    let names = ["scale", "weight_scale_inv"].map(|last| format!("{}{last}", weights.trim_end_matches("weight")));
    let found = names.iter().find_map(|name| tensors.remove_entry(name));
    let (name, scales) = found.with_context(|| format!("the tensor {} is missing, as is {}", names[0], names[1]))?;
    scales.expect(&name, dtypes, &[shape[0].div_ceil(block[0]), shape[1].div_ceil(block[1])])?;
    Ok(scales)
}

fn read_header(path: &Path) -> anyhow::Result<Vec<(String, Tensor)>> {
    let file = Arc::new(File::open(path)?);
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
    let tensors =
        metadata.tensors().into_iter().map(|(name, info)| (name, Tensor::in_file(Arc::clone(&file), data_start, info)));
    Ok(tensors.collect())
}
