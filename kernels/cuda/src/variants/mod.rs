//! The ways in which an operation can run. They all give the same bits, so the choice among them is only one of speed.

mod attention_block;
mod case;
mod tile;

use std::collections::HashMap;
use std::fmt;

pub use attention_block::{AttentionBlock, tile_tokens};
pub use case::{
    AttentionCase, AttentionLoad, Case, Epilogue, Experts, MAX_BUCKET_ROWS, Product, Share, StepSize, size_class,
};
use serde::{Deserialize, Serialize};
pub use tile::{Tile, slab_bytes};
use xxhash_rust::xxh3::{Xxh3DefaultBuilder, xxh3_64};

use crate::driver::Algorithm;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Variant {
    Tile(Tile),
    CublasLt(Algorithm),
    Attention(AttentionBlock),
    Launch(LaunchMode),
}

/// How a step's kernels get to the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaunchMode {
    pub graphs: bool,
    /// A kernel starts, and fetches its weights, while the one before it ends.
    pub dependent: bool,
}

/// What one rank runs with. The default is the plain variants.
#[derive(Clone, Debug)]
pub struct Choices {
    /// For each case that has been tuned, the fastest first.
    pub(crate) ranked: HashMap<Case, Vec<Variant>, Xxh3DefaultBuilder>,
    /// For each [`StepSize`].
    pub(crate) modes: [LaunchMode; 3],
}

impl LaunchMode {
    pub const PLAIN: Self = Self { graphs: false, dependent: false };
}

impl Default for Choices {
    fn default() -> Self {
        Self { ranked: HashMap::default(), modes: [LaunchMode { graphs: true, dependent: false }; 3] }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tile(tile) => tile.fmt(out),
            Self::CublasLt(algorithm) => {
                write!(out, "cuBLASLt {:04x}", xxh3_64(format!("{algorithm:?}").as_bytes()) as u16)
            }
            Self::Attention(block) => block.fmt(out),
            Self::Launch(LaunchMode { graphs, dependent }) => {
                let launches = if *dependent { "dependent launches" } else { "plain launches" };
                write!(out, "{launches}{}", if *graphs { " in a graph" } else { "" })
            }
        }
    }
}
