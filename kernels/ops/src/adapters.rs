//! Low-rank adapters. Each row of a step may have one of its own, which adds to some of the model's products.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use crate::{Backend, Gating, Halt};

pub const MAX_ADAPTER_RANK: usize = 256;
/// Queries, keys and values are one product.
pub const MAX_HIDDEN_VALUES: usize = 3 * MAX_ADAPTER_RANK;

/// What an adapter adds to one product: `up · (scales * (down · x))`. Weights are the bits of bf16.
#[derive(Clone, Debug, Default)]
pub struct LowRank {
    /// A row of the product's inputs for each hidden value.
    pub down: Vec<u16>,
    /// For each hidden value. There is an even number of those.
    pub scales: Vec<f32>,
    pub panels: Vec<LowRankPanel>,
    /// For each panel, for each pair of its hidden values, for each column: the pair's weights.
    pub up: Vec<[u16; 2]>,
}

/// [`crate::COLUMN_UNIT`] columns of a product's result.
#[derive(Clone, Debug)]
pub struct LowRankPanel {
    pub column: usize,
    /// The pairs of hidden values that it reads.
    pub pairs: Range<usize>,
}

/// Some rows of a step, and their adapter.
#[derive(Clone, Debug)]
pub struct AdaptedRows<Adapter = Rc<Path>> {
    pub adapter: Adapter,
    pub rows: Range<usize>,
    /// Their places in [`crate::Batch::wanted`].
    pub wanted: Range<usize>,
}

pub trait Adapters: Backend {
    type Adapter;

    /// It has a part for each product that can be adapted, though that may be empty.
    fn load_adapter(&self, products: &[LowRank]) -> io::Result<Self::Adapter>;

    /// Before a forward pass with these rows, while no other is under way.
    fn assign_adapters(&self, all: &[AdaptedRows<Rc<Self::Adapter>>]) -> Result<(), Halt>;

    /// `x` and `out` have all the step's rows, or only the wanted ones.
    fn add_low_rank(
        &self,
        x: &Self::Tensor,
        all: &[AdaptedRows<Rc<Self::Adapter>>],
        product: usize,
        is_only_wanted: bool,
        out: &mut Self::Tensor,
    );

    /// What [`crate::Output::Gated`] does, to the bit, with products that have been stored.
    fn gate(&self, products: &Self::Tensor, gating: Gating, column: usize, out: &mut Self::Tensor);
}
