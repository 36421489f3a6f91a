//! Runs steps on the calling thread's pool. Each call returns when its work is done.

use std::cell::RefCell;
use std::ops::Range;

use bulkhead_ops::{Backend, Batch, Collective, Executor, Fill, Halt, HeadInput, Inspect, Model, SampleSpec, Sampled};

use crate::tensor::Form;
use crate::{Cpu, Tensor, sample};

impl Cpu {
    /// Makes one sample from each row of `logits`.
    pub fn sample_rows(&self, logits: &Tensor, samples: &[SampleSpec]) -> Vec<Sampled> {
        let path = self.path;
        self.pool
            .map(samples.iter().enumerate().collect(), |(row, spec)| sample::sample_row(path, logits.row(row), spec))
    }

    fn gather_samples(&self, own: Vec<Sampled>, count: usize) -> Result<Vec<Sampled>, Halt> {
        let Some(each) = self.place.samples_each(count) else { return Ok(own) };
        let mut words = Vec::from_iter(own.iter().map(Sampled::to_words));
        words.resize(each, [0; _]);
        let mine = bytemuck::cast_slice(words.as_flattened());
        let mut parts = vec![mine.to_vec(); self.place.ranks];
        self.collective.borrow_mut().all_gather(mine, &mut parts)?;
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(&parts.concat());
        Ok(words.as_chunks().0.iter().take(count).map(Sampled::from_words).collect())
    }

    fn copy_pages(&self, pairs: &[(u32, u32)]) {
        let pages = &*self.pages;
        // SAFETY: the scheduler holds both ends for this step, and the target for it alone.
        self.pool.run(pairs.len(), &|index| unsafe { pages.copy(pairs[index].0, pairs[index].1) });
    }
}

impl Executor for Cpu {
    fn join(&mut self, _: &mut dyn Model<Self>, collective: Box<dyn Collective>) -> Result<Option<String>, Halt> {
        self.collective = RefCell::new(collective);
        Ok(None)
    }

    fn most_queued_rows(&self) -> Option<usize> {
        None
    }

    fn forward(&mut self, model: &mut dyn Model<Self>, mut batch: Batch) -> Result<(), Halt> {
        let mut row = 0;
        for span in &batch.spans {
            if let Some(spec) = span.previous_sample {
                batch.tokens[row] = self.sampled[spec].token;
            }
            row += span.positions.len();
        }
        self.copy_pages(&batch.restores);
        model.forward(self, &batch)?;
        self.copy_pages(&batch.saves);
        Ok(())
    }

    fn sample(&mut self, model: &mut dyn Model<Self>, samples: &[SampleSpec]) -> Result<(), Halt> {
        self.sampled.clear();
        for samples in samples.chunks(Self::SAMPLE_ROWS) {
            let logits = model.logits(self, self.sampled.len()..self.sampled.len() + samples.len())?;
            let own = self.sample_rows(logits, &samples[self.place.own_samples(samples.len())]);
            let all = self.gather_samples(own, samples.len())?;
            self.sampled.extend(all);
        }
        Ok(())
    }

    fn collect(&mut self, _: &mut dyn FnMut() -> bool) -> Result<Option<Vec<Sampled>>, Halt> {
        Ok(Some(self.sampled.clone()))
    }

    fn follow(&mut self, model: &mut dyn Model<Self>, input: HeadInput<Tensor>) -> Result<(), Halt> {
        model.follow(self, input);
        Ok(())
    }

    fn read_states(&mut self, model: &mut dyn Model<Self>, rows: Range<usize>) -> Result<Vec<f32>, Halt> {
        self.values(model.logits(self, rows.clone())?, rows.len())
    }
}

impl Fill for Cpu {
    fn fill(&self, values: &[f32], out: &mut Tensor) -> Result<(), Halt> {
        out.form = Form::F32;
        out.set_rows(values.len() / out.columns());
        values.chunks_exact(out.columns()).enumerate().for_each(|(row, own)| out.row_mut(row).copy_from_slice(own));
        Ok(())
    }
}

impl Inspect for Cpu {
    fn values(&self, tensor: &Tensor, rows: usize) -> Result<Vec<f32>, Halt> {
        Ok(Vec::from_iter((0..rows).map(|row| tensor.row(row))).concat())
    }
}
