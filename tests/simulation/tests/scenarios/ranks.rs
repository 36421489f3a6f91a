use std::time::Duration;

use bulkhead_core::protocol::RefusalReason;
use bulkhead_core::router::Failure;
use bulkhead_core::supervision::{GroupState, TIME_OUT};
use bulkhead_simulation::{Cluster, Fate, Fault, Mail, Outcome, Setup, ToRank, toy};

use crate::{DECODE, PREFILL, assert_all_served, run_until_tokens, seconds, single, split};

fn is_ready(cluster: &Cluster) -> bool {
    cluster.supervision(0).state == GroupState::Ready
}

#[test]
fn only_the_rank_that_died_or_hung_is_restarted() {
    for rank in 0..4 {
        let group = 0;
        let setup = single(4, 1024);
        for (fault, noticed_after) in [
            (Fault::Kill { group, rank }, Duration::ZERO),
            (Fault::Freeze { group, rank }, setup.watchdog),
            (Fault::Stick { group, rank }, setup.watchdog),
        ] {
            let mut cluster = Cluster::start(&setup, 1);
            let client = cluster.ask(50, 100);
            let before = cluster.pids(0);
            run_until_tokens(&mut cluster, client, 10);
            cluster.inject(fault);
            assert_all_served(&mut cluster);
            let replaced = (0..4).filter(|&rank| cluster.pids(0)[rank] != before[rank]);
            assert_eq!(Vec::from_iter(replaced), [rank], "{fault:?}");
            assert!(cluster.clients()[client].longest_gap() < noticed_after + seconds(2.0), "{fault:?}");
        }
    }
}

#[test]
fn a_group_is_not_ready_until_the_rank_that_died_during_its_restart_is_back_too() {
    let setup = single(4, 1024);
    let mut cluster = Cluster::start(&setup, 1);
    cluster.ask(50, 20);
    cluster.inject(Fault::Kill { group: 0, rank: 0 });
    cluster.run_for(setup.speed.load.mul_f64(0.9));
    cluster.inject(Fault::Kill { group: 0, rank: 3 });
    cluster.run_for(setup.speed.load);
    assert_eq!(cluster.supervision(0).state, GroupState::Restarting);
    assert_all_served(&mut cluster);
}

#[test]
fn one_event_that_takes_every_rank_is_one_failure() {
    let setup = single(8, 1024);
    for (is_frozen, noticed_after) in [(false, Duration::ZERO), (true, 2 * setup.watchdog)] {
        let mut cluster = Cluster::start(&setup, 1);
        let group = 0;
        let client = cluster.ask(50, 100);
        run_until_tokens(&mut cluster, client, 10);
        for rank in 0..8 {
            cluster.inject(if is_frozen { Fault::Freeze { group, rank } } else { Fault::Kill { group, rank } });
            cluster.run_for(seconds(0.005));
        }
        assert_all_served(&mut cluster);
        let gap = cluster.clients()[client].longest_gap();
        assert!(gap < noticed_after + seconds(2.0), "{gap:?}");
    }
}

#[test]
fn a_collective_that_deadlocks_gets_a_new_epoch_and_no_rank_is_killed() {
    let mut cluster = Cluster::start(&single(3, 1024), 1);
    let client = cluster.ask(50, 20);
    let pids = cluster.pids(0);
    cluster.intercept(|mail| match mail {
        Mail::Rank(_, _, ToRank::Part { epoch, .. }) if epoch.0 == 1 => Fate::Lose,
        _ => Fate::Deliver,
    });
    run_until_tokens(&mut cluster, client, 1);
    assert_all_served(&mut cluster);
    assert_eq!((cluster.supervision(0).restarts, cluster.pids(0)), (1, pids));
}

#[test]
fn a_slow_load_a_long_chunk_and_a_sleep_are_not_hangs() {
    let mut setup = Setup { first_token_budget: None, watchdog: seconds(1.0), ..single(2, 1024) };
    setup.speed.load = Duration::from_mins(15);
    setup.speed.token_s = 2.0;
    setup.speed.one_token_step_s = 5.0;
    let mut cluster = Cluster::start(&setup, 1);
    cluster.ask(100, 3);
    for _ in 0..20 {
        cluster.run_for(seconds(7.03));
        cluster.inject(Fault::Sleep(Duration::from_hours(8)));
    }
    assert_all_served(&mut cluster);
    assert_eq!(cluster.supervision(0).restarts, 0);
}

#[test]
fn a_load_that_stops_making_progress_is_a_hang() {
    let mut cluster = Cluster::start(&single(2, 1024), 1);
    cluster.inject(Fault::Kill { group: 0, rank: 1 });
    cluster.run_for(seconds(0.1));
    cluster.inject(Fault::Stick { group: 0, rank: 1 });
    cluster.settle();
    assert_eq!(cluster.supervision(0).restarts, 2);
}

#[test]
fn either_role_does_the_work_of_the_other_while_that_is_down() {
    for group in [PREFILL, DECODE] {
        let mut setup = split(1024);
        setup.speed.load = seconds(60.0);
        let mut cluster = Cluster::start(&setup, 1);
        let running = cluster.ask(100, 50);
        run_until_tokens(&mut cluster, running, 5);
        cluster.inject(Fault::Kill { group, rank: 0 });
        let new = cluster.ask(100, 50);
        cluster.run_for(seconds(3.0));
        assert!([running, new].iter().all(|&client| cluster.clients()[client].is_served()));
        cluster.settle();
    }
}

