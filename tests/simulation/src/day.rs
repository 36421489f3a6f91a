//! A day's load on replicas that follow it, with the real autoscaler and its default settings.
//!
//! Long prompts with short answers peak at 11:00, and short prompts with long answers at 19:00. Requests come at random.

use std::ops::RangeInclusive;
use std::time::Duration;

use bulkhead_core::scaling::{Autoscaler, Reading, ScalingConfig};
use bulkhead_core::{Role, Time};

use crate::{Cluster, Fault, GroupSetup, Setup};

const SECOND: Duration = Duration::from_secs(1);
const DAY_S: u32 = 24 * 3600;
const START_UP_S: u32 = 90;
const KILL_EVERY_S: u32 = 5 * 3600;
const KV_TOKENS: u32 = 4096;
const MAX_RUNNING: u32 = 8;

struct Workload {
    peak_hour: f64,
    /// Requests a second.
    peak_rate: f64,
    prompt_tokens: u32,
    output_tokens: u32,
}

const WORKLOADS: [Workload; 2] = [
    Workload { peak_hour: 11.0, peak_rate: 0.6, prompt_tokens: 160, output_tokens: 4 },
    Workload { peak_hour: 19.0, peak_rate: 0.6, prompt_tokens: 8, output_tokens: 60 },
];

impl Workload {
    fn rate(&self, second: u32) -> f64 {
        let hours_from_peak = f64::from(second) / 3600.0 - self.peak_hour;
        self.peak_rate * (0.02 + (-hours_from_peak.powi(2) / 4.0).exp())
    }
}

pub struct Day {
    pub cluster: Cluster,
    /// The replicas' roles in each second. One that is starting counts.
    pub roles: Vec<Vec<Role>>,
}

impl Day {
    /// It starts with the fewest replicas, and half of them prefill.
    pub fn run(seed: u64, replicas: RangeInclusive<u32>, roles_follow_load: bool) -> Self {
        let group = GroupSetup { max_running: MAX_RUNNING, ..GroupSetup::new(Role::Both, 1, KV_TOKENS) };
        let mut setup = Setup::new(vec![group; *replicas.end() as usize]);
        // Slow ranks keep the number of steps in a day small.
        setup.speed.one_token_step_s = 0.4;
        setup.speed.token_s = 0.01;
        let mut day = Self { cluster: Cluster::start(&setup, seed), roles: Vec::new() };
        let mut scaler = Autoscaler::default();
        let mut serving = [Role::Decode, Role::Prefill].repeat(*replicas.start() as usize / 2);
        let mut change = Some((0, serving.clone()));
        for second in 0..DAY_S {
            if let Some((_, roles)) = change.take_if(|(ready_at, _)| *ready_at <= second) {
                day.cluster.set_replicas(&roles);
                serving = roles;
            }
            day.serve_for_a_second(second);
            if change.is_none() {
                let (bounds, now) = ((replicas.clone(), roles_follow_load), Time(second * SECOND));
                let wanted = scaler.observe(&ScalingConfig::default(), bounds, day.readings(&serving), now);
                change = wanted.map(|roles| (second + START_UP_S * u32::from(roles.len() > serving.len()), roles));
            }
            day.roles.push(change.as_ref().map_or(&serving, |(_, roles)| roles).clone());
        }
        day.cluster.settle();
        day
    }

    fn serve_for_a_second(&mut self, second: u32) {
        for workload in &WORKLOADS {
            // Ten chances make the arrivals nearly Poisson.
            for _ in 0..10 {
                if self.cluster.random().f64() < workload.rate(second) / 10.0 {
                    self.cluster.ask(workload.prompt_tokens, workload.output_tokens);
                }
            }
        }
        if (second + 1).is_multiple_of(KILL_EVERY_S) {
            self.cluster.inject(Fault::Kill { group: 0, rank: 0 });
        }
        self.cluster.run_for(SECOND);
    }

    fn readings(&self, roles: &[Role]) -> Vec<Reading> {
        let read = |(group, role)| Reading::new(role, &self.cluster.scheduling(group), MAX_RUNNING, KV_TOKENS.into());
        roles.iter().copied().enumerate().map(read).collect()
    }

    pub fn replicas_at(&self, second: usize, role: Role) -> usize {
        self.roles[second].iter().filter(|own| **own == role).count()
    }

    /// Each time that a role gained or lost replicas: the second, and whether it gained.
    pub fn changes(&self, role: Role) -> Vec<(usize, bool)> {
        let count = |second| self.replicas_at(second, role);
        let changed = (1..self.roles.len()).filter(|&second| count(second) != count(second - 1));
        changed.map(|second| (second, count(second) > count(second - 1))).collect()
    }

    pub fn mean_replicas(&self) -> f64 {
        self.roles.iter().map(Vec::len).sum::<usize>() as f64 / self.roles.len() as f64
    }

    /// The wait for a first token that 99% of the requests which were served stayed within.
    pub fn slow_first_token(&self) -> Duration {
        let mut waits = Vec::from_iter(self.cluster.clients().iter().filter_map(|client| client.first_token_wait()));
        waits.sort();
        waits[waits.len() * 99 / 100]
    }

    pub fn share_served(&self) -> f64 {
        let clients = self.cluster.clients();
        clients.iter().filter(|client| client.is_served()).count() as f64 / clients.len() as f64
    }
}
