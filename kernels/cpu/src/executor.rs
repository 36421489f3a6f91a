//! Runs steps on the calling thread's pool. Each call returns when its work is done.

use std::cell::RefCell;

use bulkhead_ops::{Backend, Batch, Collective, Draw, Drawn, Executor, Halt, Inspect, Model};

use crate::tensor::Form;
use crate::{Cpu, Tensor, sample};

impl Cpu {
    /// Makes one draw from each row of `logits`.
    pub fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Vec<Drawn> {
        let path = self.path;
        self.pool.map(draws.iter().enumerate().collect(), |(row, draw)| sample::draw(path, logits.row(row), draw))
    }

    fn copy_pages(&self, pairs: &[(u32, u32)]) {
        let pages = &*self.pages;
        // SAFETY: the scheduler holds both ends for this step, and the target for it alone.
        self.pool.run(pairs.len(), &|index| unsafe { pages.copy(pairs[index].0, pairs[index].1) });
    }
}

impl Executor for Cpu {
    fn join(&mut self, _: &mut dyn Model<Self>, collective: Box<dyn Collective>) -> Result<(), Halt> {
        self.collective = RefCell::new(collective);
        Ok(())
    }

    fn most_queued_rows(&self) -> Option<usize> {
        None
    }

    fn forward(&mut self, model: &mut dyn Model<Self>, mut batch: Batch) -> Result<(), Halt> {
        let mut row = 0;
        for span in &batch.spans {
            if let Some(draw) = span.previous_draw {
                batch.tokens[row] = self.drawn[draw].token;
            }
            row += span.positions.len();
        }
        self.copy_pages(&batch.restores);
        model.forward(self, &batch)?;
        self.copy_pages(&batch.saves);
        Ok(())
    }

    fn sample(&mut self, model: &mut dyn Model<Self>, draws: &[Draw]) -> Result<(), Halt> {
        self.drawn.clear();
        for draws in draws.chunks(Self::DRAW_ROWS) {
            let logits = model.logits(self, self.drawn.len()..self.drawn.len() + draws.len())?;
            self.drawn.extend(self.draw(logits, draws));
        }
        Ok(())
    }

    fn collect(&mut self, _: &mut dyn FnMut() -> bool) -> Result<Option<Vec<Drawn>>, Halt> {
        Ok(Some(self.drawn.clone()))
    }
}

impl Inspect for Cpu {
    fn fill(&self, values: &[f32], out: &mut Tensor) -> Result<(), Halt> {
        out.form = Form::F32;
        out.set_rows(values.len() / out.columns());
        values.chunks_exact(out.columns()).enumerate().for_each(|(row, own)| out.row_mut(row).copy_from_slice(own));
        Ok(())
    }

    fn values(&self, tensor: &Tensor, rows: usize) -> Result<Vec<f32>, Halt> {
        Ok((0..rows).flat_map(|row| tensor.row(row)).copied().collect())
    }
}
