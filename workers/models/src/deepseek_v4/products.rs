//! The small projections of a layer's attention, as two products: one of its input, and one of its low-rank queries.

use std::io;
use std::ops::Range;

use bulkhead_ops::CompressedAttention;

use super::layers::Compressor;
use super::shape::Shape;
use crate::Shard;
use crate::linear::{Product, Projection};
use crate::weights::Loader;
use crate::workspace::Buffer;

/// A product, and the tensor that takes it.
pub struct Joined<B: CompressedAttention> {
    product: Product<B>,
    out: Buffer<B>,
}

/// Each range is some columns of a product. It is empty in a layer that lacks that part.
pub struct Products<B: CompressedAttention> {
    pub of_input: Joined<B>,
    pub low_rank_queries: Range<usize>,
    pub latest: Range<usize>,
    pub candidates: Range<usize>,
    pub key_candidates: Range<usize>,
    pub index_weights: Range<usize>,
    pub of_low_rank: Joined<B>,
    pub queries: Range<usize>,
    pub index_queries: Range<usize>,
}

impl<B: CompressedAttention> Products<B> {
    pub fn load(shape: &Shape, layer: usize, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let own = shape.attention_projections(layer, shard);
        let kind = shape.layers[layer];
        let candidates_of = |stem: &str, size, has_them: bool| {
            let of = |reach| shape.candidates(&format!("layers.{layer}.attn.{stem}"), reach, size);
            kind.reach.filter(|_| has_them).map(of).unwrap_or_default()
        };
        let [index_queries, index_weights] =
            if kind.has_indexer() { shape.indexer_projections(layer) } else { Default::default() };
        // The first two are often quantized, and the rest are not. Each such run is one matrix.
        let (of_input, [low_rank_queries, latest, candidates, key_candidates, index_weights]) = Projection::joined([
            own.query_down,
            own.latest,
            candidates_of("compressor", shape.head_size, kind.compressor().is_some()),
            candidates_of("indexer.compressor", shape.index_size, kind.compressor() == Some(Compressor::Overlapping)),
            index_weights,
        ]);
        let (of_low_rank, [queries, index_queries]) = Projection::joined([own.query_up, index_queries]);
        let load = |name, projection: Projection| {
            io::Result::Ok(Joined {
                product: loader.product(&projection)?,
                out: loader.workspace.exact(name, projection.width())?,
            })
        };
        Ok(Self {
            of_input: load("products of the input", of_input)?,
            low_rank_queries,
            latest,
            candidates,
            key_candidates,
            index_weights,
            of_low_rank: load("products of the low-rank queries", of_low_rank)?,
            queries,
            index_queries,
        })
    }
}

impl<B: CompressedAttention> Joined<B> {
    pub fn run(&self, backend: &B, x: &B::Tensor) {
        self.product.store(backend, x, &mut self.out.borrow_mut());
    }

    pub fn view(&self, backend: &B, columns: &Range<usize>, out: &mut B::Tensor) {
        backend.view_columns(&self.out.borrow(), columns.clone(), out);
    }
}

impl<B: CompressedAttention + bulkhead_ops::DraftHeads> Joined<B> {
    /// For all but draft tokens, takes the product of `context` in place of what it has.
    pub fn run_on_context(&self, backend: &B, context: &B::Tensor, step: &B::Step, scratch: &mut B::Tensor) {
        self.product.store(backend, context, scratch);
        backend.copy_kept_rows(scratch, step, &mut self.out.borrow_mut());
    }
}
