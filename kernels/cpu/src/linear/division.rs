//! Divides a product into blocks of rows times strips of panels, and tells each what its thread will read next.

use std::ops::Range;

use crate::matrix::Matrix;

pub const BLOCK_ROWS: usize = 144;
/// With this many rows for each, threads do better to read all the weights than to hand each other activations.
const ROWS_WORTH_A_THREAD: usize = 40;
const STRIP: usize = 4;
/// One row is bound by memory, which on most processors gives most to many streams at once.
const LONE_ROW_STRIP: usize = 6;
pub const MAX_STRIP: usize = if STRIP > LONE_ROW_STRIP { STRIP } else { LONE_ROW_STRIP };

/// No two have both a row and a panel in common.
pub struct Share {
    pub rows: Range<usize>,
    /// Which part of the rows' columns it reads.
    pub part: usize,
    /// Counted from the group's first.
    pub panels: Range<usize>,
    /// Those of the groups before this one.
    pub skipped_panels: usize,
}

pub struct Division<'a> {
    weights: &'a Matrix,
    /// Each with all the panels of its part.
    blocks: Vec<Share>,
    strips: usize,
    threads: usize,
}

impl<'a> Division<'a> {
    pub fn new(weights: &'a Matrix, groups: &[Range<usize>], parts: usize, threads: usize) -> Self {
        let panels = weights.panel_count() / (groups.len() * parts);
        let mut blocks = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let is_by_rows = groups.len() == 1 && group.len() >= ROWS_WORTH_A_THREAD * threads;
            let count = group.len().div_ceil(BLOCK_ROWS).next_multiple_of(if is_by_rows { threads } else { 1 });
            let edge = |block| group.start + block * group.len() / count;
            for part in 0..parts {
                blocks.extend((0..count).map(|block| Share {
                    rows: edge(block)..edge(block + 1),
                    part,
                    panels: part * panels..(part + 1) * panels,
                    skipped_panels: index * parts * panels,
                }));
            }
        }
        let strip = if blocks.iter().all(|block| block.rows.len() == 1) { LONE_ROW_STRIP } else { STRIP };
        let evenly = if blocks.len() == 1 { threads } else { 1 };
        let strips = panels.div_ceil(strip).next_multiple_of(evenly).min(panels.div_ceil(2));
        Self { weights, blocks, strips, threads }
    }

    pub fn count(&self) -> usize {
        self.blocks.len() * self.strips
    }

    pub fn share(&self, index: usize) -> Share {
        let block = &self.blocks[index / self.strips];
        let strip = index % self.strips;
        // A gated activation takes panels in pairs.
        let edge =
            |strip| block.panels.start + 2 * usize::div_ceil(strip * block.panels.len().div_ceil(2), self.strips);
        Share { rows: block.rows.clone(), panels: edge(strip)..edge(strip + 1).min(block.panels.end), ..*block }
    }

    /// The address of the weights that the thread of this share will probably read after it.
    pub fn upcoming(&self, index: usize) -> usize {
        let count = self.count();
        let threads = self.threads.min(self.count());
        let thread = ((index + 1) * threads - 1) / count;
        if index + 1 < (thread + 1) * count / threads {
            let next = self.share(index + 1);
            return self.weights.address(next.skipped_panels + next.panels.start);
        }
        let first_strip = thread * count / threads % self.strips;
        self.weights.address_in_follower(first_strip, self.strips)
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_ops::Encoding;

    use super::*;
    use crate::matrix::Arena;
    use crate::pool::Pool;
    use crate::simd::{LANES, Path};

    /// Threads write their shares unchecked, so an overlap would be a data race.
    #[test]
    fn each_row_meets_each_of_its_panels_once() {
        let arena = Arena::default();
        let pool = Pool::fixed(1);
        let group_edges: [&[usize]; 6] = [&[0, 1], &[0, 16], &[0, 81], &[0, 300], &[0, 1, 1, 2], &[0, 0, 150, 153]];
        for (edges, parts, panels) in group_edges.into_iter().flat_map(|it| [(it, 1, 1), (it, 2, 7), (it, 1, 36)]) {
            let groups: Vec<_> = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
            let outputs = groups.len() * parts * panels * LANES;
            let owners = (Path::Portable, &arena, &pool);
            let weights = Matrix::load(owners, outputs, 2, Encoding::Bf16, &|_, _| Ok(())).unwrap();
            let mut wanted = Vec::new();
            for (index, group) in groups.iter().enumerate() {
                let own = index * parts * panels..(index + 1) * parts * panels;
                wanted.extend(group.clone().flat_map(|row| own.clone().map(move |panel| (row, panel))));
            }
            for threads in [1, 2, 3, 64] {
                let division = Division::new(&weights, &groups, parts, threads);
                let mut met = Vec::new();
                for Share { rows, panels, skipped_panels, .. } in (0..division.count()).map(|it| division.share(it)) {
                    assert!((1..=BLOCK_ROWS).contains(&rows.len()) && (1..=MAX_STRIP).contains(&panels.len()));
                    met.extend(rows.flat_map(|row| panels.clone().map(move |panel| (row, skipped_panels + panel))));
                }
                met.sort_unstable();
                assert!(met == wanted, "{groups:?}, {parts} parts of {panels} panels, {threads} threads");
            }
        }
    }
}
