//! What each layer keeps: a window, and perhaps entries, index keys, their unfinished tails and its tokens' classes.

use std::ops::Range;

use bulkhead_core::scheduler::MAX_DRAFT_TOKENS;
use bulkhead_ops::{CacheGroup, CacheSpec, Entries, Precision, Region, Retention, Ring};

use super::layers::{Compressor, PAGE_TOKENS};
use super::shape::Shape;
use crate::architecture::CachePrecision;

/// The largest gate, the total weight and the weighted sum.
const TAIL_PARTS: usize = 3;

/// Where a layer finds each thing. Its entries and index keys may be an earlier layer's.
#[derive(Clone, Copy)]
pub struct LayerCache {
    pub window: Ring,
    pub entries: Option<Entries>,
    pub entry_tails: Option<Ring>,
    pub index_keys: Option<Entries>,
    pub key_tails: Option<Ring>,
    pub classes: Option<Entries>,
}

/// In the order of [`LayerCache`]'s fields.
fn groups(shape: &Shape, layer: usize, precision: CachePrecision) -> [Option<CacheGroup>; 6] {
    let kind = shape.layers[layer];
    let compressor = kind.compressor();
    let keeps = Retention::All { tokens_per_row: kind.reach.map_or(1, |reach| reach.ratio) };
    let tails = |compressor: Compressor, size| CacheGroup {
        keeps: Retention::State { rows: compressor.parts() },
        size: TAIL_PARTS * size,
        precision: Precision::F32,
    };
    let entries = CacheGroup { keeps, size: shape.head_size, precision: precision.values };
    let keys = CacheGroup { keeps, size: shape.index_size, precision: precision.index_keys };
    let classes = CacheGroup { keeps: Retention::All { tokens_per_row: 1 }, size: 1, precision: Precision::F32 };
    // A head writes its draft tokens there, and they must not take the place of any that it will still see.
    let rows = shape.window + shape.head.map_or(0, |_| MAX_DRAFT_TOKENS as usize);
    [
        Some(CacheGroup { keeps: Retention::Window { rows }, precision: precision.values.at_least_bf16(), ..entries }),
        compressor.map(|_| entries),
        compressor.map(|it| tails(it, shape.head_size)),
        compressor.filter(|it| *it != Compressor::Plain).map(|_| keys),
        compressor.filter(|it| *it == Compressor::Overlapping).map(|it| tails(it, shape.index_size)),
        shape.ngram_table(layer).map(|_| classes),
    ]
}

pub fn declare(shape: &Shape, layers: Range<usize>, precision: CachePrecision) -> CacheSpec {
    let layers = layers.map(|layer| groups(shape, layer, precision).into_iter().flatten().collect());
    CacheSpec { page_tokens: PAGE_TOKENS, heads: 1, precision: precision.values, layers: layers.collect() }
}

pub fn locate(shape: &Shape, layers: Range<usize>, precision: CachePrecision) -> Vec<LayerCache> {
    let mut latest = (None, None);
    let of_layer = |(layer, regions): (usize, Vec<_>)| {
        let mut regions = regions.into_iter();
        let [window, entries, entry_tails, keys, key_tails, classes]: [Option<Region>; _] =
            groups(shape, layer, precision).map(|group| group.and_then(|_| regions.next()));
        if entries.is_some() {
            latest = (entries.map(Region::entries), keys.map(Region::entries));
        }
        let (entries, index_keys) = shape.layers[layer].reach.map_or((None, None), |_| latest);
        LayerCache {
            window: window.expect("every layer has one").ring(),
            entries,
            entry_tails: entry_tails.map(Region::ring),
            index_keys,
            key_tails: key_tails.map(Region::ring),
            classes: classes.map(Region::entries),
        }
    };
    layers.clone().zip(declare(shape, layers, precision).map().layers).map(of_layer).collect()
}
