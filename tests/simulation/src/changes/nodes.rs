//! Node agents in virtual time. Each follows the latest plan that it has heard of, and serves streams.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bulkhead_core::change::{AgentStatus, Failure, GroupStatus};
use bulkhead_core::{AgentId, Fingerprint, GroupId, Time};

use super::plan::{File, Plan, PlannedAgent, PlannedGroup};

pub const STEP: Duration = Duration::from_millis(50);
const GOSSIP_STEPS: u64 = 20;
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(3);

struct Agent {
    node: String,
    plan: Plan,
    /// A successor stops then, unless a plan has taken it in.
    on_trial_until: Option<Time>,
    groups: BTreeMap<GroupId, Group>,
    /// When its router's last stream ends, once it is retiring.
    stops_at: Option<Time>,
}

struct Group {
    planned: PlannedGroup,
    fingerprint: Fingerprint,
    loaded_at: Time,
    /// When each ends.
    streams: Vec<Time>,
}

pub struct Nodes {
    pub now: Time,
    pub random: fastrand::Rng,
    /// Each node's memory.
    pub capacity: u32,
    /// The nodes that nothing reaches. Their agents go on.
    pub cut_off: BTreeSet<String>,
    /// The fingerprints of streams whose group was stopped under them, and that no running group could take.
    pub stranded: Vec<Fingerprint>,
    agents: BTreeMap<AgentId, Agent>,
    steps: u64,
}

impl Nodes {
    /// Returns once the groups serve.
    pub fn launch(file: &File, capacity: u32, seed: u64) -> Self {
        let mut nodes = Self {
            now: Time::default(),
            random: fastrand::Rng::with_seed(seed),
            capacity,
            cut_off: BTreeSet::new(),
            stranded: Vec::new(),
            agents: BTreeMap::new(),
            steps: 0,
        };
        let empty = Plan { version: 0, stamp: 0, file: file.clone(), agents: Vec::new(), groups: Vec::new() };
        let agents = file.nodes.iter().map(|node| nodes.start_agent(node, file, &empty)).collect();
        let plan = empty.revise(file, agents, &mut nodes.random).expect("every node has an agent");
        nodes.publish(plan, &[], false).expect("nothing has failed yet");
        nodes.run_for(Duration::from_secs(3));
        nodes
    }

    pub fn start_agent(&mut self, node: &str, file: &File, plan: &Plan) -> PlannedAgent {
        let id = AgentId(self.random.u32(..));
        let agent = Agent {
            node: node.into(),
            plan: plan.clone(),
            on_trial_until: Some(self.now + ADOPTION_TIMEOUT),
            groups: BTreeMap::new(),
            stops_at: None,
        };
        self.agents.insert(id, agent);
        PlannedAgent { id, node: node.into(), release: file.release, fingerprint: file.fingerprint, is_retiring: false }
    }

    pub fn lose(&mut self, node: &str) {
        self.agents.retain(|_, agent| agent.node != node);
    }

    fn reachable(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values().filter(|agent| !self.cut_off.contains(&agent.node))
    }

    pub fn answers(&self, id: AgentId) -> bool {
        self.agents.get(&id).is_some_and(|agent| !self.cut_off.contains(&agent.node))
    }

    pub fn latest_plan(&self) -> Option<&Plan> {
        self.reachable().map(|agent| &agent.plan).max_by_key(|plan| plan.order())
    }

    /// The first agent that answers decides between rival changes. If `is_cut_short`, no other hears of it.
    pub fn publish(&mut self, mut plan: Plan, silent: &[AgentId], is_cut_short: bool) -> Result<Plan, Failure> {
        plan.version += 1;
        plan.stamp = self.random.u64(..);
        for agent in &plan.agents {
            assert!(plan.memory_on(&agent.node) <= self.capacity, "node {} is out of memory", agent.node);
        }
        let listeners = plan.agents.iter().map(|agent| agent.id).filter(|id| !silent.contains(id) && self.answers(*id));
        let listeners: Vec<_> = listeners.take(if is_cut_short { 1 } else { usize::MAX }).collect();
        let first = listeners.first().ok_or(Failure::Other("no node agent answers".into()))?;
        if self.agents[first].plan.version >= plan.version {
            return Err(Failure::Overtaken);
        }
        for agent in self.agents.iter_mut().filter(|(id, _)| listeners.contains(id)).map(|(_, agent)| agent) {
            if agent.plan.version < plan.version {
                agent.plan = plan.clone();
            }
        }
        Ok(plan)
    }

