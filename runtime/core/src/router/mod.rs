//! The router's policy: it owns each request from admission to its one final outcome.
//!
//! It holds the prompt, the seed and the tokens sent so far, and output depends on nothing else. So whatever is lost,
//! and however it was lost, recovery is the same: place the request again, from the token where it stands.

mod caps;
mod groups;
mod hints;
mod hold;
mod insight;
mod placement;
mod reports;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use caps::AdmissionCaps;
use groups::Groups;
pub use groups::{Availability, GroupConfig, Routing};
use hints::{Digests, Repeats};
pub use hold::{Hold, HoldMode};
pub use insight::RequestView;

use crate::protocol::{Order, Output, Refusal, RefusalReason, Report};
use crate::{AttemptId, Entitlement, Fingerprint, Generation, GroupId, Machine, ModelId, RequestId, Tag, Tenant, Time};

/// A sub-request that its scheduler has not vouched for in this long, over several reconciliations, is lost.
const SILENCE: Duration = Duration::from_millis(4500);

#[derive(Clone, Debug)]
pub struct RouterConfig {
    pub groups: Vec<GroupConfig>,
    pub routing: Routing,
    /// `None` switches admission by predicted time off.
    pub first_token_budget: Option<Duration>,
    pub max_queued_requests: u32,
    pub max_queued_tokens: u64,
    /// There are several API keys, so none may fill the queue.
    pub has_multiple_keys: bool,
    /// How long an admitted request waits for some group to take it back.
    pub recovery_timeout: Duration,
    /// How long a stream stays paused for a client that does not read.
    pub slow_client_timeout: Duration,
    /// Must be far from any other router's, and from this one's before a restart.
    pub first_attempt: AttemptId,
}

/// A request that has been checked against the model and the pools.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    pub model: ModelId,
    pub generation: Generation,
    /// Its client stated no `max_tokens`. It may start on a group that cannot hold them all, and move if it must.
    pub is_open_ended: bool,
    /// Among its tenant's requests, higher goes first.
    pub priority: i32,
    pub tenant: Tenant,
    pub entitlement: Entitlement,
    /// How long the client will wait for a first token, if it said.
    pub deadline: Option<Duration>,
    /// It is a later choice of a request that was admitted, so it joins the back of a queue with no promise.
    pub follows: bool,
    pub tag: Tag,
}

impl Submission {
    /// The tokens that the group of its output must be able to hold.
    fn room(&self) -> u32 {
        let Self { generation, is_open_ended, .. } = self;
        generation.final_length().min(if *is_open_ended { 2 * generation.length() } else { u32::MAX })
    }
}

#[derive(Debug)]
pub enum Event {
    Submit {
        request: RequestId,
        submission: Box<Submission>,
    },
    /// The client has gone. It gets no outcome.
    Cancel {
        request: RequestId,
    },
    /// Pausing again says that the client is still reading, and starts its timeout afresh.
    Pause {
        request: RequestId,
        paused: bool,
    },
    Group {
        group: GroupId,
        availability: Availability,
    },
    Reports {
        group: GroupId,
        reports: Vec<Report>,
    },
    /// The groups or the terms of admission have changed.
    Configure {
        groups: Vec<GroupConfig>,
        first_token_budget: Option<Duration>,
        max_queued_requests: u32,
        max_queued_tokens: u64,
        has_multiple_keys: bool,
    },
    Hold(Option<Hold>),
    /// An operator ends the requests with this [`Tag::id`], or all.
    Abort {
        id: Option<String>,
    },
    /// Have every group forget its cached prefixes.
    Flush,
    /// Refuse new requests, and end the others after `timeout`.
    Drain {
        timeout: Duration,
    },
}

