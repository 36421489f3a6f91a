//! One tensor's values, from its file or made up.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use bulkhead_ops::{has_bf16_nan, mix};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{Dtype, TensorInfo};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone)]
pub struct Tensor {
    source: Source,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// For a view whose values are not in order: from one row to the next, and from one column to the next.
    strides: Option<[usize; 2]>,
}

#[derive(Clone)]
enum Source {
    File {
        file: Arc<WeightsFile>,
        offset: u64,
        /// As its file has it.
        name: Arc<str>,
    },
    /// A tensor of indices has them below the bound.
    Random { seed: u64, bound: usize },
}

pub(super) struct WeightsFile {
    file: File,
    /// Only for views, which would take a call to `pread` for every few bytes.
    map: Mutex<Option<Arc<Mmap>>>,
}

impl WeightsFile {
    pub fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, map: Mutex::default() })
    }

    fn map(&self) -> io::Result<Arc<Mmap>> {
        let mut map = self.map.lock().expect("a panic ends the process");
        // SAFETY: it is only copied from. If the file is cut short meanwhile, the rank dies as it loads, and says so.
        let mapped = map.take().map_or_else(|| unsafe { Mmap::map(&self.file) }.map(Arc::new), Ok)?;
        Ok(Arc::clone(map.insert(mapped)))
    }

    pub fn unmap(&self) {
        self.map.lock().expect("a panic ends the process").take();
    }
}

impl Tensor {
    pub(super) fn in_file(file: Arc<WeightsFile>, data_start: u64, name: &str, info: &TensorInfo) -> Self {
        let source = Source::File { file, offset: data_start + info.data_offsets.0 as u64, name: name.into() };
        Self { source, dtype: info.dtype, shape: info.shape.clone(), strides: None }
    }

    pub(super) fn random(name: &str, dtype: Dtype, shape: Vec<usize>, bound: usize) -> Self {
        Self { source: Source::Random { seed: xxh3_64(name.as_bytes()), bound }, dtype, shape, strides: None }
    }

    pub(super) fn expect(&self, name: &str, dtypes: &[Dtype], shape: &[usize]) -> anyhow::Result<()> {
        ensure!(dtypes.contains(&self.dtype), "the tensor {name} is {:?}, and must be one of {dtypes:?}", self.dtype);
        ensure!(self.shape == shape, "the tensor {name} is {:?}, but config.json implies {shape:?}", self.shape);
        Ok(())
    }

    pub fn read_floats(&self, shape: &[usize]) -> anyhow::Result<Vec<f32>> {
        ensure!([Dtype::BF16, Dtype::F16, Dtype::F32].contains(&self.dtype), "a tensor is {:?}", self.dtype);
        ensure!(self.shape == shape, "a tensor is {:?}, and the model needs {shape:?}", self.shape);
        Ok(self.read_all()?)
    }

    /// The length of a row. A vector's rows are its values.
    pub fn columns(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.values() as u64 * self.dtype.bitsize() as u64 / 8
    }

    /// One of the matrices or vectors that it is a stack of.
    pub(super) fn slice(&self, index: usize) -> Self {
        let shape = match self.shape[1..] {
            [rows, ref rest @ ..] if !rest.is_empty() => vec![rows, rest.iter().product()],
            _ => vec![self.columns()],
        };
        self.view(index * self.columns(), shape, None)
    }

