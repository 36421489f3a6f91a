//! Gives waiting legs their pages, and finds out how much of each need not be computed.

use super::leg::{Leg, Resident, Stage, Turn};
use super::plan::chunk_seconds;
use super::shares::{Scarce, Shares};
use super::{Effect, Scheduler};
use crate::kv::{Instruction, Pages, Prefix, Transit};
use crate::protocol::Duty;
use crate::{AttemptId, Time};

/// Beyond two for each stream, this many pages are kept ready to be evicted with no loss.
const WRITTEN_BACK_AHEAD: u32 = 4;

impl Scheduler {
    /// Starts waiting legs in order. One that does not fit stops those behind it, or it might never fit. Only those
    /// that are within their tenant's share go on past it.
    pub(super) fn give_pages_to_queue(&mut self, now: Time) {
        let is_waiting = |leg: &Leg| matches!(leg.stage, Stage::Waiting { .. }) && !leg.is_held() && !leg.lacks_mask();
        let waiting: Vec<_> = self.queue.iter().copied().filter(|attempt| is_waiting(&self.legs[attempt])).collect();
        let was_short_since = self.short_of_pages_since.take();
        if waiting.is_empty() {
            return self.claimant = None;
        }
        let (mut running, mut shares) = (self.snapshot().running, self.shares(self.queued()));
        self.claimant.take_if(|claimant| !waiting.contains(claimant) || !shares.covers(&self.legs[claimant]));
        let (mut is_due, mut is_blocked) = (true, false);
        'waiting: for attempt in waiting {
            let is_covered = shares.covers(&self.legs[&attempt]);
            is_blocked |= shares.holds_back(&self.legs[&attempt]);
            if !is_covered && (is_blocked || self.claimant.is_some()) {
                continue;
            }
            // Only the next legs to be computed take pages. An import takes them as soon as it is offered.
            let import = matches!(self.legs[&attempt].stage, Stage::Waiting { import: true });
            is_due = is_due && (import || self.is_due_to_start(attempt));
            if !(import || is_due) {
                continue;
            }
            let needed = self.legs[&attempt].pages_needed();
            let found = loop {
                let found = self.ledger.find(self.legs[&attempt].reusable(), import);
                // A page is left for each stream, so that starting a leg does not at once preempt another. So is room
                // for a resume point, whether it starts from one or is to leave one.
                let spare = self.streams.len() as u32 + self.cache.layout.state_pages;
                let fits = needed + spare - found.held <= self.ledger.usage().available;
                if fits && running < self.config.max_running {
                    break found;
                }
                let scarce = if fits { Scarce::Slots } else { Scarce::Pages };
                if !(self.preempt_held_stream() || is_covered && self.reclaim_for(attempt, &shares, scarce)) {
                    if !fits {
                        self.short_of_pages_since = Some(was_short_since.unwrap_or(now));
                    }
                    if is_covered || !shares.may_be_passed(&self.legs[&attempt]) {
                        return;
                    }
                    is_blocked = true;
                    continue 'waiting;
                }
                (running, shares) = (running - 1, self.shares(self.queued()));
            };
            if self.is_being_computed_ahead(attempt, found.pages, import) {
                is_due &= import;
                continue;
            }
            self.copy(None, self.ledger.write_back(needed + found.origin - found.on_device + self.pages_for_points()));
            if self.ledger.is_writing_back() {
                return;
            }
            self.leg_mut(attempt).forks.insert(found.matched);
            match self.ledger.claim(self.legs[&attempt].reusable(), import, needed) {
                (pages, hits, None) => self.begin(attempt, pages, hits, import, now),
                (pages, hits, load) => {
                    self.leg_mut(attempt).stage = Stage::Loading { pages, hits, import };
                    self.copy(Some(attempt), load);
                }
            }
            running += 1;
            shares.add(&self.legs[&attempt]);
            self.claimant.take_if(|claimant| *claimant == attempt);
        }
    }

    /// Returns whether a stream has been preempted. If that must wait for a step to end, none is sent behind that one.
    fn reclaim_for(&mut self, attempt: AttemptId, shares: &Shares, scarce: Scarce) -> bool {
        let victim = self.surplus_stream(shares, scarce);
        self.claimant = victim.map(|_| attempt);
        victim.filter(|_| self.may_preempt()).map(|victim| self.preempt(victim)).is_some()
    }

    /// The leg's first `hits` pages are ready to be read.
    pub(super) fn begin(&mut self, attempt: AttemptId, pages: Pages, hits: u32, import: bool, now: Time) {
        let leg = self.legs.get_mut(&attempt).expect("only legs that exist are started");
        let (computed, page_tokens) = (hits * leg.layout.page_tokens, leg.layout.page_tokens);
        let mut tell_kv = |instruction| self.effects.push(Effect::ToKv(instruction));
        if import {
            // The last token is computed here, and may be the first of a page that is not handed over.
            let handed = pages.share(hits..leg.layout.handed(leg.goal()).div_ceil(page_tokens), pages.origin());
            tell_kv(Instruction::Import { attempt, held_pages: hits, pages: handed });
            return leg.stage = Stage::Importing(pages);
        }
        let is_done = computed == leg.goal();
        if let Duty::Prefill { to } = leg.duty {
            // With nothing to compute, no step will fill its state.
            let state = if is_done { pages.origin() } else { pages.state() };
            let handed = pages.share(0..pages.ids().len() as u32, state);
            tell_kv(Instruction::Export { attempt, to, cached_pages: hits, pages: handed });
            if is_done {
                tell_kv(Instruction::Computed { attempt, pages: pages.count() });
            }
        }
        if !leg.has_output {
            self.experience.started_tokens += u64::from(leg.generation.length());
            self.experience.hit_tokens += u64::from(computed);
        }
        leg.cached_tokens = computed;
        let slice_is_over = matches!(leg.turn, Turn::Slice { end, .. } if end <= computed);
        self.settle(attempt, pages, computed).computed_at = is_done.then_some(now);
        if slice_is_over {
            self.queue_next_slice(attempt, now);
        }
    }

    /// Makes a leg resident. The pages and the resume point that it starts from are kept for others, wherever they came from.
    pub(super) fn settle(&mut self, attempt: AttemptId, mut pages: Pages, computed: u32) -> &mut Resident {
        let (leg, origin) = (self.leg_mut(attempt), pages.origin().to_vec());
        let prefix = Prefix { salt: leg.generation.salt, tokens: &leg.generation.tokens[..computed as usize] };
        let mut stores = vec![pages.publish(prefix)];
        if !origin.is_empty() {
            leg.forks.insert(computed / leg.layout.page_tokens);
            stores.push(pages.publish_point(&origin, |_| true));
        }
        stores.into_iter().for_each(|store| self.copy(None, store));
        let leg = self.leg_mut(attempt);
        leg.stage = Stage::Resident(Resident::new(pages, computed));
        leg.resident_mut().expect("it has just become one")
    }

    /// How many of a new leg's tokens will have been computed by its turn, in the cache or by those in the queue.
    pub(super) fn expected_hit(&self, leg: &Leg) -> u32 {
        let (cached, page_tokens) = (self.cached_pages(leg), leg.layout.page_tokens);
        let is_promised = |other: &&Leg| !matches!(other.turn, Turn::Slice { .. });
        // It is too late to leave a resume point where a leg has been already.
        let shared = |other: &Leg| {
            let common = self.pages_in_common(leg, other);
            (!leg.layout.has_state() || common * page_tokens >= other.gap().start).then_some(common)
        };
        self.queued().filter(is_promised).filter_map(shared).fold(cached, u32::max) * page_tokens
    }

    pub(super) fn cached_pages(&self, leg: &Leg) -> u32 {
        self.ledger.find(leg.reusable(), leg.is_waiting_to_import()).pages
    }

    /// Streams take a page now and then, and never wait for a copy.
    pub(super) fn write_back_ahead_of_streams(&mut self) {
        if !self.streams.is_empty() && !self.ledger.is_writing_back() {
            let soon_taken = 2 * self.streams.len() as u32 + self.pages_for_points() + WRITTEN_BACK_AHEAD;
            self.copy(None, self.ledger.write_back(soon_taken));
        }
    }

    pub(super) fn copy(&mut self, attempt: Option<AttemptId>, transit: Option<Transit>) {
        self.effects.extend(transit.map(|transit| Effect::ToKv(Instruction::Copy { attempt, transit })));
    }

    /// Whether the work ahead of this leg is too little to fill the next step.
    fn is_due_to_start(&self, attempt: AttemptId) -> bool {
        let started = self.ahead_of(attempt).filter(|leg| leg.resident().is_some());
        started.map(|leg| self.cost().seconds(leg.load(leg.queued_span()))).sum::<f64>()
            < chunk_seconds(self.cost(), None)
    }

    /// Whether the page after the `found` ones is about to be published by a leg that goes first anyway. An import is
    /// published whole, so another waits for it only if it needs the whole.
    fn is_being_computed_ahead(&self, attempt: AttemptId, found: u32, import: bool) -> bool {
        self.ahead_of(attempt).any(|other| {
            let is_pending = other.pages().is_some_and(|pages| pages.published() <= found);
            let least = if import { other.layout.handed(other.goal()) / other.layout.page_tokens } else { 0 };
            is_pending && self.pages_in_common(&self.legs[&attempt], other) >= least.max(found + 1)
        })
    }

    fn ahead_of(&self, attempt: AttemptId) -> impl Iterator<Item = &Leg> {
        let ahead = self.queue.iter().take_while(move |other| **other != attempt);
        ahead.map(|other| &self.legs[other]).filter(|leg| !leg.is_held())
    }

    /// Those of `other`'s pages that `leg` could use.
    pub(super) fn pages_in_common(&self, leg: &Leg, other: &Leg) -> u32 {
        let (own, page) = (leg.reusable(), leg.layout.page_tokens as usize);
        let theirs = &other.generation.tokens[..other.generation.length().min(other.goal()) as usize];
        let may_share = own.salt == other.generation.salt && self.cache.keeps_prefixes;
        let pairs = own.tokens.chunks_exact(page).zip(theirs.chunks_exact(page));
        pairs.take_while(|(own, theirs)| may_share && own == theirs).count() as u32
    }
}
