//! How a model and its cache lie on a group's ranks.

use std::ops::Range;

use anyhow::{bail, ensure};
use bulkhead_core::kv::CacheLayout;
use bulkhead_core::{Parallelism, Split};
use bulkhead_ops::{CacheShape, SUBPAGE_TOKENS};

use super::ModelConfig;
use crate::Shard;

impl ModelConfig {
    pub fn has_experts(&self) -> bool {
        self.architecture().expert_rows().is_some()
    }

    /// A refusal names a layout that would work.
    pub fn check_parallelism(&self, Parallelism { tp, pp, split }: Parallelism) -> anyhow::Result<()> {
        let (most_tp, what) = self.architecture().most_ranks();
        let most_pp = self.architecture().stage_edges().len() - 1;
        ensure!(
            split == Split::Tensors || self.has_experts(),
            "expert_parallel and data_parallel_attention are for a model with experts, and this one has none; leave them out"
        );
        ensure!(
            pp <= most_pp,
            "pp = {pp} is more than the {most_pp} stages that the model can be cut into; pp = {most_pp} would work"
        );
        if tp <= most_tp || split == Split::Requests {
            return Ok(());
        }
        let ranks = tp * pp;
        let fits = |pp: &usize| ranks.is_multiple_of(*pp) && ranks / pp <= most_tp;
        let advice = match (1..=most_pp).find(fits) {
            _ if self.has_experts() => "data_parallel_attention = true".into(),
            Some(pp) => format!("tp = {} with pp = {pp}", ranks / pp),
            None => format!("tp = {most_tp}"),
        };
        bail!("tp = {tp} is more than the model's {most_tp} {what}; {advice} would work")
    }

    pub fn layers_of(&self, shard: Shard) -> Range<usize> {
        self.architecture().layers_of(shard)
    }

    pub fn cache_heads(&self, shard: Shard) -> Range<u32> {
        let heads = self.architecture().cache_heads(shard);
        heads.start as u32..heads.end as u32
    }

    /// Its stage's part of each head's share of a page, with the stages' parts laid end to end.
    pub fn cache_bytes(&self, shard: Shard) -> Range<u32> {
        let sizes = Vec::from_iter(self.stage_caches(shard.parallelism).map(|shape| shape.head_bytes as u32));
        let start = sizes[..shard.stage()].iter().sum();
        start..start + sizes[shard.stage()]
    }

    pub fn cache_shape(&self, shard: Shard) -> CacheShape {
        let own = self.architecture().cache(shard, self.precision).map().shape;
        let state_pages = self.stage_caches(shard.parallelism).map(|shape| shape.state_pages).max();
        CacheShape { state_pages: state_pages.unwrap_or(0), ..own }
    }

    fn stage_caches(&self, parallelism: Parallelism) -> impl Iterator<Item = CacheShape> {
        let firsts = Shard::all(parallelism).step_by(parallelism.tp);
        firsts.map(|shard| self.architecture().cache(shard, self.precision).map().shape)
    }

    pub fn layout(&self, parallelism: Parallelism) -> CacheLayout {
        let CacheShape { page_tokens, state_pages, .. } = self.cache_shape(Shard { rank: 0, parallelism });
        CacheLayout { page_tokens: page_tokens as u32, state_pages: state_pages as u32 }
    }

    /// What `kv_tokens` is counted in. Where no layer keeps every token, a page counts for the tokens that it could
    /// hold, and not for the more that it stands for.
    pub fn sizing_layout(&self, parallelism: Parallelism) -> CacheLayout {
        let layout = self.layout(parallelism);
        let is_all_state = self.architecture().cache(Shard::ALONE, self.precision).is_all_state();
        CacheLayout { page_tokens: if is_all_state { SUBPAGE_TOKENS as u32 } else { layout.page_tokens }, ..layout }
    }

    /// What a rank with whole experts sends and receives in, for each token of its group's step.
    pub fn exchange_bytes_per_token(&self) -> u64 {
        self.architecture().expert_rows().map_or(0, |(width, chosen)| 2 * (4 * chosen + 2) * width) as u64
    }
}
