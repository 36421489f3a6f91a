//! The compute threads of one rank.
//!
//! A decode step is some 200 jobs of a few dozen microseconds, so workers spin between jobs. They yield while they
//! spin and park soon after the jobs stop, so that they neither hold up another process nor use an idle machine. A job
//! gains threads while it runs if another rank gives up its cores.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SPIN_FOR: Duration = Duration::from_micros(300);
const SPINS_PER_YIELD: u32 = 64;

// The gate: the job's number, whether workers may still enter it, and how many are inside.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const JOB: u64 = 1 << 17;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    allowance: Box<dyn Fn() -> usize + Send>,
    jobs_done: Arc<AtomicU64>,
}

struct Shared {
    gate: AtomicU64,
    /// Written only while the gate is shut and empty, and read only from inside it.
    task: UnsafeCell<Option<Task<'static>>>,
    /// Those in the present job.
    threads: AtomicUsize,
    /// Those that have a core. The others park at once.
    allowed: AtomicUsize,
    slots: Vec<Worker>,
    stopping: AtomicBool,
}

// SAFETY: the gate orders every access to `task`, and the rest is atomic.
unsafe impl Sync for Shared {}

/// Each thread has a run of consecutive tasks, so what it prefetches is its own. When that is done, it takes the far
/// half of another's.
#[derive(Default)]
#[repr(align(128))]
struct Worker {
    /// The next task in the lower half, and the end of the run in the upper.
    run: AtomicU64,
    parked: AtomicBool,
}

impl Worker {
    fn give(&self, tasks: Range<usize>) {
        self.run.store(tasks.start as u64 | (tasks.end as u64) << 32, Relaxed);
    }

    fn tasks(run: u64) -> Range<usize> {
        run as u32 as usize..(run >> 32) as usize
    }

    /// Only for the slot's own thread.
    fn take_next(&self) -> Option<usize> {
        Self::tasks(self.run.fetch_add(1, Relaxed)).next()
    }

    fn take_far_half(&self) -> Option<Range<usize>> {
        let half = |run| Self::tasks(run).len().div_ceil(2);
        let shortened = |run| (half(run) > 0).then(|| run - ((half(run) as u64) << 32));
        let run = self.run.fetch_update(Relaxed, Relaxed, shortened).ok()?;
        Some(Self::tasks(run).end - half(run)..Self::tasks(run).end)
    }
}

