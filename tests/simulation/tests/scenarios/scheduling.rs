use bulkhead_core::router::{Failure, Submission};
use bulkhead_core::{PAGE_TOKENS, Role};
use bulkhead_simulation::{Cluster, GroupSetup, Outcome, Setup, grammar};

use crate::{assert_all_served, run_until_tokens, seconds, single, split};

#[test]
fn a_short_prompt_passes_a_huge_one_which_still_comes_in_time() {
    for setup in [single(1, 1 << 16), split(1 << 16)] {
        let mut cluster = Cluster::start(&setup, 1);
        let huge = cluster.ask(15_000, 4);
        let first_short = cluster.ask(100, 4);
        while cluster.clients()[huge].token_times.is_empty() {
            cluster.run_for(seconds(0.1));
            cluster.ask(100, 4);
        }
        cluster.settle();
        assert!(cluster.clients()[first_short].first_token_wait() < Some(seconds(0.7)));
        assert!(cluster.clients()[huge].first_token_wait() <= setup.first_token_budget);
    }
}

#[test]
fn a_higher_priority_goes_first() {
    let mut cluster = Cluster::start(&single(1, 1 << 16), 1);
    (0..5).for_each(|_| _ = cluster.ask(2000, 4));
    let urgent = Submission { priority: 1, ..cluster.request(2000, 4) };
    let urgent = cluster.submit(urgent);
    assert_all_served(&mut cluster);
    let soonest = (0..=urgent).min_by_key(|&client| cluster.clients()[client].first_token_wait());
    assert_eq!(soonest, Some(urgent));
}

#[test]
fn chunks_are_sized_by_time_so_a_long_prompt_keeps_token_gaps_short() {
    let mut setup = Setup { first_token_budget: None, ..single(1, 1 << 16) };
    setup.speed.shape.attention = 1e-4;
    let mut cluster = Cluster::start(&setup, 1);
    let stream = cluster.ask(10, 1500);
    run_until_tokens(&mut cluster, stream, 1);
    let long = cluster.ask(30_000, 1);
    run_until_tokens(&mut cluster, long, 1);
    assert_eq!(cluster.clients()[stream].outcome(), None);
    assert!(cluster.clients()[stream].longest_gap() < seconds(0.16));
}

#[test]
fn a_tiny_pool_preempts_and_every_request_still_finishes() {
    for setup in [single(2, 128), split(128)] {
        let mut cluster = Cluster::start(&Setup { first_token_budget: None, ..setup.clone() }, 1);
        (0..12).for_each(|index| _ = cluster.ask(10 + index, 100));
        assert_all_served(&mut cluster);
        assert!(cluster.scheduling(setup.groups.len() - 1).stats.preemptions > 0);
    }
}

#[test]
fn output_pages_are_taken_only_as_they_are_needed() {
    let mut cluster = Cluster::start(&single(1, 4096), 1);
    let clients = [(); 8].map(|()| cluster.ask(10, 4000));
    run_until_tokens(&mut cluster, clients[7], 10);
    assert_eq!(cluster.scheduling(0).used_tokens, u64::from(8 * 2 * PAGE_TOKENS));
}

#[test]
fn a_cancellation_frees_its_pages_within_a_step() {
    let mut cluster = Cluster::start(&single(2, 1 << 15), 1);
    let client = cluster.ask(20_000, 10);
    cluster.run_for(seconds(1.0));
    cluster.cancel(client);
    let steps = cluster.scheduling(0).stats.steps;
    cluster.run_until(|cluster| cluster.scheduling(0).used_tokens == 0);
    assert_eq!(cluster.scheduling(0).stats.steps, steps + 1);
}

#[test]
fn a_client_that_stops_reading_is_paused_gives_up_its_pages_and_is_then_dropped() {
    let setup = single(1, 1024);
    let mut cluster = Cluster::start(&setup, 1);
    let [slow, gone] = [(); 2].map(|()| cluster.ask(400, 500));
    run_until_tokens(&mut cluster, gone, 5);
    [slow, gone].into_iter().for_each(|client| cluster.pause(client, true));
    let other = cluster.ask(900, 100);
    cluster.run_for(seconds(10.0));
    assert!(cluster.clients()[other].is_served());
    assert!(cluster.clients()[gone].token_times.len() <= 8);
    cluster.pause(slow, false);
    cluster.run_for(setup.slow_client_timeout);
    assert!(cluster.clients()[slow].is_served());
    assert_eq!(cluster.clients()[gone].outcome(), Some(&Outcome::Failed(Failure::SlowClient)));
    cluster.settle();
}

#[test]
fn a_client_that_reads_slowly_but_never_stops_is_not_dropped() {
    let setup = single(1, 1024);
    let mut cluster = Cluster::start(&setup, 1);
    let slow = cluster.ask(400, 500);
    run_until_tokens(&mut cluster, slow, 5);
    for _ in 0..5 {
        cluster.pause(slow, true);
        cluster.run_for(setup.slow_client_timeout / 2);
    }
    cluster.pause(slow, false);
    assert_all_served(&mut cluster);
}

#[test]
fn priority_and_deadlines_hold_with_no_budget() {
    let mut cluster = Cluster::start(&Setup { first_token_budget: None, ..single(1, 1 << 16) }, 1);
    (0..5).for_each(|_| _ = cluster.ask(2000, 4));
    let urgent = Submission { priority: 1, ..cluster.request(2000, 4) };
    let hurried = Submission { deadline: Some(seconds(3.0)), ..cluster.request(2000, 4) };
    let [urgent, hurried] = [urgent, hurried].map(|submission| cluster.submit(submission));
    cluster.settle();
    assert_eq!((0..=urgent).min_by_key(|&client| cluster.clients()[client].first_token_wait()), Some(urgent));
    assert!(cluster.clients()[hurried].refusal().unwrap().message.contains("deadline"));
}

#[test]
fn a_request_with_no_max_tokens_that_fills_a_small_pool_goes_on_in_a_larger_one() {
    let mut setup = split(16_384);
    setup.groups.insert(1, GroupSetup::new(Role::Decode, 1, 128));
    let mut cluster = Cluster::start(&setup, 1);
    for _ in 0..4 {
        let submission = Submission { is_open_ended: true, ..cluster.request(34, 1000) };
        cluster.submit(submission);
    }
    assert_all_served(&mut cluster);
    assert!(cluster.clients().iter().all(|client| client.token_times.len() == 1000));
    assert!(cluster.scheduling(1).stats.generated_tokens > 0);
}

#[test]
fn a_quick_mask_overlaps_its_step_and_a_late_one_changes_no_token() {
    let took = |mask_s: Option<f64>, every| {
        let mut cluster = Cluster::start(&single(2, 4096), 1);
        let mut submission = cluster.request(30, 200);
        submission.generation.sampling.grammar = mask_s.and_then(|mask_s| grammar(seconds(mask_s), every));
        cluster.submit(submission);
        assert_all_served(&mut cluster);
        let times = &cluster.clients()[0].token_times;
        (times[199] - times[0]).as_secs_f64()
    };
    assert!(took(Some(0.015), 1) < 1.1 * took(None, 1));
    assert!((3.0..9.0).contains(&took(Some(0.5), 40)));
}
