//! The shapes in which product.cuh is compiled.

use bulkhead_ops::{COLUMN_UNIT, Encoding, SLAB_INPUTS};
use serde::{Deserialize, Serialize};

use crate::driver::Card;
use crate::kernels::{File, HOPPER, Unit, scales_blocks};

/// product.cuh says what the fields mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tile {
    threads: usize,
    across: usize,
    down: usize,
    panels: usize,
    octets: usize,
    depth: usize,
    stages: usize,
    by_warpgroup: bool,
}

const fn mma(
    threads: usize,
    [across, down]: [usize; 2],
    [panels, octets]: [usize; 2],
    depth: usize,
    stages: usize,
) -> Tile {
    Tile { threads, across, down, panels, octets, depth, stages, by_warpgroup: false }
}

const fn wgmma(warps: usize, warp_tile: [usize; 2], depth: usize, stages: usize) -> Tile {
    Tile { by_warpgroup: true, ..mma(32 * warps, [warps, 1], warp_tile, depth, stages) }
}

/// From a few rows, bound by memory, to many.
const TILES: [Tile; 13] = [
    mma(128, [2, 1], [1, 1], 8, 4),
    mma(128, [2, 1], [1, 1], 4, 5),
    mma(128, [4, 1], [1, 2], 4, 4),
    mma(128, [2, 2], [1, 2], 4, 6),
    mma(128, [4, 1], [2, 4], 2, 4),
    mma(256, [4, 2], [2, 8], 2, 3),
    mma(256, [4, 2], [4, 8], 2, 3),
    wgmma(4, [1, 4], 4, 4),
    wgmma(4, [1, 8], 2, 7),
    wgmma(8, [1, 8], 4, 4),
    wgmma(8, [1, 16], 2, 6),
    wgmma(8, [2, 16], 2, 4),
    wgmma(8, [1, 32], 2, 4),
];

/// One panel's, as `slab_quads` in codes.cuh has it.
pub fn slab_bytes(encoding: Encoding) -> usize {
    encoding.bytes((COLUMN_UNIT * SLAB_INPUTS) as u64) as usize
}

impl Tile {
    /// The others are held to its bits. It fits any card, and is the only one that takes scales of any size.
    pub const PLAIN: Self = mma(128, [2, 2], [2, 4], 2, 4);

    /// Those besides the plain one that a card can run.
    pub fn all(card: &Card, encoding: Encoding, has_fp8_inputs: bool) -> impl Iterator<Item = Self> {
        TILES.into_iter().filter(move |tile| {
            // Where there is wgmma, it takes the place of the largest others.
            let has_wgmma = card.architecture == HOPPER && !has_fp8_inputs;
            let is_of_use = if has_wgmma { tile.by_warpgroup || tile.rows() < 128 } else { !tile.by_warpgroup };
            // Products in fp8 are scaled before they are added, which takes a second set of sums. Codes of eight bits
            // with a zero point need a few registers too many.
            let needs_more = has_fp8_inputs || encoding == Encoding::Uint8 && !tile.by_warpgroup;
            let spills = needs_more && tile.panels * tile.octets >= 32;
            is_of_use && !spills && tile.shared_bytes(encoding) <= card.shared_bytes
        })
    }

    /// Whether it is worth timing for this many rows: it is not mostly empty, and does not read the weights too often.
    pub fn suits(self, rows: usize) -> bool {
        self.rows() <= 2 * rows && self.rows() >= (rows / 4).min(64)
    }

    pub fn rows(self) -> usize {
        self.down * self.octets * 8
    }

    pub fn features(self) -> usize {
        self.across * self.panels * COLUMN_UNIT
    }

    fn shared_bytes(self, encoding: Encoding) -> usize {
        let stage = self.depth
            * (self.across * self.panels * slab_bytes(encoding) + SLAB_INPUTS * self.rows() * size_of::<u16>());
        let passed_ups = self.features() / 2 * self.rows() * size_of::<f32>();
        (self.stages * stage).max(if self.panels == 1 { passed_ups } else { 0 })
    }

    pub fn unit(self, card: &Card, encoding: Encoding, has_fp8_inputs: bool) -> Unit {
        let is_block_scaled = has_fp8_inputs && encoding == Encoding::Fp4 && scales_blocks(card.architecture);
        File::Linear
            .with(&[
                ("ENCODING", encoding as usize),
                ("INPUTS", usize::from(has_fp8_inputs) + usize::from(is_block_scaled)),
                ("THREADS", self.threads),
                ("ACROSS", self.across),
                ("DOWN", self.down),
                ("PANELS", self.panels),
                ("OCTETS", self.octets),
                ("DEPTH", self.depth),
                ("STAGES", self.stages),
                ("FOLDS_SCALES", (self != Self::PLAIN).into()),
            ])
            .with_wgmma(self.by_warpgroup, &[self.octets])
            .with_shared_bytes(self.shared_bytes(encoding))
    }

    /// For two products, each with its encoding and whether its inputs are in fp8.
    pub fn pair_unit(self, card: &Card, both: [(Encoding, bool); 2]) -> Unit {
        Unit::pair_of_products(both.map(|(encoding, has_fp8_inputs)| self.unit(card, encoding, has_fp8_inputs)))
    }
}

impl std::fmt::Display for Tile {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let instruction = if self.by_warpgroup { "wgmma" } else { "mma" };
        let features = self.features();
        let rows = self.rows();
        let inputs = self.depth * SLAB_INPUTS;
        write!(out, "{instruction} {features}x{rows}x{inputs}, {} stages", self.stages)
    }
}
