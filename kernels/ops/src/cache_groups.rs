//! How a model declares its cache: for each layer, groups of rows and how long each group keeps them.
//!
//! The pages follow from that. Rows that are kept for good lie in the page of their last token. Windows and states
//! lie in a few more pages that each sequence has. The scheduler knows only those two sizes, so a new kind of layer
//! needs a declaration here and its kernels, and nothing above the model.

use crate::cache::{CacheShape, Entries, Precision, Region, Ring, SUBPAGE_TOKENS};
use crate::heads::Heads;

/// A state is saved whenever a step ends on a page's edge, so small pages would copy it too often.
const PAGE_TOKENS_WITH_STATE: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// A row for every so many tokens, as long as the sequence lives.
    All { tokens_per_row: usize },
    /// The last rows, as in sliding-window attention.
    Window { rows: usize },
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
    pub precision: Precision,
    pub layers: Vec<Vec<CacheGroup>>,
}

pub struct CacheMap {
    pub shape: CacheShape,
    /// One for each group, in the order of the declaration.
    pub layers: Vec<Vec<Region>>,
}

impl CacheGroup {
    /// A row is a subpage for each KV head. Each key and value is the sum of as many bf16 terms as `precision` takes.
    ///
    /// A window has room for the two subpages that a step begins in, beside all that its first token sees. The step's
    /// later subpages wait in the back end's overflow until the layer has attended.
    pub fn attention(heads: &Heads, precision: Precision) -> Self {
        let keeps = match heads.window() {
            None => Retention::All { tokens_per_row: SUBPAGE_TOKENS },
            Some(tokens) => Retention::Window { rows: (tokens - 1).div_ceil(SUBPAGE_TOKENS) + 2 },
        };
        let size = heads.kv_per_cache_head * SUBPAGE_TOKENS * 2 * heads.size * precision.bf16_terms();
        Self { keeps, size, precision: if precision == Precision::F32 { Precision::Bf16 } else { precision } }
    }

    fn is_in_pages(&self) -> bool {
        matches!(self.keeps, Retention::All { .. })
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
    /// With the smallest pages that suit its groups.
    pub fn new(heads: usize, precision: Precision, layers: Vec<Vec<CacheGroup>>) -> Self {
        let has_state = !layers.iter().flatten().all(CacheGroup::is_in_pages);
        Self { page_tokens: if has_state { PAGE_TOKENS_WITH_STATE } else { SUBPAGE_TOKENS }, heads, precision, layers }
    }

    /// For layers that all have these heads.
    pub fn attention(layers: usize, heads: &Heads, precision: Precision) -> Self {
        Self::new(heads.cache_heads().len(), precision, vec![vec![CacheGroup::attention(heads, precision)]; layers])
    }

    /// Then a token's page holds nothing, and stands only for its place in the prefix cache.
    pub fn is_all_state(&self) -> bool {
        !self.layers.iter().flatten().any(CacheGroup::is_in_pages)
    }

    pub fn map(&self) -> CacheMap {
        let Self { page_tokens, heads, precision, .. } = *self;
        let groups = || self.layers.iter().flatten();
        let bytes =
            |group: &CacheGroup| if self.is_all_state() { group.row_bytes() } else { group.bytes_in_page(page_tokens) };
        // No row of a state lies across two pages.
        let head_bytes = groups().map(CacheGroup::row_bytes).fold(groups().map(bytes).sum(), usize::max);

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
            Retention::Window { rows } | Retention::State { rows } => {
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
        CacheMap { shape: CacheShape { page_tokens, state_pages, heads, head_bytes, precision }, layers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_attention_has_no_state() {
        let shape = CacheSpec::attention(30, &Heads::plain(0..9, 3, 64), Precision::Bf16).map().shape;
        assert_eq!((shape.state_pages, shape.page_bytes()), (0, 16 * 23_040));
    }

    #[test]
    fn no_two_rows_of_a_hybrid_model_overlap() {
        let group = |keeps, size, precision| CacheGroup { keeps, size, precision };
        let full = CacheGroup::attention(&Heads::plain(0..2, 1, 24), Precision::Bf16);
        let window = group(Retention::Window { rows: 100 }, 48, Precision::Bf16);
        let recurrent = group(Retention::State { rows: 7 }, 130, Precision::F32);
        let compressed = group(Retention::All { tokens_per_row: 4 }, 24, Precision::Bf16);
        let layers = vec![vec![window], vec![full], vec![recurrent, window], vec![compressed, recurrent]];
        let map = CacheSpec { page_tokens: 16, heads: 2, precision: Precision::Bf16, layers }.map();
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
