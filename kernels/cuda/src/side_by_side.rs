//! Operations that can share a launch with others that they do not depend on. In a small step a launch costs about as
//! much as they do, and each alone leaves most of the card idle.

use bulkhead_ops::Encoding;

use crate::Result;
use crate::driver::Launch;
use crate::kernels::arguments::{Compress, Linear, LinearPair, Pool, PrepareHeads, Rotary, RotateHeads};
use crate::kernels::{File, Kernels, Unit};
use crate::variants::Tile;

const MOST_THREADS: usize = 1024;

pub enum Operation {
    Product(TiledProduct),
    /// Those of one launch have the same rows and the same rotation.
    Heads(Pool, Rotary, HeadWork),
}

pub enum HeadWork {
    Rotation(RotateHeads),
    Compression(Compress),
}

pub struct TiledProduct {
    pub arguments: Linear,
    pub encoding: Encoding,
    pub has_fp8_inputs: bool,
    /// Those that have been found to give its bits, the fastest first.
    pub tiles: Vec<Tile>,
    /// For experts. Otherwise the tile's rows settle it.
    pub row_tiles: Option<usize>,
    pub outputs: usize,
    pub parts: usize,
}

impl TiledProduct {
    fn grid(&self, tile: Tile) -> [usize; 3] {
        let row_tiles = self.row_tiles.unwrap_or((self.arguments.rows as usize).div_ceil(tile.rows()));
        [row_tiles, self.outputs.div_ceil(tile.features()), self.parts]
    }

    /// The most that it reads.
    fn bytes(&self) -> u64 {
        self.encoding.bytes((self.row_tiles.unwrap_or(1) * self.outputs * self.arguments.slabs as usize) as u64)
    }

    fn launch(&self, kernels: &Kernels) -> Result<Launch> {
        let unit = self.tiles[0].unit(&kernels.card, self.encoding, self.has_fp8_inputs);
        kernels.launch(&unit, self.grid(self.tiles[0]), self.arguments)
    }

    /// Both take the larger one's tile, so that it keeps about as many blocks on each multiprocessor as it was timed with.
    fn launch_with(&self, kernels: &Kernels, other: &Self) -> Vec<Result<Launch>> {
        let (first, second) = if self.bytes() >= other.bytes() { (self, other) } else { (other, self) };
        let tile = first.tiles[0];
        if !second.tiles.contains(&tile) || first.parts * second.parts > 1 {
            return vec![self.launch(kernels), other.launch(kernels)];
        }
        let [[first_tiles, first_features, _], [second_tiles, second_features, _]] =
            [first.grid(tile), second.grid(tile)];
        let first_blocks = first_tiles * first_features;
        let arguments = LinearPair {
            first: first.arguments,
            second: second.arguments,
            first_blocks: first_blocks as i32,
            first_tiles: first_tiles as i32,
            second_tiles: second_tiles as i32,
        };
        let unit = tile.pair_unit(&kernels.card, [first, second].map(|it| (it.encoding, it.has_fp8_inputs)));
        vec![kernels.launch(&unit, [first_blocks + second_tiles * second_features, 1, 1], arguments)]
    }
}

pub fn heads_unit(size: usize) -> Unit {
    File::Entries.with(&[("THREADS", (size / 2).next_multiple_of(32).min(MOST_THREADS))])
}

/// Products go in pairs, and up to three rotations and two compressions together.
pub fn launches(kernels: &Kernels, rows: usize, operations: Vec<Operation>) -> Vec<Result<Launch>> {
    let (mut products, mut rotations, mut compressions, mut of_heads) = (Vec::new(), Vec::new(), Vec::new(), None);
    for operation in operations {
        match operation {
            Operation::Product(product) => products.push(product),
            Operation::Heads(pool, rotary, work) => {
                of_heads = Some((pool, rotary));
                match work {
                    HeadWork::Rotation(rotation) => rotations.push(rotation),
                    HeadWork::Compression(compression) => compressions.push(compression),
                }
            }
        }
    }
    let (pairs, odd_one) = products.as_chunks();
    let mut launches = Vec::from_iter(pairs.iter().flat_map(|[first, second]| first.launch_with(kernels, second)));
    launches.extend(odd_one.iter().map(|product| product.launch(kernels)));
    if let Some((pool, rotary)) = of_heads {
        assert!(rotations.len() <= 3 && compressions.len() <= 2, "no layer prepares more");
        let blocks = compressions.len() + rotations.iter().map(|it| it.heads as usize).sum::<usize>();
        let largest = rotations.iter().map(|it| it.size).chain(compressions.iter().map(|it| it.size)).fold(0, i32::max);
        let rotation = |index| rotations.get(index).copied().unwrap_or_default();
        let compression = |index| compressions.get(index).copied().unwrap_or_default();
        let arguments = PrepareHeads {
            pool,
            rotary,
            first_compression: compression(0),
            second_compression: compression(1),
            first_rotation: rotation(0),
            second_rotation: rotation(1),
            third_rotation: rotation(2),
        };
        launches.push(kernels.launch(&heads_unit(largest as usize), [rows, blocks, 1], arguments));
    }
    launches
}
