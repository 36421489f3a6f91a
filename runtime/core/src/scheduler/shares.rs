//! Divides a group's running slots and pages among the tenants that want them.
//!
//! A tenant may use all that nobody else wants. What it has beyond its share, by weight, is taken back, by preemption, for one
//! that has less. A tenant's only running sub-request is never taken for that.

use std::collections::BTreeMap;

use super::PoolScheduler;
use super::sub_request::SubRequest;
use crate::{AttemptId, Tenant};

#[derive(Clone, Copy, Debug, Default)]
struct Holding {
    slots: u32,
    pages: u32,
    largest_sub_request: u32,
    weight: u32,
}

impl Holding {
    fn add(&mut self, pages: u32, weight: u32) {
        self.weight = weight;
        self.slots += u32::from(pages > 0);
        self.pages = self.pages.saturating_add(pages);
        self.largest_sub_request = self.largest_sub_request.max(pages);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scarce {
    Slots,
    Pages,
}

pub(super) struct Shares {
    held: BTreeMap<Tenant, Holding>,
    slots: u32,
    pages: u32,
    weights: u32,
}

impl Shares {
    pub fn is_contested(&self) -> bool {
        self.held.len() > 1
    }

    /// A tenant's share of the slots, and of the pages.
    fn of(&self, held: &Holding) -> (u32, u32) {
        let (slots, pages) = self.part(held.weight, self.weights);
        (slots.max(1), pages)
    }

    fn part(&self, weight: u32, weights: u32) -> (u32, u32) {
        let of = |whole: u32| (u64::from(whole) * u64::from(weight) / u64::from(weights.max(1))) as u32;
        (of(self.slots), of(self.pages))
    }

    /// Whether a waiting sub-request is within its tenant's share, and room can be made for it from others' surplus.
    pub fn covers(&self, sub_request: &SubRequest) -> bool {
        let own = self.held[&sub_request.tenant];
        let (slots, pages) = self.of(&own);
        let others = || self.held.iter().filter(|(tenant, _)| **tenant != sub_request.tenant).map(|(_, held)| held);
        let kept_slots = || others().map(|held| held.slots.min(self.of(held).0)).sum::<u32>();
        let kept_pages = || {
            others()
                .map(|held| held.pages.min(self.of(held).1).max(held.largest_sub_request))
                .fold(0, u32::saturating_add)
        };
        self.is_contested()
            && own.slots < slots.min(self.slots.saturating_sub(kept_slots()))
            && own.pages.saturating_add(sub_request.pages_needed())
                <= pages.min(self.pages.saturating_sub(kept_pages()))
    }

    /// Whether sub-requests that are covered may start while this one waits for room. A tenant's first keeps its place,
    /// or a large prompt might never fit.
    pub fn may_be_passed(&self, sub_request: &SubRequest) -> bool {
        self.is_contested() && self.held[&sub_request.tenant].slots > 0
    }

    /// A prefill sub-request keeps its room until a decode group has some for it, and cannot be preempted. So where
    /// other tenants may come, one starts no more of them than fit in its share, as if one more were there already.
    pub fn holds_back(&self, sub_request: &SubRequest) -> bool {
        let own = self.held[&sub_request.tenant];
        let (slots, pages) = self.part(own.weight, self.weights + u32::from(!self.is_contested()));
        let fits = own.slots < slots && own.pages.saturating_add(sub_request.pages_needed()) <= pages;
        sub_request.has_multiple_keys && sub_request.exports() && own.slots > 0 && !fits
    }

    pub fn add(&mut self, sub_request: &SubRequest) {
        self.held
            .entry(sub_request.tenant)
            .or_default()
            .add(sub_request.pages_needed(), sub_request.entitlement.weight);
    }

    /// How much of it a tenant has for its weight, if some of that may be taken back.
    fn surplus(&self, tenant: Tenant, scarce: Scarce) -> Option<u64> {
        let held = self.held[&tenant];
        let (slots, pages) = self.of(&held);
        let (has, share) = if scarce == Scarce::Slots { (held.slots, slots) } else { (held.pages, pages) };
        (has > share && held.slots > 1).then(|| (u64::from(has) << 16) / u64::from(held.weight))
    }
}

impl PoolScheduler {
    /// `queue` may have a sub-request that is not admitted yet.
    pub(super) fn shares<'a>(&'a self, queue: impl Iterator<Item = &'a SubRequest>) -> Shares {
        let mut held = BTreeMap::<Tenant, Holding>::new();
        for sub_request in self.streams.iter().map(|attempt| &self.sub_requests[attempt]).chain(queue) {
            held.entry(sub_request.tenant).or_default().add(sub_request.pages_held(), sub_request.entitlement.weight);
        }
        Shares {
            weights: held.values().map(|own| own.weight).sum(),
            held,
            slots: self.config.max_running,
            pages: self.cache.device_pages,
        }
    }

    /// The last stream of the tenant that is furthest over its share.
    pub(super) fn surplus_stream(&self, shares: &Shares, scarce: Scarce) -> Option<AttemptId> {
        let surplus =
            |attempt: &AttemptId| Some((shares.surplus(self.sub_requests[attempt].tenant, scarce)?, *attempt));
        self.streams.iter().filter_map(surplus).max_by_key(|(has, _)| *has).map(|(_, attempt)| attempt)
    }

    /// Which stream gives way when this one has no page for its next token. Priority ranks only a tenant's own.
    pub(super) fn stream_to_preempt_for(&self, needy: AttemptId) -> Option<AttemptId> {
        let shares = self.shares(self.queued());
        let newest = || {
            let lasts =
                BTreeMap::from_iter(self.streams.iter().map(|attempt| (self.sub_requests[attempt].tenant, *attempt)));
            lasts.into_values().max_by_key(|attempt| self.sub_requests[attempt].arrival)
        };
        // A stream that only waited for a page would keep other tenants waiting behind it.
        let may_be_needy = shares.is_contested() && self.streams.len() > 1;
        self.surplus_stream(&shares, Scarce::Pages).or_else(newest).filter(|victim| *victim != needy || may_be_needy)
    }
}
