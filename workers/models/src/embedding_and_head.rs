//! Both ends of any model: from tokens to rows, and from rows to logits.

use std::io;
use std::ops::Range;

use bulkhead_ops::{Aborted, Backend, Output, Use};

use crate::Shard;
use crate::architecture::Spec;
use crate::shard::Shares;
use crate::weights::Loader;

/// transformers' usual names.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

#[derive(Clone, Debug)]
pub struct EmbeddingAndHeadShape {
    pub vocabulary: usize,
    pub hidden: usize,
    pub epsilon: f32,
    pub embedding: &'static str,
    pub norm: &'static str,
    /// `None` where it is tied to the embedding.
    pub head: Option<&'static str>,
    /// It gives states, before the norm, in place of logits.
    pub is_pooled: bool,
}

impl EmbeddingAndHeadShape {
    pub fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let table = |name| Spec::table(name, [self.vocabulary, self.hidden], shard);
        let norm = Spec::vector(self.norm.into(), &[self.hidden]);
        [table(self.embedding), norm].into_iter().chain(self.head.map(table)).collect()
    }
}

pub struct EmbeddingAndHead<B: Backend> {
    vocabulary: Shares,
    epsilon: f32,
    embedding: B::Matrix,
    norm: B::Vector,
    head: Option<B::Matrix>,
    normed: B::Tensor,
    sliced: B::Tensor,
    logits: B::Tensor,
}

impl<B: Backend> EmbeddingAndHead<B> {
    pub fn load(shape: &EmbeddingAndHeadShape, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let vocabulary = Shares::even(shard, shape.vocabulary);
        let backend = loader.backend;
        let load_table = |name| loader.stacked(&[(name, vocabulary.own())]);
        Ok(Self {
            epsilon: shape.epsilon,
            embedding: load_table(shape.embedding)?,
            norm: loader.whole_vector(shape.norm)?,
            head: shape.head.map(load_table).transpose()?,
            normed: backend.tensor(1, shape.hidden, Use::Operand)?,
            sliced: backend.tensor(1, shape.hidden, Use::Operand)?,
            logits: backend.tensor(1, if shape.is_pooled { shape.hidden } else { shape.vocabulary }, Use::Logits)?,
            vocabulary,
        })
    }

    pub fn embed(&self, backend: &B, step: &B::Step, out: &mut B::Tensor) -> Result<(), Aborted> {
        backend.embed(&self.embedding, &self.vocabulary.all, step, out)
    }

    /// Takes the last layer's wanted rows, to sample from.
    pub fn keep(&mut self, backend: &B, x: &B::Tensor) {
        backend.rms_norm(x, &self.norm, self.epsilon, &mut self.normed);
    }

    /// Some rows of what `keep` was given, for a model that is pooled.
    pub fn states(&mut self, backend: &B, x: &B::Tensor, rows: Range<usize>) -> &B::Tensor {
        backend.slice_rows(x, rows, &mut self.logits);
        &self.logits
    }

    pub fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        backend.slice_rows(&self.normed, rows, &mut self.sliced);
        backend.linear(&self.sliced, head, Output::Store(self.vocabulary.own().start), &mut self.logits);
        backend.gather_columns(&mut self.logits, &self.vocabulary.all)?;
        Ok(&self.logits)
    }
}
