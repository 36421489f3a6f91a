//! Puts recorded launches on the card's streams, directly or as graphs, and waits in a way that an epoch's end can
//! stop.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use bulkhead_ops::{Alone, Collective, Halt};

use crate::Result;
use crate::driver::{Communicator, CublasLt, Device, Event, Graph, NcclId, Pinned, Pointer, Stream, Wait, poll};
use crate::recorder::{Item, NcclCall};
use crate::step::{Bucket, Staging};
use crate::variants::LaunchMode;

/// A launch blocks when about a thousand are waiting, and behind a dead peer's collective that would be for ever.
const LAUNCHES_AHEAD: usize = 384;
/// A peer's death can show as an error before its epoch is ended. This rank is at fault only if that does not happen.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);
/// NCCL shows no progress while it connects, so the watchdog is kept off for this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);
/// A capture cannot be ended while NCCL is still adding to it, so an epoch's end does not stop this wait. With
/// `NCCL_GRAPH_REGISTER=0` it waits for no peer.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(5);

/// A forward pass for one bucket.
enum Program {
    Graph(Graph),
    Launches(Vec<Item>, LaunchMode),
}

pub struct Queue {
    device: Device,
    /// These two come before the communicator, to be dropped before it.
    programs: HashMap<Bucket, Program>,
    /// Each collective by itself, for steps that are not graphs: each call outside a graph starts a thread in NCCL.
    /// `None` if graphs are not to be used.
    gathers: Option<RefCell<HashMap<NcclCall, Graph>>>,
    communicator: Option<Communicator>,
    epoch: Box<dyn Collective>,
    cublaslt: OnceCell<CublasLt>,
    pub compute: Stream,
    uploads: Stream,
    downloads: Stream,
    /// Nothing runs on it.
    captures: Stream,
    event: Event,
    /// While it is not zero, no kernel waits for a peer.
    stop: Pinned,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.set_stop(true);
    }
}

