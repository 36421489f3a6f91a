//! Finds the cause of the latest incident in a cluster's records.
//!
//! One failure sets off others: a hung rank stalls hand-offs, which fill the pool, which fills the queue. So each
//! symptom is dated from when it began and not from when it was noticed, and the verdict goes to the earliest.

mod advice;
mod evidence;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use evidence::Figures;
use serde::Serialize;

use crate::log::printable;
use crate::record::{Event, Kind, Record, TenantTraffic, timestamp};

pub const DEFAULT_WINDOW: Duration = Duration::from_hours(3);
/// A symptom that lasts is logged again within this.
const REPEAT_US: u64 = 8_000_000;
/// Symptoms with this much calm between them belong to different incidents.
const CALM_US: u64 = 120_000_000;
/// A rank's fault shows at its peers at once, and by a different path, so their symptoms can be logged just before it.
const CONSEQUENCE_US: u64 = 1_000_000;
const MAX_CASCADE: usize = 12;
const MAX_LISTED_TENANTS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    QueueSaturation,
    KvPoolExhausted,
    TransferStalled,
    RankCrashed,
    StepHung,
    Unknown,
}

const HYPOTHESES: [Verdict; 5] = [
    Verdict::QueueSaturation,
    Verdict::KvPoolExhausted,
    Verdict::TransferStalled,
    Verdict::RankCrashed,
    Verdict::StepHung,
];

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub verdict: Verdict,
    pub summary: String,
    pub first_event: Option<Symptom>,
    /// The first of each other kind of symptom, in order.
    pub cascade: Vec<Symptom>,
    pub hypotheses: Vec<Hypothesis>,
    pub what_to_change: Vec<String>,
    pub would_not_help: Vec<String>,
    /// What each sent, round the incident if there was one.
    pub tenants: BTreeMap<String, TenantTraffic>,
    /// The first event of each.
    pub earlier_incidents: Vec<Symptom>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Symptom {
    pub began: String,
    pub noticed: String,
    pub points_to: Verdict,
    /// The one that saw it, in a cluster that has several.
    pub node: Option<String>,
    pub group: Option<String>,
    pub message: String,
    #[serde(skip)]
    kind: Kind,
    #[serde(skip)]
    began_us: u64,
    #[serde(skip)]
    noticed_us: u64,
}

#[derive(Debug, Serialize)]
pub struct Hypothesis {
    pub name: Verdict,
    pub standing: Standing,
    pub evidence_for: Vec<String>,
    pub evidence_against: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Cause,
    CameLater,
    RuledOut,
}

impl Verdict {
    fn of(kind: Kind) -> Option<Self> {
        Some(match kind {
            Kind::Refused | Kind::LateFirstToken | Kind::ClientsGiveUp => Self::QueueSaturation,
            Kind::RefusedForPages | Kind::Preempted | Kind::ShortOfPages => Self::KvPoolExhausted,
            Kind::TransferStalling | Kind::HandOffFailed => Self::TransferStalled,
            Kind::RankExited => Self::RankCrashed,
            Kind::RankHung | Kind::SlowStep => Self::StepHung,
            Kind::ActorPanicked | Kind::RouterFailed | Kind::NodeLost | Kind::CannotStart => Self::Unknown,
            Kind::RequestFailed | Kind::ConnectionLimit => Self::Unknown,
            Kind::Launched | Kind::Stopped | Kind::Drill | Kind::Recovered | Kind::Other => return None,
        })
    }

    fn meaning(self) -> &'static str {
        match self {
            Self::Healthy => "Nothing went wrong",
            Self::QueueSaturation => "More prompt work arrived than the cluster can compute",
            Self::KvPoolExhausted => "A KV pool ran out of pages",
            Self::TransferStalled => "KV did not get from prefill to decode",
            Self::RankCrashed => "A rank crashed, was killed or ran out of memory",
            Self::StepHung => "A rank stopped making progress",
            Self::Unknown => "There was trouble that fits none of the five usual causes",
        }
    }
}

impl Symptom {
    fn of(&Record { at_us, ref node, .. }: &Record, event: &Event) -> Option<Self> {
        let began_us = at_us.saturating_sub((event.lasted_s.unwrap_or(0.0) * 1e6) as u64);
        Some(Self {
            began: timestamp(began_us),
            noticed: timestamp(at_us),
            points_to: Verdict::of(event.kind?)?,
            node: node.clone(),
            group: event.group.clone(),
            message: event.message.clone(),
            kind: event.kind?,
            began_us,
            noticed_us: at_us,
        })
    }

