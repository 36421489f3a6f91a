//! Between a group and each of its ranks: one ordered stream each way, on which everything names its epoch.

use std::time::Duration;

use super::RankHeads;
use crate::{AdapterId, AttemptId, Image, PageId, Sampling, SequenceId, StepId, Token};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Starts an epoch: forget everything but the weights and the host tier, and connect to these peers, listed by
    /// rank.
    Join {
        peers: Vec<String>,
    },
    /// Ends the epoch: abort any collective, and drop every plan and transfer.
    Leave {},
    /// Asks for a [`Heartbeat`].
    Probe {},
    Step {
        plan: Plan,
    },
    /// For the oldest step, if any of its work is masked. No later step is sent before this.
    Masks {
        masks: Vec<Mask>,
    },
    /// The group is idle: forget all sequences, and give these pages' memory back.
    ReleaseMemory {
        pages: Vec<PageId>,
    },
    /// Accept this hand-off's chunks into these pages.
    Expect {
        attempt: AttemptId,
        pages: Vec<PageId>,
    },
    /// Accept no more of them. The pages are reused only after this.
    Close {
        attempt: AttemptId,
    },
    /// Send `pages`, which start at number `first` of the hand-off, to each of `routes`.
    Send {
        attempt: AttemptId,
        first: u32,
        pages: Vec<PageId>,
        routes: Vec<RankHeads>,
    },
    /// Copy between these pages and these slots of the host tier, beside any step.
    Copy {
        copy_id: u64,
        to_host: bool,
        pages: Vec<PageId>,
        slots: Vec<u32>,
    },
    /// Copy these pages for the disk, and answer without waiting for it. They have the last of `keys`, and the entries
    /// of the others are marked as used. Any `state` is the state checkpoint after them.
    Store {
        copy_id: u64,
        keys: Vec<DiskKey>,
        pages: Vec<PageId>,
        state: Vec<PageId>,
    },
    /// Fill as many leading pages as the disk gives in time. With a `state`, they end at a state checkpoint.
    Fetch {
        copy_id: u64,
        keys: Vec<DiskKey>,
        pages: Vec<PageId>,
        state: Vec<PageId>,
        patience: Duration,
    },
    /// Delete the model's entries from the disk.
    ClearDisk {},
    /// Between epochs: load other weights, or make a pool of another size. The policy does not read the text.
    Reload {
        loadout: String,
    },
    /// Finish writing to the disk, and end the process.
    Exit {},
}

/// Names a page on the disk. It is a digest of the salt and of all tokens up to the page's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DiskKey(pub [u8; 16]);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub step: StepId,
    pub forget: Vec<SequenceId>,
    pub begin: Vec<Begin>,
    pub work: Vec<Work>,
    /// With data-parallel attention. Each rank then gets a plan of its own, which may have no work.
    pub joint: Option<JointStep>,
}

/// The most that any rank has in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JointStep {
    pub rows: u32,
    pub span_tokens: u32,
    pub has_image: bool,
    pub has_adapter: bool,
}

/// Tells a rank of a sequence. From here on the rank appends what it samples, so a plan can run ahead of results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Begin {
    pub sequence: SequenceId,
    pub tokens: Vec<u32>,
    pub prompt_length: u32,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub score_prompt: bool,
    /// Its request's [`crate::Tag::trace`].
    pub trace: String,
    /// See [`crate::kv::CacheLayout`].
    pub state: Vec<PageId>,
    pub images: Vec<Image>,
    pub adapter: Option<AdapterId>,
}

/// Compute the positions `start..end`. If that reaches the last known token, sample the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    pub sequence: SequenceId,
    pub start: u32,
    pub end: u32,
    pub new_pages: Vec<PageId>,
    /// A state checkpoint to copy into its state beforehand, or nothing.
    pub restore: Vec<PageId>,
    /// Where to copy its state afterwards, or nothing.
    pub save: Vec<PageId>,
    /// What the next tokens may be. Each is computed too, and a token is sampled after each that was right.
    /// They never enter its state.
    pub draft_tokens: Vec<u32>,
    /// Each of its tokens is sampled under a mask. They end before the first for which none comes.
    pub is_masked: bool,
    /// Some of its tokens are an image's.
    pub has_image: bool,
    pub has_adapter: bool,
    pub drafting: Option<Drafting>,
    /// In a pipeline, the tokens that the last stage has sampled and the others have not been told of.
    pub sampled: Vec<u32>,
}

/// What the rank's drafter does for a sequence, once the step is over. No later step is sent before its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafting {
    /// It reads the known tokens, but none from this position on.
    pub until: u32,
    /// Then it drafts this many.
    pub tokens: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    /// A bit for each token.
    pub allowed: Vec<u32>,
    pub samples: Vec<MaskedSample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MaskedSample {
    pub sequence: SequenceId,
    /// The draft tokens that come before it.
    pub depth: u32,
}

impl Work {
    pub fn rows(&self) -> u32 {
        self.end - self.start + self.draft_tokens.len() as u32
    }

    /// Whether the token that was sampled after these counts.
    pub fn goes_on_after(&self, sampled: &[Token]) -> bool {
        sampled.iter().map(|token| &token.id).eq(self.draft_tokens.iter().take(sampled.len()))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepResult {
    pub step: StepId,
    /// One for each piece of work, from the rank that [reports](crate::Parallelism::reports).
    pub produced: Vec<Produced>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Produced {
    pub prompt_scores: Vec<Token>,
    pub tokens: Vec<Token>,
    /// The vector of a model that embeds or reranks. It comes with one token, which means nothing.
    pub pooled: Vec<f32>,
    /// What the drafter expects after `tokens`.
    pub draft_tokens: Vec<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// Grows with every kernel that runs and every piece of the weights that is read.
    pub progress: u64,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    Computing,
    /// In a collective, so a lack of progress is some other rank's fault.
    WaitingForPeers,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TransferNote {
    Expecting {
        attempt: AttemptId,
    },
    /// Every head of every expected page has been written.
    Received {
        attempt: AttemptId,
    },
    /// The receivers took the pages from `first` on, or else `error` says why not.
    Sent {
        attempt: AttemptId,
        first: u32,
        error: Option<String>,
    },
    Copied {
        copy_id: u64,
    },
    Fetched {
        copy_id: u64,
        pages: u32,
    },
}
