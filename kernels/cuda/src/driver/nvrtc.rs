//! Compiles to machine code. PTX would need a driver as new as the compiler.

use std::ffi::CString;
use std::ptr::null;

use bulkhead_ops::Halt;
use cudarc::nvrtc::sys::{self, nvrtcResult};

use super::{Handle, driver_version, text};
use crate::Result;

/// The first that is known to compile every kernel.
const OLDEST_NVRTC: (i32, i32) = (12, 0);

/// Loads NVRTC, or says what to install.
pub fn nvrtc_version() -> Result<(i32, i32)> {
    let [mut major, mut minor] = [0; 2];
    // SAFETY: loading it runs only its own initialisers, and the pointers are valid for the call.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Halt::Device(format!("NVRTC (libnvrtc.so) was not found; {}", advice())));
        }
        check(sys::nvrtcVersion(&raw mut major, &raw mut minor))?;
    }
    Ok((major, minor))
}

/// Its version, if it compiles what this driver can load, for cards of this architecture.
pub fn nvrtc_for(architecture: u32) -> Result<(i32, i32)> {
    let version @ (major, minor) = nvrtc_version()?;
    let (driver_major, driver_minor) = driver_version()?;
    let problem = if version < OLDEST_NVRTC {
        "is too old".into()
    } else if major > driver_major {
        format!("is too new for the driver, which is for CUDA {driver_major}.{driver_minor}")
    } else if !architectures()?.contains(&(architecture as i32)) {
        format!("does not know sm_{architecture}")
    } else {
        return Ok(version);
    };
    Err(Halt::Device(format!("NVRTC {major}.{minor} {problem}; {}", advice())))
}

fn advice() -> String {
    let (toolkit, wheel) = match driver_version() {
        Ok((12, _)) => (12, "nvidia-cuda-nvrtc-cu12"),
        _ => (13, "'nvidia-cuda-nvrtc<14'"),
    };
    format!("install the latest CUDA {toolkit} toolkit, or `pip install --upgrade {wheel}` in the active environment")
}

fn architectures() -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: the library is loaded, and the list has the length that it states.
    unsafe {
        check(sys::nvrtcGetNumSupportedArchs(&raw mut count))?;
        let mut list = vec![0; count as usize];
        check(sys::nvrtcGetSupportedArchs(list.as_mut_ptr())).map(|()| list)
    }
}

/// The machine code, and what the compiler had to say.
pub fn compile(source: &str, options: &[String]) -> Result<(Vec<u8>, String)> {
    let (major, minor) = nvrtc_version()?;
    let to_c = |text: &str| CString::new(text).expect("the source and the options have no zero byte");
    let source = to_c(source);
    let owned: Vec<_> = options.iter().map(|option| to_c(option)).collect();
    let options: Vec<_> = owned.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the strings outlive the program, each buffer has the size that NVRTC states, and it is destroyed once.
    unsafe {
        let mut program = Handle::create(|program| {
            check(sys::nvrtcCreateProgram(program, source.as_ptr(), c"bulkhead.cu".as_ptr(), 0, null(), null()))
        })?;
        let compiled = check(sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr()));
        let fetch = |size: unsafe fn(_, _) -> _, get: unsafe fn(_, _) -> _| {
            let mut bytes = 0;
            check(size(program.0, &raw mut bytes))?;
            let mut buffer = vec![0_u8; bytes];
            check(get(program.0, buffer.as_mut_ptr().cast())).map(|()| buffer)
        };
        let log = fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        let cubin = compiled.and_then(|()| fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN));
        let _ = sys::nvrtcDestroyProgram(&raw mut program.0);
        let explain = |error| Halt::Device(format!("NVRTC {major}.{minor} cannot compile the kernels: {error}: {log}"));
        Ok((cubin.map_err(explain)?, log))
    }
}

fn check(result: nvrtcResult) -> Result<()> {
    match result {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        // SAFETY: it returns a static string.
        error => Err(Halt::Device(unsafe { text(sys::nvrtcGetErrorString(error)) })),
    }
}
