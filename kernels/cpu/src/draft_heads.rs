//! Copies between a model's tensors and those of a head that drafts.

use std::ops::Range;

use bulkhead_ops::{Batch, DraftHeads, NO_CHANCE};

use crate::Cpu;
use crate::tensor::Tensor;

impl DraftHeads for Cpu {
    fn gather_rows(&self, x: &Tensor, rows: &[u32], out: &mut Tensor) {
        out.copy_rows(&self.pool, x, rows.len(), |row| rows[row] as usize);
    }

    fn fit_to_step(&self, batch: &Batch, x: &mut Tensor) {
        x.set_rows(batch.tokens.len());
    }

    fn copy_columns(&self, x: &Tensor, columns: Range<usize>, first: usize, out: &mut Tensor) {
        out.fill_rows(&self.pool, x.rows(), |row, out| {
            out.as_flattened_mut()[first..][..columns.len()].copy_from_slice(&x.row(row)[columns.clone()]);
        });
    }

    fn copy_kept_rows(&self, x: &Tensor, batch: &Batch, out: &mut Tensor) {
        let mut first = 0;
        for span in &batch.spans {
            (first..first + span.kept().len()).for_each(|row| out.row_mut(row).copy_from_slice(x.row(row)));
            first += span.positions.len();
        }
    }

    fn spread_logits(&self, x: &Tensor, sources: &Vec<f32>, out: &mut Tensor) {
        out.fill_rows(&self.pool, x.rows(), |row, out| {
            let given = x.row(row);
            for (out, source) in out.as_flattened_mut().iter_mut().zip(sources) {
                *out = if *source < 0.0 { NO_CHANCE } else { given[*source as usize] };
            }
        });
    }
}
