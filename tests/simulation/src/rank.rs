//! A rank's process: the real bookkeeping, and pages that the toy model really reads and writes.
//!
//! A step touches its pages only as it ends. That is the worst moment, if they were given to someone else too soon.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_core::protocol::{
    Activity, Chunk, Command, Heartbeat, Mask, MaskedSample, Plan, Produced, RankHeads, StepResult, TransferNote, Work,
};
use bulkhead_core::rank::{Inbox, PagePart, Sequences};
use bulkhead_core::scheduler::{CostModel, Load};
use bulkhead_core::{AttemptId, Epoch, GroupId, PageId, Parallelism, StepId, Token, kv, scheduler, supervision};

use crate::disk::Disk;
use crate::network::{Lane, Mail, Network, ToGroup, ToRank};
use crate::setup::{GroupSetup, Speed};
use crate::toy;

/// A step takes up to this much more or less than its cost.
const JITTER: f64 = 0.1;

const SLOWEST_COPY: Duration = Duration::from_millis(30);

pub(crate) struct Crashed;

/// Each slot's cells.
pub(crate) type HostTier = Rc<RefCell<HashMap<u32, Vec<u64>>>>;

/// For each piece of work.
type Readings = Vec<Vec<u64>>;

/// Its targets are garbage from when it starts until it is over.
struct Task {
    copy_id: u64,
    to_host: bool,
    pairs: Vec<(PageId, u32)>,
}

pub(crate) struct Rank {
    pub pid: u64,
    /// What has piled up since SIGSTOP.
    pub frozen: Option<Vec<ToRank>>,
    /// It answers, but its next step will never end.
    pub is_stuck: bool,
    group: GroupId,
    index: usize,
    parallelism: Parallelism,
    /// Its heads and its layers.
    part: [Range<u32>; 2],
    columns: usize,
    cost: CostModel,
    /// For each page, for each head, for each layer, for each token.
    cells: Vec<u64>,
    page_tokens: usize,
    host_tier: HostTier,
    tasks: VecDeque<Task>,
    disk: Disk,
    /// Stores and fetches, which touch their pages only as they end.
    disk_tasks: VecDeque<Command>,
    epoch: Option<Epoch>,
    sequences: Sequences,
    inbox: Inbox,
    plans: VecDeque<Plan>,
    masks: VecDeque<Vec<Mask>>,
    doing: Doing,
    progress: u64,
    /// What each rank has read, of those that have computed a step.
    parts: BTreeMap<(Epoch, StepId), BTreeMap<usize, Readings>>,
    /// Chunks that have no answer yet, with the send that each is part of.
    puts: BTreeMap<u64, (Epoch, AttemptId, u32)>,
}

enum Doing {
    Loading,
    Nothing,
    Computing(StepId, Vec<Work>),
    Gathering(StepId, Vec<Work>),
}

pub(crate) fn address(group: GroupId, rank: usize) -> String {
    format!("{group}/{rank}")
}

pub(crate) fn answer_put((group, rank): (GroupId, usize), put: u64, error: Option<String>, network: &mut Network) {
    network.risk(None, || Mail::Rank(group, rank, ToRank::PutAnswered { put, error: error.clone() }));
}

impl Rank {
    pub fn spawn(
        group: GroupId,
        index: usize,
        setup: &GroupSetup,
        speed: Speed,
        (host_tier, disk): (HostTier, Disk),
        network: &mut Network,
    ) -> Self {
        let pid = network.unique();
        let part = toy::part(index, setup.parallelism);
        let columns = toy::columns(&part).count();
        let page_tokens = setup.layout.page_tokens as usize;
        let load = speed.load.mul_f64(1.0 + JITTER * network.random.f64());
        network.after(load, Mail::Rank(group, index, ToRank::Loaded { pid }));
        Self {
            pid,
            frozen: None,
            is_stuck: false,
            group,
            index,
            parallelism: setup.parallelism,
            cost: speed.cost(),
            cells: vec![0; setup.cache().device_pages as usize * columns * page_tokens],
            page_tokens,
            host_tier,
            tasks: VecDeque::new(),
            disk,
            disk_tasks: VecDeque::new(),
            epoch: None,
            sequences: Sequences::default(),
            inbox: Inbox::new(part[0].clone(), part[1].clone()),
            plans: VecDeque::new(),
            masks: VecDeque::new(),
            doing: Doing::Loading,
            progress: 0,
            parts: BTreeMap::new(),
            puts: BTreeMap::new(),
            part,
            columns,
        }
    }