    pub fn status(&self, id: AgentId) -> Result<AgentStatus, String> {
        if !self.answers(id) {
            return Err("it is silent".into());
        }
        let groups = self.reachable().flat_map(|agent| &agent.groups);
        let groups = groups.map(|(id, group)| (*id, group.status(self.now))).collect();
        Ok(AgentStatus { plan_version: self.agents[&id].plan.version, groups })
    }

    /// The names of the groups that take new requests.
    pub fn serving(&self) -> BTreeSet<String> {
        let groups = self.agents.values().flat_map(|agent| agent.groups.values());
        groups.filter(|group| group.serves(self.now)).map(|group| group.planned.entry.name.clone()).collect()
    }

    /// Every agent has one plan, which is that of `file`, and nothing else runs.
    pub fn assert_runs(&self, file: &File) {
        let plan = self.latest_plan().expect("an agent is left");
        assert!(self.agents.values().all(|agent| agent.plan == *plan), "the agents have different plans");
        assert_eq!(Vec::from_iter(self.agents.keys()), sorted(plan.agents.iter().map(|agent| &agent.id)));
        assert_eq!(sorted(plan.agents.iter().map(|agent| &agent.node)), sorted(file.nodes.iter()));
        assert!(plan.agents.iter().all(|it| (it.release, it.fingerprint) == (file.release, file.fingerprint)));
        let running: Vec<_> = self.agents.values().flat_map(|agent| agent.groups.values()).collect();
        assert_eq!(running.len(), file.groups.len());
        assert!(running.iter().all(|group| group.serves(self.now) && file.groups.contains(&group.planned.entry)));
        assert_eq!(self.serving().len(), file.groups.len());
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.step();
        }
    }

    pub fn step(&mut self) {
        self.now = self.now + STEP;
        self.steps += 1;
        if self.steps.is_multiple_of(GOSSIP_STEPS)
            && let Some(latest) = self.latest_plan().cloned()
        {
            let reachable = self.agents.values_mut().filter(|agent| !self.cut_off.contains(&agent.node));
            reachable.for_each(|agent| agent.plan = latest.clone());
        }
        let mut stopped = Vec::new();
        self.agents.retain(|id, agent| agent.follow_plan(*id, self.now, &mut self.random, &mut stopped));
        for Group { fingerprint, streams, .. } in stopped.into_iter().filter(|group| !group.streams.is_empty()) {
            let mut groups = self.agents.values_mut().flat_map(|agent| agent.groups.values_mut());
            match groups.find(|group| group.fingerprint == fingerprint && group.serves(self.now)) {
                Some(group) => group.streams.extend(streams),
                None => self.stranded.push(fingerprint),
            }
        }
    }
}

impl Agent {
    /// Returns whether it still runs.
    fn follow_plan(&mut self, id: AgentId, now: Time, random: &mut fastrand::Rng, stopped: &mut Vec<Group>) -> bool {
        let Some(own) = self.plan.agent(id) else { return self.on_trial_until.is_some_and(|end| now < end) };
        self.on_trial_until = None;
        stopped.extend(self.groups.extract_if(.., |id, _| self.plan.group(*id).is_none()).map(|(_, group)| group));
        for planned in self.plan.groups.iter().filter(|group| group.agent == id) {
            let group = self.groups.entry(planned.id).or_insert_with(|| Group {
                planned: planned.clone(),
                fingerprint: own.fingerprint,
                loaded_at: now + Duration::from_millis(random.u64(100..2000)),
                streams: Vec::new(),
            });
            group.planned.is_draining = planned.is_draining;
            group.streams.retain(|end| *end > now);
            if group.serves(now) && random.u8(..16) == 0 {
                group.streams.push(now + Duration::from_millis(random.u64(..3000)));
            }
        }
        if own.is_retiring {
            assert!(self.groups.is_empty(), "an agent was retired while it had a group");
            self.stops_at.get_or_insert_with(|| now + Duration::from_millis(random.u64(..2000)));
        }
        self.stops_at.is_none_or(|end| now < end)
    }
}

impl Group {
    fn status(&self, now: Time) -> GroupStatus {
        if now < self.loaded_at {
            GroupStatus::Starting { requests: 0 }
        } else if self.planned.entry.fails_to_load {
            GroupStatus::Failed { cause: "its weights do not load".into() }
        } else {
            GroupStatus::Ready { requests: self.streams.len() as u32 }
        }
    }

    fn serves(&self, now: Time) -> bool {
        now >= self.loaded_at && !self.planned.entry.fails_to_load && !self.planned.is_draining
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items
}
