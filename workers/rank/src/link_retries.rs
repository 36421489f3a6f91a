//! When a link to a peer may be tried again. Each attempt that fails leaks a thread and a socket inside NCCL, so only a
//! few are made, further and further apart.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// After each failure in a row but the last.
const DELAYS: [Duration; 3] = [Duration::from_secs(2), Duration::from_secs(30), Duration::from_secs(600)];

/// It lasts as long as the process, as the leaks do.
#[derive(Default)]
pub struct LinkRetries(BTreeMap<String, Failures>);

struct Failures {
    count: usize,
    last: Instant,
    cause: String,
}

impl LinkRetries {
    pub fn may_try(&self, peer: &str, now: Instant) -> bool {
        self.0
            .get(peer)
            .is_none_or(|Failures { count, last, .. }| DELAYS.get(count - 1).is_some_and(|delay| now >= *last + *delay))
    }

    pub fn note(&mut self, peer: &str, outcome: Result<(), String>, now: Instant) {
        let count = self.0.remove(peer).map_or(0, |failures| failures.count) + 1;
        self.0.extend(outcome.err().map(|cause| (peer.into(), Failures { count, last: now, cause })));
    }

    /// Why the last attempt failed, if it did.
    pub fn cause(&self, peer: &str) -> Option<String> {
        let Failures { count, cause, .. } = self.0.get(peer)?;
        let given_up = format!("; after {count} attempts, it is not tried again until this rank restarts");
        Some(cause.clone() + if *count > DELAYS.len() { &given_up } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_never_connects_is_tried_four_times_and_others_are_not_held_up() {
        let mut retries = LinkRetries::default();
        let start = Instant::now();
        let mut attempts = Vec::new();
        for second in 0..86_400 {
            let now = start + Duration::from_secs(second);
            if retries.may_try("dead", now) {
                retries.note("dead", Err("refused".into()), now);
                attempts.push(second);
            }
        }
        assert_eq!(attempts, [0, 2, 32, 632]);
        assert!(retries.cause("dead").unwrap().starts_with("refused; after 4 attempts"));
        assert!(retries.may_try("other", start));
    }

    #[test]
    fn a_connection_starts_the_count_again() {
        let mut retries = LinkRetries::default();
        let now = Instant::now();
        for outcome in [Err("first"), Err("second"), Ok(()), Err("third")] {
            retries.note("peer", outcome.map_err(String::from), now);
        }
        assert!(retries.may_try("peer", now + DELAYS[0]) && retries.cause("peer").unwrap() == "third");
    }
}