#[derive(Debug)]
pub enum Effect {
    ToGroup {
        group: GroupId,
        order: Order,
    },
    ToClient {
        request: RequestId,
        update: Update,
    },
    /// For the log: an admitted request will be placed again.
    Recovering {
        request: RequestId,
        loss: Loss,
    },
    /// For the log: no group with a stream's numerics fingerprint was left, so it has gone on under another.
    Crossed {
        request: RequestId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    #[error("its group failed")]
    GroupFailed,
    #[error("its group stopped vouching for it")]
    Silence,
    #[error("some of its output was lost")]
    OutputGap,
    #[error("its hand-off failed: {0}")]
    HandOff(String),
}

/// A client sees `Refused`; or `Admitted`, then output until one with a finish. `Failed` may come at any point.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    Refused(Refusal),
    /// `repeated_tokens` of its prompt have been seen before, whether or not any cache still has them.
    Admitted {
        repeated_tokens: u32,
    },
    Output(Output),
    Failed(Failure),
}

impl Update {
    /// Whether it is the request's one outcome.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Admitted { .. } | Self::Output(Output { finish: None, .. }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("this request killed a rank while it ran by itself, so it will not be tried again")]
    Poison,
    #[error("no group could take this request back within supervision.recovery_timeout; try again")]
    NoGroup,
    #[error("this request was interrupted too many times in a row; try again")]
    Interrupted,
    #[error("the client stopped reading for longer than router.slow_client_timeout")]
    SlowClient,
    #[error("the server shut down before this request finished; try again")]
    ShutDown,
    #[error("an operator aborted this request")]
    Aborted,
}

#[derive(Debug)]
pub struct Router {
    config: RouterConfig,
    groups: Groups,
    /// Each model has its own, so that a burst for one leaves the others alone.
    caps: BTreeMap<ModelId, AdmissionCaps>,
    hold: Option<Hold>,
    repeats: Repeats,
    requests: BTreeMap<RequestId, Request>,
    attempts: BTreeMap<AttemptId, RequestId>,
    /// Requests with no placement: the admitted first, and then the oldest first.
    line: BTreeSet<(Standing, RequestId)>,
    /// The tokens of each replay that has not yet produced a new one.
    replaying: BTreeMap<RequestId, u32>,
    next_attempt: AttemptId,
    dispatches: u64,
    drain_ends: Option<Time>,
    effects: Vec<Effect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Admitted,
    Asking,
}

#[derive(Debug)]
struct Request {
    submission: Submission,
    arrived: Time,
    standing: Standing,
    placement: Option<Placement>,
    /// Since when no group has held it.
    adrift_since: Option<Time>,
    paused_since: Option<Time>,
    /// The groups that have refused it, and the refusal with the soonest retry.
    refused_by: Vec<GroupId>,
    best_refusal: Option<Refusal>,
    record: Record,
    /// That of the group that made its last token.
    fingerprint: Option<Fingerprint>,
}

impl Request {
    /// A deadline may be nearer than a group's answer, which is no sign that the group is down.
    fn refusal_for_deadline(&self, now: Time) -> Option<Refusal> {
        let is_being_asked = self.standing == Standing::Asking && self.placement.is_some();
        let deadline = self.submission.deadline.filter(|deadline| is_being_asked && now - self.arrived > *deadline)?;
        let message = format!("the client's deadline ({deadline:.1?}) passed before a group had answered");
        Some(Refusal { reason: RefusalReason::Deadline, retry_after: Duration::ZERO, message })
    }
}

/// What has gone wrong since the request's last new token.
#[derive(Debug, Default)]
struct Record {
    losses: u32,
    blame: u32,
    hand_off_failed: bool,
}

#[derive(Debug)]
struct Placement {
    attempt: AttemptId,
    /// The sub-request that the output comes from.
    output: SubRequest,
    /// The sub-request that computes the prompt for it, until the hand-off is over.
    prefill: Option<SubRequest>,
    digests: Digests,
}

