//! The compute thread: it loads the weights, then runs jobs in the order in which they were given.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bulkhead_core::Epoch;
use bulkhead_core::protocol::{Mask, Plan, StepResult, Work};
use bulkhead_core::rank::Inbox;
use bulkhead_models::ModelConfig;
use bulkhead_ops::{Collective, FullBackend, Halt};
use bulkhead_platform::{CoreBoard, SharedMemory};
use bulkhead_proto::internal::Remark;
use bulkhead_proto::internal::from_rank::Loaded;
use bulkhead_telemetry::trace::Span;

use crate::card::HeldWeights;
use crate::collective::StageLink;
use crate::copier::Copier;
use crate::disk::DiskTier;
use crate::failure::DeviceFailure;
use crate::host_tier::HostTier;
use crate::message::Cache;
use crate::pages::Pages;
use crate::runner::Runner;
use crate::status::RankStatus;
use crate::transfers::{Fence, Transfers};
use crate::{Device, Loadout, RankConfig, card, cpu, cpu_arithmetic, fingerprint};

/// A wait for masks looks this often at whether its epoch has ended.
const EPOCH_POLL: Duration = Duration::from_millis(10);

pub enum ComputeJob {
    /// Begins an epoch with the communicator that this makes.
    Join(Epoch, Box<dyn FnOnce() -> Box<dyn Collective> + Send>, Option<StageLink>),
    Step(Epoch, Plan, Fence),
    Masks(Epoch, Vec<Mask>),
    ForgetSequences,
    Reload(Box<Loadout>),
}

pub enum ComputeEvent {
    Loaded(Loaded, Box<Cache>),
    CannotLoad(anyhow::Error),
    Remark(Remark),
    Stepped(Epoch, StepResult),
}

pub struct ComputeThread {
    jobs: mpsc::Sender<ComputeJob>,
    status: Arc<RankStatus>,
}

impl ComputeThread {
    pub fn start(
        config: RankConfig,
        status: Arc<RankStatus>,
        tell: impl Fn(ComputeEvent) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let board = Arc::new(CoreBoard::inherit(config.core_board.0)?);
        status.core_board.get_or_init(|| (Arc::clone(&board), config.core_board.1));
        let thread = Self { jobs, status: Arc::clone(&status) };
        status.job_given();
        let mut worker = Worker { config, board, status, queue, tell: Arc::new(tell) };
        std::thread::Builder::new()
            .name("compute-0".into())
            .spawn(move || worker.run().unwrap_or_else(|error| (worker.tell)(ComputeEvent::CannotLoad(error))))?;
        Ok(thread)
    }

    pub fn give(&self, job: ComputeJob) {
        self.status.job_given();
        // The thread is gone only if loading failed, and then the process is about to exit.
        let _ = self.jobs.send(job);
    }
}

struct Worker {
    config: RankConfig,
    board: Arc<CoreBoard>,
    status: Arc<RankStatus>,
    queue: mpsc::Receiver<ComputeJob>,
    tell: Arc<dyn Fn(ComputeEvent) + Send + Sync>,
}

/// What the thread has between two jobs.
struct Serving<B: FullBackend> {
    runner: Runner<B>,
    copiers: Vec<Copier>,
    held: Option<Arc<HeldWeights>>,
    /// That of the last job that was begun.
    epoch: Epoch,
    /// The traces of each step that has not been collected.
    under_way: VecDeque<Vec<Span>>,
    /// It has been taken from the queue, and not begun.
    next: Option<ComputeJob>,
}

impl Worker {
    fn run(&mut self) -> anyhow::Result<()> {
        while let Some((loadout, pages)) = self.load_and_serve()? {
            // The old pool's memory is needed, and other threads let go of it in their own time.
            self.status.excuse(|| {
                while pages.holders() > 1 {
                    std::thread::sleep(EPOCH_POLL);
                }
                drop(pages);
            });
            self.config.loadout = loadout;
        }
        Ok(())
    }

