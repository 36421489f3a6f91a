//! Takes in the ranks' results, and turns them into output.

use std::cmp::Reverse;

use super::sub_request::{Stage, SubRequest};
use super::{Effect, Load, PoolScheduler, WarmUpProgress};
use crate::kv::{Instruction, Pages};
use crate::protocol::{Output, Produced, Report};
use crate::{AttemptId, Finish, SequenceId, StepId, Time};

#[derive(Debug)]
pub(super) struct StepUnderWay {
    pub step: StepId,
    pub tasks: Vec<Task>,
    pub load: Load,
    /// When the ranks could begin it.
    pub began: Time,
    pub raised_alarm: bool,
    pub awaits_masks: bool,
    pub has_mask_timer: bool,
    /// Its time shows what it costs, since it has not waited for a mask.
    pub is_timed: bool,
    unanswered: Vec<bool>,
    produced: Vec<Produced>,
    /// Pages of sub-requests that have left, kept from reuse until the step is over.
    pub retired: Vec<Pages>,
}

/// One sub-request's part in a step.
#[derive(Debug)]
pub(super) struct Task {
    pub attempt: AttemptId,
    pub sequence: SequenceId,
    pub end: u32,
    pub drafted: u32,
    pub is_followed: bool,
    pub is_masked: bool,
    /// Where the step leaves a state checkpoint.
    pub saved: Option<Pages>,
    /// Held for as long as the step may read it.
    pub _origin: Option<Pages>,
}

impl StepUnderWay {
    pub fn new(step: StepId, tasks: Vec<Task>, load: Load, ranks: usize, now: Time) -> Self {
        Self {
            step,
            awaits_masks: tasks.iter().any(|task| task.is_masked),
            has_mask_timer: false,
            is_timed: true,
            tasks,
            load,
            began: now,
            raised_alarm: false,
            unanswered: vec![true; ranks],
            produced: Vec::new(),
            retired: Vec::new(),
        }
    }

    pub fn speculates(&self) -> bool {
        self.tasks.iter().any(|task| task.drafted > 0 || task.is_followed)
    }
}

impl PoolScheduler {
    /// A step is over when every rank has answered: only then are all its pages written.
    pub(super) fn collect(
        &mut self,
        (rank, id): (usize, StepId),
        produced: Option<Vec<Produced>>,
        is_timed: bool,
        now: Time,
    ) {
        let Some(step) = self.under_way.iter_mut().find(|step| step.step == id) else { return };
        step.is_timed = is_timed;
        if std::mem::take(&mut step.unanswered[rank]) {
            step.produced.extend(produced.into_iter().flatten());
        }
        let mut timed = true;
        while let Some(step) = self.under_way.pop_front_if(|step| !step.unanswered.contains(&true)) {
            let took_s = (now - step.began).as_secs_f64();
            if let Some(next) = self.under_way.front_mut() {
                next.began = now;
            }
            self.stats.steps += u64::from(self.page_pool.index() == 0);
            if self.warm_up.is_some() {
                return self.continue_warm_up(Some(took_s), now);
            }
            if let Some(cost) = self.stats.cost.as_mut().filter(|_| std::mem::take(&mut timed) && step.is_timed) {
                cost.learn(step.load, took_s);
            }
            self.draft_record.note_step(took_s);
            assert_eq!(step.tasks.len(), step.produced.len(), "a rank answers every piece of work");
            for (task, produced) in step.tasks.into_iter().zip(step.produced) {
                self.process_result(task, produced, now);
            }
        }
    }

    pub(super) fn continue_warm_up(&mut self, took_s: Option<f64>, now: Time) {
        match self.warm_up.as_mut().map(|warm_up| warm_up.next(took_s)) {
            Some(WarmUpProgress::Run(plan)) => self.send_step(plan, Vec::new(), Load::step(), now),
            Some(WarmUpProgress::Done(cost)) => {
                self.warm_up = None;
                self.stats.cost = Some(cost);
                self.effects.extend((self.page_pool.index() == 0).then_some(Effect::Warm));
            }
            None => {}
        }
    }

    /// The sub-requests that the ranks may be working on now.
    pub(super) fn suspects(&self) -> Vec<AttemptId> {
        let mut suspects: Vec<_> =
            self.under_way.iter().flat_map(|step| &step.tasks).map(|task| task.attempt).collect();
        suspects.sort_unstable();
        suspects.dedup();
        suspects
    }

