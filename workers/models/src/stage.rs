//! How the residual passes from one stage of a pipeline to the next. Each rank carries only its own columns of it.

use std::io;

use bulkhead_ops::{Aborted, COLUMN_UNIT, DraftHeads, Use};

use crate::Shard;
use crate::shard::Shares;

pub struct StageEdge<B: DraftHeads> {
    shares: Shares,
    pub carried: B::Tensor,
}

impl<B: DraftHeads> StageEdge<B> {
    /// `None` in a group of one stage.
    pub fn new(backend: &B, shard: Shard, width: usize) -> io::Result<Option<Self>> {
        let shares = Shares::even(shard, width);
        let carried = || backend.tensor(1, shares.own().len().max(COLUMN_UNIT), Use::Exact);
        Ok((shard.parallelism.pp > 1).then(carried).transpose()?.map(|carried| Self { shares, carried }))
    }

    pub fn enter(&mut self, backend: &B, step: &B::Step, residual: &mut B::Tensor) -> Result<(), Aborted> {
        let own = self.shares.own();
        backend.fit_to_step(step, &mut self.carried);
        backend.copy_columns(&self.carried, 0..own.len(), own.start, residual);
        backend.gather_columns(residual, &self.shares.all)
    }

    pub fn leave(&mut self, backend: &B, residual: &B::Tensor) {
        backend.copy_columns(residual, self.shares.own(), 0, &mut self.carried);
    }
}
