//! A budget for each card, each NUMA node and each host, worked out before anything is allocated.

mod memories;

use std::fmt;

use anyhow::ensure;
use bulkhead_core::kv::CacheLayout;
use bulkhead_models::Shard;
use indicatif::HumanBytes;
use memories::{Demand, Memory, host_page_bytes};

use crate::plan::{Deployment, Plan};
use bulkhead_config::{Group, HostCache, MIN_KV_TOKENS};

/// On either tier. The page pool's own tables would grow large beyond it.
const MAX_PAGES: u32 = 1 << 26;
const MAX_DEFAULT_PAGES: u32 = 1 << 20;

#[derive(Clone)]
pub struct Budget {
    memories: Vec<Memory>,
    groups: Vec<Group>,
    /// What each group's longest requests could fill of a pool.
    usable_pages: Vec<u32>,
    /// See [`bulkhead_models::ModelConfig::sizing_layout`].
    sizing: Vec<CacheLayout>,
    /// One page of each group on the host, over all its ranks.
    page_bytes: Vec<u64>,
    /// The size of each of a group's pools.
    pages: Vec<u32>,
}

/// Sizes the caches of the groups from `first_new` on, in what the earlier ones leave. Those of the default size
/// shrink if that is too little.
pub fn size_pools(plan: &mut Plan, first_new: usize) -> anyhow::Result<()> {
    for index in first_new..plan.groups.len() {
        let group = &plan.groups[index];
        let layout = plan.model_of(group).shape.sizing_layout(group.parallelism);
        plan.groups[index].pages = layout.pool_for(group.config.kv_tokens.unwrap_or(MIN_KV_TOKENS));
        plan.groups[index].host_pages = 0;
    }
    let start = Budget::of(plan);
    let mut budget = start.with_default_pools_sized(first_new, &[]);
    let has_newcomer = |memory: &Memory| memory.demands.iter().any(|it| it.group >= first_new && it.page_bytes > 0);
    let fair = start.with_default_pools_sized(first_new, &start.pools_in(|it| has_newcomer(it) || !budget.fits(it)));
    // To shrink a pool pauses its streams and empties its cache, so it is done only for a real gain.
    let is_cramped = |(index, group): (usize, &Deployment)| {
        let longest = |pages| start.sizing[index].longest(pages).min(plan.model_of(group).context());
        let [own, fair] = [&budget, &fair].map(|it| it.pages[index]);
        own < fair / 4 || longest(own) < longest(fair)
    };
    if budget.check().is_err() || plan.groups.iter().enumerate().skip(first_new).any(is_cramped) {
        budget = fair;
    }
    budget.check()?;
    plan.groups.iter_mut().zip(&budget.pages).for_each(|(group, pages)| group.pages = *pages);
    for (index, group) in plan.groups.iter_mut().enumerate().skip(first_new) {
        let Group { name, host_cache, .. } = &group.config;
        let host_pages = budget.host_pages(index);
        ensure!(
            *host_cache == HostCache::None || (1..=MAX_PAGES.into()).contains(&host_pages),
            "the host cache of {name} must hold from 1 to {MAX_PAGES} pages of {} tokens",
            budget.sizing[index].page_tokens
        );
        group.host_pages = host_pages as u32;
    }
    Ok(())
}

/// Makes a plan fit, by the pools of the default size that lie in a memory which is too full.
pub fn shrink_pools(plan: &mut Plan) -> anyhow::Result<()> {
    let budget = Budget::of(plan);
    let budget = budget.with_default_pools_sized(plan.groups.len(), &budget.pools_in(|memory| !budget.fits(memory)));
    budget.check()?;
    plan.groups.iter_mut().zip(budget.pages).for_each(|(group, pages)| group.pages = pages);
    Ok(())
}

