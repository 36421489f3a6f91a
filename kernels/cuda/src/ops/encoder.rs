//! Launches the kernels in encoder.cu.

use bulkhead_ops::{Embeddings, LayerNorm, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{AddEmbeddings, Gelu, NormaliseLayer};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::step::StepTables;
use crate::tensor::Tensor;

pub fn unit(columns: usize) -> Unit {
    File::Encoder.with(&[("PAIRS", columns / 2)])
}

pub fn add_embeddings(recorder: &Recorder, step: &StepTables, tables: &Embeddings<Memory>, out: &Tensor) {
    assert!(out.usage == Use::Exact && out.columns == out.width(), "they do not fit");
    let rows_of = |table: &Memory| (table.bytes / out.row_bytes()) as i32;
    let arguments = AddEmbeddings {
        rows: step.rows(),
        live_rows: out.live_rows,
        words: tables.words.pointer(),
        segments: tables.segments.pointer(),
        positions: tables.positions.pointer(),
        vocabulary: rows_of(&tables.words),
        last_segment: rows_of(&tables.segments) - 1,
        last_position: rows_of(&tables.positions) - 1,
        out: out.start(),
    };
    recorder.launch(&unit(out.columns), [out.rows, 1, 1], arguments);
}

pub fn layer_norm(recorder: &Recorder, x: &Tensor, norm: &LayerNorm<Memory>, out: &mut Tensor) {
    assert_eq!(norm.weights.bytes, x.row_bytes(), "the weights do not fit");
    take_rows(x, out);
    let arguments = NormaliseLayer {
        x: x.start(),
        live_rows: x.live_rows,
        input_bias: Pointer::to(norm.input_bias.as_ref()),
        weights: norm.weights.pointer(),
        biases: norm.biases.pointer(),
        epsilon: norm.epsilon,
        out: out.start(),
    };
    recorder.launch(&unit(x.columns), [x.rows, 1, 1], arguments);
}

pub fn gelu(recorder: &Recorder, x: &Tensor, is_by_tanh: bool, out: &mut Tensor) {
    take_rows(x, out);
    let arguments = Gelu { x: x.start(), live_rows: x.live_rows, is_by_tanh, out: out.start() };
    recorder.launch(&unit(x.columns), [x.rows, 1, 1], arguments);
}

fn take_rows(x: &Tensor, out: &mut Tensor) {
    assert!(x.usage == Use::Exact && out.usage == Use::Operand, "they do not fit");
    out.take_rows_of(x);
}
