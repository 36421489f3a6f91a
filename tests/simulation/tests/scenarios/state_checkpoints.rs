use bulkhead_core::kv::CacheLayout;
use bulkhead_core::router::Submission;
use bulkhead_simulation::{Cluster, Fault, GroupSetup, Setup};

use crate::{assert_all_served, run_until_tokens, seconds, single, split};

/// DeepSeek-V4-Flash's.
const LAYOUT: CacheLayout = CacheLayout { page_tokens: 128, state_pages: 7 };

fn start(setup: Setup) -> Cluster {
    let groups = setup.groups.iter().map(|group| GroupSetup { layout: LAYOUT, ..*group }).collect();
    Cluster::start(&Setup { groups, ..setup }, 1)
}

/// Returns its cached tokens.
fn serve(cluster: &mut Cluster, submission: &Submission) -> u32 {
    let client = cluster.submit(submission.clone());
    assert_all_served(cluster);
    cluster.clients()[client].cached_tokens.unwrap()
}

fn parting_at(stem: &Submission, position: usize, token: u32) -> Submission {
    let mut request = stem.clone();
    request.generation.tokens[position..].fill(token);
    request
}

#[test]
fn a_repeat_resumes_at_its_last_whole_page_and_a_fork_is_learnt_from_its_first_miss() {
    for setup in [single(2, 1 << 16), split(1 << 16)] {
        let mut cluster = start(setup);
        let stem = cluster.request(6000, 300);
        let requests = [stem.clone(), stem.clone(), parting_at(&stem, 5000, 1), parting_at(&stem, 5000, 2)];
        assert_eq!(requests.map(|request| serve(&mut cluster, &request)), [0, 5888, 3584, 4992]);
    }
}

#[test]
fn a_long_answer_leaves_only_its_last_point_and_those_that_last() {
    let mut cluster = start(single(1, 1 << 16));
    let request = cluster.request(200, 3000);
    serve(&mut cluster, &request);
    assert_eq!(cluster.scheduling(0).cached_tokens, LAYOUT.tokens(3199 / 128 + 2 * LAYOUT.state_pages));
}

#[test]
fn requests_that_arrive_together_share_a_prefix_that_is_still_being_computed() {
    let mut cluster = start(Setup { first_token_budget: Some(seconds(15.0)), ..single(2, 1 << 17) });
    let stem = cluster.request(3200, 5);
    (0..16).for_each(|own| _ = cluster.submit(parting_at(&stem, 3000, own)));
    assert_all_served(&mut cluster);
    assert!(cluster.clients()[1..].iter().all(|client| client.cached_tokens == Some(2944)));
}

#[test]
fn a_restarted_rank_resumes_a_stream_from_the_host() {
    let mut setup = single(2, 1 << 14);
    setup.groups[0].host_tokens = 1 << 15;
    let mut cluster = start(setup);
    let client = cluster.ask(8000, 400);
    run_until_tokens(&mut cluster, client, 300);
    cluster.inject(Fault::Kill { group: 0, rank: 1 });
    // Computing it all again would take 8 s.
    cluster.run_for(seconds(4.0));
    assert!(cluster.clients()[client].is_served());
}

#[test]
fn a_short_new_ending_is_handed_off_unless_decode_has_a_point_there() {
    let mut cluster = start(split(1 << 16));
    let stem = cluster.request(4130, 5);
    assert_eq!([1, 2, 3].map(|own| serve(&mut cluster, &parting_at(&stem, 4070, own))), [0, 3584, 3968]);
}

#[test]
fn points_reach_the_host_before_other_points_evict_them() {
    for mut setup in [single(1, 8192), split(8192)] {
        setup.groups.iter_mut().for_each(|group| (group.host_tokens, group.writes_through) = (1 << 16, false));
        let mut cluster = start(setup);
        let requests = [(); 12].map(|()| cluster.request(1000, 2));
        for cached in [0, 896] {
            assert_eq!(requests.each_ref().map(|request| serve(&mut cluster, request)), [cached; 12]);
        }
    }
}

#[test]
fn a_long_answer_keeps_its_prompts_point_through_other_traffic() {
    let mut cluster = start(single(1, 1 << 14));
    let request = cluster.request(2000, 1500);
    cluster.submit(request.clone());
    for _ in 0..32 {
        cluster.ask(200, 1);
        cluster.run_for(seconds(1.0));
    }
    cluster.settle();
    assert_eq!(serve(&mut cluster, &request), 1920);
}
