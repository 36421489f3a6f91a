//! Runs a model's steps on the card. No call but `collect` waits for a step, so the next is queued while one runs.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::Ordering;

use bulkhead_ops::{
    Backend, Batch, Collective, Executor, Fill, Halt, HeadInput, Inspect, Model, Place, SampleSpec, Sampled, Use,
};
use half::bf16;

use crate::Result;
use crate::backend::Cuda;
use crate::kernels::arguments::{AddFeatures, LayOutStep, RESULT_PLACES, Rows, Scored};
use crate::kernels::{File, QUAD_BYTES};
use crate::ops::gather::Peers;
use crate::ops::sample::{Sampler, read_result, reported};
use crate::recorder::{Item, NcclCall};
use crate::step::{Bucket, Step, attention_block, is_narrow};
use crate::tensor::Tensor;
use crate::variants::{LaunchMode, MAX_BUCKET_ROWS, StepSize, size_class};

impl Cuda {
    /// Records a step of every class of sizes, without running it. That compiles and loads every kernel that serving
    /// needs.
    pub fn preload(&mut self, model: &mut dyn Model<Self>) -> Result<()> {
        let Self { recorder, settings, .. } = &*self;
        recorder.kernels.function::<LayOutStep>(&File::Step.unit())?;
        recorder.kernels.function::<AddFeatures>(&File::Rows.unit())?;
        Sampler::preload(&recorder.kernels)?;
        let mut algorithms = HashSet::new();
        // The fewest rows of a class may take another variant than the most do.
        let class = |rows| size_class(rows, settings.max_rows);
        let is_edge = |rows: &usize| *rows == 1 || class(rows - 1) == rows - 1 || class(*rows) == *rows;
        for rows in (1..=settings.max_rows).filter(is_edge) {
            for is_narrow in [true, false] {
                model.forward(self, &self.step_of(Bucket { rows, is_narrow }))?;
            }
            model.logits(self, 0..rows.min(Self::SAMPLE_ROWS))?;
            // cuBLASLt loads a kernel at its first use. The activations are garbage, and so are the results.
            for item in recorder.take()? {
                if let Item::CublasLt(_, algorithm) = item
                    && algorithms.insert(algorithm)
                {
                    self.queue.run(&[item], false)?;
                }
            }
            self.show_progress();
        }
        self.queue.finish()
    }

    /// Records the forward pass of each bucket, as a graph where that was chosen.
    pub(crate) fn add_programs(
        &mut self,
        model: &mut dyn Model<Self>,
        buckets: impl IntoIterator<Item = Bucket>,
    ) -> Result<()> {
        for bucket in buckets {
            if !self.queue.has_program(bucket) {
                model.forward(self, &self.step_of(bucket))?;
                self.queue.lock()?;
                self.queue.add_program(bucket, self.recorder.take()?, self.mode(bucket.rows))?;
                self.queue.unlock();
                self.show_progress();
            }
        }
        Ok(())
    }

    pub(crate) fn step_of(&self, Bucket { rows, is_narrow }: Bucket) -> Step {
        let block = |kind| Some(attention_block(&self.recorder, self.settings.heads.get(kind)?, rows, is_narrow));
        let longest = self.settings.max_context;
        Step {
            rows,
            wanted: rows,
            spans: rows,
            capacity: rows,
            is_joint: false,
            longest,
            is_narrow,
            attention: std::array::from_fn(block),
            features: (0, 0),
            items: None,
        }
    }

    /// Queues what comes before a step's forward pass, and returns the step as that should be recorded.
    pub(crate) fn begin_step(&mut self, batch: &Batch, mut step: Step) -> Result<Step> {
        self.record_page_copies(&batch.restores)?;
        let items = self.tables.lay_out(&self.recorder, &mut self.in_flight.batches[0], batch, step.attention)?;
        step.items = step.items.map(|_| items);
        // SAFETY: this staging is next used two steps on, when this one has been collected or aborted.
        unsafe { self.queue.upload(&mut self.in_flight.batches[0]) }?;
        self.queue.run(&self.recorder.take()?, false).map(|()| step)
    }

    /// A step that is recorded for this batch alone.
    pub(crate) fn exact_step(&self, batch: &Batch) -> Step {
        let longest = batch.spans.iter().map(|span| span.positions.end).max().unwrap_or(0);
        let padded = self.step_of(Bucket { rows: batch.tokens.len(), is_narrow: is_narrow(batch) });
        // It has four significant bits, so there are few exchanges to make graphs of.
        let most = batch.largest().rows;
        Step {
            capacity: most.next_multiple_of(most.next_power_of_two().div_ceil(16)).min(self.settings.max_rows),
            is_joint: batch.joint.is_some(),
            wanted: batch.wanted.len(),
            spans: batch.spans.len(),
            longest,
            features: (batch.features.len(), batch.features.first().map_or(0, Vec::len)),
            items: Some(Default::default()),
            ..padded
        }
    }

