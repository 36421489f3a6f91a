//! Plays a queue forward in predicted time, by the rules of `plan.rs`, to find when each sub-request's turn would end.
//!
//! Streams share every step with the queue, and hold their pages, for as long as they are expected to run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::plan::chunk_seconds;
use super::sub_request::{QueueTerms, Stage, SubRequest};
use super::{Load, PoolScheduler};
use crate::Time;

struct Forecast<'a> {
    scheduler: &'a PoolScheduler,
    now: Time,
    seconds: f64,
    steps: f64,
    free_pages: f64,
    running: u32,
    /// Each stream's last step, the pages that it will hold by then, and its cost per step in nanoseconds.
    streams: BinaryHeap<Reverse<(u64, u32, u64)>>,
    streams_s: f64,
}

impl PoolScheduler {
    /// For each of `queue`, the seconds from now to the end of its turn: infinite if no room can be foreseen.
    pub(super) fn forecast(&self, queue: &[&SubRequest], now: Time) -> Vec<f64> {
        let under_way_s: f64 = self.under_way.iter().map(|step| self.cost().seconds(step.load)).sum();
        let spent_s = self.under_way.front().map_or(0.0, |step| (now - step.began).as_secs_f64());
        // Held streams give way when their pages are needed.
        let streams = self
            .streams
            .iter()
            .map(|attempt| &self.sub_requests[attempt])
            .filter(|sub_request| !sub_request.is_paused());
        let holders =
            || streams.clone().chain(queue.iter().copied()).filter(|sub_request| sub_request.pages_held() > 0);
        // That counts shared pages more than once, and the page pool counts those that are about to come free.
        let unheld = holders().map(SubRequest::pages_held).fold(self.cache.device_pages, u32::saturating_sub);
        let mut forecast = Forecast {
            scheduler: self,
            now,
            seconds: (under_way_s - spent_s).max(0.0),
            steps: 0.0,
            free_pages: unheld.max(self.page_pool.usage().available).into(),
            running: holders().count() as u32,
            streams: BinaryHeap::new(),
            streams_s: 0.0,
        };
        streams.clone().for_each(|sub_request| forecast.add_stream(sub_request));
        let mut shares = self.shares(queue.iter().copied());
        let mut ends = vec![0.0; queue.len()];
        let mut passed = Vec::new();
        let mut holders_have_gone = false;
        for (index, sub_request) in queue.iter().enumerate() {
            if holders_have_gone && sub_request.pages_held() > 0 {
                continue;
            }
            let starts = sub_request.pages_held() == 0 && !sub_request.is_paused();
            let is_covered = starts && shares.covers(sub_request);
            // Those behind it that have their pages, such as imports that were offered first, do not wait for it.
            if starts && !is_covered && !holders_have_gone && !forecast.has_room(sub_request) {
                holders_have_gone = true;
                for (later, holder) in queue.iter().enumerate().skip(index).filter(|(_, it)| it.pages_held() > 0) {
                    ends[later] = forecast.take_turn(holder, false);
                }
            }
            if starts
                && !is_covered
                && shares.may_be_passed(sub_request)
                && !(passed.is_empty() && forecast.has_room(sub_request))
            {
                passed.push(index);
                continue;
            }
            ends[index] = forecast.take_turn(sub_request, is_covered);
            if starts {
                shares.add(sub_request);
            }
        }
        passed.into_iter().for_each(|index| ends[index] = forecast.take_turn(queue[index], false));
        ends
    }
}

