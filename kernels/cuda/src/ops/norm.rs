//! Launches the kernels in norm.cu.

use bulkhead_ops::{PostNorm, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{NormaliseAndAdd, RmsNorm};
use crate::kernels::{File, QUAD_BYTES, Unit};
use crate::recorder::Recorder;
use crate::tensor::Tensor;

pub fn rms_norm(recorder: &Recorder, x: &Tensor, weights: &Memory, epsilon: f32, out: &mut Tensor) {
    assert_eq!(out.usage, Use::Operand, "a norm is rounded for the product that follows");
    out.take_rows_of(x);
    let (start, stride) = x.strided();
    let arguments =
        RmsNorm { x: start, stride, live_rows: x.live_rows, weights: weights.pointer(), epsilon, out: out.start() };
    recorder.launch(&unit(x, weights), [x.rows, 1, 1], arguments);
}

pub fn post_norm(
    recorder: &Recorder,
    x: &Tensor,
    norm: &PostNorm<Memory>,
    sum: &mut Tensor,
    next: Option<(&Memory, &mut Tensor)>,
) {
    sum.take_rows_of(x);
    let (next_weights, out) = next.map_or((Pointer::NULL, Pointer::NULL), |(weights, out)| {
        out.take_rows_of(x);
        (weights.pointer(), out.start())
    });
    let arguments = NormaliseAndAdd {
        x: x.start(),
        live_rows: x.live_rows,
        weights: norm.weights.pointer(),
        epsilon: norm.epsilon,
        adds: norm.adds,
        scale: norm.scale,
        sum: sum.start(),
        next_weights,
        out,
    };
    recorder.launch(&unit(x, &norm.weights), [x.rows, 1, 1], arguments);
}

fn unit(x: &Tensor, weights: &Memory) -> Unit {
    assert!(x.usage == Use::Exact && weights.bytes == x.row_bytes(), "the weights do not fit the activations");
    File::Norm.with(&[("QUADS", weights.bytes / QUAD_BYTES)])
}
