use bulkhead_core::Image;
use bulkhead_core::protocol::{Order, PeerMessage, Report};
use bulkhead_simulation::{Cluster, Conditions, Fate, Fault, Mail, Outcome, Setup, ToGroup, ToRank, ToRouter};

use crate::{DECODE, PREFILL, assert_all_served, run_until_tokens, seconds, split};

fn is_chunk(mail: &Mail) -> bool {
    matches!(mail, Mail::Rank(_, _, ToRank::Chunk { .. }))
}

fn hand_offs(cluster: &Cluster) -> (u64, u64) {
    let [source, target] = [PREFILL, DECODE].map(|group| cluster.scheduling(group).stats);
    (target.hand_offs, source.failed_hand_offs + target.failed_hand_offs)
}

#[test]
fn a_late_chunk_of_an_aborted_request_does_not_land_in_reused_pages() {
    let mut cluster = Cluster::start(&split(256), 1);
    cluster.intercept(|mail| match mail {
        Mail::Rank(_, _, ToRank::Chunk { chunk, .. }) if chunk.attempt.0 == 0 => Fate::Hold,
        _ => Fate::Deliver,
    });
    let aborted = cluster.ask(200, 10);
    cluster.run_until(|cluster| cluster.held() > 0);
    cluster.cancel(aborted);
    let successor = cluster.ask(200, 50);
    run_until_tokens(&mut cluster, successor, 5);
    cluster.release();
    cluster.settle();
    assert!(cluster.clients()[successor].is_served());
    assert_eq!(hand_offs(&cluster), (1, 0));
}

#[test]
fn a_decode_group_that_is_paused_past_the_lease_gets_a_recompute_and_not_stale_pages() {
    let setup = split(256);
    let mut cluster = Cluster::start(&setup, 1);
    cluster.intercept(|mail| if is_chunk(mail) { Fate::Hold } else { Fate::Deliver });
    cluster.ask(200, 20);
    cluster.run_until(|cluster| cluster.held() > 0);
    cluster.run_until(|cluster| cluster.scheduling(PREFILL).used_tokens == 0);
    assert!(cluster.now() > setup.watchdog, "the source let go before its lease was over");
    cluster.ask(200, 1);
    cluster.run_for(seconds(0.3));
    assert_all_served(&mut cluster);
    assert_eq!(hand_offs(&cluster), (0, 1));
}

#[test]
fn decode_never_starts_on_a_transfer_that_was_cut_after_any_chunk() {
    for delivered in 0.. {
        let mut cluster = Cluster::start(&Setup { pages_per_send: 2, ..split(256) }, 1);
        let mut chunks = 0;
        cluster.intercept(move |mail| {
            chunks += u32::from(is_chunk(mail));
            if is_chunk(mail) && chunks > delivered { Fate::Lose } else { Fate::Deliver }
        });
        let client = cluster.ask(100, 5);
        run_until_tokens(&mut cluster, client, 1);
        assert_all_served(&mut cluster);
        if hand_offs(&cluster) != (0, 1) {
            // Four sends, to each of three ranks.
            return assert_eq!((delivered, hand_offs(&cluster)), (12, (1, 0)));
        }
    }
}

#[test]
fn a_cancellation_at_any_moment_has_one_outcome_frees_everything_and_disturbs_nobody() {
    let mut outcomes = Vec::new();
    for moment in 0..200 {
        let mut cluster = Cluster::start(&split(512), moment);
        let neighbour = cluster.ask(40, 30);
        let client = cluster.ask(300, 5);
        cluster.run_for(seconds(moment as f64 * 0.004));
        cluster.cancel(client);
        cluster.settle();
        assert!(cluster.clients()[neighbour].is_served());
        assert_eq!([PREFILL, DECODE].map(|group| cluster.supervision(group).restarts), [0, 0]);
        outcomes.extend(cluster.clients()[client].outcome().cloned());
    }
    assert!(outcomes.contains(&Outcome::Cancelled) && outcomes.contains(&Outcome::Served));
}

