//! What a variant is chosen for: one operation, at one class of sizes.

use std::fmt;

use bulkhead_ops::{Encoding, Heads};
use serde::{Deserialize, Serialize};

/// The rows of the largest step that is padded to a bucket, and so can be a graph.
pub const MAX_BUCKET_ROWS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Case {
    Product(Product),
    Attention(AttentionCase),
    Step { model: Share, size: StepSize },
}

/// Tells one rank's share of one model, with its settings, from any whose sizes differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    pub ranks: usize,
    pub digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Product {
    pub encoding: Encoding,
    pub is_affine: bool,
    pub has_fp8_inputs: bool,
    /// Of one part or expert.
    pub outputs: usize,
    pub inputs: usize,
    pub parts: usize,
    pub epilogue: Epilogue,
    pub experts: Option<Experts>,
    /// The most tokens in its class: see [`size_class`].
    pub rows: usize,
}

/// `Output` in product.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Epilogue {
    Store,
    Add,
    Gated,
    Round,
    Capped,
    SquaredRelu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    /// For each token.
    pub chosen: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttentionCase {
    pub head_size: usize,
    pub queries: usize,
    pub kv_heads: usize,
    pub window: Option<usize>,
    pub load: AttentionLoad,
    pub is_fp8: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AttentionLoad {
    FewStreams,
    ManyStreams,
    Prompts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StepSize {
    Small,
    Medium,
    /// Beyond the buckets.
    Large,
}

/// Powers of two, and `max_rows` itself.
pub fn size_class(rows: usize, max_rows: usize) -> usize {
    rows.next_power_of_two().max(8).min(max_rows)
}

impl AttentionCase {
    pub fn new(heads: &Heads, load: AttentionLoad, is_fp8: bool) -> Self {
        Self {
            head_size: heads.size,
            queries: heads.query.len(),
            kv_heads: heads.kv().len(),
            window: heads.window(),
            load,
            is_fp8,
        }
    }
}

impl StepSize {
    pub const ALL: [Self; 3] = [Self::Small, Self::Medium, Self::Large];
    pub const MAX_SMALL_ROWS: usize = 16;

    pub fn of(rows: usize) -> Self {
        match rows {
            _ if rows <= Self::MAX_SMALL_ROWS => Self::Small,
            ..=MAX_BUCKET_ROWS => Self::Medium,
            _ => Self::Large,
        }
    }
}

impl Experts {
    /// Each expert's rows are listed in runs of at most this: about twice its mean share.
    pub fn tile_rows(self, tokens: usize) -> usize {
        (2 * tokens * self.chosen / self.count).next_power_of_two().clamp(8, 256)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Product(Product {
                encoding,
                is_affine,
                has_fp8_inputs,
                outputs,
                inputs,
                parts,
                epilogue,
                experts,
                rows,
            }) => {
                let affine = if is_affine { " affine" } else { "" };
                let by = if has_fp8_inputs { " by fp8" } else { "" };
                let parts = if parts > 1 { format!("{parts}x") } else { String::new() };
                let experts = experts.map(|it| format!(", {} of {} experts", it.chosen, it.count)).unwrap_or_default();
                let epilogue = format!("{epilogue:?}").to_lowercase();
                write!(out, "{encoding}{by} {parts}{outputs}x{inputs}{affine} {epilogue}{experts}, {rows} rows")
            }
            Self::Attention(AttentionCase { head_size, queries, kv_heads, window, is_fp8, load }) => {
                let precision = if is_fp8 { " in fp8" } else { "" };
                let window = window.map(|tokens| format!(", a window of {tokens}")).unwrap_or_default();
                let load = match load {
                    AttentionLoad::FewStreams => "one stream",
                    AttentionLoad::ManyStreams => "many streams",
                    AttentionLoad::Prompts => "a prompt",
                };
                write!(out, "attention, {queries}:{kv_heads} heads of {head_size}{precision}{window}, {load}")
            }
            Self::Step { model, size } => {
                let (side, rows) = match size {
                    StepSize::Small => ("up to", StepSize::MAX_SMALL_ROWS),
                    StepSize::Medium => ("up to", MAX_BUCKET_ROWS),
                    StepSize::Large => ("over", MAX_BUCKET_ROWS),
                };
                write!(out, "steps of {side} {rows} rows, tp {}", model.ranks)
            }
        }
    }
}
