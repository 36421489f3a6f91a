//! How a model declares its cache: for each layer, groups of rows and how long each group keeps them.
//!
//! The pages follow from that. Rows that are kept for good lie in the page of their last token. Windows and states
//! lie in a few more pages that each sequence has. The scheduler knows only those two sizes, so a new kind of layer
//! needs a declaration here and its kernels, and nothing above the model.

use crate::cache::{CacheShape, Entries, PAGE_TOKENS, Precision, Ring};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// A row for every so many tokens, as long as the sequence lives. Full attention has one for each.
    All { tokens_per_row: usize },
    /// A row for each of the last tokens, as in sliding-window attention.
    Window { tokens: usize },
    /// Rows that every step overwrites, as in a recurrent layer.
    State { rows: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct CacheGroup {
    pub keeps: Retention,
    /// The values in a row, for one head.
    pub size: usize,
    pub precision: Precision,
}

/// One rank's cache.
#[derive(Clone, Debug)]
pub struct CacheSpec {
    /// Each group's `tokens_per_row` divides it, so a page is final once its last token is computed.
    pub page_tokens: usize,
    pub heads: usize,
    pub head_size: usize,
    pub precision: Precision,
    pub layers: Vec<Vec<CacheGroup>>,
}

/// Where a group's rows are.
#[derive(Clone, Copy, Debug)]
pub enum Region {
    InPages(Entries),
    InState(Ring),
}

pub struct CacheMap {
    pub shape: CacheShape,
    /// One for each group, in the order of the declaration.
    pub layers: Vec<Vec<Region>>,
}

impl CacheGroup {
    /// Every token's key and value, each as the sum of as many bf16 terms as `precision` takes.
    pub fn full_attention(head_size: usize, precision: Precision) -> Self {
        let size = 2 * head_size * precision.bf16_terms();
        Self { keeps: Retention::All { tokens_per_row: 1 }, size, precision: Precision::Bf16 }
    }

    fn row_bytes(&self) -> usize {
        self.size * self.precision.bytes()
    }

    fn bytes_in_page(&self, page_tokens: usize) -> usize {
        match self.keeps {
            Retention::All { tokens_per_row } => page_tokens / tokens_per_row * self.row_bytes(),
            Retention::Window { .. } | Retention::State { .. } => 0,
        }
    }
}

impl CacheSpec {
    /// A model whose layers all have full attention.
    pub fn full_attention(layers: usize, heads: usize, head_size: usize, precision: Precision) -> Self {
        let layers = vec![vec![CacheGroup::full_attention(head_size, precision)]; layers];
        Self { page_tokens: PAGE_TOKENS, heads, head_size, precision, layers }
    }

    pub fn map(&self) -> CacheMap {
        let Self { page_tokens, heads, head_size, precision, .. } = *self;
        let groups = || self.layers.iter().flatten();
        let kept_bytes = groups().map(|group| group.bytes_in_page(page_tokens)).sum();
        // No row of a state lies across two pages.
        let head_bytes = groups().map(CacheGroup::row_bytes).fold(kept_bytes, usize::max);

        let mut offset_bytes = 0;
        // The state's last page so far, and the bytes of it that are taken.
        let mut state_end: Option<(usize, usize)> = None;
        let mut place = |group: &CacheGroup| match group.keeps {
            Retention::All { tokens_per_row } => {
                let entries =
                    Entries { offset_bytes, ratio: tokens_per_row, size: group.size, precision: group.precision };
                offset_bytes += group.bytes_in_page(page_tokens);
                Region::InPages(entries)
            }
            Retention::Window { tokens: rows } | Retention::State { rows } => {
                let (page, taken_bytes) = state_end.unwrap_or_default();
                let per_page = head_bytes / group.row_bytes();
                let first_slot = page * per_page + taken_bytes.div_ceil(group.row_bytes()).min(per_page);
                let ring = Ring { first_slot, rows, size: group.size, precision: group.precision };
                let (last_page, last_row_at) = ring.locate(rows - 1, head_bytes);
                state_end = Some((last_page, last_row_at + group.row_bytes()));
                Region::InState(ring)
            }
        };
        let layers = self.layers.iter().map(|groups| groups.iter().map(&mut place).collect()).collect();
        let state_pages = state_end.map_or(0, |(page, _)| page + 1);
        CacheMap { shape: CacheShape { page_tokens, state_pages, heads, head_size, head_bytes, precision }, layers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_attention_has_no_state() {
        let shape = CacheSpec::full_attention(30, 3, 64, Precision::Bf16).map().shape;
        assert_eq!((shape.state_pages, shape.page_bytes()), (0, 16 * 23_040));
    }

    #[test]
    fn no_two_rows_of_a_hybrid_model_overlap() {
        let group = |keeps, size, precision| CacheGroup { keeps, size, precision };
        let full = CacheGroup::full_attention(24, Precision::Bf16);
        let window = group(Retention::Window { tokens: 100 }, 48, Precision::Bf16);
        let recurrent = group(Retention::State { rows: 7 }, 130, Precision::F32);
        let compressed = group(Retention::All { tokens_per_row: 4 }, 24, Precision::Bf16);
        let layers = vec![vec![window], vec![full], vec![recurrent, window], vec![compressed, recurrent]];
        let map = CacheSpec { layers, ..CacheSpec::full_attention(0, 2, 24, Precision::Bf16) }.map();
        let head_bytes = map.shape.head_bytes;
        assert_eq!(head_bytes, 16 * 96 + 4 * 48);

        let mut state = vec![false; map.shape.state_pages * head_bytes];
        let mut offsets = Vec::new();
        for region in map.layers.iter().flatten() {
            let ring = match region {
                Region::InPages(entries) => {
                    offsets.push(entries.offset_bytes);
                    continue;
                }
                Region::InState(ring) => ring,
            };
            for (page, start) in (0..ring.rows).map(|row| ring.locate(row, head_bytes)) {
                assert!(start + ring.row_bytes() <= head_bytes);
                let bytes = &mut state[page * head_bytes + start..][..ring.row_bytes()];
                assert!(!bytes.contains(&true));
                bytes.fill(true);
            }
        }
        assert_eq!(offsets, [0, 16 * 96]);
        assert!(state[state.len() - head_bytes..].contains(&true), "the last page of the state is wasted");
    }
}
