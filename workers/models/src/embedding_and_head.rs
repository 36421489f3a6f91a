//! Both ends of any model: from tokens to rows, and from rows to logits.

use std::io;
use std::ops::Range;

use bulkhead_ops::{Aborted, DraftHeads, Output, Use};

use crate::Shard;
use crate::architecture::{Kind, Spec};
use crate::checkpoint::Checkpoint;
use crate::linear::Linear;
use crate::shard::Shares;
use crate::weights::Loader;

/// transformers' usual names.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";
/// For each token that a drafter knows: its id in the model, less its own number.
pub const DRAFT_TO_TARGET: &str = "d2t";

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
    /// A drafter may have logits for only so many tokens. It is then on one rank.
    pub draft_vocabulary: Option<usize>,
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
            draft_vocabulary: None,
        }
    }

    pub fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let table = |name| Spec::table(name, [self.rows_of(name), self.hidden], name == self.embedding, shard);
        let kind = Kind::Indices { below: self.vocabulary };
        let offsets =
            self.draft_vocabulary.map(|tokens| Spec { name: DRAFT_TO_TARGET.into(), shape: vec![tokens], kind });
        let norm = Spec::vector(self.norm.into(), &[self.hidden]);
        let [embedding, head] = self.tables(shard).map(|name| name.map(table));
        embedding.into_iter().chain([norm]).chain(head).chain(offsets).collect()
    }

    /// The embedding and the head, as far as this rank's stage needs them.
    fn tables(&self, shard: Shard) -> [Option<&'static str>; 2] {
        let has_embedding = shard.is_first_stage() || shard.is_last_stage() && self.head.is_none();
        [has_embedding.then_some(self.embedding), self.head.filter(|_| shard.is_last_stage())]
    }

    fn rows_of(&self, table: &str) -> usize {
        self.draft_vocabulary.filter(|_| table != self.embedding).unwrap_or(self.vocabulary)
    }

    pub fn norm_weights(&self, checkpoint: &Checkpoint) -> io::Result<Vec<f32>> {
        Ok(checkpoint.tensor(self.norm).read_all()?.into_iter().map(|weight| weight + self.norm_offset).collect())
    }
}

pub struct EmbeddingAndHead<B: DraftHeads> {
    shape: EmbeddingAndHeadShape,
    vocabulary: Shares,
    embedding: Option<B::Matrix>,
    is_last_stage: bool,
    norm: B::Vector,
    head: Option<B::Matrix>,
    normed: B::Tensor,
    sliced: B::Tensor,
    /// See [`DraftHeads::spread_logits`].
    few_logits: Option<(B::Tensor, B::Vector)>,
    logits: B::Tensor,
}

impl<B: DraftHeads> EmbeddingAndHead<B> {
    pub fn load(shape: &EmbeddingAndHeadShape, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let vocabulary = Shares::even(shard, shape.vocabulary);
        let backend = loader.backend;
        let load_table = |name: &str| {
            loader.matrix(
                &Linear::new(name.trim_end_matches(".weight").into(), shape.rows_of(name), shape.hidden).share(shard),
            )
        };
        let load_few_logits = |tokens| {
            let mut sources = vec![-1.0; shape.vocabulary];
            for (own, offset) in loader.checkpoint.tensor(DRAFT_TO_TARGET).read_indices()?.into_iter().enumerate() {
                sources.get_mut(own + offset as usize).into_iter().for_each(|source| *source = own as f32);
            }
            io::Result::Ok((backend.tensor(1, tokens, Use::Exact)?, backend.load_vector(sources)?))
        };
        let [embedding, head] = shape.tables(shard);
        Ok(Self {
            shape: shape.clone(),
            embedding: embedding.map(load_table).transpose()?,
            is_last_stage: shard.is_last_stage(),
            norm: backend.load_vector(shape.norm_weights(loader.checkpoint)?)?,
            head: head.map(load_table).transpose()?,
            normed: backend.tensor(1, shape.hidden, Use::Operand)?,
            sliced: backend.tensor(1, shape.hidden, Use::Operand)?,
            few_logits: shape.draft_vocabulary.map(load_few_logits).transpose()?,
            logits: backend.tensor(1, if shape.is_pooled { shape.hidden } else { shape.vocabulary }, Use::Logits)?,
            vocabulary,
        })
    }

    pub fn embed(&self, backend: &B, step: &B::Step, out: &mut B::Tensor) -> Result<(), Aborted> {
        let table = self.embedding.as_ref().expect("only the first stage embeds");
        backend.embed((table, self.shape.embedding_scale), &self.vocabulary.all, step, out)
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

    /// For every row that `keep` was given, on a rank that is alone.
    pub fn all_logits(&self, backend: &B, out: &mut B::Tensor) {
        let head = self.head.as_ref().or(self.embedding.as_ref()).expect("it has both ends");
        backend.linear(&self.normed, head, Output::Store(0), out);
    }

    /// For logits that are made in some other way.
    pub fn logits_mut(&mut self) -> &mut B::Tensor {
        &mut self.logits
    }

    /// An earlier stage makes none.
    pub fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        let Some(head) = self.head.as_ref().or(self.embedding.as_ref()).filter(|_| self.is_last_stage) else {
            return Ok(&self.logits);
        };
        backend.slice_rows(&self.normed, rows, &mut self.sliced);
        if let Some((few, sources)) = &mut self.few_logits {
            backend.linear(&self.sliced, head, Output::Store(0), few);
            backend.spread_logits(few, sources, &mut self.logits);
            return Ok(&self.logits);
        }
        let column = self.vocabulary.own().start;
        let output = self.shape.logit_cap.map_or(Output::Store(column), |limit| Output::Capped { column, limit });
        backend.linear(&self.sliced, head, output, &mut self.logits);
        backend.gather_logits(&mut self.logits, &self.vocabulary.all)?;
        Ok(&self.logits)
    }
}
