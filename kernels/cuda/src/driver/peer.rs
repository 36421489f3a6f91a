//! Another process's memory, on this card or another of the same host.

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};

use super::{Device, Memory, call};
use crate::Result;

/// What a process on the same host needs to open some memory.
pub type PeerName = [u8; 64];

pub struct PeerMemory {
    pub address: u64,
    device: Device,
}

impl PeerMemory {
    pub fn name_of(device: Device, memory: &Memory) -> Result<PeerName> {
        let mut handle = CUipcMemHandle { reserved: [0; _] };
        device.bind()?;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuIpcGetMemHandle(&raw mut handle, memory.address)) }?;
        Ok(bytemuck::cast(handle.reserved))
    }

    pub fn open(device: Device, name: PeerName) -> Result<Self> {
        let (mut address, handle) = (0, CUipcMemHandle { reserved: bytemuck::cast(name) });
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        device.bind()?;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuIpcOpenMemHandle_v2(&raw mut address, handle, flags)) }?;
        Ok(Self { address, device })
    }
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's one owner.
        let _ = self.device.bind().and_then(|()| unsafe { call!(cuIpcCloseMemHandle(self.address)) });
    }
}
