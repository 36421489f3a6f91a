//! The incident at its true size: 20 prompts with 220,000 tokens, on 4 + 4 ranks, with a cap of 32 queued requests.

use std::time::Duration;

use bulkhead_core::Role;
use bulkhead_simulation::{Cluster, GroupSetup, Outcome, Setup};

use crate::seconds;

/// A client gives up after this long with no first token.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Aftermath {
    served: usize,
    gave_up: usize,
    refusals: usize,
    slowest_first_token: Duration,
}

/// Refused clients come back when they are told to.
fn replay(first_token_budget: Option<Duration>) -> Aftermath {
    let groups = [Role::Prefill, Role::Decode].map(|role| GroupSetup::new(role, 4, 1 << 18));
    let mut cluster = Cluster::start(&Setup { first_token_budget, max_queued_requests: 32, ..Setup::new(groups) }, 1);
    let lengths = (0..10).flat_map(|pair| [11_000 - 500 * pair, 11_000 + 500 * pair]);
    let mut open: Vec<_> = lengths.map(|length| cluster.ask(length, 100)).collect();
    let mut aftermath = Aftermath::default();
    while !open.is_empty() {
        cluster.run_for(seconds(0.1));
        open.retain_mut(|index| {
            let client = &cluster.clients()[*index];
            let now = cluster.now();
            match &client.outcome {
                None if client.token_times.is_empty() && now - client.sent_at > PATIENCE => cluster.cancel(*index),
                None => {}
                Some((Outcome::Refused(refusal), at)) if now < *at + refusal.retry_after.max(seconds(1.0)) => {}
                Some((Outcome::Refused(_), _)) => {
                    aftermath.refusals += 1;
                    *index = cluster.submit(client.submission.clone());
                }
                Some((outcome, _)) => {
                    aftermath.served += usize::from(*outcome == Outcome::Served);
                    aftermath.gave_up += usize::from(*outcome == Outcome::Cancelled);
                    aftermath.slowest_first_token =
                        aftermath.slowest_first_token.max(client.first_token_wait().unwrap_or_default());
                    return false;
                }
            }
            true
        });
    }
    cluster.settle();
    assert_eq!([0, 1].map(|group| cluster.supervision(group).restarts), [0, 0]);
    println!("{aftermath:?}");
    aftermath
}

#[test]
fn with_admission_off_nobody_is_refused_and_most_clients_give_up() {
    let aftermath = replay(None);
    assert_eq!((aftermath.refusals, aftermath.served, aftermath.gave_up), (0, 4, 16));
}

#[test]
fn with_admission_on_everybody_is_served_within_the_budget_of_being_admitted() {
    let aftermath = replay(Some(seconds(30.0)));
    assert_eq!((aftermath.served, aftermath.gave_up), (20, 0));
    assert!(aftermath.refusals >= 17 && aftermath.slowest_first_token <= seconds(30.0));
}

#[test]
fn one_router_spreads_its_load_over_a_thousand_ranks() {
    let groups = (0..250).map(|index| GroupSetup::new([Role::Prefill, Role::Decode][index % 2], 4, 4096));
    let mut cluster = Cluster::start(&Setup::new(groups), 1);
    for _ in 0..1000 {
        cluster.ask(500, 50);
        cluster.run_for(seconds(0.005));
    }
    crate::assert_all_served(&mut cluster);
    let busy = (0..250).filter(|&group| cluster.scheduling(group).stats.hand_offs > 0).count();
    assert!(busy >= 230, "{busy}");
}
