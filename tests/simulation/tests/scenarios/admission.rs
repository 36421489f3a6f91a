use std::time::Duration;

use bulkhead_core::Tenant;
use bulkhead_core::protocol::RefusalReason;
use bulkhead_core::router::Submission;
use bulkhead_simulation::{Client, Cluster, Fate, Mail, Setup, ToRouter};

use crate::{DECODE, assert_all_served, run_until_tokens, seconds, single, split};

const BUDGET: Duration = Duration::from_secs(8);
const POOL: u32 = 1 << 18;
/// Prompt tokens a second, for prompts of about 2,000.
const CAPACITY: f64 = 910.0;

fn topologies() -> [Setup; 2] {
    [single(2, POOL), split(POOL)].map(|setup| Setup { first_token_budget: Some(BUDGET), ..setup })
}

/// Open loop: arrivals do not wait for answers.
fn offer(cluster: &mut Cluster, load: f64, duration: Duration, max_tokens: u32) {
    let end = cluster.now() + duration;
    while cluster.now() < end {
        let length = cluster.random().u32(1024..3072);
        let gap = -cluster.random().f64().ln();
        cluster.ask(length, max_tokens);
        cluster.run_for(seconds(gap * 2048.0 / (load * CAPACITY)));
    }
}

#[track_caller]
fn assert_promises_kept(clients: &[Client], budget: Duration) {
    for client in clients {
        match (client.refusal(), client.first_token_wait()) {
            (Some(_), _) => assert!(client.outcome.as_ref().unwrap().1 - client.sent_at < seconds(0.005)),
            (None, wait) => assert!(client.is_served() && wait <= Some(budget), "{wait:?}"),
        }
    }
}

#[test]
fn overload_is_refused_at_once_and_the_rest_is_served_in_time_at_full_speed() {
    for (setup, load) in topologies().iter().flat_map(|setup| [(setup, 3.0), (setup, 10.0)]) {
        let mut cluster = Cluster::start(setup, 1);
        offer(&mut cluster, load, seconds(600.0), 8);
        cluster.settle();
        assert_promises_kept(cluster.clients(), BUDGET);
        let served = cluster.clients().iter().filter(|client| client.is_served());
        let tokens: u32 = served.map(|client| client.submission.generation.prompt_length).sum();
        let goodput = f64::from(tokens) / 600.0 / CAPACITY;
        assert!(goodput > 0.9, "{goodput} at {load} times the capacity");
    }
}

#[test]
fn half_the_capacity_is_never_refused_on_the_default_budget() {
    for setup in [single(2, POOL), split(POOL)] {
        let mut cluster = Cluster::start(&setup, 1);
        offer(&mut cluster, 0.5, seconds(600.0), 8);
        assert_all_served(&mut cluster);
    }
}

#[test]
fn admission_counts_the_room_in_the_decode_pool() {
    let mut setup = Setup { first_token_budget: Some(BUDGET), ..split(POOL) };
    setup.groups[DECODE].kv_tokens = 8192;
    for seed in 0..3 {
        let mut cluster = Cluster::start(&setup, seed);
        offer(&mut cluster, 0.5, seconds(600.0), 1000);
        cluster.settle();
        assert_promises_kept(cluster.clients(), BUDGET);
        assert!(cluster.clients().iter().filter(|client| client.refusal().is_some()).count() > 20);
    }
}

#[test]
fn a_retry_at_the_stated_time_is_admitted_and_one_much_sooner_is_not() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&Setup { first_token_budget: Some(seconds(30.0)), ..setup }, 1);
        cluster.ask(9000, 8);
        cluster.settle();
        (0..4).for_each(|_| _ = cluster.ask(4800, 8));
        let retry = |cluster: &mut Cluster| {
            let client = cluster.ask(9000, 8);
            cluster.run_for(seconds(0.01));
            cluster.clients()[client].refusal().cloned()
        };
        let refusal = retry(&mut cluster).unwrap();
        assert!(refusal.message.contains("first_token_budget") && refusal.message.contains("4 requests"));
        cluster.run_for(refusal.retry_after / 2);
        assert!(retry(&mut cluster).is_some());
        cluster.run_for(refusal.retry_after / 2 + seconds(1.0));
        assert_eq!(retry(&mut cluster), None);
    }
}

#[test]
fn the_caps_hold_in_every_topology_even_with_prediction_off() {
    for setup in topologies() {
        for (max_queued_requests, max_queued_tokens, admitted) in [(3, 1 << 20, 3), (256, 5500, 5)] {
            let setup = Setup { first_token_budget: None, max_queued_requests, max_queued_tokens, ..setup.clone() };
            let mut cluster = Cluster::start(&setup, 1);
            (0..10).for_each(|_| _ = cluster.ask(1000, 8));
            cluster.settle();
            let (served, refused) = cluster.clients().split_at(admitted);
            assert!(served.iter().all(Client::is_served));
            assert!(refused.iter().all(|client| client.refusal().unwrap().reason == RefusalReason::QueueCap));
        }
    }
}

