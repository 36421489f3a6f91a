//! Times the router's policy as a cluster grows to 1,000 ranks. It leaves out sockets, JSON and tokenizing.

use std::time::Duration;

use bulkhead_core::Role;
use bulkhead_simulation::{Cluster, GroupSetup, Setup};

const REQUESTS: u32 = 5000;
const PROMPT_TOKENS: u32 = 500;
const OUTPUT_TOKENS: u32 = 200;

fn main() {
    println!("| ranks | groups | a routing decision | a request's whole life | one core is full at |");
    println!("|---|---|---|---|---|");
    for (groups, ranks) in [(2, 4), (26, 4), (250, 4), (1000, 1)] {
        let group = |index| GroupSetup::new([Role::Prefill, Role::Decode][index % 2], ranks, 1 << 15);
        let mut cluster = Cluster::start(&Setup { max_queued_requests: 4096, ..Setup::new((0..groups).map(group)) }, 1);
        let started = cluster.time_in_router();
        let mut deciding = Duration::ZERO;
        for _ in 0..REQUESTS {
            let before = cluster.time_in_router();
            cluster.ask(PROMPT_TOKENS, OUTPUT_TOKENS);
            deciding += cluster.time_in_router() - before;
            // This keeps the prefill groups about three quarters busy.
            cluster.run_for(Duration::from_millis(1500) / groups as u32);
        }
        cluster.settle();
        assert!(cluster.clients().iter().all(|client| client.is_served()));
        let decision = deciding / REQUESTS;
        let life = (cluster.time_in_router() - started) / REQUESTS;
        let total = groups * ranks;
        let rate = 1.0 / life.as_secs_f64();
        println!("| {total} | {groups} | {decision:.1?} | {life:.1?} | {rate:.0} requests/s |");
    }
}
