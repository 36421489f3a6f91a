//! Recurrent layers.

use bulkhead_ops::{
    CacheMap, CacheSpec, FullBackend, PageTable, Precision, Recurrence, RecurrentColumns, RecurrentHeads,
    RecurrentScratch, Rule, Span, Use,
};

use super::Values;
use super::inputs::{batch, filled, noise, run};

/// The second of two cache heads.
const HEADS: RecurrentHeads = RecurrentHeads {
    groups: 2..4,
    groups_per_cache_head: 2,
    heads_per_group: 2,
    key_size: 32,
    value_size: 64,
    taps: 4,
};

pub fn cache() -> CacheMap {
    CacheSpec::new(1, Precision::Bf16, vec![HEADS.cache_groups().into()]).map()
}

/// A prompt of more than one tile, and then spans that are shorter than the convolution.
pub fn recur<B: FullBackend>(backend: &mut B, is_delta: bool) -> Values {
    let CacheMap { shape, layers } = cache();
    let (groups, own_heads) = (HEADS.groups.len(), HEADS.groups.len() * HEADS.heads_per_group);
    let [keys, all_values] = [HEADS.key_size, HEADS.group_values()].map(|each| HEADS.groups.end * each);
    let steps = 2 * (keys + all_values);
    let vector = |seed, count| backend.load_vector(noise(seed, count));
    let layer = Recurrence {
        heads: HEADS,
        columns: RecurrentColumns {
            gates: 0,
            values: all_values,
            keys: 2 * all_values,
            queries: 2 * all_values + keys,
            steps,
        },
        rule: if is_delta {
            Rule::Delta { strengths: steps + 16 }
        } else {
            Rule::StateSpace { skips: vector(1, own_heads)?, step_limits: [0.5, 1.0] }
        },
        convolution: vector(2, groups * (HEADS.taps + 1) * HEADS.group_channels())?,
        rates: backend.load_vector(noise(3, own_heads).into_iter().map(|rate| -rate.abs() / 4.0).collect())?,
        step_biases: vector(4, own_heads)?,
        norm_weights: vector(5, groups * HEADS.group_values())?,
        epsilon: 1e-3,
        recent: layers[0][0].ring(),
        states: layers[0][1].ring(),
    };
    let table = |first: u32| PageTable::new((first..first + shape.state_pages as u32).rev(), [0]);
    let (long, short) = (table(30), table(3));
    let mut convolved = backend.tensor(1, groups * HEADS.group_channels(), Use::Exact)?;
    let mut scanned = backend.tensor(1, groups * HEADS.group_values(), Use::Exact)?;
    let mut values = Vec::new();
    for (positions, others) in [(0..21, 0..1), (21..22, 1..3), (22..24, 3..4)] {
        let rows = positions.len() + others.len();
        let projected = filled(backend, rows, steps + 24, Use::Exact, positions.end as u64)?;
        let mut out = filled(backend, rows, all_values, Use::Operand, 6)?;
        run(backend, batch(vec![Span::new(positions, &long), Span::new(others, &short)]), |backend, step| {
            backend.recur(
                &projected,
                &layer,
                step,
                RecurrentScratch { convolved: &mut convolved, scanned: &mut scanned },
                &mut out,
            );
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}
