//! Moves weights from a checkpoint to the card. codes.cuh says how they lie there.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bulkhead_ops::{Affine, COLUMN_UNIT, Encoding, ReadRows};

use crate::driver::{Device, Memory, Pinned, Stream};
use crate::kernels::arguments::PackCodes;
use crate::kernels::{File, Kernels};
use crate::tensor::WIDTH_UNIT;
use crate::variants::slab_bytes;
use crate::{Result, WeightStore};

const LOAD_BYTES: usize = 32 << 20;
const LOAD_THREADS: usize = 8;

pub struct Matrix {
    pub(crate) memory: Memory,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    pub(crate) encoding: Encoding,
    pub(crate) affine: Option<Memory>,
    /// Every scale is small enough for the tiles that fold a factor into it.
    pub(crate) has_small_scales: bool,
    pub(crate) has_fp8_inputs: bool,
}

impl Matrix {
    pub(crate) fn new(device: Device, outputs: usize, inputs: usize, encoding: Encoding) -> Result<Self> {
        Self::allocated(|bytes| Memory::new(device, bytes, "weights"), outputs, inputs, encoding)
    }

    fn allocated(
        allocate: impl FnOnce(usize) -> Result<Memory>,
        outputs: usize,
        inputs: usize,
        encoding: Encoding,
    ) -> Result<Self> {
        assert!(inputs.is_multiple_of(WIDTH_UNIT), "the launcher checked the model's sizes");
        let memory = allocate(outputs.div_ceil(COLUMN_UNIT) * inputs / WIDTH_UNIT * slab_bytes(encoding))?;
        Ok(Self { memory, outputs, inputs, encoding, affine: None, has_small_scales: true, has_fp8_inputs: false })
    }
}

pub struct Loader {
    host: Pinned,
    card: Memory,
    pub stream: Stream,
    /// Without one, each array is an allocation of its own.
    pub store: Option<WeightStore>,
}

impl Loader {
    pub fn new(device: Device) -> Result<Self> {
        let host = Pinned::new(device, LOAD_BYTES)?;
        let card = Memory::new(device, LOAD_BYTES, "loading")?;
        Ok(Self { host, card, stream: Stream::new(device, false)?, store: None })
    }

    fn allocate(&self, device: Device, bytes: usize) -> Result<Memory> {
        self.store.as_ref().map_or_else(|| Memory::new(device, bytes, "weights"), |store| store.next_array(bytes))
    }

    fn filled_store(&self) -> Option<&WeightStore> {
        self.store.as_ref().filter(|store| store.is_filled())
    }

    pub fn array<T: bytemuck::NoUninit>(&self, device: Device, values: &[T]) -> Result<Memory> {
        let memory = self.allocate(device, size_of_val(values))?;
        if self.filled_store().is_some() {
            return Ok(memory);
        }
        self.stream.write(values, memory.address).map(|()| memory)
    }

    /// A kernel reads those of whole panels.
    pub fn affine(&self, device: Device, features: &[Affine]) -> Result<Memory> {
        let mut pairs = Vec::from_iter(features.iter().map(|feature| [feature.factor, feature.bias]));
        pairs.resize(features.len().next_multiple_of(COLUMN_UNIT), [0.0; 2]);
        self.array(device, &pairs)
    }

    /// They stay as they are read.
    pub fn rows(&mut self, device: Device, count: usize, words: usize, read: ReadRows) -> io::Result<Memory> {
        let memory = self.allocate(device, count * words * size_of::<u32>())?;
        if self.filled_store().is_some() {
            return Ok(memory);
        }
        for batch in batches(count, words) {
            let given = read_on_threads(&mut self.host, batch.clone(), words, read)?;
            self.stream.write(given, memory.pointer::<u32>().add(batch.start * words).address())?;
        }
        Ok(memory)
    }

    pub fn matrix(
        &mut self,
        kernels: &Kernels,
        outputs: usize,
        inputs: usize,
        encoding: Encoding,
        read: ReadRows,
    ) -> io::Result<Matrix> {
        assert_ne!(encoding, Encoding::Int8, "a plan never puts int8 weights on a card");
        let words = encoding.row_words(inputs);
        let matrix = Matrix::allocated(|bytes| self.allocate(kernels.device, bytes), outputs, inputs, encoding)?;
        if let Some(store) = self.filled_store() {
            return Ok(Matrix { has_small_scales: !store.has_large_scales(&matrix.memory), ..matrix });
        }
        let are_scales_small = AtomicBool::new(true);
        let read = |rows, out: &mut [u32]| {
            read(rows, out).map(|()| _ = are_scales_small.fetch_and(has_small_scales(encoding, out), Ordering::Relaxed))
        };
        for batch in batches(outputs, words) {
            let (first, rows) = (batch.start, batch.len());
            let given = read_on_threads(&mut self.host, batch, words, &read)?;
            if encoding == Encoding::Bf16 {
                self.stream.write(given, matrix.memory.pointer::<u32>().add(first * words).address())?;
                continue;
            }
            self.stream.write(given, self.card.address)?;
            let arguments = PackCodes {
                rows: self.card.pointer(),
                first_feature: first as i32,
                slabs: (inputs / WIDTH_UNIT) as i32,
                encoding: encoding as i32,
                packed: matrix.memory.pointer(),
            };
            kernels.launch(&File::Pack.unit(), [rows, 1, 1], arguments)?.start(&self.stream, false)?;
        }
        self.stream.finish()?;
        let has_small_scales = are_scales_small.into_inner();
        self.store.iter().filter(|_| !has_small_scales).for_each(|store| store.note_large_scales(&matrix.memory));
        Ok(Matrix { has_small_scales, ..matrix })
    }
}

fn batches(rows: usize, words: usize) -> impl Iterator<Item = Range<usize>> {
    let most = LOAD_BYTES / (4 * words);
    (0..rows).step_by(most).map(move |first| first..rows.min(first + most))
}

fn read_on_threads<'a>(
    host: &'a mut Pinned,
    rows: Range<usize>,
    words: usize,
    read: ReadRows,
) -> io::Result<&'a [u32]> {
    let given: &mut [u32] = bytemuck::cast_slice_mut(&mut host[..4 * rows.len() * words]);
    let per_thread = rows.len().div_ceil(LOAD_THREADS);
    std::thread::scope(|scope| {
        let parts = rows.step_by(per_thread).zip(given.chunks_mut(per_thread * words));
        let readers = Vec::from_iter(
            parts.map(|(first, part)| scope.spawn(move || read(first..first + part.len() / words, part))),
        );
        readers.into_iter().try_for_each(|reader| reader.join().expect("a panic ends the process"))
    })?;
    Ok(given)
}

/// Whether each stays finite in bf16 when it is multiplied by 2^120 for fp8, or by 2^126 for fp4.
fn has_small_scales(encoding: Encoding, rows: &[u32]) -> bool {
    let most = match encoding {
        Encoding::Fp8 => 255.0,
        Encoding::Fp4 => 2.0,
        _ => return true,
    };
    let slab_words = encoding.bits();
    rows.chunks_exact(slab_words + 1).all(|slab| f32::from_bits(slab[slab_words]).abs() <= most)
}
