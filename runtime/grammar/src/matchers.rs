//! Follows a group's outputs through their grammars. Where one stands follows from its tokens, so a replay rebuilds it.
//!
//! The choices of a request share a worker, and so its limit on memory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::scheduler::{MatcherOrder, NextMask};
use bulkhead_core::{AttemptId, Finish, Tenant};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::Workers;
use crate::wire::{Answer, Step, Task, Verdict};
use crate::workers::{TRIES, Worker};

/// Of processor time. The router has compiled it in a second, and llguidance's own count ends a mask far sooner.
const MAX_COMPILE: Duration = Duration::from_secs(4);
const MAX_MASK: Duration = Duration::from_secs(2);
/// After a mask that took this long, a worker's next one waits for its turn in the slow lane.
const SLOW_MASK: Duration = Duration::from_millis(10);
/// Looking ahead copies a lexer, which must not take a larger worker past its limit.
const MOST_BYTES_TO_LOOK_AHEAD: u64 = 32 << 20;

type Answerer = Arc<dyn Fn(AttemptId, NextMask) + Send + Sync>;
type Key = ((Tenant, String), Arc<str>);

pub struct Matchers {
    runtime: tokio::runtime::Handle,
    workers: Workers,
    answer: Answerer,
    requests: HashMap<Key, Arc<Handle>>,
    outputs: HashMap<AttemptId, Arc<Handle>>,
}

/// Dropping it stops the work.
struct Handle {
    key: Key,
    orders: mpsc::UnboundedSender<MatcherOrder>,
    task: AbortHandle,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Matchers {
    /// Its tasks run on `runtime`, which must outlive `workers`: a worker dies with the thread that started it.
    pub fn new(
        workers: Workers,
        runtime: tokio::runtime::Handle,
        answer: impl Fn(AttemptId, NextMask) + Send + Sync + 'static,
    ) -> Self {
        Self { workers, runtime, answer: Arc::new(answer), requests: HashMap::new(), outputs: HashMap::new() }
    }

    pub fn obey(&mut self, order: MatcherOrder) {
        match &order {
            MatcherOrder::Open { attempt, request, grammar, .. } => {
                let handle = self.requests.entry((request.clone(), Arc::clone(grammar))).or_insert_with_key(|key| {
                    let (orders, inbox) = mpsc::unbounded_channel();
                    let request = Request::new(self.workers.clone(), key, Arc::clone(&self.answer));
                    Arc::new(Handle {
                        key: key.clone(),
                        orders,
                        task: self.runtime.spawn(request.serve(inbox)).abort_handle(),
                    })
                });
                self.outputs.insert(*attempt, Arc::clone(handle));
                _ = handle.orders.send(order);
            }
            MatcherOrder::Advance { attempt, .. } => _ = self.outputs[attempt].orders.send(order),
            MatcherOrder::Close { attempt } => {
                let handle = self.outputs.remove(attempt).expect("only an open matcher is closed");
                _ = handle.orders.send(order);
                // The other is that of the table of requests.
                if Arc::strong_count(&handle) == 2 {
                    self.requests.remove(&handle.key);
                }
            }
        }
    }
}

struct Request {
    workers: Workers,
    tenant: Tenant,
    grammar: Arc<str>,
    answer: Answerer,
    worker: Option<Worker>,
    outputs: HashMap<AttemptId, Output>,
    /// Those that are owed an answer. They take turns, a mask at a time.
    owed: VecDeque<AttemptId>,
    is_slow: bool,
    /// The workers that have been lost since the last answer.
    losses: u32,
    /// It then has no worker, and all its outputs end so.
    failure: Option<Finish>,
}

struct Output {
    tokens: Vec<u32>,
    draft: Vec<u32>,
    /// How many of its masks the present worker has computed. The first is before any token.
    masks: usize,
}

impl Request {
    fn new(workers: Workers, ((tenant, _), grammar): &Key, answer: Answerer) -> Self {
        Self {
            workers,
            tenant: *tenant,
            grammar: Arc::clone(grammar),
            answer,
            worker: None,
            outputs: HashMap::new(),
            owed: VecDeque::new(),
            is_slow: false,
            losses: 0,
            failure: None,
        }
    }

