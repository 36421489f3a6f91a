//! Norms, and what only encoders or hyper-connections have.

use bulkhead_ops::{Batch, Connection, Embeddings, FullBackend, Gelu, LayerNorm, PostNorm, Reading, ReadingGates, Use};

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

pub fn streams<B: FullBackend>(backend: &mut B) -> Values {
    const STREAMS: usize = 4;
    const WIDTH: usize = 288;
    const GATES: usize = (2 + STREAMS) * STREAMS;
    let connection = Connection {
        streams: STREAMS,
        weights: backend.load_vector(noise(1, GATES * STREAMS * WIDTH))?,
        biases: backend.load_vector(noise(2, GATES))?,
        scales: backend.load_vector(vec![0.05, 0.1, 0.07])?,
        sinkhorn_rounds: 5,
        norm_epsilon: 1e-3,
        epsilon: 1e-4,
    };
    let mut streams = filled(backend, 5, STREAMS * WIDTH, Use::Exact, 3)?;
    let mut gates = backend.tensor(1, GATES, Use::Exact)?;
    let mut single = backend.tensor(1, WIDTH, Use::Exact)?;
    let mut next_gates = backend.tensor(1, GATES, Use::Exact)?;
    let mut normed =
        [(); 3].map(|()| backend.tensor(1, WIDTH, Use::Operand)).into_iter().collect::<Result<Vec<_>, _>>()?;
    let (norm, mut mixed) = (backend.load_vector(noise(4, WIDTH))?, backend.tensor(1, WIDTH, Use::Exact)?);
    run(backend, one_span(5), |backend, _| {
        backend.gate_streams(&streams, &connection, &mut gates);
        backend.read_streams(&streams, None, &mut single);
        backend.write_streams(&single, Some(&gates), &mut streams);
        backend.read_streams(&streams, Some(&gates), &mut single);
        backend.write_streams(&single, Some(&gates), &mut streams);
        let kinds = [ReadingGates::New, ReadingGates::Given(Some(&gates)), ReadingGates::Given(None)];
        for (by, out) in kinds.into_iter().zip(&mut normed) {
            let reading = Reading { by, norm: &norm, epsilon: 1e-3, mixed: &mut mixed, out };
            backend.gate_and_read_streams(&streams, &connection, &mut next_gates, reading);
        }
    })?;
    let all = [&single, &streams].into_iter().chain(&normed).map(|tensor| backend.values(tensor, 5));
    Ok(all.collect::<Result<Vec<_>, _>>()?.concat())
}
