//! The compute thread: it loads the weights, then runs jobs in the order in which they were given.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bulkhead_core::protocol::{Mask, Plan, StepResult, Work};
use bulkhead_core::{Epoch, Fingerprint};
use bulkhead_cpu::{Cpu, KvPages, Pool};
use bulkhead_models::Blueprint;
use bulkhead_ops::{Collective, Executor, Halt, Model};
use bulkhead_platform::{CoreBoard, SharedMemory, usable_cores};
use bulkhead_proto::internal::Remark;
use bulkhead_telemetry::trace::Span;

use crate::host_tier::HostTier;
use crate::pages::Pages;
use crate::runner::Runner;
use crate::transfers::{Fence, Transfers};
use crate::vitals::Vitals;
use crate::{Config, Device, card, cpu_arithmetic, fingerprint};

/// A wait for masks looks this often at whether its epoch has ended.
const EPOCH_POLL: Duration = Duration::from_millis(10);

pub enum Job {
    /// Begins an epoch with the communicator that this makes.
    Join(Epoch, Box<dyn FnOnce() -> Box<dyn Collective> + Send>),
    Step(Epoch, Plan, Fence),
    Masks(Epoch, Vec<Mask>),
    ForgetSequences,
}

pub struct Loaded {
    pub fingerprint: Fingerprint,
    pub pages: Pages,
    pub heads: std::ops::Range<u32>,
    pub host_tier: Option<HostTier>,
    pub transfers: Transfers,
}

pub enum News {
    Loaded(Loaded),
    CannotLoad(anyhow::Error),
    Remark(Remark),
    Stepped(Epoch, StepResult),
}

pub struct ComputeThread {
    jobs: mpsc::Sender<Job>,
    vitals: Arc<Vitals>,
}

impl ComputeThread {
    pub fn start(config: Config, vitals: Arc<Vitals>, tell: impl Fn(News) + Send + 'static) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let board = Arc::new(CoreBoard::inherit(config.core_board.0)?);
        let thread = Self { jobs, vitals: Arc::clone(&vitals) };
        vitals.job_given();
        let worker = Worker { config, board, vitals, queue, tell: Box::new(tell) };
        std::thread::Builder::new()
            .name("compute-0".into())
            .spawn(move || worker.load_and_serve().unwrap_or_else(|error| (worker.tell)(News::CannotLoad(error))))?;
        Ok(thread)
    }

    pub fn give(&self, job: Job) {
        self.vitals.job_given();
        // The thread is gone only if loading failed, and then the process is about to exit.
        let _ = self.jobs.send(job);
    }
}

struct Worker {
    config: Config,
    board: Arc<CoreBoard>,
    vitals: Arc<Vitals>,
    queue: mpsc::Receiver<Job>,
    tell: Box<dyn Fn(News) + Send>,
}

/// What the thread has between two jobs.
struct Serving<B: Executor> {
    runner: Runner<B>,
    host_tier: Option<HostTier>,
    /// That of the last job that was begun.
    epoch: Epoch,
    /// The traces of each step that has not been collected.
    under_way: VecDeque<Vec<Span>>,
    /// It has been taken from the queue, and not begun.
    next: Option<Job>,
}

impl Worker {
    fn load_and_serve(&self) -> anyhow::Result<()> {
        let Config { place, pages, core_board: (_, seat), .. } = self.config;
        let (board, progress) = (Arc::clone(&self.board), &self.vitals.progress);
        board.set_busy(seat, true);
        let blueprint = Blueprint::open(&self.config.model, self.config.weights)?.with_int8(self.config.is_int8)?;
        match &self.config.device {
            &Device::Cpu(kernels) => {
                let pages = Arc::new(KvPages::new(blueprint.cache_shape(place), pages as usize)?);
                let pool = Pool::new(usable_cores(), move || board.share(seat), Arc::clone(progress));
                let cpu = Cpu::new(kernels, pool, Arc::clone(&pages), place.rank)?;
                let model = blueprint.load(&cpu, place, Arc::clone(progress))?;
                self.serve(&blueprint, (cpu, model), Pages::Cpu(pages), &cpu_arithmetic(kernels))
            }
            Device::Cuda(gpu) => {
                let card::Loaded { cuda, model, pages, arithmetic } =
                    card::load(&self.config, gpu, &blueprint, &self.vitals, &|remark| {
                        (self.tell)(News::Remark(remark))
                    })?;
                self.serve(&blueprint, (cuda, model), Pages::Cuda(pages), &arithmetic)
            }
        }
    }

