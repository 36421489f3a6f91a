//! The tensors of a checkpoint as DeepSeek publishes it, and what follows from the sizes.

use std::ops::Range;

use bulkhead_ops::CacheSpec;

use super::cache;
use super::layers::{Compressor, Reach, Reads, Shortlisting};
use super::shape::{Shape, Version};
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

    /// A compressor's values, and then its gates. V4.1 has none for a lone token, which any gate gives all the weight.
    pub fn candidates(&self, stem: &str, reach: Reach, size: usize) -> Projection {
        let has_gates = reach.ratio > 1 || self.version == Version::V4;
        let width = reach.compressor.map_or(0, Compressor::parts) * size;
        ["wkv", if has_gates { "wgate" } else { "wkv" }]
            .map(|part| Linear::new(format!("{stem}.{part}"), width, self.hidden).unquantized().whole())
            .into_iter()
            .collect()
    }

    /// From an entry to its index key.
    pub fn key_projection(&self, layer: usize) -> Projection {
        Linear::new(format!("layers.{layer}.attn.indexer.wk"), self.index_size, self.head_size).unquantized().whole()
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

    fn compressor_tensors(&self, layer: usize, reach: Reach, compressor: Compressor) -> Vec<Spec> {
        let name = |part: &str| format!("layers.{layer}.attn.{part}");
        let of = |stem: &str, size| {
            let stem = name(stem);
            let mut all = self.candidates(&stem, reach, size).tensors();
            all.push(Spec::vector(format!("{stem}.norm.weight"), &[size]));
            let position_bias = Spec::vector(format!("{stem}.ape"), &[reach.ratio, compressor.parts() * size]);
            all.extend((compressor != Compressor::Keyed).then_some(position_bias));
            all
        };
        let mut all = of("compressor", self.head_size);
        match compressor {
            Compressor::Plain => {}
            Compressor::Overlapping => all.extend(of("indexer.compressor", self.index_size)),
            Compressor::Keyed => {
                all.extend(self.key_projection(layer).tensors());
                all.push(Spec::vector(name("indexer.k_norm.weight"), &[self.index_size]));
            }
        }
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
        let kind = self.layers[layer];
        if let Some((reach, compressor)) = kind.reach.zip(kind.compressor()) {
            all.extend(self.compressor_tensors(layer, reach, compressor));
        }
        if kind.has_indexer() {
            all.extend(self.indexer_projections(layer).iter().flat_map(Projection::tensors));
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
        if let Some((engram, table)) = self.engram.as_ref().zip(self.ngram_table(layer)) {
            all.extend(engram.tensors(table, shard));
        }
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

    /// No layer is parted from one whose entries, selection or shortlist it reads.
    fn stage_edges(&self) -> Vec<usize> {
        let reaches = |layers: Range<usize>| layers.filter_map(|layer| self.layers[layer].reach);
        let may_start = |first: &usize| {
            let later = || reaches(*first..self.layers.len());
            let is_made = reaches(0..*first).any(|reach| reach.reads == Reads::Selected(Shortlisting::Makes));
            // A layer with a compressor makes a selection too, if any later one reads that.
            later().next().is_none_or(|reach| reach.compressor.is_some())
                && !(is_made && later().any(|reach| reach.reads == Reads::Selected(Shortlisting::Uses)))
        };
        (0..=self.layers.len()).filter(may_start).collect()
    }

    fn expert_rows(&self) -> Option<(usize, usize)> {
        Some((self.hidden, self.experts.chosen))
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
        all.extend(self.head.iter().flat_map(|head| head.tensors()));
        if self.version == Version::V4 {
            all.extend(self.connection_tensors("hc_head", self.streams, 1));
        }
        all.extend(self.layers_of(shard).flat_map(|layer| self.layer_tensors(layer, shard)));
        all
    }

    /// The layers that predict further tokens, a copy of a tied head, and what V4.1 has for images.
    fn ignores(&self, tensor: &str) -> bool {
        ["mtp.", "vision.", "aligner.", "image_"].iter().any(|start| tensor.starts_with(start))
            || tensor.ends_with(".gate.bias_vl")
            || tensor == "head.weight"
    }

    fn cache_heads(&self, _: Shard) -> Range<usize> {
        0..1
    }

    fn cache(&self, shard: Shard, precision: CachePrecision) -> CacheSpec {
        cache::declare(self, self.layers_of(shard), precision)
    }

    fn activations(&self) -> usize {
        let residual = (2 * self.streams + 5) * self.hidden + 2 * self.gates();
        let heads = (3 * self.heads + 9) * self.head_size + 2 * self.query_rank + self.output_groups * self.output_rank;
        let index = (2 * self.index_heads + 5) * self.index_size + self.index_heads + self.selected;
        let engram = self.engram.as_ref().map_or(0, |engram| engram.width() + engram.recalled_width());
        let exposed = self.exposed.as_ref().map_or(0, |_| (self.streams + 1) * self.hidden + self.gates());
        let for_drafts = exposed + self.head.map_or(0, |head| head.activations());
        // Each kind of layer has its own two products.
        let products = 3 * (self.query_rank + 5 * self.head_size) + (2 * self.heads * self.head_size + index);
        residual + heads + index + products + self.shortlisted_blocks + engram + for_drafts + self.experts.activations()
    }

    fn attention_cost(&self) -> AttentionCost {
        let [per_entry, per_key] =
            [2 * self.heads * self.head_size, self.index_heads * self.index_size].map(|it| it as f64);
        let mut cost =
            AttentionCost { fixed: per_entry * (self.layers.len() * self.window) as f64, products: 0.0, reads: 0.0 };
        for Reach { ratio, reads, .. } in self.layers.iter().filter_map(|layer| layer.reach) {
            let shortlisted = per_key * (self.shortlisted_blocks * self.block_entries) as f64;
            let (fixed, products, values) = match reads {
                Reads::All => (0.0, per_entry, self.head_size),
                Reads::LastSelected => (per_entry * self.selected as f64, 0.0, 0),
                Reads::Selected(Shortlisting::Uses) => (per_entry * self.selected as f64 + shortlisted, 0.0, 0),
                Reads::Selected(_) => (per_entry * self.selected as f64, per_key, self.index_size),
            };
            cost.fixed += fixed;
            cost.products += products / ratio as f64;
            cost.reads += values as f64 / ratio as f64;
        }
        cost
    }
}
