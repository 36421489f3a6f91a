//! What a test can do to a cluster, and the checks that end every run.

use std::time::Duration;

use bulkhead_core::protocol::Blame;
use bulkhead_core::router::{Event, Hold, HoldMode, Submission};
use bulkhead_core::supervision::{self, GroupState};
use bulkhead_core::{Generation, GroupId, Role, Sampling, scheduler};

use crate::client::Client;
use crate::disk::Disk;
use crate::group::Group;
use crate::network::{Conditions, Fate, Mail, Network};
use crate::router::RouterProcess;
use crate::setup::Setup;
use crate::toy;

/// In virtual time. No test waits this long for anything that works.
const FOR_EVER: Duration = Duration::from_hours(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGKILL.
    Kill {
        group: usize,
        rank: usize,
    },
    /// SIGSEGV.
    Crash {
        group: usize,
        rank: usize,
    },
    /// SIGSTOP.
    Freeze {
        group: usize,
        rank: usize,
    },
    /// SIGCONT.
    Thaw {
        group: usize,
        rank: usize,
    },
    /// The rank answers, but never finishes another step.
    Stick {
        group: usize,
        rank: usize,
    },
    /// Of the scheduler or the KV cache manager.
    Panic {
        group: usize,
    },
    CutLink {
        group: usize,
    },
    RestartRouter,
    /// One entry in so many.
    LoseDiskEntries(u32),
    /// Every clock jumps ahead.
    Sleep(Duration),
}

pub struct Cluster {
    network: Network,
    router: RouterProcess,
    groups: Vec<Group>,
    disk: Disk,
    traces: bool,
}

impl Cluster {
    /// Returns once every group serves.
    pub fn start(setup: &Setup, seed: u64) -> Self {
        let mut network = Network::new(seed);
        let router = RouterProcess::new(setup, &mut network);
        let disk = Disk::default();
        let groups = (0..setup.groups.len() as u32)
            .map(|id| Group::new(GroupId(id), setup, disk.clone(), &mut network))
            .collect();
        let mut cluster =
            Self { network, router, groups, disk, traces: std::env::var_os("SIMULATION_TRACE").is_some() };
        cluster.run_until(|cluster| cluster.network.is_empty());
        cluster
    }

    pub fn now(&self) -> Duration {
        self.network.now
    }