    fn is_fault(&self) -> bool {
        matches!(self.points_to, Verdict::RankCrashed | Verdict::StepHung)
            || matches!(self.kind, Kind::ActorPanicked | Kind::RouterFailed | Kind::NodeLost)
    }

    fn order(&self) -> u64 {
        self.began_us + if self.is_fault() { 0 } else { CONSEQUENCE_US }
    }

    /// Whether it is a failure with no recovery by then.
    fn is_open_at(&self, at_us: u64, recoveries: &[&Record]) -> bool {
        let ends_it = |record: &&Record| {
            (self.noticed_us..=at_us).contains(&record.at_us) && record.event().is_some_and(|it| it.group == self.group)
        };
        self.is_failure() && !recoveries.iter().any(ends_it)
    }

    /// Something has to be restarted for it.
    fn is_failure(&self) -> bool {
        self.is_fault() && self.kind != Kind::SlowStep
    }
}

fn kind(record: &Record) -> Option<Kind> {
    record.event().and_then(|event| event.kind)
}

/// What has been seen in the last moments that a sample does not show, such as refusals. The last record is of now.
pub(crate) fn present_trouble(records: &[&Record]) -> Option<String> {
    let since_us = records.last()?.at_us.saturating_sub(REPEAT_US);
    let recent =
        records.iter().rev().take_while(|record| record.at_us > since_us && kind(record) != Some(Kind::Recovered));
    recent
        .filter_map(|record| Symptom::of(record, record.event()?))
        .find(|symptom| !symptom.is_failure())
        .map(|it| it.message)
}

/// What came before the last launch is only listed.
pub fn diagnose_last_launch(records: &[&Record], is_running: bool) -> Diagnosis {
    let launch = records.iter().rposition(|record| kind(record) == Some(Kind::Launched));
    let (before, latest) = records.split_at(launch.unwrap_or(0));
    let earlier = diagnose(before, false);
    let mut diagnosis = diagnose(latest, is_running);
    diagnosis.earlier_incidents.splice(..0, earlier.earlier_incidents.into_iter().chain(earlier.first_event));
    diagnosis
}

/// `records` are in the order of time.
pub fn diagnose(records: &[&Record], is_running: bool) -> Diagnosis {
    let mut incidents = incidents(records, is_running);
    let symptoms = incidents.pop().unwrap_or_default();
    let first = symptoms.first();
    let verdict = first.map_or(Verdict::Healthy, |first| first.points_to);
    let last_us = symptoms.iter().map(|symptom| symptom.noticed_us).max();
    let period = first
        .zip(last_us)
        .map_or(0..=u64::MAX, |(first, last_us)| first.began_us.saturating_sub(CALM_US)..=last_us + CALM_US);
    let figures = Figures::of(records.iter().copied().filter(|record| period.contains(&record.at_us)), first);
    let mut cascade = Vec::<Symptom>::new();
    for symptom in &symptoms {
        if !cascade.iter().any(|seen| (seen.kind, &seen.group) == (symptom.kind, &symptom.group)) {
            cascade.push(symptom.clone());
        }
    }
    let (what_to_change, would_not_help) = first.map(|first| advice::on(first, &figures)).unwrap_or_default();
    let timing = match first.zip(last_us) {
        Some((first, last_us)) => format!("It began at {}, and was last seen at {}.", first.began, timestamp(last_us)),
        None => figures.traffic_summary(),
    };
    Diagnosis {
        verdict,
        summary: format!(
            "{}. {timing}{}",
            verdict.meaning(),
            if is_running { "" } else { " The cluster is not running." }
        ),
        first_event: first.cloned(),
        cascade: cascade.into_iter().skip(1).take(MAX_CASCADE).collect(),
        hypotheses: HYPOTHESES.map(|name| evidence::weigh(name, &symptoms, &figures)).into(),
        what_to_change,
        would_not_help,
        tenants: figures.traffic.tenants,
        earlier_incidents: incidents.into_iter().filter_map(|symptoms| symptoms.into_iter().next()).collect(),
    }
}

