//! What the router knows of each group, and its choice among them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::hints::{Digests, Hints};
use crate::kv::CacheLayout;
use crate::protocol::{Refusal, RefusalReason};
use crate::scheduler::UNCACHED_WEIGHT;
use crate::{AttemptId, Fingerprint, Generation, GroupId, ModelId, PAGE_TOKENS, Role};

/// A decode group that has more of a prompt than prefill does, such as its own last answer, computes up to this much
/// of the rest itself.
const NEXT_TURN_TOKENS: u32 = 512;
/// Over all groups. It comes to some 40 MB.
const MAX_HINTED_PAGES: usize = 1 << 21;

#[derive(Clone, Copy, Debug)]
pub struct GroupConfig {
    pub id: GroupId,
    pub model: ModelId,
    pub fingerprint: Fingerprint,
    /// It finishes what it has, and gets nothing new.
    pub is_draining: bool,
    pub role: Role,
    /// The tokens that its pool can hold for one request.
    pub longest_request: u32,
    pub layout: CacheLayout,
    pub keeps_prefixes: bool,
    pub host_tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Weighs what a group has cached against its load.
    CacheAware,
    RoundRobin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    /// The router has a link to its scheduler.
    Attached,
    /// It is starting or restarting, so it is worth waiting for.
    Expected,
    OutOfService {
        retry_in: Duration,
    },
}

#[derive(Debug)]
struct Group {
    config: GroupConfig,
    availability: Availability,
    /// Its sub-requests, with their tokens, and the sum of those.
    sub_requests: BTreeMap<AttemptId, u32>,
    load: u64,
    /// The number of its last sub-request among all groups' sub-requests.
    last_turn: u64,
    hints: Hints,
    owes_flush: bool,
    /// The first attempt after a flush that it was sent. Until it has computed one, its ranks may not have had the flush.
    flushed_before: Option<AttemptId>,
}

#[derive(Debug)]
pub(super) struct Groups {
    all: BTreeMap<GroupId, Group>,
    routing: Routing,
    turns: u64,
}

/// What a request asks of the groups that it is placed on.
pub(super) struct Requirements<'a> {
    pub model: ModelId,
    pub generation: &'a Generation,
    /// The tokens that the group of its output must be able to hold.
    pub room: u32,
    /// That of its output so far.
    pub fingerprint: Option<Fingerprint>,
    pub may_hand_off: bool,
    pub refused_by: &'a [GroupId],
}

pub(super) enum Choice {
    Route {
        output: GroupId,
        prefill: Option<GroupId>,
    },
    /// Every group that should take it has refused.
    Refused,
    /// No group that could hold it is attached.
    Nowhere,
}

impl Groups {
    pub fn new(configs: &[GroupConfig], routing: Routing) -> Self {
        let mut groups = Self { all: BTreeMap::new(), routing, turns: 0 };
        groups.configure(configs);
        groups
    }

    /// Those that are left out must have no sub-requests. It returns the attached ones whose pools have shrunk.
    pub fn configure(&mut self, configs: &[GroupConfig]) -> Vec<GroupId> {
        let mut known = std::mem::take(&mut self.all);
        let mut shrunk = Vec::new();
        for &config in configs {
            let tokens = if config.keeps_prefixes { config.host_tokens.max(config.longest_request.into()) } else { 0 };
            let group = known.remove(&config.id).unwrap_or_else(|| Group {
                config,
                availability: Availability::Expected,
                sub_requests: BTreeMap::new(),
                load: 0,
                last_turn: 0,
                hints: Hints::new((tokens as usize / PAGE_TOKENS as usize).min(MAX_HINTED_PAGES / configs.len())),
                owes_flush: false,
                flushed_before: None,
            });
            if group.availability == Availability::Attached && config.longest_request < group.config.longest_request {
                shrunk.push(config.id);
            }
            self.all.insert(config.id, Group { config, ..group });
        }
        shrunk
    }

