//! The first half of a layer: attention over a window, and over entries. Only the queries are divided among ranks.

use std::io;

use bulkhead_ops::{
    Aborted, CompressedAttention, Context, DraftHeads, HeadNorm, HeadPreparation, Output, Pairing, Ring, Rotation, Use,
    Window,
};

use super::cache::LayerCache;
use super::entries::{self, Inputs, Selector};
use super::products::Products;
use super::shape::{Shape, Version};
use crate::Shard;
use crate::shard::Shares;
use crate::weights::Loader;

pub struct Weights<B: CompressedAttention> {
    products: Products<B>,
    query_norm: B::Vector,
    latest_norm: B::Vector,
    sinks: B::Vector,
    window: Ring,
    entries: Option<entries::Weights<B>>,
    output_down: B::Matrix,
    output_up: B::Matrix,
}

impl<B: CompressedAttention> Weights<B> {
    pub fn load(shape: &Shape, layer: usize, cache: &LayerCache, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let name = |part: &str| format!("layers.{layer}.attn.{part}");
        let own = shape.attention_projections(layer, shard);
        let entries = |reach| entries::Weights::load(shape, layer, reach, cache, loader);
        Ok(Self {
            products: Products::load(shape, layer, loader, shard)?,
            query_norm: loader.whole_vector(&name("q_norm.weight"))?,
            latest_norm: loader.whole_vector(&name("kv_norm.weight"))?,
            sinks: loader.vector(&name("attn_sink"), shape.query_heads(shard))?,
            window: cache.window,
            entries: shape.layers[layer].reach.map(entries).transpose()?,
            output_down: loader.matrix(&own.output_down)?,
            output_up: loader.matrix(&own.output_up)?,
        })
    }
}

/// What every layer's attention works in.
pub struct Attention<B: CompressedAttention> {
    window_tokens: usize,
    of_context: B::Tensor,
    epsilon: f32,
    normalises_queries: bool,
    rotaries: [Rotation<B::Vector>; 2],
    projected_shares: Shares,
    hidden: Shares,
    low_rank: Staged<B>,
    queries: Staged<B>,
    latest: Staged<B>,
    selector: Selector<B>,
    attended: B::Tensor,
    projected: B::Tensor,
}

/// A view of a product, and what a norm or a rotation makes of it.
struct Staged<B: CompressedAttention> {
    raw: B::Tensor,
    ready: B::Tensor,
}

impl<B: CompressedAttention + DraftHeads> Attention<B> {
    pub fn new(loader: &Loader<B>, shape: &Shape, shard: Shard) -> io::Result<Self> {
        let backend = loader.backend;
        let exact = |size| backend.tensor(1, size, Use::Exact);
        let operand = |size| backend.tensor(1, size, Use::Operand);
        let staged = |size| io::Result::Ok(Staged { raw: exact(size)?, ready: operand(size)? });
        let [near, far] = shape.rotations.each_ref().map(|rotation| loader.rotation(rotation));
        let own_heads = shape.query_heads(shard).len() * shape.head_size;
        let rank = shape.output_rank;
        Ok(Self {
            window_tokens: shape.window,
            of_context: exact(shape.query_rank + shape.head_size)?,
            epsilon: shape.epsilon,
            normalises_queries: shape.version == Version::V4,
            rotaries: [near?, far?],
            projected_shares: Shares::new(shard, |shard| {
                shape.groups(shard).start * rank..shape.groups(shard).end * rank
            }),
            hidden: Shares::even(shard, shape.hidden),
            low_rank: staged(shape.query_rank)?,
            queries: staged(own_heads)?,
            latest: staged(shape.head_size)?,
            selector: Selector::new(backend, shape)?,
            attended: operand(own_heads)?,
            projected: operand(shape.output_groups * rank)?,
        })
    }

    /// Computes all of `out`. With a `context`, only draft tokens' rows come from `x`, and each sees all.
    pub fn run(
        &mut self,
        backend: &B,
        (x, context): (&B::Tensor, Option<&B::Tensor>),
        layer: &Weights<B>,
        (step, batch): (&B::Step, &B::Located),
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let rotary = &self.rotaries[usize::from(layer.entries.is_some())];
        let epsilon = self.epsilon;
        let size = layer.window.size;
        let rotate = |norm, own: &mut Staged<B>| {
            let heads = HeadPreparation { size, norm, pairing: Pairing::default() };
            backend.rotate_heads(&own.raw, heads, rotary, batch, &mut own.ready);
        };

        let products = &layer.products;
        products.of_input.run(backend, x);
        if let Some(context) = context {
            products.of_input.run_on_context(backend, context, step, &mut self.of_context);
        }
        products.of_input.view(backend, &products.low_rank_queries, &mut self.low_rank.raw);
        backend.rms_norm(&self.low_rank.raw, &layer.query_norm, epsilon, &mut self.low_rank.ready);
        products.of_low_rank.run(backend, &self.low_rank.ready);
        products.of_low_rank.view(backend, &products.queries, &mut self.queries.raw);
        products.of_input.view(backend, &products.latest, &mut self.latest.raw);
        let inputs = &Inputs { products, rotary, batch };
        backend.side_by_side(x, || {
            rotate(
                if self.normalises_queries { HeadNorm::Plain { epsilon } } else { HeadNorm::None },
                &mut self.queries,
            );
            rotate(HeadNorm::Weighted { weights: &layer.latest_norm, epsilon }, &mut self.latest);
            layer.entries.iter().for_each(|own| self.selector.prepare(backend, own, inputs));
        });
        let (entries, selection) = layer.entries.as_ref().map(|own| self.selector.select(backend, own, inputs)).unzip();

        let context = Context {
            window: Some(Window {
                latest: &self.latest.ready,
                ring: layer.window,
                tokens: self.window_tokens,
                sees_whole_drafts: context.is_some(),
            }),
            entries,
            selection: selection.flatten(),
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
        backend.linear(&self.projected, &layer.output_up, Output::Store(self.hidden.own().start), out);
        backend.gather_columns(out, &self.hidden.all)
    }
}
