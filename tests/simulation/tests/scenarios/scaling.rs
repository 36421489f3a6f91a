//! Replicas and their roles follow a day's load.

use bulkhead_core::Role;
use bulkhead_simulation::day::Day;

const HOUR: usize = 3600;
const ROLES: [Role; 2] = [Role::Prefill, Role::Decode];

#[track_caller]
fn assert_follows_the_load_and_does_not_flap(day: &Day, most_turns: usize) {
    assert!(day.cluster.clients().iter().all(|client| client.is_served() || client.refusal().is_some()));
    assert!(day.share_served() > 0.995, "{}", day.share_served());
    let [morning, evening] = [11 * HOUR, 19 * HOUR].map(|second| ROLES.map(|role| day.replicas_at(second, role)));
    assert!(morning[0] > morning[1] && evening[1] > evening[0], "{morning:?} {evening:?}");
    for changes in ROLES.map(|role| day.changes(role)) {
        assert!(changes.windows(2).filter(|pair| pair[0].1 != pair[1].1).count() <= most_turns, "{changes:?}");
    }
}

#[test]
fn replicas_come_for_each_peak_and_go_after_it() {
    let day = Day::run(1, 2..=8, true);
    // One turn at the peak, and two for a replica that goes too soon, once on each side of it.
    assert_follows_the_load_and_does_not_flap(&day, 5);
    assert!(day.mean_replicas() < 3.0 && [4 * HOUR, 24 * HOUR - 1].iter().all(|at| day.roles[*at].len() == 2));
}

#[test]
fn a_fixed_number_change_their_roles() {
    let day = Day::run(1, 4..=4, true);
    assert_follows_the_load_and_does_not_flap(&day, 1);
    assert_eq!(day.mean_replicas(), 4.0);
}
