//! The shapes in which attention.cu is compiled.

use serde::{Deserialize, Serialize};

use crate::driver::Card;
use crate::kernels::{File, HOPPER, Unit};

/// A warp keeps two sums for each of its dimensions, and has registers for this many.
const MOST_WARP_DIMENSIONS: usize = 128;
/// With more, a thread could not have all the registers that it needs.
const MOST_WARPS: usize = 8;

/// attention.cu says what the fields mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionBlock {
    head_size: usize,
    groups: usize,
    parts: usize,
    stages: usize,
    by_warpgroup: bool,
}

/// It keeps a stage near 32 KiB. The bits depend on it, so it follows from the head's size alone.
pub fn tile_tokens(head_size: usize) -> usize {
    match head_size {
        ..=128 => 64,
        129..=256 => 32,
        _ => 16,
    }
}

impl AttentionBlock {
    /// The others are held to its bits. It fits any card.
    pub fn plain(head_size: usize) -> Self {
        Self::new(head_size, if head_size <= 256 { 4 } else { 1 }, 1, 2, false)
    }

    /// It has the fewest parts, from `least_parts` on, that divide a head evenly and fit in a warp.
    fn new(head_size: usize, groups: usize, least_parts: usize, stages: usize, by_warpgroup: bool) -> Self {
        let units = head_size / 16;
        let least = least_parts.max(head_size.div_ceil(MOST_WARP_DIMENSIONS));
        let parts = (least..units).find(|parts| units.is_multiple_of(*parts)).unwrap_or(units);
        Self { head_size, groups, parts, stages, by_warpgroup }
    }

    /// Those besides the plain one that a card can run, for steps of short spans alone or for the rest.
    pub fn all(card: &Card, head_size: usize, is_narrow: bool) -> Vec<Self> {
        let shapes: &[_] = match (is_narrow, card.architecture == HOPPER) {
            (true, _) => &[(1, 4, 2, false), (1, 4, 3, false), (1, 2, 3, false)],
            (false, false) => &[(8, 1, 2, false), (8, 1, 3, false)],
            (false, true) => &[(4, 1, 3, true), (8, 1, 3, true), (8, 1, 2, false)],
        };
        let blocks = shapes
            .iter()
            .map(|&(groups, parts, stages, by_warpgroup)| Self::new(head_size, groups, parts, stages, by_warpgroup));
        let fits = |block: &Self| block.groups * block.parts <= MOST_WARPS && block.shared_bytes() <= card.shared_bytes;
        let mut blocks: Vec<_> = blocks.filter(fits).filter(|block| *block != Self::plain(head_size)).collect();
        blocks.dedup();
        blocks
    }

    /// Each is one query head of one token.
    pub fn rows(self) -> usize {
        16 * self.groups
    }

    fn shared_bytes(self) -> usize {
        (self.rows() + self.stages * 2 * tile_tokens(self.head_size)) * self.head_size * size_of::<u16>()
    }

    pub fn unit(self, is_fp8: bool) -> Unit {
        let tile_tokens = tile_tokens(self.head_size);
        File::Attention
            .with(&[
                ("HEAD_SIZE", self.head_size),
                ("IS_FP8", is_fp8.into()),
                ("TILE_TOKENS", tile_tokens),
                ("GROUPS", self.groups),
                ("PARTS", self.parts),
                ("STAGES", self.stages),
            ])
            .with_wgmma(self.by_warpgroup, &[tile_tokens / 8, self.head_size / 8 / self.parts])
            .with_shared_bytes(self.shared_bytes())
    }
}

impl std::fmt::Display for AttentionBlock {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let instruction = if self.by_warpgroup { "wgmma" } else { "mma" };
        write!(out, "{instruction} {} rows, {} warps, {} stages", self.rows(), self.groups * self.parts, self.stages)
    }
}
