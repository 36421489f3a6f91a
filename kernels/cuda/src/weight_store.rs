//! Memory for a rank's weights that the next rank in its place can map, and need not fill again.
//!
//! Both load the same model in the same order, so each array is simply the next one.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_ops::Halt;
use serde::{Deserialize, Serialize};

use crate::driver::{Memory, ShareableMemory};
use crate::{Kernels, Result};

/// That of the driver's own allocations.
const ALIGNMENT: usize = 256;
/// For the padding that the expected size leaves out. It doubles now and then, since a block takes a descriptor.
const EXTRA_BLOCK_BYTES: usize = 16 << 20;

/// All that goes with the blocks' descriptors.
#[derive(Default, Serialize, Deserialize)]
pub struct WeightLayout {
    block_sizes: Vec<usize>,
    used_bytes: usize,
    /// The offsets of the matrices that have them.
    large_scales: BTreeSet<u64>,
}

struct Contents {
    memory: ShareableMemory,
    blocks: Vec<OwnedFd>,
    layout: WeightLayout,
    is_filled: bool,
    next_offset: usize,
}

/// A rank's model, its drafter and its tower share one.
#[derive(Clone)]
pub struct WeightStore(Arc<Mutex<Contents>>);

impl WeightStore {
    /// `None` where the driver cannot share memory.
    pub fn empty(&Kernels { device, .. }: &Kernels, expected_bytes: usize) -> Result<Option<Self>> {
        if !device.can_share_memory()? {
            return Ok(None);
        }
        let mut memory = ShareableMemory::reserve(device, 2 * expected_bytes + (1 << 30))?;
        let blocks = vec![memory.grow(expected_bytes, "weights")?];
        Ok(Some(Self::of(memory, blocks, WeightLayout::default(), false)))
    }

    /// With what [`Self::seal`] gave in another process.
    pub fn filled(&Kernels { device, .. }: &Kernels, layout: WeightLayout, blocks: Vec<OwnedFd>) -> Result<Self> {
        if blocks.len() != layout.block_sizes.len() {
            return Err(Halt::Device("some of their descriptors are missing".into()));
        }
        let mut memory = ShareableMemory::reserve(device, layout.block_sizes.iter().sum())?;
        blocks.iter().zip(&layout.block_sizes).try_for_each(|(block, bytes)| memory.import(block, *bytes))?;
        Ok(Self::of(memory, blocks, layout, true))
    }

    fn of(memory: ShareableMemory, blocks: Vec<OwnedFd>, layout: WeightLayout, is_filled: bool) -> Self {
        Self(Arc::new(Mutex::new(Contents { memory, blocks, layout, is_filled, next_offset: 0 })))
    }

    /// Ends the loading. No kernel can change the weights after that.
    pub fn seal(&self) -> Result<(WeightLayout, Vec<OwnedFd>)> {
        let Contents { memory, blocks, layout, is_filled, next_offset } = &mut *self.lock();
        if *is_filled && *next_offset != layout.used_bytes {
            return Err(of_another_model());
        }
        memory.protect()?;
        let (block_sizes, used_bytes) = (memory.block_sizes().to_vec(), *next_offset);
        Ok((WeightLayout { block_sizes, used_bytes, ..std::mem::take(layout) }, std::mem::take(blocks)))
    }

    pub(crate) fn is_filled(&self) -> bool {
        self.lock().is_filled
    }

    pub(crate) fn next_array(&self, bytes: usize) -> Result<Memory> {
        let Contents { memory, blocks, is_filled, next_offset, .. } = &mut *self.lock();
        let address = memory.address + *next_offset as u64;
        *next_offset += bytes.max(1).next_multiple_of(ALIGNMENT);
        match next_offset.saturating_sub(memory.mapped_bytes()) {
            0 => {}
            _ if *is_filled => return Err(of_another_model()),
            lacking => blocks.push(memory.grow(lacking.max(EXTRA_BLOCK_BYTES << (blocks.len() / 16)), "weights")?),
        }
        Ok(Memory::part_of(self.0.clone(), address, bytes))
    }

    pub(crate) fn note_large_scales(&self, matrix: &Memory) {
        let Contents { memory, layout, .. } = &mut *self.lock();
        layout.large_scales.insert(matrix.address - memory.address);
    }

    pub(crate) fn has_large_scales(&self, matrix: &Memory) -> bool {
        let Contents { memory, layout, .. } = &*self.lock();
        layout.large_scales.contains(&(matrix.address - memory.address))
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("a panic ends the process")
    }
}

fn of_another_model() -> Halt {
    Halt::Device("the weights that were held are not this model's".into())
}