impl Pool {
    /// A pool of `threads`, counting the caller. A job uses as many of them as `allowance` returns, and
    /// adds one to `jobs_done`, which is how a watchdog tells slow from hung.
    pub fn new(threads: usize, allowance: impl Fn() -> usize + Send + 'static, jobs_done: Arc<AtomicU64>) -> Self {
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            task: UnsafeCell::new(None),
            threads: AtomicUsize::new(1),
            allowed: AtomicUsize::new(1),
            slots: (0..threads.max(1)).map(|_| Worker::default()).collect(),
            stopping: AtomicBool::new(false),
        });
        let start = |slot| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("compute-{slot}")).spawn(move || shared.serve(slot))
        };
        // A thread that the system refuses is one fewer to use.
        let workers = (1..threads).map_while(|slot| start(slot).ok()).collect();
        Self { shared, workers, allowance: Box::new(allowance), jobs_done }
    }

    /// A pool that always uses all its threads.
    pub fn fixed(threads: usize) -> Self {
        Self::new(threads, move || threads, Arc::default())
    }

    /// How many a job would use now.
    pub(crate) fn threads(&self) -> usize {
        let allowed = (self.allowance)().clamp(1, self.workers.len() + 1);
        if self.shared.allowed.load(Relaxed) != allowed {
            self.shared.allowed.store(allowed, Relaxed);
        }
        allowed
    }

    /// Calls `task` once with each index below `count`, and returns when all have finished. The threads start on
    /// equal runs of them.
    pub(crate) fn run(&self, count: usize, task: Task) {
        for index in 0..count {
            let threads = self.threads().min(count - index);
            if threads > 1 {
                self.run_on(threads, index..count, task);
                break;
            }
            task(index);
        }
        self.jobs_done.fetch_add(1, Relaxed);
    }

    pub(crate) fn map<T: Send, R: Send>(&self, items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.run(slots.len(), &|index| {
            let (item, result) = &mut *slots[index].lock().expect("each slot is locked once");
            *result = item.take().map(&work);
        });
        slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1).collect()
    }

    fn run_on(&self, threads: usize, tasks: Range<usize>, task: Task) {
        let shared = &*self.shared;
        let edge = |index: usize| tasks.start + index * tasks.len() / threads;
        for (index, slot) in shared.slots[..threads].iter().enumerate() {
            slot.give(edge(index)..edge(index + 1));
        }
        shared.threads.store(threads, Relaxed);
        // SAFETY: the gate is shut and empty, since a pool is not `Sync` and the last job waited for that. This
        // job waits too, and aborts on a panic, so no worker uses the borrow after it ends.
        unsafe { *shared.task.get() = Some(std::mem::transmute::<Task, Task<'static>>(task)) };
        shared.gate.fetch_add(JOB + OPEN, SeqCst);
        self.wake(1..threads);
        shared.work(0, &|index| {
            task(index);
            self.grow(tasks.len());
        });
        // Shutting the gate means never waiting for a worker that has not even been scheduled.
        shared.gate.fetch_and(!OPEN, Relaxed);
        let mut patience = Patience::default();
        while shared.gate.load(Acquire) & INSIDE != 0 {
            if !patience.spin() {
                thread::sleep(Duration::from_micros(20));
            }
        }
    }

    /// Lets in the threads that have gained a core since the job began. They take their tasks from the others.
    fn grow(&self, at_most: usize) {
        let shared = &*self.shared;
        let newcomers = shared.threads.load(Relaxed)..self.threads().min(at_most);
        if !newcomers.is_empty() {
            shared.slots[newcomers.clone()].iter().for_each(|slot| slot.give(0..0));
            shared.threads.store(newcomers.end, SeqCst);
            self.wake(newcomers);
        }
    }

    fn wake(&self, slots: Range<usize>) {
        for slot in slots.filter(|slot| self.shared.slots[*slot].parked.load(SeqCst)) {
            self.workers[slot - 1].thread().unpark();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, slot: usize) {
        let mut last_job = 0;
        let mut patience = Patience::default();
        while !self.stopping.load(Relaxed) {
            let gate = self.gate.load(SeqCst);
            let threads = self.threads.load(SeqCst);
            if gate & OPEN != 0 && gate / JOB != last_job && slot < threads {
                if self.gate.compare_exchange(gate, gate + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: this thread is inside the gate.
                    self.work(slot, unsafe { *self.task.get() }.expect("an open gate has a task"));
                    self.gate.fetch_sub(1, Release);
                    last_job = gate / JOB;
                    patience = Patience::default();
                }
            } else if slot >= self.allowed.load(Relaxed) || !patience.spin() {
                self.slots[slot].parked.store(true, SeqCst);
                if (self.gate.load(SeqCst), self.threads.load(SeqCst)) == (gate, threads) {
                    thread::park();
                    patience = Patience::default();
                }
                self.slots[slot].parked.store(false, Relaxed);
            }
        }
    }

    fn work(&self, own: usize, task: &dyn Fn(usize)) {
        struct AbortOnPanic;
        impl Drop for AbortOnPanic {
            fn drop(&mut self) {
                std::process::abort();
            }
        }
        let guard = AbortOnPanic;
        let slot = &self.slots[own];
        loop {
            std::iter::from_fn(|| slot.take_next()).for_each(task);
            let mut others = self.slots[own + 1..self.threads.load(Acquire)].iter().chain(&self.slots[..own]);
            let Some(tasks) = others.find_map(Worker::take_far_half) else { break };
            slot.give(tasks);
        }
        std::mem::forget(guard);
    }
}

#[derive(Default)]
struct Patience {
    spins: u32,
    since: Option<Instant>,
    spent: bool,
}

impl Patience {
    /// Waits a moment. It is false once spinning has gone on for too long.
    fn spin(&mut self) -> bool {
        self.spins = self.spins.wrapping_add(1);
        if self.spins.is_multiple_of(SPINS_PER_YIELD) {
            thread::yield_now();
            self.spent = self.since.get_or_insert_with(Instant::now).elapsed() > SPIN_FOR;
        }
        std::hint::spin_loop();
        !self.spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_while_the_allowance_changes_and_workers_park() {
        let turn = AtomicUsize::new(0);
        let pool = Pool::new(4, move || turn.fetch_add(1, Relaxed) % 5, Arc::default());
        for job in 0..3000 {
            let runs: Vec<_> = (0..job % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), &|index| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            if job % 300 == 0 {
                thread::sleep(4 * SPIN_FOR);
            }
        }
    }

    #[test]
    fn a_job_takes_up_cores_that_come_free_while_it_runs() {
        for at_first in [1, 2] {
            let allowed = Arc::new(AtomicUsize::new(at_first));
            let allowance = Arc::clone(&allowed);
            let pool = Pool::new(3, move || allowance.load(Relaxed), Arc::default());
            let (caller, third_has_come) = (thread::current().id(), AtomicBool::new(false));
            let began = Instant::now();
            pool.run(100_000, &|_| {
                if thread::current().id() == caller {
                    allowed.store(3, Relaxed);
                }
                third_has_come.fetch_or(thread::current().name() == Some("compute-2"), Relaxed);
                if !third_has_come.load(Relaxed) && began.elapsed() < Duration::from_secs(30) {
                    thread::sleep(Duration::from_millis(1));
                }
            });
            assert!(third_has_come.load(Relaxed));
        }
    }
}
