//! Attention to compressed entries, and to latents.

use bulkhead_ops::{
    CacheGroup, CacheMap, CacheShape, CacheSpec, Compressor, Context, Entries, FullBackend, HeadNorm, HeadPreparation,
    Latent, PageTable, Pairing, Precision, Retention, Ring, Scoring, Shortlist, Span, Use, Window,
};

use super::Values;
use super::inputs::{batch, filled, noise, rotation, run};

const ENTRY_SIZE: usize = 64;
const ENTRIES: Entries = Entries { offset_bytes: 0, ratio: 4, size: ENTRY_SIZE, precision: Precision::Bf16 };
/// The window has the state's first page, and the tails its second.
pub const CACHE: CacheShape = CacheShape {
    page_tokens: 128,
    state_pages: 2,
    heads: 1,
    head_bytes: 32 * 2 * ENTRY_SIZE,
    precision: Precision::Bf16,
};

/// The entries are their own keys, and a few of them are selected.
pub fn attention<B: FullBackend>(backend: &mut B) -> Values {
    const HEADS: usize = 3;
    let window = Ring { first_slot: 0, rows: 9, size: ENTRY_SIZE, precision: Precision::Bf16 };
    let tails = Ring { first_slot: 5, rows: 2, size: 3 * ENTRY_SIZE, precision: Precision::F32 };
    let position_bias = backend.load_vector(noise(1, 4 * 2 * ENTRY_SIZE))?;
    let norm = backend.load_vector(noise(2, ENTRY_SIZE))?;
    let compressor = Compressor { entries: ENTRIES, tails, position_bias, norm, epsilon: 1e-3 };
    let rotation = rotation(backend, 8)?;
    let sinks = backend.load_vector(noise(3, HEADS))?;
    let table = PageTable::new([7, 2], [5]);
    let mut selection = backend.selection(2)?;
    let mut values = Vec::new();
    // The last has enough entries for two blocks to share its selection.
    for positions in [0..22, 22..23, 23..33, 33..34] {
        let rows = positions.len();
        let seed = 10 * positions.end as u64;
        let raw_queries = filled(backend, rows, HEADS * ENTRY_SIZE, Use::Exact, seed)?;
        let raw_latest = filled(backend, rows, ENTRY_SIZE, Use::Exact, seed + 1)?;
        let candidates = filled(backend, rows, 4 * ENTRY_SIZE, Use::Exact, seed + 2)?;
        let weights = filled(backend, rows, HEADS, Use::Exact, seed + 3)?;
        let index_queries = filled(backend, rows, HEADS * ENTRY_SIZE, Use::Operand, seed + 4)?;
        let mut queries = backend.tensor(1, HEADS * ENTRY_SIZE, Use::Operand)?;
        let mut out = backend.tensor(1, HEADS * ENTRY_SIZE, Use::Operand)?;
        let mut latest = backend.tensor(1, ENTRY_SIZE, Use::Operand)?;
        run(backend, batch(vec![Span::new(positions, &table)]), |backend, step| {
            let located = backend.locate(step);
            let heads = |norm| HeadPreparation { size: ENTRY_SIZE, norm, pairing: Pairing::default() };
            let weighted = HeadNorm::Weighted { weights: &compressor.norm, epsilon: 1e-3 };
            backend.rotate_heads(
                &raw_queries,
                heads(HeadNorm::Plain { epsilon: 1e-3 }),
                &rotation,
                &located,
                &mut queries,
            );
            backend.rotate_heads(&raw_latest, heads(weighted), &rotation, &located, &mut latest);
            backend.compress(&candidates, &compressor, &rotation, &located, None);
            let scoring = Scoring { queries: &index_queries, weights: &weights, keys: ENTRIES };
            backend.select_entries(scoring, Shortlist::None, &located, &mut selection);
            let context = Context {
                window: Some(Window { latest: &latest, ring: window, tokens: window.rows, sees_whole_drafts: false }),
                entries: Some(ENTRIES),
                selection: Some(&selection),
                sinks: Some(&sinks),
                size: ENTRY_SIZE,
                value_size: ENTRY_SIZE,
                score_divisor: 8.0,
                rotation: Some(&rotation),
            };
            backend.attend_compressed(&queries, context, &located, &mut out);
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}

pub fn keyed_cache() -> CacheMap {
    let group = |keeps, size, precision| CacheGroup { keeps, size, precision };
    let entries = group(Retention::All { tokens_per_row: 2 }, ENTRY_SIZE, Precision::Bf16);
    let tails = group(Retention::State { rows: 1 }, 3 * ENTRY_SIZE, Precision::F32);
    CacheSpec::new(1, Precision::Bf16, vec![vec![entries, entries, tails]]).map()
}

/// One selection makes a shortlist of keys, and a second chooses within it. The keys are latents of two tokens each.
pub fn shortlists<B: FullBackend>(backend: &mut B) -> Values {
    const HEADS: usize = 3;
    let regions = &keyed_cache().layers[0];
    let (entries, keys) = (regions[0].entries(), regions[1].entries());
    let [position_bias, norm, weights] =
        [2 * ENTRY_SIZE, ENTRY_SIZE, ENTRY_SIZE].map(|it| backend.load_vector(noise(1, it)));
    let compressor =
        Compressor { entries, tails: regions[2].ring(), position_bias: position_bias?, norm: norm?, epsilon: 1e-3 };
    let cached = Some((keys, Pairing::default()));
    let key = [Latent { columns: 0..ENTRY_SIZE, weights: weights?, biases: None, epsilon: 1e-3, cached }];
    let rotation = rotation(backend, 8)?;
    let table = PageTable::new([7], [5]);
    let (mut selection, mut blocks) = (backend.selection(4)?, backend.selection(3)?);
    let mut values = Vec::new();
    for positions in [0..25, 25..26, 26..39] {
        let (rows, seed) = (positions.len(), 10 * positions.end as u64);
        let candidates = filled(backend, rows, 2 * ENTRY_SIZE, Use::Exact, seed)?;
        let weights = filled(backend, rows, HEADS, Use::Exact, seed + 1)?;
        let [first, second] = [2, 3].map(|it| filled(backend, rows, HEADS * ENTRY_SIZE, Use::Operand, seed + it));
        let (first, second) = (first?, second?);
        let mut unrotated = backend.tensor(1, ENTRY_SIZE, Use::Operand)?;
        let mut out = backend.tensor(1, HEADS * ENTRY_SIZE, Use::Operand)?;
        // Every row must have an entry to attend to.
        let attends = positions.start > 0;
        run(backend, batch(vec![Span::new(positions, &table)]), |backend, step| {
            let located = backend.locate(step);
            backend.split_latents(&candidates, &key, &rotation, &located, &mut unrotated);
            backend.compress(&candidates, &compressor, &rotation, &located, Some(&mut unrotated));
            let scoring = |queries| Scoring { queries, weights: &weights, keys };
            let made = Shortlist::Make { blocks: &mut blocks, block_entries: 3 };
            backend.select_entries(scoring(&first), made, &located, &mut selection);
            let used = Shortlist::Use { blocks: &blocks, block_entries: 3 };
            backend.select_entries(scoring(&second), used, &located, &mut selection);
            let context = Context {
                window: None,
                entries: Some(entries),
                selection: Some(&selection),
                sinks: None,
                size: ENTRY_SIZE,
                value_size: ENTRY_SIZE,
                score_divisor: 8.0,
                rotation: None,
            };
            if attends {
                backend.attend_compressed(&first, context, &located, &mut out);
            }
        })?;
        values.extend(backend.values(&unrotated, rows)?);
        if attends {
            values.extend(backend.values(&out, rows)?);
        }
    }
    Ok(values)
}

const LATENT_SIZE: usize = 96;

pub fn latent_cache(precision: Precision) -> CacheMap {
    let group = |size| CacheGroup { keeps: Retention::All { tokens_per_row: 1 }, size, precision };
    CacheSpec::new(1, precision, vec![vec![group(LATENT_SIZE), group(LATENT_SIZE)]]).map()
}

/// A prompt of several splits, and then a token whose splits run side by side. Both kinds of entry are attended to.
pub fn latent_attention<B: FullBackend>(backend: &mut B, precision: Precision) -> Values {
    const HEADS: usize = 3;
    const RANK: usize = 64;
    let kinds = Vec::from_iter(latent_cache(precision).layers[0].iter().map(|region| region.entries()));
    let pairings =
        [Pairing { is_at_start: false, is_by_halves: true }, Pairing { is_at_start: true, is_by_halves: false }];
    let latent = |first: usize, size: usize, normalised: usize, cached| {
        let vector = |seed| backend.load_vector(noise(first as u64 + seed, normalised));
        let biases = (normalised == LATENT_SIZE).then(|| vector(1)).transpose()?;
        anyhow::Ok(Latent { columns: first..first + size, weights: vector(2)?, biases, epsilon: 1e-3, cached })
    };
    let latents = [
        latent(0, LATENT_SIZE, RANK, Some((kinds[0], pairings[0])))?,
        latent(LATENT_SIZE, 32, 32, None)?,
        latent(LATENT_SIZE + 32, LATENT_SIZE, LATENT_SIZE, Some((kinds[1], pairings[1])))?,
    ];
    let rotation = rotation(backend, 16)?;
    let table = PageTable::new([], (20..40).rev());
    let mut values = Vec::new();
    for positions in [0..260, 260..261] {
        let rows = positions.len();
        let x = filled(backend, rows, 2 * LATENT_SIZE + 32, Use::Exact, rows as u64)?;
        let raw_queries = filled(backend, rows, HEADS * LATENT_SIZE, Use::Exact, 7)?;
        let mut query_latent = backend.tensor(1, 32, Use::Operand)?;
        let mut queries = backend.tensor(1, HEADS * LATENT_SIZE, Use::Operand)?;
        let mut outs = [
            filled(backend, rows, HEADS * RANK, Use::Operand, 8)?,
            filled(backend, rows, HEADS * RANK, Use::Operand, 9)?,
        ];
        run(backend, batch(vec![Span::new(positions, &table)]), |backend, step| {
            let located = backend.locate(step);
            backend.split_latents(&x, &latents, &rotation, &located, &mut query_latent);
            // A prompt's first rows add nothing that the last token does not.
            for ((entries, pairing), out) in kinds.iter().zip(pairings).zip(&mut outs).filter(|_| rows == 1) {
                let heads = HeadPreparation { size: LATENT_SIZE, norm: HeadNorm::None, pairing };
                backend.rotate_heads(&raw_queries, heads, &rotation, &located, &mut queries);
                let context = Context {
                    window: None,
                    entries: Some(*entries),
                    selection: None,
                    sinks: None,
                    size: LATENT_SIZE,
                    value_size: RANK,
                    score_divisor: 2.0,
                    rotation: None,
                };
                backend.attend_compressed(&queries, context, &located, out);
            }
        })?;
        for tensor in outs.iter().chain([&query_latent]) {
            values.extend(backend.values(tensor, rows)?);
        }
    }
    Ok(values)
}