    pub fn receive(&mut self, message: ToRank, network: &mut Network) -> Result<(), Crashed> {
        if let Some(pile) = &mut self.frozen {
            pile.push(message);
            return Ok(());
        }
        match message {
            ToRank::Command { pid, epoch, command } if pid == self.pid => self.obey(epoch, command, network),
            ToRank::Loaded { pid } if pid == self.pid && !self.is_stuck => {
                self.doing = Doing::Nothing;
                self.tell(ToGroup::Supervisor(supervision::Event::Loaded { rank: self.index }), network);
            }
            ToRank::Computed { pid, epoch } if pid == self.pid && self.epoch == Some(epoch) && !self.is_stuck => {
                self.compute(epoch, network)?;
            }
            ToRank::Copied { pid, epoch } if pid == self.pid && self.epoch == Some(epoch) => self.copy(epoch, network),
            ToRank::CopiedWithDisk { pid, epoch } if pid == self.pid && self.epoch == Some(epoch) => {
                self.copy_with_disk(epoch, network)
            }
            ToRank::Part { epoch, step, rank, readings } => {
                _ = self.parts.entry((epoch, step)).or_default().insert(rank, readings)
            }
            ToRank::Chunk { from, put, chunk, cells } => {
                answer_put(from, put, self.take(&chunk, &cells, network).err(), network)
            }
            ToRank::PutAnswered { put, error } => self.put_answered(put, error, network),
            ToRank::Command { .. }
            | ToRank::Loaded { .. }
            | ToRank::Computed { .. }
            | ToRank::Copied { .. }
            | ToRank::CopiedWithDisk { .. } => {}
        }
        self.go_on(network);
        Ok(())
    }

    fn obey(&mut self, epoch: Epoch, command: Command, network: &mut Network) {
        match command {
            Command::Probe {} => {
                let heartbeat = self.heartbeat();
                self.tell(ToGroup::Supervisor(supervision::Event::Heartbeat { rank: self.index, heartbeat }), network);
            }
            Command::Join { .. } => {
                self.epoch = Some(epoch);
                self.sequences = Sequences::default();
                self.parts.retain(|(of, _), _| *of >= epoch);
            }
            _ if self.epoch != Some(epoch) => {}
            Command::Leave {} => {
                self.epoch = None;
                self.plans.clear();
                self.masks.clear();
                self.tasks.clear();
                self.disk_tasks.clear();
                self.inbox.close_all();
                if !(self.is_stuck && matches!(self.doing, Doing::Computing(..))) {
                    self.doing = Doing::Nothing;
                }
            }
            Command::Step { plan } => self.plans.push_back(plan),
            Command::Masks { masks } => self.masks.push_back(masks),
            Command::ReleaseMemory { pages } => {
                self.sequences = Sequences::default();
                pages.into_iter().for_each(|page| self.page(page).fill(0));
            }
            Command::Expect { attempt, pages } => {
                self.inbox.expect(attempt, pages);
                self.note(epoch, TransferNote::Expecting { attempt }, network);
            }
            Command::Copy { copy_id, to_host, pages, slots } => {
                let pairs: Vec<_> = pages.into_iter().zip(slots).collect();
                for &(page, slot) in &pairs {
                    match to_host {
                        true => _ = self.host_tier.borrow_mut().insert(slot, vec![0; self.columns * self.page_tokens]),
                        false => self.page(page).fill(0),
                    }
                }
                self.tasks.push_back(Task { copy_id, to_host, pairs });
                let wait = SLOWEST_COPY.mul_f64(network.random.f64());
                let copied = ToRank::Copied { pid: self.pid, epoch };
                network.after(wait, Mail::Rank(self.group, self.index, copied));
            }
            task @ (Command::Store { .. } | Command::Fetch { .. }) => {
                self.disk_tasks.push_back(task);
                let copied = ToRank::CopiedWithDisk { pid: self.pid, epoch };
                let wait = SLOWEST_COPY.mul_f64(network.random.f64());
                network.after(wait, Mail::Rank(self.group, self.index, copied));
            }
            Command::ClearDisk {} => self.disk.lose(|| true),
            Command::Reload { .. } | Command::Exit {} => unreachable!("only a supervisor's actor sends these"),
            Command::Close { attempt } => self.inbox.close(attempt),
            Command::Send { attempt, first, pages, routes } => {
                routes.iter().for_each(|route| self.put((epoch, attempt, first), &pages, route, network));
            }
        }
    }

