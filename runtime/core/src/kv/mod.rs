//! A group's KV: the page pool of its pages, and the KV cache manager, which runs its copies between tiers and its hand-offs.
//!
//! A hand-off only saves work. Whatever goes wrong with one, it is dropped, its pages are released without waiting
//! for the peer, and the router has the prompt computed again.

mod disk;
mod export;
mod import;
mod layout;
mod page_pool;
mod prefix;
mod tier;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use disk::DiskCopies;
pub use disk::{DiskCopy, extend_keys};
use export::Export;
use import::Import;
pub use layout::CacheLayout;
pub use page_pool::Swap;
pub use page_pool::{CacheConfig, Found, PagePool, Pages, Usage};
pub use prefix::Prefix;

use crate::protocol::{Command, PeerMessage, RankHeads, TransferNote};
use crate::{AttemptId, Fingerprint, GroupId, Machine, Parallelism, Time};

#[derive(Clone, Debug)]
pub struct KvConfig {
    pub fingerprint: Fingerprint,
    pub parallelism: Parallelism,
    /// The stages that a sequence's state is laid out for, or 0 if it has none. A hand-off needs the same at both ends.
    pub state_stages: u32,
    /// This group's ranks, in order, with the heads that each holds.
    pub shards: Vec<RankHeads>,
    pub pages_per_send: u32,
    /// To one group, which bounds the bytes in flight. With several, reading, the wire and writing overlap.
    pub sends_at_once: usize,
    /// How long a peer or a send may go unanswered.
    pub timeout: Duration,
}

impl KvConfig {
    fn shards_of(&self, pool: usize) -> impl Iterator<Item = (usize, &RankHeads)> {
        self.parallelism.ranks_of(pool).map(|rank| (rank, &self.shards[rank]))
    }

    fn ranks_in_a_pool(&self) -> usize {
        self.parallelism.ranks() / self.parallelism.pools()
    }
}

#[derive(Debug)]
pub enum Event {
    Scheduler(Instruction),
    Peer { from: GroupId, attempt: AttemptId, message: PeerMessage },
    Rank { rank: usize, note: TransferNote },
}

/// From the scheduler.
#[derive(Debug)]
pub enum Instruction {
    /// A prefill sub-request has its pages, and is about to compute all but the cached ones. Any state comes last.
    Export {
        attempt: AttemptId,
        to: GroupId,
        cached_pages: u32,
        pages: Pages,
    },
    /// The first `pages` of them are finished.
    Computed {
        attempt: AttemptId,
        pages: u32,
    },
    /// A decode sub-request has been accepted, so an offer will come.
    Await {
        attempt: AttemptId,
    },
    /// It has the first `held_pages` of those that it was offered, and these are reserved for the rest.
    Import {
        attempt: AttemptId,
        held_pages: u32,
        pages: Pages,
    },
    /// The sub-request is over, for whatever reason.
    End {
        attempt: AttemptId,
    },
    /// `attempt` is the sub-request that waits for it, if one does.
    Copy {
        attempt: Option<AttemptId>,
        swap: Swap,
    },
    CopyWithDisk(DiskCopy),
    ClearDisk,
}

/// To the scheduler.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    Offered {
        attempt: AttemptId,
        cached_pages: u32,
    },
    Loaded {
        attempt: AttemptId,
    },
    /// So many leading pages of those that were asked for have come from the disk.
    Fetched {
        attempt: AttemptId,
        pages: u32,
    },
    Imported {
        attempt: AttemptId,
    },
    /// `took` is the time that its `pages` spent being sent.
    Exported {
        attempt: AttemptId,
        pages: u32,
        took: Duration,
    },
    Failed {
        attempt: AttemptId,
        cause: String,
    },
    /// The decode group no longer has the request. Nearly always, its cancellation is on its way here too.
    Unwanted {
        attempt: AttemptId,
    },
    PagesReleased,
}

