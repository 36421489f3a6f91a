//! A thin layer over cudarc's raw bindings. Every failure is an error that names its call.
//!
//! Device memory is outside Rust's memory model, so its addresses are plain numbers here. A wrong one is a CUDA
//! error, which ends the rank.

mod cublaslt;
mod memory;
mod module;
mod nccl;
mod nccl_lock;
mod nvrtc;
mod peer;
mod pointer;
mod shareable;
mod stream;

use std::ffi::CStr;
use std::time::{Duration, Instant};

use bulkhead_ops::Halt;
pub use cublaslt::{Algorithm, CublasLt, Matmul, cublaslt_version};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
pub use memory::{Memory, Pinned, pin, unpin};
pub use module::{Function, Launch, Module};
pub use nccl::{Communicator, NcclId, nccl_version};
pub use nvrtc::{compile, nvrtc_for, nvrtc_version};
pub use peer::{PeerMemory, PeerName};
pub use pointer::Pointer;
use serde::{Deserialize, Serialize};
pub use shareable::ShareableMemory;
pub use stream::{Event, Graph, Stream};

use crate::Result;

/// CUDA 12.0, which has every call that is used here.
const OLDEST_DRIVER: (i32, i32) = (12, 0);
/// Ampere, the first with bf16 tensor cores.
const OLDEST_ARCHITECTURE: u32 = 80;

/// Calls its argument until that is true, or gives up with an error.
pub type Wait<'a> = &'a dyn Fn(&mut dyn FnMut() -> bool) -> Result<()>;

/// For a wait that is sure to end.
pub fn wait_for_ever(is_over: &mut dyn FnMut() -> bool) -> Result<()> {
    while !is_over() {}
    Ok(())
}

/// Calls a function of the driver.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

fn check(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let [mut name, mut meaning] = [c"unknown".as_ptr(); 2];
    // SAFETY: each call stores a static string, or null for a code that it does not know.
    let (name, meaning) = unsafe {
        let _ = (sys::cuGetErrorName(result, &raw mut name), sys::cuGetErrorString(result, &raw mut meaning));
        (text(name), text(meaning))
    };
    Err(Halt::Device(format!("{function} failed: {meaning} ({name})")))
}

/// # Safety
/// It must be null or a C string.
unsafe fn text(string: *const std::ffi::c_char) -> String {
    // SAFETY: the caller promises a C string.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into() }
}

/// Checks `is_ready` through `wait`. A step ends within milliseconds and is worth spinning for; the rest is not.
pub fn poll(wait: Wait, mut is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
    const SPIN_FOR: Duration = Duration::from_millis(50);
    let started = Instant::now();
    let mut outcome = Ok(false);
    wait(&mut || {
        outcome = is_ready();
        match outcome {
            Ok(false) if started.elapsed() < SPIN_FOR => std::thread::yield_now(),
            Ok(false) => std::thread::sleep(Duration::from_micros(200)),
            _ => return true,
        }
        false
    })?;
    outcome.map(drop)
}

pub const NO_DRIVER: &str = "no NVIDIA driver (libcuda.so.1) is installed";

/// The CUDA version that the driver is for. It loads the driver, or says what to install.
pub fn driver_version() -> Result<(i32, i32)> {
    let mut version = 0;
    let advice = "install NVIDIA driver 525 or later";
    // SAFETY: loading the driver runs only its own initialisers, and the pointer is valid for the call.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Halt::Device(format!("{NO_DRIVER}; {advice}")));
        }
        call!(cuDriverGetVersion(&raw mut version))?;
    }
    let major = version / 1000;
    let minor = version % 1000 / 10;
    if (major, minor) < OLDEST_DRIVER {
        return Err(Halt::Device(format!("the NVIDIA driver is too old: it is for CUDA {major}.{minor}; {advice}")));
    }
    Ok((major, minor))
}

pub fn card_count() -> Result<usize> {
    let mut count = 0;
    driver_version()?;
    // SAFETY: the driver is loaded, and the pointer is valid for the call.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            result => check("cuInit", result)?,
        }
        call!(cuDeviceGetCount(&raw mut count))?;
        Ok(count as usize)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub ordinal: usize,
    pub name: String,
    /// Such as "0000:3B:00.0".
    pub bus_id: String,
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: usize,
    pub free_bytes: u64,
    /// The most that a block can have.
    #[serde(default)]
    pub shared_bytes: usize,
    #[serde(default)]
    pub l2_bytes: usize,
}

/// A card's context, which lasts as long as the process.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    ordinal: usize,
    handle: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
}

/// An object of the driver's or of NCCL's.
#[derive(Debug)]
struct Handle<T>(*mut T);

// SAFETY: nothing is ever read through a handle on this side, and the libraries take them on any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`. A communicator, which may be used by only one thread at a time, is not `Sync` itself.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Handle<T> {
    fn create(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        create(&raw mut handle).map(|()| Self(handle))
    }
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = card_count()?;
        let mut handle = 0;
        if ordinal >= count {
            return Err(Halt::Device(format!("there is no cuda:{ordinal}: the driver shows {count} cards")));
        }
        // SAFETY: the driver is loaded, and the pointers are valid for each call.
        let context = Handle::create(|context| unsafe {
            call!(cuDeviceGet(&raw mut handle, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(context, handle))
        })
        .map_err(|error| Halt::Device(format!("cuda:{ordinal} cannot be used: {error}")))?;
        Ok(Self { ordinal, handle, context })
    }

    /// It is an error if the kernels cannot run on it.
    pub fn card(self) -> Result<Card> {
        let attribute = |which| self.attribute(which);
        let [mut name, mut bus_id] = [[0; 256]; 2];
        let handle = self.handle;
        // SAFETY: the driver is told of one byte less than there is, so each ends in a zero.
        let (name, bus_id) = unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            call!(cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), 255, handle))?;
            (text(name.as_ptr()), text(bus_id.as_ptr()))
        };
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let ordinal = self.ordinal;
        if architecture < OLDEST_ARCHITECTURE {
            let needed = format!("the kernels need sm_{OLDEST_ARCHITECTURE} (Ampere) or later");
            return Err(Halt::Device(format!("cuda:{ordinal} ({name}) is sm_{architecture}, and {needed}")));
        }
        Ok(Card {
            ordinal,
            name,
            bus_id,
            architecture,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            free_bytes: self.free_bytes()?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        })
    }

    fn attribute(self, which: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuDeviceGetAttribute(&raw mut value, which, self.handle)) }.map(|()| value as u32)
    }

    fn lack_of_memory(self, bytes: usize, purpose: &str, error: Halt) -> Halt {
        let (ordinal, wanted, free) = (self.ordinal, bytes.div_ceil(1 << 20), self.free_bytes().unwrap_or(0) >> 20);
        Halt::Device(format!("cuda:{ordinal} cannot give {wanted} MiB for {purpose}, with {free} MiB free: {error}"))
    }

    fn free_bytes(self) -> Result<u64> {
        let [mut free, mut total] = [0; 2];
        self.bind()?;
        // SAFETY: the pointers are valid for the call.
        unsafe { call!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) }.map(|()| free as u64)
    }

    /// Every call that needs a context comes after this, so that any thread may make it.
    fn bind(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context.0)) }
    }
}
