//! One seed's run: a random cluster under random traffic and faults, then calm, then the checks.
//!
//! Each run draws its own mix, and leaves some kinds of fault out altogether: rare states need the others absent.

use std::time::Duration;

use bulkhead_core::kv::CacheLayout;
use bulkhead_core::router::{Failure, HoldMode};
use bulkhead_core::scheduler::{DraftSource, MAX_DRAFT_TOKENS, Speculation};
use bulkhead_core::{PAGE_TOKENS, Parallelism, Role, Split, Tenant};
use fastrand::Rng;

use crate::{Cluster, Conditions, Fault, GroupSetup, Outcome, Setup, grammar, toy};

const ACTIONS: usize = 60;
/// A request is blamed a little for each kill from outside, and this many make it a suspect.
const KILLS_THAT_RAISE_SUSPICION: u64 = 6;

/// What some runs came to. It shows that they reached the states that matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub served: u64,
    pub refused: u64,
    pub cancelled: u64,
    pub poisoned: u64,
    pub restarts: u64,
    pub preemptions: u64,
    pub hand_offs: u64,
    pub failed_hand_offs: u64,
    pub cache_hits: u64,
    pub disk_hit_tokens: u64,
    pub accepted_draft_tokens: u64,
}

pub fn run(seed: u64, tally: &mut Tally) {
    let random = &mut Rng::with_seed(seed);
    let setup = random_setup(random);
    let mut cluster = Cluster::start(&setup, random.u64(..));
    cluster.set_weather(random_conditions(random, setup.watchdog));
    let mut faults = Vec::new();
    let mix = random_mix(random);
    let pace = Duration::from_millis(pick(random, [10, 100, 400]));
    for _ in 0..ACTIONS {
        let action = random.choice(&mix).expect("there is always traffic");
        let client = cluster.clients().len();
        let recent = random.choice(client.saturating_sub(6)..client);
        match (action, recent) {
            (Action::Submit | Action::SubmitPoison, _) => submit(&mut cluster, &setup, *action == Action::SubmitPoison),
            (Action::Flush, _) => cluster.flush_cache(),
            (Action::Hold, _) => {
                cluster.hold(pick(random, [None, None, Some(HoldMode::Finish), Some(HoldMode::Retract)]))
            }
            (Action::Cancel, Some(client)) => cluster.cancel(client),
            (Action::Pause, Some(client)) => cluster.pause(client, random.bool()),
            (Action::Cancel | Action::Pause, None) => {}
            (Action::Break(kind), _) => {
                let fault = random_fault(random, *kind, &setup);
                faults.push(fault);
                cluster.inject(fault);
            }
        }
        cluster.run_for(pace.mul_f64(2.0 * random.f64().powi(2)));
    }
    cluster.settle();

    // A rank that froze with no work is found only now.
    let probe = cluster.ask(3 * PAGE_TOKENS, 4);
    cluster.settle();
    assert_eq!(cluster.clients()[probe].refusal(), None, "an idle cluster refuses work");
    count_and_check_outcomes(&cluster, &setup, &faults, tally);
}

