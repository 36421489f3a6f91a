//! Memory on a card that a descriptor keeps alive, also after its process has died.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use cudarc::driver::sys::{self, CUmemAccess_flags as Access};

use super::{Device, call};
use crate::Result;

const BY_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A range of addresses, into which blocks are mapped one after another.
#[derive(Debug)]
pub struct ShareableMemory {
    pub address: u64,
    reserved: usize,
    granularity: usize,
    block_sizes: Vec<usize>,
    device: Device,
}

impl Device {
    pub fn can_share_memory(self) -> Result<bool> {
        let which = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
        Ok(self.attribute(which)? != 0)
    }

    fn location(self) -> sys::CUmemLocation {
        sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.handle }
    }

    fn shareable(self) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: BY_DESCRIPTOR,
            location: self.location(),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: it is all integers.
            allocFlags: unsafe { std::mem::zeroed() },
        }
    }
}

impl ShareableMemory {
    /// It takes no memory yet.
    pub fn reserve(device: Device, most_bytes: usize) -> Result<Self> {
        let (mut address, mut granularity) = (0, 0);
        let recommended = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        device.bind()?;
        // SAFETY: the pointers are valid for the call.
        unsafe { call!(cuMemGetAllocationGranularity(&raw mut granularity, &device.shareable(), recommended)) }?;
        let reserved = most_bytes.next_multiple_of(granularity);
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemAddressReserve(&raw mut address, reserved, granularity, 0, 0)) }?;
        Ok(Self { address, reserved, granularity, block_sizes: Vec::new(), device })
    }

    pub fn block_sizes(&self) -> &[usize] {
        &self.block_sizes
    }

    pub fn mapped_bytes(&self) -> usize {
        self.block_sizes.iter().sum()
    }

    /// Adds a block of at least `bytes`. `purpose` is for the error.
    pub fn grow(&mut self, bytes: usize, purpose: &str) -> Result<OwnedFd> {
        let (bytes, device) = (bytes.next_multiple_of(self.granularity), self.device);
        let (mut handle, mut fd): (_, RawFd) = (0, -1);
        device.bind()?;
        // SAFETY: the pointers are valid for the call.
        unsafe { call!(cuMemCreate(&raw mut handle, bytes, &device.shareable(), 0)) }
            .map_err(|error| device.lack_of_memory(bytes, purpose, error))?;
        // SAFETY: the pointer is valid for the call, and the descriptor is new, so nothing else owns it.
        let exported = unsafe {
            call!(cuMemExportToShareableHandle((&raw mut fd).cast(), handle, BY_DESCRIPTOR, 0))
                .map(|()| OwnedFd::from_raw_fd(fd))
        };
        self.map(handle, bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE).and(exported)
    }

    /// Adds a block that [`Self::grow`] has made in any process, to be read only.
    pub fn import(&mut self, block: &OwnedFd, bytes: usize) -> Result<()> {
        let mut handle = 0;
        self.device.bind()?;
        // SAFETY: the pointer is valid for the call, which takes the descriptor in a pointer's place.
        unsafe { call!(cuMemImportFromShareableHandle(&raw mut handle, block.as_raw_fd() as _, BY_DESCRIPTOR)) }?;
        self.map(handle, bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READ)
    }

    /// From now on a write to it is a fault.
    pub fn protect(&self) -> Result<()> {
        self.allow(self.address, self.mapped_bytes(), Access::CU_MEM_ACCESS_FLAGS_PROT_READ)
    }

    /// It gives up the handle: the mapping keeps the memory.
    fn map(&mut self, handle: sys::CUmemGenericAllocationHandle, bytes: usize, access: Access) -> Result<()> {
        let start = self.address + self.mapped_bytes() as u64;
        assert!(self.mapped_bytes() + bytes <= self.reserved, "enough addresses were reserved");
        // SAFETY: those addresses are reserved and unused, and the handle is not used again.
        unsafe { call!(cuMemMap(start, bytes, 0, handle, 0)).and(call!(cuMemRelease(handle))) }?;
        self.block_sizes.push(bytes);
        self.allow(start, bytes, access)
    }

    fn allow(&self, start: u64, bytes: usize, flags: Access) -> Result<()> {
        self.device.bind()?;
        // SAFETY: the pointer is valid for the call.
        unsafe {
            call!(cuMemSetAccess(start, bytes, &sys::CUmemAccessDesc { location: self.device.location(), flags }, 1))
        }
    }
}

impl Drop for ShareableMemory {
    fn drop(&mut self) {
        let mut start = self.address;
        let _ = self.device.bind();
        for &bytes in &self.block_sizes {
            // SAFETY: this is the mapping's one owner.
            let _ = unsafe { call!(cuMemUnmap(start, bytes)) };
            start += bytes as u64;
        }
        // SAFETY: nothing is mapped there any more.
        let _ = unsafe { call!(cuMemAddressFree(self.address, self.reserved)) };
    }
}
