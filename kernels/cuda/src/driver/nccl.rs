//! A communicator that never blocks, so that a dead peer cannot hold a thread. cudarc's own safe one does block.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null;

use bulkhead_ops::Halt;
use cudarc::nccl::sys::{self, ncclDataType_t::ncclUint8, ncclResult_t};

use super::nccl_lock::NcclGuard;
use super::{Device, Handle, Stream, Wait, driver_version, poll, text, wait_for_ever};
use crate::Result;

/// 2.18, by which non-blocking communicators and their configuration had settled.
const OLDEST_NCCL: i32 = 21_800;
/// 2.30, whose layout cudarc has. An older library reads the fields that it knows.
const CONFIG_VERSION: u32 = 23_000;
const CONFIG_MAGIC: u32 = 0xcafe_beef;
const UNSET: i32 = i32::MIN;

/// Loads NCCL, or says what to install.
pub fn nccl_version() -> Result<String> {
    let cuda = driver_version()?.0.min(13);
    let advice = format!("install libnccl2, or `pip install --upgrade nvidia-nccl-cu{cuda}` in the active environment");
    let mut version = 0;
    // SAFETY: loading it runs only its own initialisers, and the pointer is valid for the call.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Halt::Device(format!("NCCL (libnccl.so.2) was not found; {advice}")));
        }
        check("ncclGetVersion", sys::ncclGetVersion(&raw mut version))?;
    }
    if version < OLDEST_NCCL {
        return Err(Halt::Device(format!("NCCL is older than 2.18; {advice}")));
    }
    Ok(format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
}

/// Names one communicator. One of its members makes it, and passes it to the others.
#[derive(Clone, Copy)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    pub fn new() -> Result<Self> {
        nccl_version()?;
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is valid for the call.
        check("ncclGetUniqueId", unsafe { sys::ncclGetUniqueId(&raw mut id) })?;
        Ok(Self(id.internal.map(|byte| byte.to_ne_bytes()[0])))
    }
}

/// Dropping it aborts it, which ends its kernels whatever its peers do. Drop any graph that uses it first, since the
/// abort waits for those.
///
/// It must be locked for each call, and for each launch of a graph that has a call, until that work is over.
pub struct Communicator {
    handle: Handle<sys::ncclComm>,
    rank: usize,
    ranks: usize,
    device: Device,
    guard: RefCell<Option<NcclGuard>>,
}

impl Communicator {
    /// `most_blocks` bounds the multiprocessors that its kernels take.
    pub fn join(
        device: Device,
        id: NcclId,
        (rank, ranks): (usize, usize),
        most_blocks: Option<i32>,
        wait: Wait,
    ) -> Result<Self> {
        nccl_version()?;
        device.bind()?;
        let mut config = sys::ncclConfig_t {
            size: size_of::<sys::ncclConfig_t>(),
            magic: CONFIG_MAGIC,
            version: CONFIG_VERSION,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: most_blocks.map_or(UNSET, |_| 1),
            maxCTAs: most_blocks.unwrap_or(UNSET),
            netName: null(),
            splitShare: UNSET,
            trafficClass: UNSET,
            commName: null(),
            collnetEnable: UNSET,
            CTAPolicy: UNSET,
            shrinkShare: UNSET,
            nvlsCTAs: UNSET,
            nChannelsPerNetPeer: UNSET,
            nvlinkCentricSched: UNSET,
            graphUsageMode: UNSET,
            numRmaCtx: UNSET,
            maxP2pPeers: UNSET,
        };
        let id = sys::ncclUniqueId { internal: id.0.map(|byte| std::ffi::c_char::from_ne_bytes([byte])) };
        let guard = NcclGuard::acquire(device, wait)?;
        let handle = Handle::create(|handle| {
            // SAFETY: the pointers are valid for the call, and the configuration is copied.
            let started =
                unsafe { sys::ncclCommInitRankConfig(handle, ranks as i32, id, rank as i32, &raw mut config) };
            check("ncclCommInitRankConfig", started).map(drop)
        })?;
        // Connecting takes seconds, on a thread of NCCL's own, and launches nothing.
        drop(guard);
        let communicator = Self { handle, rank, ranks, device, guard: RefCell::new(None) };
        poll(wait, || communicator.is_ready())?;
        Ok(communicator)
    }

    /// It does nothing if it has the lock already.
    pub fn lock(&self, wait: Wait) -> Result<()> {
        if self.guard.borrow().is_none() {
            self.guard.replace(Some(NcclGuard::acquire(self.device, wait)?));
        }
        Ok(())
    }