fn count_and_check_outcomes(cluster: &Cluster, setup: &Setup, faults: &[Fault], tally: &mut Tally) {
    let groups = 0..setup.groups.len();
    let restarts: u64 = groups.clone().map(|group| u64::from(cluster.supervision(group).restarts)).sum();
    let looks_like_poison = restarts >= KILLS_THAT_RAISE_SUSPICION
        || faults.iter().any(|fault| matches!(fault, Fault::Crash { .. } | Fault::Stick { .. }));
    for client in cluster.clients() {
        let is_poison = client.submission.generation.tokens.contains(&toy::POISON);
        *match client.outcome().expect("the cluster has settled") {
            Outcome::Served => &mut tally.served,
            Outcome::Refused(_) => &mut tally.refused,
            Outcome::Cancelled => &mut tally.cancelled,
            Outcome::Failed(Failure::Poison) if is_poison || looks_like_poison && !faults.is_empty() => {
                &mut tally.poisoned
            }
            Outcome::Failed(failure) => panic!("an admitted request failed: {failure}"),
        } += 1;
        tally.cache_hits += u64::from(client.cached_tokens > Some(0));
    }
    tally.restarts += restarts;
    for stats in groups.map(|group| cluster.scheduling(group).stats) {
        tally.preemptions += stats.preemptions;
        tally.accepted_draft_tokens += stats.accepted_draft_tokens;
        tally.disk_hit_tokens += stats.disk_hit_tokens;
        tally.hand_offs += stats.hand_offs;
        tally.failed_hand_offs += stats.failed_hand_offs;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Submit,
    SubmitPoison,
    Cancel,
    Pause,
    Flush,
    Hold,
    Break(usize),
}

const KINDS_OF_FAULT: usize = 10;

fn random_mix(random: &mut Rng) -> Vec<Action> {
    let mut mix = vec![Action::Submit; 16];
    mix.extend(vec![Action::Cancel; pick(random, [0, 2, 12])]);
    mix.extend(vec![Action::Pause; pick(random, [0, 0, 6])]);
    mix.extend(vec![Action::Flush; pick(random, [0, 0, 1])]);
    mix.extend(vec![Action::Hold; pick(random, [0, 0, 0, 3])]);
    mix.extend(vec![Action::SubmitPoison; usize::from(random.u8(..8) == 0)]);
    mix.extend((0..KINDS_OF_FAULT).filter(|_| random.u8(..4) == 0).map(Action::Break));
    mix
}

fn random_fault(random: &mut Rng, kind: usize, setup: &Setup) -> Fault {
    let group = random.usize(..setup.groups.len());
    let rank = random.usize(..setup.groups[group].parallelism.ranks());
    let faults: [_; KINDS_OF_FAULT] = [
        Fault::Kill { group, rank },
        Fault::Crash { group, rank },
        Fault::Freeze { group, rank },
        Fault::Thaw { group, rank },
        Fault::Stick { group, rank },
        Fault::Panic { group },
        Fault::CutLink { group },
        Fault::RestartRouter,
        Fault::LoseDiskEntries(20),
        Fault::Sleep(Duration::from_hours(1)),
    ];
    faults[kind]
}

fn random_setup(random: &mut Rng) -> Setup {
    use Role::{Both, Decode, Prefill};
    let layouts: [&[Role]; 5] =
        [&[Both], &[Both, Both], &[Prefill, Decode], &[Prefill, Prefill, Decode, Decode], &[Prefill, Decode, Both]];
    let roles = pick(random, layouts);
    let with_state = [(16, 1), (32, 3)].map(|(page_tokens, state_pages)| CacheLayout { page_tokens, state_pages });
    let layout = pick(random, [CacheLayout::PLAIN, CacheLayout::PLAIN, with_state[0], with_state[1]]);
    let group = |&role| GroupSetup {
        role,
        parallelism: Parallelism {
            tp: pick(random, [1, 1, 2, 3, 4]),
            pp: pick(random, [1, 1, 1, 1, 2, toy::MOST_STAGES]),
            split: pick(random, [Split::Tensors, Split::Tensors, Split::Requests]),
        },
        kv_tokens: pick(random, [128, 256, 2048]),
        max_running: pick(random, [1, 3, 256]),
        max_chunk_tokens: pick(random, [16, 40, 2048]),
        host_tokens: pick(random, [0, 0, 64, 1024]),
        writes_through: random.bool(),
        has_disk_cache: random.u8(..3) == 0,
        layout,
    };
    let plain = Setup::new(roles.iter().map(group));
    Setup {
        sends_at_once: pick(random, [1, 4]),
        speculation: random.bool().then(|| Speculation {
            source: [DraftSource::Ngram, DraftSource::Model, DraftSource::Head][random.usize(..3)],
            draft_tokens: (random.u8(..4) == 0).then(|| random.u32(1..=MAX_DRAFT_TOKENS)),
            recomputes: layout.has_state(),
        }),
        first_token_budget: pick(random, [None, Some(300), Some(30_000), Some(30_000)]).map(Duration::from_millis),
        max_queued_requests: pick(random, [4, 256, 256, 256]),
        has_multiple_keys: random.bool(),
        watchdog: Duration::from_millis(pick(random, [1000, 3000])),
        max_restarts: pick(random, [3, 1000]),
        // With no limit on patience, nothing excuses the failure of an admitted request.
        recovery_timeout: Duration::from_hours(1),
        slow_client_timeout: Duration::from_hours(1),
        pages_per_send: pick(random, [1, 4]),
        ..plain
    }
}

fn random_conditions(random: &mut Rng, watchdog: Duration) -> Conditions {
    let mut chance = || pick(random, [0.0, 0.0, 0.01, 0.1]);
    let lost = chance();
    let repeated = chance();
    let late = chance();
    Conditions { lost, repeated, late, latest: watchdog.mul_f64(pick(random, [0.02, 0.2, 2.0])) }
}

fn submit(cluster: &mut Cluster, setup: &Setup, poisoned: bool) {
    let room = setup.groups.iter().map(|group| group.kv_tokens).max().unwrap_or(0).min(300);
    let max_tokens = cluster.random().u32(1..48);
    let prompt_length = cluster.random().u32(1..=room - max_tokens);
    let mut submission = cluster.request(prompt_length, max_tokens);
    let earlier = cluster.clients().len();
    // Half begin as an earlier one did, its answer included.
    if let Some(client) =
        cluster.random().choice(earlier.saturating_sub(8)..earlier).filter(|_| cluster.random().bool())
    {
        let own = &mut submission.generation.tokens;
        let theirs = &cluster.clients()[client].submission.generation.tokens;
        own.iter_mut()
            .zip(theirs.iter().take_while(|token| **token != toy::POISON))
            .for_each(|(own, theirs)| *own = *theirs);
    }
    let random = cluster.random();
    submission.generation.stop_tokens = (0..pick(random, [0, 50])).collect();
    submission.priority = pick(random, [0, 0, 1]);
    submission.tenant = Tenant(random.u64(..3));
    submission.entitlement.weight = [100, 100, 300][submission.tenant.0 as usize];
    submission.entitlement.precedence = submission.priority;
    submission.deadline = pick(random, [None, None, None, Some(Duration::from_secs(5))]);
    submission.is_open_ended = random.u8(..4) == 0;
    if random.u8(..3) == 0 {
        submission.generation.sampling.grammar =
            grammar(Duration::from_millis(pick(random, [1, 30, 300])), pick(random, [1, 5, 20]));
    }
    if poisoned {
        submission.generation.tokens[random.usize(..prompt_length as usize)] = toy::POISON;
    }
    if let kind @ 0..4 = submission.generation.sampling.seed >> 60 {
        toy::add_images(&mut submission.generation, kind >= 2, kind as u8);
    }
    cluster.submit(submission);
}

fn pick<T, const N: usize>(random: &mut Rng, options: [T; N]) -> T {
    random.choice(options).expect("there are options")
}
