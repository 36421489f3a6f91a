//! One tensor's values, from its file or made up.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::ensure;
use bulkhead_ops::{Encoding, SLAB_INPUTS, mix};
use half::{bf16, f16};
use safetensors::tensor::{Dtype, TensorInfo};
use xxhash_rust::xxh3::xxh3_64;

use crate::architecture::{Kind, Spec};

pub struct Tensor {
    source: Source,
    pub(super) bytes: u64,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    encoding: Encoding,
    /// With the rows and columns that each is for.
    scales: Option<(Box<Self>, [usize; 2])>,
}

enum Source {
    File { file: Arc<File>, offset: u64 },
    Random { seed: u64, kind: Kind },
}

impl Tensor {
    pub(super) fn in_file(file: Arc<File>, data_start: u64, info: &TensorInfo) -> Self {
        let start = info.data_offsets.0 as u64;
        let end = info.data_offsets.1 as u64;
        let source = Source::File { file, offset: data_start + start };
        let shape = info.shape.clone();
        Self { source, bytes: end - start, dtype: info.dtype, shape, encoding: Encoding::Bf16, scales: None }
    }

    pub(super) fn random(spec: Spec) -> Self {
        let (dtype, encoding, bytes) = match spec.kind {
            Kind::Indices { .. } => (Dtype::I32, Encoding::Bf16, 4 * spec.values()),
            Kind::Matrix { encoding: Encoding::Fp8, .. } => (Dtype::F8_E4M3, Encoding::Fp8, spec.values()),
            Kind::Matrix { encoding: Encoding::Fp4, .. } => (Dtype::U8, Encoding::Fp4, spec.values() / 2),
            _ => (Dtype::BF16, Encoding::Bf16, 2 * spec.values()),
        };
        let source = Source::Random { seed: xxh3_64(spec.name.as_bytes()), kind: spec.kind };
        Self { source, bytes, dtype, shape: spec.shape, encoding, scales: None }
    }

    pub(super) fn expect(&self, name: &str, dtypes: &[Dtype], shape: &[usize]) -> anyhow::Result<()> {
        ensure!(dtypes.contains(&self.dtype), "the tensor {name} is {:?}, and must be one of {dtypes:?}", self.dtype);
        ensure!(self.shape == shape, "the tensor {name} is {:?}, but config.json implies {shape:?}", self.shape);
        Ok(())
    }

    pub(super) fn unpack_with(&mut self, encoding: Encoding, block: [usize; 2], scales: Self) {
        self.encoding = encoding;
        self.scales = Some((Box::new(scales), block));
        self.shape[1] *= if encoding == Encoding::Fp4 { 2 } else { 1 };
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `out` with the rows from `first_row` on, as [`bulkhead_ops::ReadRows`] does.
    pub fn read_rows(&self, first_row: usize, out: &mut [u32]) -> io::Result<()> {
        if self.encoding != Encoding::Bf16 {
            return self.read_packed_rows(first_row, out);
        }
        let first = first_row * self.columns();
        let out = bytemuck::cast_slice_mut::<_, u16>(out);
        if self.dtype == Dtype::BF16 {
            return self.read(2 * first as u64, bytemuck::cast_slice_mut(out));
        }
        let values = self.read_values(first..first + out.len())?;
        out.iter_mut().zip(values).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits());
        Ok(())
    }

    fn read_packed_rows(&self, first_row: usize, out: &mut [u32]) -> io::Result<()> {
        let words = self.encoding.slab_words();
        let slabs = self.columns() / SLAB_INPUTS;
        let mut codes = vec![0_u32; out.len() / (words + 1) * words];
        self.read((4 * first_row * slabs * words) as u64, bytemuck::cast_slice_mut(&mut codes))?;
        let rows = first_row..first_row + codes.len() / (slabs * words);
        let (scales, [block_rows, block_columns]) = match &self.scales {
            Some((scales, block)) => {
                let blocks = rows.start / block[0] * scales.columns()..rows.end.div_ceil(block[0]) * scales.columns();
                (scales.read_values(blocks)?, *block)
            }
            None => (vec![self.random_scale()], [self.shape[0], self.columns()]),
        };
        let across = self.columns().div_ceil(block_columns);
        for (index, (out, codes)) in out.chunks_exact_mut(words + 1).zip(codes.chunks_exact(words)).enumerate() {
            let down = (first_row + index / slabs) / block_rows - first_row / block_rows;
            out[..words].copy_from_slice(codes);
            out[words] = scales[down * across + index % slabs * SLAB_INPUTS / block_columns].to_bits();
        }
        Ok(())
    }

    pub fn read_values(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        let size = self.dtype.bitsize() / 8;
        let mut bytes = vec![0; range.len() * size];
        self.read((range.start * size) as u64, &mut bytes)?;
        Ok(match self.dtype {
            Dtype::F8_E8M0 => bytes.iter().map(|exponent| f32::from_bits(u32::from(*exponent) << 23)).collect(),
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|it| bf16::from_le_bytes(*it).to_f32()).collect(),
            Dtype::F16 => bytes.as_chunks().0.iter().map(|it| f16::from_le_bytes(*it).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect(),
        })
    }

    /// One that is negative or huge reads as the largest.
    pub fn read_indices(&self) -> io::Result<Vec<u32>> {
        let mut words = vec![0_u32; self.bytes as usize / 4];
        self.read(0, bytemuck::cast_slice_mut(&mut words))?;
        let narrow = |&[low, high]: &[u32; 2]| if high == 0 { low } else { u32::MAX };
        Ok(if self.dtype == Dtype::I64 { words.as_chunks().0.iter().map(narrow).collect() } else { words })
    }

    pub(super) fn read(&self, start: u64, out: &mut [u8]) -> io::Result<()> {
        assert!(start + out.len() as u64 <= self.bytes, "values are read from inside their tensor");
        let (seed, kind) = match self.source {
            Source::File { ref file, offset } => return file.read_exact_at(out, offset + start),
            Source::Random { seed, kind } => (seed, kind),
        };
        // A norm's weights are near 1, and a matrix keeps its input's variance, so activations stay of a usual size.
        let (mean, reach) =
            if self.shape.len() == 1 { (1.0, 0.3) } else { (0.0, (3.0 / self.columns() as f32).sqrt()) };
        for (index, bytes) in (start / 2..).zip(out.as_chunks_mut().0) {
            let noise = mix(seed.wrapping_add(index)) as u16;
            *bytes = u16::to_le_bytes(match (kind, self.encoding) {
                (Kind::Indices { below }, _) => noise % below as u16 * u16::from(index % 2 == 0),
                (_, Encoding::Bf16 | Encoding::Int8) => {
                    ((mean + reach * (f32::from(noise as i16) / 32768.0)).to_bits() >> 16) as u16
                }
                // Up to 7.5, much as fp4 is.
                (_, Encoding::Fp8) => {
                    if noise.is_multiple_of(3) {
                        noise & 0x8f8f | 0x4040
                    } else {
                        noise & 0xbfbf
                    }
                }
                (_, Encoding::Fp4) => noise,
            });
        }
        Ok(())
    }

    fn random_scale(&self) -> f32 {
        const CODE_SIZE: f32 = 3.0;
        (-(CODE_SIZE * (self.columns() as f32).sqrt()).log2().round()).exp2()
    }
}
