//! The most that a card can copy and multiply, to hold the timings against.

use serde::{Deserialize, Serialize};

use super::instruments::{Instruments, Noise};
use crate::Result;
use crate::backend::Cuda;
use crate::driver::{Card, Memory};
use crate::kernels::arguments::{MultiplyInRegisters, Rows};
use crate::kernels::{File, HOPPER, Unit};

const WARPS: usize = 8;
const OCTETS: usize = 16;
const ROW_BYTES: usize = 64 << 10;
const TRIES: usize = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ceilings {
    /// Read and written, in a copy.
    pub bytes_per_s: f64,
    /// In bf16, with no memory to wait for.
    pub flops_per_s: f64,
}

pub fn peak_unit(card: &Card) -> Unit {
    let unit = File::Peak.with(&[("WARPS", WARPS), ("OCTETS", OCTETS)]);
    unit.with_wgmma(card.architecture == HOPPER, &[OCTETS]).with_shared_bytes(16 * 8 * OCTETS * size_of::<u16>())
}

pub fn measure_ceilings(cuda: &Cuda) -> Result<Ceilings> {
    let instruments = Instruments::new(cuda)?;
    let card = &cuda.recorder.kernels.card;
    let fastest = |record: &dyn Fn(usize)| {
        (0..TRIES).try_fold(f64::INFINITY, |least, _| Result::Ok(least.min(instruments.time(cuda, 1, record)?)))
    };

    let rows = (8 * card.l2_bytes).div_ceil(ROW_BYTES);
    let buffer = || Memory::new(cuda.pages.device(), rows * ROW_BYTES, "tuning");
    let from = buffer()?;
    let to = buffer()?;
    instruments.fill(cuda, &from, (None, ROW_BYTES), Noise::Usual, 0);
    let copy = Rows::new(from.address, ROW_BYTES).copy_to(Rows::new(to.address, ROW_BYTES), ROW_BYTES);
    let copy_s = fastest(&|_| cuda.recorder.copy(copy, rows))?;

    let blocks = 2 * card.multiprocessors;
    let rounds = card.multiprocessors.pow(2);
    let arguments = MultiplyInRegisters { rounds: rounds as i32, out: to.pointer() };
    let multiply_s = fastest(&|_| cuda.recorder.launch(&peak_unit(card), [blocks, 1, 1], arguments))?;
    let flops = blocks * WARPS * rounds * 2 * 16 * 16 * 8 * OCTETS;
    Ok(Ceilings { bytes_per_s: (2 * from.bytes) as f64 / copy_s, flops_per_s: flops as f64 / multiply_s })
}