    fn heartbeat(&mut self) -> Heartbeat {
        let activity = match self.doing {
            Doing::Nothing if self.plans.is_empty() => Activity::Idle,
            Doing::Nothing => Activity::WaitingForPeers,
            Doing::Loading | Doing::Computing(..) => Activity::Computing,
            Doing::Gathering(..) => Activity::WaitingForPeers,
        };
        self.progress += u64::from(activity == Activity::Computing && !self.is_stuck);
        Heartbeat { progress: self.progress, activity }
    }

    /// Whether every rank of the first stages has computed a step.
    fn have_computed(&self, stages: usize, key: (Epoch, StepId)) -> bool {
        (0..stages * self.parallelism.tp)
            .all(|rank| self.parts.get(&key).is_some_and(|parts| parts.contains_key(&rank)))
    }

    /// Ends the step if every part of its collective is in, and then begins the next.
    fn go_on(&mut self, network: &mut Network) {
        let Some(epoch) = self.epoch else { return };
        let (stage, samples) = (self.parallelism.stage_of(self.index), self.parallelism.samples(self.index));
        let is_masked = |work: &[Work]| samples && work.iter().any(|work| work.is_masked);
        if let Doing::Gathering(step, work) = &self.doing
            && self.have_computed(stage + 1, (epoch, *step))
            && !(self.masks.is_empty() && is_masked(work))
        {
            let masks = self.masks.pop_front_if(|_| is_masked(work)).unwrap_or_default();
            let (step, parts) = (*step, self.parts.remove(&(epoch, *step)).unwrap_or_default());
            let own_pool = self.parallelism.ranks_of(self.parallelism.pool_of(self.index));
            let parts = Vec::from_iter(own_pool.filter_map(|rank| parts.get(&rank)));
            let mut produced = vec![Produced::default(); work.len()];
            for (index, work) in work.iter().enumerate().filter(|_| samples) {
                let sequence = self.sequences.get_mut(work.sequence);
                let rows = if work.end as usize == sequence.tokens.len() { 1 + work.draft_tokens.len() } else { 0 };
                for row in 0..rows {
                    let sample = MaskedSample { sequence: work.sequence, depth: row as u32 };
                    let mask = masks.iter().find(|mask| mask.samples.contains(&sample)).map(|it| it.allowed[0]);
                    if !work.goes_on_after(&produced[index].tokens) || work.is_masked && mask.is_none() {
                        break;
                    }
                    let readings = parts.iter().flat_map(|part| part[index].iter().copied().skip(row).step_by(rows));
                    let id = toy::sample(readings.collect(), sequence.sampling.seed ^ u64::from(mask.unwrap_or(0)));
                    sequence.tokens.push(id);
                    produced[index].tokens.push(Token { id, ..Token::default() });
                }
                if let Some(drafting) = work.drafting.filter(|_| !produced[index].tokens.is_empty()) {
                    assert!(self.plans.is_empty(), "a step was sent behind one that the drafter follows");
                    // It is right for the requests that mostly repeat themselves.
                    produced[index].draft_tokens = vec![Token::default(); drafting.tokens as usize];
                }
            }
            let event = scheduler::Event::Stepped { rank: self.index, result: StepResult { step, produced } };
            self.tell(ToGroup::Scheduler(epoch, event), network);
            self.doing = Doing::Nothing;
        }
        if matches!(self.doing, Doing::Nothing)
            && self.plans.front().is_some_and(|plan| self.have_computed(stage, (epoch, plan.step)))
            && let Some(plan) = self.plans.pop_front()
        {
            let rows: u32 = plan.work.iter().map(Work::rows).sum();
            assert!(plan.joint.map_or(self.parallelism.pools() == 1, |joint| rows <= joint.rows), "{plan:?}");
            let (step, work, mut load) = (plan.step, self.sequences.apply(plan), Load::step());
            work.iter().for_each(|work| load += Load::span(work.start..work.end + work.draft_tokens.len() as u32, 1));
            let seconds = self.cost.seconds(load) / self.parallelism.pp as f64
                * (1.0 + JITTER * (2.0 * network.random.f64() - 1.0));
            let computed = ToRank::Computed { pid: self.pid, epoch };
            network.after(Duration::from_secs_f64(seconds), Mail::Rank(self.group, self.index, computed));
            self.doing = Doing::Computing(step, work);
        }
    }

