//! Builds steps: a token for every stream, then as much of the queue as fits in a set time (chunked
//! prefill). A step is planned while the one before it runs (overlap scheduling).
//!
//! Some stream can always advance, since streams are preempted (retracted) until one has its page. So the pool never
//! deadlocks.

use super::results::{StepUnderWay, Task};
use super::sub_request::{Stage, SubRequest};
use super::{CostModel, Effect, Load, Scheduler};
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

impl Scheduler {
    pub(super) fn plan_steps(&mut self, now: Time) {
        loop {
            self.send_masks(None, now);
            let streams_have_room = self.make_room_for_streams();
            if streams_have_room {
                self.give_pages_to_queue(now);
                self.write_back_ahead_of_streams();
            }
            if !self.may_send_step() || !(streams_have_room || self.may_preempt()) {
                return;
            }
            let Some(NextStep { plan, tasks, mut load, draft_passes, .. }) = self.plan_work(now) else { return };
            load += Load::step();
            load += Load::drafting(draft_passes, 0);
            self.last_step_s = self.cost().seconds(load);
            self.send_step(plan, tasks, load, now);
        }
    }

    pub(super) fn send_step(&mut self, mut plan: Plan, tasks: Vec<Task>, load: Load, now: Time) {
        plan.step = self.next_step.take_next();
        plan.forget = std::mem::take(&mut self.forgotten);
        self.under_way.push_back(StepUnderWay::new(plan.step, tasks, load, self.config.ranks, now));
        self.effects.push(Effect::ToRanks(Command::Step { plan }));
    }

    fn may_send_step(&self) -> bool {
        match (self.under_way.front(), self.under_way.len()) {
            (None, _) => true,
            (Some(step), 1) => {
                self.cost().seconds(step.load) < RUN_AHEAD_UNDER_S
                    && !step.awaits_masks
                    && self.claimant.is_none()
                    && self.next_suspect().is_none()
                    && !self.is_speculating()
            }
            _ => false,
        }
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

    /// Suspects take turns with everyone else, in steps of their own.
    fn plan_work(&mut self, now: Time) -> Option<NextStep> {
        let suspect = self.next_suspect();
        let mut next = NextStep::default();
        if suspect.is_none() || self.last_step_was_solo {
            self.add_streams(&mut next);
            let others = self.queue.iter().copied().filter(|attempt| !self.sub_requests[attempt].solo).collect();
            self.add_chunks(&mut next, others, now);
        }
        self.last_step_was_solo = next.tasks.is_empty();
        if next.tasks.is_empty() {
            self.add_chunks(&mut next, Vec::from_iter(suspect), now);
        }
        (!next.tasks.is_empty()).then_some(next)
    }

    fn add_streams(&mut self, next: &mut NextStep) {
        for index in 0..self.streams.len() {
            let attempt = self.streams[index];
            let sub_request = &self.sub_requests[&self.streams[index]];
            if !sub_request.is_paused()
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
            });
            sequence
        });
        let new_pages = resident.pages.ids()[resident.pages_announced..].to_vec();
        resident.pages_announced += new_pages.len();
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
            drafting,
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