    pub(super) fn reshaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }

    pub(super) fn transposed(&self) -> Self {
        let [down, across] = self.strides();
        self.view(0, vec![self.columns(), self.shape[0]], Some([across, down]))
    }

    /// `count` of its rows, `step` apart.
    pub(super) fn rows(&self, first: usize, count: usize, step: usize) -> Self {
        let [down, across] = self.strides();
        let shape = [&[count], &self.shape[1..]].concat();
        self.view(first * down, shape, Some([step * down, across]).filter(|strides| *strides != [self.columns(), 1]))
    }

    fn strides(&self) -> [usize; 2] {
        self.strides.unwrap_or([self.columns(), 1])
    }

    fn view(&self, first: usize, shape: Vec<usize>, strides: Option<[usize; 2]>) -> Self {
        let mut source = self.source.clone();
        if let Source::File { offset, .. } = &mut source {
            *offset += (first * self.dtype.bitsize() / 8) as u64;
        }
        Self { source, dtype: self.dtype, shape, strides }
    }

    /// Fills `out` with the rows from `first_row` on, in bf16.
    pub(super) fn read_bf16(&self, first_row: usize, out: &mut [u16]) -> io::Result<()> {
        if self.dtype == Dtype::BF16 {
            self.read_rows(first_row, bytemuck::cast_slice_mut(out))?;
            return self.refuse_nan(has_bf16_nan(out));
        }
        let first = first_row * self.columns();
        let values = self.read_values(first..first + out.len())?;
        out.iter_mut().zip(values).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits());
        Ok(())
    }

    /// Those of a view must be whole rows. A byte with no type of its own is an exponent.
    pub fn read_values(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        let size = self.dtype.bitsize() / 8;
        let mut bytes = vec![0; range.len() * size];
        match self.strides {
            None => self.read((range.start * size) as u64, &mut bytes)?,
            Some(_) => self.read_rows(range.start / self.columns(), &mut bytes)?,
        }
        let values: Vec<_> = match self.dtype {
            Dtype::F8_E8M0 | Dtype::U8 => bytes.iter().map(|it| f32::from_bits(u32::from(*it) << 23)).collect(),
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|it| bf16::from_le_bytes(*it).to_f32()).collect(),
            Dtype::F16 => bytes.as_chunks().0.iter().map(|it| f16::from_le_bytes(*it).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect(),
        };
        self.refuse_nan(values.iter().any(|value| value.is_nan())).map(|()| values)
    }

    /// One NaN spreads to every logit, and the model would serve nonsense.
    fn refuse_nan(&self, has_nan: bool) -> io::Result<()> {
        match &self.source {
            Source::File { name, .. } if has_nan => Err(io::Error::other(format!(
                "the tensor {name} has a value that is NaN, so its training diverged or its file is damaged"
            ))),
            _ => Ok(()),
        }
    }

    pub fn read_all(&self) -> io::Result<Vec<f32>> {
        self.read_values(0..self.values())
    }

    /// One that is negative or huge reads as the largest.
    pub fn read_indices(&self) -> io::Result<Vec<u32>> {
        let mut words = vec![0_u32; self.bytes() as usize / 4];
        self.read(0, bytemuck::cast_slice_mut(&mut words))?;
        let narrow = |&[low, high]: &[u32; 2]| if high == 0 { low } else { u32::MAX };
        Ok(if self.dtype == Dtype::I64 { words.as_chunks().0.iter().map(narrow).collect() } else { words })
    }

    /// Fills `out` with the bytes of the rows from `first_row` on.
    pub(super) fn read_rows(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        let size = self.dtype.bitsize() / 8;
        let columns = self.columns();
        let (Some([down, across]), Source::File { file, offset, .. }) = (self.strides, &self.source) else {
            return self.read((first_row * columns * size) as u64, out);
        };
        let rows = out.len() / (columns * size);
        assert!(first_row + rows <= self.shape[0], "values are read from inside their tensor");
        let map = file.map()?;
        let start = *offset as usize + first_row * down * size;
        let end = start + (rows.saturating_sub(1) * down + (columns - 1) * across + 1) * size;
        let given = map.get(start..end).ok_or(io::ErrorKind::UnexpectedEof)?;
        match size {
            1 => copy_strided::<1>(given, [down, across], columns, out),
            2 => copy_strided::<2>(given, [down, across], columns, out),
            _ => copy_strided::<4>(given, [down, across], columns, out),
        }
        Ok(())
    }

    pub(super) fn read(&self, start: u64, out: &mut [u8]) -> io::Result<()> {
        assert!(start + out.len() as u64 <= self.bytes(), "values are read from inside their tensor");
        let (seed, bound) = match self.source {
            Source::File { ref file, offset, .. } => return file.file.read_exact_at(out, offset + start),
            Source::Random { seed, bound } => (seed, bound),
        };
        // A norm's weights are near 1, and a matrix keeps its input's variance, so activations stay of a usual size.
        let last = self.shape[self.shape.len() - 1];
        let (mean, reach) = if self.shape.len() == 1 { (1.0, 0.3) } else { (0.0, (3.0 / last as f32).sqrt()) };
        for (index, bytes) in (start / 2..).zip(out.as_chunks_mut().0) {
            let noise = mix(seed.wrapping_add(index)) as u16;
            *bytes = u16::to_le_bytes(match self.dtype {
                Dtype::I32 => noise % bound as u16 * u16::from(index % 2 == 0),
                Dtype::BF16 => ((mean + reach * (f32::from(noise as i16) / 32768.0)).to_bits() >> 16) as u16,
                // Up to 7.5, much as fp4 is.
                Dtype::F8_E4M3 if noise.is_multiple_of(3) => noise & 0x8f8f | 0x4040,
                Dtype::F8_E4M3 => noise & 0xbfbf,
                _ => noise,
            });
        }
        Ok(())
    }
}

/// In the order in which the values lie.
fn copy_strided<const SIZE: usize>(given: &[u8], [down, across]: [usize; 2], columns: usize, out: &mut [u8]) {
    let given = given.as_chunks::<SIZE>().0;
    let out = out.as_chunks_mut::<SIZE>().0;
    if across == 1 {
        out.chunks_exact_mut(columns)
            .zip(given.chunks(down))
            .for_each(|(out, row)| out.copy_from_slice(&row[..columns]));
        return;
    }
    for column in 0..columns {
        for (row, out) in out.chunks_exact_mut(columns).enumerate() {
            out[column] = given[row * down + column * across];
        }
    }
}
