//! Pairs each of the state machines' messages with the protobuf message of the same name.
//!
//! Both sides are taken apart and built in full, so a field that only one of them has does not compile.

use bulkhead_core::protocol::*;
use bulkhead_core::router::{Hold, HoldMode};
use bulkhead_core::scheduler::{GroupStats, Histogram, Snapshot};
use bulkhead_core::supervision::GroupState;
use bulkhead_core::{BadWord, Bias, Candidate, Entitlement, Finish, Generation, Image, Role, Sampling, Tag, Token};

use crate::internal as pb;
use crate::wire::{Malformed, Wire};

/// Protobuf makes every nested message optional. Ours are not.
macro_rules! required {
    ($name:ident) => {
        impl Wire<Option<pb::$name>> for $name {
            fn to_wire(self) -> Option<pb::$name> {
                Some(self.to_wire())
            }

            fn from_wire(wire: Option<pb::$name>) -> Result<Self, Malformed> {
                Self::from_wire(wire.ok_or(Malformed(stringify!($name)))?)
            }
        }
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident),+ $(; except $($local:ident),+)? })+) => {$(
        impl Wire<pb::$name> for $name {
            fn to_wire(self) -> pb::$name {
                pb::$name { $($field: self.$field.to_wire()),+ }
            }

            fn from_wire(wire: pb::$name) -> Result<Self, Malformed> {
                Ok(Self { $($field: Wire::from_wire(wire.$field)?),+ $($(, $local: Default::default())+)? })
            }
        }
        required!($name);
    )+};
}

macro_rules! oneofs {
    ($($name:ident in $module:ident { $($variant:ident { $($field:ident),* })+ })+) => {$(
        impl Wire<pb::$name> for $name {
            fn to_wire(self) -> pb::$name {
                let kind = match self {
                    $(Self::$variant { $($field),* } => {
                        pb::$module::Kind::$variant(pb::$module::$variant { $($field: $field.to_wire()),* })
                    })+
                };
                pb::$name { kind: Some(kind) }
            }

            fn from_wire(wire: pb::$name) -> Result<Self, Malformed> {
                Ok(match wire.kind.ok_or(Malformed(stringify!($name)))? {
                    $(pb::$module::Kind::$variant(pb::$module::$variant { $($field),* }) => {
                        Self::$variant { $($field: Wire::from_wire($field)?),* }
                    })+
                })
            }
        }
        required!($name);
    )+};
}

macro_rules! enums {
    ($($name:ident { $($variant:ident),+ })+) => {$(
        impl Wire<i32> for $name {
            fn to_wire(self) -> i32 {
                match self {
                    $(Self::$variant => pb::$name::$variant.into(),)+
                }
            }

            fn from_wire(wire: i32) -> Result<Self, Malformed> {
                Ok(match pb::$name::try_from(wire).map_err(|_| Malformed(stringify!($name)))? {
                    $(pb::$name::$variant => Self::$variant,)+
                })
            }
        }
    )+};
}

impl Wire<Option<Box<pb::Dispatch>>> for Dispatch {
    fn to_wire(self) -> Option<Box<pb::Dispatch>> {
        Some(Box::new(self.to_wire()))
    }

    fn from_wire(wire: Option<Box<pb::Dispatch>>) -> Result<Self, Malformed> {
        Self::from_wire(wire.map(|dispatch| *dispatch))
    }
}

structs! {
    Generation { tokens, prompt_length, max_tokens, stop_tokens, sampling, score_prompt, salt, images, adapter }
    Image { positions, width, height, pixels, digest, is_bidirectional }
    Sampling {
        temperature, top_k, top_p, min_p, seed, presence_penalty, frequency_penalty, repetition_penalty, logit_bias,
        min_tokens, grammar, logprobs, bad_words
    }
    BadWord { tokens }
    Bias { token, bias }
    Token { id, logprob, top }
    Candidate { id, logprob }
    Dispatch {
        serial, attempt, generation, role, admission_mode, priority, tenant, entitlement, has_multiple_keys, solo, tag
    }
    Entitlement { weight, precedence }
    Hold { mode, model, aborts }
    Tag { id, trace, tenant }
    Output { position, tokens, prompt_scores, finish, cached_tokens, pooled }
    Presence { attempt, paused }
    Refusal { reason, retry_after, message }
    Plan { step, forget, begin, work, joint }
    JointStep { rows, span_tokens, has_image, has_adapter }
    Begin { sequence, tokens, prompt_length, sampling, stop_tokens, score_prompt, trace, state, images, adapter }
    Work {
        sequence, start, end, new_pages, restore, save, draft_tokens, is_masked, has_image, has_adapter, drafting, sampled
    }
    Drafting { until, tokens }
    Mask { allowed, samples }
    MaskedSample { sequence, depth }
    StepResult { step, produced }
    Produced { prompt_scores, tokens, pooled, draft_tokens }
    Heartbeat { progress, activity }
    RankHeads { address, heads, bytes }
    Chunk { attempt, pages, heads, bytes }
    Snapshot {
        queued, running, to_export, to_import, exporting, importing, pending_tokens, predicted_wait_s, used_tokens,
        cached_tokens, host_tokens, stats, prefilling
    }
    GroupStats {
        steps, preemptions, hand_offs, failed_hand_offs, generated_tokens, draft_tokens, accepted_draft_tokens,
        started_tokens, hit_tokens, sent_tokens, sending_s, hand_off_tail_s, hand_off_tails_ms, hand_off_speeds,
        disk_hit_tokens;
        except cost, typical_output
    }
    Histogram { counts, sum }
}

oneofs! {
    Order in order { Dispatch { dispatch } Cancel { attempt } Pause { attempt, paused } Flush {} }
    SubRequestRole in sub_request_role { Whole {} Prefill { to } Decode {} }
    AdmissionMode in admission_mode { Checked { budget, deadline, queued } Follow { budget } Unchecked {} Replay {} }
    Report in report {
        Accepted { attempt, predicted_wait, is_busy }
        Refused { attempt, refusal }
        Output { attempt, output }
        HandedOff { attempt }
        HandOffFailed { attempt, cause }
        Reconcile { sub_requests }
        EpochEnded { suspects, blame }
    }
    Command in command {
        Join { peers }
        Leave {}
        Probe {}
        Step { plan }
        Masks { masks }
        ReleaseMemory { pages }
        Expect { attempt, pages }
        Close { attempt }
        Send { attempt, first, pages, routes }
        Copy { copy_id, to_host, pages, slots }
        Store { copy_id, keys, pages, state }
        Fetch { copy_id, keys, pages, state, patience }
        ClearDisk {}
        Reload { loadout }
        Exit {}
    }
    TransferNote in transfer_note {
        Expecting { attempt }
        Received { attempt }
        Sent { attempt, first, error }
        Copied { copy_id }
        Fetched { copy_id, pages }
    }
    PeerMessage in peer_message {
        Offer { fingerprint, state_stages, cached_pages }
        Wait {}
        Ready { shards, held_pages }
        Committed {}
        Gone {}
        Declined { cause }
    }
}

enums! {
    Finish { Stop, Length, Stuck, TooCostly, MatcherLost }
    HoldMode { Finish, Retract, Abort }
    Blame { Outside, Fault }
    RefusalReason { Backlog, KvFull, Deadline, LongLane, FairShare, QueueCap, Unavailable, Draining }
    Activity { Idle, Computing, WaitingForPeers }
    Role { Both, Prefill, Decode }
    GroupState { Starting, Ready, Restarting, OutOfService }
}
