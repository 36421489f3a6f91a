//! Lookups of n-grams, and what the streams take in from them.

use bulkhead_ops::{
    CacheGroup, CacheMap, CacheSpec, Encoding, FullBackend, NgramHashes, NgramHead, NgramLookup, PageTable, Precision,
    Retention, Span, Use, mix,
};

use super::inputs::{batch, filled, noise, noise_rows, one_span, run};
use super::{ROWS, Values};

pub fn cache() -> CacheMap {
    let classes = CacheGroup { keeps: Retention::All { tokens_per_row: 1 }, size: 1, precision: Precision::F32 };
    CacheSpec::new(1, Precision::Bf16, vec![vec![classes]]).map()
}

/// Some n-grams reach before the start, some into earlier steps, and some into an earlier page.
pub fn look_up<B: FullBackend>(backend: &mut B, encoding: Encoding) -> Values {
    const SIZE: usize = 288;
    let heads = [(2, 101), (3, 103), (4, 107)].map(|(tokens, rows)| NgramHead { tokens, rows });
    let multipliers = (0..4).map(|seed| mix(seed) >> 20 | 1).collect();
    let hashes = NgramHashes { heads: heads.into(), multipliers, padding: 2, size: SIZE, encoding };
    let table = backend.load_ngram_table(hashes, &noise_rows(SIZE, (encoding, 0.25)))?;
    let classes = backend.load_vector((0..50).map(|token| (token * 1999) as f32).collect())?;
    let history = cache().layers[0][0].entries();
    let pages = PageTable::new([], [9, 4]);
    let mut values = Vec::new();
    for positions in [0..15, 15..16, 16..23] {
        let rows = positions.len();
        let mut out = filled(backend, rows, (1 + heads.len()) * SIZE, Use::Operand, 1)?;
        run(backend, batch(vec![Span::new(positions, &pages)]), |backend, step| {
            let lookup = NgramLookup { table: &table, classes: &classes, history, first_column: SIZE };
            backend.look_up_ngrams(lookup, step, &mut out);
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}

pub fn recall<B: FullBackend>(backend: &mut B) -> Values {
    const STREAMS: usize = 3;
    const WIDTH: usize = 288;
    let recalled = filled(backend, ROWS, (STREAMS + 1) * WIDTH, Use::Exact, 1)?;
    let weights = backend.load_vector(noise(2, STREAMS * WIDTH))?;
    let mut streams = filled(backend, ROWS, STREAMS * WIDTH, Use::Exact, 3)?;
    run(backend, one_span(ROWS), |backend, _| backend.add_recalled(&recalled, &weights, 0.1, &mut streams))?;
    Ok(backend.values(&streams, ROWS)?)
}
