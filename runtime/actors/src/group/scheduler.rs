//! The scheduler's actor.

use std::collections::BTreeMap;

use bulkhead_core::scheduler::{Effect, Event, Scheduler, Snapshot, SubRequestView};
use bulkhead_core::{Epoch, GroupId, LinkId, kv, supervision};
use bulkhead_grammar::{Matchers, Workers};
use bulkhead_proto::Wire;
use bulkhead_proto::internal::{Live, Reports};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::mpsc;

use super::scheduler_log::SchedulerLog;
use super::{KvMessage, RankLink, SchedulerMessage, SupervisorMessage};
use crate::board::StatusBoard;
use crate::driver::Driver;

pub struct Wiring {
    pub group: GroupId,
    pub epoch: Epoch,
    pub ranks: Vec<RankLink>,
    pub supervisor: ActorRef<SupervisorMessage>,
    /// What it posts here is also what the next epoch's scheduler starts from, since this one may end in a panic.
    pub board: StatusBoard,
    pub grammar_workers: Workers,
    /// That of the main thread, on which child processes are started.
    pub node_runtime: tokio::runtime::Handle,
}

pub struct State {
    driver: Driver<Scheduler>,
    wiring: Wiring,
    myself: ActorRef<SchedulerMessage>,
    matchers: Matchers,
    kv: Option<ActorRef<KvMessage>>,
    scheduler_log: SchedulerLog,
    is_warm: bool,
    /// Dropping one ends its stream, which is how a router learns that the epoch is over, however it ended.
    routers: BTreeMap<LinkId, mpsc::UnboundedSender<Reports>>,
}

pub struct SchedulerActor;

impl Actor for SchedulerActor {
    type Msg = SchedulerMessage;
    type State = State;
    type Arguments = (Scheduler, Wiring);

    async fn pre_start(
        &self,
        myself: ActorRef<SchedulerMessage>,
        (scheduler, wiring): Self::Arguments,
    ) -> Result<State, ActorProcessingErr> {
        let driver = Driver::new(scheduler, myself.clone(), || SchedulerMessage::Tick);
        let actor = myself.clone();
        let answer =
            move |attempt, next_mask| _ = actor.cast(SchedulerMessage::Event(Event::Masked { attempt, next_mask }));
        Ok(State {
            driver,
            myself,
            matchers: Matchers::new(wiring.grammar_workers.clone(), wiring.node_runtime.clone(), answer),
            scheduler_log: SchedulerLog::new(wiring.board.name(wiring.group)),
            wiring,
            kv: None,
            is_warm: false,
            routers: BTreeMap::new(),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<SchedulerMessage>,
        message: SchedulerMessage,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        let effects = match message {
            SchedulerMessage::Start(kv) => {
                state.kv = Some(kv);
                state.driver.handle(Event::Start)
            }
            SchedulerMessage::Attach(link, router) => {
                if state.is_warm && router.send(Reports::default()).is_ok() {
                    state.routers.insert(link, router);
                }
                Vec::new()
            }
            SchedulerMessage::Event(Event::Orders { link, .. }) if !state.routers.contains_key(&link) => Vec::new(),
            SchedulerMessage::Event(event) => {
                if let Event::Detached { link } = event {
                    state.routers.remove(&link);
                    state.scheduler_log.note_orphans(&state.driver.machine, link);
                }
                state.driver.handle(event)
            }
            SchedulerMessage::End(blame) => {
                myself.stop(None);
                state.driver.handle(Event::EndEpoch { blame, links: state.routers.keys().copied().collect() })
            }
            SchedulerMessage::SubRequests(reply) => {
                let _ = reply.send(state.list_sub_requests());
                Vec::new()
            }
            SchedulerMessage::Tick => state.driver.tick(),
            SchedulerMessage::Drill => panic!("a drill asked for this"),
        };
        // Posted first, so that a client who has its last token finds its pages free.
        state.post(state.driver.machine.snapshot());
        effects.into_iter().for_each(|effect| state.carry_out(effect));
        state.scheduler_log.follow(&state.driver.machine);
        Ok(())
    }
}

impl State {
    fn carry_out(&mut self, effect: Effect) {
        let Wiring { epoch, ranks, supervisor, .. } = &self.wiring;
        let tell_supervisor = |event| _ = supervisor.cast(SupervisorMessage::Event(event));
        match effect {
            Effect::ToRouter { link, reports } => {
                if let Some(router) = self.routers.get(&link) {
                    let _ = router.send(Reports { reports: reports.to_wire() });
                }
            }
            Effect::ToRank { rank, command } => ranks[rank].send(*epoch, command),
            Effect::ToKv(instruction) => {
                let kv = self.kv.as_ref().expect("`Start` is the first message");
                let _ = kv.cast(KvMessage::Event(kv::Event::Scheduler(instruction)));
            }
            Effect::ToMatchers(order) => self.matchers.obey(order),
            Effect::MaskTimer { step, after } => {
                self.myself.send_after(after, move || SchedulerMessage::Event(Event::MasksOverdue { step }));
            }
            Effect::Warm => {
                self.is_warm = true;
                tell_supervisor(supervision::Event::Warm { epoch: *epoch });
            }
            Effect::Alarm(alarm) => self.scheduler_log.raise(alarm),
            Effect::Busy(busy) => tell_supervisor(supervision::Event::Busy { epoch: *epoch, busy }),
        }
    }

    fn post(&self, snapshot: Snapshot) {
        let Wiring { board, group, epoch, .. } = &self.wiring;
        if board.epoch(*group) == Some(epoch.0) {
            board.post_work(*group, snapshot);
        }
    }

    fn list_sub_requests(&self) -> Vec<Live> {
        let scheduler = &self.driver.machine;
        let describe = |sub_request: SubRequestView| Live {
            id: sub_request.tag.id.clone(),
            attempt: Some(sub_request.attempt.0),
            stage: sub_request.phase.name().into(),
            waits_for: scheduler.obstacle(sub_request.attempt),
            group: Some(self.wiring.group.0),
            ..Live::default()
        };
        scheduler.sub_requests().map(describe).collect()
    }
}

impl Drop for State {
    /// The sub-requests and the device's pages end with the epoch.
    fn drop(&mut self) {
        let stats = self.wiring.board.work(self.wiring.group).stats;
        let host_tokens = self.driver.machine.host_tokens();
        self.post(Snapshot { stats, host_tokens, ..Snapshot::default() });
    }
}