#[test]
fn decode_frees_an_aborted_request_without_a_word_from_a_dead_prefill() {
    let mut cluster = Cluster::start(&split(4096), 1);
    let client = cluster.ask(3000, 5);
    cluster.run_until(|cluster| cluster.scheduling(DECODE).used_tokens > 0);
    cluster.intercept(|mail| match mail {
        Mail::Group(_, ToGroup::Peer { .. }) => Fate::Lose,
        _ => Fate::Deliver,
    });
    cluster.cancel(client);
    cluster.inject(Fault::Kill { group: PREFILL, rank: 0 });
    cluster.run_for(seconds(0.01));
    assert_eq!(cluster.scheduling(DECODE).used_tokens, 0);
    cluster.settle();
}

#[test]
fn no_hand_off_times_out_while_it_only_queues() {
    let mut setup = Setup { first_token_budget: None, watchdog: seconds(1.0), ..split(8192) };
    setup.groups[DECODE].max_running = 2;
    let mut cluster = Cluster::start(&setup, 1);
    (0..16).for_each(|_| _ = cluster.ask(100, 200));
    assert_all_served(&mut cluster);
    assert!(cluster.clients()[15].first_token_wait() > Some(20 * setup.watchdog));
    assert_eq!(hand_offs(&cluster), (16, 0));
}

#[test]
fn an_import_that_holds_the_last_place_from_further_back_in_the_queue_gets_nobody_refused() {
    let mut setup = Setup { first_token_budget: Some(seconds(60.0)), ..split(8192) };
    setup.groups[DECODE].max_running = 1;
    let mut cluster = Cluster::start(&setup, 1);
    cluster.intercept(|mail| if is_chunk(mail) { Fate::Hold } else { Fate::Deliver });
    // The first keeps the prefill group busy, so that the third passes the second there.
    for (length, max_tokens) in [(2000, 1), (2000, 8), (40, 8)] {
        cluster.ask(length, max_tokens);
    }
    cluster.run_until(|cluster| cluster.held() > 0);
    cluster.ask(600, 8);
    cluster.run_for(seconds(0.01));
    cluster.release();
    assert_all_served(&mut cluster);
}

#[test]
fn a_storm_of_aborts_on_ranks_that_lag_each_other_deadlocks_nothing() {
    let mut cluster = Cluster::start(&split(1024), 1);
    cluster.set_weather(Conditions { late: 0.3, latest: seconds(0.05), ..Conditions::default() });
    for _ in 0..300 {
        let client = cluster.ask(60, 40);
        let lag = cluster.random().f64() * 0.2;
        cluster.run_for(seconds(lag));
        if client % 10 != 2 {
            cluster.cancel(client.saturating_sub(2));
        }
    }
    cluster.settle();
    assert!(cluster.clients().iter().skip(10).step_by(10).all(|client| client.is_served()));
    assert_eq!([PREFILL, DECODE].map(|group| cluster.supervision(group).restarts), [0, 0]);
}

#[test]
fn a_frozen_prefill_group_does_not_change_the_gaps_of_running_streams() {
    let mut cluster = Cluster::start(&split(4096), 1);
    let stream = cluster.ask(100, 400);
    run_until_tokens(&mut cluster, stream, 1);
    cluster.ask(2000, 5);
    cluster.run_for(seconds(1.0));
    cluster.inject(Fault::Freeze { group: PREFILL, rank: 1 });
    assert_all_served(&mut cluster);
    assert!(cluster.clients()[stream].longest_gap() < seconds(0.025));
    assert_eq!([PREFILL, DECODE].map(|group| cluster.supervision(group).restarts), [1, 0]);
}

#[test]
fn a_peer_that_failed_once_or_restarted_is_used_again() {
    let mut cluster = Cluster::start(&split(256), 1);
    cluster.intercept(|mail| match mail {
        Mail::Group(_, ToGroup::Peer { message: PeerMessage::Ready { .. }, .. }) => Fate::Lose,
        _ => Fate::Deliver,
    });
    let client = cluster.ask(100, 5);
    run_until_tokens(&mut cluster, client, 1);
    for fault in [Fault::CutLink { group: DECODE }, Fault::Kill { group: DECODE, rank: 2 }] {
        cluster.inject(fault);
        assert_all_served(&mut cluster);
        let before = hand_offs(&cluster);
        cluster.ask(100, 5);
        assert_all_served(&mut cluster);
        assert_eq!(hand_offs(&cluster), (before.0 + 1, before.1));
    }
}

