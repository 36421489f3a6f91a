//! Memory on a card, and host memory that a card can copy to and from by itself.

use std::any::Any;
use std::sync::Arc;

use bulkhead_ops::Halt;

use super::{Device, Handle, Pointer, call};
use crate::Result;

/// Freeing it waits for all work on the card, so it is not dropped while a collective may be stuck.
#[derive(Debug)]
pub struct Memory {
    pub address: u64,
    pub bytes: usize,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Itself(Device),
    Whole { _kept_alive: Arc<dyn Any + Send + Sync> },
}

impl Memory {
    /// `purpose` is for the error.
    pub fn new(device: Device, bytes: usize, purpose: &str) -> Result<Self> {
        let mut address = 0;
        device.bind()?;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemAlloc_v2(&raw mut address, bytes.max(16))) }
            .map_err(|error| device.lack_of_memory(bytes, purpose, error))?;
        Ok(Self { address, bytes, owner: Owner::Itself(device) })
    }

    pub fn part_of(whole: Arc<dyn Any + Send + Sync>, address: u64, bytes: usize) -> Self {
        Self { address, bytes, owner: Owner::Whole { _kept_alive: whole } }
    }

    /// With room for `count` of `T`.
    pub fn array<T>(device: Device, count: usize, purpose: &str) -> Result<Self> {
        Self::new(device, count * size_of::<T>(), purpose)
    }

    pub fn pointer<T>(&self) -> Pointer<T> {
        Pointer::at(self.address)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Itself(device) = self.owner {
            // SAFETY: this is its one owner.
            let _ = device.bind().and_then(|()| unsafe { call!(cuMemFree_v2(self.address)) });
        }
    }
}

/// Pins memory that was mapped elsewhere.
///
/// # Safety
/// It must stay mapped.
pub unsafe fn pin(device: Device, start: *mut u8, bytes: usize) -> Result<()> {
    device.bind()?;
    // SAFETY: the caller keeps it mapped.
    unsafe { call!(cuMemHostRegister_v2(start.cast(), bytes, 0)) }
        .map_err(|error| Halt::Device(format!("cannot pin {} MiB for the host cache: {error}", bytes >> 20)))
}

pub fn unpin(device: Device, start: *mut u8) -> Result<()> {
    device.bind()?;
    // SAFETY: the driver refuses an address that it has not pinned.
    unsafe { call!(cuMemHostUnregister(start.cast())) }
}

/// Whoever starts a copy must leave these bytes alone until it is over.
#[derive(Debug)]
pub struct Pinned {
    start: Handle<std::ffi::c_void>,
    bytes: usize,
    device: Device,
}

impl Pinned {
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        device.bind()?;
        // SAFETY: the pointer is valid for the call.
        let start = Handle::create(|start| unsafe { call!(cuMemHostAlloc(start, bytes, 0)) })?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.0.write_bytes(0, bytes) };
        Ok(Self { start, bytes, device })
    }
}

impl std::ops::Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns these bytes, which were zeroed.
        unsafe { std::slice::from_raw_parts(self.start.0.cast(), self.bytes) }
    }
}

impl std::ops::DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns these bytes, which were zeroed.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is its one owner, and the driver waits for any copy.
        let _ = self.device.bind().and_then(|()| unsafe { call!(cuMemFreeHost(self.start.0)) });
    }
}

impl<T> Pointer<T> {
    /// Null for none.
    pub fn to(memory: Option<&Memory>) -> Self {
        memory.map_or(Self::NULL, Memory::pointer)
    }
}
