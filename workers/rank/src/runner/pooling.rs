//! Takes a step's final states into each input's vector, for a model that embeds or reranks.

use std::ops::Range;

use bulkhead_models::{Pooled, Pooler};
use bulkhead_ops::{Executor, Halt, Model};

/// The states of one step's wanted rows, read a few at a time.
pub struct States {
    /// Those that have not been read from the device.
    unread: Range<usize>,
    values: Vec<f32>,
    used: usize,
}

impl States {
    pub fn new(rows: usize) -> Self {
        Self { unread: 0..rows, values: Vec::new(), used: 0 }
    }

    /// The next rows are those of these positions.
    pub fn pool<B: Executor>(
        &mut self,
        (device, model): (&mut B, &mut dyn Model<B>),
        pooler: &Pooler,
        positions: Range<usize>,
        pooled: &mut Pooled,
    ) -> Result<(), Halt> {
        for position in positions {
            if self.used == self.values.len() {
                let end = self.unread.end.min(self.unread.start + B::SAMPLE_ROWS);
                self.values = device.read_states(model, self.unread.start..end)?;
                self.unread.start = end;
                self.used = 0;
            }
            pooler.add(pooled, position, &mut self.values[self.used..][..pooler.width()]);
            self.used += pooler.width();
        }
        Ok(())
    }
}