impl Notice {
    pub fn attempt(&self) -> Option<AttemptId> {
        match *self {
            Self::Offered { attempt, .. }
            | Self::Loaded { attempt }
            | Self::Fetched { attempt, .. }
            | Self::Imported { attempt }
            | Self::Exported { attempt, .. }
            | Self::Failed { attempt, .. }
            | Self::Unwanted { attempt } => Some(attempt),
            Self::PagesReleased => None,
        }
    }
}

#[derive(Debug)]
pub enum Effect {
    ToScheduler(Notice),
    ToPeer {
        to: GroupId,
        attempt: AttemptId,
        message: PeerMessage,
    },
    ToRank {
        rank: usize,
        command: Command,
    },
    /// Drop these. It comes after the commands that fence them, so that they cannot be reused first.
    Release(Pages),
    /// For the log: a hand-off to this group has had no answer for some time, and has not been given up yet.
    Stalling {
        to: GroupId,
        lasted: Duration,
    },
}

/// How a transfer ended.
enum Ending {
    Committed,
    Unwanted,
    Failed(String),
}

#[derive(Debug)]
pub struct KvManager {
    config: KvConfig,
    exports: BTreeMap<AttemptId, Export>,
    imports: BTreeMap<AttemptId, Import>,
    /// By id, each with its sub-request and the ranks that have made it.
    copies: BTreeMap<u64, (Swap, Option<AttemptId>, BTreeSet<usize>)>,
    disk_copies: DiskCopies,
    copy_ids: u64,
}

/// What a transfer needs to take its turn.
struct Context<'a> {
    config: &'a KvConfig,
    now: Time,
    effects: &'a mut Vec<Effect>,
}

impl KvManager {
    pub fn new(config: KvConfig) -> Self {
        let (exports, imports, copies, disk_copies) = Default::default();
        Self { config, exports, imports, copies, disk_copies, copy_ids: 0 }
    }
}

