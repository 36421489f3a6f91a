//! The router's process: the real policy, its links to the groups, and the clients.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkhead_core::protocol::Order;
use bulkhead_core::router::{Availability, Effect, Event, GroupConfig, Router, RouterConfig, Submission};
use bulkhead_core::supervision::{GroupState, TIME_OUT};
use bulkhead_core::{AttemptId, GroupId, LinkId, RequestId, Role};

use crate::client::{Client, Outcome};
use crate::driver::Driver;
use crate::network::{Lane, Mail, Network, ToGroup, ToRouter};
use crate::setup::Setup;

const RECONNECT_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct RouterProcess {
    pub router: Driver<Router>,
    pub clients: Vec<Client>,
    /// The real time that the policy has taken. Nothing in a run depends on it.
    pub time_in_policy: Duration,
    config: RouterConfig,
    restarts: u64,
    states: Vec<GroupState>,
    links: Vec<Option<LinkId>>,
}

impl RouterProcess {
    pub fn new(setup: &Setup, network: &mut Network) -> Self {
        let groups = (0..).map(GroupId).zip(&setup.groups).map(|(id, group)| GroupConfig {
            id,
            model: Default::default(),
            fingerprint: Default::default(),
            is_draining: false,
            role: group.role,
            longest_request: group.kv_tokens,
            layout: group.layout,
            keeps_prefixes: true,
            host_tokens: group.host_tokens.into(),
        });
        let config = RouterConfig {
            groups: groups.collect(),
            routing: setup.routing,
            first_token_budget: setup.first_token_budget,
            max_queued_requests: setup.max_queued_requests,
            max_queued_tokens: setup.max_queued_tokens,
            has_multiple_keys: setup.has_multiple_keys,
            recovery_timeout: setup.recovery_timeout,
            slow_client_timeout: setup.slow_client_timeout,
            first_attempt: AttemptId(0),
        };
        Self {
            router: start_router(&config, 0, network),
            clients: Vec::new(),
            time_in_policy: Duration::ZERO,
            restarts: 0,
            states: vec![GroupState::Starting; setup.groups.len()],
            links: vec![None; setup.groups.len()],
            config,
        }
    }

    pub fn submit(&mut self, submission: Submission, network: &mut Network) -> usize {
        self.clients.push(Client::new(submission, network.now));
        self.send_request(self.clients.len() - 1, network);
        self.clients.len() - 1
    }

    pub fn cancel(&mut self, client: usize, network: &mut Network) {
        self.clients[client].outcome.get_or_insert((Outcome::Cancelled, network.now));
        self.run(Some(Event::Cancel { request: RequestId(client as u64) }), network);
    }

    pub fn pause(&mut self, client: usize, paused: bool, network: &mut Network) {
        self.clients[client].paused = paused;
        self.run(Some(Event::Pause { request: RequestId(client as u64), paused }), network);
    }

    /// The clients resume as the SDK does.
    pub fn restart(&mut self, network: &mut Network) {
        self.restarts += 1;
        self.router = start_router(&self.config, self.restarts, network);
        (0..self.links.len() as u32).for_each(|group| self.cut_link(GroupId(group), network));
        for client in 0..self.clients.len() {
            if self.clients[client].outcome.is_none() {
                self.clients[client].admitted = false;
                self.clients[client].paused = false;
                self.send_request(client, network);
            }
        }
    }

    /// The first groups take these roles, and the others get no more requests.
    pub fn set_replicas(&mut self, roles: &[Role], network: &mut Network) {
        for (index, group) in self.config.groups.iter_mut().enumerate() {
            group.is_draining = index >= roles.len();
            group.role = roles.get(index).copied().unwrap_or(group.role);
        }
        let RouterConfig {
            groups, first_token_budget, max_queued_requests, max_queued_tokens, has_multiple_keys, ..
        } = self.config.clone();
        let event =
            Event::Configure { groups, first_token_budget, max_queued_requests, max_queued_tokens, has_multiple_keys };
        self.run(Some(event), network);
    }

    pub fn cut_link(&mut self, group: GroupId, network: &mut Network) {
        if let Some(link) = self.links[group.index()].take() {
            network.send(Some(Lane::FromRouter(group)), Mail::Group(group, ToGroup::Detached(link)));
            self.run(Some(Event::Group { group, availability: Availability::Expected }), network);
        }
        network.after(RECONNECT_AFTER, Mail::RouterProcess(ToRouter::Reconnect(group)));
    }

    pub fn receive(&mut self, message: ToRouter, network: &mut Network) {
        let is_current = |group: GroupId, link| self.links[group.index()] == Some(link);
        match message {
            ToRouter::Tick(restarts) if restarts == self.restarts => self.run(None, network),
            ToRouter::View(group, state) => {
                self.states[group.index()] = state;
                self.connect(group, network);
            }
            ToRouter::Reconnect(group) => self.connect(group, network),
            ToRouter::Attached(group, link) if is_current(group, link) => {
                self.run(Some(Event::Group { group, availability: Availability::Attached }), network);
            }
            ToRouter::Reports(group, link, reports) if is_current(group, link) => {
                self.run(Some(Event::Reports { group, reports }), network);
            }
            ToRouter::Detached(group, link) if is_current(group, link) => self.cut_link(group, network),
            ToRouter::Tick(_) | ToRouter::Attached(..) | ToRouter::Reports(..) | ToRouter::Detached(..) => {}
        }
    }

    pub fn run(&mut self, event: Option<Event>, network: &mut Network) {
        let started = Instant::now();
        let effects = self.router.run(event, network);
        self.time_in_policy += started.elapsed();
        let mut batches = BTreeMap::<GroupId, Vec<Order>>::new();
        for effect in effects {
            match effect {
                Effect::ToGroup { group, order } => batches.entry(group).or_default().push(order),
                Effect::ToClient { request, update } => self.clients[request.0 as usize].hear(update, network.now),
                Effect::Recovering { .. } | Effect::Crossed { .. } => {}
            }
        }
        for (group, orders) in batches {
            if let Some(link) = self.links[group.index()] {
                network
                    .risk(Some(Lane::FromRouter(group)), || Mail::Group(group, ToGroup::Orders(link, orders.clone())));
            }
        }
    }

    fn send_request(&mut self, client: usize, network: &mut Network) {
        let submission = Box::new(self.clients[client].submission.clone());
        self.run(Some(Event::Submit { request: RequestId(client as u64), submission }), network);
    }

    fn connect(&mut self, group: GroupId, network: &mut Network) {
        let availability = match self.states[group.index()] {
            _ if self.links[group.index()].is_some() => return,
            GroupState::Ready => {
                let link = *self.links[group.index()].insert(LinkId(network.unique()));
                return network.send(Some(Lane::FromRouter(group)), Mail::Group(group, ToGroup::Attach(link)));
            }
            GroupState::OutOfService => Availability::OutOfService { retry_in: TIME_OUT },
            GroupState::Starting | GroupState::Restarting => Availability::Expected,
        };
        self.run(Some(Event::Group { group, availability }), network);
    }
}

fn start_router(config: &RouterConfig, restarts: u64, network: &mut Network) -> Driver<Router> {
    let config = RouterConfig { first_attempt: AttemptId(restarts << 32), ..config.clone() };
    Driver::new(Router::new(config), network, move || Mail::RouterProcess(ToRouter::Tick(restarts)))
}
