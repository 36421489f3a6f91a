//! The heads' norms and rotary position embedding, fused with the write of keys and values to the cache.

use bulkhead_ops::{AttentionLayer, HeadNorms, Precision, SUBPAGE_TOKENS, to_fp8};

use super::cache::{LayerCache, Piece, subpage_words};
use crate::norm::{inverse_rms, scale_in_place};
use crate::pool::Pool;
use crate::simd::math::{bf16_pair, round_to_bf16, to_bf16};
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor, Vector};

pub(crate) fn rotate_and_cache(
    path: Path,
    pool: &Pool,
    cache: LayerCache,
    layer: &AttentionLayer<Vec<f32>>,
    qkv: &mut Tensor,
) {
    let qkv = qkv.split();
    let pieces = &cache.prepared.pieces;
    pool.run(pieces.len(), &|index| path.run(Task { cache, layer, piece: &pieces[index], qkv }));
}

struct Task<'a> {
    cache: LayerCache<'a>,
    layer: &'a AttentionLayer<Vec<f32>>,
    piece: &'a Piece,
    qkv: Split<'a>,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { cache, layer, piece, .. } = self;
        let heads = cache.heads;
        let size = heads.size;
        let columns = heads.columns();
        let kv_columns = heads.kv().len() * size;
        let words = subpage_words(cache.pages, heads);
        for (row, position) in piece.rows().zip(piece.positions.clone()) {
            // SAFETY: each row is in one piece.
            let qkv = unsafe { self.qkv.part(row, 0..columns.width / LANES) };
            normalise(simd, layer, qkv);
            let (queries, rest) = qkv.as_flattened_mut().split_at_mut(columns.keys);
            let (keys, values) = rest.split_at_mut(columns.values - columns.keys);
            let angles = cache.prepared.angles(row);
            for query in queries[columns.queries..][..heads.query.len() * size].chunks_exact_mut(size) {
                rotate(query, angles);
            }
            let pairs = keys[..kv_columns].chunks_exact_mut(size).zip(values.chunks_exact_mut(size));
            for (head, (key, value)) in pairs.enumerate() {
                rotate(key, angles);
                // SAFETY: its bounds were checked. A subpage that a step writes belongs to one piece.
                let terms =
                    unsafe { std::slice::from_raw_parts_mut(cache.head(piece, head).subpage(piece.subpage()), words) };
                if cache.pages.shape().precision == Precision::Fp8 {
                    store_fp8(key, value, position % SUBPAGE_TOKENS, bytemuck::cast_slice_mut(terms));
                    continue;
                }
                for (term, panels) in terms.chunks_exact_mut(SUBPAGE_TOKENS * size).enumerate() {
                    if term > 0 {
                        key.iter_mut().chain(&mut *value).for_each(|rest| *rest -= round_to_bf16(*rest));
                    }
                    store(key, value, position % SUBPAGE_TOKENS, panels);
                }
            }
        }
    }
}

#[inline(always)]
fn normalise<S: Simd>(simd: S, layer: &AttentionLayer<Vec<f32>>, qkv: &mut [Vector]) {
    let Some(weights) = &layer.norm_weights else { return };
    let weights = weights.as_chunks().0;
    let held = layer.heads.held();
    let width = held.size / LANES;
    let (queries, rest) = qkv.split_at_mut(held.query.len() * width);
    let (keys, rest) = rest.split_at_mut(held.kv().len() * width);
    let values = &mut rest[..keys.len()];
    let is_across = matches!(held.norms, HeadNorms::AcrossHeads { .. });
    let (query_weights, key_weights) = weights.split_at(if is_across { queries.len() } else { width });
    for (all, weights) in [(queries, query_weights), (keys, key_weights)] {
        for together in all.chunks_exact_mut(weights.len()) {
            scale_in_place(simd, together, inverse_rms(simd, together, layer.epsilon), Some(weights));
        }
    }
    if held.norms == (HeadNorms::EachHead { values_too: true }) {
        for value in values.chunks_exact_mut(width) {
            scale_in_place(simd, value, inverse_rms(simd, value, layer.epsilon), None);
        }
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], (cosines, sines): (&[f32], &[f32])) {
    let (first, second) = head.split_at_mut(cosines.len());
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

#[inline(always)]
fn store(key: &[f32], value: &[f32], slot: usize, panels: &mut [u32]) {
    let (keys, values) = panels.split_at_mut(panels.len() / 2);
    for (line, &[first, second]) in keys.chunks_exact_mut(LANES).zip(key.as_chunks().0) {
        line[slot] = bf16_pair(first, second);
    }
    for (panel, value) in values.chunks_exact_mut(SUBPAGE_TOKENS / 2 * LANES).zip(value.chunks_exact(LANES)) {
        for (word, &value) in panel[slot / 2 * LANES..][..LANES].iter_mut().zip(value) {
            // The first token of a pair zeroes the second. Attention multiplies that half by 0, and whatever the
            // page's last owner left there might not be finite.
            *word = if slot.is_multiple_of(2) { to_bf16(value) } else { *word & 0xffff | to_bf16(value) << 16 };
        }
    }
}

/// Any byte widens to a finite value, so the slots of later tokens are left as they are.
#[inline(always)]
fn store_fp8(key: &[f32], value: &[f32], slot: usize, panels: &mut [[u8; 2]]) {
    let (keys, values) = panels.split_at_mut(panels.len() / 2);
    for (line, pair) in keys.chunks_exact_mut(LANES).zip(key.as_chunks::<2>().0) {
        line[slot] = pair.map(to_fp8);
    }
    for (panel, value) in values.chunks_exact_mut(SUBPAGE_TOKENS / 2 * LANES).zip(value.chunks_exact(LANES)) {
        panel[slot / 2 * LANES..].iter_mut().zip(value).for_each(|(pair, value)| pair[slot % 2] = to_fp8(*value));
    }
}
