//! Norms, and what only encoders or hyper-connections have.

use bulkhead_ops::{Batch, Connection, Embeddings, FullBackend, Gelu, LayerNorm, Passage, PostNorm, ReadingGates, Use};

use super::inputs::{filled, noise, one_span, run};
use super::{ROWS, Values};

pub fn norm<B: FullBackend>(backend: &mut B) -> Values {
    const COLUMNS: usize = 2144;
    let x = filled(backend, ROWS, COLUMNS, Use::Exact, 1)?;
    let weights = backend.load_vector(noise(2, COLUMNS))?;
    let mut out = backend.tensor(1, COLUMNS, Use::Operand)?;
    run(backend, one_span(ROWS), |backend, _| backend.rms_norm(&x, &weights, 0.1, &mut out))?;
    Ok(backend.values(&out, ROWS)?)
}

pub fn post_norms<B: FullBackend>(backend: &mut B) -> Values {
    const COLUMNS: usize = 2144;
    let x = filled(backend, ROWS, COLUMNS, Use::Exact, 1)?;
    let norm = |seed, adds| {
        backend.load_vector(noise(seed, COLUMNS)).map(|weights| PostNorm { weights, epsilon: 0.1, adds, scale: 0.7 })
    };
    let (first, second) = (norm(2, false)?, norm(3, true)?);
    let mut sum = filled(backend, ROWS, COLUMNS, Use::Exact, 4)?;
    let mut out = backend.tensor(1, COLUMNS, Use::Operand)?;
    run(backend, one_span(ROWS), |backend, _| {
        backend.post_norm(&x, &first, &mut sum, None);
        backend.post_norm(&x, &second, &mut sum, Some((&first.weights, &mut out)));
    })?;
    Ok([backend.values(&sum, ROWS)?, backend.values(&out, ROWS)?].concat())
}

pub fn encoder<B: FullBackend>(backend: &mut B) -> Values {
    const WIDTH: usize = 608;
    const VOCABULARY: usize = 7;
    let table = |seed, rows| backend.load_vector(noise(seed, rows * WIDTH));
    let tables = Embeddings { words: table(1, VOCABULARY)?, positions: table(2, 9)?, segments: table(3, 2)? };
    let norm = LayerNorm { input_bias: Some(table(4, 1)?), weights: table(5, 1)?, biases: table(6, 1)?, epsilon: 0.1 };
    let rows = 2 * VOCABULARY;
    let mut x = backend.tensor(1, WIDTH, Use::Exact)?;
    let mut normed = backend.tensor(1, WIDTH, Use::Operand)?;
    let mut activated = backend.tensor(1, WIDTH, Use::Operand)?;
    let mut by_tanh = backend.tensor_of(rows, WIDTH, Use::Operand)?;
    run(backend, Batch { tokens: (0..rows as u32).rev().collect(), ..one_span(rows) }, |backend, step| {
        backend.add_embeddings(&tables, step, &mut x);
        backend.layer_norm(&mut x, &norm, &mut normed);
        backend.gelu(&x, Gelu::Erf, &mut activated);
        backend.gelu(&x, Gelu::Tanh, &mut by_tanh);
    })?;
    Ok([x, normed, activated, by_tanh]
        .iter()
        .map(|it| backend.values(it, rows))
        .collect::<Result<Vec<_>, _>>()?
        .concat())
}

const STREAMS: usize = 4;
const STREAM_WIDTH: usize = 288;
const GATES: usize = (2 + STREAMS) * STREAMS;

fn connection<B: FullBackend>(backend: &B) -> anyhow::Result<Connection<B::Vector>> {
    Ok(Connection {
        streams: STREAMS,
        weights: backend.load_vector(noise(1, GATES * STREAMS * STREAM_WIDTH))?,
        biases: backend.load_vector(noise(2, GATES))?,
        scales: backend.load_vector(vec![0.05, 0.1, 0.07])?,
        sinkhorn_rounds: 5,
        norm_epsilon: 1e-3,
        epsilon: 1e-4,
    })
}

pub fn streams<B: FullBackend>(backend: &mut B) -> Values {
    let connection = connection(backend)?;
    let mut streams = filled(backend, 5, STREAMS * STREAM_WIDTH, Use::Exact, 3)?;
    let mut gates = backend.tensor(1, GATES, Use::Exact)?;
    let mut single = backend.tensor(1, STREAM_WIDTH, Use::Exact)?;
    run(backend, one_span(5), |backend, _| {
        backend.gate_streams(&streams, &connection, &mut gates);
        backend.read_streams(&streams, None, &mut single);
        backend.write_streams(&single, Some(&gates), &mut streams);
        backend.read_streams(&streams, Some(&gates), &mut single);
        backend.write_streams(&single, Some(&gates), &mut streams);
    })?;
    Ok([backend.values(&single, 5)?, backend.values(&streams, 5)?].concat())
}

/// In each way that they can be read.
pub fn passages<B: FullBackend>(backend: &mut B) -> Values {
    let (connection, norm) = (connection(backend)?, backend.load_vector(noise(4, STREAM_WIDTH))?);
    let mut streams = filled(backend, 5, STREAMS * STREAM_WIDTH, Use::Exact, 3)?;
    let mut single = filled(backend, 5, STREAM_WIDTH, Use::Exact, 5)?;
    let last_gates = filled(backend, 5, GATES, Use::Exact, 6)?;
    let mut gates = backend.tensor(1, GATES, Use::Exact)?;
    let mut out = backend.tensor(1, STREAM_WIDTH, Use::Operand)?;
    let mut values = Vec::new();
    let last = Some(&last_gates);
    for (written_by, given) in [(last, None), (None, Some(last)), (None, Some(None))] {
        run(backend, one_span(5), |backend, _| {
            let read_by = given.map_or(ReadingGates::New, ReadingGates::Given);
            let passage =
                Passage { single: &mut single, written_by, read_by, norm: &norm, epsilon: 1e-3, out: &mut out };
            backend.pass_streams(&mut streams, &connection, &mut gates, passage);
        })?;
        values.extend(backend.values(&out, 5)?);
    }
    Ok(values)
}
