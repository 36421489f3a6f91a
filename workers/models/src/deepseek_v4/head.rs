//! What V4's heads have before and after their layers, which are V4's own with only a window.
//!
//! The first checkpoints have one layer for multi-token prediction. Later ones, and V4.1's, have DSpark: a few layers
//! that draft a whole block of tokens at once, and then a small table that ties each token to the one before.

use std::io;

use bulkhead_ops::{AllOperations, HeadInput, Output, Use};

use crate::architecture::Spec;
use crate::embedding_and_head::EmbeddingAndHead;
use crate::linear::Linear;
use crate::weights::Loader;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadShape {
    pub hidden: usize,
    pub vocabulary: usize,
    /// A hidden state of the model is so many parts: its streams, or for DSpark their means at a few layers.
    pub parts: usize,
    pub dspark: Option<DSpark>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DSpark {
    pub block: DraftBlock,
    pub markov_rank: usize,
}

/// A head that drafts all its tokens in one pass reads the last known token, and then `filler` up to this length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftBlock {
    pub tokens: usize,
    pub filler: u32,
}

impl HeadShape {
    pub fn usage(self) -> Use {
        if self.dspark.is_some() { Use::Operand } else { Use::Exact }
    }

    fn linears(self) -> [Linear; 2] {
        let linear = |name: &str, outputs, inputs| Linear::new(format!("join.{name}"), outputs, inputs);
        match self.dspark {
            None => ["e_proj", "h_proj"].map(|name| linear(name, self.hidden, self.hidden)),
            Some(DSpark { markov_rank, .. }) => [
                linear("main_proj", self.hidden, self.parts * self.hidden),
                linear("markov_head", self.vocabulary, markov_rank).unquantized(),
            ],
        }
    }

    fn vectors(self) -> [Spec; 2] {
        let vector = |name: &str, shape: &[usize]| Spec::vector(format!("join.{name}.weight"), shape);
        match self.dspark {
            None => ["enorm", "hnorm"].map(|name| vector(name, &[self.hidden])),
            Some(DSpark { markov_rank, .. }) => {
                [vector("main_norm", &[self.hidden]), vector("markov_embed", &[self.vocabulary, markov_rank])]
            }
        }
    }

    pub fn tensors(self) -> impl Iterator<Item = Spec> {
        self.linears().into_iter().flat_map(|linear| linear.whole().tensors()).chain(self.vectors())
    }

    pub fn activations(self) -> usize {
        (self.parts + 3) * self.hidden + self.dspark.map_or(0, |_| 2 * self.vocabulary)
    }
}

pub struct Head<B: AllOperations> {
    shape: HeadShape,
    epsilon: f32,
    states: B::Tensor,
    part: B::Tensor,
    normed: B::Tensor,
    kind: Kind<B>,
}

enum Kind<B: AllOperations> {
    /// Each is for the embedding, and then for a stream.
    Mtp {
        matrices: [B::Matrix; 2],
        norms: [B::Vector; 2],
    },
    DSpark {
        projection: B::Matrix,
        norm: B::Vector,
        markov: Box<Markov<B>>,
    },
}

struct Markov<B: AllOperations> {
    embeddings: B::Tensor,
    head: B::Matrix,
    /// For the whole of each block, and for the rows that are being sampled.
    block_logits: B::Tensor,
    picked_logits: B::Tensor,
    picked_embeddings: B::Tensor,
    sliced: B::Tensor,
}