impl Budget {
    pub fn of(plan: &Plan) -> Self {
        let shape = |group: &Deployment| &plan.model_of(group).shape;
        let page_bytes =
            |group: &Deployment| Shard::all(group.parallelism).map(|it| host_page_bytes(group, it, shape(group))).sum();
        let usable = |group @ Deployment { config, parallelism, .. }: &Deployment| {
            let longest = shape(group).layout(*parallelism).pool_for(plan.model_of(group).context());
            longest.saturating_mul(config.running_in_a_pool(*parallelism))
        };
        // A host cache that has its size keeps it, whatever becomes of the pool.
        let settled = |group: &Deployment| match u64::from(group.host_pages) {
            0 => group.config.clone(),
            pages => Group { host_cache: HostCache::Bytes(pages * page_bytes(group)), ..group.config.clone() },
        };
        Self {
            memories: plan.present_agents().iter().flat_map(|it| memories::of_node(plan, it)).collect(),
            groups: plan.groups.iter().map(settled).collect(),
            usable_pages: plan.groups.iter().map(usable).collect(),
            sizing: plan.groups.iter().map(|group| shape(group).sizing_layout(group.parallelism)).collect(),
            page_bytes: plan.groups.iter().map(page_bytes).collect(),
            pages: plan.groups.iter().map(|group| group.pages).collect(),
        }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        for memory in &self.memories {
            ensure!(
                self.fits(memory),
                "there is too little memory on {}; {}\n{self}",
                memory.name,
                self.remedy(memory)
            );
        }
        Ok(())
    }

    fn fits(&self, memory: &Memory) -> bool {
        self.total(memory) <= memory.available
    }

    /// The groups that have a pool of the default size in any of these.
    fn pools_in(&self, is_chosen: impl Fn(&Memory) -> bool) -> Vec<usize> {
        let demands = self.memories.iter().filter(|memory| is_chosen(memory)).flat_map(|memory| &memory.demands);
        demands.filter(|it| it.page_bytes > 0 && self.groups[it.group].kv_tokens.is_none()).map(|it| it.group).collect()
    }

    fn host_pages(&self, group: usize) -> u64 {
        match self.groups[group].host_cache {
            HostCache::None => 0,
            HostCache::Ratio(ratio) => (ratio * f64::from(self.pages[group])) as u64,
            HostCache::Bytes(bytes) => bytes / self.page_bytes[group],
        }
    }

    /// Pools with no stated size share what is left wherever they lie. A card's never shrinks for its host cache.
    /// Of the groups before `first_new`, only those in `shrinking` take part, and they never grow.
    fn with_default_pools_sized(&self, first_new: usize, shrinking: &[usize]) -> Self {
        let mut sized = self.clone();
        let mut most: Vec<_> = self.usable_pages.iter().map(|pages| MAX_DEFAULT_PAGES.min(*pages)).collect();
        for &group in shrinking.iter().filter(|group| **group < first_new) {
            most[group] = self.pages[group];
            sized.pages[group] = self.sizing[group].pool_for(MIN_KV_TOKENS);
        }
        let is_default =
            |group: usize| (group >= first_new || shrinking.contains(&group)) && self.groups[group].kv_tokens.is_none();
        for memory in &self.memories {
            let pools = || memory.demands.iter().filter(|demand| demand.page_bytes > 0 && is_default(demand.group));
            let bytes_per_page = |demand: &Demand| match self.groups[demand.group].host_cache {
                HostCache::Ratio(ratio) => demand.page_bytes as f64 + ratio * demand.host_page_bytes as f64,
                HostCache::None | HostCache::Bytes(_) => demand.page_bytes as f64,
            };
            let spare = memory.available.saturating_sub(sized.total(memory)) as f64 * memory.pools_share;
            let extra = (spare / pools().map(bytes_per_page).sum::<f64>()) as u32;
            for &Demand { group, .. } in pools() {
                most[group] = most[group].min(sized.pages[group].saturating_add(extra));
            }
        }
        for group in (0..most.len()).filter(|group| is_default(*group)) {
            sized.pages[group] = sized.pages[group].max(most[group]);
        }
        sized
    }

    fn pool_bytes(&self, demand: &Demand) -> u64 {
        u64::from(self.pages[demand.group]) * demand.page_bytes
    }

    fn host_cache_bytes(&self, demand: &Demand) -> u64 {
        self.host_pages(demand.group) * demand.host_page_bytes
    }

    fn total(&self, memory: &Memory) -> u64 {
        let bytes = |it: &Demand| it.weights + it.workspace + self.pool_bytes(it) + self.host_cache_bytes(it);
        memory.overhead + memory.demands.iter().map(bytes).sum::<u64>()
    }

