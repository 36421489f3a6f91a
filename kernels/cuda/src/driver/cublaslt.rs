//! cuBLASLt, for bf16 products. It is optional, and is used only where it gives the plain kernel's bits.

use std::ffi::c_void;
use std::ptr::{from_ref, without_provenance_mut};

use bulkhead_ops::Halt;
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Operation, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType,
};
use serde::{Deserialize, Serialize};

use super::{Device, Handle, Memory, Stream};
use crate::Result;

/// What NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Of a rank's first column, in bf16.
const OUT_ALIGNMENT_BYTES: u32 = 32;
const MOST_ALGORITHMS: usize = 4;

/// `None` if it is not installed.
pub fn cublaslt_version() -> Option<usize> {
    // SAFETY: loading it runs only its own initialisers.
    unsafe { sys::is_culib_present().then(|| sys::cublasLtGetVersion()) }
}

/// It means something only to the version of the library that gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Algorithm([u64; 8]);

/// `out = x * weights^T`, each of them row by row.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub rows: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub x: u64,
    pub weights: u64,
    pub out: u64,
    /// In values.
    pub out_stride: usize,
    pub is_out_bf16: bool,
    pub adds: bool,
}

pub struct CublasLt {
    handle: Owned<sys::cublasLtContext>,
    workspace: Memory,
}

/// An object of the library's, with the function that destroys it.
struct Owned<T>(Handle<T>, unsafe fn(*mut T) -> sys::cublasStatus_t);

struct Descriptors {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// The weights, `x` and `out`.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match sys::$function($($argument),*) {
            sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(Halt::Device(format!("{} failed: {status:?}", stringify!($function)))),
        }
    };
}

impl CublasLt {
    pub fn new(device: Device) -> Result<Self> {
        let workspace = Memory::new(device, WORKSPACE_BYTES, "cuBLASLt")?;
        // SAFETY: the pointer is valid for the call.
        let handle = Handle::create(|handle| unsafe { call!(cublasLtCreate(handle)) })?;
        Ok(Self { handle: Owned(handle, sys::cublasLtDestroy), workspace })
    }

    /// The library's best guesses among those that do not split a sum.
    pub fn algorithms(&self, matmul: &Matmul) -> Result<Vec<Algorithm>> {
        const NO_REDUCTION: u32 = 0;
        let Descriptors { operation, layouts } = Descriptors::new(matmul)?;
        let [weights, x, out] = layouts.each_ref().map(Owned::get);
        // SAFETY: the handles are alive, each attribute has its documented size, and zeros are a valid result.
        unsafe {
            let preference = Handle::create(|preference| call!(cublasLtMatmulPreferenceCreate(preference)))?;
            let preference = Owned(preference, sys::cublasLtMatmulPreferenceDestroy);
            let prefer = |which, bytes: &[u8]| {
                call!(cublasLtMatmulPreferenceSetAttribute(preference.get(), which, bytes.as_ptr().cast(), bytes.len()))
            };
            prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &WORKSPACE_BYTES.to_ne_bytes())?;
            prefer(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &NO_REDUCTION.to_ne_bytes())?;
            prefer(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &OUT_ALIGNMENT_BYTES.to_ne_bytes())?;
            prefer(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &OUT_ALIGNMENT_BYTES.to_ne_bytes())?;
            let mut found = std::mem::zeroed::<[sys::cublasLtMatmulHeuristicResult_t; MOST_ALGORITHMS]>();
            let mut count = 0;
            let handle = self.handle.get();
            let operation = operation.get();
            let preference = preference.get();
            let most = found.len() as i32;
            // It is an error if there is none.
            let _ = sys::cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation,
                weights,
                x,
                out,
                out,
                preference,
                most,
                found.as_mut_ptr(),
                &raw mut count,
            );
            Ok(found[..count as usize].iter().map(|result| Algorithm(result.algo.data)).collect())
        }
    }

    pub fn multiply(&self, matmul: &Matmul, algorithm: Algorithm, stream: &Stream) -> Result<()> {
        let Descriptors { operation, layouts } = Descriptors::new(matmul)?;
        let [weights_layout, x_layout, out_layout] = layouts.each_ref().map(Owned::get);
        let [weights, x, out, workspace] = [matmul.weights, matmul.x, matmul.out, self.workspace.address]
            .map(|address| without_provenance_mut::<c_void>(address as usize));
        let alpha = 1.0_f32;
        let beta = f32::from(matmul.adds);
        let algorithm = sys::cublasLtMatmulAlgo_t { data: algorithm.0 };
        // SAFETY: the handles are alive, and what is on the host is read before the call returns.
        unsafe {
            call!(cublasLtMatmul(
                self.handle.get(),
                operation.get(),
                from_ref(&alpha).cast(),
                weights,
                weights_layout,
                x,
                x_layout,
                from_ref(&beta).cast(),
                out,
                out_layout,
                out,
                out_layout,
                &raw const algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream.bound()?.cast()
            ))
        }
    }
}

impl Descriptors {
    /// The library counts column by column, so to it this is `out^T = (weights^T)^T * x^T`.
    fn new(&Matmul { rows, outputs, inputs, out_stride, is_out_bf16, .. }: &Matmul) -> Result<Self> {
        const TRANSPOSE: i32 = 1;
        let [bf16, f32] = [cudaDataType::CUDA_R_16BF, cudaDataType::CUDA_R_32F];
        let layout = |kind, height: usize, width: usize, stride: usize| {
            // SAFETY: the pointer is valid for the call.
            Handle::create(|layout| unsafe {
                call!(cublasLtMatrixLayoutCreate(layout, kind, height as u64, width as u64, stride as i64))
            })
            .map(|layout| Owned(layout, sys::cublasLtMatrixLayoutDestroy))
        };
        // SAFETY: the pointers are valid for each call, and the attribute has its documented size.
        let operation = unsafe {
            let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            let operation = Handle::create(|operation| call!(cublasLtMatmulDescCreate(operation, compute, f32)))?;
            let operation = Owned(operation, sys::cublasLtMatmulDescDestroy);
            let which = Operation::CUBLASLT_MATMUL_DESC_TRANSA;
            call!(cublasLtMatmulDescSetAttribute(
                operation.get(),
                which,
                from_ref(&TRANSPOSE).cast(),
                size_of::<i32>()
            ))?;
            operation
        };
        let out = layout(if is_out_bf16 { bf16 } else { f32 }, outputs, rows, out_stride)?;
        Ok(Self {
            operation,
            layouts: [layout(bf16, inputs, outputs, inputs)?, layout(bf16, inputs, rows, inputs)?, out],
        })
    }
}

impl<T> Owned<T> {
    fn get(&self) -> *mut T {
        self.0.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is its one owner, and the function is the one for its type.
        let _ = unsafe { (self.1)(self.0.0) };
    }
}
