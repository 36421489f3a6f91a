//! What a rank's actor and its compute thread share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use bulkhead_core::Epoch;
use bulkhead_core::protocol::{Activity, Heartbeat};
use bulkhead_ops::Aborted;
use bulkhead_platform::CoreBoard;

/// Epochs start at 1.
const NO_EPOCH: u64 = 0;

#[derive(Default)]
pub struct RankStatus {
    pub progress: Arc<AtomicU64>,
    /// Jobs and copies that have been given and are not finished.
    jobs: AtomicU32,
    waiting_for_peers: AtomicBool,
    epoch: AtomicU64,
    /// With this rank's slot.
    pub core_board: OnceLock<(Arc<CoreBoard>, usize)>,
    has_lent_cores: AtomicBool,
}

impl RankStatus {
    pub fn heartbeat(&self) -> Heartbeat {
        let activity = match (self.jobs.load(Relaxed), self.waiting_for_peers.load(Relaxed)) {
            (0, _) => Activity::Idle,
            (_, false) => Activity::Computing,
            (_, true) => Activity::WaitingForPeers,
        };
        Heartbeat { progress: self.progress.load(Relaxed), activity }
    }

    pub fn job_given(&self) {
        self.jobs.fetch_add(1, Relaxed);
    }

    pub fn job_done(&self) {
        self.jobs.fetch_sub(1, Relaxed);
    }

    pub fn set_epoch(&self, epoch: Option<Epoch>) {
        self.epoch.store(epoch.map_or(NO_EPOCH, |epoch| epoch.0), Relaxed);
    }

    pub fn check_epoch(&self, epoch: Epoch) -> Result<(), Aborted> {
        if self.epoch.load(Relaxed) == epoch.0 { Ok(()) } else { Err(Aborted) }
    }

    /// Counts time as progress for a while, during calls into a driver or a compiler, which show none of their own.
    pub fn excuse<T>(&self, work: impl FnOnce() -> T) -> T {
        const AT_MOST: Duration = Duration::from_secs(180);
        const BEAT: Duration = Duration::from_millis(50);
        let (working, is_over) = mpsc::channel::<()>();
        let started = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while is_over.recv_timeout(BEAT) == Err(mpsc::RecvTimeoutError::Timeout) && started.elapsed() < AT_MOST
                {
                    self.progress.fetch_add(1, Relaxed);
                }
            });
            let _working = working;
            work()
        })
    }

    pub fn wait_out(&self, epoch: Epoch) {
        let _ = self.wait_until(epoch, &mut || {
            std::thread::sleep(Duration::from_millis(1));
            false
        });
    }

    pub fn wait_until(&self, epoch: Epoch, is_over: &mut dyn FnMut() -> bool) -> Result<(), Aborted> {
        self.wait_for_peers(epoch, || is_over().then_some(()))
    }

    /// Leaves this rank's cores to the node's other ranks until its wait for peers is over.
    pub fn lend_cores(&self) {
        self.set_lent(true);
    }

    fn set_lent(&self, is_lent: bool) {
        if let Some((board, slot)) = self.core_board.get()
            && self.has_lent_cores.swap(is_lent, Relaxed) != is_lent
        {
            board.set_busy(*slot, !is_lent);
        }
    }

    /// Calls `attempt` until it gives something or the epoch ends, and meanwhile tells the watchdog whom to blame.
    pub fn wait_for_peers<T>(&self, epoch: Epoch, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Aborted> {
        self.waiting_for_peers.store(true, Relaxed);
        let outcome = loop {
            if let Some(outcome) = self.check_epoch(epoch).map(|()| attempt()).transpose() {
                break outcome;
            }
        };
        self.waiting_for_peers.store(false, Relaxed);
        self.set_lent(false);
        outcome
    }
}