    fn of(&self, model: ModelId) -> impl Iterator<Item = &Group> {
        self.all.values().filter(move |group| group.config.model == model)
    }

    pub fn ids(&self) -> impl Iterator<Item = GroupId> {
        self.all.keys().copied()
    }

    pub fn fingerprint(&self, group: GroupId) -> Option<Fingerprint> {
        self.all.get(&group).map(|group| group.config.fingerprint)
    }

    pub fn longest_request(&self, group: GroupId) -> u32 {
        self.all[&group].config.longest_request
    }

    fn get_mut(&mut self, group: GroupId) -> &mut Group {
        self.all.get_mut(&group).expect("sub-requests are placed only on groups that are configured")
    }

    pub fn flush(&mut self) {
        for group in self.all.values_mut() {
            group.hints.clear();
            group.owes_flush = true;
        }
    }

    /// The groups to tell of a flush now. One that is down still has its host tier, and is told when it is back.
    pub fn take_flushes(&mut self, next_attempt: AttemptId) -> Vec<GroupId> {
        let mut due = Vec::new();
        for (id, group) in &mut self.all {
            if group.availability != Availability::Attached {
                group.owes_flush |= group.flushed_before.take().is_some();
            } else if std::mem::take(&mut group.owes_flush) {
                group.flushed_before = Some(next_attempt);
                due.push(*id);
            }
        }
        due
    }

    pub fn note_computed(&mut self, group: GroupId, attempt: AttemptId) {
        self.all.get_mut(&group).map(|group| group.flushed_before.take_if(|first| *first <= attempt));
    }

    pub fn remember(&mut self, group: GroupId, digests: &Digests) {
        let group = self.get_mut(group);
        group.hints.record(digests, group.config.layout);
    }

    /// Returns the attempts that the change has cut off.
    pub fn set_availability(&mut self, group: GroupId, availability: Availability) -> Vec<AttemptId> {
        let Some(group) = self.all.get_mut(&group) else { return Vec::new() };
        group.availability = availability;
        if group.config.host_tokens == 0 {
            group.hints.clear();
        }
        // A new link is to a scheduler that knows nothing of the old link's sub-requests.
        group.sub_requests.keys().copied().collect()
    }

    pub fn is_attached(&self, group: GroupId) -> bool {
        self.all.get(&group).is_some_and(|group| group.availability == Availability::Attached)
    }

    pub fn attached(&self) -> usize {
        self.all.values().filter(|group| group.availability == Availability::Attached).count()
    }

    pub fn has_attached(&self, model: ModelId) -> bool {
        self.of(model).any(|group| group.availability == Availability::Attached)
    }

    pub fn all_out_of_service(&self, model: ModelId) -> bool {
        self.of(model).next().is_some()
            && self.of(model).all(|group| matches!(group.availability, Availability::OutOfService { .. }))
    }

    pub fn unavailable(&self, model: ModelId) -> Refusal {
        let back_in = |group: &Group| match group.availability {
            Availability::OutOfService { retry_in } => retry_in,
            Availability::Attached | Availability::Expected => Duration::from_secs(1),
        };
        let message = "no group can serve this request now; `clusterctl status` says why".into();
        let retry_after = self.of(model).map(back_in).min().unwrap_or_default();
        Refusal { reason: RefusalReason::Unavailable, retry_after, message }
    }

    pub fn add_sub_request(&mut self, group: GroupId, attempt: AttemptId, tokens: u32) {
        self.turns += 1;
        let turn = self.turns;
        let group = self.get_mut(group);
        group.sub_requests.insert(attempt, tokens);
        group.load += u64::from(tokens);
        group.last_turn = turn;
    }

    pub fn remove_sub_request(&mut self, group: GroupId, attempt: AttemptId) {
        let group = self.get_mut(group);
        group.load -= group.sub_requests.remove(&attempt).map_or(0, u64::from);
    }

