//! A model whose every token depends on every cell of its KV cache, so that one wrong page changes the output.

use std::ops::Range;

use bulkhead_core::{Generation, Image, Parallelism};

const QUERY_HEADS: usize = 9;
/// As in SmolLM2, so that ranks share heads at most degrees of tensor parallelism.
pub const KV_HEADS: usize = 3;
pub const VOCABULARY: u32 = 1000;
/// A rank that computes this token crashes. It is never sampled.
pub const POISON: u32 = VOCABULARY;

/// Each has cells of its own, and stands for one byte of a head's share of a page.
const LAYERS: usize = 3;
pub const MOST_STAGES: usize = LAYERS;

/// The heads and the layers that a rank has.
pub fn part(rank: usize, parallelism: Parallelism) -> [Range<u32>; 2] {
    let (ranks, stage) = (parallelism.tp / parallelism.pools(), parallelism.stage_of(rank));
    let queries = rank % ranks * QUERY_HEADS / ranks..(rank % ranks + 1) * QUERY_HEADS / ranks;
    let per_kv = QUERY_HEADS / KV_HEADS;
    let edge = |stage| (stage * LAYERS / parallelism.pp) as u32;
    [(queries.start / per_kv) as u32..queries.end.div_ceil(per_kv) as u32, edge(stage)..edge(stage + 1)]
}

/// A number for each layer of each of these heads, which no other has.
pub fn columns([heads, layers]: &[Range<u32>; 2]) -> impl Iterator<Item = u32> {
    heads.clone().flat_map(|head| layers.clone().map(move |layer| head * LAYERS as u32 + layer))
}

/// What the model is given at a position: its token, and the pixel of any image there.
pub fn input(token: u32, position: usize, images: &[Image]) -> u32 {
    let image = images.iter().find(|image| image.positions.contains(&(position as u32)));
    token + image.map_or(0, |image| (1 + u32::from(image.pixels[0])) << 16)
}

/// They follow from the tokens, so prompts that are alike have images at the same places, of one of two kinds.
pub fn add_images(generation: &mut Generation, is_bidirectional: bool, pixel: u8) {
    let mut free = 0;
    for (start, token) in (0..).zip(&generation.tokens) {
        let positions = start..start + 1 + token % 7;
        if token % 23 == 0 && start >= free && positions.end < generation.prompt_length {
            free = positions.end;
            let (pixels, digest) = (vec![pixel].into(), [pixel.into(); _]);
            generation.images.push(Image { positions, pixels, digest, is_bidirectional, ..Image::default() });
        }
    }
}

/// One head's KV for a token, from its KV for the token before.
pub fn cell(head: u32, before: Option<u64>, token: u32) -> u64 {
    mix(before.unwrap_or(head.into()) ^ u64::from(token) << 32)
}

/// Numbers that add up to `cell`.
pub fn pieces(cell: u64, count: usize) -> impl Iterator<Item = u64> {
    let others = (1..count as u64).map(move |index| mix(cell ^ index));
    std::iter::once(others.clone().fold(cell, u64::wrapping_sub)).chain(others)
}

/// What a head reads from its whole context.
pub fn attend(cells: impl Iterator<Item = u64>) -> u64 {
    cells.fold(0, |seen, cell| seen.rotate_left(7) ^ cell)
}

/// `readings` has each head's at least once, in any order. Ranks that share a head must agree on it.
pub fn sample(mut readings: Vec<u64>, seed: u64) -> u32 {
    readings.sort_unstable();
    readings.dedup();
    let digest = readings.into_iter().fold(seed, |digest, reading| mix(digest ^ reading));
    // One request in four mostly repeats itself, which gives speculation something to be right about.
    if seed % 4 == 3 && digest >> 61 > 0 { 0 } else { (digest % u64::from(VOCABULARY)) as u32 }
}

/// It stands for a grammar's mask, and changes the token that is sampled under it. So a stale one shows.
pub fn mask(output: &[u32]) -> u32 {
    attend(output.iter().map(|token| mix(u64::from(*token) + 1))) as u32
}

/// The output of a run with no pages, no ranks and no faults.
pub fn undisturbed(mut generation: Generation) -> Vec<u32> {
    let mut heads: [Vec<u64>; KV_HEADS * LAYERS] = Default::default();
    while generation.finish().is_none() {
        for (head, cells) in (0..).zip(&mut heads) {
            for &token in &generation.tokens[cells.len()..] {
                cells.push(cell(head, cells.last().copied(), input(token, cells.len(), &generation.images)));
            }
        }
        let readings = heads.iter().map(|cells| attend(cells.iter().copied())).collect();
        let mask = generation
            .sampling
            .grammar
            .as_ref()
            .map_or(0, |_| mask(&generation.tokens[generation.prompt_length as usize..]));
        generation.tokens.push(sample(readings, generation.sampling.seed ^ u64::from(mask)));
    }
    generation.tokens.split_off(generation.prompt_length as usize)
}

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    value ^ value >> 29
}