    pub fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.network.random
    }

    pub fn clients(&self) -> &[Client] {
        &self.router.clients
    }

    pub fn supervision(&self, group: usize) -> &supervision::Snapshot {
        self.groups[group].supervisor.machine.snapshot()
    }

    pub fn scheduling(&self, group: usize) -> scheduler::Snapshot {
        let Group { actors, stats, .. } = &self.groups[group];
        let between_epochs = scheduler::Snapshot { stats: *stats, ..Default::default() };
        actors.as_ref().map_or(between_epochs, |actors| actors.scheduler.machine.snapshot())
    }

    pub fn pids(&self, group: usize) -> Vec<Option<u64>> {
        self.groups[group].ranks.iter().map(|rank| Some(rank.as_ref()?.pid)).collect()
    }

    /// The real time that the router's policy has taken.
    pub fn time_in_router(&self) -> Duration {
        self.router.time_in_policy
    }

    /// A request with a random prompt and seed.
    pub fn request(&mut self, prompt_length: u32, max_tokens: u32) -> Submission {
        let tokens = (0..prompt_length).map(|_| self.random().u32(..toy::VOCABULARY)).collect();
        let sampling = Sampling { seed: self.random().u64(..), ..Sampling::default() };
        let generation = Generation { tokens, prompt_length, max_tokens, sampling, ..Generation::default() };
        Submission { generation, ..Submission::default() }
    }

    /// All that this client has sent and been told, and then some more.
    pub fn follow_up(&mut self, client: usize, more: u32, max_tokens: u32) -> Submission {
        let mut next = self.request(more, max_tokens);
        let last = &self.clients()[client].submission.generation;
        next.generation.tokens.splice(..0, last.tokens.iter().copied());
        next.generation.prompt_length = next.generation.length();
        next
    }

    /// Returns the client's number.
    pub fn submit(&mut self, submission: Submission) -> usize {
        self.router.submit(submission, &mut self.network)
    }

    pub fn ask(&mut self, prompt_length: u32, max_tokens: u32) -> usize {
        let submission = self.request(prompt_length, max_tokens);
        self.submit(submission)
    }

    pub fn cancel(&mut self, client: usize) {
        self.router.cancel(client, &mut self.network);
    }

    pub fn pause(&mut self, client: usize, paused: bool) {
        self.router.pause(client, paused, &mut self.network);
    }

    pub fn flush_cache(&mut self) {
        self.router.run(Some(Event::Flush), &mut self.network);
    }

    pub fn hold(&mut self, mode: Option<HoldMode>) {
        self.router
            .run(Some(Event::Hold(mode.map(|mode| Hold { mode, model: None, aborts: None }))), &mut self.network);
    }

    pub fn set_replicas(&mut self, roles: &[Role]) {
        self.router.set_replicas(roles, &mut self.network);
    }

    pub fn unheld_requests(&self) -> usize {
        self.router.router.machine.unheld_requests()
    }

    pub fn drain(&mut self, timeout: Duration) {
        self.router.run(Some(Event::Drain { timeout }), &mut self.network);
    }

    pub fn set_weather(&mut self, conditions: Conditions) {
        self.network.conditions = conditions;
    }

    pub fn intercept(&mut self, filter: impl FnMut(&Mail) -> Fate + 'static) {
        self.network.filter = Some(Box::new(filter));
    }

    pub fn held(&self) -> usize {
        self.network.held.len()
    }

    /// Stops intercepting, and lets go of what was held.
    pub fn release(&mut self) {
        self.network.filter = None;
        std::mem::take(&mut self.network.held).into_iter().for_each(|mail| self.deliver(mail));
    }

    pub fn inject(&mut self, fault: Fault) {
        self.trace(&fault);
        let Self { network, router, groups, disk, .. } = self;
        match fault {
            Fault::Kill { group, rank } => groups[group].end_process(rank, Blame::Outside, network),
            Fault::Crash { group, rank } => groups[group].end_process(rank, Blame::Fault, network),
            Fault::Freeze { group, rank } => {
                groups[group].ranks[rank].iter_mut().for_each(|process| _ = process.frozen.get_or_insert_default());
            }
            Fault::Thaw { group, rank } => {
                let pile = groups[group].ranks[rank].as_mut().and_then(|process| process.frozen.take());
                pile.into_iter().flatten().for_each(|message| groups[group].pass_to_rank(rank, message, network));
            }
            Fault::Stick { group, rank } => {
                groups[group].ranks[rank].iter_mut().for_each(|process| process.is_stuck = true);
            }
            Fault::Panic { group } => groups[group].panic(network),
            Fault::CutLink { group } => router.cut_link(GroupId(group as u32), network),
            Fault::RestartRouter => router.restart(network),
            Fault::LoseDiskEntries(one_in) => disk.lose(|| network.random.u32(..one_in) == 0),
            Fault::Sleep(duration) => network.slept += duration,
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let limit = self.now() + duration;
        while let Some(mail) = self.network.next(limit) {
            self.deliver(mail);
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let limit = self.now() + FOR_EVER;
        while !is_done(self) {
            assert!(self.now() < limit, "the cluster is stuck");
            match self.network.peek_time() {
                Some(due) => self.network.next(due).into_iter().for_each(|mail| self.deliver(mail)),
                None => self.run_for(FOR_EVER),
            }
        }
    }

    /// Ends all mischief, and checks that the cluster then comes to rest with nothing left over.
    #[track_caller]
    pub fn settle(&mut self) {
        self.set_weather(Conditions::default());
        self.release();
        self.hold(None);
        for client in 0..self.clients().len() {
            if self.clients()[client].paused {
                self.pause(client, false);
            }
        }
        self.run_until(|cluster| cluster.network.is_empty());
        assert!(self.clients().iter().all(|client| client.outcome.is_some()), "a request has no outcome");
        assert_eq!(self.router.router.machine.open_requests(), 0, "the router has kept a request");
        for (index, group) in self.groups.iter().enumerate() {
            assert_eq!(self.supervision(index).state, GroupState::Ready, "group {index} did not come back");
            let scheduler::Snapshot { queued, running, used_tokens, .. } = self.scheduling(index);
            assert_eq!((queued, running, used_tokens), (0, 0, 0), "group {index} has leaked sub-requests or pages");
            assert!(group.page_pools.iter().all(|pool| pool.audit()), "group {index}'s page pool is wrong");
        }
    }

    fn trace(&self, what: &dyn std::fmt::Debug) {
        if self.traces {
            eprintln!("{:.4} {what:?}", self.now().as_secs_f64());
        }
    }

    fn deliver(&mut self, mail: Mail) {
        self.trace(&mail);
        match mail {
            Mail::RouterProcess(message) => self.router.receive(message, &mut self.network),
            Mail::Group(group, message) => self.groups[group.index()].receive(message, &mut self.network),
            Mail::Rank(group, rank, message) => {
                self.groups[group.index()].pass_to_rank(rank, message, &mut self.network)
            }
        }
    }
}
