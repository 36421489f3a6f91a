//! Tells a hung rank from a busy one, and from one that only waits for a hung one.

use std::time::Duration;

use crate::Time;
use crate::protocol::{Activity, Heartbeat};

#[derive(Clone, Copy, Debug)]
pub(super) struct LastHeartbeat {
    answered_at: Time,
    /// When it last showed progress, or that it had no work.
    moved_at: Time,
    last: Heartbeat,
    /// It was in a deadlock, and has not been seen to come out of it.
    suspected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hang {
    /// The whole process has stopped answering.
    Frozen,
    /// It answers, but its work does not advance.
    Stuck,
    /// It waits for its peers, and none of them is doing anything.
    Deadlocked,
}

impl LastHeartbeat {
    /// Silence is counted from `from`.
    pub fn new(from: Time) -> Self {
        Self {
            answered_at: from,
            moved_at: from,
            last: Heartbeat { progress: 0, activity: Activity::Idle },
            suspected: false,
        }
    }

    /// Nobody was asking until now, so there has been no silence.
    pub fn checkpoints(&mut self, now: Time) {
        self.answered_at = self.answered_at.max(now);
        self.moved_at = self.moved_at.max(now);
    }

    pub fn excuse_waiting(&mut self, in_deadlock: bool, now: Time) {
        if self.last.activity == Activity::WaitingForPeers {
            self.moved_at = now;
            self.suspected |= in_deadlock;
        }
    }

    pub fn is_under_suspicion(&self) -> bool {
        self.suspected
    }

    pub fn is_silent_since(&self, asked_at: Time) -> bool {
        self.answered_at < asked_at
    }

    pub fn record(&mut self, heartbeat: Heartbeat, now: Time) {
        if heartbeat.progress != self.last.progress
            || [heartbeat, self.last].iter().any(|one| one.activity == Activity::Idle)
        {
            self.moved_at = now;
        }
        self.suspected &= heartbeat.activity != Activity::Idle;
        self.answered_at = now;
        self.last = heartbeat;
    }

    /// `group` has the last heartbeat of all the ranks that are up.
    pub fn hang(&self, group: &[LastHeartbeat], limit: Duration, now: Time) -> Option<Hang> {
        let peer_is_working =
            |peer: &LastHeartbeat| peer.last.activity != Activity::Idle && now - peer.moved_at <= 2 * limit;
        match self.last.activity {
            _ if now - self.answered_at > limit => Some(Hang::Frozen),
            // Measured up to its last answer, so that a frozen rank is not taken for a stuck one.
            Activity::Computing if self.answered_at - self.moved_at > limit => Some(Hang::Stuck),
            // Twice the limit, so that the rank that it waits for is caught first.
            Activity::WaitingForPeers if !group.iter().any(peer_is_working) => Some(Hang::Deadlocked),
            _ => None,
        }
    }
}
