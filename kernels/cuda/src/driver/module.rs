//! Machine code on a card, and one launch of one of its kernels.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID};

use super::{Device, Handle, Stream, call};
use crate::Result;

const MAX_ARGUMENT_WORDS: usize = 48;

/// It stays loaded as long as the process lives.
pub struct Module(Handle<sys::CUmod_st>, Device);

#[derive(Clone, Copy, Debug)]
pub struct Function {
    handle: Handle<sys::CUfunc_st>,
    threads: u32,
    shared_bytes: u32,
    /// The blocks that one multiprocessor holds at once.
    pub resident_blocks: usize,
}

#[derive(Clone, Copy)]
pub struct Launch {
    function: Function,
    pub grid: [u32; 3],
    arguments: [MaybeUninit<u64>; MAX_ARGUMENT_WORDS],
}

impl Module {
    pub fn load(device: Device, cubin: &[u8]) -> Result<Self> {
        device.bind()?;
        // SAFETY: the image is whole: it came from NVRTC, or passed the cache's checksum.
        let handle = Handle::create(|module| unsafe { call!(cuModuleLoadData(module, cubin.as_ptr().cast())) })?;
        Ok(Self(handle, device))
    }

    /// Its block's size is the launch bound that its source states.
    pub fn function(&self, name: &str, shared_bytes: usize) -> Result<Function> {
        let name = CString::new(name).expect("a kernel's name has no zero byte");
        let mut threads = 0;
        let mut resident = 0;
        self.1.bind()?;
        // SAFETY: the module is loaded, and the pointers are valid for each call.
        let handle = unsafe {
            let handle = Handle::create(|function| call!(cuModuleGetFunction(function, self.0.0, name.as_ptr())))?;
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(handle.0, limit, shared_bytes as i32))?;
            // Two kernels can share a multiprocessor only if they divide its cache in the same way.
            call!(cuFuncSetAttribute(handle.0, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
            call!(cuFuncGetAttribute(&raw mut threads, Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle.0))?;
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&raw mut resident, handle.0, threads, shared_bytes))?;
            handle
        };
        let resident_blocks = resident.max(1) as usize;
        Ok(Function { handle, threads: threads as u32, shared_bytes: shared_bytes as u32, resident_blocks })
    }
}

impl Function {
    /// `given` is the kernel's one parameter.
    pub fn launch<A: Copy>(self, grid: [usize; 3], given: A) -> Launch {
        const { assert!(size_of::<A>() <= 8 * MAX_ARGUMENT_WORDS && align_of::<A>() <= 8) };
        let mut arguments = [MaybeUninit::uninit(); MAX_ARGUMENT_WORDS];
        // SAFETY: it fits and is aligned, as was just asserted.
        unsafe { arguments.as_mut_ptr().cast::<A>().write(given) };
        Launch { function: self, grid: grid.map(|blocks| blocks as u32), arguments }
    }
}

impl Launch {
    pub fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }

    /// A dependent launch may start before the kernel ahead of it ends: see `await_earlier_kernels` in ptx.cuh.
    pub fn start(&self, stream: &Stream, is_dependent: bool) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut dependent = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            hStream: stream.bound()?,
            attrs: &raw mut dependent,
            numAttrs: is_dependent.into(),
        };
        let mut parameters = [self.arguments.as_ptr().cast_mut().cast()];
        // SAFETY: the kernel has one parameter, of the type that `arguments` was written as, and it is only read.
        unsafe {
            call!(cuLaunchKernelEx(&raw const config, self.function.handle.0, parameters.as_mut_ptr(), null_mut()))
        }
    }
}