    /// Until it is told to load something else. It returns that, and the pages that it had.
    fn load_and_serve(&self) -> anyhow::Result<Option<(Loadout, Pages)>> {
        let config @ RankConfig { shard, loadout: Loadout { model, stamps, .. }, weights, .. } = &self.config;
        stamps.check_unchanged(model)?;
        self.board.set_busy(config.core_board.1, true);
        let mut model_config = ModelConfig::open(model, *weights)?.with_options(config.options)?;
        let open_drafter = |source| model_config.open_drafter(source, model, *weights);
        let drafter = config.drafter.as_ref().map(open_drafter).transpose()?;
        let drafter = drafter.as_ref().filter(|_| shard.parallelism.reports(shard.rank));
        match &config.device {
            &Device::Cpu(kernels) => {
                let (runner, pages) = cpu::load(config, (kernels, &self.board), &model_config, drafter, &self.status)?;
                self.serve(&model_config, runner, pages, &cpu_arithmetic(kernels), None)
            }
            Device::Cuda(gpu) => {
                let log = &|remark| (self.tell)(ComputeEvent::Remark(remark));
                let card::Loaded { runner, pages, arithmetic, held } =
                    card::load(config, gpu, &model_config, drafter, &self.status, log)?;
                self.serve(&model_config, runner, Pages::Cuda(pages), &arithmetic, Some(Arc::new(held)))
            }
        }
    }

