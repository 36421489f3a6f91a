//! Launches the kernels in streams.cu.

use bulkhead_ops::{self as ops, Connection, ReadingGates, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{BLOCK_COLUMNS, GATED_ROWS, GateStreams, Passage, ReadStreams, WriteStreams};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::step::StepTables;
use crate::tensor::Tensor;

impl Passage {
    const NONE: Self = Self {
        x: Pointer::NULL,
        written_by: Pointer::NULL,
        read_by: Pointer::NULL,
        weights: Pointer::NULL,
        epsilon: 0.0,
        out: Pointer::NULL,
    };
}

pub fn gate(
    (recorder, tables): (&Recorder, &StepTables),
    streams: &Tensor,
    connection: &Connection<Memory>,
    gates: &mut Tensor,
    passage: Option<ops::Passage<Tensor, Memory>>,
) {
    let count = connection.biases.bytes / size_of::<f32>();
    gates.take_rows_of(streams);
    let passage = passage.map(|ops::Passage { single, written_by, read_by, norm, epsilon, out }| {
        let read_by = if let ReadingGates::Given(given) = read_by { given } else { Some(&*gates) };
        let are_alike = read_by.into_iter().chain(written_by).all(|by| by.columns == gates.columns);
        assert!(out.usage == Use::Operand && are_alike, "they do not fit");
        out.take_rows_of(streams);
        Passage {
            x: written_by.map_or(Pointer::NULL, |_| single.start()),
            written_by: located(written_by).0,
            read_by: located(read_by).0,
            weights: norm.pointer(),
            epsilon,
            out: out.start(),
        }
    });
    let width = streams.columns / connection.streams;
    let parts = width.div_ceil(BLOCK_COLUMNS);
    let fills_the_card = streams.rows * parts >= 4 * GATED_ROWS * recorder.kernels.card.multiprocessors;
    let block_rows = if fills_the_card { GATED_ROWS } else { 1 };
    // No attention is under way, so the room for its splits is free.
    let at_once = tables.partials.bytes / (parts * (count + 1) * size_of::<f32>());
    for first_row in (0..streams.rows).step_by(at_once) {
        let rows = at_once.min(streams.rows - first_row);
        let arguments = GateStreams {
            streams: streams.start(),
            live_rows: streams.live_rows,
            first_row: first_row as i32,
            end_row: (first_row + rows) as i32,
            block_rows: block_rows as i32,
            weights: connection.weights.pointer(),
            count: count as i32,
            gates: gates.start(),
            stride: gates.stride::<f32>(),
            partials: tables.partials.pointer(),
            arrivals: tables.arrivals.pointer(),
            biases: connection.biases.pointer(),
            scales: connection.scales.pointer(),
            rounds: connection.sinkhorn_rounds as i32,
            norm_epsilon: connection.norm_epsilon,
            epsilon: connection.epsilon,
            passage: passage.unwrap_or(Passage::NONE),
        };
        recorder.launch(&unit(streams, width), [rows.div_ceil(block_rows), parts, 1], arguments);
    }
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