    async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<MatcherOrder>) {
        while let Some(order) = orders.recv().await {
            self.obey(order);
            while let Some(attempt) = self.owed.pop_front() {
                match self.step(attempt).await {
                    Some(next_mask) => (self.answer)(attempt, next_mask),
                    None => self.owed.push_back(attempt),
                }
                std::iter::from_fn(|| orders.try_recv().ok()).for_each(|order| self.obey(order));
            }
        }
    }

    fn obey(&mut self, order: MatcherOrder) {
        match order {
            MatcherOrder::Open { attempt, output, .. } => {
                self.outputs.insert(attempt, Output { tokens: output, draft: Vec::new(), masks: 0 });
                self.owed.push_back(attempt);
            }
            MatcherOrder::Advance { attempt, tokens, draft } => {
                self.outputs.entry(attempt).and_modify(|output| {
                    output.tokens.extend(tokens);
                    output.draft = draft;
                });
                self.owed.push_back(attempt);
            }
            MatcherOrder::Close { attempt } => {
                self.outputs.remove(&attempt);
                self.owed.retain(|other| *other != attempt);
                self.worker.iter_mut().for_each(|worker| worker.closed.push(attempt.0));
            }
        }
    }

    /// Computes an output's next mask. It is `None` until that is the one after its last token.
    async fn step(&mut self, attempt: AttemptId) -> Option<NextMask> {
        if let Some(failure) = self.failure {
            return Some(Err(failure));
        }
        let Output { tokens, draft, masks } = &self.outputs[&attempt];
        let token = masks.checked_sub(1).map(|last| tokens[last]);
        let wants_mask = *masks == tokens.len();
        let is_small = self.worker.as_ref().is_some_and(|worker| worker.bytes < MOST_BYTES_TO_LOOK_AHEAD);
        let draft = if wants_mask && is_small && !self.is_slow { draft.clone() } else { Vec::new() };
        let outcome = self.run(Step { output: attempt.0, token, wants_mask, draft }).await;
        match outcome.as_ref().map(Answer::verdict) {
            Ok(Verdict::Done) => {
                self.outputs.entry(attempt).and_modify(|output| output.masks += 1);
                let answer = outcome.ok().filter(|_| wants_mask)?;
                self.losses = 0;
                return Some(Ok(answer.masks.into_iter().map(|mask| mask.bits).collect()));
            }
            Ok(Verdict::Failed) => return Some(Err(Finish::Stuck)),
            Ok(Verdict::OverTime | Verdict::OverMemory) => self.failure = Some(Finish::TooCostly),
            Err(_) => {
                self.losses += 1;
                self.failure = (self.losses >= TRIES).then_some(Finish::MatcherLost);
                self.outputs.values_mut().for_each(|output| output.masks = 0);
            }
        }
        self.worker = None;
        None
    }

    async fn run(&mut self, step: Step) -> io::Result<Answer> {
        let _turn = if self.is_slow { Some(self.workers.slow_lane().acquire(self.tenant).await) } else { None };
        let worker = match &mut self.worker {
            Some(worker) => worker,
            None => {
                let mut worker = self.workers.start(self.tenant)?;
                match worker.run(Task::Compile(self.grammar.to_string()), MAX_COMPILE).await? {
                    compiled if compiled.verdict() == Verdict::Done => self.worker.insert(worker),
                    failure => return Ok(failure),
                }
            }
        };
        let answer = worker.run(Task::Step(step), MAX_MASK).await?;
        self.is_slow = Duration::from_micros(answer.took_us) > SLOW_MASK;
        Ok(answer)
    }
}
