//! Makes a layer's entries and their index keys, and selects those that each token reads.
//!
//! There is one KV head, so every rank makes the same entries and the same selection.

use std::io;

use bulkhead_ops::{
    self as ops, CompressedAttention, Entries, HeadNorm, HeadPreparation, Latent, Output, Pairing, Ring, Rotation,
    Scoring, Shortlist, Use,
};

use super::cache::LayerCache;
use super::layers::{Compressor, Reach, Reads, Shortlisting};
use super::products::Products;
use super::shape::Shape;
use crate::weights::Loader;

pub struct Weights<B: CompressedAttention> {
    reads: Reads,
    entries: Entries,
    compressor: Option<ops::Compressor<B::Vector>>,
    keys: Option<Keys<B>>,
    /// The keys that its indexer scores, if it has one.
    scored: Option<Entries>,
}

enum Keys<B: CompressedAttention> {
    Compressed(ops::Compressor<B::Vector>),
    OfEntries(B::Matrix, Latent<B::Vector>),
}

impl<B: CompressedAttention> Weights<B> {
    pub fn load(shape: &Shape, layer: usize, reach: Reach, cache: &LayerCache, loader: &Loader<B>) -> io::Result<Self> {
        let name = |part: &str| format!("layers.{layer}.attn.{part}");
        let epsilon = shape.epsilon;
        let compression = |stem: &str, (entries, tails): (Entries, Ring)| {
            let position_bias = match reach.compressor {
                Some(Compressor::Keyed) => loader.backend.load_vector(vec![0.0; reach.ratio * entries.size])?,
                _ => loader.whole_vector(&name(&format!("{stem}.ape")))?,
            };
            let norm = loader.whole_vector(&name(&format!("{stem}.norm.weight")))?;
            io::Result::Ok(ops::Compressor { entries, tails, position_bias, norm, epsilon })
        };
        let keys = |keys: Entries| match cache.key_tails {
            Some(tails) => compression("indexer.compressor", (keys, tails)).map(Keys::Compressed),
            None => {
                let weights = loader.whole_vector(&name("indexer.k_norm.weight"))?;
                let cached = Some((keys, Pairing::default()));
                let latent = Latent { columns: 0..keys.size, weights, biases: None, epsilon, cached };
                Ok(Keys::OfEntries(loader.matrix(&shape.key_projection(layer))?, latent))
            }
        };
        Ok(Self {
            reads: reach.reads,
            entries: cache.entries.expect("the shape was checked"),
            compressor: cache.entries.zip(cache.entry_tails).map(|own| compression("compressor", own)).transpose()?,
            keys: cache.index_keys.filter(|_| reach.compressor.is_some()).map(keys).transpose()?,
            scored: cache.index_keys.filter(|_| shape.layers[layer].has_indexer()),
        })
    }
}

/// What every layer does that in. A selection and a shortlist stay until a later layer makes others.
pub struct Selector<B: CompressedAttention> {
    /// For compressors of one part, and of two.
    candidates: [B::Tensor; 2],
    key_candidates: B::Tensor,
    unrotated: B::Tensor,
    raw_keys: B::Tensor,
    raw_queries: B::Tensor,
    queries: B::Tensor,
    weights: B::Tensor,
    selection: B::Selection,
    blocks: B::Selection,
    block_entries: usize,
}

/// A step's rows, as a layer's attention has them.
pub struct Inputs<'a, B: CompressedAttention> {
    pub products: &'a Products<B>,
    pub rotary: &'a Rotation<B::Vector>,
    pub batch: &'a B::Located,
}

impl<B: CompressedAttention> Selector<B> {
    pub fn new(backend: &B, shape: &Shape) -> io::Result<Self> {
        let exact = |size| backend.tensor(1, size, Use::Exact);
        let operand = |size| backend.tensor(1, size, Use::Operand);
        Ok(Self {
            candidates: [exact(2 * shape.head_size)?, exact(4 * shape.head_size)?],
            key_candidates: exact(4 * shape.index_size)?,
            unrotated: operand(shape.head_size)?,
            raw_keys: exact(shape.index_size)?,
            raw_queries: exact(shape.index_heads * shape.index_size)?,
            queries: operand(shape.index_heads * shape.index_size)?,
            weights: exact(shape.index_heads)?,
            selection: backend.selection(shape.selected)?,
            blocks: backend.selection(shape.shortlisted_blocks)?,
            block_entries: shape.block_entries,
        })
    }

    /// Does all that needs only the layer's products.
    pub fn prepare(&mut self, backend: &B, layer: &Weights<B>, &Inputs { products, rotary, batch }: &Inputs<B>) {
        if let Some(own) = &layer.compressor {
            let unrotated = matches!(layer.keys, Some(Keys::OfEntries(..))).then_some(&mut self.unrotated);
            let candidates = &mut self.candidates[own.tails.rows - 1];
            products.of_input.view(backend, &products.candidates, candidates);
            backend.compress(candidates, own, rotary, batch, unrotated);
        }
        if let Some(Keys::Compressed(own)) = &layer.keys {
            products.of_input.view(backend, &products.key_candidates, &mut self.key_candidates);
            backend.compress(&self.key_candidates, own, rotary, batch, None);
        }
        if let Some(keys) = layer.scored {
            let heads = HeadPreparation { size: keys.size, norm: HeadNorm::None, pairing: Pairing::default() };
            products.of_low_rank.view(backend, &products.index_queries, &mut self.raw_queries);
            backend.rotate_heads(&self.raw_queries, heads, rotary, batch, &mut self.queries);
        }
    }

    /// Returns what a prepared layer reads.
    pub fn select(&mut self, backend: &B, layer: &Weights<B>, inputs: &Inputs<B>) -> (Entries, Option<&B::Selection>) {
        let &Inputs { products, rotary, batch } = inputs;
        if let Some(Keys::OfEntries(matrix, latent)) = &layer.keys {
            backend.linear(&self.unrotated, matrix, Output::Store(0), &mut self.raw_keys);
            backend.split_latents(&self.raw_keys, std::slice::from_ref(latent), rotary, batch, &mut self.unrotated);
        }
        if let Some(keys) = layer.scored {
            products.of_input.view(backend, &products.index_weights, &mut self.weights);
            let (blocks, block_entries) = (&mut self.blocks, self.block_entries);
            let shortlist = match layer.reads {
                Reads::Selected(Shortlisting::Makes) => Shortlist::Make { blocks, block_entries },
                Reads::Selected(Shortlisting::Uses) => Shortlist::Use { blocks, block_entries },
                _ => Shortlist::None,
            };
            let scoring = Scoring { queries: &self.queries, weights: &self.weights, keys };
            backend.select_entries(scoring, shortlist, batch, &mut self.selection);
        }
        (layer.entries, (layer.reads != Reads::All).then_some(&self.selection))
    }
}