impl<B: AllOperations> Head<B> {
    pub fn load(shape: HeadShape, epsilon: f32, loader: &Loader<B>) -> io::Result<Self> {
        let (backend, HeadShape { hidden, vocabulary, .. }) = (loader.backend, shape);
        let [first, second] = shape.linears().map(|linear| loader.matrix(&linear.whole()));
        let [norm, other] = shape.vectors().map(|spec| loader.values(&spec.name));
        let norm = backend.load_vector(norm?)?;
        let filled = |values: &[f32], columns, usage| {
            let mut tensor = backend.tensor_of(values.len() / columns, columns, usage)?;
            io::Result::Ok(backend.fill(values, &mut tensor).map(|()| tensor)?)
        };
        let zeros = |columns, usage| filled(&vec![0.0; B::SAMPLE_ROWS * columns], columns, usage);
        let kind = match shape.dspark {
            None => Kind::Mtp { matrices: [first?, second?], norms: [norm, backend.load_vector(other?)?] },
            Some(DSpark { markov_rank, .. }) => {
                let markov = Markov {
                    embeddings: filled(&other?, markov_rank, Use::Operand)?,
                    head: second?,
                    block_logits: backend.tensor(1, vocabulary, Use::Exact)?,
                    picked_logits: zeros(vocabulary, Use::Exact)?,
                    picked_embeddings: zeros(markov_rank, Use::Operand)?,
                    sliced: zeros(markov_rank, Use::Operand)?,
                };
                Kind::DSpark { projection: first?, norm, markov: markov.into() }
            }
        };
        Ok(Self {
            shape,
            epsilon,
            states: backend.tensor(1, shape.parts * hidden, shape.usage())?,
            part: backend.tensor(1, hidden, Use::Exact)?,
            normed: backend.tensor(1, hidden, Use::Operand)?,
            kind,
        })
    }

    /// `own` is the wanted rows of its last step's streams.
    pub fn follow(&mut self, backend: &B, input: HeadInput<B::Tensor>, own: &B::Tensor) {
        match (input, &mut self.kind) {
            (HeadInput::Model { states, rows }, _) => backend.gather_rows(states, rows, &mut self.states),
            (HeadInput::Own { rows }, _) => backend.slice_rows(own, 0..rows, &mut self.states),
            (HeadInput::InBlock { rows, tokens }, Kind::DSpark { markov, .. }) => {
                backend.gather_rows(&markov.block_logits, rows, &mut markov.picked_logits);
                backend.gather_rows(&markov.embeddings, tokens, &mut markov.picked_embeddings);
            }
            (HeadInput::InBlock { .. }, Kind::Mtp { .. }) => unreachable!("it drafts no blocks"),
        }
    }

    /// Makes the streams. For DSpark it returns what the rows before a block take their keys from, in every layer.
    pub fn begin(
        &mut self,
        backend: &B,
        step: &B::Step,
        embedded: &B::Tensor,
        streams: &mut B::Tensor,
    ) -> Option<&B::Tensor> {
        let Self { shape: HeadShape { hidden, parts, .. }, epsilon, .. } = *self;
        backend.fit_to_step(step, &mut self.states);
        match &self.kind {
            Kind::Mtp { matrices, norms } => {
                backend.rms_norm(embedded, &norms[0], epsilon, &mut self.normed);
                backend.linear(&self.normed, &matrices[0], Output::Store(0), &mut self.part);
                backend.write_streams(&self.part, None, streams);
                for first in (0..parts).map(|stream| stream * hidden) {
                    backend.copy_columns(&self.states, first..first + hidden, 0, &mut self.part);
                    backend.rms_norm(&self.part, &norms[1], epsilon, &mut self.normed);
                    backend.linear(&self.normed, &matrices[1], Output::Add(first), streams);
                }
                None
            }
            Kind::DSpark { projection, norm, .. } => {
                backend.write_streams(embedded, None, streams);
                backend.linear(&self.states, projection, Output::Store(0), &mut self.part);
                backend.rms_norm(&self.part, norm, epsilon, &mut self.normed);
                Some(&self.normed)
            }
        }
    }

    /// Once `ends` has the wanted rows.
    pub fn finish(&mut self, backend: &B, ends: &EmbeddingAndHead<B>) {
        if let Kind::DSpark { markov, .. } = &mut self.kind {
            ends.all_logits(backend, &mut markov.block_logits);
        }
    }

    pub fn drafts_blocks(&self) -> bool {
        self.shape.dspark.is_some()
    }

    /// For the first rows that it was given within its blocks.
    pub fn block_logits(&mut self, backend: &B, rows: usize, out: &mut B::Tensor) {
        let Kind::DSpark { markov, .. } = &mut self.kind else { unreachable!("it drafts no blocks") };
        backend.slice_rows(&markov.picked_logits, 0..rows, out);
        backend.slice_rows(&markov.picked_embeddings, 0..rows, &mut markov.sliced);
        backend.linear(&markov.sliced, &markov.head, Output::Add(0), out);
    }
}
