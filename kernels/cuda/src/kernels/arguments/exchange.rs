//! The arguments of the kernels in exchange.cu.

use super::super::declare::{Arguments, DeviceType, Quad, declare};
use super::{Choice, Choices, Share};
use crate::driver::Pointer;

declare! {
    const MOST_RANKS = 256;
    /// In a choice that is not for this rank.
    const NO_EXPERT = i32::MAX as usize;
    ---

    /// The slot for rank `r` is at the address `inboxes[r] + first + r * step`. With no inboxes, `first` is an address.
    struct Outbox { inboxes: Pointer<u64>, first: u64, step: u64, }

    struct WholeExperts { routed: i32, ranks: i32, }

    struct SendRows for send_rows {
        routes: Choices,
        experts: WholeExperts,
        rows: i32,
        x: Pointer<Quad>,
        quads: i32,
        outbox: Outbox,
    }

    struct TakeRequests for take_requests {
        routes: Choices,
        experts: WholeExperts,
        own: Share,
        rows: i32,
        /// The rows that any rank may have, and those of a slot with its requests.
        capacity: i32,
        slot_rows: i32,
        /// Null where every rank has the same rows.
        inbox: Pointer<Quad>,
        quads: i32,
        served: Pointer<Choice>,
    }

    struct ReturnResults for return_results {
        served: Pointer<Choice>,
        sender_stride: i32,
        results: Pointer<Quad>,
        stride: i32,
        /// Null if each rank gets whole results.
        shares: Pointer<Share>,
        widest: i32,
        outbox: Outbox,
    }

    struct MeetPeers for meet_peers { inboxes: Pointer<u64>, rank: i32, ranks: i32, stop: Pointer<u32>, }
}