/// Each in order, its cause first.
fn incidents(records: &[&Record], is_running: bool) -> Vec<Vec<Symptom>> {
    let mut symptoms: Vec<_> = records.iter().filter_map(|record| Symptom::of(record, record.event()?)).collect();
    // A node that is killed says nothing: its records just end.
    let runs: Vec<_> = records.chunk_by(|_, next| kind(next) != Some(Kind::Launched)).collect();
    let ended = &runs[..runs.len().saturating_sub(usize::from(is_running))];
    let has_served = |record: &&Record| kind(record).is_some() || record.sample().is_some();
    let has_stopped = |record: &&Record| kind(record) == Some(Kind::Stopped);
    for run in ended.iter().filter(|run| run.iter().any(has_served) && !run.iter().any(has_stopped)) {
        let message =
            "the records end with no shutdown: the node supervisor was killed, or its machine went down".into();
        let event = Event { kind: Some(Kind::NodeLost), message, ..Event::default() };
        symptoms.extend(Symptom::of(run[run.len() - 1], &event));
    }
    symptoms.sort_by_key(Symptom::order);
    let recoveries = Vec::from_iter(records.iter().copied().filter(|record| kind(record) == Some(Kind::Recovered)));
    let mut incidents = Vec::<Vec<_>>::new();
    let mut last_us = 0;
    for symptom in symptoms {
        // Once all that failed is back, the next failure has a cause of its own. So has any symptom after a pause.
        let so_far = incidents.last().map_or(&[][..], Vec::as_slice);
        let has_paused = symptom.began_us > last_us + 2 * REPEAT_US;
        let is_new = symptom.began_us > last_us + CALM_US
            || match so_far.iter().any(Symptom::is_failure) {
                true => {
                    (has_paused || symptom.is_fault())
                        && !so_far.iter().any(|it| it.is_open_at(symptom.began_us, &recoveries))
                }
                false => has_paused && symptom.is_fault(),
            };
        last_us = last_us.max(symptom.noticed_us);
        match incidents.last_mut() {
            Some(incident) if !is_new => incident.push(symptom),
            _ => incidents.push(vec![symptom]),
        }
    }
    incidents
}

fn words(name: impl Serialize) -> String {
    serde_json::to_value(name).ok().and_then(|value| value.as_str().map(String::from)).unwrap_or_default()
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dated = |Symptom { began, node, message, .. }: &Symptom| match node {
            Some(node) => format!("{began} on {node}: {message}"),
            None => format!("{began} {message}"),
        };
        let weighed = self.hypotheses.iter().flat_map(|it| {
            let heading = format!("{}: {}", words(it.name), words(it.standing).replace('_', " "));
            let pros = it.evidence_for.iter();
            let cons = it.evidence_against.iter();
            [heading]
                .into_iter()
                .chain(pros.map(|text| format!("  + {text}")))
                .chain(cons.map(|text| format!("  - {text}")))
        });
        let earlier = self.earlier_incidents.iter().map(|it| format!("{} ({})", dated(it), words(it.points_to)));
        let mut tenants = Vec::from_iter(&self.tenants);
        tenants.sort_by_key(|(_, own)| Reverse(own.prompt_tokens + own.generated_tokens));
        let tenant = |(name, own): (&String, &TenantTraffic)| {
            let TenantTraffic { requests, over_quota, refused, prompt_tokens, generated_tokens } = own;
            format!(
                "{name}: {prompt_tokens} tokens in, {generated_tokens} out; of {requests} requests, {refused} refused and {over_quota} over a quota"
            )
        };
        let sections: [(_, Vec<String>); 7] = [
            ("First event", self.first_event.iter().map(dated).collect()),
            ("Then", self.cascade.iter().map(dated).collect()),
            ("What to change", self.what_to_change.clone()),
            ("What would not help", self.would_not_help.clone()),
            ("The busiest tenants", tenants.into_iter().take(MAX_LISTED_TENANTS).map(tenant).collect()),
            ("Evidence", weighed.collect()),
            ("Earlier incidents", earlier.collect()),
        ];
        write!(f, "Verdict: {}\n{}", words(self.verdict), self.summary)?;
        for (heading, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            write!(f, "\n\n{heading}")?;
            lines.iter().try_for_each(|line| write!(f, "\n  {}", printable(line)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
