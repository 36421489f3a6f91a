//! Streams, and the copies, events and graphs that go on them.

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags, CUstreamCaptureMode};

use super::{Device, Handle, call, check};
use crate::Result;

#[derive(Debug)]
pub struct Stream {
    handle: Handle<sys::CUstream_st>,
    device: Device,
}

pub struct Event(Handle<sys::CUevent_st>);

pub struct Graph(Handle<sys::CUgraphExec_st>);

impl Stream {
    /// An urgent stream's blocks go before those that others have waiting.
    pub fn new(device: Device, urgent: bool) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let priority = -i32::from(urgent);
        device.bind()?;
        // SAFETY: the pointer is valid for the call.
        let handle = Handle::create(|stream| unsafe { call!(cuStreamCreateWithPriority(stream, flags, priority)) })?;
        Ok(Self { handle, device })
    }

    pub(super) fn bound(&self) -> Result<sys::CUstream> {
        self.device.bind().map(|()| self.handle.0)
    }

    /// Returns when they are there.
    pub fn write<T: bytemuck::NoUninit>(&self, values: &[T], to: u64) -> Result<()> {
        // SAFETY: the stream is finished before the values can change.
        unsafe { self.upload(bytemuck::cast_slice(values), to) }.and_then(|()| self.finish())
    }

    pub fn read<T: bytemuck::Pod>(&self, from: u64, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        // SAFETY: a copy to memory that is not pinned is over when it returns.
        unsafe { self.download(from, bytemuck::cast_slice_mut(&mut values)) }.map(|()| values)
    }

    /// # Safety
    /// If `bytes` is pinned, it must stay as it is until the stream has done this.
    pub unsafe fn upload(&self, bytes: &[u8], to: u64) -> Result<()> {
        // SAFETY: the driver stages bytes that are not pinned before it returns, and the caller keeps the others.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.bound()?)) }
    }

    /// # Safety
    /// Nothing may use `bytes` until the stream has done this.
    pub unsafe fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller leaves the bytes to the driver.
        unsafe { call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.bound()?)) }
    }

    /// What is put on this stream from now on comes after what is on `other` now.
    pub fn follow(&self, other: &Self, event: &Event) -> Result<()> {
        // SAFETY: the handles are alive.
        unsafe {
            call!(cuEventRecord(event.0.0, other.bound()?))?;
            call!(cuStreamWaitEvent(self.handle.0, event.0.0, 0))
        }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        match unsafe { sys::cuStreamQuery(self.bound()?) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("a kernel or a copy", result).map(|()| true),
        }
    }

    /// Only for a stream that has no collective on it, since nothing can interrupt this.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        check("a kernel or a copy", unsafe { sys::cuStreamSynchronize(self.bound()?) })
    }

    /// Makes a graph of what `record` puts on this stream, without running it.
    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // Relaxed, since other threads allocate meanwhile, and NCCL records from a thread of its own.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the handle is alive.
        unsafe { call!(cuStreamBeginCapture_v2(self.bound()?, mode)) }?;
        let recorded = record();
        // SAFETY: the handles are alive, the pointers are valid for each call, and the template is destroyed once.
        unsafe {
            let template = match Handle::create(|graph| call!(cuStreamEndCapture(self.handle.0, graph))) {
                Ok(template) => template,
                Err(error) => return recorded.and(Err(error)),
            };
            let graph =
                recorded.and_then(|()| Handle::create(|it| call!(cuGraphInstantiateWithFlags(it, template.0, 0))));
            call!(cuGraphDestroy(template.0))?;
            graph.map(Graph)
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the handles are alive.
        unsafe { call!(cuGraphLaunch(graph.0.0, self.bound()?)) }
    }
}

impl Event {
    pub fn new(device: Device) -> Result<Self> {
        device.bind()?;
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is valid for the call.
        Handle::create(|event| unsafe { call!(cuEventCreate(event, flags)) }).map(Self)
    }
}

macro_rules! destroy_on_drop {
    ($($owner:ty: $field:tt, $function:ident;)+) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                // SAFETY: this is its one owner. The driver keeps whatever is still running until that ends.
                let _ = unsafe { sys::$function(self.$field.0) };
            }
        }
    )+};
}

destroy_on_drop! {
    Stream: handle, cuStreamDestroy_v2;
    Event: 0, cuEventDestroy_v2;
    Graph: 0, cuGraphExecDestroy;
}
