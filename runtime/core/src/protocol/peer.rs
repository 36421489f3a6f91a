//! Between the two groups of a hand-off. Messages may be lost, repeated or reordered: the source repeats its offer
//! until the end, and each offer is answered with where things stand.

use std::ops::Range;

use crate::{AttemptId, Fingerprint};

/// Between KV cache managers.
#[derive(Clone, Debug, PartialEq)]
pub enum PeerMessage {
    Offer {
        fingerprint: Fingerprint,
        /// See [`crate::kv::KvConfig::state_stages`].
        state_stages: u32,
        /// Those that the source did not have to compute.
        cached_pages: u32,
    },
    /// The destination has no room yet. That is queueing, and no timer measures it.
    Wait {},
    /// The pages are reserved, and these ranks expect them.
    Ready {
        shards: Vec<RankHeads>,
        /// The destination has this many already. The hand-off's pages are numbered from the next.
        held_pages: u32,
    },
    /// Every rank has every page.
    Committed {},
    /// The destination has no such sub-request: it was cancelled, or its failure has been reported there.
    Gone {},
    Declined {
        cause: String,
    },
}

/// A rank's address, and a range of KV heads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankHeads {
    pub address: String,
    pub heads: Range<u32>,
    /// Of each head's share of a page. A stage of a pipeline has only those of its own layers.
    pub bytes: Range<u32>,
}

/// Labels KV bytes on their way from one rank to another: these heads of these pages of a hand-off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub attempt: AttemptId,
    pub pages: Range<u32>,
    pub heads: Range<u32>,
    pub bytes: Range<u32>,
}
