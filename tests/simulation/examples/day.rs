//! Prints how fixed replicas, and ones that follow the load, get through a day. Its argument is a seed.

use bulkhead_core::Role;
use bulkhead_simulation::day::Day;

fn main() {
    let seed = std::env::args().nth(1).map_or(1, |text| text.parse().expect("a seed is a number"));
    for (replicas, roles_follow_load) in [(2..=2, false), (4..=4, false), (4..=4, true), (2..=8, true)] {
        let day = Day::run(seed, replicas.clone(), roles_follow_load);
        println!(
            "{replicas:?} replicas, {} roles: {:.2} on average served {:.2}%, 99% of them within {:.1?}",
            if roles_follow_load { "automatic" } else { "fixed" },
            day.mean_replicas(),
            100.0 * day.share_served(),
            day.slow_first_token()
        );
        for role in [Role::Prefill, Role::Decode].into_iter().filter(|_| roles_follow_load) {
            let times = day.changes(role).into_iter().map(|(second, _)| {
                format!("{} at {:02}:{:02}", day.replicas_at(second, role), second / 3600, second / 60 % 60)
            });
            println!("  {role:?}: {}", Vec::from_iter(times).join(", "));
        }
    }
}
