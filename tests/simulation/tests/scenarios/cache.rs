use std::cell::Cell;
use std::rc::Rc;

use bulkhead_core::router::{Routing, Submission};
use bulkhead_core::{Role, Salt};
use bulkhead_simulation::{Cluster, Fate, Fault, GroupSetup, Mail, Setup, ToRank};

use crate::{DECODE, assert_all_served, run_until_tokens, seconds, single, split};

fn with_host(writes_through: bool) -> Setup {
    Setup::new([GroupSetup { host_tokens: 1 << 14, writes_through, ..GroupSetup::new(Role::Both, 2, 1024) }])
}

/// Returns its cached tokens.
fn serve(cluster: &mut Cluster, submission: &Submission) -> u32 {
    let client = cluster.submit(submission.clone());
    cluster.settle();
    assert!(cluster.clients()[client].is_served());
    cluster.clients()[client].cached_tokens.unwrap()
}

fn is_copy(mail: &Mail) -> bool {
    matches!(mail, Mail::Rank(_, 1, ToRank::Copied { .. }))
}

#[test]
fn a_repeat_finds_all_its_whole_pages_unless_its_salt_differs_or_the_cache_was_flushed() {
    for setup in [single(2, 4096), split(4096), with_host(true)] {
        let mut cluster = Cluster::start(&setup, 1);
        let request = cluster.request(1000, 5);
        let mut salted = request.clone();
        salted.generation.salt = Salt(1);
        assert_eq!([&request, &request, &salted, &salted].map(|it| serve(&mut cluster, it)), [0, 992, 0, 992]);
        cluster.flush_cache();
        assert_eq!(serve(&mut cluster, &request), 0);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once_and_are_admitted_for_that() {
    for setup in [single(2, 1 << 16), split(1 << 18)] {
        let mut cluster = Cluster::start(&Setup { first_token_budget: Some(seconds(10.0)), ..setup }, 1);
        let stem = cluster.request(4000, 5);
        for own in 0..16 {
            let mut request = stem.clone();
            request.generation.tokens[3990..].fill(own);
            cluster.submit(request);
        }
        assert_all_served(&mut cluster);
        assert!(cluster.clients()[1..].iter().all(|client| client.cached_tokens == Some(3984)));
        assert!(cluster.clients()[15].first_token_wait() < Some(seconds(6.0)));
    }
}

#[test]
fn a_cancelled_prompt_keeps_its_finished_chunks_for_its_retry() {
    for setup in [single(2, 8192), split(8192)] {
        let mut cluster = Cluster::start(&setup, 1);
        let request = cluster.request(4000, 5);
        let client = cluster.submit(request.clone());
        cluster.run_for(seconds(2.5));
        cluster.cancel(client);
        let cached = serve(&mut cluster, &request);
        assert!((1800..2500).contains(&cached), "{cached}");
    }
}

#[test]
fn a_next_turn_reuses_the_answer_that_decode_made() {
    let mut cluster = Cluster::start(&split(4096), 1);
    let first = cluster.ask(500, 300);
    cluster.settle();
    let second = cluster.follow_up(first, 100, 5);
    assert_eq!(serve(&mut cluster, &second), 784);
}

#[test]
fn a_hand_off_sends_only_the_pages_that_decode_lacks() {
    let mut cluster = Cluster::start(&split(4096), 1);
    let first = cluster.ask(1600, 2);
    cluster.settle();
    let pages = Rc::new(Cell::new(0));
    let longer = cluster.follow_up(first, 600, 2);
    let counter = Rc::clone(&pages);
    cluster.intercept(move |mail| {
        if let Mail::Rank(_, 0, ToRank::Chunk { chunk, .. }) = mail {
            counter.set(counter.get() + chunk.pages.len());
        }
        Fate::Deliver
    });
    let client = cluster.submit(longer);
    run_until_tokens(&mut cluster, client, 1);
    assert_eq!((pages.get(), cluster.scheduling(DECODE).stats.hand_offs), (2201_usize.div_ceil(16) - 100, 2));
}

#[test]
fn evicted_pages_come_back_from_the_host_under_either_policy() {
    for writes_through in [true, false] {
        let mut cluster = Cluster::start(&with_host(writes_through), 1);
        let requests = [(); 4].map(|()| cluster.request(900, 40));
        serve(&mut cluster, &requests[0]);
        assert_eq!(cluster.scheduling(0).host_tokens, if writes_through { 928 } else { 0 });
        requests[1..].iter().for_each(|request| assert_eq!(serve(&mut cluster, request), 0));
        requests.iter().for_each(|request| assert_eq!(serve(&mut cluster, request), 896));
    }
}

#[test]
fn a_slow_load_holds_up_no_stream_and_its_pages_are_not_read_or_reused_until_it_is_over() {
    for cancels in [false, true] {
        let mut cluster = Cluster::start(&with_host(true), 1);
        let [evicted, evictor] = [cluster.request(500, 5), cluster.request(1000, 5)];
        [&evicted, &evictor].into_iter().for_each(|request| _ = serve(&mut cluster, request));
        cluster.intercept(|mail| if is_copy(mail) { Fate::Hold } else { Fate::Deliver });
        let loading = cluster.submit(evicted);
        let stream = cluster.ask(10, 200);
        cluster.run_for(seconds(1.0));
        if cancels {
            cluster.cancel(loading);
        }
        run_until_tokens(&mut cluster, stream, 200);
        assert!(cluster.clients()[loading].token_times.is_empty() && cluster.scheduling(0).used_tokens >= 496);
        assert!(cluster.clients()[stream].longest_gap() < seconds(0.03));
        cluster.settle();
        assert_eq!(cluster.clients()[loading].cached_tokens, (!cancels).then_some(496));
    }
}

#[test]
fn a_restarted_rank_comes_back_warm_and_recomputes_only_the_tail() {
    let mut cluster = Cluster::start(&with_host(true), 1);
    let client = cluster.ask(900, 100);
    run_until_tokens(&mut cluster, client, 50);
    cluster.inject(Fault::Kill { group: 0, rank: 1 });
    assert_all_served(&mut cluster);
    // Half a second of that is the load. Computing it all again would add a whole one.
    assert!(cluster.clients()[client].longest_gap() < seconds(0.75));
}

#[test]
fn a_page_that_was_half_written_at_a_crash_is_never_served() {
    let mut cluster = Cluster::start(&with_host(true), 1);
    let request = cluster.request(900, 1);
    let mut copies = 0;
    cluster.intercept(move |mail| {
        copies += u32::from(is_copy(mail));
        if is_copy(mail) && copies > 2 { Fate::Lose } else { Fate::Deliver }
    });
    let client = cluster.submit(request.clone());
    run_until_tokens(&mut cluster, client, 1);
    cluster.inject(Fault::Kill { group: 0, rank: 1 });
    cluster.settle();
    assert!((1..600).contains(&serve(&mut cluster, &request)));
}

#[test]
fn a_flush_reaches_the_host_tier_of_a_group_that_was_down_at_the_time() {
    let mut cluster = Cluster::start(&with_host(true), 1);
    let request = cluster.request(900, 1);
    serve(&mut cluster, &request);
    cluster.inject(Fault::Kill { group: 0, rank: 0 });
    cluster.run_for(seconds(0.1));
    cluster.flush_cache();
    assert_eq!(serve(&mut cluster, &request), 0);
}

#[test]
fn a_preempted_request_resumes_from_the_host() {
    let busy_for = |setup: Setup| {
        let mut cluster = Cluster::start(&Setup { first_token_budget: None, ..setup }, 1);
        let [first, second] = [(); 2].map(|()| cluster.ask(450, 550));
        assert_all_served(&mut cluster);
        assert_eq!(cluster.scheduling(0).stats.preemptions, 1);
        let freed_at = *cluster.clients()[first].token_times.last().unwrap();
        *cluster.clients()[second].token_times.iter().find(|at| **at > freed_at).unwrap() - freed_at
    };
    assert!(busy_for(single(2, 1024)) > seconds(0.45));
    assert!(busy_for(with_host(true)).max(busy_for(with_host(false))) < seconds(0.15));
}

#[test]
fn conversations_stay_with_their_cache_and_a_hot_prefix_still_spreads() {
    let hit_rate = |routing| {
        let mut cluster =
            Cluster::start(&Setup { routing, ..Setup::new([GroupSetup::new(Role::Both, 1, 1 << 14); 4]) }, 1);
        let mut last: Vec<_> = (0..11).map(|_| cluster.ask(300, 40)).collect();
        for _ in 0..5 {
            cluster.settle();
            for client in &mut last {
                let next = cluster.follow_up(*client, 100, 40);
                *client = cluster.submit(next);
            }
        }
        assert_all_served(&mut cluster);
        let sum =
            |of: fn(&bulkhead_simulation::Client) -> u32| f64::from(cluster.clients().iter().map(of).sum::<u32>());
        sum(|client| client.cached_tokens.unwrap()) / sum(|client| client.submission.generation.prompt_length)
    };
    assert!(hit_rate(Routing::CacheAware) > 0.75 && hit_rate(Routing::RoundRobin) < 0.3);

    let mut cluster = Cluster::start(&Setup::new([GroupSetup::new(Role::Both, 1, 1 << 16); 4]), 1);
    let stem = cluster.ask(1000, 1);
    cluster.settle();
    for _ in 0..60 {
        let request = cluster.follow_up(stem, 100, 200);
        cluster.submit(request);
    }
    cluster.run_for(seconds(3.0));
    assert!((0..4).all(|group| cluster.scheduling(group).running >= 8));
}

#[test]
fn the_disk_outlasts_a_kill_and_one_that_hangs_holds_up_no_stream() {
    let setup = Setup::new([GroupSetup { has_disk_cache: true, ..GroupSetup::new(Role::Both, 2, 4096) }]);
    let mut cluster = Cluster::start(&setup, 1);
    let request = cluster.request(1000, 5);
    let mut after_a_kill = |fault: Option<Fault>| {
        fault.into_iter().chain([Fault::Kill { group: 0, rank: 1 }]).for_each(|fault| cluster.inject(fault));
        cluster.settle();
        serve(&mut cluster, &request)
    };
    assert_eq!([None, None, Some(Fault::LoseDiskEntries(1)), None].map(&mut after_a_kill), [0, 992, 0, 992]);
    // No rank has had this flush when the group fails.
    cluster.flush_cache();
    (0..2).for_each(|rank| cluster.inject(Fault::Kill { group: 0, rank }));
    cluster.settle();
    assert_eq!(serve(&mut cluster, &request), 0);

    let stream = cluster.ask(10, 300);
    run_until_tokens(&mut cluster, stream, 1);
    cluster.intercept(|mail| {
        if matches!(mail, Mail::Rank(_, 1, ToRank::CopiedWithDisk { .. })) { Fate::Hold } else { Fate::Deliver }
    });
    cluster.ask(1000, 5);
    run_until_tokens(&mut cluster, stream, 300);
    assert!(cluster.held() > 0 && cluster.clients()[stream].longest_gap() < seconds(0.1));
    assert_all_served(&mut cluster);
}

#[test]
fn a_frozen_rank_is_found_even_if_the_request_that_it_was_to_fetch_for_has_gone() {
    let setup = Setup::new([GroupSetup { has_disk_cache: true, ..GroupSetup::new(Role::Both, 2, 4096) }]);
    let mut cluster = Cluster::start(&setup, 1);
    cluster.inject(Fault::Freeze { group: 0, rank: 1 });
    let client = cluster.ask(1000, 5);
    cluster.run_for(seconds(0.01));
    cluster.cancel(client);
    cluster.settle();
    assert_eq!(cluster.supervision(0).restarts, 1);
}
