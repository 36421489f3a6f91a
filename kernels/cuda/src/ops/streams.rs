//! Launches the kernels in streams.cu.

use bulkhead_ops::{Connection, Reading, ReadingGates, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{BLOCK_COLUMNS, GateStreams, ReadStreams, StreamReading, WriteStreams};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::step::StepTables;
use crate::tensor::Tensor;

pub fn gate(
    (recorder, tables): (&Recorder, &StepTables),
    streams: &Tensor,
    connection: &Connection<Memory>,
    gates: &mut Tensor,
    reading: Option<Reading<Tensor, Memory>>,
) {
    let count = connection.biases.bytes / size_of::<f32>();
    assert!(count < gates.width(), "a row of gates has room for the sum of squares");
    gates.take_rows_of(streams);
    let none = StreamReading { gates: Pointer::NULL, weights: Pointer::NULL, epsilon: 0.0, out: Pointer::NULL };
    let reading = reading.map_or(none, |Reading { by, norm, epsilon, out, .. }| {
        let by = if let ReadingGates::Given(given) = by { given } else { Some(&*gates) };
        assert!(out.usage == Use::Operand && by.is_none_or(|by| by.columns == gates.columns), "they do not fit");
        out.take_rows_of(streams);
        StreamReading { gates: located(by).0, weights: norm.pointer(), epsilon, out: out.start() }
    });
    let arguments = GateStreams {
        streams: streams.start(),
        live_rows: streams.live_rows,
        weights: connection.weights.pointer(),
        count: count as i32,
        gates: gates.start(),
        stride: gates.stride::<f32>(),
        arrivals: tables.arrivals.pointer(),
        biases: connection.biases.pointer(),
        scales: connection.scales.pointer(),
        rounds: connection.sinkhorn_rounds as i32,
        norm_epsilon: connection.norm_epsilon,
        epsilon: connection.epsilon,
        reading,
    };
    let unit = unit(streams, streams.columns / connection.streams);
    recorder.launch(&unit, [streams.rows * (count + 1), 1, 1], arguments);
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
