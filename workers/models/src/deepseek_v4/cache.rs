//! What each layer keeps: a window, and perhaps compressed entries and index keys, each with its unfinished tails.

use bulkhead_ops::{CacheGroup, CacheSpec, Entries, Precision, Region, Retention, Ring};

use super::shape::{PAGE_TOKENS, Reach, Shape};
use crate::architecture::CachePrecision;

/// The largest gate, the total weight and the weighted sum.
const TAIL_PARTS: usize = 3;

pub struct LayerCache {
    pub window: Ring,
    /// Each with its tails.
    pub entries: Option<(Entries, Ring)>,
    pub index_keys: Option<(Entries, Ring)>,
}

pub fn declare(shape: &Shape, precision: CachePrecision) -> CacheSpec {
    let window = CacheGroup {
        keeps: Retention::Window { rows: shape.window },
        size: shape.head_size,
        precision: precision.values,
    };
    let compressed = |tokens_per_row, size, precision, tails| {
        [
            CacheGroup { keeps: Retention::All { tokens_per_row }, size, precision },
            CacheGroup { keeps: Retention::State { rows: tails }, size: TAIL_PARTS * size, precision: Precision::F32 },
        ]
    };
    let layers = shape.layers.iter().map(|layer| {
        let mut groups = vec![window];
        match layer.reach {
            Reach::Nothing => {}
            Reach::Heavy => groups.extend(compressed(shape.heavy_ratio, shape.head_size, precision.values, 1)),
            Reach::Sparse => {
                groups.extend(compressed(shape.sparse_ratio, shape.head_size, precision.values, 2));
                groups.extend(compressed(shape.sparse_ratio, shape.index_size, precision.index_keys, 2));
            }
        }
        groups
    });
    CacheSpec { page_tokens: PAGE_TOKENS, heads: 1, precision: precision.values, layers: layers.collect() }
}

impl LayerCache {
    /// From the regions of the groups that [`declare`] gave a layer.
    pub fn new(regions: &[Region]) -> Self {
        let window = regions[0].ring();
        let compressed = |first: usize| match regions.get(first..first + 2)? {
            [Region::InPages(entries), Region::InState(tails)] => Some((*entries, *tails)),
            _ => None,
        };
        Self { window, entries: compressed(1), index_keys: compressed(3) }
    }
}
