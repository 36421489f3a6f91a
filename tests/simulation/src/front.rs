//! The router's process: the real policy, its links to the groups, and the clients.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkhead_core::protocol::Order;
use bulkhead_core::router::{Availability, Config, Effect, Event, GroupConfig, Router, Submission};
use bulkhead_core::supervision::{GroupState, TIME_OUT};
use bulkhead_core::{AttemptId, GroupId, LinkId, RequestId};

use crate::client::{Client, Outcome};
use crate::driver::Driver;
use crate::post::{Lane, Mail, Post, ToFront, ToGroup};
use crate::setup::Setup;

const RECONNECT_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Front {
    pub router: Driver<Router>,
    pub clients: Vec<Client>,
    /// The real time that the policy has taken. Nothing in a run depends on it.
    pub time_in_policy: Duration,
    config: Config,
    restarts: u64,
    states: Vec<GroupState>,
    links: Vec<Option<LinkId>>,
}

impl Front {
    pub fn new(setup: &Setup, post: &mut Post) -> Self {
        let groups = (0..).map(GroupId).zip(&setup.groups).map(|(id, group)| GroupConfig {
            id,
            fingerprint: Default::default(),
            is_draining: false,
            role: group.role,
            longest_request: group.kv_tokens,
            layout: group.layout,
            keeps_prefixes: true,
            host_tokens: group.host_tokens.into(),
        });
        let config = Config {
            groups: groups.collect(),
            routing: setup.routing,
            first_token_budget: setup.first_token_budget,
            max_queued_requests: setup.max_queued_requests,
            max_queued_tokens: setup.max_queued_tokens,
            is_shared: setup.is_shared,
            recovery_timeout: setup.recovery_timeout,
            slow_client_timeout: setup.slow_client_timeout,
            first_attempt: AttemptId(0),
        };
        Self {
            router: start_router(&config, 0, post),
            clients: Vec::new(),
            time_in_policy: Duration::ZERO,
            restarts: 0,
            states: vec![GroupState::Starting; setup.groups.len()],
            links: vec![None; setup.groups.len()],
            config,
        }
    }

    pub fn submit(&mut self, submission: Submission, post: &mut Post) -> usize {
        self.clients.push(Client::new(submission, post.now));
        self.send_request(self.clients.len() - 1, post);
        self.clients.len() - 1
    }

    pub fn cancel(&mut self, client: usize, post: &mut Post) {
        self.clients[client].outcome.get_or_insert((Outcome::Cancelled, post.now));
        self.run(Some(Event::Cancel { request: RequestId(client as u64) }), post);
    }

    pub fn pause(&mut self, client: usize, paused: bool, post: &mut Post) {
        self.clients[client].paused = paused;
        self.run(Some(Event::Pause { request: RequestId(client as u64), paused }), post);
    }

    /// The clients resume as the SDK does.
    pub fn restart(&mut self, post: &mut Post) {
        self.restarts += 1;
        self.router = start_router(&self.config, self.restarts, post);
        (0..self.links.len() as u32).for_each(|group| self.cut_link(GroupId(group), post));
        for client in 0..self.clients.len() {
            if self.clients[client].outcome.is_none() {
                (self.clients[client].admitted, self.clients[client].paused) = (false, false);
                self.send_request(client, post);
            }
        }
    }

    pub fn cut_link(&mut self, group: GroupId, post: &mut Post) {
        if let Some(link) = self.links[group.index()].take() {
            post.send(Some(Lane::FromFront(group)), Mail::Group(group, ToGroup::Detached(link)));
            self.run(Some(Event::Group { group, availability: Availability::Expected }), post);
        }
        post.after(RECONNECT_AFTER, Mail::Front(ToFront::Reconnect(group)));
    }

    pub fn receive(&mut self, message: ToFront, post: &mut Post) {
        let is_current = |group: GroupId, link| self.links[group.index()] == Some(link);
        match message {
            ToFront::Tick(restarts) if restarts == self.restarts => self.run(None, post),
            ToFront::View(group, state) => {
                self.states[group.index()] = state;
                self.connect(group, post);
            }
            ToFront::Reconnect(group) => self.connect(group, post),
            ToFront::Attached(group, link) if is_current(group, link) => {
                self.run(Some(Event::Group { group, availability: Availability::Attached }), post);
            }
            ToFront::Reports(group, link, reports) if is_current(group, link) => {
                self.run(Some(Event::Reports { group, reports }), post);
            }
            ToFront::Detached(group, link) if is_current(group, link) => self.cut_link(group, post),
            ToFront::Tick(_) | ToFront::Attached(..) | ToFront::Reports(..) | ToFront::Detached(..) => {}
        }
    }

    pub fn run(&mut self, event: Option<Event>, post: &mut Post) {
        let started = Instant::now();
        let effects = self.router.run(event, post);
        self.time_in_policy += started.elapsed();
        let mut batches = BTreeMap::<GroupId, Vec<Order>>::new();
        for effect in effects {
            match effect {
                Effect::ToGroup { group, order } => batches.entry(group).or_default().push(order),
                Effect::ToClient { request, update } => self.clients[request.0 as usize].hear(update, post.now),
                Effect::Recovering { .. } | Effect::Crossed { .. } => {}
            }
        }
        for (group, orders) in batches {
            if let Some(link) = self.links[group.index()] {
                post.risk(Some(Lane::FromFront(group)), || Mail::Group(group, ToGroup::Orders(link, orders.clone())));
            }
        }
    }

    fn send_request(&mut self, client: usize, post: &mut Post) {
        let submission = Box::new(self.clients[client].submission.clone());
        self.run(Some(Event::Submit { request: RequestId(client as u64), submission }), post);
    }

    fn connect(&mut self, group: GroupId, post: &mut Post) {
        let availability = match self.states[group.index()] {
            _ if self.links[group.index()].is_some() => return,
            GroupState::Ready => {
                let link = *self.links[group.index()].insert(LinkId(post.unique()));
                return post.send(Some(Lane::FromFront(group)), Mail::Group(group, ToGroup::Attach(link)));
            }
            GroupState::OutOfService => Availability::OutOfService { retry_in: TIME_OUT },
            GroupState::Starting | GroupState::Restarting => Availability::Expected,
        };
        self.run(Some(Event::Group { group, availability }), post);
    }
}

fn start_router(config: &Config, restarts: u64, post: &mut Post) -> Driver<Router> {
    let config = Config { first_attempt: AttemptId(restarts << 32), ..config.clone() };
    Driver::new(Router::new(config), post, move || Mail::Front(ToFront::Tick(restarts)))
}