impl Machine for KvManager {
    type Event = Event;
    type Effect = Effect;

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        let Self { config, exports, imports, copies, disk_copies, copy_ids } = self;
        let mut effects = Vec::new();
        let config = &*config;
        let context = &mut Context { config, now, effects: &mut effects };
        match event {
            Event::Scheduler(Instruction::Export { attempt, to, cached_pages, pages }) => {
                exports.insert(attempt, Export::start(attempt, to, pages, cached_pages, context));
            }
            Event::Scheduler(Instruction::Computed { attempt, pages }) => {
                exports.entry(attempt).and_modify(|export| export.computed(pages));
            }
            Event::Scheduler(Instruction::Await { attempt }) => _ = imports.insert(attempt, Import::new(attempt)),
            Event::Scheduler(Instruction::Import { attempt, held_pages, pages }) => match imports.get_mut(&attempt) {
                Some(import) => import.reserved(pages, held_pages, context),
                None => context.release(pages),
            },
            Event::Scheduler(Instruction::End { attempt }) => {
                if let Some(export) = exports.remove(&attempt) {
                    context.release(export.into_pages());
                }
                if let Some(mut import) = imports.remove(&attempt) {
                    import.close(context);
                }
            }
            Event::Scheduler(Instruction::Copy { attempt, swap }) => {
                *copy_ids += 1;
                context.command_pool(swap.pool(), &swap.command(*copy_ids));
                copies.insert(*copy_ids, (swap, attempt, BTreeSet::new()));
            }
            Event::Scheduler(Instruction::CopyWithDisk(copy)) => {
                *copy_ids += 1;
                disk_copies.start(*copy_ids, copy, context);
            }
            Event::Scheduler(Instruction::ClearDisk) => {
                (0..config.parallelism.pools()).for_each(|pool| context.command_pool(pool, &Command::ClearDisk {}));
            }
            Event::Rank { rank, note: TransferNote::Fetched { copy_id, pages } } => {
                disk_copies.answered(copy_id, rank, pages, context);
            }
            Event::Rank { rank, note: TransferNote::Copied { copy_id } } => {
                disk_copies.answered(copy_id, rank, 0, context);
                let is_over =
                    |(.., done): &mut (_, _, BTreeSet<_>)| done.insert(rank) && done.len() == config.ranks_in_a_pool();
                if copies.get_mut(&copy_id).is_some_and(is_over)
                    && let Some((swap, attempt, _)) = copies.remove(&copy_id)
                {
                    swap.complete();
                    context.notify(attempt.map_or(Notice::PagesReleased, |attempt| Notice::Loaded { attempt }));
                }
            }
            Event::Peer { from, attempt, message: PeerMessage::Offer { fingerprint, state_stages, cached_pages } } => {
                let message = match imports.get_mut(&attempt) {
                    Some(_) if fingerprint != config.fingerprint => {
                        PeerMessage::Declined { cause: "the groups' numerics fingerprints differ".into() }
                    }
                    Some(_) if state_stages != config.state_stages => {
                        PeerMessage::Declined { cause: "the model has a state, and the groups' pp differ".into() }
                    }
                    Some(import) => import.offered(from, cached_pages, context),
                    None => PeerMessage::Gone {},
                };
                context.effects.push(Effect::ToPeer { to: from, attempt, message });
            }
            Event::Peer { attempt, message, .. } => {
                advance(exports, attempt, context, |export, context| export.answered(message, context));
            }
            Event::Rank { rank, note: TransferNote::Sent { attempt, first, error } } => {
                exports.entry(attempt).and_modify(|export| export.sent(rank, first, error, context));
            }
            Event::Rank { rank, note: TransferNote::Expecting { attempt } } => {
                imports.entry(attempt).and_modify(|import| import.expecting(rank, context));
            }
            Event::Rank { rank, note: TransferNote::Received { attempt } } => {
                imports.entry(attempt).and_modify(|import| import.received(rank, context));
            }
        }
        export::send_more(exports, context);
        effects
    }

    fn tick(&mut self, now: Time) -> Vec<Effect> {
        let mut effects = Vec::new();
        let context = &mut Context { config: &self.config, now, effects: &mut effects };
        for attempt in self.exports.keys().copied().collect::<Vec<_>>() {
            advance(&mut self.exports, attempt, context, Export::tick);
        }
        export::send_more(&mut self.exports, context);
        self.imports.retain(|&attempt, import| {
            let expired = import.has_expired(context);
            if expired {
                import.close(context);
                context.notify(Notice::Failed { attempt, cause: "the prefill group went silent".into() });
            }
            !expired
        });
        effects
    }

    fn wants_ticks(&self) -> bool {
        !self.exports.is_empty() || !self.imports.is_empty()
    }
}

/// Gives an export its turn, if it still exists, and removes it if that ends it.
fn advance(
    exports: &mut BTreeMap<AttemptId, Export>,
    attempt: AttemptId,
    context: &mut Context,
    step: impl FnOnce(&mut Export, &mut Context) -> Option<Ending>,
) {
    let Some(ending) = exports.get_mut(&attempt).and_then(|export| step(export, context)) else { return };
    let export = exports.remove(&attempt).expect("it has just had its turn");
    let (pages, took) = export.effort(context.now);
    context.effects.push(Effect::Release(export.into_pages()));
    context.notify(match ending {
        Ending::Unwanted => Notice::Unwanted { attempt },
        Ending::Committed => Notice::Exported { attempt, pages, took },
        Ending::Failed(cause) => Notice::Failed { attempt, cause },
    });
}

impl Context<'_> {
    fn notify(&mut self, notice: Notice) {
        self.effects.push(Effect::ToScheduler(notice));
    }

    fn release(&mut self, pages: Pages) {
        self.effects.push(Effect::Release(pages));
        self.notify(Notice::PagesReleased);
    }

    fn command_pool(&mut self, pool: usize, command: &Command) {
        let ranks = self.config.parallelism.ranks_of(pool);
        self.effects.extend(ranks.map(|rank| Effect::ToRank { rank, command: command.clone() }));
    }
}