impl Queue {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self {
            device,
            programs: HashMap::new(),
            gathers: None,
            communicator: None,
            epoch: Box::new(Alone),
            cublaslt: OnceCell::new(),
            compute: Stream::new(device, false)?,
            uploads: Stream::new(device, true)?,
            downloads: Stream::new(device, true)?,
            captures: Stream::new(device, false)?,
            event: Event::new(device)?,
            stop: Pinned::new(device, size_of::<u32>())?,
        })
    }

    pub fn cublaslt(&self) -> Result<&CublasLt> {
        if self.cublaslt.get().is_none() {
            let _ = self.cublaslt.set(CublasLt::new(self.device)?);
        }
        Ok(self.cublaslt.get().expect("it was just set"))
    }

    /// Ends the last epoch, and begins one as rank `rank` of `ranks`. It returns whether every rank `wants_graphs`.
    pub fn connect(
        &mut self,
        epoch: Box<dyn Collective>,
        (rank, ranks): (usize, usize),
        wants_graphs: bool,
        progress: &dyn Fn(),
    ) -> Result<bool> {
        self.abort()?;
        self.epoch = epoch;
        let id = if rank == 0 { NcclId::new()? } else { NcclId([0; _]) };
        let own = [&[wants_graphs.into()], &id.0[..]].concat();
        let all = self.tell_peers(&own, ranks)?;
        let id = all[0][1..].try_into().expect("it is as long as this rank's");
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let wait: Wait = &|is_over| {
            self.epoch.wait(&mut || {
                progress();
                is_over() || Instant::now() > deadline
            })?;
            let late = || Halt::Device(format!("NCCL did not connect the group's ranks in {CONNECT_TIMEOUT:?}"));
            if Instant::now() > deadline { Err(late()) } else { Ok(()) }
        };
        self.communicator = Some(Communicator::join(self.device, NcclId(id), (rank, ranks), None, wait)?);
        self.gathers = all.iter().all(|part| part[0] == 1).then(RefCell::default);
        Ok(self.gathers.is_some())
    }

    /// Returns what each rank has told, through the hosts. All tell as much.
    pub fn tell_peers(&mut self, own: &[u8], ranks: usize) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![own.to_vec(); ranks];
        self.epoch.all_gather(own, &mut all)?;
        Ok(all)
    }

    /// Runs these outside any graph, and waits for them. NCCL may have to connect first, which shows no progress.
    pub fn run_and_finish(&self, items: &[Item], progress: &dyn Fn()) -> Result<()> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let wait: Wait = &|is_over| {
            self.wait(&mut || {
                (Instant::now() < deadline).then(progress);
                is_over()
            })
        };
        self.issue(items, false, &self.compute, wait)?;
        self.communicator.as_ref().ok_or(Halt::Aborted)?.finish(&self.compute, wait)
    }

    /// Runs kernels that wait for peers, and stops them if they take longer than this.
    pub fn run_for_at_most(&mut self, items: &[Item], limit: Duration, progress: &dyn Fn()) -> Result<()> {
        let deadline = Instant::now() + limit;
        self.issue(items, false, &self.compute, &|is_over| self.wait(is_over))?;
        poll(&|is_over| self.wait(is_over), || {
            progress();
            Ok(self.compute.is_idle()? || Instant::now() > deadline)
        })?;
        self.stop_and_finish()
    }

    pub fn stop_word(&self) -> Pointer<u32> {
        Pointer::at(self.stop.as_ptr().addr() as u64)
    }

    fn set_stop(&mut self, stops: bool) {
        // SAFETY: it is this queue's own byte. The write is volatile because only the card reads it.
        unsafe { self.stop.as_mut_ptr().write_volatile(stops.into()) };
    }

    fn stop_and_finish(&mut self) -> Result<()> {
        self.set_stop(true);
        let outcome = self.finish();
        self.set_stop(false);
        outcome
    }

    /// Takes the card's NCCL lock, and keeps it until [`Self::unlock`]. A hand-off that is waiting for it goes first.
    pub fn lock(&self) -> Result<()> {
        let Some(communicator) = &self.communicator else { return Ok(()) };
        if communicator.is_in_the_way() {
            communicator.finish(&self.compute, &|is_over| self.wait(is_over))?;
            communicator.unlock();
        }
        communicator.lock(&|is_over| self.wait(is_over))
    }

    /// Nothing may be running.
    pub fn unlock(&self) {
        self.communicator.iter().for_each(Communicator::unlock);
    }

    pub fn has_program(&self, bucket: Bucket) -> bool {
        self.programs.contains_key(&bucket)
    }

    pub fn add_program(&mut self, bucket: Bucket, items: Vec<Item>, mode: LaunchMode) -> Result<()> {
        let program = if mode.graphs {
            Program::Graph(self.capture(&items, mode.dependent)?)
        } else {
            Program::Launches(items, mode)
        };
        self.programs.insert(bucket, program);
        Ok(())
    }

    pub fn run_program(&self, bucket: Bucket) -> Result<()> {
        match &self.programs[&bucket] {
            Program::Graph(graph) => self.compute.replay(graph),
            Program::Launches(items, mode) => self.run(items, mode.dependent),
        }
    }

    /// The first launch is never a dependent one, so any of them may read what came before the list.
    pub fn run(&self, items: &[Item], is_dependent: bool) -> Result<()> {
        let wait: Wait = &|is_over| self.wait(is_over);
        let Some(communicator) = &self.communicator else {
            return self.issue(items, is_dependent, &self.compute, wait);
        };
        for (index, batch) in items.chunks(LAUNCHES_AHEAD).enumerate() {
            if index > 0 {
                communicator.finish(&self.compute, wait)?;
            }
            for run in batch.split_inclusive(|item| matches!(item, Item::Nccl(_))) {
                let (Some((Item::Nccl(call), kernels)), Some(graphs)) = (run.split_last(), &self.gathers) else {
                    self.issue(run, is_dependent, &self.compute, wait)?;
                    continue;
                };
                self.issue(kernels, is_dependent, &self.compute, wait)?;
                if !graphs.borrow().contains_key(call) {
                    graphs.borrow_mut().insert(*call, self.capture(&[Item::Nccl(*call)], false)?);
                }
                self.compute.replay(&graphs.borrow()[call])?;
            }
        }
        Ok(())
    }

    /// What is run from now on finds the staged arrays.
    ///
    /// # Safety
    /// As for [`Staging::send`].
    pub unsafe fn upload(&self, staging: &mut Staging) -> Result<()> {
        // SAFETY: the caller promises it.
        unsafe { staging.send(&self.uploads) }?;
        self.compute.follow(&self.uploads, &self.event)
    }

    /// Copies these after all that has been run so far, and beside what is run next.
    ///
    /// # Safety
    /// Nothing may use `bytes` until [`Self::await_download`] is true, or until an abort.
    pub unsafe fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        self.downloads.follow(&self.compute, &self.event)?;
        // SAFETY: the caller promises it.
        if bytes.is_empty() { Ok(()) } else { unsafe { self.downloads.download(from, bytes) } }
    }

    /// It is false if `is_interrupted` came true first.
    pub fn await_download(&self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<bool> {
        let mut is_over = false;
        poll(&|is_over| self.wait(is_over), || {
            // After an error, collectives may have ended with nothing in their buffers.
            is_over =
                self.downloads.is_idle()? & self.communicator.as_ref().map_or(Ok(true), Communicator::is_ready)?;
            Ok(is_over || is_interrupted())
        })?;
        Ok(is_over)
    }

    /// Tells the end of an epoch from this rank's own failure, and in the first case makes ready for the next.
    pub fn give_up(&mut self, halt: Halt) -> Halt {
        let since = Instant::now();
        let has_epoch_ended = halt == Halt::Aborted
            || self.compute.is_idle().is_ok()
                && (self.epoch.wait(&mut || {
                    std::thread::sleep(Duration::from_millis(1));
                    since.elapsed() > BENEFIT_OF_DOUBT
                }))
                .is_err();
        if has_epoch_ended { self.abort().err().unwrap_or(Halt::Aborted) } else { halt }
    }

    /// What is left of the step runs on garbage, into pages of an epoch that is over.
    pub fn abort(&mut self) -> Result<()> {
        self.set_stop(true);
        self.programs.clear();
        self.gathers = None;
        self.communicator = None;
        self.stop_and_finish()
    }

    /// Only with no collective under way.
    pub fn finish(&self) -> Result<()> {
        [&self.uploads, &self.compute, &self.downloads].into_iter().try_for_each(Stream::finish)
    }

    fn wait(&self, is_over: &mut dyn FnMut() -> bool) -> Result<()> {
        Ok(self.epoch.wait(is_over)?)
    }

    fn capture(&self, items: &[Item], is_dependent: bool) -> Result<Graph> {
        let wait: Wait = &|is_over| {
            let deadline = Instant::now() + CAPTURE_TIMEOUT;
            while !is_over() {
                if Instant::now() > deadline {
                    return Err(Halt::Device(format!(
                        "NCCL did not add a collective to a graph in {CAPTURE_TIMEOUT:?}"
                    )));
                }
            }
            Ok(())
        };
        // It allocates, which a capture might not allow.
        if items.iter().any(|item| matches!(item, Item::CublasLt(..))) {
            self.cublaslt()?;
        }
        self.captures.capture(|| self.issue(items, is_dependent, &self.captures, wait))
    }

    /// Only our own kernels keep the rules of dependent launch.
    fn issue(&self, items: &[Item], is_dependent: bool, stream: &Stream, wait: Wait) -> Result<()> {
        let mut follows_kernel = false;
        let communicator = || self.communicator.as_ref().ok_or(Halt::Aborted);
        for item in items {
            match item {
                Item::Kernel(launch) => launch.start(stream, is_dependent && follows_kernel)?,
                Item::CublasLt(matmul, algorithm) => self.cublaslt()?.multiply(matmul, *algorithm, stream)?,
                &Item::Nccl(NcclCall::AllGather { buffer, bytes }) => {
                    communicator()?.all_gather(buffer, bytes, stream, wait)?
                }
                &Item::Nccl(NcclCall::AllToAll { from, to, bytes }) => {
                    communicator()?.all_to_all([from, to], bytes, stream, wait)?
                }
            }
            follows_kernel = matches!(item, Item::Kernel(_));
        }
        Ok(())
    }
}