#[test]
fn a_client_deadline_lowers_the_budget() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&setup, 1);
        for deadline in [1.0, 3.0] {
            let submission = Submission { deadline: Some(seconds(deadline)), ..cluster.request(2000, 8) };
            cluster.submit(submission);
        }
        cluster.settle();
        assert!(cluster.clients()[0].refusal().unwrap().message.contains("the client's deadline"));
        assert!(cluster.clients()[1].is_served());
    }
}

#[test]
fn a_deadline_that_passes_before_a_group_answers_is_refused_as_a_deadline() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&setup, 1);
        cluster.intercept(|mail| match mail {
            Mail::RouterProcess(ToRouter::Reports(..)) => Fate::Hold,
            _ => Fate::Deliver,
        });
        let hurried = Submission { deadline: Some(seconds(0.001)), ..cluster.request(2000, 8) };
        let hurried = cluster.submit(hurried);
        cluster.run_until(|cluster| cluster.clients()[hurried].outcome.is_some());
        assert_eq!(cluster.clients()[hurried].refusal().unwrap().reason, RefusalReason::Deadline);
        cluster.release();
        cluster.settle();
    }
}

#[test]
fn a_group_that_refuses_everything_after_a_slow_spell_finds_that_it_is_over() {
    let mut cluster = Cluster::start(&single(1, POOL), 1);
    let slowed = cluster.ask(500, 1);
    while cluster.clients()[slowed].outcome.is_none() {
        cluster.intercept(|mail| if matches!(mail, Mail::Rank(..)) { Fate::Hold } else { Fate::Deliver });
        cluster.run_for(seconds(2.0));
        cluster.release();
    }
    cluster.settle();
    let mut is_served = || {
        let submission = Submission { deadline: Some(seconds(4.0)), ..cluster.request(2000, 1) };
        let client = cluster.submit(submission);
        cluster.run_for(seconds(6.0));
        cluster.clients()[client].is_served()
    };
    assert!(!is_served());
    assert!(is_served() || is_served());
}

#[test]
fn a_prompt_too_long_for_the_budget_has_one_lane_and_finishes_under_constant_overload() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&setup, 1);
        offer(&mut cluster, 3.0, seconds(20.0), 8);
        let hurried = Submission { deadline: Some(seconds(60.0)), ..cluster.request(200_000, 8) };
        let [hurried, huge, second] = [cluster.submit(hurried), cluster.ask(200_000, 8), cluster.ask(200_000, 8)];
        while cluster.clients()[huge].outcome.is_none() {
            offer(&mut cluster, 3.0, seconds(10.0), 8);
        }
        cluster.settle();
        assert!(cluster.clients()[huge].is_served());
        assert!(cluster.clients()[huge].first_token_wait() < Some(Duration::from_hours(1)));
        assert!(cluster.clients()[hurried].refusal().unwrap().message.contains("deadline"));
        assert_eq!(cluster.clients()[second].refusal().unwrap().reason, RefusalReason::LongLane);
        assert_promises_kept(&cluster.clients()[second + 1..], BUDGET);
        assert!(cluster.clients()[second + 1..].iter().filter(|client| client.is_served()).count() > 200);
    }
}

#[test]
fn one_keys_burst_does_not_lock_out_another_key() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&setup, 1);
        let mut quiet = Vec::new();
        for _ in 0..50 {
            offer(&mut cluster, 10.0, seconds(8.0), 8);
            let submission = Submission { tenant: Tenant(1), ..cluster.request(1500, 8) };
            quiet.push(cluster.submit(submission));
        }
        cluster.settle();
        assert_promises_kept(cluster.clients(), BUDGET);
        let served = quiet.iter().filter(|&&client| cluster.clients()[client].is_served()).count();
        // Seeds give from 44 to 49, where the loud key gets one request in ten.
        assert!(served >= 40, "{served}");
    }
}

#[test]
fn a_batchs_later_prompt_that_is_too_long_for_the_budget_shuts_nobody_out() {
    for setup in topologies() {
        let mut cluster = Cluster::start(&setup, 1);
        let later = Submission { follows: true, ..cluster.request(60_000, 8) };
        cluster.submit(later);
        for _ in 0..10 {
            cluster.run_for(seconds(5.0));
            cluster.ask(1000, 8);
        }
        assert_all_served(&mut cluster);
        assert_promises_kept(&cluster.clients()[1..], BUDGET);
    }
}

#[test]
fn a_long_wait_for_decode_does_not_put_an_ordinary_prompt_in_the_long_lane() {
    let mut setup = Setup { first_token_budget: Some(BUDGET), ..split(POOL) };
    setup.groups[DECODE].kv_tokens = 8192;
    for wait_s in 0..16 {
        let mut cluster = Cluster::start(&setup, 1);
        let holder = cluster.ask(5000, 600);
        run_until_tokens(&mut cluster, holder, 1);
        cluster.run_for(seconds(wait_s.into()));
        cluster.ask(4000, 8);
        cluster.settle();
        assert_promises_kept(cluster.clients(), BUDGET);
        let refusal = cluster.clients()[1].refusal();
        assert!(refusal.is_none_or(|it| it.message.contains("first_token_budget (8.0s)")), "{refusal:?}");
        assert!(wait_s > 0 || refusal.is_some());
    }
}
