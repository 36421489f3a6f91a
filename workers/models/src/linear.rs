//! A checkpoint's linear modules, and the products that a rank makes of their rows.

use std::ops::Range;

use bulkhead_ops::{Backend, COLUMN_UNIT, Encoding, Output};

use crate::Shard;
use crate::architecture::{Kind, Spec};

#[derive(Clone, Debug)]
pub struct Linear {
    pub module: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    /// See [`Kind::Matrix`].
    pub usual: Option<Encoding>,
}

/// Rows of modules with the same inputs, side by side. Each part starts at a multiple of [`COLUMN_UNIT`].
#[derive(Clone, Debug, Default)]
pub struct Projection(pub Vec<(Linear, Range<usize>)>);

impl Linear {
    pub fn new(module: String, outputs: usize, inputs: usize) -> Self {
        Self { module, outputs, inputs, has_bias: false, usual: None }
    }

    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    /// For a small one that makes choices. Quantizers leave it alone, and so does int8.
    pub fn unquantized(self) -> Self {
        Self { usual: Some(Encoding::Bf16), ..self }
    }

    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    pub fn bias(&self) -> Option<String> {
        self.has_bias.then(|| format!("{}.bias", self.module))
    }

    pub fn rows(&self, rows: Range<usize>) -> Projection {
        Projection(vec![(self.clone(), rows)])
    }

    pub fn whole(&self) -> Projection {
        self.rows(0..self.outputs)
    }

    pub fn share(&self, shard: Shard) -> Projection {
        self.rows(shard.columns(self.outputs))
    }

    pub fn tensors(&self, own_rows: usize, traffic: f64) -> impl Iterator<Item = Spec> + use<> {
        let kind = Kind::Matrix { own_rows, usual: self.usual, traffic };
        let weight = Spec { name: self.weight(), shape: vec![self.outputs, self.inputs], kind };
        [weight].into_iter().chain(self.bias().map(|name| Spec::vector(name, &[self.outputs])))
    }
}

impl FromIterator<Self> for Projection {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|projection| projection.0).collect())
    }
}

impl Projection {
    /// They are side by side in one, at these columns.
    pub fn joined<const COUNT: usize>(all: [Self; COUNT]) -> (Self, [Range<usize>; COUNT]) {
        let mut whole = Self::default();
        let columns = all.map(|one| {
            let start = whole.start_of(whole.0.len());
            let end = start + one.width();
            whole.0.extend(one.0);
            start..end
        });
        (whole, columns)
    }

    /// The column at which a part starts.
    pub fn start_of(&self, part: usize) -> usize {
        self.0[..part].iter().map(|(_, rows)| rows.len().next_multiple_of(COLUMN_UNIT)).sum()
    }

    pub fn width(&self) -> usize {
        self.0.last().map_or(0, |(_, rows)| self.start_of(self.0.len() - 1) + rows.len())
    }

    /// The rows that make these of its columns, which start at a multiple of [`COLUMN_UNIT`].
    pub fn columns(&self, columns: Range<usize>) -> Self {
        let cut = |(part, (linear, rows)): (usize, &(Linear, Range<usize>))| {
            let row_of = |column: usize| rows.start + column.saturating_sub(self.start_of(part)).min(rows.len());
            (linear.clone(), row_of(columns.start)..row_of(columns.end))
        };
        Self(self.0.iter().enumerate().map(cut).collect())
    }

    /// Each once, though it may be in several parts.
    pub fn tensors(&self) -> Vec<Spec> {
        let parts_of = |module: String| self.0.iter().enumerate().filter(move |(_, (other, _))| other.module == module);
        let of_first = |(part, (linear, _)): (usize, &(Linear, _))| {
            let is_first = parts_of(linear.module.clone()).all(|(other, _)| other >= part);
            is_first
                .then(|| linear.tensors(parts_of(linear.module.clone()).map(|(_, (_, rows))| rows.len()).sum(), 1.0))
        };
        self.0.iter().enumerate().filter_map(of_first).flatten().collect()
    }
}

/// A [`Projection`] on a back end: a matrix for each run of its parts that are encoded alike, with its first column.
pub struct Product<B: Backend>(pub Vec<(B::Matrix, usize)>);

impl<B: Backend> Product<B> {
    /// `output` says what to do at a column, and its columns start at `first`.
    pub fn write(&self, backend: &B, x: &B::Tensor, output: fn(usize) -> Output, first: usize, out: &mut B::Tensor) {
        backend.side_by_side(x, || {
            self.0.iter().for_each(|(matrix, column)| backend.linear(x, matrix, output(first + column), out));
        });
    }

    pub fn store(&self, backend: &B, x: &B::Tensor, out: &mut B::Tensor) {
        self.write(backend, x, Output::Store, 0, out);
    }
}
