//! The router's actor.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::kv::CacheLayout;
use bulkhead_core::protocol::Order;
use bulkhead_core::router::{Availability, Effect, Event, GroupConfig, Loss, RequestView, Router, RouterConfig};
use bulkhead_core::{Fingerprint, GroupId, ModelId, RequestId};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{ClusterView, Empty, GroupView, Live, Orders, Terms};
use bulkhead_telemetry::record::Kind;
use bulkhead_telemetry::trace::Span;
use bulkhead_telemetry::{Meters, log};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::{mpsc, oneshot, watch};

use super::Health;
use super::client::Client;
use super::message::Message;
use crate::driver::Driver;

/// The node sends a view four times in that time, so after half of it with none, the node has stopped.
const LOOKS_PER_WATCHDOG: u32 = 4;

pub struct Wiring {
    pub drain_timeout: Duration,
    pub watchdog: Duration,
    pub meters: Arc<Meters>,
    /// It has the servers read their keys and certificate again.
    pub take_secrets: Box<dyn Fn() + Send + Sync>,
    /// For the servers, which refuse what can never be admitted.
    pub terms: watch::Sender<Terms>,
}

pub struct Outlets {
    pub health: watch::Sender<Health>,
    pub drained: Option<oneshot::Sender<()>>,
}

pub struct State {
    driver: Driver<Router>,
    wiring: Wiring,
    outlets: Outlets,
    /// Since the last view. Looks are counted, and not seconds, so that a machine's sleep is not taken for silence.
    silent_looks: u32,
    clients: HashMap<RequestId, Client>,
    links: BTreeMap<GroupId, mpsc::UnboundedSender<Orders>>,
    view: ClusterView,
}

pub struct RouterActor;

