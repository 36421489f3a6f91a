//! One group's part in one attempt at a request.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::cost::Load;
use super::ngram::NgramDrafter;
use crate::kv::{CacheLayout, Pages, Prefix};
use crate::protocol::{DiskKey, Dispatch, SubRequestRole};
use crate::{Entitlement, Generation, LinkId, SequenceId, StepId, Tag, Tenant, Time, Token};

#[derive(Debug)]
pub(super) struct SubRequest {
    pub link: LinkId,
    pub generation: Generation,
    pub role: SubRequestRole,
    pub priority: i32,
    pub tenant: Tenant,
    pub entitlement: Entitlement,
    pub has_multiple_keys: bool,
    /// Its number in the order of arrival.
    pub arrival: u64,
    pub arrived: Time,
    pub tag: Tag,
    pub solo: bool,
    /// The router's word that the client is not reading.
    pub paused: bool,
    pub has_output: bool,
    /// The leading tokens that come from a cache. Until it starts, that is a forecast.
    pub cached_tokens: u32,
    pub layout: CacheLayout,
    /// After how many of its pages others are likely to part from it.
    pub forks: BTreeSet<u32>,
    pub disk_keys: Vec<DiskKey>,
    /// Its leading pages that the disk has been given, or that came from a cache.
    pub stored: u32,
    pub drafter: Option<NgramDrafter>,
    /// What may follow its known tokens.
    pub proposal: Vec<u32>,
    /// Of the rank's drafter, once that has been tried on it.
    pub draft_accuracy: Option<f32>,
    pub matcher: Option<MatcherState>,
    pub queue_terms: QueueTerms,
    pub stage: Stage,
}

/// A sub-request's life. A decode sub-request starts at `AwaitingOffer`, any other at `Waiting`, and preemption returns
/// it there.
#[derive(Debug)]
pub(super) enum Stage {
    /// The prefill sub-request has not started.
    AwaitingOffer,
    /// It needs pages for all its known tokens.
    Waiting {
        import: bool,
    },
    /// Some of its first `hits` pages are on their way from the host.
    Loading {
        pages: Pages,
        hits: u32,
        import: bool,
    },
    /// The disk is asked for the pages after those, and for a state checkpoint to put in `origin`.
    Fetching {
        pages: Pages,
        hits: u32,
        origin: Pages,
    },
    /// Its pages are being filled by a hand-off.
    Importing(Pages),
    Resident(Resident),
}

#[derive(Debug)]
pub(super) struct Resident {
    pub pages: Pages,
    /// Set once the ranks know of it.
    pub sequence: Option<SequenceId>,
    pub pages_announced: usize,
    /// Those that every stage of a pipeline has been told of.
    pub tokens_announced: usize,
    pub last_step: StepId,
    /// The tokens before this position are computed, or are in a step that is under way.
    pub planned: u32,
    /// The drafter has been given those before this one.
    pub followed: u32,
    /// When a prefill sub-request's last step ended.
    pub computed_at: Option<Time>,
    /// Tokens that steps under way will sample.
    pub sampling: u32,
    pub prompt_scores: Vec<Token>,
}

/// What the scheduler knows of a sub-request's grammar matcher.
#[derive(Debug)]
pub(super) struct MatcherState {
    /// For the token after the last known one, and then after each draft token that the grammar allows.
    pub masks: Option<Vec<Vec<u32>>>,
    pub asked_at: Time,
    /// The masks that must come early before it joins a step without one again.
    pub probation: u32,
}

/// The terms of a sub-request's place in the queue.
#[derive(Clone, Copy, Debug)]
pub(super) enum QueueTerms {
    /// It is recovering from a failure or a preemption, and goes before all new work.
    Recovering,
    /// It has no promise to measure by, so only a higher priority or a quieter tenant passes it.
    InOrder,
    /// Others may pass it as long as its first token still comes by `due`.
    Promised { due: Time, budget: Duration },
    /// It is too long for the budget, so it is queued one slice at a time. This one runs up to `end`.
    Slice { due: Time, end: u32, budget: Duration, deadline: Option<Time> },
}

impl Resident {
    pub fn new(pages: Pages, computed: u32) -> Self {
        Self {
            pages,
            sequence: None,
            pages_announced: 0,
            tokens_announced: 0,
            last_step: StepId(0),
            planned: computed,
            followed: 0,
            computed_at: None,
            sampling: 0,
            prompt_scores: Vec::new(),
        }
    }
}

