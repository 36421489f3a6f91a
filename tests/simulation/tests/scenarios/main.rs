//! Ways in which serving engines fail, each played out in virtual time. Clients check every token as it comes, and
//! `settle` checks the outcomes and the page pools.

mod admission;
mod cache;
mod changes;
mod chaos;
mod fairness;
mod hand_off;
mod incident;
mod ranks;
mod scaling;
mod scheduling;
mod state_checkpoints;

use std::time::Duration;

use bulkhead_core::Role;
use bulkhead_simulation::{Cluster, GroupSetup, Setup};

const PREFILL: usize = 0;
const DECODE: usize = 1;

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// The groups differ in size, so that a hand-off re-shards.
fn split(kv_tokens: u32) -> Setup {
    Setup::new([GroupSetup::new(Role::Prefill, 2, kv_tokens), GroupSetup::new(Role::Decode, 3, kv_tokens)])
}

fn single(ranks: usize, kv_tokens: u32) -> Setup {
    Setup::new([GroupSetup::new(Role::Both, ranks, kv_tokens)])
}

fn run_until_tokens(cluster: &mut Cluster, client: usize, tokens: usize) {
    cluster.run_until(|cluster| cluster.clients()[client].token_times.len() >= tokens);
}

#[track_caller]
fn assert_all_served(cluster: &mut Cluster) {
    cluster.settle();
    for (index, client) in cluster.clients().iter().enumerate() {
        assert!(client.is_served(), "client {index}: {:?}", client.outcome);
    }
}