impl Actor for RouterActor {
    type Msg = Message;
    type State = State;
    type Arguments = (RouterConfig, Wiring, Outlets);

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        (config, wiring, outlets): Self::Arguments,
    ) -> Result<State, ActorProcessingErr> {
        myself.cast(Message::Look)?;
        let driver = Driver::new(Router::new(config), myself, || Message::Tick);
        Ok(State {
            driver,
            wiring,
            outlets,
            silent_looks: 0,
            clients: HashMap::new(),
            links: BTreeMap::new(),
            view: ClusterView::default(),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        if matches!(message, Message::Look) {
            myself.send_after(state.wiring.watchdog / LOOKS_PER_WATCHDOG, || Message::Look);
        }
        let effects = state.receive(message);
        state.carry_out(effects.into());
        if state.view.draining
            && state.clients.is_empty()
            && let Some(drained) = state.outlets.drained.take()
        {
            let _ = drained.send(());
        }
        Ok(())
    }
}

impl State {
    fn receive(&mut self, message: Message) -> Vec<Effect> {
        let event = match message {
            Message::Tick => return self.driver.tick(),
            Message::Look => {
                self.silent_looks = self.silent_looks.saturating_add(1);
                if self.is_node_silent() {
                    self.post_health();
                }
                return Vec::new();
            }
            Message::Abort(id, reply) => {
                let before = self.driver.machine.open_requests();
                let effects = self.driver.handle(Event::Abort { id });
                let _ = reply.send(before - self.driver.machine.open_requests());
                return effects;
            }
            Message::List(reply) => {
                let now = self.driver.now();
                let _ = reply.send(self.driver.machine.requests(now).map(describe).collect());
                return Vec::new();
            }
            Message::CountUnheld(reply) => {
                let _ = reply.send(self.driver.machine.unheld_requests());
                return Vec::new();
            }
            Message::Submit { request, submission, client } => {
                self.clients.insert(request, client);
                Event::Submit { request, submission }
            }
            Message::Event(event) => {
                if let Event::Cancel { request } = event {
                    self.clients.remove(&request);
                }
                event
            }
            Message::Attached(group, link) => {
                self.links.insert(group, link);
                self.post_health();
                Event::Group { group, availability: Availability::Attached }
            }
            Message::Detached(group, availability) => {
                self.links.remove(&group);
                self.post_health();
                Event::Group { group, availability }
            }
            Message::View(view, answers) => {
                let _ = answers.send(Empty {});
                self.view = *view;
                self.silent_looks = 0;
                return self.follow_view();
            }
        };
        self.driver.handle(event)
    }

    fn follow_view(&mut self) -> Vec<Effect> {
        let terms = self.view.terms.unwrap_or_default();
        if terms.secrets != self.wiring.terms.borrow().secrets {
            (self.wiring.take_secrets)();
        }
        self.wiring.terms.send_replace(terms);
        self.links.retain(|id, _| self.view.groups.iter().any(|group| group.id == id.0));
        self.post_health();
        let mut effects = self.driver.handle(Event::Hold(terms.hold.and_then(|hold| Wire::from_wire(hold).ok())));
        effects.extend(self.driver.handle(Event::Configure {
            groups: self.view.groups.iter().filter_map(group_config).collect(),
            first_token_budget: terms.first_token_budget.map(Duration::from_micros),
            max_queued_requests: terms.max_queued_requests,
            max_queued_tokens: terms.max_queued_tokens,
            has_multiple_keys: terms.has_multiple_keys,
        }));
        if self.view.draining {
            effects.extend(self.driver.handle(Event::Drain { timeout: self.wiring.drain_timeout }));
        }
        effects
    }

    /// Each group gets one message for all that happened.
    fn carry_out(&mut self, mut effects: VecDeque<Effect>) {
        let mut orders = BTreeMap::<GroupId, Vec<Order>>::new();
        while let Some(effect) = effects.pop_front() {
            match effect {
                Effect::ToGroup { group, order } => orders.entry(group).or_default().push(order),
                Effect::ToClient { request, update } if update.is_final() => {
                    self.clients.remove(&request).map(|mut client| client.send(update));
                }
                Effect::ToClient { request, update } => {
                    if self.clients.get_mut(&request).is_some_and(|client| client.send(update)) {
                        effects.extend(self.driver.handle(Event::Pause { request, paused: true }));
                    }
                }
                Effect::Recovering { request, loss } => self.note_recovery(request, &loss),
                Effect::Crossed { request } => {
                    let request = self.clients.get(&request).map(|client| &*client.tag.id);
                    self.wiring.meters.crossing();
                    tracing::warn!(request, "no group with its numerics fingerprint is left, so its tokens may change");
                }
            }
        }
        for (group, orders) in orders {
            if let Some(link) = self.links.get(&group) {
                let _ = link.send(Orders { group: group.0, orders: orders.to_wire() });
            }
        }
    }

    fn note_recovery(&mut self, request: RequestId, loss: &Loss) {
        let Some(client) = self.clients.get_mut(&request) else { return };
        self.wiring.meters.recovery();
        if let Loss::HandOff(cause) = loss {
            log::alarm(Kind::HandOffFailed, None, Duration::ZERO, || format!("a hand-off failed: {cause}"));
        }
        let tenant = Some(&*client.tag.tenant).filter(|name| !name.is_empty());
        tracing::info!(request = client.tag.id, tenant, "it is placed again, since {loss}");
        let span = client.recovery.get_or_insert_with(|| Span::under(&client.tag.trace, "recovery"));
        span.set("bulkhead.cause", loss.to_string());
    }

    fn is_node_silent(&self) -> bool {
        self.silent_looks > LOOKS_PER_WATCHDOG / 2
    }

    fn post_health(&self) {
        self.outlets.health.send_modify(|health| match self.is_node_silent() {
            true => health.lose_node(),
            false => health.update(&self.view, |group| self.links.contains_key(&group)),
        });
    }
}

fn group_config(view: &GroupView) -> Option<GroupConfig> {
    let terms = view.terms.as_ref()?;
    Some(GroupConfig {
        id: GroupId(view.id),
        model: ModelId(terms.model),
        fingerprint: Fingerprint(terms.fingerprint),
        is_draining: terms.draining,
        role: Wire::from_wire(view.role).ok()?,
        longest_request: terms.longest_request,
        layout: CacheLayout { page_tokens: terms.page_tokens, state_pages: terms.state_pages },
        keeps_prefixes: terms.keeps_prefixes,
        host_tokens: view.host_total_tokens,
    })
}

fn describe(RequestView { tag, age, generation, model, attempt, stage: (stage, waits_for) }: RequestView) -> Live {
    Live {
        id: tag.id.clone(),
        attempt: attempt.map(|attempt| attempt.0),
        stage: stage.into(),
        waits_for: waits_for.into(),
        group: None,
        age_s: age.as_secs_f64(),
        prompt_tokens: generation.prompt_length,
        generated_tokens: generation.generated(),
        tenant: tag.tenant.clone(),
        model: model.0,
        final_tokens: generation.final_length(),
    }
}
