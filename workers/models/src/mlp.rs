//! Gated MLPs, alone or as a mixture of experts.
//!
//! Every rank has a share of every expert. So the ranks have equal work whichever experts are chosen, and what they
//! exchange has a size that is known before the step.

use std::io;

use anyhow::ensure;
use bulkhead_ops::{Aborted, Backend, Encoding, ExpertRows, Output, Routing, Use};

use crate::Shard;
use crate::architecture::{Kind, Spec};
use crate::shard::Shares;
use crate::weights::Loader;

/// Of an MLP's gate, up and down matrices.
pub type Names = [String; 3];

/// The sizes of one MLP, or of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub hidden: usize,
    pub intermediate: usize,
    pub count: usize,
    /// For each token.
    pub chosen: usize,
    /// See [`Output::SwiGlu`].
    pub limit: f32,
}

impl Sizes {
    const MAX_EXPERTS: usize = 1024;

    pub fn dense(hidden: usize, intermediate: usize) -> Self {
        Self { hidden, intermediate, count: 1, chosen: 1, limit: f32::INFINITY }
    }

    pub fn experts(self, count: usize, chosen: usize) -> anyhow::Result<Self> {
        ensure!(count <= Self::MAX_EXPERTS, "it has {count} experts, and the limit is {}", Self::MAX_EXPERTS);
        ensure!(chosen <= count, "num_experts_per_tok is {chosen}, and there are {count} experts");
        Ok(Self { count, chosen, ..self })
    }

    pub fn tensors(
        self,
        names: impl Fn(usize) -> Names,
        encoding: Encoding,
        shard: Shard,
    ) -> impl Iterator<Item = Spec> {
        let inwards = [self.intermediate, self.hidden];
        let traffic = self.chosen as f64 / self.count as f64;
        let spec = move |(name, shape): (String, [usize; 2])| {
            let own_rows = shard.columns(shape[0]).len();
            Spec { name, shape: shape.into(), kind: Kind::Matrix { own_rows, encoding, traffic } }
        };
        let shapes = [inwards, inwards, [self.hidden, self.intermediate]];
        (0..self.count).flat_map(move |index| names(index).into_iter().zip(shapes).map(spec))
    }

    /// What a [`Mixture`] works in.
    pub fn activations(self) -> usize {
        self.count + self.chosen * (2 * self.hidden + self.intermediate)
    }
}

/// One MLP's weights, or all of a layer's experts', one after another.
pub struct Mlps<B: Backend> {
    gate_and_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Mlps<B> {
    pub fn load(sizes: Sizes, names: impl Fn(usize) -> Names, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let names: Vec<_> = (0..sizes.count).map(names).collect();
        let [gates, ups, downs] = [0, 1, 2].map(|part| Vec::from_iter(names.iter().map(|names| &*names[part])));
        Ok(Self {
            gate_and_up: loader.gated(&gates, &ups, shard.columns(sizes.intermediate))?,
            down: loader.stacked(&Vec::from_iter(downs.into_iter().map(|name| (name, shard.columns(sizes.hidden)))))?,
        })
    }
}

/// What every layer's one MLP works in.
pub struct Dense<B: Backend> {
    features: Shares,
    gating: Output,
    gated: B::Tensor,
}

impl<B: Backend> Dense<B> {
    pub fn new(backend: &B, sizes: Sizes, shard: Shard) -> io::Result<Self> {
        let features = Shares::even(shard, sizes.intermediate);
        let gating = Output::SwiGlu { column: features.own().start, limit: sizes.limit };
        Ok(Self { features, gating, gated: backend.tensor(sizes.chosen, sizes.intermediate, Use::Operand)? })
    }

    /// Computes this rank's columns of `out`.
    pub fn run(
        &mut self,
        backend: &B,
        x: &B::Tensor,
        mlp: &Mlps<B>,
        output: Output,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        backend.linear(x, &mlp.gate_and_up, self.gating, &mut self.gated);
        backend.gather_columns(&mut self.gated, &self.features.all)?;
        backend.linear(&self.gated, &mlp.down, output, out);
        Ok(())
    }
}

/// What every layer's experts work in.
pub struct Mixture<B: Backend> {
    inner: Dense<B>,
    first_column: usize,
    scores: B::Tensor,
    routes: B::Routes,
    results: B::Tensor,
}

impl<B: Backend> Mixture<B> {
    pub fn new(backend: &B, sizes: Sizes, shard: Shard) -> io::Result<Self> {
        let own = shard.columns(sizes.hidden);
        Ok(Self {
            inner: Dense::new(backend, sizes, shard)?,
            first_column: own.start,
            scores: backend.tensor(1, sizes.count, Use::Exact)?,
            routes: backend.routes(sizes.count, sizes.chosen)?,
            results: backend.tensor(sizes.chosen, own.len(), Use::Exact)?,
        })
    }

    /// Adds to this rank's columns of `out`.
    pub fn add(
        &mut self,
        backend: &B,
        x: &B::Tensor,
        (router, routing): (&B::Matrix, Routing<B>),
        experts: &Mlps<B>,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let Self { inner: Dense { features, gating, gated }, first_column, scores, routes, results } = self;
        backend.linear(x, router, Output::Store(0), scores);
        backend.route(scores, routing, routes);
        backend.linear_by_expert((x, ExpertRows::Tokens), &experts.gate_and_up, routes, *gating, gated);
        backend.gather_columns(gated, &features.all)?;
        backend.linear_by_expert((gated, ExpertRows::Grouped), &experts.down, routes, Output::Store(0), results);
        backend.mix_experts(results, routes, *first_column, out);
        Ok(())
    }
}
