//! The source's side of a hand-off: offer, then stream pages as they are finished, until the commit.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Context, Effect, Ending, KvConfig, Pages};
use crate::protocol::{Command, PeerMessage, RankHeads};
use crate::{AttemptId, GroupId, Time};

/// An offer is repeated this many times within the timeout, so that losing a few does no harm.
const OFFERS_PER_TIMEOUT: u32 = 8;
/// Or half the timeout, if that is less.
const STALLING_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Export {
    attempt: AttemptId,
    to: GroupId,
    pages: Pages,
    cached: u32,
    computed: u32,
    /// The pages that the destination has already.
    skipped: u32,
    /// For each of our ranks, who gets which of its heads. It is known once the destination is ready.
    routes: Option<BTreeMap<usize, Vec<RankHeads>>>,
    /// The pages before this are on their way or delivered.
    next_page: u32,
    /// The ranks that have yet to finish each send, by its first page in the hand-off.
    sends: BTreeMap<u32, BTreeSet<usize>>,
    /// Why a send failed. That is no fault if the request has been cancelled, so the destination is asked first.
    error: Option<String>,
    /// When the oldest send began to be waited for.
    sent_at: Time,
    sending_for: Duration,
    offered_at: Time,
    answered_at: Time,
}

impl Export {
    pub fn start(attempt: AttemptId, to: GroupId, pages: Pages, cached: u32, context: &mut Context) -> Self {
        let now = context.now;
        let mut export = Self {
            attempt,
            to,
            pages,
            cached,
            computed: cached,
            skipped: 0,
            routes: None,
            next_page: 0,
            sends: BTreeMap::new(),
            error: None,
            sent_at: now,
            sending_for: Duration::ZERO,
            offered_at: now,
            answered_at: now,
        };
        export.offer(context);
        export
    }

    /// The pages that have been sent, and how long that took.
    pub fn effort(&self, now: Time) -> (u32, Duration) {
        // The commit can overtake the last receipt.
        let last_send = if self.sends.is_empty() { Duration::ZERO } else { now - self.sent_at };
        (self.next_page - self.skipped, self.sending_for + last_send)
    }

    pub fn into_pages(self) -> Pages {
        self.pages
    }

    pub fn computed(&mut self, pages: u32) {
        self.computed = pages;
    }

    pub fn answered(&mut self, message: PeerMessage, context: &mut Context) -> Option<Ending> {
        self.answered_at = context.now;
        match message {
            PeerMessage::Gone {} => Some(Ending::Unwanted),
            _ if self.error.is_some() => self.error.take().map(Ending::Failed),
            PeerMessage::Ready { shards, held_pages } => {
                if self.routes.is_none() {
                    self.routes = Some(routes(context.config.shards_of(self.pages.pool()), &shards));
                    self.skipped = held_pages;
                    self.next_page = held_pages;
                }
                None
            }
            PeerMessage::Committed {} => Some(Ending::Committed),
            PeerMessage::Declined { cause } => Some(Ending::Failed(cause)),
            PeerMessage::Wait {} | PeerMessage::Offer { .. } => None,
        }
    }

    pub fn sent(&mut self, rank: usize, first: u32, error: Option<String>, context: &mut Context) {
        let Some(ranks) = self.sends.get_mut(&first) else { return };
        if !ranks.remove(&rank) {
            return;
        }
        if ranks.is_empty() {
            self.sends.remove(&first);
            self.sending_for += context.now - std::mem::replace(&mut self.sent_at, context.now);
        }
        if let Some(error) = error {
            self.error = Some(format!("rank {rank} could not send its pages: {error}"));
            self.offer(context);
        }
    }

    pub fn tick(&mut self, context: &mut Context) -> Option<Ending> {
        let timeout = context.config.timeout;
        let awaits_pages = !self.sends.is_empty() || self.next_page == self.pages.count();
        if context.now - self.answered_at > timeout {
            return Some(Ending::Failed("the decode group went silent".into()));
        }
        if awaits_pages && context.now - self.sent_at > timeout {
            return Some(Ending::Failed("the transfer stalled".into()));
        }
        if awaits_pages && context.now - self.sent_at > STALLING_AFTER.min(timeout / 2) {
            context.effects.push(Effect::Stalling { to: self.to, lasted: context.now - self.sent_at });
        }
        if context.now - self.offered_at >= timeout / OFFERS_PER_TIMEOUT {
            self.offer(context);
        }
        None
    }

    fn offer(&mut self, context: &mut Context) {
        self.offered_at = context.now;
        let &KvConfig { fingerprint, state_stages, .. } = context.config;
        let message = PeerMessage::Offer { fingerprint, state_stages, cached_pages: self.cached };
        context.effects.push(Effect::ToPeer { to: self.to, attempt: self.attempt, message });
    }

    fn send_more(&mut self, in_flight: &mut usize, context: &mut Context) {
        let Some(all_routes) = self.routes.as_ref().filter(|_| self.error.is_none()) else { return };
        while *in_flight < context.config.sends_at_once && self.next_page < self.computed {
            *in_flight += 1;
            if self.sends.is_empty() {
                self.sent_at = context.now;
            }
            let attempt = self.attempt;
            let first = self.next_page - self.skipped;
            let end = self.computed.min(self.next_page + context.config.pages_per_send);
            let pages = &self.pages.ids()[std::mem::replace(&mut self.next_page, end) as usize..end as usize];
            for (&rank, routes) in all_routes {
                self.sends.entry(first).or_default().insert(rank);
                let command = Command::Send { attempt, first, pages: pages.to_vec(), routes: routes.clone() };
                context.effects.push(Effect::ToRank { rank, command });
            }
        }
    }
}

/// Sends what each destination has room for. Those with the least left go first, so a long prompt holds up no short
/// one.
pub(super) fn send_more(exports: &mut BTreeMap<AttemptId, Export>, context: &mut Context) {
    let mut in_flight = BTreeMap::<GroupId, usize>::new();
    exports.values().for_each(|export| *in_flight.entry(export.to).or_default() += export.sends.len());
    let mut ready = Vec::from_iter(exports.values_mut().filter(|export| export.next_page < export.computed));
    ready.sort_by_key(|export| export.pages.count() - export.next_page);
    for export in ready {
        export.send_more(in_flight.entry(export.to).or_default(), context);
    }
}

/// Re-shards. Ranks' heads may overlap on either side: a head goes to all who need it, and those who have it take
/// turns at sending it.
fn routes<'a>(
    sources: impl Iterator<Item = (usize, &'a RankHeads)>,
    targets: &[RankHeads],
) -> BTreeMap<usize, Vec<RankHeads>> {
    let sources = Vec::from_iter(sources);
    let mut routes = BTreeMap::<_, Vec<RankHeads>>::new();
    for stage in sources.chunk_by(|(_, one), (_, next)| one.bytes == next.bytes) {
        for (turn, RankHeads { address, heads, bytes }) in targets.iter().enumerate() {
            let bytes = bytes.start.max(stage[0].1.bytes.start)..bytes.end.min(stage[0].1.bytes.end);
            for head in heads.clone().filter(|_| !bytes.is_empty()) {
                let holders = Vec::from_iter(stage.iter().filter(|(_, source)| source.heads.contains(&head)));
                let own = routes.entry(holders[turn % holders.len()].0).or_default();
                match own.last_mut().filter(|last| last.address == *address && last.heads.end == head) {
                    Some(last) => last.heads.end += 1,
                    None => {
                        own.push(RankHeads { address: address.clone(), heads: head..head + 1, bytes: bytes.clone() })
                    }
                }
            }
        }
    }
    routes
}