impl Forecast<'_> {
    /// Room is made at once for a sub-request that its tenant's share covers.
    fn take_turn(&mut self, sub_request: &SubRequest, is_covered: bool) -> f64 {
        if sub_request.is_paused() {
            return self.seconds;
        }
        let pages = f64::from(sub_request.pages_needed());
        if sub_request.pages_held() == 0 {
            if !is_covered {
                self.wait_for_room(sub_request);
            }
            self.free_pages -= pages;
            self.running += 1;
        }
        self.compute(self.scheduler.cost().seconds(sub_request.load(sub_request.queued_span())));
        // The token comes when the step that it shares is over.
        let ends = self.seconds + self.bare_step_s();
        if sub_request.queued_span().end == sub_request.goal() {
            if sub_request.exports() || sub_request.generation.remaining() <= 1 {
                self.free_pages += pages;
                self.running -= 1;
            } else {
                self.add_stream(sub_request);
            }
        }
        ends
    }

    fn wait_for_room(&mut self, sub_request: &SubRequest) {
        while !self.has_room(sub_request) {
            let Some(steps) = self.steps_until_a_stream_ends() else { return self.seconds = f64::INFINITY };
            self.run_steps(steps);
        }
    }

    fn has_room(&self, sub_request: &SubRequest) -> bool {
        // Growth is counted in fractions of a page, which leaves rounding errors.
        const TOLERANCE: f64 = 0.01;
        // Its pages are taken only when the prefill group starts it, and the streams grow meanwhile.
        let latest_s = match (&sub_request.stage, sub_request.queue_terms) {
            (Stage::AwaitingOffer, QueueTerms::Promised { due, .. }) => (due - self.now).as_secs_f64(),
            _ => 0.0,
        };
        self.running < self.scheduler.config.max_running
            && self.free_pages + TOLERANCE >= f64::from(sub_request.pages_needed()) + self.headroom(latest_s)
    }

    /// A page for each stream, and what they will take before that time or before one of them ends.
    fn headroom(&self, until_s: f64) -> f64 {
        let steps =
            ((until_s - self.seconds) / self.bare_step_s()).clamp(0.0, self.steps_until_a_stream_ends().unwrap_or(0.0));
        self.streams.len() as f64 * (1.0 + steps / f64::from(self.scheduler.cache.layout.page_tokens))
    }

    fn compute(&mut self, mut work_s: f64) {
        while work_s > 1e-9 {
            let chunk_s = chunk_seconds(self.scheduler.cost(), (!self.streams.is_empty()).then_some(self.streams_s));
            let steps = (work_s / chunk_s).min(self.steps_until_a_stream_ends().unwrap_or(f64::INFINITY));
            self.run_steps(steps);
            self.seconds += steps * chunk_s;
            work_s -= steps * chunk_s;
        }
    }

    fn add_stream(&mut self, sub_request: &SubRequest) {
        let length = sub_request.generation.length();
        let remaining = self.expected_steps(sub_request);
        let step_s = self.scheduler.cost().seconds(Load::span(length..length + 1, 1));
        let page_tokens = f64::from(sub_request.layout.page_tokens);
        let last_step = self.steps.ceil() as u64 + u64::from(remaining);
        let held = sub_request.pages_held().max(sub_request.pages_needed() * u32::from(sub_request.pages_held() == 0));
        let grown = ((last_step as f64 - self.steps) / page_tokens).ceil() as u32;
        self.streams.push(Reverse((last_step, held + grown, (step_s * 1e9) as u64)));
        self.streams_s += step_s;
    }

    /// To its `max_tokens`, which is often the whole context, or else to well past where answers have been stopping.
    fn expected_steps(&self, SubRequest { generation, .. }: &SubRequest) -> u32 {
        let typical = self.scheduler.stats.typical_output.filter(|_| !generation.stop_tokens.is_empty());
        typical.map_or(u32::MAX, |typical| (2 * typical).max(generation.generated())).min(generation.remaining())
    }

    fn steps_until_a_stream_ends(&self) -> Option<f64> {
        self.streams.peek().map(|Reverse((last_step, ..))| (*last_step as f64 - self.steps).max(0.0))
    }

    /// A step with only the streams in it.
    fn bare_step_s(&self) -> f64 {
        self.scheduler.cost().seconds(Load::step()) + self.streams_s
    }

    /// For a stream of the mean length, when the pool is full.
    fn recompute_s(&self) -> f64 {
        let cache = self.scheduler.cache;
        let tokens = cache.device_pages / self.running.max(1) * cache.layout.page_tokens;
        self.scheduler.cost().seconds(Load::span(0..tokens, 1))
    }

    fn run_steps(&mut self, steps: f64) {
        self.seconds += steps * self.bare_step_s();
        self.steps += steps;
        let pages_per_step = self.streams.len() as f64 / f64::from(self.scheduler.cache.layout.page_tokens);
        let had_room = self.free_pages >= 0.0;
        self.free_pages -= steps * pages_per_step;
        if self.free_pages < 0.0 && self.streams.len() > 1 {
            // A stream is preempted. It makes up the steps that it sat out, after it has been computed again.
            self.seconds += (-self.free_pages / pages_per_step).min(steps) * self.bare_step_s();
            self.seconds += if had_room { self.recompute_s() } else { 0.0 };
        }
        while let Some(&Reverse((last_step, pages, step_ns))) = self.streams.peek()
            && last_step as f64 <= self.steps + 1e-6
        {
            self.streams.pop();
            self.streams_s = (self.streams_s - step_ns as f64 / 1e9).max(0.0);
            self.free_pages += f64::from(pages);
            self.running -= 1;
        }
    }
}