#[test]
fn with_no_group_at_all_requests_wait_a_bounded_time() {
    let mut setup = single(1, 1024);
    setup.speed.load = seconds(600.0);
    let mut cluster = Cluster::start(&setup, 1);
    let running = cluster.ask(100, 50);
    run_until_tokens(&mut cluster, running, 5);
    cluster.inject(Fault::Kill { group: 0, rank: 0 });
    let new = cluster.ask(100, 50);
    cluster.run_for(setup.first_token_budget.unwrap() + seconds(0.5));
    assert_eq!(cluster.clients()[new].refusal().unwrap().reason, RefusalReason::Unavailable);
    assert_eq!(cluster.clients()[running].outcome(), None);
    cluster.run_for(setup.recovery_timeout - setup.first_token_budget.unwrap());
    assert_eq!(cluster.clients()[running].outcome(), Some(&Outcome::Failed(Failure::NoGroup)));
    cluster.settle();
}

#[test]
fn a_group_that_keeps_failing_is_taken_out_of_service_and_tried_again_later() {
    let mut cluster = Cluster::start(&Setup { max_restarts: 2, ..single(1, 1024) }, 1);
    for _ in 0..3 {
        cluster.run_until(is_ready);
        cluster.inject(Fault::Crash { group: 0, rank: 0 });
        cluster.run_for(seconds(0.01));
    }
    assert_eq!(cluster.supervision(0).state, GroupState::OutOfService);
    assert!(cluster.supervision(0).last_failure.as_ref().unwrap().contains("max_restarts (2)"));
    let refused = cluster.ask(10, 1);
    assert_eq!(cluster.clients()[refused].refusal().unwrap().retry_after, TIME_OUT);
    cluster.run_for(TIME_OUT + seconds(1.0));
    assert!(is_ready(&cluster));
}

#[test]
fn only_the_poisoned_request_among_good_ones_fails_and_it_kills_twice_at_most() {
    for setup in [single(2, 4096), split(4096)] {
        let mut cluster = Cluster::start(&setup, 1);
        let stream = cluster.ask(20, 200);
        run_until_tokens(&mut cluster, stream, 1);
        (0..4).for_each(|_| _ = cluster.ask(30, 20));
        let mut poisoned = cluster.request(30, 20);
        poisoned.generation.tokens[7] = toy::POISON;
        let poisoned = cluster.submit(poisoned);
        (0..4).for_each(|_| _ = cluster.ask(30, 20));
        cluster.settle();
        for (index, client) in cluster.clients().iter().enumerate() {
            let expected = if index == poisoned { Outcome::Failed(Failure::Poison) } else { Outcome::Served };
            assert_eq!(client.outcome(), Some(&expected));
        }
        let epochs_ended: u64 = (0..setup.groups.len()).map(|group| cluster.supervision(group).epoch.0 - 1).sum();
        assert_eq!(epochs_ended, 2);
    }
}

#[test]
fn replay_after_a_large_failure_is_paced_and_the_oldest_stream_resumes_first() {
    let mut cluster = Cluster::start(&Setup { first_token_budget: None, ..single(1, 1 << 17) }, 1);
    let clients: Vec<_> = (0..40).map(|_| cluster.ask(1000, 1500)).collect();
    run_until_tokens(&mut cluster, clients[39], 1);
    let failed_at = cluster.now();
    cluster.inject(Fault::Kill { group: 0, rank: 0 });
    for _ in 0..100 {
        cluster.run_for(seconds(0.5));
        assert!(cluster.scheduling(0).queued <= 4);
    }
    assert_all_served(&mut cluster);
    let resumed_at =
        |client: &usize| cluster.clients()[*client].token_times.iter().find(|at| **at > failed_at + seconds(0.1));
    assert!(clients.iter().map(resumed_at).is_sorted());
    assert!(resumed_at(&clients[0]) < Some(&(failed_at + seconds(3.0))));
}

#[test]
fn streams_go_on_after_a_panic_a_cut_link_or_a_new_router_and_no_rank_restarts() {
    for fault in [Fault::Panic { group: DECODE }, Fault::CutLink { group: DECODE }, Fault::RestartRouter] {
        let mut cluster = Cluster::start(&split(1024), 1);
        let client = cluster.ask(100, 50);
        let pids = cluster.pids(DECODE);
        run_until_tokens(&mut cluster, client, 5);
        cluster.inject(fault);
        assert_all_served(&mut cluster);
        assert_eq!(cluster.pids(DECODE), pids);
    }
}

#[test]
fn a_drain_refuses_new_requests_finishes_what_it_can_and_ends_the_rest_on_time() {
    let mut cluster = Cluster::start(&split(8192), 1);
    let short = cluster.ask(100, 20);
    let long = cluster.ask(100, 4000);
    cluster.run_for(seconds(0.1));
    cluster.drain(seconds(5.0));
    let late = cluster.ask(10, 1);
    cluster.run_for(seconds(5.2));
    assert!(cluster.clients()[short].is_served());
    assert_eq!(cluster.clients()[long].outcome(), Some(&Outcome::Failed(Failure::ShutDown)));
    assert_eq!(cluster.clients()[late].refusal().unwrap().reason, RefusalReason::Draining);
    cluster.settle();
}