    /// The one size to which the largest host caches would all have to shrink, for every memory to have room.
    fn host_cache_remedy(&self) -> Option<String> {
        const TENTH_GIB: f64 = (1 << 30) as f64 / 10.0;
        let is_over = |group: &usize, bytes: u64| self.host_pages(*group) * self.page_bytes[*group] > bytes;
        let fits = |bytes: u64| {
            let mut capped = self.clone();
            (0..self.groups.len())
                .filter(|it| is_over(it, bytes))
                .for_each(|it| capped.groups[it].host_cache = HostCache::Bytes(bytes));
            let has_room = |memory: &Memory| capped.fits(memory);
            self.memories.iter().filter(|memory| memory.demands.iter().any(|it| it.host_page_bytes > 0)).all(has_room)
        };
        let bytes = fits(0).then(|| {
            (0..52).rev().fold(0, |bytes, bit| if fits(bytes | 1 << bit) { bytes | 1 << bit } else { bytes })
        })?;
        // Rounded down, so that they can be pasted.
        let size = format!("hicache_size = \"{}GiB\"", (bytes as f64 / TENTH_GIB).floor() / 10.0);
        let name = |group: &usize| &*self.groups[*group].name;
        Some(match &Vec::from_iter((0..self.groups.len()).filter(|group| is_over(group, bytes)))[..] {
            [only] => {
                let ratio =
                    ((bytes / self.page_bytes[*only]) as f64 / f64::from(self.pages[*only]) * 100.0).floor() / 100.0;
                format!("the most that {} can have is {size} (hicache_ratio = {ratio})", name(only))
            }
            several => format!(
                "the most that {} can each have is {size}",
                Vec::from_iter(several.iter().map(name)).join(" and ")
            ),
        })
    }

    /// The size to which the largest cache here would have to shrink.
    fn remedy(&self, memory: &Memory) -> String {
        let excess = self.total(memory) - memory.available;
        let largest =
            memory.demands.iter().max_by_key(|demand| self.pool_bytes(demand).max(self.host_cache_bytes(demand)));
        let advice = largest.and_then(|demand| {
            let name = &self.groups[demand.group].name;
            if self.host_cache_bytes(demand) > self.pool_bytes(demand) {
                return self.host_cache_remedy();
            }
            let pages = self.pool_bytes(demand).checked_sub(excess)?.checked_div(demand.page_bytes)?;
            let tokens =
                Some(self.sizing[demand.group].longest(pages as u32)).filter(|tokens| *tokens >= MIN_KV_TOKENS)?;
            Some(format!("the most kv_tokens that {name} can have is {tokens}"))
        });
        advice.unwrap_or_else(|| {
            let remedy = match &memory.demands[..] {
                [only] => format!("divide {} among more cards or nodes with tp or pp", self.groups[only.group].name),
                _ => "use fewer groups or smaller caches".into(),
            };
            remedy + ", or use a smaller model"
        })
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lines = Vec::new();
        for memory in &self.memories {
            let total = HumanBytes(self.total(memory));
            let available = HumanBytes(memory.available);
            lines.push(format!("  on {}: {total}, of {available} available", memory.name));
            for demand in &memory.demands {
                let tokens = |pages: u64| pages * u64::from(self.sizing[demand.group].page_tokens);
                let parts = [
                    (demand.weights, "of weights".into()),
                    (demand.workspace, "to work in".into()),
                    (
                        self.pool_bytes(demand),
                        format!("of KV cache ({} tokens)", self.sizing[demand.group].longest(self.pages[demand.group])),
                    ),
                    (
                        self.host_cache_bytes(demand),
                        format!("of host cache ({} tokens)", tokens(self.host_pages(demand.group))),
                    ),
                ];
                let parts = parts
                    .iter()
                    .filter(|(bytes, _)| *bytes > 0)
                    .map(|(bytes, what)| format!("{} {what}", HumanBytes(*bytes)));
                lines.push(format!("    {}: {}", self.groups[demand.group].name, Vec::from_iter(parts).join(" + ")));
            }
            lines.extend(
                (memory.overhead > 0).then(|| format!("    router and supervisor: {}", HumanBytes(memory.overhead))),
            );
        }
        f.write_str(&lines.join("\n"))
    }
}

#[cfg(test)]
mod tests;
