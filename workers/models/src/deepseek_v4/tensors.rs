//! The tensors of a checkpoint as DeepSeek publishes it, and what follows from the sizes.

use std::ops::Range;

use bulkhead_ops::CacheSpec;

use super::cache;
use super::shape::{LayerKind, Reach, Shape};
use crate::Shard;
use crate::architecture::{Architecture, AttentionCost, CachePrecision, Spec};
use crate::linear::{Linear, Projection};

/// One rank's part of a layer's attention.
pub struct AttentionProjections {
    pub query_down: Projection,
    pub query_up: Projection,
    pub latest: Projection,
    pub output_down: Projection,
    pub output_up: Projection,
}

impl Shape {
    pub fn query_heads(&self, shard: Shard) -> Range<usize> {
        let groups = self.groups(shard);
        let each = self.heads / self.output_groups;
        groups.start * each..groups.end * each
    }

    /// A rank has whole groups of heads, so that it can project their results alone.
    pub fn groups(&self, shard: Shard) -> Range<usize> {
        shard.share(self.output_groups)
    }

    fn connection_tensors(&self, stem: &str, gates: usize, kinds: usize) -> [Spec; 3] {
        let shapes: [(_, &[usize]); 3] =
            [("fn", &[gates, self.streams * self.hidden]), ("base", &[gates]), ("scale", &[kinds])];
        shapes.map(|(part, shape)| Spec::vector(format!("{stem}_{part}"), shape))
    }

    /// A compressor's values, and then its gates.
    pub fn candidates(&self, stem: &str, width: usize) -> Projection {
        ["wkv", "wgate"]
            .map(|part| Linear::new(format!("{stem}.{part}"), width, self.hidden).unquantized().whole())
            .into_iter()
            .collect()
    }

    /// Its queries, and its heads' weights.
    pub fn indexer_projections(&self, layer: usize) -> [Projection; 2] {
        let name = |part| format!("layers.{layer}.attn.indexer.{part}");
        [
            Linear::new(name("wq_b"), self.index_heads * self.index_size, self.query_rank).whole(),
            Linear::new(name("weights_proj"), self.index_heads, self.hidden).unquantized().whole(),
        ]
    }

    pub fn attention_projections(&self, layer: usize, shard: Shard) -> AttentionProjections {
        let &Self { hidden, heads, head_size, query_rank, output_groups, output_rank, .. } = self;
        let linear = |part, outputs, inputs| Linear::new(format!("layers.{layer}.attn.{part}"), outputs, inputs);
        let rows = |own: Range<usize>, each: usize| own.start * each..own.end * each;
        let grouped = output_groups * output_rank;
        AttentionProjections {
            query_down: linear("wq_a", query_rank, hidden).whole(),
            query_up: linear("wq_b", heads * head_size, query_rank).rows(rows(self.query_heads(shard), head_size)),
            latest: linear("wkv", head_size, hidden).whole(),
            output_down: linear("wo_a", grouped, heads / output_groups * head_size)
                .rows(rows(self.groups(shard), output_rank)),
            output_up: linear("wo_b", hidden, grouped).share(shard),
        }
    }

    fn compressor_tensors(&self, stem: &str, ratio: usize, size: usize, parts: usize) -> Vec<Spec> {
        let stem = format!("{stem}.compressor");
        let mut all = self.candidates(&stem, parts * size).tensors();
        all.push(Spec::vector(format!("{stem}.ape"), &[ratio, parts * size]));
        all.push(Spec::vector(format!("{stem}.norm.weight"), &[size]));
        all
    }

    fn attention_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let stem = format!("layers.{layer}.attn");
        let AttentionProjections { query_down, query_up, latest, output_down, output_up } =
            self.attention_projections(layer, shard);
        let mut all =
            Vec::from_iter([query_down, query_up, latest, output_down, output_up].iter().flat_map(Projection::tensors));
        let vectors =
            [("q_norm.weight", self.query_rank), ("kv_norm.weight", self.head_size), ("attn_sink", self.heads)];
        all.extend(vectors.map(|(part, size)| Spec::vector(format!("{stem}.{part}"), &[size])));
        match self.layers[layer].reach {
            Reach::Nothing => {}
            Reach::Heavy => all.extend(self.compressor_tensors(&stem, self.heavy_ratio, self.head_size, 1)),
            Reach::Sparse => {
                all.extend(self.compressor_tensors(&stem, self.sparse_ratio, self.head_size, 2));
                all.extend(self.compressor_tensors(&format!("{stem}.indexer"), self.sparse_ratio, self.index_size, 2));
                all.extend(self.indexer_projections(layer).iter().flat_map(Projection::tensors));
            }
        }
        all
    }

    fn layer_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let mut all = self.attention_tensors(layer, shard);
        for half in ["attn", "ffn"] {
            all.extend(self.connection_tensors(&name(&format!("hc_{half}")), self.gates(), 3));
            all.push(Spec::vector(name(&format!("{half}_norm.weight")), &[self.hidden]));
        }
        all.extend(self.experts_of(layer).tensors(&name("ffn"), shard));
        all
    }
}

impl Architecture for Shape {
    fn vocabulary(&self) -> usize {
        self.embedding_and_head.vocabulary
    }

    fn context(&self) -> u32 {
        self.context
    }

    fn most_ranks(&self) -> (usize, &'static str) {
        (self.output_groups, "groups of heads (o_groups)")
    }

    fn widths(&self) -> Vec<usize> {
        vec![
            self.head_size,
            self.index_size,
            self.hidden,
            self.query_rank,
            self.output_rank,
            self.experts.expert.intermediate,
        ]
    }

    fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let mut all = self.embedding_and_head.tensors(shard);
        all.extend(self.connection_tensors("hc_head", self.streams, 1));
        all.extend((0..self.layers.len()).flat_map(|layer| self.layer_tensors(layer, shard)));
        all
    }

    /// The layers that predict further tokens, and a copy of a tied head.
    fn ignores(&self, tensor: &str) -> bool {
        tensor.starts_with("mtp.") || tensor == "head.weight"
    }

    fn cache_heads(&self, _: Shard) -> Range<usize> {
        0..1
    }

    fn cache(&self, _: Shard, precision: CachePrecision) -> CacheSpec {
        cache::declare(self, precision)
    }

    fn activations(&self) -> usize {
        let residual = (2 * self.streams + 5) * self.hidden + self.gates();
        let heads = (3 * self.heads + 8) * self.head_size + 2 * self.query_rank + self.output_groups * self.output_rank;
        let index = (2 * self.index_heads + 4) * self.index_size + self.index_heads + self.selected;
        residual + heads + index + self.experts.activations()
    }

    fn attention_cost(&self) -> AttentionCost {
        let [per_entry, per_key] =
            [2 * self.heads * self.head_size, self.index_heads * self.index_size].map(|it| it as f64);
        let count = |reach| self.layers.iter().filter(|LayerKind { reach: own, .. }| *own == reach).count() as f64;
        let keys = count(Reach::Sparse) / self.sparse_ratio as f64;
        let entries = count(Reach::Heavy) / self.heavy_ratio as f64;
        AttentionCost {
            fixed: per_entry * ((self.layers.len() * self.window) as f64 + count(Reach::Sparse) * self.selected as f64),
            products: keys * per_key + entries * per_entry,
            reads: keys * self.index_size as f64 + entries * self.head_size as f64,
        }
    }
}
