//! Copies between a model's tensors and those of a head that drafts. The kernels are in rows.cu.

use std::ops::Range;

use bulkhead_ops::{DraftHeads, NO_CHANCE, Use};

use crate::backend::Cuda;
use crate::driver::{Memory, Pointer};
use crate::kernels::File;
use crate::kernels::arguments::{BLOCK_COLUMNS, CopyColumns, SpreadLogits};
use crate::step::Step;
use crate::tensor::Tensor;

impl DraftHeads for Cuda {
    fn gather_rows(&self, x: &Tensor, rows: &[u32], out: &mut Tensor) {
        assert_eq!(x.row_bytes(), out.row_bytes(), "rows are copied as they are");
        out.set_rows(rows.len(), self.tables.no_padding());
        // Both lists are free once the forward pass is over, and the write waits for that.
        let list = if self.recorder.is_empty() { self.tables.wanted() } else { self.tables.first_rows() };
        if let Err(halt) = self.queue.compute.write(rows, list.address()) {
            return self.recorder.push(Err(halt));
        }
        self.recorder.copy(x.rows_from(0, 0).listed(list).copy_to(out.rows_from(0, 0), x.row_bytes()), out.rows);
    }

    fn fit_to_step(&self, step: &Step, x: &mut Tensor) {
        x.set_rows(step.rows, self.tables.live_rows());
    }

    fn copy_columns(&self, x: &Tensor, columns: Range<usize>, first: usize, out: &mut Tensor) {
        out.take_rows_of(x);
        self.recorder.launch(&File::Rows.unit(), [x.rows, 1, 1], copy_of(x, columns, first, out));
    }

    fn copy_kept_rows(&self, x: &Tensor, _: &Step, out: &mut Tensor) {
        let arguments = CopyColumns { kept_of: self.tables.rows(), ..copy_of(x, 0..x.columns, 0, out) };
        self.recorder.launch(&File::Rows.unit(), [x.rows, 1, 1], arguments);
    }

    fn spread_logits(&self, x: &Tensor, sources: &Memory, out: &mut Tensor) {
        out.take_rows_of(x);
        let arguments = SpreadLogits {
            x: x.start(),
            stride: x.stride::<f32>(),
            sources: sources.pointer(),
            vocabulary: out.columns as i32,
            no_chance: NO_CHANCE,
            out: out.start(),
            out_stride: out.stride::<f32>(),
        };
        self.recorder.launch(&File::Rows.unit(), [x.rows, out.columns.div_ceil(BLOCK_COLUMNS), 1], arguments);
    }
}

fn copy_of(x: &Tensor, columns: Range<usize>, first: usize, out: &Tensor) -> CopyColumns {
    assert_eq!(x.usage, Use::Exact, "it reads f32");
    CopyColumns {
        x: x.at(0, columns.start),
        stride: x.stride::<[f32; 4]>(),
        live_rows: x.live_rows,
        kept_of: Pointer::NULL,
        quads: (columns.len() / 4) as i32,
        rounds: out.usage == Use::Operand,
        out: out.at(0, first),
        out_stride: (out.width() / 4) as i32,
    }
}
