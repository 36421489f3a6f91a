//! Whatever one API key sends, another gets its share of the slots, the pages and the queue.

use std::time::Duration;

use bulkhead_core::router::Submission;
use bulkhead_core::{Entitlement, Tenant};
use bulkhead_simulation::{Client, Cluster, Setup, grammar};

use crate::{assert_all_served, seconds, single, split};

const QUIET: Tenant = Tenant(1);

fn shared(kv_tokens: u32) -> impl Iterator<Item = Setup> {
    [single(2, kv_tokens), split(kv_tokens)].into_iter().flat_map(|setup| {
        [setup.first_token_budget, None].map(|first_token_budget| Setup {
            first_token_budget,
            has_multiple_keys: true,
            ..setup.clone()
        })
    })
}

/// One request with `n` choices.
fn send_choices(cluster: &mut Cluster, first: &Submission, n: u64) {
    for choice in 0..n {
        let mut submission = Submission { follows: choice > 0, ..first.clone() };
        submission.generation.sampling.seed += choice;
        cluster.submit(submission);
    }
}

/// The loud key acts before each of the quiet one's requests.
#[track_caller]
fn assert_quiet_key_is_served(setup: &Setup, wait: Duration, gap: Duration, loud: impl Fn(&mut Cluster)) {
    let mut cluster = Cluster::start(setup, 1);
    let mut quiet = Vec::new();
    for _ in 0..6 {
        loud(&mut cluster);
        cluster.run_for(seconds(5.0));
        let submission = Submission { tenant: QUIET, ..cluster.request(200, 20) };
        quiet.push(cluster.submit(submission));
    }
    cluster.run_until(|cluster| quiet.iter().all(|&client| cluster.clients()[client].outcome.is_some()));
    for client in quiet.iter().map(|&client| &cluster.clients()[client]) {
        let times = (client.first_token_wait(), client.longest_gap());
        assert!(
            client.is_served() && times.0 < Some(wait) && times.1 < gap,
            "{:?} {times:?} {setup:?}",
            client.outcome
        );
    }
    (0..cluster.clients().len()).for_each(|client| cluster.cancel(client));
    cluster.settle();
}

#[test]
fn many_long_choices_leave_another_key_a_slot_and_pages() {
    for setup in shared(1 << 20).chain(shared(8192)) {
        // Preempted streams go first, and half of the small pool takes 4 s to compute again.
        assert_quiet_key_is_served(&setup, seconds(6.0), seconds(1.0), |cluster| {
            let first = cluster.request(30, 300);
            send_choices(cluster, &first, 256);
        });
    }
}

#[test]
fn the_highest_priority_passes_only_its_own_key() {
    for setup in shared(1 << 18) {
        assert_quiet_key_is_served(&setup, seconds(3.0), seconds(1.0), |cluster| {
            for _ in 0..100 {
                let submission = Submission { priority: i32::MAX, ..cluster.request(1000, 50) };
                cluster.submit(submission);
            }
        });
    }
}

#[test]
fn slow_formats_pause_another_keys_streams_by_at_most_a_step() {
    for setup in shared(1 << 18) {
        // A step of 50 streams takes 70 ms, and one with a prompt up to 150.
        assert_quiet_key_is_served(&setup, seconds(1.0), seconds(0.3), |cluster| {
            for every in [1, 2, 20, 50] {
                let mut first = cluster.request(30, 500);
                first.generation.sampling.grammar = grammar(seconds(1.5), every);
                send_choices(cluster, &first, 2);
            }
        });
    }
}

#[test]
fn a_batch_of_very_long_prompts_leaves_another_key_a_lane_for_its_own() {
    let mut cluster = Cluster::start(
        &Setup { has_multiple_keys: true, first_token_budget: Some(seconds(4.0)), ..single(1, 1 << 18) },
        1,
    );
    for (tenant, follows) in [(Tenant(0), false), (Tenant(0), true), (Tenant(0), true), (QUIET, false)] {
        let submission = Submission { tenant, follows, ..cluster.request(6000, 4) };
        cluster.submit(submission);
    }
    assert_all_served(&mut cluster);
}

#[test]
fn a_deadline_that_cannot_be_met_does_not_shrink_another_keys_share() {
    let served = |is_rivalled: bool| {
        let mut cluster = Cluster::start(&Setup { has_multiple_keys: true, ..single(2, 1 << 18) }, 1);
        for round in 0..30 {
            let hurried = Submission { deadline: Some(seconds(1e-6)), ..cluster.request(100, 4) };
            if is_rivalled && round % 10 < 2 {
                cluster.submit(hurried);
            }
            let submission = Submission { tenant: QUIET, ..cluster.request(1000, 4) };
            cluster.submit(submission);
            cluster.run_for(seconds(0.01));
        }
        cluster.settle();
        cluster.clients().iter().filter(|client| client.is_served()).count()
    };
    assert!(served(true) >= served(false));
}

#[test]
fn two_tenants_that_want_everything_get_shares_by_their_weights_and_all_their_streams_end() {
    let weights = [([100, 100], [8, 8]), ([100, 300], [4, 12]), ([300, 100], [12, 4])];
    for (mut setup, (weights, expected)) in shared(1 << 18).flat_map(|setup| weights.map(|it| (setup.clone(), it))) {
        setup.groups.iter_mut().for_each(|group| group.max_running = 16);
        let mut cluster = Cluster::start(&setup, 1);
        for (tenant, weight) in [Tenant(0), QUIET].into_iter().zip(weights) {
            let entitlement = Entitlement { weight, precedence: 0 };
            let first = Submission { tenant, entitlement, ..cluster.request(30, 300) };
            send_choices(&mut cluster, &first, 32);
            cluster.run_for(seconds(3.0));
        }
        let is_running =
            |client: &&Client| client.token_times.last().is_some_and(|at| cluster.now() - *at < seconds(0.5));
        let running = [0..32, 32..64].map(|all| cluster.clients()[all].iter().filter(is_running).count());
        assert_eq!(running, expected, "{setup:?}");
        assert_all_served(&mut cluster);
    }
}

#[test]
fn a_priority_that_the_operator_grants_passes_other_tenants_and_breaks_no_promise() {
    let wait = |precedence| {
        let mut cluster = Cluster::start(&Setup { has_multiple_keys: true, ..single(1, 1 << 18) }, 1);
        for tenant in 0..11 {
            let entitlement = Entitlement { precedence: if tenant == 10 { precedence } else { 0 }, weight: 100 };
            let submission = Submission { tenant: Tenant(tenant), entitlement, ..cluster.request(1000, 4) };
            cluster.submit(submission);
        }
        assert_all_served(&mut cluster);
        cluster.clients()[10].first_token_wait().unwrap()
    };
    assert!(wait(1) < seconds(3.0) && wait(0) > seconds(10.0), "{:?} {:?}", wait(1), wait(0));
}
