//! The small arrays that the host sends for a step: put together in pinned memory, and sent in one copy.

use bytemuck::NoUninit;

use crate::Result;
use crate::driver::{Device, Memory, Pinned, Pointer, Stream};
use crate::kernels::QUAD_BYTES;

pub struct Staging {
    device: Device,
    blocks: Vec<Block>,
}

struct Block {
    host: Pinned,
    card: Memory,
    used: usize,
}

impl Staging {
    /// It grows beyond `bytes` if it must, but allocating may wait for the card, and so for a dead peer.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self { device, blocks: vec![Block::new(device, bytes)?] })
    }

    /// Where the kernels will find these.
    pub fn put<T: NoUninit, OnCard>(&mut self, values: &[T]) -> Result<Pointer<OnCard>> {
        const { assert!(size_of::<T>() == size_of::<OnCard>()) };
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let room = bytes.len().next_multiple_of(QUAD_BYTES);
        let fits = |block: &Block| block.used + room <= block.host.len();
        if !self.blocks.iter().any(fits) {
            self.blocks.push(Block::new(self.device, room.next_power_of_two().max(self.blocks[0].host.len()))?);
        }
        let block = self.blocks.iter_mut().find(|block| fits(block)).expect("one was just added if none had room");
        block.host[block.used..][..bytes.len()].copy_from_slice(bytes);
        block.used += room;
        Ok(Pointer::at(block.card.address + (block.used - room) as u64))
    }

    /// Sends all that was put, and starts afresh.
    ///
    /// # Safety
    /// Nothing more may be put until the stream has done this, and the kernels have read it.
    pub unsafe fn send(&mut self, stream: &Stream) -> Result<()> {
        for block in self.blocks.iter_mut().filter(|block| block.used > 0) {
            // SAFETY: only `put` writes these bytes.
            unsafe { stream.upload(&block.host[..std::mem::take(&mut block.used)], block.card.address) }?;
        }
        Ok(())
    }
}

impl Block {
    fn new(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self { host: Pinned::new(device, bytes)?, card: Memory::new(device, bytes, "a step's tables")?, used: 0 })
    }
}
