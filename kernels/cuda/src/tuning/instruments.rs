//! Makes inputs, compares results and takes times, all on the card. See measure.cu.

use bulkhead_ops::{Encoding, Use};

use crate::Result;
use crate::backend::Cuda;
use crate::driver::Memory;
use crate::kernels::arguments::{Checksum, FillNoise, ReadClock};
use crate::kernels::{File, QUAD_BYTES};
use crate::tensor::Tensor;

/// A timing repeats its work for about this long.
const TIMING_S: f64 = 1e-3;
const MOST_REPEATS: usize = 32;
/// Long enough for the host to queue that many launches.
const HEAD_START_NS: u64 = 300_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Noise {
    /// Between -1 and 1.
    Usual,
    /// From subnormal values up to this power of two.
    Extreme(i32),
}

pub struct Instruments {
    /// A checksum, or two readings of the clock.
    readings: Memory,
}

impl Instruments {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        Ok(Self { readings: Memory::array::<u64>(cuda.pages.device(), 2, "tuning")? })
    }

    /// Runs all that has been recorded.
    pub fn run(&self, cuda: &Cuda) -> Result<()> {
        cuda.queue.run(&cuda.recorder.take()?, false)
    }

    /// With no encoding, the values are f32. Extreme noise changes its size about once in `row_bytes`.
    pub fn fill(
        &self,
        cuda: &Cuda,
        memory: &Memory,
        (encoding, row_bytes): (Option<Encoding>, usize),
        noise: Noise,
        seed: u64,
    ) {
        let quads = memory.bytes / QUAD_BYTES;
        let arguments = FillNoise {
            out: memory.pointer(),
            quads: quads as u64,
            kind: encoding.map_or(Encoding::STORED.len() as i32, |encoding| encoding as i32),
            seed: bulkhead_ops::mix(seed),
            is_extreme: noise != Noise::Usual,
            largest_exponent: if let Noise::Extreme(exponent) = noise { exponent } else { 0 },
            stretch_quads: (3 * row_bytes / 2).div_ceil(QUAD_BYTES) as u64,
        };
        let blocks = quads.div_ceil(1024).min(16 * cuda.recorder.kernels.card.multiprocessors);
        cuda.recorder.launch(&File::Measure.unit(), [blocks, 1, 1], arguments);
    }

    pub fn fill_tensor(&self, cuda: &Cuda, tensor: &Tensor, noise: Noise, seed: u64) {
        let encoding = (tensor.usage == Use::Operand).then_some(Encoding::Bf16);
        self.fill(cuda, &tensor.memory, (encoding, tensor.row_bytes()), noise, seed);
    }

    /// Of the first rows and columns, after all that has been recorded.
    pub fn checksum(&self, cuda: &Cuda, tensor: &Tensor, rows: usize, columns: usize) -> Result<u64> {
        let words = (tensor.bytes_of(columns) / size_of::<u32>()) as i32;
        let arguments = Checksum {
            values: tensor.start(),
            rows: rows as i32,
            stride: tensor.stride::<u32>(),
            words,
            sum: self.readings.pointer(),
        };
        cuda.queue.compute.write(&[0_u64], self.readings.address)?;
        cuda.recorder.launch(
            &File::Measure.unit(),
            [rows.min(8 * cuda.recorder.kernels.card.multiprocessors), 1, 1],
            arguments,
        );
        self.run(cuda)?;
        Ok(cuda.queue.compute.read(self.readings.address, 1)?[0])
    }

    pub fn start_clock(&self, cuda: &Cuda) -> Result<()> {
        self.read_clock(cuda, 0, HEAD_START_NS)
    }

    /// The seconds since [`Self::start_clock`], after all that has been recorded.
    pub fn stop_clock(&self, cuda: &Cuda) -> Result<f64> {
        self.read_clock(cuda, 1, 0)?;
        let readings = cuda.queue.compute.read::<u64>(self.readings.address, 2)?;
        Ok((readings[1] - readings[0]) as f64 * 1e-9)
    }

    /// The seconds that the work takes. `record` is given the number of the repeat.
    pub fn time(&self, cuda: &Cuda, repeats: usize, mut record: impl FnMut(usize)) -> Result<f64> {
        self.start_clock(cuda)?;
        (0..repeats).for_each(&mut record);
        Ok(self.stop_clock(cuda)? / repeats as f64)
    }

    /// Improves on the time of one run, if that was too short to trust.
    pub fn refine(&self, cuda: &Cuda, once_s: f64, record: impl FnMut(usize)) -> Result<f64> {
        let repeats = ((TIMING_S / once_s) as usize).min(MOST_REPEATS);
        if repeats > 1 { self.time(cuda, repeats, record) } else { Ok(once_s) }
    }

    fn read_clock(&self, cuda: &Cuda, reading: usize, delay_ns: u64) -> Result<()> {
        let arguments = ReadClock { delay_ns, nanoseconds: self.readings.pointer().add(reading) };
        cuda.recorder.launch(&File::Measure.unit(), [1; 3], arguments);
        self.run(cuda)
    }
}
