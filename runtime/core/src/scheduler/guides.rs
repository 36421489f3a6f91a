//! Gets the masks of legs that have a grammar, without letting a slow one hold up the rest.
//!
//! A mask is computed outside the step, from the token before it. A stream joins a step before its mask is there, so
//! that the two overlap, and the step's masks follow in a command of their own. If one is late the step goes on without
//! it, and that token is drawn again later. Such a stream then joins a step only with its mask in hand.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::leg::{Guide, Leg};
use super::results::Task;
use super::{Effect, Scheduler};
use crate::protocol::{Command, Mask, Output, Report};
use crate::{AttemptId, Finish, StepId, Tenant, Time};

/// Under this, a wait says more about the operating system than about the grammar.
const LEAST_PATIENCE: Duration = Duration::from_millis(5);
/// A stream that was late overlaps again once this many masks in a row have come with time to spare.
const PROBATION: u32 = 16;

/// Each but `Close` is answered with one [`super::Event::Guided`].
#[derive(Clone, Debug, PartialEq)]
pub enum GuideOrder {
    /// `output` is what it has so far. The choices of one `request` share a process and its limits.
    Open {
        attempt: AttemptId,
        request: (Tenant, String),
        grammar: Arc<str>,
        output: Vec<u32>,
    },
    Advance {
        attempt: AttemptId,
        token: u32,
    },
    Close {
        attempt: AttemptId,
    },
}

/// A bit for each token that may come next, or why the output must end.
pub type Guidance = Result<Vec<u32>, Finish>;

impl Leg {
    pub(super) fn lacks_mask(&self) -> bool {
        self.guide.as_ref().is_some_and(|guide| guide.mask.is_none())
    }

    /// Whether a stream must sit the next step out.
    pub(super) fn waits_for_mask(&self) -> bool {
        self.guide.as_ref().is_some_and(|guide| guide.probation > 0)
            && (self.lacks_mask() || self.resident().is_some_and(|resident| resident.sampling > 0))
    }
}

impl Scheduler {
    pub(super) fn open_guide(&mut self, attempt: AttemptId, leg: &mut Leg, now: Time) {
        let Some(grammar) = leg.generation.sampling.grammar.take().filter(|_| !leg.exports()) else { return };
        let output = leg.generation.tokens[leg.generation.prompt_length as usize..].to_vec();
        let request = (leg.tenant, leg.tag.id.clone());
        leg.guide = Some(Guide { mask: None, asked_at: now, probation: 0 });
        self.effects.push(Effect::ToGuides(GuideOrder::Open { attempt, request, grammar, output }));
    }

    pub(super) fn advance_guide(&mut self, attempt: AttemptId, now: Time) {
        let Leg { guide: Some(guide), generation, .. } = self.leg_mut(attempt) else { return };
        (guide.mask, guide.asked_at) = (None, now);
        let token = *generation.tokens.last().expect("it has just had a token");
        self.effects.push(Effect::ToGuides(GuideOrder::Advance { attempt, token }));
    }

    pub(super) fn take_guidance(&mut self, attempt: AttemptId, guidance: Guidance, now: Time) {
        let patience = patience(self.last_step_s);
        let Some(Leg { guide: Some(guide), generation, link, cached_tokens, .. }) = self.legs.get_mut(&attempt) else {
            return;
        };
        match guidance {
            Ok(mask) => {
                guide.mask = Some(mask);
                if guide.probation > 0 {
                    guide.probation = if now - guide.asked_at < patience / 2 { guide.probation - 1 } else { PROBATION };
                }
            }
            Err(finish) => {
                let (link, position, cached_tokens) = (*link, generation.length(), *cached_tokens);
                let output = Output { position, cached_tokens, finish: Some(finish), ..Output::default() };
                self.report(link, Report::Output { attempt, output });
                self.remove(attempt);
            }
        }
    }

    /// Sends the oldest step's masks if all are there, or if it is the one that is `overdue`.
    pub(super) fn send_masks(&mut self, overdue: Option<StepId>, now: Time) {
        let Some(step) = self.under_way.front().filter(|step| step.awaits_masks) else { return };
        let is_wanted = |task: &&Task| {
            let sequence = self.legs.get(&task.attempt).and_then(|leg| leg.resident()?.sequence);
            task.is_masked && sequence == Some(task.sequence)
        };
        let (id, step_s) = (step.step, self.cost().seconds(step.load));
        let wanted = step.tasks.iter().filter(is_wanted);
        if overdue != Some(id) && wanted.clone().any(|task| self.legs[&task.attempt].lacks_mask()) {
            let after = patience(step_s).saturating_sub(now - step.began);
            if !std::mem::replace(&mut self.under_way[0].has_mask_timer, true) {
                self.effects.push(Effect::MaskTimer { step: id, after });
            }
            return;
        }
        // Many streams are at the same kind of place, such as inside a string.
        let (mut alike, mut late) = (BTreeMap::<&[u32], Vec<_>>::new(), Vec::new());
        for task in wanted {
            match self.legs[&task.attempt].guide.as_ref().and_then(|guide| guide.mask.as_deref()) {
                Some(mask) => alike.entry(mask).or_default().push(task.sequence),
                None => late.push(task.attempt),
            }
        }
        let masks = alike.into_iter().map(|(allowed, sequences)| Mask { allowed: allowed.to_vec(), sequences });
        self.effects.push(Effect::ToRanks(Command::Masks { masks: masks.collect() }));
        for attempt in late {
            self.leg_mut(attempt).guide.iter_mut().for_each(|guide| guide.probation = PROBATION);
        }
        let step = &mut self.under_way[0];
        (step.awaits_masks, step.is_timed) = (false, (now - step.began).as_secs_f64() <= step_s);
    }

    /// After a step that drew no token for it. Its last position is computed again, which a state cannot do in place.
    pub(super) fn draw_again(&mut self, attempt: AttemptId) {
        if self.cache.layout.has_state() {
            return self.requeue(attempt);
        }
        let resident = self.leg_mut(attempt).resident_mut().expect("it has just been in a step");
        (resident.sampling, resident.planned) = (resident.sampling - 1, resident.planned - 1);
    }
}

/// A step's own time, and then as long again.
fn patience(step_s: f64) -> Duration {
    Duration::from_secs_f64(2.0 * step_s.min(1e6)).max(LEAST_PATIENCE)
}
