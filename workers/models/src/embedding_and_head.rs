//! Both ends of any model: from tokens to rows, and from rows to logits.

use std::io;
use std::ops::Range;

use bulkhead_ops::{Aborted, Backend, Output, Use};

use crate::Shard;
use crate::architecture::Spec;
use crate::checkpoint::Checkpoint;
use crate::linear::Linear;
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
    pub embedding_scale: f32,
    /// It is added to the weights of norms.
    pub norm_offset: f32,
    /// See [`Output::Capped`].
    pub logit_cap: Option<f32>,
}

impl EmbeddingAndHeadShape {
    /// With a tied head, and none of the options.
    pub fn new(vocabulary: usize, hidden: usize, epsilon: f32, [embedding, norm]: [&'static str; 2]) -> Self {
        Self {
            vocabulary,
            hidden,
            epsilon,
            embedding,
            norm,
            head: None,
            is_pooled: false,
            embedding_scale: 1.0,
            norm_offset: 0.0,
            logit_cap: None,
        }
    }

    pub fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let table = |name| Spec::table(name, [self.vocabulary, self.hidden], name == self.embedding, shard);
        let norm = Spec::vector(self.norm.into(), &[self.hidden]);
        [table(self.embedding), norm].into_iter().chain(self.head.map(table)).collect()
    }

    pub fn norm_weights(&self, checkpoint: &Checkpoint) -> io::Result<Vec<f32>> {
        Ok(checkpoint.tensor(self.norm).read_all()?.into_iter().map(|weight| weight + self.norm_offset).collect())
    }
}

pub struct EmbeddingAndHead<B: Backend> {
    shape: EmbeddingAndHeadShape,
    vocabulary: Shares,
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
        let load_table = |name: &str| {
            loader.matrix(
                &Linear::new(name.trim_end_matches(".weight").into(), shape.vocabulary, shape.hidden)
                    .rows(vocabulary.own()),
            )
        };
        Ok(Self {
            shape: shape.clone(),
            embedding: load_table(shape.embedding)?,
            norm: backend.load_vector(shape.norm_weights(loader.checkpoint)?)?,
            head: shape.head.map(load_table).transpose()?,
            normed: backend.tensor(1, shape.hidden, Use::Operand)?,
            sliced: backend.tensor(1, shape.hidden, Use::Operand)?,
            logits: backend.tensor(1, if shape.is_pooled { shape.hidden } else { shape.vocabulary }, Use::Logits)?,
            vocabulary,
        })
    }

    pub fn embed(&self, backend: &B, step: &B::Step, out: &mut B::Tensor) -> Result<(), Aborted> {
        backend.embed((&self.embedding, self.shape.embedding_scale), &self.vocabulary.all, step, out)
    }

    /// Takes the last layer's wanted rows, to sample from.
    pub fn keep(&mut self, backend: &B, x: &B::Tensor) {
        backend.rms_norm(x, &self.norm, self.shape.epsilon, &mut self.normed);
    }

    pub fn is_pooled(&self) -> bool {
        self.shape.is_pooled
    }

    /// Some rows of what `keep` was given, for a model that is pooled.
    pub fn states(&mut self, backend: &B, x: &B::Tensor, rows: Range<usize>) -> &B::Tensor {
        backend.slice_rows(x, rows, &mut self.logits);
        &self.logits
    }

    pub fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        backend.slice_rows(&self.normed, rows, &mut self.sliced);
        let column = self.vocabulary.own().start;
        let output = self.shape.logit_cap.map_or(Output::Store(column), |limit| Output::Capped { column, limit });
        backend.linear(&self.sliced, head, output, &mut self.logits);
        backend.gather_columns(&mut self.logits, &self.vocabulary.all)?;
        Ok(&self.logits)
    }
}
