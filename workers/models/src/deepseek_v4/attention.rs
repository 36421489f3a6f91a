//! The first half of a layer: attention over a window, and over the entries that its compressor has made.
//!
//! There is one KV head, so every rank makes the same entries and the same selection, and only the queries are divided.

use std::io;

use bulkhead_ops::{
    Aborted, CompressedAttention, Compressor, Context, Entries, HeadNorm, HeadPreparation, Output, Pairing, Ring,
    Rotation, Use, Window,
};

use super::cache::LayerCache;
use super::shape::{Reach, Shape};
use crate::Shard;
use crate::shard::Shares;
use crate::weights::Loader;

pub struct Weights<B: CompressedAttention> {
    query_down: B::Matrix,
    query_norm: B::Vector,
    query_up: B::Matrix,
    latest: B::Matrix,
    latest_norm: B::Vector,
    sinks: B::Vector,
    window: Ring,
    entries: Option<Compression<B>>,
    indexer: Option<Indexer<B>>,
    output_down: B::Matrix,
    output_up: B::Matrix,
}

struct Compression<B: CompressedAttention> {
    candidates: B::Matrix,
    compressor: Compressor<B::Vector>,
}

struct Indexer<B: CompressedAttention> {
    keys: Compression<B>,
    queries: B::Matrix,
    weights: B::Matrix,
}

impl<B: CompressedAttention> Weights<B> {
    pub fn load(shape: &Shape, layer: usize, cache: &LayerCache, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let name = |part: &str| format!("layers.{layer}.attn.{part}");
        let own = shape.attention_projections(layer, shard);
        let compression = |stem: &str, (entries, tails): (Entries, Ring)| {
            let candidates = shape.candidates(&name(stem), tails.rows * entries.size);
            let name = |part| name(&format!("{stem}.{part}"));
            let position_bias = loader.whole_vector(&name("ape"))?;
            let norm = loader.whole_vector(&name("norm.weight"))?;
            io::Result::Ok(Compression {
                candidates: loader.matrix(&candidates)?,
                compressor: Compressor { entries, tails, position_bias, norm, epsilon: shape.epsilon },
            })
        };
        let indexer = |keys| {
            let [queries, weights] = shape.indexer_projections(layer);
            let (queries, weights) = (loader.matrix(&queries)?, loader.matrix(&weights)?);
            compression("indexer.compressor", keys).map(|keys| Indexer { keys, queries, weights })
        };
        Ok(Self {
            query_down: loader.matrix(&own.query_down)?,
            query_norm: loader.whole_vector(&name("q_norm.weight"))?,
            query_up: loader.matrix(&own.query_up)?,
            latest: loader.matrix(&own.latest)?,
            latest_norm: loader.whole_vector(&name("kv_norm.weight"))?,
            sinks: loader.vector(&name("attn_sink"), shape.query_heads(shard))?,
            window: cache.window,
            entries: cache.entries.map(|entries| compression("compressor", entries)).transpose()?,
            indexer: cache.index_keys.map(indexer).transpose()?,
            output_down: loader.matrix(&own.output_down)?,
            output_up: loader.matrix(&own.output_up)?,
        })
    }
}

/// What every layer's attention works in.
pub struct Attention<B: CompressedAttention> {
    epsilon: f32,
    rotaries: [Rotation<B::Vector>; 2],
    projected_shares: Shares,
    first_column: usize,
    low_rank: Staged<B>,
    queries: Staged<B>,
    latest: Staged<B>,
    index_queries: Staged<B>,
    index_weights: B::Tensor,
    sparse_candidates: B::Tensor,
    heavy_candidates: B::Tensor,
    key_candidates: B::Tensor,
    selection: B::Selection,
    attended: B::Tensor,
    projected: B::Tensor,
}

/// A product, and what a norm or a rotation makes of it.
struct Staged<B: CompressedAttention> {
    raw: B::Tensor,
    ready: B::Tensor,
}

