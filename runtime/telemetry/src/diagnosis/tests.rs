use super::*;
use crate::record::{Entry, Series, Traffic};

/// Each event is when it was noticed, in seconds, its kind and how long it had lasted.
fn records(events: &[(f64, Kind, f64)]) -> Vec<Record> {
    let record = |&(at_s, kind, lasted_s): &(f64, Kind, f64)| Record {
        node: None,
        at_us: ((1000.0 + at_s) * 1e6) as u64,
        entry: Entry::Event(Event { kind: Some(kind), lasted_s: Some(lasted_s), ..Event::default() }),
    };
    events.iter().map(record).collect()
}

fn of(records: &[Record], is_running: bool) -> Diagnosis {
    diagnose(&Vec::from_iter(records), is_running)
}

#[test]
fn a_cause_that_is_noticed_after_its_consequences_is_still_the_cause() {
    let cascade = [(2.0, Kind::Refused, 0.0), (3.0, Kind::TransferStalling, 3.1), (10.0, Kind::RankHung, 10.0)];
    let diagnosis = of(&records(&cascade), true);
    assert_eq!((diagnosis.verdict, diagnosis.cascade.len()), (Verdict::StepHung, 2));
    let standings: Vec<_> = diagnosis.hypotheses.iter().map(|it| it.standing).collect();
    use Standing::*;
    assert_eq!(standings, [CameLater, RuledOut, CameLater, RuledOut, Cause]);
    let at_once = [(0.0, Kind::HandOffFailed, 0.0), (0.01, Kind::RankExited, 0.0)];
    assert_eq!(of(&records(&at_once), true).verdict, Verdict::RankCrashed);
}

#[test]
fn the_latest_incident_gets_the_verdict_and_a_long_one_stays_one() {
    let mut events = vec![(0.0, Kind::RankExited, 0.0), (500.0, Kind::Preempted, 0.0)];
    events.extend((1..30).map(|minute| (500.0 + 60.0 * f64::from(minute), Kind::Refused, 0.0)));
    let diagnosis = of(&records(&events), true);
    assert_eq!(diagnosis.verdict, Verdict::KvPoolExhausted);
    assert_eq!(Vec::from_iter(diagnosis.earlier_incidents.iter().map(|it| it.points_to)), [Verdict::RankCrashed]);
}

#[test]
fn a_failure_after_a_recovery_is_an_incident_of_its_own_and_no_earlier_drill_is_blamed() {
    let drill = [(0.0, Kind::Drill, 0.0), (0.01, Kind::RankExited, 0.0), (0.5, Kind::Recovered, 0.0)];
    let blames_drill = |diagnosis: &Diagnosis| diagnosis.what_to_change.iter().any(|line| line.contains("drill"));
    assert!(blames_drill(&of(&records(&drill), true)));
    for (later, verdict) in [(Kind::RouterFailed, Verdict::Unknown), (Kind::Refused, Verdict::QueueSaturation)] {
        let diagnosis = of(&records(&[&drill[..], &[(24.0, later, 0.0)]].concat()), true);
        assert_eq!(
            (diagnosis.verdict, diagnosis.earlier_incidents.len(), blames_drill(&diagnosis)),
            (verdict, 1, false)
        );
    }
    let still_down = [(0.0, Kind::RankExited, 0.0), (24.0, Kind::Refused, 0.0)];
    assert_eq!(of(&records(&still_down), true).verdict, Verdict::RankCrashed);
}

#[test]
fn records_that_end_with_no_shutdown_are_trouble() {
    let [launch, stop] = [(0.0, Kind::Launched, 0.0), (9.0, Kind::Stopped, 0.0)];
    let cases =
        [(vec![launch], true), (vec![launch, stop], false), (vec![launch], false), (vec![launch, launch], true)];
    let verdicts = cases.map(|(events, is_running)| of(&records(&events), is_running).verdict);
    assert_eq!(verdicts, [Verdict::Healthy, Verdict::Healthy, Verdict::Unknown, Verdict::Unknown]);
}

#[test]
fn more_host_cache_is_advised_only_where_prompts_repeat_and_miss() {
    for (repeated_tokens, cached_tokens, helps) in [(0, 0, false), (800, 780, false), (800, 100, true)] {
        let mut all = records(&[(0.0, Kind::Refused, 0.0)]);
        let traffic = Traffic { prompt_tokens: 1000, repeated_tokens, cached_tokens, ..Traffic::default() };
        all.push(Record { entry: Entry::Traffic(traffic), ..all[0].clone() });
        let diagnosis = of(&all, true);
        let names_it = |lines: &[String]| lines.iter().any(|line| line.contains("host cache"));
        assert_eq!((names_it(&diagnosis.what_to_change), names_it(&diagnosis.would_not_help)), (helps, !helps));
    }
}

/// A real cluster wrote them. Whatever is added to the format, nothing in them may be lost or renamed.
#[test]
fn files_of_format_1_open_whole() {
    fn contains(whole: &serde_json::Value, part: &serde_json::Value) -> bool {
        match part {
            serde_json::Value::Object(fields) => fields.iter().all(|(name, field)| contains(&whole[name], field)),
            serde_json::Value::Array(items) => (0..).zip(items).all(|(index, item)| contains(&whole[index], item)),
            _ => whole == part,
        }
    }
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/released/recorder");
    let records = crate::recorder::read(&folder, &Series::ALL, 0).unwrap();
    let read: Vec<serde_json::Value> = records.iter().map(|it| serde_json::from_str(&it.to_line()).unwrap()).collect();
    for file in folder.read_dir().unwrap() {
        for line in std::fs::read_to_string(file.unwrap().path()).unwrap().lines().skip(1) {
            assert!(read.iter().any(|record| contains(record, &serde_json::from_str(line).unwrap())), "{line}");
        }
    }
    assert_eq!(of(&records, false).verdict, Verdict::RankCrashed);
}
