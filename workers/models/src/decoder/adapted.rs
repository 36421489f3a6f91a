//! The products of a decoder that an adapter can change: the one into each block's body, and the one out of it.

use bulkhead_ops::COLUMN_UNIT;

use super::mixer::Site;
use super::{Block, Body, Shape};
use crate::Shard;
use crate::adapter::ProductParts;
use crate::linear::{Linear, Projection};
use crate::mlp::Modules;

pub fn inward(block: usize) -> usize {
    2 * block
}

pub fn outward(block: usize) -> usize {
    2 * block + 1
}

fn parts_of(projection: &Projection, first_column: usize) -> ProductParts {
    let place = |(part, (linear, rows)): (usize, &(Linear, std::ops::Range<usize>))| {
        (linear.clone(), rows.clone(), first_column + projection.start_of(part))
    };
    projection.0.iter().enumerate().map(place).collect()
}

fn products_of(block: &Block, site: &Site) -> [ProductParts; 2] {
    let out = |linear: &Linear| parts_of(&linear.share(site.shard), site.shard.columns(linear.outputs).start);
    match &block.body {
        Body::Attention(own) => {
            let (projection, shares) = own.qkv(site);
            let first_column = shares.map_or(0, |shares| shares.own().start);
            [parts_of(&projection, first_column), out(&super::mixer::MixerShape::output(own, site))]
        }
        Body::Mlp(mlp) => {
            let Modules { gate: Some(gate), up, down, .. } = mlp.modules(&site.module) else {
                return Default::default();
            };
            let starts = site.shard.columns(mlp.intermediate).step_by(COLUMN_UNIT);
            let pairs = starts.flat_map(|start| [&gate, &up].map(|it| (it.clone(), start..start + COLUMN_UNIT)));
            let columns = (0..).step_by(COLUMN_UNIT);
            [pairs.zip(columns).map(|((linear, rows), column)| (linear, rows, column)).collect(), out(&down)]
        }
        _ => Default::default(),
    }
}

impl Shape {
    /// Those that cannot be adapted have no parts.
    pub fn adaptable_products(&self, shard: Shard) -> Vec<ProductParts> {
        self.blocks(shard).flat_map(|(layer, block)| products_of(block, &block.site(&layer))).collect()
    }
}