impl<B: CompressedAttention> Attention<B> {
    pub fn new(loader: &Loader<B>, shape: &Shape, shard: Shard) -> io::Result<Self> {
        let backend = loader.backend;
        let exact = |size| backend.tensor(1, size, Use::Exact);
        let operand = |size| backend.tensor(1, size, Use::Operand);
        let staged = |size| io::Result::Ok(Staged { raw: exact(size)?, ready: operand(size)? });
        let [near, far] = shape.rotations.each_ref().map(|rotation| loader.rotation(rotation));
        let own_heads = shape.query_heads(shard).len() * shape.head_size;
        let rank = shape.output_rank;
        Ok(Self {
            epsilon: shape.epsilon,
            rotaries: [near?, far?],
            projected_shares: Shares::new(shard, |shard| {
                shape.groups(shard).start * rank..shape.groups(shard).end * rank
            }),
            first_column: shard.columns(shape.hidden).start,
            low_rank: staged(shape.query_rank)?,
            queries: staged(own_heads)?,
            latest: staged(shape.head_size)?,
            index_queries: staged(shape.index_heads * shape.index_size)?,
            index_weights: exact(shape.index_heads)?,
            sparse_candidates: exact(4 * shape.head_size)?,
            heavy_candidates: exact(2 * shape.head_size)?,
            key_candidates: exact(4 * shape.index_size)?,
            selection: backend.selection(shape.selected)?,
            attended: operand(own_heads)?,
            projected: operand(shape.output_groups * rank)?,
        })
    }

    /// Computes this rank's columns of `out`.
    pub fn run(
        &mut self,
        backend: &B,
        x: &B::Tensor,
        (layer, reach): (&Weights<B>, Reach),
        batch: &B::Located,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let rotary = &self.rotaries[usize::from(reach != Reach::Nothing)];
        let epsilon = self.epsilon;
        let size = layer.window.size;
        let heads = |x, matrix, (size, norm), out: &mut Staged<B>| {
            let heads = HeadPreparation { size, norm, pairing: Pairing::default() };
            backend.linear(x, matrix, Output::Store(0), &mut out.raw);
            backend.rotate_heads(&out.raw, heads, rotary, batch, &mut out.ready);
        };
        let compress = |own: &Compression<B>, candidates: &mut B::Tensor| {
            backend.linear(x, &own.candidates, Output::Store(0), candidates);
            backend.compress(candidates, &own.compressor, rotary, batch);
            own.compressor.entries
        };

        backend.linear(x, &layer.query_down, Output::Store(0), &mut self.low_rank.raw);
        backend.rms_norm(&self.low_rank.raw, &layer.query_norm, epsilon, &mut self.low_rank.ready);
        heads(&self.low_rank.ready, &layer.query_up, (size, HeadNorm::Plain { epsilon }), &mut self.queries);
        heads(x, &layer.latest, (size, HeadNorm::Weighted { weights: &layer.latest_norm, epsilon }), &mut self.latest);
        let candidates = if reach == Reach::Sparse { &mut self.sparse_candidates } else { &mut self.heavy_candidates };
        let entries = layer.entries.as_ref().map(|own| compress(own, candidates));
        if let Some(indexer) = &layer.indexer {
            let keys = compress(&indexer.keys, &mut self.key_candidates);
            heads(&self.low_rank.ready, &indexer.queries, (keys.size, HeadNorm::None), &mut self.index_queries);
            backend.linear(x, &indexer.weights, Output::Store(0), &mut self.index_weights);
            backend.select_entries(&self.index_queries.ready, &self.index_weights, keys, batch, &mut self.selection);
        }

        let selection = layer.indexer.as_ref().map(|_| &self.selection);
        let context = Context {
            window: Some(Window { latest: &self.latest.ready, ring: layer.window }),
            entries,
            selection,
            sinks: Some(&layer.sinks),
            size,
            value_size: size,
            score_divisor: (size as f32).sqrt(),
            rotation: Some(rotary),
        };
        backend.attend_compressed(&self.queries.ready, context, batch, &mut self.attended);
        let own_start = self.projected_shares.own().start;
        backend.linear(&self.attended, &layer.output_down, Output::Store(own_start), &mut self.projected);
        backend.gather_columns(&mut self.projected, &self.projected_shares.all)?;
        backend.linear(&self.projected, &layer.output_up, Output::Store(self.first_column), out);
        Ok(())
    }
}
