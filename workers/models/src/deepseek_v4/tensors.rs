//! The tensors of a checkpoint as DeepSeek publishes it, and what follows from the sizes.

use std::ops::Range;

use bulkhead_ops::{CacheSpec, Encoding};

use super::cache;
use super::shape::{LayerKind, Reach, Shape};
use crate::Shard;
use crate::architecture::{Architecture, AttentionCost, CachePrecision, Kind, Spec};
use crate::mlp::Names;

pub fn shared_expert_names(layer: usize) -> Names {
    mlp_names(&format!("layers.{layer}.ffn.shared_experts"))
}

pub fn expert_names(layer: usize, expert: usize) -> Names {
    mlp_names(&format!("layers.{layer}.ffn.experts.{expert}"))
}

fn mlp_names(stem: &str) -> Names {
    ["w1", "w3", "w2"].map(|part| format!("{stem}.{part}.weight"))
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

    fn compressor_tensors(&self, stem: &str, ratio: usize, size: usize, parts: usize) -> [Spec; 4] {
        let name = |part| format!("{stem}.compressor.{part}");
        let wide = parts * size;
        let [values, gates] = ["wkv.weight", "wgate.weight"]
            .map(|part| Spec::matrix(name(part), [wide, self.hidden], wide, Encoding::Bf16));
        [values, gates, Spec::vector(name("ape"), &[ratio, wide]), Spec::vector(name("norm.weight"), &[size])]
    }

    fn attention_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let &Self { hidden, heads, head_size, query_rank, output_groups, output_rank, index_heads, .. } = self;
        let stem = format!("layers.{layer}.attn");
        let own_heads = self.query_heads(shard).len();
        let vector = |part, size| Spec::vector(format!("{stem}.{part}"), &[size]);
        let matrix = |part, shape, own| Spec::matrix(format!("{stem}.{part}.weight"), shape, own, self.encoding);
        let grouped = [output_groups * output_rank, heads / output_groups * head_size];
        let mut all = vec![
            matrix("wq_a", [query_rank, hidden], query_rank),
            vector("q_norm.weight", query_rank),
            matrix("wq_b", [heads * head_size, query_rank], own_heads * head_size),
            matrix("wkv", [head_size, hidden], head_size),
            vector("kv_norm.weight", head_size),
            vector("attn_sink", heads),
            matrix("wo_a", grouped, self.groups(shard).len() * output_rank),
            matrix("wo_b", [hidden, grouped[0]], shard.columns(hidden).len()),
        ];
        match self.layers[layer].reach {
            Reach::Nothing => {}
            Reach::Heavy => all.extend(self.compressor_tensors(&stem, self.heavy_ratio, head_size, 1)),
            Reach::Sparse => {
                let queries = index_heads * self.index_size;
                let weights = format!("{stem}.indexer.weights_proj.weight");
                all.extend(self.compressor_tensors(&stem, self.sparse_ratio, head_size, 2));
                all.extend(self.compressor_tensors(&format!("{stem}.indexer"), self.sparse_ratio, self.index_size, 2));
                all.push(matrix("indexer.wq_b", [queries, query_rank], queries));
                all.push(Spec::matrix(weights, [index_heads, hidden], index_heads, Encoding::Bf16));
            }
        }
        all
    }

    fn layer_tensors(&self, layer: usize, shard: Shard) -> Vec<Spec> {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let experts = self.experts;
        let mut all = self.attention_tensors(layer, shard);
        for half in ["attn", "ffn"] {
            all.extend(self.connection_tensors(&name(&format!("hc_{half}")), self.gates(), 3));
            all.push(Spec::vector(name(&format!("{half}_norm.weight")), &[self.hidden]));
        }
        all.push(Spec::matrix(name("ffn.gate.weight"), [experts.count, self.hidden], experts.count, Encoding::Bf16));
        all.push(if self.layers[layer].routes_by_token {
            let shape = vec![self.embedding_and_head.vocabulary, experts.chosen];
            Spec { name: name("ffn.gate.tid2eid"), shape, kind: Kind::Indices { below: experts.count } }
        } else {
            Spec::vector(name("ffn.gate.bias"), &[experts.count])
        });
        all.extend(self.shared_expert.tensors(|_| shared_expert_names(layer), self.encoding, shard));
        all.extend(experts.tensors(|expert| expert_names(layer, expert), self.expert_encoding, shard));
        all
    }
}

impl Architecture for Shape {
    fn vocabulary(&self) -> usize {
        self.embedding_and_head.vocabulary
    }

    fn context(&self) -> (u32, u32) {
        (self.context, self.context)
    }

    fn most_ranks(&self) -> (usize, &'static str) {
        (self.output_groups, "groups of heads (o_groups)")
    }

    fn widths(&self) -> Vec<usize> {
        vec![self.head_size, self.index_size, self.hidden, self.query_rank, self.output_rank, self.experts.intermediate]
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

    fn kv_heads(&self, _: Shard) -> Range<usize> {
        0..1
    }

    fn cache(&self, _: Shard, precision: CachePrecision) -> CacheSpec {
        cache::declare(self, precision)
    }

    fn activations(&self) -> usize {
        let residual = (2 * self.streams + 5) * self.hidden + self.gates();
        let heads = (3 * self.heads + 8) * self.head_size + 2 * self.query_rank + self.output_groups * self.output_rank;
        let index = (2 * self.index_heads + 4) * self.index_size + self.index_heads + self.selected;
        residual + heads + index + self.shared_expert.intermediate + self.experts.activations()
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