    /// The best groups of the right roles. A group takes the other role only when none of that role that could hold the
    /// request is up: overload must not spill over, or one burst would flood both compartments.
    pub fn choose(&self, requirements: Requirements, digests: &Digests) -> Choice {
        let Requirements { model, generation, room, fingerprint, may_hand_off, refused_by } = requirements;
        // A stream waits for a group that gives its bits, even one that is draining, for as long as one may come.
        let may_come = |group: &&Group| !matches!(group.availability, Availability::OutOfService { .. });
        let alike = || self.of(model).filter(may_come).filter(|it| Some(it.config.fingerprint) == fingerprint);
        let fingerprint = fingerprint.filter(|_| alike().next().is_some());
        let may_be_draining = fingerprint.is_some()
            && alike().all(|group| group.config.is_draining)
            && self.of(model).any(|group| Some(group.config.fingerprint) != fingerprint);
        // A model that is being replaced has no other groups, and its last requests may still be on their way.
        let may_be_draining = may_be_draining || self.of(model).all(|group| group.config.is_draining);
        let pick = |tokens, fingerprint: Option<Fingerprint>, wanted: &dyn Fn(Role) -> bool| {
            let suits = |it: &GroupConfig| {
                it.model == model
                    && wanted(it.role)
                    && fingerprint.is_none_or(|own| own == it.fingerprint)
                    && (may_be_draining || !it.is_draining)
            };
            self.best(tokens, &suits, digests, refused_by)
        };
        // With one token to make there is nothing to decode, and a scored prompt's scores must come before its output.
        let all_prefill = generation.remaining() <= 1 || generation.score_prompt;
        let unwanted = if all_prefill { Role::Decode } else { Role::Prefill };
        let own_role = pick(room, fingerprint, &|role| role != unwanted);
        let output = match own_role.or_else(|| pick(room, fingerprint, &|role| role == unwanted)) {
            None => return Choice::Nowhere,
            Some(None) => return Choice::Refused,
            Some(Some(group)) => group,
        };
        let GroupConfig { layout, role, fingerprint, .. } = self.all[&output].config;
        let overlap = |group: GroupId| self.all[&group].hints.resumable(digests, layout);
        let uncached = generation.length() - overlap(output);
        // One page costs a decode group about one step, which is less than handing it over would.
        let is_worth_it = uncached > layout.page_tokens && layout.handed(generation.length(), &generation.images) > 0;
        let splits = may_hand_off && !all_prefill && is_worth_it && role != Role::Prefill;
        let is_next_turn = |prefill| uncached <= NEXT_TURN_TOKENS && overlap(output) > overlap(prefill);
        match splits.then(|| pick(generation.length(), Some(fingerprint), &|role| role == Role::Prefill)).flatten() {
            Some(None) => Choice::Refused,
            prefill => Choice::Route { output, prefill: prefill.flatten().filter(|prefill| !is_next_turn(*prefill)) },
        }
    }

    /// `None` if no such group is up, and `Some(None)` if all that are have refused.
    fn best(
        &self,
        tokens: u32,
        wanted: &dyn Fn(&GroupConfig) -> bool,
        digests: &Digests,
        refused_by: &[GroupId],
    ) -> Option<Option<GroupId>> {
        let suits = |(_, group): &(GroupId, &Group)| {
            group.availability == Availability::Attached
                && wanted(&group.config)
                && tokens <= group.config.longest_request
        };
        let mut suitable = self.all.iter().map(|(id, group)| (*id, group)).filter(suits).peekable();
        suitable.peek()?;
        // Asking every group of a large cluster in turn would make a refusal slow, and the best have said no.
        const MAX_ASKED: usize = 4;
        let willing = suitable.filter(|(id, _)| refused_by.len() < MAX_ASKED && !refused_by.contains(id));
        let cost = |group: &Group| match self.routing {
            Routing::CacheAware => group.load + UNCACHED_WEIGHT * u64::from(tokens - group.hints.overlap(digests)),
            Routing::RoundRobin => 0,
        };
        Some(willing.min_by_key(|(_, group)| (cost(group), group.last_turn)).map(|(id, _)| id))
    }
}