#[test]
fn a_request_survives_the_loss_of_any_one_message() {
    let is_at_risk = |mail: &Mail| {
        let between_groups = matches!(mail, Mail::Group(_, ToGroup::Peer { .. } | ToGroup::Orders(..)));
        between_groups || is_chunk(mail) || matches!(mail, Mail::RouterProcess(ToRouter::Reports(..)))
    };
    for lost in 1..40 {
        let mut cluster = Cluster::start(&split(256), 1);
        let mut seen = 0;
        cluster.intercept(move |mail| {
            seen += u32::from(is_at_risk(mail));
            if is_at_risk(mail) && seen == lost { Fate::Lose } else { Fate::Deliver }
        });
        let client = cluster.ask(100, 10);
        cluster.run_for(seconds(15.0));
        assert!(cluster.clients()[client].is_served(), "with message {lost} lost");
        cluster.settle();
    }
}

#[test]
fn a_repeated_dispatch_does_not_revive_a_sub_request_whose_last_output_was_lost() {
    let mut cluster = Cluster::start(&split(256), 1);
    let mut has_lost_it = false;
    cluster.intercept(move |mail| match mail {
        Mail::RouterProcess(ToRouter::Reports(_, _, reports))
            if matches!(&reports[0], Report::Output { output, .. } if output.finish.is_some()) && !has_lost_it =>
        {
            has_lost_it = true;
            Fate::Lose
        }
        _ => Fate::Deliver,
    });
    cluster.set_weather(Conditions { repeated: 1.0, latest: seconds(3.0), ..Conditions::default() });
    let client = cluster.ask(20, 2);
    cluster.set_weather(Conditions::default());
    run_until_tokens(&mut cluster, client, 2);
    assert_all_served(&mut cluster);
}

#[test]
fn a_lost_cancellation_is_put_right_by_reconciliation() {
    let mut cluster = Cluster::start(&split(8192), 1);
    let client = cluster.ask(100, 4000);
    run_until_tokens(&mut cluster, client, 1);
    let mut has_lost_one = false;
    cluster.intercept(move |mail| match mail {
        Mail::Group(_, ToGroup::Orders(_, orders)) if matches!(orders[0], Order::Cancel { .. }) && !has_lost_one => {
            has_lost_one = true;
            Fate::Lose
        }
        _ => Fate::Deliver,
    });
    cluster.cancel(client);
    cluster.run_for(seconds(1.2));
    assert_eq!(cluster.scheduling(DECODE).used_tokens, 0);
}

#[test]
fn the_choices_of_one_prompt_share_its_pages_in_the_decode_group() {
    let mut cluster = Cluster::start(&split(1 << 16), 1);
    let choice = cluster.request(2000, 100);
    let last = (0..16).map(|_| cluster.submit(choice.clone())).last().unwrap();
    run_until_tokens(&mut cluster, last, 1);
    assert!(cluster.scheduling(DECODE).used_tokens < 4000, "{}", cluster.scheduling(DECODE).used_tokens);
    assert_all_served(&mut cluster);
}

#[test]
fn many_hand_offs_to_one_group_have_no_more_in_flight_than_one_has() {
    let held = [1, 10].map(|prompts| {
        let mut cluster = Cluster::start(&Setup { sends_at_once: 4, ..split(1 << 16) }, 1);
        cluster.intercept(|mail| if is_chunk(mail) { Fate::Hold } else { Fate::Deliver });
        (0..prompts).for_each(|_| _ = cluster.ask(640, 8));
        cluster.run_for(seconds(8.0));
        let held = cluster.held();
        cluster.release();
        assert_all_served(&mut cluster);
        held
    });
    assert!(held[0] > 0 && held[0] == held[1], "{held:?}");
}

#[test]
fn a_hand_off_that_ends_before_an_image_may_find_more_than_that_in_the_cache() {
    let mut cluster = Cluster::start(&split(256), 1);
    // With one token to make, it leaves its pages on the prefill group alone.
    let mut request = cluster.request(60, 1);
    let image = Image { positions: 30..50, pixels: vec![1].into(), is_bidirectional: true, ..Image::default() };
    request.generation.images.push(image);
    cluster.submit(request.clone());
    cluster.settle();
    request.generation.tokens.truncate(50);
    (request.generation.prompt_length, request.generation.max_tokens) = (50, 8);
    cluster.submit(request);
    assert_all_served(&mut cluster);
    assert_eq!(hand_offs(&cluster), (1, 0));
}