    fn mode(&self, rows: usize) -> LaunchMode {
        let mode = self.recorder.choices.modes[StepSize::of(rows) as usize];
        LaunchMode { graphs: mode.graphs && self.settings.graphs, ..mode }
    }

    fn show_progress(&self) {
        self.settings.progress.fetch_add(1, Ordering::Relaxed);
    }

    fn record_page_copies(&mut self, pairs: &[(u32, u32)]) -> Result<()> {
        if !pairs.is_empty() {
            let staging = &mut self.in_flight.batches[0];
            let bytes = self.pages.shape().page_bytes();
            let pool = Rows::new(self.pages.page_address(0), bytes);
            let (from, to) = pairs.iter().copied().collect::<(Vec<_>, Vec<_>)>();
            let copy = pool.listed(staging.put(&from)?).copy_to(pool.listed(staging.put(&to)?), bytes);
            self.recorder.copy(copy, pairs.len());
        }
        Ok(())
    }

    /// NCCL needs every rank to capture the same calls, so a step is a graph only if all ranks have chosen that.
    fn connect(&mut self, epoch: Box<dyn Collective>) -> Result<Option<String>> {
        let wants_graphs = self.mode(1).graphs && self.mode(MAX_BUCKET_ROWS).graphs;
        let Self { settings, queue, recorder, .. } = self;
        let Place { rank, ranks, attends_alone } = settings.place;
        let progress = || _ = settings.progress.fetch_add(1, Ordering::Relaxed);
        settings.graphs = queue.connect(epoch, (rank, ranks), wants_graphs, &progress)?;
        queue.lock()?;
        if !attends_alone {
            let from = self.gatherer.buffer.address;
            let first = NcclCall::AllToAll { from, to: from + (ranks * QUAD_BYTES) as u64, bytes: QUAD_BYTES };
            queue.run_and_finish(&[Item::Nccl(first)], &progress)?;
        }
        let warning = self.exchanger.get_mut().map(|it| it.connect(queue, recorder, &progress)).transpose()?;
        queue.unlock();
        Ok(warning.flatten())
    }

    fn try_join(&mut self, model: &mut dyn Model<Self>, epoch: Box<dyn Collective>) -> Result<Option<String>> {
        self.drop_steps();
        let has_peers = self.settings.place.ranks > 1 && self.settings.peers != Peers::Emulated;
        let warning = if has_peers { self.connect(epoch)? } else { None };
        self.queue.finish()?;
        self.add_programs(model, Bucket::all(self.settings.max_rows)).map(|()| warning)
    }

    fn try_forward(&mut self, model: &mut dyn Model<Self>, batch: &Batch) -> Result<()> {
        assert!(self.in_flight.steps < 2, "a step is collected before the next but one is queued");
        self.in_flight.steps += 1;
        self.in_flight.batches.swap(0, 1);
        let bucket = Bucket::of(batch, self.settings.max_rows).filter(|bucket| self.queue.has_program(*bucket));
        let step = bucket.map_or_else(|| self.exact_step(batch), |bucket| self.step_of(bucket));
        self.in_flight.is_dependent = self.mode(step.rows).dependent;
        self.record_page_copies(&batch.saves)?;
        let saves = self.recorder.take()?;

        for (level, features) in batch.features.iter().enumerate() {
            assert!(self.in_flight.steps == 1, "a step with an image is not queued behind another");
            assert!(size_of_val(&**features) * batch.features.len() <= self.features.bytes, "room was made for them");
            self.queue.compute.write(features, self.features.pointer::<f32>().add(level * features.len()).address())?;
        }
        self.queue.lock()?;
        let step = self.begin_step(batch, step)?;
        if let Some(bucket) = bucket {
            self.queue.run_program(bucket)?;
        } else {
            model.forward(self, &step)?;
            self.queue.run(&self.recorder.take()?, self.in_flight.is_dependent)?;
        }
        self.queue.run(&saves, false)
    }