    fn process_result(&mut self, task: Task, produced: Produced, now: Time) {
        let Task { attempt, sequence, end, drafted, is_masked, saved, .. } = task;
        let recomputes = self.recomputes_drafts();
        let Some(sub_request) = self.sub_requests.get_mut(&attempt) else { return };
        let exports = sub_request.exports();
        let goal = sub_request.goal();
        let checkpoint = saved.as_ref().map(|it| (it.state(), sub_request.lasting_checkpoints()));
        let SubRequest { stage: Stage::Resident(resident), generation, .. } = sub_request else { return };
        if resident.sequence != Some(sequence) {
            return;
        }
        let computed = generation.prefix(end);
        let lasting = checkpoint.as_ref().filter(|(_, lasts)| lasts(end / self.cache.layout.page_tokens));
        let lasting = lasting.map_or(&[][..], |(state, _)| *state);
        let stores = [
            resident.pages.publish(computed),
            checkpoint.and_then(|(state, lasts)| resident.pages.publish_checkpoint(state, lasts)),
        ];
        let copy = |swap| Effect::ToKv(Instruction::Copy { attempt: None, swap });
        self.effects.extend(stores.into_iter().flatten().map(copy));
        self.store(attempt, lasting);
        let sub_request = self.sub_requests.get_mut(&attempt).expect("it was just looked up");
        let resident = sub_request.resident_mut().expect("it was just looked up");
        if exports {
            resident.computed_at = (end == goal).then_some(now);
            let pages = if end == goal { resident.pages.count() } else { end / self.cache.layout.page_tokens };
            return self.effects.push(Effect::ToKv(Instruction::Computed { attempt, pages }));
        }
        resident.prompt_scores.extend(produced.prompt_scores);
        if produced.tokens.is_empty() {
            if is_masked {
                self.sample_again(attempt);
            }
            return;
        }
        resident.sampling -= 1;
        // Each token after the first shows that a draft token was right.
        let right = produced.tokens.len() as u32 - 1;
        let kept = if recomputes { 0 } else { right };
        resident.planned += kept;
        self.stats.draft_tokens += u64::from(drafted);
        self.stats.accepted_draft_tokens += u64::from(right);
        let prompt_scores = std::mem::take(&mut resident.prompt_scores);
        let position = sub_request.generation.length();
        let cached_tokens = sub_request.cached_tokens;
        let mut output =
            Output { position, prompt_scores, cached_tokens, pooled: produced.pooled, ..Output::default() };
        for token in produced.tokens {
            if sub_request.generation.finish().is_none() {
                sub_request.generation.tokens.push(token.id);
                output.tokens.push(token);
            }
        }
        if let SubRequest { stage: Stage::Resident(resident), generation, .. } = sub_request
            && kept > 0
        {
            self.effects.extend(resident.pages.publish(generation.prefix(generation.length() - 1)).map(copy));
        }
        output.finish = sub_request.generation.finish();
        self.stats.generated_tokens += output.tokens.len() as u64;
        if output.finish == Some(Finish::Stop) {
            let typical = &mut self.stats.typical_output;
            let length = sub_request.generation.generated();
            *typical = Some(typical.map_or(length, |typical| (7 * typical + length).div_ceil(8)));
        }
        sub_request.generation.score_prompt = false;
        sub_request.solo = false;
        sub_request.has_output = true;
        let link = sub_request.link;
        let (finished, new_tokens) = (output.finish.is_some(), output.tokens.len());
        self.report(link, Report::Output { attempt, output });
        if finished {
            self.remove(attempt);
            return;
        }
        self.propose_draft(attempt, new_tokens, produced.draft_tokens);
        self.advance_matcher(attempt, new_tokens, now);
        if let Some(index) = self.queue.iter().position(|other| *other == attempt) {
            self.queue.remove(index);
            let precedence = |attempt: &AttemptId| {
                (Reverse(self.sub_requests[attempt].priority), self.sub_requests[attempt].arrival)
            };
            let place = self.streams.partition_point(|other| precedence(other) < precedence(&attempt));
            self.streams.insert(place, attempt);
        }
    }
}