#[derive(Debug)]
struct SubRequest {
    group: GroupId,
    state: SubRequestState,
    heard_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SubRequestState {
    /// A prefill sub-request is sent only once the decode sub-request is accepted, so no prompt is computed in vain.
    Unsent,
    Sent,
    Accepted,
}

impl Placement {
    fn sub_requests(&self) -> impl Iterator<Item = &SubRequest> {
        std::iter::once(&self.output).chain(&self.prefill)
    }
}

impl Router {
    pub fn new(config: RouterConfig) -> Self {
        Self {
            groups: Groups::new(&config.groups, config.routing),
            caps: BTreeMap::new(),
            hold: None,
            repeats: Repeats::default(),
            requests: BTreeMap::new(),
            attempts: BTreeMap::new(),
            line: BTreeSet::new(),
            replaying: BTreeMap::new(),
            next_attempt: config.first_attempt,
            dispatches: 0,
            drain_ends: None,
            effects: Vec::new(),
            config,
        }
    }

    fn submit(&mut self, request: RequestId, submission: Submission, now: Time) {
        let entry = if self.drain_ends.is_some() && !submission.follows {
            let message = "the server is shutting down".into();
            Err(Refusal { reason: RefusalReason::Draining, retry_after: Duration::from_secs(1), message })
        } else {
            let tenant = (submission.tenant, submission.entitlement.weight);
            self.caps_of(submission.model).enter(request, tenant, submission.generation.length(), now)
        };
        if let Err(refusal) = entry {
            return self.tell(request, Update::Refused(refusal));
        }
        let state = Request {
            submission,
            arrived: now,
            standing: Standing::Asking,
            placement: None,
            adrift_since: Some(now),
            paused_since: None,
            refused_by: Vec::new(),
            best_refusal: None,
            record: Record::default(),
            fingerprint: None,
        };
        self.requests.insert(request, state);
        self.line.insert((Standing::Asking, request));
    }

    fn caps_of(&mut self, model: ModelId) -> &mut AdmissionCaps {
        let RouterConfig { max_queued_requests, max_queued_tokens, has_multiple_keys, .. } = self.config;
        let new = || AdmissionCaps::new(max_queued_requests, max_queued_tokens, has_multiple_keys);
        self.caps.entry(model).or_insert_with(new)
    }

    fn pause(&mut self, request: RequestId, paused: bool, now: Time) {
        let Some(state) = self.requests.get_mut(&request) else { return };
        state.paused_since = paused.then_some(now);
        if let Some(Placement { attempt, output, .. }) = &state.placement {
            self.effects
                .push(Effect::ToGroup { group: output.group, order: Order::Pause { attempt: *attempt, paused } });
        }
    }

    /// The one way out for a request, so the first outcome is the only one.
    fn close(&mut self, request: RequestId, outcome: Option<Update>) {
        if let Some(Request { placement: Some(placement), submission, .. }) = self.requests.get(&request)
            && submission.generation.generated() > 0
        {
            self.groups.remember(placement.output.group, &Digests::of(&submission.generation));
        }
        self.withdraw(request);
        let Some(state) = self.requests.remove(&request) else { return };
        self.line.remove(&(state.standing, request));
        self.caps_of(state.submission.model).leave(request, None);
        self.effects.extend(outcome.map(|update| Effect::ToClient { request, update }));
    }

    /// Ends a request with an error if it was admitted, and with a refusal if it was not.
    fn give_up(&mut self, request: RequestId, failure: Failure) {
        let outcome = match self.requests[&request].standing {
            Standing::Admitted => Update::Failed(failure),
            Standing::Asking => Update::Refused(self.groups.unavailable(self.requests[&request].submission.model)),
        };
        self.close(request, Some(outcome));
    }

    fn tell(&mut self, request: RequestId, update: Update) {
        self.effects.push(Effect::ToClient { request, update });
    }

    fn request_mut(&mut self, request: RequestId) -> &mut Request {
        self.requests.get_mut(&request).expect("the line and the attempts name only open requests")
    }