    fn try_sample(&mut self, model: &mut dyn Model<Self>, samples: &[SampleSpec]) -> Result<()> {
        self.in_flight.reported.clear();
        for (first, samples) in (0..).step_by(Self::SAMPLE_ROWS).zip(samples.chunks(Self::SAMPLE_ROWS)) {
            let logits = model.logits(self, first..first + samples.len())?;
            let sampler = self.sampler.borrow();
            let out = self.tables.sampled.pointer().add(first * RESULT_PLACES);
            let sampler = sampler.as_ref().expect("it was made with the logits");
            let own = self.among_samplers().own_samples(samples.len());
            let own_out = out.add(own.start * RESULT_PLACES);
            sampler.record(&self.recorder, &mut self.in_flight.samples, logits, &samples[own], own_out)?;
            if let Some(each) = self.among_samplers().samples_each(samples.len()) {
                let bytes = each * size_of::<[Scored; RESULT_PLACES]>();
                self.recorder.push(Ok(Item::Nccl(NcclCall::AllGather { buffer: out.address(), bytes })));
            }
            self.in_flight.reported.extend(samples.iter().map(|spec| reported(spec, logits.columns)));
        }
        // SAFETY: the staging and the results are next used when this step has been collected or aborted.
        unsafe {
            self.queue.upload(&mut self.in_flight.samples)?;
            self.queue.run(&self.recorder.take()?, self.in_flight.is_dependent)?;
            let bytes = samples.len() * size_of::<[Scored; RESULT_PLACES]>();
            self.queue.download(self.tables.sampled.address, &mut self.in_flight.results[..bytes])
        }
    }

    fn drop_steps(&mut self) {
        self.in_flight.steps = 0;
        self.tables.forget();
        let _ = self.recorder.take();
    }

    fn give_up(&mut self, halt: Halt) -> Halt {
        self.drop_steps();
        self.queue.give_up(halt)
    }
}

impl Executor for Cuda {
    fn join(&mut self, model: &mut dyn Model<Self>, epoch: Box<dyn Collective>) -> Result<Option<String>> {
        self.try_join(model, epoch).map_err(|halt| self.give_up(halt))
    }

    /// With collectives, a long list of launches is queued a part at a time.
    fn most_queued_rows(&self) -> Option<usize> {
        if self.settings.place.ranks == 1 {
            Some(self.settings.max_rows)
        } else {
            self.settings.graphs.then_some(MAX_BUCKET_ROWS)
        }
    }

    fn forward(&mut self, model: &mut dyn Model<Self>, batch: Batch) -> Result<()> {
        self.try_forward(model, &batch).map_err(|halt| self.give_up(halt))
    }

    fn sample(&mut self, model: &mut dyn Model<Self>, samples: &[SampleSpec]) -> Result<()> {
        self.try_sample(model, samples).map_err(|halt| self.give_up(halt))
    }

    fn collect(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<Option<Vec<Sampled>>> {
        if !self.queue.await_download(is_interrupted).map_err(|halt| self.give_up(halt))? {
            return Ok(None);
        }
        // Samples within a block of draft tokens follow no forward pass.
        self.in_flight.steps = self.in_flight.steps.saturating_sub(1);
        if self.in_flight.steps == 0 {
            self.queue.unlock();
        }
        self.show_progress();
        let results = bytemuck::cast_slice(&self.in_flight.results).as_chunks().0.iter();
        Ok(Some(
            results.zip(&self.in_flight.reported).map(|(result, reported)| read_result(result, *reported)).collect(),
        ))
    }

    fn follow(&mut self, model: &mut dyn Model<Self>, input: HeadInput<Tensor>) -> Result<()> {
        model.follow(self, input);
        self.queue.run(&self.recorder.take()?, false)
    }

    fn read_states(&mut self, model: &mut dyn Model<Self>, rows: Range<usize>) -> Result<Vec<f32>> {
        let states = model.logits(self, rows.clone())?;
        self.queue.run(&self.recorder.take()?, false)?;
        self.values(states, rows.len())
    }
}

impl Fill for Cuda {
    fn fill(&self, values: &[f32], out: &mut Tensor) -> Result<()> {
        out.set_rows(values.len() / out.columns, self.tables.no_padding());
        let padding = std::iter::repeat_n(&0.0, out.width() - out.columns);
        let padded = values.chunks_exact(out.columns).flat_map(|row| row.iter().chain(padding.clone()));
        let stream = &self.queue.compute;
        match out.usage {
            Use::Operand => {
                stream.write(&Vec::from_iter(padded.map(|it| bf16::from_f32(*it).to_bits())), out.memory.address)
            }
            Use::Exact | Use::Logits => stream.write(&Vec::from_iter(padded.copied()), out.memory.address),
        }
    }
}

impl Inspect for Cuda {
    fn values(&self, tensor: &Tensor, rows: usize) -> Result<Vec<f32>> {
        let stream = &self.queue.compute;
        let from = tensor.memory.address;
        let count = rows * tensor.width();
        let padded = match tensor.usage {
            Use::Operand => stream.read(from, count)?.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect(),
            Use::Exact | Use::Logits => stream.read::<f32>(from, count)?,
        };
        Ok(padded.chunks_exact(tensor.width()).flat_map(|row| &row[..tensor.columns]).copied().collect())
    }
}
