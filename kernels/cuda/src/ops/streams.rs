//! Launches the kernels in streams.cu.

use bulkhead_ops::Connection;

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{ActivateGates, BLOCK_COLUMNS, ProjectStreams, ReadStreams, WriteStreams};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::tensor::Tensor;

pub fn gate(recorder: &Recorder, streams: &Tensor, connection: &Connection<Memory>, gates: &mut Tensor) {
    let count = connection.biases.bytes / size_of::<f32>();
    assert!(count < gates.width(), "a row of gates has room for the sum of squares");
    gates.take_rows_of(streams);
    let unit = unit(streams, streams.columns / connection.streams);
    let &Tensor { rows, live_rows, .. } = streams;
    let stride = gates.stride::<f32>();
    let gates = gates.start();

    let weights = connection.weights.pointer();
    let project = ProjectStreams { streams: streams.start(), live_rows, weights, count: count as i32, gates, stride };
    recorder.launch(&unit, [rows * (count + 1), 1, 1], project);
    let activate = ActivateGates {
        gates,
        stride,
        live_rows,
        count: count as i32,
        biases: connection.biases.pointer(),
        scales: connection.scales.pointer(),
        rounds: connection.sinkhorn_rounds as i32,
        norm_epsilon: connection.norm_epsilon,
        epsilon: connection.epsilon,
    };
    recorder.launch(&unit, [rows, 1, 1], activate);
}

pub fn read(recorder: &Recorder, streams: &Tensor, gates: Option<&Tensor>, out: &mut Tensor) {
    out.take_rows_of(streams);
    let (gates, stride) = located(gates);
    let read = ReadStreams { streams: streams.start(), live_rows: out.live_rows, gates, stride, out: out.start() };
    recorder.launch(&unit(streams, out.columns), [out.rows, out.columns.div_ceil(BLOCK_COLUMNS), 1], read);
}

pub fn write(recorder: &Recorder, x: &Tensor, gates: Option<&Tensor>, streams: &mut Tensor) {
    streams.take_rows_of(x);
    let (gates, stride) = located(gates);
    let arguments = WriteStreams { x: x.start(), live_rows: x.live_rows, gates, stride, streams: streams.start() };
    recorder.launch(&unit(streams, x.columns), [x.rows, x.columns.div_ceil(BLOCK_COLUMNS), 1], arguments);
}

fn located(gates: Option<&Tensor>) -> (Pointer<f32>, i32) {
    gates.map_or((Pointer::NULL, 0), |gates| (gates.start(), gates.stride::<f32>()))
}

fn unit(streams: &Tensor, width: usize) -> Unit {
    File::Streams.with(&[("STREAMS", streams.columns / width), ("WIDTH", width)])
}