    fn check_timers(&mut self, request: RequestId, now: Time) {
        let state = &self.requests[&request];
        let patience = match state.standing {
            Standing::Admitted => self.config.recovery_timeout,
            Standing::Asking => [self.config.first_token_budget, state.submission.deadline]
                .into_iter()
                .flatten()
                .fold(self.config.recovery_timeout, Duration::min),
        };
        let is_silent = |sub_request: &SubRequest| {
            sub_request.state != SubRequestState::Unsent && now - sub_request.heard_at > SILENCE
        };
        if self.drain_ends.is_some_and(|ends| now >= ends) {
            self.give_up(request, Failure::ShutDown);
        } else if state.paused_since.is_some_and(|since| now - since > self.config.slow_client_timeout) {
            self.give_up(request, Failure::SlowClient);
        } else if state.adrift_since.is_some_and(|since| now - since > patience)
            && !self.waits_for_pacing(state)
            && !self.is_held(state)
        {
            match state.refusal_for_deadline(now) {
                Some(refusal) => self.close(request, Some(Update::Refused(refusal))),
                None => self.give_up(request, Failure::NoGroup),
            }
        } else if state.placement.as_ref().is_some_and(|placement| placement.sub_requests().any(is_silent)) {
            self.lose(request, Loss::Silence, now);
        }
    }
}

impl Machine for Router {
    type Event = Event;
    type Effect = Effect;

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        match event {
            Event::Submit { request, submission } => self.submit(request, *submission, now),
            Event::Cancel { request } => self.close(request, None),
            Event::Pause { request, paused } => self.pause(request, paused, now),
            Event::Group { group, availability } => self.set_availability(group, availability, now),
            Event::Reports { group, reports } => reports.into_iter().for_each(|report| self.hear(group, report, now)),
            Event::Configure {
                groups,
                first_token_budget,
                max_queued_requests,
                max_queued_tokens,
                has_multiple_keys,
            } => {
                let gone: Vec<_> = self.groups.ids().filter(|id| groups.iter().all(|group| group.id != *id)).collect();
                gone.into_iter().for_each(|group| self.set_availability(group, Availability::Expected, now));
                // What was placed on a pool that has shrunk may no longer fit it.
                for shrunk in self.groups.configure(&groups) {
                    self.set_availability(shrunk, Availability::Attached, now);
                }
                self.caps.retain(|model, caps| !caps.is_empty() || groups.iter().any(|group| group.model == *model));
                self.caps
                    .values_mut()
                    .for_each(|caps| caps.resize(max_queued_requests, max_queued_tokens, has_multiple_keys));
                self.config.max_queued_requests = max_queued_requests;
                self.config.max_queued_tokens = max_queued_tokens;
                self.config.first_token_budget = first_token_budget;
                self.config.has_multiple_keys = has_multiple_keys;
            }
            Event::Hold(hold) => self.set_hold(hold, now),
            Event::Abort { id } => {
                let named =
                    self.requests.iter().filter(|(_, it)| id.as_ref().is_none_or(|id| *id == it.submission.tag.id));
                for request in named.map(|(request, _)| *request).collect::<Vec<_>>() {
                    self.close(request, Some(Update::Failed(Failure::Aborted)));
                }
            }
            Event::Flush => {
                self.groups.flush();
                self.send_flushes();
            }
            Event::Drain { timeout } => _ = self.drain_ends.get_or_insert(now + timeout),
        }
        self.place_line(now);
        std::mem::take(&mut self.effects)
    }

    fn tick(&mut self, now: Time) -> Vec<Effect> {
        for request in self.requests.keys().copied().collect::<Vec<_>>() {
            self.check_timers(request, now);
        }
        self.place_line(now);
        std::mem::take(&mut self.effects)
    }

    fn wants_ticks(&self) -> bool {
        !self.requests.is_empty()
    }
}
