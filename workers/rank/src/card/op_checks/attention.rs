//! Plain attention.

use bulkhead_ops::{
    AttentionLayer, Batch, CacheMap, CacheSpec, FullBackend, HeadNorms, Heads, PageTable, Precision, Span, Use,
};

use super::inputs::{batch, filled, noise, rotation, run};
use super::{ROWS, Values};

pub fn cache(heads: &Heads, precision: Precision) -> CacheMap {
    CacheSpec::attention(2, heads, precision).map()
}

/// A prompt, and then its next token with drafts beside another's first, across the edge of a split.
pub fn attention<B: FullBackend>(backend: &mut B, heads: &Heads, precision: Precision) -> Values {
    let rotation = rotation(backend, if heads.is_gated { heads.size / 8 } else { heads.size / 2 })?;
    let columns = heads.columns().width;
    let norm_weights = match heads.norms {
        HeadNorms::None => None,
        HeadNorms::EachHead { .. } => Some(2 * heads.size),
        HeadNorms::AcrossHeads { .. } => Some(heads.held().columns().values),
    };
    let near_one = |count| backend.load_vector(noise(2, count).into_iter().map(|weight| 1.0 + weight / 4.0).collect());
    let sinks = noise(1, heads.query.len()).into_iter().map(|sink| 4.0 + sink).collect();
    let CacheMap { shape, layers } = cache(heads, precision);
    let layer = AttentionLayer {
        norm_weights: norm_weights.map(near_one).transpose()?,
        epsilon: 1e-3,
        sinks: heads.window().map(|_| backend.load_vector(sinks)).transpose()?,
        ..AttentionLayer::plain(heads.clone(), layers[1][0])
    };
    let state = |first: u32| first..first + shape.state_pages as u32;
    let long = PageTable::new(state(40), (20..40).rev());
    let short = PageTable::new(state(5), [3]);
    let mut values = Vec::new();
    for spans in [
        vec![Span::new(0..253, &long)],
        vec![Span { is_image: true, ..Span::new(253..259, &long) }, Span::new(0..1, &short)],
    ] {
        let batch = Batch { coordinates: vec![[9, 200, 31], [9, 4, 77]], ..batch(spans) };
        let rows = batch.tokens.len();
        let mut qkv = filled(backend, rows, columns, Use::Exact, rows as u64)?;
        let mut out = filled(backend, rows, heads.query.end * heads.size, Use::Operand, 3)?;
        // A prompt's first rows add nothing that its last do not.
        let attends = rows < ROWS || heads.size <= 128 || heads.window().is_some();
        run(backend, batch, |backend, step| {
            let prepared = backend.prepare(step, &rotation);
            backend.rotate_and_cache(&mut qkv, &layer, &prepared);
            if attends {
                backend.attend(&qkv, &layer, &prepared, &mut out);
            }
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}