    pub fn unlock(&self) {
        self.guard.take();
    }

    /// Whether it holds a lock that another communicator is waiting for.
    pub fn is_in_the_way(&self) -> bool {
        self.guard.borrow().as_ref().is_some_and(NcclGuard::is_wanted)
    }

    fn locked(&self) -> sys::ncclComm_t {
        assert!(self.guard.borrow().is_some(), "a communicator is locked before it is used");
        self.handle.0
    }

    /// `buffer` has a slot of `bytes` for each rank, and this rank's is filled.
    pub fn all_gather(&self, buffer: u64, bytes: usize, stream: &Stream, wait: Wait) -> Result<()> {
        let own = pointer(buffer + (self.rank * bytes) as u64);
        let stream = stream.bound()?.cast();
        // SAFETY: the handles are alive, and the last call on this communicator is over.
        let started = unsafe { sys::ncclAllGather(own, pointer(buffer), bytes, ncclUint8, self.locked(), stream) };
        self.await_launch("ncclAllGather", started, wait)
    }

    /// Both buffers have a slot of `bytes` for each rank. The first call connects the ranks, so it is not captured.
    pub fn all_to_all(&self, [from, to]: [u64; 2], bytes: usize, stream: &Stream, wait: Wait) -> Result<()> {
        let (stream, own) = (stream.bound()?.cast(), self.locked());
        // SAFETY: as for `all_gather`. The group is ended whatever happens in it.
        let (added, started) = unsafe {
            check("ncclGroupStart", sys::ncclGroupStart())?;
            let added = (0..self.ranks).try_for_each(|peer| {
                let slot = |buffer| pointer(buffer + (peer * bytes) as u64);
                check("ncclSend", sys::ncclSend(slot(from), bytes, ncclUint8, peer as i32, own, stream))?;
                check("ncclRecv", sys::ncclRecv(slot(to), bytes, ncclUint8, peer as i32, own, stream)).map(drop)
            });
            (added, sys::ncclGroupEnd())
        };
        added.and_then(|()| self.await_launch("ncclGroupEnd", started, wait))
    }

    pub fn send(&self, from: u64, bytes: usize, peer: usize, stream: &Stream, wait: Wait) -> Result<()> {
        let stream = stream.bound()?.cast();
        // SAFETY: as for `all_gather`.
        let started = unsafe { sys::ncclSend(pointer(from), bytes, ncclUint8, peer as i32, self.locked(), stream) };
        self.await_launch("ncclSend", started, wait)
    }

    pub fn receive(&self, to: u64, bytes: usize, peer: usize, stream: &Stream, wait: Wait) -> Result<()> {
        let stream = stream.bound()?.cast();
        // SAFETY: as for `all_gather`.
        let started = unsafe { sys::ncclRecv(pointer(to), bytes, ncclUint8, peer as i32, self.locked(), stream) };
        self.await_launch("ncclRecv", started, wait)
    }

    /// Waits until the stream is idle, and watches for errors meanwhile.
    pub fn finish(&self, stream: &Stream, wait: Wait) -> Result<()> {
        poll(wait, || Ok(stream.is_idle()? & self.is_ready()?))
    }

    /// Until a call is really on its stream, nothing else may be put there.
    fn await_launch(&self, function: &str, started: ncclResult_t, wait: Wait) -> Result<()> {
        if check(function, started)? { Ok(()) } else { poll(wait, || self.is_ready()) }
    }

    /// It is an error if the communicator has failed.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the handle is alive, and the pointer is valid for the call.
        check("ncclCommGetAsyncError", unsafe { sys::ncclCommGetAsyncError(self.handle.0, &raw mut state) })?;
        check("NCCL", state)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // Whoever holds the lock gives it up within a timeout, or when the epoch ends.
        let _ = self.lock(&wait_for_ever);
        // SAFETY: this is its one owner.
        let _ = unsafe { sys::ncclCommAbort(self.handle.0) };
    }
}

fn pointer(address: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(address as usize)
}

/// Whether the call is over.
fn check(function: &str, result: ncclResult_t) -> Result<bool> {
    match result {
        ncclResult_t::ncclSuccess => Ok(true),
        ncclResult_t::ncclInProgress => Ok(false),
        error => {
            // SAFETY: both return strings that NCCL keeps, and the second ignores its communicator.
            let (kind, detail) =
                unsafe { (text(sys::ncclGetErrorString(error)), text(sys::ncclGetLastError(std::ptr::null_mut()))) };
            Err(Halt::Device(format!("{function} failed: {kind}: {}", detail.trim())))
        }
    }
}
