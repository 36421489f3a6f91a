//! Gives waiting sub-requests their pages, and finds out how much of each need not be computed.

use super::plan::chunk_seconds;
use super::shares::{Scarce, Shares};
use super::sub_request::{QueueTerms, Resident, Stage, SubRequest};
use super::{Effect, PoolScheduler};
use crate::kv::{Instruction, Pages, Swap};
use crate::protocol::SubRequestRole;
use crate::{AttemptId, Time};

/// Beyond two for each stream, this many pages are kept ready to be evicted with no loss.
const WRITTEN_BACK_AHEAD: u32 = 4;

impl PoolScheduler {
    /// Starts waiting sub-requests in order. One that does not fit stops those behind it, or it might never fit. Only
    /// those that are within their tenant's share go on past it.
    pub(super) fn give_pages_to_queue(&mut self, now: Time) {
        let is_waiting = |sub_request: &SubRequest| {
            matches!(sub_request.stage, Stage::Waiting { .. }) && !sub_request.is_paused() && !sub_request.lacks_mask()
        };
        let waiting: Vec<_> =
            self.queue.iter().copied().filter(|attempt| is_waiting(&self.sub_requests[attempt])).collect();
        let was_short_since = self.short_of_pages_since.take();
        if waiting.is_empty() {
            return self.claimant = None;
        }
        let mut running = self.snapshot().running;
        let mut shares = self.shares(self.queued());
        self.claimant.take_if(|claimant| !waiting.contains(claimant) || !shares.covers(&self.sub_requests[claimant]));
        let mut is_due = true;
        let mut is_blocked = false;
        'waiting: for attempt in waiting {
            let is_covered = shares.covers(&self.sub_requests[&attempt]);
            is_blocked |= shares.holds_back(&self.sub_requests[&attempt]);
            if !is_covered && (is_blocked || self.claimant.is_some()) {
                continue;
            }
            // Only the next sub-requests to be computed take pages. An import takes them as soon as it is offered.
            let import = matches!(self.sub_requests[&attempt].stage, Stage::Waiting { import: true });
            is_due = is_due && (import || self.is_due_to_start(attempt));
            if !(import || is_due) {
                continue;
            }
            let needed = self.sub_requests[&attempt].pages_needed();
            let found = loop {
                let found = self.page_pool.find(self.sub_requests[&attempt].reusable(), import);
                // A page is left for each stream, so that starting a sub-request does not at once preempt another. So
                // is room for a state checkpoint, whether it starts from one or is to leave one.
                let spare = self.streams.len() as u32 + self.cache.layout.state_pages;
                let fits = needed + spare - found.held <= self.page_pool.usage().available;
                if fits && running < self.config.max_running {
                    break found;
                }
                let scarce = if fits { Scarce::Slots } else { Scarce::Pages };
                if !(self.preempt_held_stream() || is_covered && self.reclaim_for(attempt, &shares, scarce)) {
                    if !fits {
                        self.short_of_pages_since = Some(was_short_since.unwrap_or(now));
                    }
                    if is_covered || !shares.may_be_passed(&self.sub_requests[&attempt]) {
                        return;
                    }
                    is_blocked = true;
                    continue 'waiting;
                }
                running -= 1;
                shares = self.shares(self.queued());
            };
            if self.is_being_computed_ahead(attempt, found.pages, import) {
                is_due &= import;
                continue;
            }
            self.copy(
                None,
                self.page_pool.write_back(needed + found.origin - found.on_device + self.pages_for_checkpoints()),
            );
            if self.page_pool.is_writing_back() {
                return;
            }
            self.sub_request_mut(attempt).forks.insert(found.matched);
            match self.page_pool.admission_mode(self.sub_requests[&attempt].reusable(), import, needed) {
                (pages, hits, None) => self.fetch_or_begin(attempt, pages, hits, import, now),
                (pages, hits, load) => {
                    self.sub_request_mut(attempt).stage = Stage::Loading { pages, hits, import };
                    self.copy(Some(attempt), load);
                }
            }
            running += 1;
            shares.add(&self.sub_requests[&attempt]);
            self.claimant.take_if(|claimant| *claimant == attempt);
        }
    }

    /// Returns whether a stream has been preempted. If that must wait for a step to end, none is sent behind that one.
    fn reclaim_for(&mut self, attempt: AttemptId, shares: &Shares, scarce: Scarce) -> bool {
        let victim = self.surplus_stream(shares, scarce);
        self.claimant = victim.map(|_| attempt);
        victim.filter(|_| self.may_preempt()).map(|victim| self.preempt(victim)).is_some()
    }

    /// The sub-request's first `hits` pages are ready to be read.
    pub(super) fn begin(&mut self, attempt: AttemptId, pages: Pages, hits: u32, import: bool, now: Time) {
        let sub_request = self.sub_requests.get_mut(&attempt).expect("only sub-requests that exist are started");
        let computed = hits * sub_request.layout.page_tokens;
        sub_request.stored = hits;
        let page_tokens = sub_request.layout.page_tokens;
        let mut tell_kv = |instruction| self.effects.push(Effect::ToKv(instruction));
        if import {
            // The last token is computed here, and may be the first of a page that is not handed over.
            let handed = pages.share(hits..sub_request.handed().div_ceil(page_tokens), pages.origin());
            tell_kv(Instruction::Import { attempt, held_pages: hits, pages: handed });
            return sub_request.stage = Stage::Importing(pages);
        }
        let is_done = computed == sub_request.goal();
        if let SubRequestRole::Prefill { to } = sub_request.role {
            // With nothing to compute, no step will fill its state.
            let state = if is_done { pages.origin() } else { pages.state() };
            let handed = pages.share(0..pages.ids().len() as u32, state);
            tell_kv(Instruction::Export { attempt, to, cached_pages: hits, pages: handed });
            if is_done {
                tell_kv(Instruction::Computed { attempt, pages: pages.count() });
            }
        }
        if !sub_request.has_output {
            self.stats.started_tokens += u64::from(sub_request.generation.length());
            self.stats.hit_tokens += u64::from(computed);
        }
        sub_request.cached_tokens = computed;
        let slice_is_over = matches!(sub_request.queue_terms, QueueTerms::Slice { end, .. } if end <= computed);
        self.make_resident(attempt, pages, computed).computed_at = is_done.then_some(now);
        if slice_is_over {
            self.queue_next_slice(attempt, now);
        }
    }

    /// Makes a sub-request resident. The pages and the state checkpoint that it starts from are kept for others,
    /// wherever they came from.
    pub(super) fn make_resident(&mut self, attempt: AttemptId, mut pages: Pages, computed: u32) -> &mut Resident {
        let sub_request = self.sub_request_mut(attempt);
        let origin = pages.origin().to_vec();
        let prefix = sub_request.generation.prefix(computed);
        let mut stores = vec![pages.publish(prefix)];
        if !origin.is_empty() {
            sub_request.forks.insert(computed / sub_request.layout.page_tokens);
            stores.push(pages.publish_checkpoint(&origin, |_| true));
        }
        stores.into_iter().for_each(|store| self.copy(None, store));
        let sub_request = self.sub_request_mut(attempt);
        sub_request.stage = Stage::Resident(Resident::new(pages, computed));
        sub_request.resident_mut().expect("it has just become one")
    }

    /// How many of a new sub-request's tokens will have been computed by its turn, in the cache or by those in the
    /// queue.
    pub(super) fn expected_hit(&self, sub_request: &SubRequest) -> u32 {
        let cached = self.cached_pages(sub_request);
        let page_tokens = sub_request.layout.page_tokens;
        let is_promised = |other: &&SubRequest| !matches!(other.queue_terms, QueueTerms::Slice { .. });
        // It is too late to leave a state checkpoint where a sub-request has been already.
        let shared = |other: &SubRequest| {
            let common = self.pages_in_common(sub_request, other);
            (!sub_request.layout.has_state() || common * page_tokens >= other.gap().start).then_some(common)
        };
        self.queued().filter(is_promised).filter_map(shared).fold(cached, u32::max) * page_tokens
    }

    pub(super) fn cached_pages(&self, sub_request: &SubRequest) -> u32 {
        self.page_pool.find(sub_request.reusable(), sub_request.is_waiting_to_import()).pages
    }

    /// Streams take a page now and then, and never wait for a copy.
    pub(super) fn write_back_ahead_of_streams(&mut self) {
        if !self.streams.is_empty() && !self.page_pool.is_writing_back() {
            let soon_taken = 2 * self.streams.len() as u32 + self.pages_for_checkpoints() + WRITTEN_BACK_AHEAD;
            self.copy(None, self.page_pool.write_back(soon_taken));
        }
    }

    pub(super) fn copy(&mut self, attempt: Option<AttemptId>, swap: Option<Swap>) {
        self.effects.extend(swap.map(|swap| Effect::ToKv(Instruction::Copy { attempt, swap })));
    }

    /// Whether the work ahead of this sub-request is too little to fill the next step.
    fn is_due_to_start(&self, attempt: AttemptId) -> bool {
        let started = self.ahead_of(attempt).filter(|sub_request| sub_request.resident().is_some());
        started.map(|sub_request| self.cost().seconds(sub_request.load(sub_request.queued_span()))).sum::<f64>()
            < chunk_seconds(self.cost(), None)
    }

    /// Whether the page after the `found` ones is about to be published by a sub-request that goes first anyway. An
    /// import is published whole, so another waits for it only if it needs the whole.
    fn is_being_computed_ahead(&self, attempt: AttemptId, found: u32, import: bool) -> bool {
        self.ahead_of(attempt).any(|other| {
            let is_pending = other.pages().is_some_and(|pages| pages.published() <= found);
            let least = if import { other.handed() / other.layout.page_tokens } else { 0 };
            is_pending && self.pages_in_common(&self.sub_requests[&attempt], other) >= least.max(found + 1)
        })
    }

    fn ahead_of(&self, attempt: AttemptId) -> impl Iterator<Item = &SubRequest> {
        let ahead = self.queue.iter().take_while(move |other| **other != attempt);
        ahead.map(|other| &self.sub_requests[other]).filter(|sub_request| !sub_request.is_paused())
    }

    /// Those of `other`'s pages that `sub_request` could use.
    pub(super) fn pages_in_common(&self, sub_request: &SubRequest, other: &SubRequest) -> u32 {
        let own = sub_request.reusable();
        let page = sub_request.layout.page_tokens;
        let theirs = other.generation.prefix(other.generation.length().min(other.goal()));
        let may_share = own.salt == theirs.salt && self.cache.keeps_prefixes;
        own.pages(page)
            .zip(theirs.pages(page))
            .map_while(|(own, theirs)| (may_share && own.eq(theirs)).then_some(1))
            .sum()
    }
}