    fn compute(&mut self, epoch: Epoch, network: &mut Network) -> Result<(), Crashed> {
        let Doing::Computing(step, work) = std::mem::replace(&mut self.doing, Doing::Nothing) else {
            unreachable!("a step's timer outlives the step only if its epoch has ended")
        };
        let mut readings = vec![Vec::new(); work.len()];
        for (work, readings) in work.iter().zip(&mut readings) {
            let sequence = self.sequences.get(work.sequence);
            let positions = work.start as usize..work.end as usize;
            if sequence.tokens[positions.clone()].contains(&toy::POISON) {
                return Err(Crashed);
            }
            for image in sequence.images.iter().filter(|image| image.overlaps(&(work.start..work.end))) {
                let is_whole = image.positions.start <= work.start && work.end == image.positions.end;
                assert!(work.has_image && (is_whole || !image.is_bidirectional), "{work:?} cuts {image:?}");
            }
            for (local, head) in toy::columns(&self.part).enumerate() {
                let size = self.page_tokens;
                let cells = &mut self.cells;
                let start = |page: &PageId| (page.0 as usize * self.columns + local) * size;
                let at = |position: usize| start(&sequence.pages[position / size]) + position % size;
                let state: Vec<_> = sequence.state.iter().map(start).collect();
                work.restore.iter().zip(&state).for_each(|(from, &to)| cells[to] = cells[start(from)]);
                for (position, &token) in
                    (positions.start..).zip(sequence.tokens[positions.clone()].iter().chain(&work.draft_tokens))
                {
                    // A state has a piece of the last cell in each of its pages.
                    let from_state = state.iter().map(|&at| cells[at]).reduce(u64::wrapping_add);
                    let from_state = from_state.filter(|_| position <= positions.end);
                    let before = position.checked_sub(1).map(|before| from_state.unwrap_or(cells[at(before)]));
                    cells[at(position)] = toy::cell(head, before, toy::input(token, position, &sequence.images));
                    state
                        .iter()
                        .filter(|_| position < positions.end)
                        .zip(toy::pieces(cells[at(position)], state.len()))
                        .for_each(|(&at, it)| cells[at] = it);
                }
                work.save.iter().zip(&state).for_each(|(to, &from)| cells[start(to)] = cells[from]);
                if positions.end == sequence.tokens.len() {
                    let read = |end| toy::attend((0..end).map(|position| cells[at(position)]));
                    readings.extend((positions.end..=positions.end + work.draft_tokens.len()).map(read));
                }
            }
        }
        let first = self.index - self.index % self.parallelism.tp;
        for peer in (first..self.parallelism.ranks()).filter(|peer| *peer != self.index) {
            let part = ToRank::Part { epoch, step, rank: self.index, readings: readings.clone() };
            network.after(Duration::ZERO, Mail::Rank(self.group, peer, part));
        }
        self.parts.entry((epoch, step)).or_default().insert(self.index, readings);
        self.progress += 1;
        self.doing = Doing::Gathering(step, work);
        Ok(())
    }

    fn copy(&mut self, epoch: Epoch, network: &mut Network) {
        let Task { copy_id, to_host, pairs } = self.tasks.pop_front().expect("each task has one timer");
        let host_tier = Rc::clone(&self.host_tier);
        for (page, slot) in pairs {
            let page = self.page(page);
            match to_host {
                true => _ = host_tier.borrow_mut().insert(slot, page.to_vec()),
                false => page.copy_from_slice(&host_tier.borrow()[&slot]),
            }
        }
        self.note(epoch, TransferNote::Copied { copy_id }, network);
    }

