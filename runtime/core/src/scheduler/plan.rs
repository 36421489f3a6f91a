//! Builds steps: a token for every stream, then as much of the queue as fits in a set time (chunked
//! prefill). A step is planned while the one before it runs (overlap scheduling).
//!
//! Some stream can always advance, since streams are preempted (retracted) until one has its page. So the pool never
//! deadlocks.

use super::results::{StepUnderWay, Task};
use super::sub_request::{Stage, SubRequest};
use super::{CostModel, Load, PoolScheduler};
use crate::kv::Pages;
use crate::protocol::{Begin, Command, Plan, Work};
use crate::{AttemptId, Image, Time};

/// Only behind a step shorter than this is the next one sent ahead. After a longer one the gap is negligible, and
/// the plan is better made with fresh news.
const RUN_AHEAD_UNDER_S: f64 = 0.05;

/// The time that a step gives to the queue, when its streams take `streams_s` of it.
pub(super) fn chunk_seconds(cost: &CostModel, streams_s: Option<f64>) -> f64 {
    const BESIDE_STREAMS_S: f64 = 0.1;
    const ALONE_S: f64 = 0.25;
    let step_s = cost.seconds(Load::step());
    match streams_s {
        // The queue gets at least half, so that many streams cannot starve it.
        Some(streams_s) => BESIDE_STREAMS_S.max(step_s + streams_s),
        None => ALONE_S.max(4.0 * step_s),
    }
}

/// They need no pixels of one that lies before the first position that they compute.
fn for_ranks(image: &Image, start: u32) -> Image {
    Image {
        pixels: image.pixels.slice(..if image.positions.end <= start { 0 } else { image.pixels.len() }),
        ..image.clone()
    }
}

/// A step being put together.
#[derive(Default)]
struct NextStep {
    plan: Plan,
    /// One for each piece of work.
    tasks: Vec<Task>,
    load: Load,
    /// Its streams' rows beyond one each.
    drafted: u32,
    draft_passes: u32,
}

/// The pools take every step together, and its slowest part decides how long it takes.
pub(super) fn plan_steps(pools: &mut [PoolScheduler], now: Time) {
    loop {
        let mut are_ready = true;
        pools.iter_mut().for_each(|pool| are_ready &= pool.prepare_step(now));
        let Some(mut parts) = are_ready.then(|| plan_parts(pools, now)).flatten() else { return };
        for part in &mut parts {
            part.load += Load::step();
            part.load += Load::drafting(part.draft_passes, 0);
        }
        let seconds = |load: &Load| pools[0].cost().seconds(*load);
        let slowest = parts.iter().map(|part| part.load).max_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let load = slowest.expect("there is a pool");
        for (pool, NextStep { plan, tasks, .. }) in pools.iter_mut().zip(parts) {
            pool.last_step_s = pool.cost().seconds(load);
            pool.send_step(plan, tasks, load, now);
        }
    }
}

/// Suspects take turns with everyone else, in steps of their own.
fn plan_parts(pools: &mut [PoolScheduler], now: Time) -> Option<Vec<NextStep>> {
    let mut parts = Vec::from_iter(pools.iter().map(|_| NextStep::default()));
    let has_work = |parts: &[NextStep]| parts.iter().any(|part| !part.tasks.is_empty());
    if pools[0].last_step_was_solo || pools.iter().all(|pool| pool.next_suspect().is_none()) {
        for (pool, part) in pools.iter_mut().zip(&mut parts) {
            pool.add_streams(part);
            let others = pool.queue.iter().copied().filter(|attempt| !pool.sub_requests[attempt].solo).collect();
            pool.add_chunks(part, others, now);
        }
    }
    pools[0].last_step_was_solo = !has_work(&parts);
    for (index, pool) in pools.iter_mut().enumerate() {
        if !has_work(&parts) {
            pool.add_chunks(&mut parts[index], Vec::from_iter(pool.next_suspect()), now);
        }
    }
    has_work(&parts).then_some(parts)
}

impl PoolScheduler {
    /// Returns whether a step may be sent now.
    fn prepare_step(&mut self, now: Time) -> bool {
        self.send_masks(None, now);
        let streams_have_room = self.make_room_for_streams();
        if streams_have_room {
            self.give_pages_to_queue(now);
            self.write_back_ahead_of_streams();
        }
        self.may_send_step() && (streams_have_room || self.may_preempt())
    }

