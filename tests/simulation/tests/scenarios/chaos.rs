use bulkhead_simulation::chaos::{Tally, run};

fn tally(seeds: std::ops::Range<u64>) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        println!("seed {seed}");
        run(seed, &mut tally);
    }
    tally
}

#[test]
fn a_sample_of_seeds_keeps_every_promise_and_reaches_every_mechanism() {
    let all = tally(0..1000);
    let outcomes = [all.served, all.refused, all.cancelled, all.poisoned];
    let mechanisms = [
        all.restarts,
        all.preemptions,
        all.hand_offs,
        all.failed_hand_offs,
        all.cache_hits,
        all.disk_hit_tokens,
        all.accepted_draft_tokens,
    ];
    assert!(outcomes.iter().chain(&mechanisms).all(|count| *count >= 50), "{all:?}");
}

#[test]
fn a_seed_replays_its_run() {
    assert_eq!(tally(0..20), tally(0..20));
    assert_ne!(tally(0..20), tally(20..40));
}
