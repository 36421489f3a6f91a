//! What the rest of the crate asks of an architecture, all of it from config.json alone.

use std::ops::Range;

use bulkhead_ops::{CacheSpec, Encoding, Precision};

use crate::Shard;

pub trait Architecture {
    fn vocabulary(&self) -> usize;

    /// The longest that config.json allows.
    fn context(&self) -> u32;

    /// The most ranks that it can be divided among, and what it has that many of.
    fn most_ranks(&self) -> (usize, &'static str);

    /// Each layer at which a stage of a pipeline may start, and then the number of layers.
    fn stage_edges(&self) -> Vec<usize>;

    fn layers_of(&self, shard: Shard) -> Range<usize> {
        shard.layers(&self.stage_edges())
    }

    /// The width of its experts' rows and how many each token chooses, if it has any.
    fn expert_rows(&self) -> Option<(usize, usize)>;

    /// A head's size, and every matrix's inputs.
    fn widths(&self) -> Vec<usize>;

    fn tensors(&self, shard: Shard) -> Vec<Spec>;

    /// Whether a checkpoint may have this tensor though it is never used.
    fn ignores(&self, tensor: &str) -> bool;

    fn cache_heads(&self, shard: Shard) -> Range<usize>;

    fn cache(&self, shard: Shard, precision: CachePrecision) -> CacheSpec;

    /// The values that a rank works in, for each token of a step.
    fn activations(&self) -> usize;

    fn attention_cost(&self) -> AttentionCost;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CachePrecision {
    pub values: Precision,
    pub index_keys: Precision,
}

/// For one token, over all layers.
pub struct AttentionCost {
    /// The products that do not grow with a long context.
    pub fixed: f64,
    /// Those for each position.
    pub products: f64,
    /// The values that are read for each position.
    pub reads: f64,
}

/// A tensor that a checkpoint must have, or that is made from those.
#[derive(Clone, Debug)]
pub struct Spec {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// It is kept in f32.
    Vector,
    Indices {
        below: usize,
    },
    /// An embedding or a head.
    Table {
        own_rows: usize,
        /// Otherwise it is a head, which may be quantized.
        is_looked_up: bool,
    },
    Matrix {
        own_rows: usize,
        /// What its family leads one to expect, whatever most matrices have. A checkpoint has the last word.
        usual: Option<Encoding>,
        /// The share of the tokens that go through it.
        traffic: f64,
    },
    /// A table that is looked up by hash. It stays as it is stored: in bf16, or in fp8 with a scale for each slab.
    Rows {
        own_rows: usize,
    },
    /// One rank's matrix in bf16, which no checkpoint has.
    Computed,
}

impl Spec {
    pub fn vector(name: String, shape: &[usize]) -> Self {
        Self { name, shape: shape.to_vec(), kind: Kind::Vector }
    }

    pub fn table(name: &str, [rows, columns]: [usize; 2], is_looked_up: bool, shard: Shard) -> Self {
        Self {
            name: name.into(),
            shape: vec![rows, columns],
            kind: Kind::Table { own_rows: shard.columns(rows).len(), is_looked_up },
        }
    }

    pub fn computed(shape: [usize; 2]) -> Self {
        Self { name: String::new(), shape: shape.into(), kind: Kind::Computed }
    }

    pub fn values(&self) -> u64 {
        self.shape.iter().map(|size| *size as u64).product()
    }
}