    fn serve<B: Executor>(
        &self,
        blueprint: &Blueprint,
        (device, model): (B, Box<dyn Model<B>>),
        pages: Pages,
        arithmetic: &str,
    ) -> anyhow::Result<()> {
        let Config { place, core_board: (_, seat), keeps_host_tier, .. } = self.config;
        let start = |fd| HostTier::start(SharedMemory::inherit(fd)?, keeps_host_tier, &pages, Arc::clone(&self.vitals));
        let host_tier = self.vitals.excuse(|| self.config.host_tier.map(start).transpose())?;
        (self.tell)(News::Loaded(Loaded {
            fingerprint: fingerprint(blueprint.numerics_digest(), arithmetic),
            heads: blueprint.kv_heads(place),
            host_tier: host_tier.clone(),
            transfers: Transfers::start(&pages, Arc::clone(&self.vitals))?,
            pages,
        }));
        self.vitals.job_done();
        let runner = Runner::new(device, model);
        let mut serving =
            Serving { runner, host_tier, epoch: Epoch::default(), under_way: VecDeque::new(), next: None };
        loop {
            let outcome = if serving.under_way.is_empty() {
                let wait = |_| {
                    self.board.set_busy(seat, false);
                    self.queue.recv()
                };
                let Ok(job) = serving.next.take().map_or_else(|| self.queue.try_recv().or_else(wait), Ok) else {
                    return Ok(());
                };
                self.board.set_busy(seat, true);
                self.begin(&mut serving, job)
            } else if serving.runner.awaits_masks() {
                self.wait_for_masks(&mut serving)
            } else {
                self.collect_or_submit(&mut serving)
            };
            match outcome {
                Ok(()) => {}
                // A peer may have seen the epoch end first. No later plan of it can run after half a step.
                Err(Halt::Aborted) => {
                    serving.runner.forget();
                    self.vitals.wait_out(serving.epoch);
                    serving.under_way.drain(..).for_each(|_| self.vitals.job_done());
                }
                Err(Halt::Device(cause)) => (self.config.give_up)(&cause),
            }
        }
    }

    /// A step is done only when it has been collected.
    fn begin<B: Executor>(&self, serving: &mut Serving<B>, job: Job) -> Result<(), Halt> {
        let outcome = match job {
            Job::Step(epoch, plan, fence) if self.vitals.check_epoch(epoch).is_ok() => {
                serving.under_way.push_back(self.spans(&plan, &serving.runner));
                fence.wait();
                return serving.runner.submit(plan);
            }
            Job::Masks(epoch, masks) if epoch == serving.epoch => serving.runner.sample(&masks),
            Job::Step(..) | Job::Masks(..) => Ok(()),
            Job::Join(epoch, connect) => {
                serving.epoch = epoch;
                serving.host_tier.iter().for_each(HostTier::drain);
                serving.runner.join(connect())
            }
            Job::ForgetSequences => {
                serving.runner.forget();
                Ok(())
            }
        };
        self.vitals.job_done();
        outcome
    }

    /// They are the next job, unless the epoch ends first.
    fn wait_for_masks<B: Executor>(&self, serving: &mut Serving<B>) -> Result<(), Halt> {
        loop {
            self.vitals.check_epoch(serving.epoch)?;
            match serving.next.take().or_else(|| self.queue.recv_timeout(EPOCH_POLL).ok()) {
                Some(job @ Job::Masks(..)) => return self.begin(serving, job),
                Some(job) => {
                    serving.next = Some(job);
                    return Err(Halt::Aborted);
                }
                // It is the scheduler that takes its time, and it has a limit of its own.
                None => _ = self.vitals.progress.fetch_add(1, Relaxed),
            }
        }
    }

    /// Ends the oldest step, unless the next one comes first and can be queued behind it.
    fn collect_or_submit<B: Executor>(&self, serving: &mut Serving<B>) -> Result<(), Halt> {
        let Serving { runner, next, .. } = serving;
        let collected = runner.collect(|can_follow| {
            if next.is_none() {
                *next = self.queue.try_recv().ok();
            }
            matches!(next, Some(Job::Step(_, plan, _)) if can_follow(plan))
        })?;
        let Some(mut result) = collected else {
            let job = next.take().expect("it is what interrupted the wait");
            return self.begin(serving, job);
        };
        serving.under_way.pop_front();
        if self.config.place.rank != 0 {
            result.produced.clear();
        }
        (self.tell)(News::Stepped(serving.epoch, result));
        self.vitals.job_done();
        Ok(())
    }

    /// For each traced sequence's first step, and for each chunk of its prompt. One for every token would be a flood.
    fn spans<B: Executor>(&self, plan: &Plan, runner: &Runner<B>) -> Vec<Span> {
        let span = |work: &Work| {
            let parent = match plan.begin.iter().find(|begin| begin.sequence == work.sequence) {
                Some(begin) => &begin.trace,
                None if work.end - work.start > 1 => &runner.sequence(work.sequence).trace,
                None => return None,
            };
            let span = Some(Span::under(parent, "step")).filter(Span::is_sampled)?;
            span.set("bulkhead.rank", self.config.place.rank as i64).set("bulkhead.batch", plan.work.len() as i64);
            span.set("bulkhead.positions", format!("{}..{}", work.start, work.end));
            Some(span)
        };
        plan.work.iter().filter_map(span).collect()
    }
}
