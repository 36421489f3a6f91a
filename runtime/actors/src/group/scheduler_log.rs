//! Turns what a scheduler tells of itself into spans and log lines.

use std::collections::HashMap;
use std::time::Duration;

use bulkhead_core::scheduler::{Alarm, Phase, Scheduler, SubRequestView};
use bulkhead_core::{AttemptId, LinkId};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use bulkhead_telemetry::trace::Span;

pub struct SchedulerLog {
    group: String,
    /// For each sub-request that is traced, the span of its present phase.
    spans: HashMap<AttemptId, (Phase, Span)>,
}

impl SchedulerLog {
    pub fn new(group: String) -> Self {
        Self { group, spans: HashMap::new() }
    }

    pub fn follow(&mut self, scheduler: &Scheduler) {
        let mut before = std::mem::take(&mut self.spans);
        for sub_request in scheduler.sub_requests().filter(|sub_request| !sub_request.tag.trace.is_empty()) {
            let span = match before.remove(&sub_request.attempt) {
                Some((phase, span)) if phase == sub_request.phase => span,
                // It started at once, and the trace should show that it did not queue.
                None if sub_request.phase == Phase::Prefill => {
                    drop(self.begin(&sub_request, Phase::Queued));
                    self.begin(&sub_request, sub_request.phase)
                }
                _ => self.begin(&sub_request, sub_request.phase),
            };
            self.spans.insert(sub_request.attempt, (sub_request.phase, span));
        }
    }

    fn begin(&self, sub_request: &SubRequestView, phase: Phase) -> Span {
        let span = Span::under(&sub_request.tag.trace, phase.name());
        span.set("bulkhead.group", self.group.clone());
        span.set("bulkhead.known_tokens", i64::from(sub_request.known_tokens));
        span.set("bulkhead.cached_tokens", i64::from(sub_request.cached_tokens));
        span
    }

    /// A router that has died writes no line for its requests.
    pub fn note_orphans(&self, scheduler: &Scheduler, link: LinkId) {
        let group = &*self.group;
        let orphans = Vec::from_iter(scheduler.sub_requests().filter(|sub_request| sub_request.link == link));
        for SubRequestView { tag, phase, known_tokens, .. } in &orphans {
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

impl Drop for SchedulerLog {
    fn drop(&mut self) {
        self.spans.values().for_each(|(_, span)| span.fail("its group failed"));
    }
}