    fn serve<B: FullBackend>(
        &self,
        model_config: &ModelConfig,
        runner: Runner<B>,
        pages: Pages,
        arithmetic: &str,
        held: Option<Arc<HeldWeights>>,
    ) -> anyhow::Result<Option<(Loadout, Pages)>> {
        let RankConfig { shard, core_board: (_, slot), keeps_host_tier, .. } = self.config;
        let start = |fd| HostTier::start(SharedMemory::inherit(fd)?, keeps_host_tier, &pages, Arc::clone(&self.status));
        let host_tier = self.status.excuse(|| self.config.host_tier.map(start).transpose())?;
        let failure = DeviceFailure::new(&self.config, held.clone());
        let fingerprint = fingerprint(model_config.numerics_digest(), arithmetic);
        let start = |cache| {
            let tell = Arc::clone(&self.tell);
            let warn = move |text| tell(ComputeEvent::Remark(Remark { text, is_warning: true }));
            DiskTier::start(
                (&self.config, cache),
                (model_config, fingerprint),
                pages.clone(),
                Arc::clone(&self.status),
                warn,
            )
        };
        let disk_tier = self.config.loadout.disk_cache.as_ref().map(start).transpose()?;
        let of_disk = disk_tier.iter().flat_map(|tier| tier.copiers.clone());
        let copiers = host_tier.iter().map(|tier| tier.copier.clone()).chain(of_disk).collect();
        let cache = Cache {
            inbox: Inbox::new(model_config.cache_heads(shard), model_config.cache_bytes(shard)),
            host_tier,
            disk_tier,
            transfers: Transfers::start(&pages, Arc::clone(&self.status))?,
            failure: failure.clone(),
            pages: pages.clone(),
        };
        let loaded = Loaded { fingerprint: fingerprint.0, loadout: self.config.loadout.id };
        (self.tell)(ComputeEvent::Loaded(loaded, Box::new(cache)));
        let runner = runner.with_adapters_in(&self.config.run_dir);
        self.status.job_done();
        let mut serving =
            Serving { runner, copiers, held, epoch: Epoch::default(), under_way: VecDeque::new(), next: None };
        loop {
            let outcome = if serving.under_way.is_empty() {
                let wait = |_| {
                    self.board.set_busy(slot, false);
                    self.queue.recv()
                };
                let Ok(job) = serving.next.take().map_or_else(|| self.queue.try_recv().or_else(wait), Ok) else {
                    return Ok(None);
                };
                self.board.set_busy(slot, true);
                // It stays a job until the new weights are loaded.
                if let ComputeJob::Reload(loadout) = job {
                    self.status.excuse(|| drop(serving));
                    return Ok(Some((*loadout, pages)));
                }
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
                    self.status.wait_out(serving.epoch);
                    serving.under_way.drain(..).for_each(|_| self.status.job_done());
                }
                Err(Halt::Device(cause)) => failure.exit(&cause),
            }
        }
    }

    /// A step is done only when it has been collected.
    fn begin<B: FullBackend>(&self, serving: &mut Serving<B>, job: ComputeJob) -> Result<(), Halt> {
        let outcome = match job {
            ComputeJob::Step(epoch, plan, fence) if self.status.check_epoch(epoch).is_ok() => {
                serving.under_way.push_back(self.spans(&plan, &serving.runner));
                fence.wait();
                return serving.runner.submit(plan);
            }
            ComputeJob::Masks(epoch, masks) if epoch == serving.epoch => serving.runner.sample(&masks),
            ComputeJob::Step(..) | ComputeJob::Masks(..) => Ok(()),
            ComputeJob::Join(epoch, connect, stage_link) => {
                serving.epoch = epoch;
                serving.copiers.iter().for_each(Copier::drain);
                serving
                    .runner
                    .join(connect(), stage_link)
                    .map(|warning| warning.into_iter().for_each(|it| self.warn(it)))
            }
            ComputeJob::ForgetSequences => {
                serving.runner.forget();
                Ok(())
            }
            ComputeJob::Reload(_) => unreachable!("it is taken only between steps, and ends the serving"),
        };
        self.status.job_done();
        outcome
    }

    /// They are the next job, unless the epoch ends first.
    fn wait_for_masks<B: FullBackend>(&self, serving: &mut Serving<B>) -> Result<(), Halt> {
        loop {
            self.status.check_epoch(serving.epoch)?;
            match serving.next.take().or_else(|| self.queue.recv_timeout(EPOCH_POLL).ok()) {
                Some(job @ ComputeJob::Masks(..)) => return self.begin(serving, job),
                Some(job) => {
                    serving.next = Some(job);
                    return Err(Halt::Aborted);
                }
                // It is the scheduler that takes its time, and it has a limit of its own.
                None => _ = self.status.progress.fetch_add(1, Relaxed),
            }
        }
    }

    /// Ends the oldest step, unless the next one comes first and can be queued behind it.
    fn collect_or_submit<B: FullBackend>(&self, serving: &mut Serving<B>) -> Result<(), Halt> {
        let Serving { runner, next, .. } = serving;
        let collected = runner.collect(|can_follow| {
            if next.is_none() {
                *next = self.queue.try_recv().ok();
            }
            matches!(next, Some(ComputeJob::Step(_, plan, _)) if can_follow(plan))
        })?;
        let Some(mut result) = collected else {
            let job = next.take().expect("it is what interrupted the wait");
            return self.begin(serving, job);
        };
        serving.under_way.pop_front();
        if let Some(Err(error)) = serving.held.as_deref().map(HeldWeights::confirm) {
            self.warn(format!("its weights cannot be held for a restart: {error}"));
        }
        if !self.config.shard.parallelism.reports(self.config.shard.rank) {
            result.produced.clear();
        }
        (self.tell)(ComputeEvent::Stepped(serving.epoch, result));
        self.status.job_done();
        Ok(())
    }

    fn warn(&self, text: String) {
        (self.tell)(ComputeEvent::Remark(Remark { text, is_warning: true }));
    }

    /// For each traced sequence's first step, and for each chunk of its prompt. One for every token would be a flood.
    fn spans<B: FullBackend>(&self, plan: &Plan, runner: &Runner<B>) -> Vec<Span> {
        let span = |work: &Work| {
            let parent = match plan.begin.iter().find(|begin| begin.sequence == work.sequence) {
                Some(begin) => &begin.trace,
                None if work.end - work.start > 1 => &runner.sequence(work.sequence).trace,
                None => return None,
            };
            let span = Some(Span::under(parent, "step")).filter(Span::is_sampled)?;
            span.set("bulkhead.rank", self.config.shard.rank as i64).set("bulkhead.batch", plan.work.len() as i64);
            span.set("bulkhead.positions", format!("{}..{}", work.start, work.end));
            Some(span)
        };
        plan.work.iter().filter_map(span).collect()
    }
}