impl SubRequest {
    pub fn new(link: LinkId, dispatch: Dispatch, layout: CacheLayout, arrival: u64, arrived: Time) -> Self {
        let Dispatch { generation, role, priority, tenant, entitlement, has_multiple_keys, solo, tag, .. } = dispatch;
        let stage =
            if role == (SubRequestRole::Decode {}) { Stage::AwaitingOffer } else { Stage::Waiting { import: false } };
        let queue_terms = QueueTerms::InOrder;
        let forks = BTreeSet::from([(generation.prompt_length - 1) / layout.page_tokens]);
        Self {
            link,
            generation,
            role,
            priority,
            tenant,
            entitlement,
            has_multiple_keys,
            arrival,
            arrived,
            tag,
            solo,
            paused: false,
            has_output: false,
            cached_tokens: 0,
            layout,
            forks,
            disk_keys: Vec::new(),
            stored: 0,
            drafter: None,
            proposal: Vec::new(),
            draft_accuracy: None,
            matcher: None,
            queue_terms,
            stage,
        }
    }

    pub fn resident(&self) -> Option<&Resident> {
        match &self.stage {
            Stage::Resident(resident) => Some(resident),
            _ => None,
        }
    }

    pub fn resident_mut(&mut self) -> Option<&mut Resident> {
        match &mut self.stage {
            Stage::Resident(resident) => Some(resident),
            _ => None,
        }
    }

    pub fn pages(&self) -> Option<&Pages> {
        match &self.stage {
            Stage::Loading { pages, .. }
            | Stage::Fetching { pages, .. }
            | Stage::Importing(pages)
            | Stage::Resident(Resident { pages, .. }) => Some(pages),
            Stage::AwaitingOffer | Stage::Waiting { .. } => None,
        }
    }

    pub fn pages_held(&self) -> u32 {
        self.pages().map_or(0, Pages::count)
    }

    pub fn pages_needed(&self) -> u32 {
        self.layout.pages(self.goal())
    }

    /// The tokens whose pages it could take from the cache. It always computes its last token and scores a prompt
    /// afresh. A hand-off always has a page or a state to commit, and may end early, before an image.
    pub fn reusable(&self) -> Prefix<'_> {
        let generation = &self.generation;
        let length = if self.role == (SubRequestRole::Whole {}) || self.has_output {
            generation.length() - 1
        } else {
            let handed = self.layout.handed(generation.length(), &generation.images);
            handed.saturating_sub(u32::from(!self.layout.has_state()))
        };
        generation.prefix(if generation.score_prompt { 0 } else { length })
    }

    pub fn is_waiting_to_import(&self) -> bool {
        matches!(self.stage, Stage::AwaitingOffer | Stage::Waiting { import: true })
    }

    pub fn exports(&self) -> bool {
        matches!(self.role, SubRequestRole::Prefill { .. })
    }

    /// A pause takes effect after a first token, so that it never holds up the queue.
    pub fn is_paused(&self) -> bool {
        self.paused && self.has_output
    }

    /// The position up to which this group needs KV for what is known, or about to be.
    pub fn goal(&self) -> u32 {
        let known = self.generation.length() + self.resident().map_or(0, |resident| resident.sampling);
        if self.exports() { self.layout.handed(known, &self.generation.images) } else { known }
    }

    /// The tokens that a hand-off to it covers.
    pub fn handed(&self) -> u32 {
        self.layout.handed(self.goal(), &self.generation.images)
    }

    /// The positions that no step has been planned for. It is the one gap that all work closes.
    pub fn gap(&self) -> Range<u32> {
        let start = match &self.stage {
            Stage::Resident(resident) => resident.planned,
            Stage::Waiting { import: false } | Stage::Loading { import: false, .. } | Stage::Fetching { .. } => {
                self.cached_tokens
            }
            Stage::AwaitingOffer | Stage::Waiting { .. } | Stage::Loading { .. } | Stage::Importing(_) => self.handed(),
        };
        start..self.goal()
    }

    /// The part of the gap that its present place in the queue is for.
    pub fn queued_span(&self) -> Range<u32> {
        match self.queue_terms {
            QueueTerms::Slice { end, .. } => self.gap().start..end.max(self.gap().start),
            _ => self.gap(),
        }
    }

    /// Whether the output could go on after the tokens that are being sampled now.
    pub fn wants_more(&self) -> bool {
        self.resident().is_none_or(|resident| resident.sampling < self.generation.remaining().max(1))
    }

    pub fn load(&self, span: Range<u32>) -> Load {
        let sampled = u32::from(span.end == self.goal() && !self.exports());
        let mut load = Load::span(span.clone(), if self.generation.score_prompt { span.len() as u32 } else { sampled });
        for image in self.generation.images.iter().filter(|image| span.contains(&image.positions.start)) {
            load += Load::image(image.positions.len());
        }
        load
    }

    /// Moves a chunk's end so that the chunk has all of a bidirectional image, and nothing else, or none of it. It may
    /// end as late as `latest`.
    pub fn end_for_images(&self, chunk: Range<u32>, latest: u32) -> u32 {
        match self.generation.images.iter().find(|image| image.is_bidirectional && image.overlaps(&chunk)) {
            None => chunk.end,
            Some(image) if image.positions.start > chunk.start => image.positions.start,
            Some(image) if image.positions.end <= latest => image.positions.end,
            Some(_) => chunk.start,
        }
    }
}
