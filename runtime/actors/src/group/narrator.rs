//! Turns what a scheduler tells of itself into spans and log lines.

use std::collections::HashMap;
use std::time::Duration;

use bulkhead_core::scheduler::{Alarm, LegView, Phase, Scheduler};
use bulkhead_core::{AttemptId, LinkId};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use bulkhead_telemetry::trace::Span;

pub struct Narrator {
    group: String,
    /// For each leg that is traced, the span of its present phase.
    spans: HashMap<AttemptId, (Phase, Span)>,
}

impl Narrator {
    pub fn new(group: String) -> Self {
        Self { group, spans: HashMap::new() }
    }

    pub fn follow(&mut self, scheduler: &Scheduler) {
        let mut before = std::mem::take(&mut self.spans);
        for leg in scheduler.legs().filter(|leg| !leg.tag.trace.is_empty()) {
            let span = match before.remove(&leg.attempt) {
                Some((phase, span)) if phase == leg.phase => span,
                // It started at once, and the trace should show that it did not queue.
                None if leg.phase == Phase::Prefill => {
                    drop(self.begin(&leg, Phase::Queued));
                    self.begin(&leg, leg.phase)
                }
                _ => self.begin(&leg, leg.phase),
            };
            self.spans.insert(leg.attempt, (leg.phase, span));
        }
    }

    fn begin(&self, leg: &LegView, phase: Phase) -> Span {
        let span = Span::under(&leg.tag.trace, phase.name());
        span.set("bulkhead.group", self.group.clone());
        span.set("bulkhead.known_tokens", i64::from(leg.known_tokens));
        span.set("bulkhead.cached_tokens", i64::from(leg.cached_tokens));
        span
    }

    /// A router that has died writes no line for its requests.
    pub fn note_orphans(&self, scheduler: &Scheduler, link: LinkId) {
        let (group, orphans) = (&*self.group, Vec::from_iter(scheduler.legs().filter(|leg| leg.link == link)));
        for LegView { tag, phase, known_tokens, .. } in &orphans {
            let stage = phase.name();
            tracing::debug!(
                request = tag.id,
                group,
                "group {group} lost its router, in {stage} with {known_tokens} tokens"
            );
        }
        if !orphans.is_empty() {
            tracing::warn!(group, "group {group}: it has lost a router, and so drops {} requests", orphans.len());
        }
    }

    pub fn raise(&self, alarm: Alarm) {
        let say = |kind, lasted, message: &dyn Fn() -> String| log::alarm(kind, Some(&self.group), lasted, message);
        match alarm {
            Alarm::Preempted { streams } => say(Kind::Preempted, Duration::ZERO, &|| {
                format!("the KV pool is full, so one of {streams} streams is preempted")
            }),
            Alarm::ShortOfPages { lasted } => {
                say(Kind::ShortOfPages, lasted, &|| {
                    format!("the queue has waited {lasted:.1?} for room in the KV pool")
                });
            }
            Alarm::SlowStep { lasted, predicted } => {
                say(Kind::SlowStep, lasted, &|| {
                    format!("a step that should take {predicted:.1?} has taken {lasted:.1?}")
                });
            }
            Alarm::LateFirstToken { waited } => {
                say(Kind::LateFirstToken, Duration::ZERO, &|| {
                    format!("a request has had no first token for {waited:.1?}")
                });
            }
            Alarm::ClientsGiveUp { waited } => say(Kind::ClientsGiveUp, Duration::ZERO, &|| {
                format!("clients are giving up before their first token, the last after {waited:.1?}")
            }),
        }
    }
}

impl Drop for Narrator {
    fn drop(&mut self) {
        self.spans.values().for_each(|(_, span)| span.fail("its group failed"));
    }
}
