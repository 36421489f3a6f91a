//! The destination's side of a hand-off: reserve pages, open them on every rank, and commit when all are whole.

use std::collections::BTreeSet;

use super::{Context, Effect, Notice, Pages};
use crate::protocol::{Command, PeerMessage};
use crate::{AttemptId, GroupId, Time};

#[derive(Debug)]
pub(super) struct Import {
    attempt: AttemptId,
    /// Who offered, and when it last did. Until then the prefill sub-request is queueing, which no timer measures.
    source: Option<(GroupId, Time)>,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    WaitingForRoom,
    Open {
        pages: Pages,
        held_pages: u32,
        expecting: BTreeSet<usize>,
        received: BTreeSet<usize>,
    },
    /// Kept until the sub-request ends, to answer a source that missed the commit.
    Committed,
}

impl Import {
    pub fn new(attempt: AttemptId) -> Self {
        Self { attempt, source: None, stage: Stage::WaitingForRoom }
    }

    pub fn offered(&mut self, from: GroupId, cached_pages: u32, context: &mut Context) -> PeerMessage {
        if self.source.replace((from, context.now)).is_none() {
            context.notify(Notice::Offered { attempt: self.attempt, cached_pages });
        }
        self.answer(context)
    }

    pub fn reserved(&mut self, pages: Pages, held_pages: u32, context: &mut Context) {
        context.command_pool(pages.pool(), &Command::Expect { attempt: self.attempt, pages: pages.ids().to_vec() });
        self.stage = Stage::Open { pages, held_pages, expecting: BTreeSet::new(), received: BTreeSet::new() };
    }

    pub fn expecting(&mut self, rank: usize, context: &mut Context) {
        if let Stage::Open { expecting, .. } = &mut self.stage
            && expecting.insert(rank)
            && expecting.len() == context.config.ranks_in_a_pool()
        {
            self.tell_source(context);
        }
    }

    pub fn received(&mut self, rank: usize, context: &mut Context) {
        if let Stage::Open { received, .. } = &mut self.stage
            && received.insert(rank)
            && received.len() == context.config.ranks_in_a_pool()
        {
            // The ranks closed it themselves, and the scheduler has its own hold on the pages.
            self.stage = Stage::Committed;
            context.notify(Notice::Imported { attempt: self.attempt });
            self.tell_source(context);
        }
    }

    pub fn has_expired(&self, context: &Context) -> bool {
        !matches!(self.stage, Stage::Committed)
            && self.source.is_some_and(|(_, offered_at)| context.now - offered_at > context.config.timeout)
    }

    /// Shuts the ranks' doors, and only then lets the pages go.
    pub fn close(&mut self, context: &mut Context) {
        if let Stage::Open { pages, .. } = std::mem::replace(&mut self.stage, Stage::WaitingForRoom) {
            context.command_pool(pages.pool(), &Command::Close { attempt: self.attempt });
            context.release(pages);
        }
    }

    fn answer(&self, context: &Context) -> PeerMessage {
        match &self.stage {
            &Stage::Open { ref pages, ref expecting, held_pages, .. }
                if expecting.len() == context.config.ranks_in_a_pool() =>
            {
                let shards = context.config.shards_of(pages.pool()).map(|(_, shard)| shard.clone()).collect();
                PeerMessage::Ready { shards, held_pages }
            }
            Stage::WaitingForRoom | Stage::Open { .. } => PeerMessage::Wait {},
            Stage::Committed => PeerMessage::Committed {},
        }
    }

    fn tell_source(&self, context: &mut Context) {
        if let Some((to, _)) = self.source {
            let message = self.answer(context);
            context.effects.push(Effect::ToPeer { to, attempt: self.attempt, message });
        }
    }
}
