//! What the gauges say about each hypothesis.

use std::collections::HashMap;
use std::hash::Hash;

use super::{Hypothesis, Standing, Symptom, Verdict};
use crate::record::{Group, Kind, Record, Sample, Traffic};

/// A drill's effect is noticed within this, or within the time that it lasted.
const DRILL_US: u64 = 2_000_000;

pub(super) struct Figures<'a> {
    /// Each with its node.
    samples: Vec<(Option<&'a str>, &'a Sample)>,
    pub traffic: Traffic,
    pub had_drill: bool,
    /// What a rank said of it, with the cure.
    pub changed_checkpoint: Option<&'a str>,
}

impl<'a> Figures<'a> {
    pub fn of(records: impl Iterator<Item = &'a Record> + Clone, first: Option<&Symptom>) -> Self {
        let mut traffic = Traffic::default();
        records.clone().filter_map(Record::traffic).for_each(|more| traffic.add(more));
        let is_drill_of = |record: &Record, first: &Symptom| {
            record.at_us.abs_diff(first.began_us) < DRILL_US.max(first.noticed_us - first.began_us)
                && record.event().is_some_and(|event| event.kind == Some(Kind::Drill) && event.group == first.group)
        };
        let had_drill = first.is_some_and(|first| records.clone().any(|record| is_drill_of(record, first)));
        let mut messages = records.clone().filter_map(Record::event).map(|event| &*event.message);
        let changed_checkpoint =
            messages.find(|message| message.contains("has changed since the cluster was launched"));
        let samples = records.filter_map(|record| Some((record.node.as_deref(), record.sample()?))).collect();
        Self { samples, traffic, had_drill, changed_checkpoint }
    }

    /// The group that had the most of something, at the moment when it did.
    pub fn peak(&self, of: impl Fn(&Group) -> f64) -> Option<&'a Group> {
        self.groups().max_by(|a, b| of(a).total_cmp(&of(b)))
    }

    pub fn fullest_pool(&self) -> Option<(&'a Group, f64)> {
        let share = |group: &Group| group.work.used_tokens as f64 / group.total_tokens.max(1) as f64;
        self.peak(share).map(|group| (group, share(group)))
    }

    fn groups(&self) -> impl Iterator<Item = &'a Group> {
        self.samples.iter().flat_map(|(_, sample)| &sample.groups).filter(|group| !group.is_elsewhere)
    }

    /// How much a total rose, over all groups.
    fn rise(&self, of: impl Fn(&Group) -> u64) -> u64 {
        rise(self.groups().map(|group| ((group.id, &group.name), of(group))))
    }

    fn rise_in_sample(&self, of: impl Fn(&Sample) -> u64) -> u64 {
        rise(self.samples.iter().map(|(node, sample)| (node, of(sample))))
    }

    pub fn oom_kills(&self) -> u64 {
        self.rise_in_sample(|sample| sample.host.map_or(0, |host| host.oom_kills))
    }

    pub fn card_trouble(&self) -> Option<String> {
        let silent = self.samples.iter().flat_map(|(_, sample)| &sample.gpus).find(|gpu| !gpu.answers);
        let errors = self.rise_in_sample(|sample| sample.gpus.iter().filter_map(|gpu| gpu.uncorrected_errors).sum());
        let corrupt = (errors > 0).then(|| format!("the cards had {errors} memory errors that were not corrected"));
        silent.map(|gpu| format!("card {} did not answer NVML", gpu.index)).or(corrupt)
    }

    pub fn traffic_summary(&self) -> String {
        let Traffic { outcomes, first_token, .. } = &self.traffic;
        match outcomes.get("ok") {
            None => "No request was served.".into(),
            Some(served) => {
                format!("{served} requests were served, and the slowest first token took {:.2} s.", first_token.worst_s)
            }
        }
    }

    fn about(&self, name: Verdict) -> Vec<String> {
        let lines = match name {
            Verdict::QueueSaturation => {
                let outcomes = self.traffic.outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}"));
                [
                    self.peak(|group| group.work.pending_tokens as f64).map(|Group { name, work, .. }| {
                        let requests = work.queued + work.running;
                        let tokens = work.pending_tokens;
                        format!(
                            "the longest queue that was sampled had {tokens} tokens to compute for {requests} requests, a \
                             predicted {:.1} s, in {name}",
                            work.predicted_wait_s
                        )
                    }),
                    (outcomes.len() > 0).then(|| format!("requests ended: {}", Vec::from_iter(outcomes).join(", "))),
                ]
            }
            Verdict::KvPoolExhausted => [
                self.fullest_pool().map(|(Group { name, total_tokens, .. }, share)| {
                    format!(
                        "the fullest pool that was sampled had {:.0}% of {total_tokens} tokens in use, in {name}",
                        100.0 * share
                    )
                }),
                Some(format!("{} streams were preempted", self.rise(|group| group.work.stats.preemptions))),
            ],
            Verdict::TransferStalled => {
                let received = self.rise(|group| if group.role == "prefill" { 0 } else { group.work.stats.hand_offs });
                [Some(format!("{received} hand-offs were completed")), None]
            }
            Verdict::RankCrashed => {
                let least =
                    self.samples.iter().filter_map(|(_, sample)| sample.host).map(|host| host.available_bytes).min();
                let kills = self.oom_kills();
                let memory = least.map(|bytes| {
                    format!(
                        "the host had at least {} MiB left, and its kernel killed {kills} processes for memory",
                        bytes >> 20
                    )
                });
                [memory, self.card_trouble()]
            }
            Verdict::StepHung => [Some(format!("{} steps were run", self.rise(|group| group.work.stats.steps))), None],
            Verdict::Healthy | Verdict::Unknown => [None, None],
        };
        lines.into_iter().flatten().collect()
    }
}

/// Each counter starts again at each launch.
fn rise<K: Hash + Eq>(readings: impl Iterator<Item = (K, u64)>) -> u64 {
    let mut last = HashMap::new();
    readings.map(|(counter, now)| last.insert(counter, now).map_or(0, |before| now.saturating_sub(before))).sum()
}

/// `symptoms` are one incident's, its cause first.
pub(super) fn weigh(name: Verdict, symptoms: &[Symptom], figures: &Figures) -> Hypothesis {
    let own: Vec<_> = symptoms.iter().filter(|symptom| symptom.points_to == name).collect();
    let Some(earliest) = own.first() else {
        let absent = match name {
            Verdict::QueueSaturation => "no request was refused for the backlog, and no first token was late",
            Verdict::KvPoolExhausted => "no request waited or was refused for pages",
            Verdict::TransferStalled => "no hand-off failed or stalled",
            Verdict::RankCrashed => "no rank exited",
            _ => "no step was overdue, and the watchdog did not fire",
        };
        let evidence_against = [absent.into()].into_iter().chain(figures.about(name)).collect();
        return Hypothesis { name, standing: Standing::RuledOut, evidence_for: Vec::new(), evidence_against };
    };
    let more = if own.len() > 1 { format!(" (and {} more such events)", own.len() - 1) } else { String::new() };
    let evidence_for = [format!("{}{more}", earliest.message)].into_iter().chain(figures.about(name)).collect();
    if symptoms[0].points_to == name {
        return Hypothesis { name, standing: Standing::Cause, evidence_for, evidence_against: Vec::new() };
    }
    let later_s = earliest.began_us.saturating_sub(symptoms[0].began_us) as f64 / 1e6;
    let evidence_against = vec![format!("it began {later_s:.1} s after the first event")];
    Hypothesis { name, standing: Standing::CameLater, evidence_for, evidence_against }
}