    pub(super) fn send_step(&mut self, mut plan: Plan, tasks: Vec<Task>, load: Load, now: Time) {
        plan.step = self.next_step.take_next();
        plan.forget = std::mem::take(&mut self.forgotten);
        self.under_way.push_back(StepUnderWay::new(plan.step, tasks, load, self.config.parallelism.ranks(), now));
        self.command(&Command::Step { plan });
    }

    pub(super) fn is_pipeline(&self) -> bool {
        self.config.parallelism.pp > 1
    }

    /// There is one for each stage, and one more behind a short one.
    fn may_send_step(&self) -> bool {
        let Some(step) = self.under_way.back() else { return true };
        let is_short = self.cost().seconds(step.load) < RUN_AHEAD_UNDER_S;
        self.under_way.len() < self.config.parallelism.pp + usize::from(is_short)
            && !step.awaits_masks
            && self.claimant.is_none()
            && self.next_suspect().is_none()
            && !self.is_speculating()
    }

    /// Gives each stream the page for its next token, and returns whether all have it.
    fn make_room_for_streams(&mut self) -> bool {
        let mut index = 0;
        while let Some(&attempt) = self.streams.get(index) {
            let sub_request = &self.sub_requests[&attempt];
            let needed =
                if sub_request.is_paused() || !sub_request.wants_more() { 0 } else { sub_request.pages_needed() };
            if self.sub_request_mut(attempt).resident_mut().is_some_and(|resident| resident.pages.grow_to(needed)) {
                index += 1;
            } else if self.preempt_held_stream() {
                index = 0;
            } else if let Some(victim) = self.may_preempt().then(|| self.stream_to_preempt_for(attempt)).flatten() {
                self.preempt_for_pages(victim);
                index = 0;
            } else {
                return false;
            }
        }
        true
    }

    /// While a step or a copy is under way, pages may be about to come free, and a preempted stream's would not.
    pub(super) fn may_preempt(&self) -> bool {
        self.under_way.is_empty() && !self.page_pool.usage().is_copying
    }

    pub(super) fn preempt_held_stream(&mut self) -> bool {
        let held = self.streams.iter().rev().copied().find(|attempt| self.sub_requests[attempt].is_paused());
        held.filter(|_| self.may_preempt()).map(|attempt| self.preempt_for_pages(attempt)).is_some()
    }

    /// A suspect stays one until its token is back, so no other step is sent behind its own.
    fn next_suspect(&self) -> Option<AttemptId> {
        let is_suspect = |sub_request: &SubRequest| sub_request.solo && sub_request.resident().is_some();
        self.queue.iter().copied().find(|attempt| is_suspect(&self.sub_requests[attempt]))
    }

    /// In a pipeline a token comes only from the last stage, so the streams take turns, some in each step.
    fn streams_in_turn(&self) -> Vec<AttemptId> {
        let mut streams = self.streams.clone();
        if self.is_pipeline() {
            let resident = |attempt: &AttemptId| self.sub_requests[attempt].resident();
            streams.retain(|attempt| resident(attempt).is_some_and(|resident| resident.sampling == 0));
            streams.sort_by_key(|attempt| resident(attempt).map(|resident| resident.last_step));
        }
        streams
    }

    fn add_streams(&mut self, next: &mut NextStep) {
        let steps = if self.is_pipeline() && !self.is_speculating() { self.config.parallelism.pp } else { 1 };
        for attempt in self.streams_in_turn() {
            let sub_request = &self.sub_requests[&attempt];
            if next.tasks.len() < self.streams.len().div_ceil(steps)
                && !sub_request.is_paused()
                && !sub_request.waits_for_mask()
                && sub_request.wants_more()
                && sub_request.pages_held() >= sub_request.pages_needed()
            {
                // Draft tokens share the step's rows with the queue, which keeps half.
                let goal = sub_request.goal();
                let recomputed = sub_request.gap().len() as u32 - 1;
                let Some(room) = (self.config.max_chunk_tokens / 2 - next.drafted).checked_sub(recomputed) else {
                    continue;
                };
                next.drafted += recomputed;
                let draft_tokens = self.draft(attempt, room);
                self.add_work(next, attempt, goal, draft_tokens);
            }
        }
    }

