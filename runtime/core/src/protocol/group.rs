//! Between a router and a group's scheduler. Any of these may be lost or repeated: the reconciliation puts it right.

use std::time::Duration;

use crate::{AttemptId, Entitlement, Finish, Generation, GroupId, Tag, Tenant, Token};

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Dispatch {
        dispatch: Box<Dispatch>,
    },
    Cancel {
        attempt: AttemptId,
    },
    /// The client has stopped reading, or has started again.
    Pause {
        attempt: AttemptId,
        paused: bool,
    },
    /// Forget every cached prefix.
    Flush {},
}

/// One sub-request of an attempt.
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    /// Rises with each of a router's dispatches, so that a repeat cannot bring a sub-request that has ended back to
    /// life.
    pub serial: u64,
    pub attempt: AttemptId,
    pub generation: Generation,
    pub role: SubRequestRole,
    pub admission_mode: AdmissionMode,
    pub priority: i32,
    pub tenant: Tenant,
    pub entitlement: Entitlement,
    /// There are other API keys, whose requests may come at any time.
    pub has_multiple_keys: bool,
    /// It is suspected of killing a rank, so it gets steps to itself until it yields a token.
    pub solo: bool,
    pub tag: Tag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubRequestRole {
    /// Compute the prompt and the output.
    Whole {},
    /// Compute all known tokens but the last, and hand their pages to another group.
    Prefill { to: GroupId },
    /// Receive those pages, then compute the last token and the output. So all output comes from one sub-request.
    Decode {},
}

/// On what terms a sub-request joins the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdmissionMode {
    /// Only if its first token can be promised within `budget`, and within the client's own `deadline`. Of both,
    /// `queued` will go to waiting at the other sub-request's group.
    Checked { budget: Duration, deadline: Option<Duration>, queued: Duration },
    /// At the back, with no promise, and a slice of `budget` at a time: its request's first choice was admitted.
    Follow { budget: Duration },
    /// With no promise: admission is switched off, and its client has stated no deadline.
    Unchecked {},
    /// At the front: it was admitted before, and a failure interrupted it.
    Replay {},
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Accepted {
        attempt: AttemptId,
        predicted_wait: Duration,
        /// Whether the group has other work, which some of that wait may be for.
        is_busy: bool,
    },
    Refused {
        attempt: AttemptId,
        refusal: Refusal,
    },
    Output {
        attempt: AttemptId,
        output: Output,
    },
    /// A prefill sub-request's pages have all been committed by the decode sub-request.
    HandedOff {
        attempt: AttemptId,
    },
    HandOffFailed {
        attempt: AttemptId,
        cause: String,
    },
    /// Every sub-request that the scheduler holds for this router.
    Reconcile {
        sub_requests: Vec<Presence>,
    },
    /// The epoch is over, and every sub-request with it. The suspects were in a step at the time.
    EpochEnded {
        suspects: Vec<AttemptId>,
        blame: Blame,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// The position of the first of `tokens`, counted from the start of the prompt.
    pub position: u32,
    pub tokens: Vec<Token>,
    /// For each prompt token after the first.
    pub prompt_scores: Vec<Token>,
    pub finish: Option<Finish>,
    /// How many leading tokens this attempt did not have to compute.
    pub cached_tokens: u32,
    /// The prompt's vector, from a model that embeds or reranks.
    pub pooled: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Presence {
    pub attempt: AttemptId,
    pub paused: bool,
}

/// How likely it is that the work in hand caused a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// The rank was killed or stopped from outside. It may still have been for using too much memory.
    Outside,
    /// The rank crashed, or hung, by itself.
    Fault,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: RefusalReason,
    pub retry_after: Duration,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefusalReason {
    /// The first token would come too late.
    Backlog,
    /// It would wait too long for pages.
    KvFull,
    /// Even an idle group could not meet the client's deadline, or it passed before a group had answered.
    Deadline,
    /// Another prompt has the lane for very long ones.
    LongLane,
    /// This API key has its share of the queue, and others are being turned away.
    FairShare,
    /// `max_queued_requests` or `max_queued_tokens`.
    QueueCap,
    /// No group is serving.
    Unavailable,
    Draining,
}