    fn copy_with_disk(&mut self, epoch: Epoch, network: &mut Network) {
        let (disk, columns) = (self.disk.clone(), Vec::from_iter(toy::columns(&self.part)));
        let note = match self.disk_tasks.pop_front().expect("each task has one timer") {
            Command::Store { copy_id, keys, pages, state } => {
                let names = keys[keys.len() - pages.len()..].iter().map(|key| (*key, None));
                let names = names.chain((0..state.len()).map(|index| (keys[keys.len() - 1], Some(index))));
                names
                    .zip(pages.iter().chain(&state))
                    .for_each(|(name, page)| disk.write(name, &columns, self.page(*page)));
                TransferNote::Copied { copy_id }
            }
            Command::Fetch { copy_id, keys, pages, state, .. } => {
                let mut found = Vec::from_iter(keys.iter().map_while(|key| disk.read((*key, None), &columns)));
                let checkpoint = |key| {
                    (0..state.len()).map(|index| disk.read((key, Some(index)), &columns)).collect::<Option<Vec<_>>>()
                };
                let last = (0..found.len()).rev().find_map(|index| Some((index + 1, checkpoint(keys[index])?)));
                let (count, checkpoint) = last.unwrap_or_default();
                found.truncate(count);
                let filled = pages.iter().zip(found).chain(state.iter().zip(checkpoint));
                filled.for_each(|(page, cells)| self.page(*page).copy_from_slice(&cells));
                TransferNote::Fetched { copy_id, pages: count as u32 }
            }
            _ => unreachable!("nothing else is queued"),
        };
        self.note(epoch, note, network);
    }

    fn put(&mut self, send: (Epoch, AttemptId, u32), pages: &[PageId], route: &RankHeads, network: &mut Network) {
        let RankHeads { heads, bytes, .. } = route.clone();
        let part = self.inbox.locate(&heads, &bytes).expect("a rank sends what it has");
        let cells = Vec::from_iter(self.places(pages, &part).into_iter().map(|place| self.cells[place]));
        let chunk = Chunk { attempt: send.1, pages: send.2..send.2 + pages.len() as u32, heads, bytes };
        let (group, rank) = route.address.split_once('/').expect("`address` wrote it");
        let group = GroupId(group.parse().expect("a number"));
        let rank = rank.parse().expect("a number");
        let from = (self.group, self.index);
        let put = network.unique();
        self.puts.insert(put, send);
        let message = ToRank::Chunk { from, put, chunk, cells };
        network.risk(None, || Mail::Rank(group, rank, message.clone()));
    }

    fn put_answered(&mut self, put: u64, error: Option<String>, network: &mut Network) {
        let Some(send @ (epoch, attempt, first)) = self.puts.remove(&put) else { return };
        if error.is_some() {
            self.puts.retain(|_, other| *other != send);
        }
        if !self.puts.values().any(|other| *other == send) {
            self.note(epoch, TransferNote::Sent { attempt, first, error }, network);
        }
    }

    fn take(&mut self, chunk: &Chunk, cells: &[u64], network: &mut Network) -> Result<(), String> {
        let delivery = self.inbox.accept(chunk).map_err(|why| why.to_string())?;
        self.places(&delivery.pages, &delivery.part)
            .into_iter()
            .zip(cells)
            .for_each(|(at, cell)| self.cells[at] = *cell);
        if let Some(epoch) = self.epoch.filter(|_| delivery.completes) {
            self.note(epoch, TransferNote::Received { attempt: chunk.attempt }, network);
        }
        Ok(())
    }

    fn page(&mut self, page: PageId) -> &mut [u64] {
        let size = self.columns * self.page_tokens;
        &mut self.cells[page.0 as usize * size..][..size]
    }

    fn places(&self, pages: &[PageId], PagePart { heads, bytes }: &PagePart) -> Vec<usize> {
        let first = |page: &PageId, head: usize| page.0 as usize * self.columns + head * self.part[1].len();
        let firsts = pages.iter().flat_map(|page| heads.clone().map(|head| first(page, head)));
        firsts
            .flat_map(|first| (first + bytes.start) * self.page_tokens..(first + bytes.end) * self.page_tokens)
            .collect()
    }

    fn note(&self, epoch: Epoch, note: TransferNote, network: &mut Network) {
        self.tell(ToGroup::Kv(epoch, kv::Event::Rank { rank: self.index, note }), network);
    }

    fn tell(&self, message: ToGroup, network: &mut Network) {
        network.send(Some(Lane::FromRank(self.group, self.index)), Mail::Group(self.group, message));
    }
}