    fn add_chunks(&mut self, next: &mut NextStep, candidates: Vec<AttemptId>, now: Time) {
        let cost = *self.cost();
        let page = self.cache.layout.page_tokens;
        let streams_s = cost.seconds(next.load);
        let limit_s = streams_s + chunk_seconds(&cost, (!self.streams.is_empty()).then_some(streams_s));
        let room = self.config.max_chunk_tokens - next.drafted;
        let mut tokens_left = room;
        for attempt in candidates {
            let sub_request = &self.sub_requests[&attempt];
            let span = sub_request.queued_span();
            let goal = sub_request.goal();
            if sub_request.resident().is_none_or(|resident| resident.sampling > 0)
                || sub_request.is_paused()
                || span.is_empty()
            {
                continue;
            }
            let stop = self.next_stop(sub_request).min(span.end);
            let allowed = span.start..stop.min(span.start + tokens_left);
            let mut end =
                cost.furthest(allowed.clone(), sub_request.generation.score_prompt, limit_s - cost.seconds(next.load));
            if !self.config.is_causal && end < span.end {
                end = if tokens_left == room { span.end } else { span.start };
            } else if end < stop {
                // Whole pages make full tiles. The first chunk gets at least one, however slow the machine is.
                let least = if tokens_left == room { span.start / page + 1 } else { 0 };
                end = ((end / page).max(least) * page).min(allowed.end);
            }
            end = sub_request.end_for_images(span.start..end, span.start + tokens_left);
            if end <= span.start {
                return;
            }
            tokens_left -= end - span.start;
            self.add_work(next, attempt, end, Vec::new());
            if end < stop {
                return;
            }
            if end >= span.end && end < goal {
                self.queue_next_slice(attempt, now);
            }
        }
    }

    fn add_work(&mut self, next: &mut NextStep, attempt: AttemptId, end: u32, draft_tokens: Vec<u32>) {
        let saved = self.room_for_checkpoint(end);
        let (drafting, draft_rows) = self.plan_drafting(attempt, end).unzip();
        next.load += Load::drafting(0, draft_rows.unwrap_or(0));
        next.draft_passes = next.draft_passes.max(drafting.map_or(0, |drafting| drafting.tokens.max(1)));
        let sub_request =
            self.sub_requests.get_mut(&attempt).expect("work is planned only for sub-requests that exist");
        let start = sub_request.gap().start;
        let samples = end == sub_request.goal() && !sub_request.exports();
        let drafted = draft_tokens.len() as u32;
        let is_masked = samples && sub_request.matcher.is_some();
        next.load += sub_request.load(start..end);
        next.load += Load::draft_tokens(end, drafted);
        next.drafted += drafted;
        let SubRequest { stage: Stage::Resident(resident), generation, tag, .. } = sub_request else {
            unreachable!("work is planned only for resident sub-requests")
        };
        let sequence = *resident.sequence.get_or_insert_with(|| {
            let sequence = self.next_sequence.take_next();
            resident.tokens_announced = generation.tokens.len();
            next.plan.begin.push(Begin {
                sequence,
                tokens: generation.tokens.clone(),
                prompt_length: generation.prompt_length,
                sampling: generation.sampling.clone(),
                stop_tokens: generation.stop_tokens.clone(),
                score_prompt: generation.score_prompt,
                trace: tag.trace.clone(),
                state: resident.pages.state().to_vec(),
                images: generation.images.iter().map(|image| for_ranks(image, start)).collect(),
                adapter: generation.adapter,
            });
            sequence
        });
        let new_pages = resident.pages.ids()[resident.pages_announced..].to_vec();
        resident.pages_announced += new_pages.len();
        let sampled = generation.tokens[resident.tokens_announced..].to_vec();
        resident.tokens_announced = generation.tokens.len();
        resident.last_step = self.next_step;
        resident.planned = end;
        resident.sampling += u32::from(samples);
        let restore = resident.pages.origin().to_vec();
        let save = saved.iter().flat_map(Pages::state).copied().collect();
        let has_image = generation.images.iter().any(|image| image.overlaps(&(start..end)));
        next.plan.work.push(Work {
            sequence,
            start,
            end,
            new_pages,
            restore,
            save,
            draft_tokens,
            is_masked,
            has_image,
            has_adapter: generation.adapter.is_some(),
            drafting,
            sampled: if self.config.parallelism.pp > 1 { sampled } else { Vec::new() },
        });
        let _origin = resident.pages.take_origin();
        next.tasks.push(Task {
            attempt,
            sequence,
            end,
            drafted,
            is_followed: drafting.is_some(),
            is_masked,
            saved,
            _origin,
        });
    }
}
