//! What the parts of a layer that look at other tokens have in common.

use std::io;
use std::ops::Range;

use bulkhead_ops::{Aborted, AllOperations, COLUMN_UNIT, CacheGroup, Region, Rotation};

use crate::Shard;
use crate::adapter::AdaptersInUse;
use crate::architecture::{AttentionCost, CachePrecision, Spec};
use crate::linear::Linear;
use crate::weights::Loader;

/// One module of one layer, on one rank, with what it needs to know of the whole model.
#[derive(Clone)]
pub struct Site {
    pub module: String,
    pub shard: Shard,
    pub hidden: usize,
    /// What plain attention reads. It is `hidden`, but in an EAGLE head.
    pub attention_inputs: usize,
    pub epsilon: f32,
    /// It is added to the weights of norms.
    pub norm_offset: f32,
    /// Ranks divide these, and each holds the cache heads that its own read.
    pub query_heads: usize,
    pub cache_heads: usize,
}

impl Site {
    pub fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.module)
    }

    pub fn within(&self, module: &str) -> Self {
        Self { module: self.name(module), ..*self }
    }

    pub fn on(&self, shard: Shard) -> Self {
        Self { shard, ..self.clone() }
    }

    pub fn linear(&self, name: &str, outputs: usize, inputs: usize) -> Linear {
        Linear::new(self.name(name), outputs, inputs)
    }

    pub fn vector(&self, name: &str, shape: &[usize]) -> Spec {
        Spec::vector(self.name(name), shape)
    }

    pub fn norm(&self, name: &str, size: usize) -> Spec {
        self.vector(&format!("{name}.weight"), &[size])
    }

    pub fn norm_weights<B: AllOperations>(&self, name: &str, loader: &Loader<B>) -> io::Result<Vec<f32>> {
        let stored = loader.values(&self.name(&format!("{name}.weight")))?;
        Ok(stored.into_iter().map(|weight| weight + self.norm_offset).collect())
    }

    pub fn load_norm<B: AllOperations>(&self, name: &str, loader: &Loader<B>) -> io::Result<B::Vector> {
        loader.backend.load_vector(self.norm_weights(name, loader)?)
    }

    pub fn own_query_heads(&self) -> Range<usize> {
        self.shard.share(self.query_heads)
    }

    pub fn own_cache_heads(&self) -> Range<usize> {
        let (own, each) = (self.own_query_heads(), self.query_heads / self.cache_heads);
        own.start / each..own.end.div_ceil(each)
    }

    /// The columns of a mixer's result that this rank gives the others. They lie within its cache heads'.
    pub fn own_columns(&self, width: usize) -> Range<usize> {
        let edge = |head: usize| head * width / self.query_heads / COLUMN_UNIT * COLUMN_UNIT;
        edge(self.own_query_heads().start)..edge(self.own_query_heads().end)
    }
}

/// A mixer's description.
pub trait MixerShape {
    /// What its cache can be divided into.
    fn cache_parts(&self) -> usize;

    fn cache(&self, site: &Site, precision: CachePrecision) -> Vec<CacheGroup>;

    /// All but those of [`Self::output`].
    fn tensors(&self, site: &Site) -> Vec<Spec>;

    /// The module that takes its result.
    fn output(&self, site: &Site) -> Linear;

    fn widths(&self) -> Vec<usize>;

    /// Beyond its result.
    fn activations(&self, site: &Site) -> usize;

    fn cost(&self, site: &Site) -> AttentionCost;
}

/// A step, as every kind of mixer reads it.
pub struct StepView<'a, B: AllOperations> {
    pub step: &'a B::Step,
    pub located: B::Located,
    /// For each rotation of plain attention.
    pub prepared: Vec<B::Prepared>,
    pub adapters: &'a AdaptersInUse<B>,
    /// The number that adapters have for the product into the present block.
    pub inward_product: usize,
}

pub trait Mixer<B: AllOperations> {
    /// Writes its cache, and this rank's columns of `out`. It may leave those alone if they are not needed.
    fn mix(
        &self,
        backend: &B,
        x: &B::Tensor,
        step: &StepView<B>,
        is_needed: bool,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted>;
}

/// What a mixer is loaded with, and what it shares with those before it.
pub struct Loading<'a, B: AllOperations> {
    pub loader: &'a Loader<'a, B>,
    /// Where the groups of its [`MixerShape::cache`] were put.
    pub regions: &'a [Region],
    /// Each rotation of plain attention, once.
    pub rotations: &'a mut Vec<Rotation>,
    pub selection: &'a mut Option<crate::workspace::Shared<B::Selection>>,
}
