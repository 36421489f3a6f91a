//! How a head that drafts begins: it joins a token's embedding with the hidden state of the position before.

use std::io;

use bulkhead_ops::{AllOperations, HeadInput, PostNorm, Use};

use super::mixer::Site;
use crate::architecture::Spec;
use crate::linear::{Linear, Product};
use crate::weights::Loader;

/// The names of its tensors, within the model.
pub const JOIN: &str = "join.fc";
pub const EMBEDDING_NORM: &str = "join.embedding_norm";
pub const HIDDEN_NORM: &str = "join.hidden_norm";
/// The final norm of the model that it drafts for.
pub const MODEL_NORM: &str = "join.model_norm";
const FIRST_NORM: &str = "layers.0.input_layernorm";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Join {
    /// One product of both is its residual. A hidden state has been through a final norm.
    Mtp,
    /// Its attention reads both, and its residual is the hidden state. That is a product of `width` of the model's
    /// values, or its own last residual.
    Eagle3 { width: usize, has_normed_residual: bool },
}

/// The hidden states that a model leaves for a head.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposed {
    /// The residual at its end.
    Final,
    /// That before each of these layers, side by side.
    Before(Vec<usize>),
}

impl Join {
    /// Of the model's hidden states.
    pub fn width(self, hidden: usize) -> usize {
        if let Self::Eagle3 { width, .. } = self { width } else { hidden }
    }

    pub fn usage(self) -> Use {
        if self == Self::Mtp { Use::Exact } else { Use::Operand }
    }

    fn linear(self, model: &Site) -> Linear {
        let inputs = if self == Self::Mtp { 2 * model.hidden } else { self.width(model.hidden) };
        model.linear(JOIN, model.hidden, inputs).unquantized()
    }

    pub(super) fn tensors(self, model: &Site) -> Vec<Spec> {
        let norms = [HIDDEN_NORM, EMBEDDING_NORM, MODEL_NORM].into_iter().take(if self == Self::Mtp { 3 } else { 1 });
        self.linear(model).whole().tensors().into_iter().chain(norms.map(|it| model.norm(it, model.hidden))).collect()
    }
}

pub struct LoadedJoin<B: AllOperations> {
    kind: Join,
    hidden: usize,
    product: Product<B>,
    embedding_norm: PostNorm<B::Vector>,
    hidden_norm: PostNorm<B::Vector>,
    /// The model's, and its own.
    final_norms: Option<[PostNorm<B::Vector>; 2]>,
    received: B::Tensor,
    states: B::Tensor,
    normed: B::Tensor,
    joined: B::Tensor,
}

impl<B: AllOperations> LoadedJoin<B> {
    pub fn load(kind: Join, model: &Site, loader: &Loader<B>) -> io::Result<Self> {
        let (backend, hidden, is_mtp) = (loader.backend, model.hidden, kind == Join::Mtp);
        let norm = |name| {
            model.load_norm(name, loader).map(|weights| PostNorm {
                weights,
                epsilon: model.epsilon,
                adds: false,
                scale: 1.0,
            })
        };
        Ok(Self {
            kind,
            hidden,
            product: loader.product(&kind.linear(model).whole())?,
            embedding_norm: norm(if is_mtp { EMBEDDING_NORM } else { FIRST_NORM })?,
            hidden_norm: norm(HIDDEN_NORM)?,
            final_norms: is_mtp.then(|| io::Result::Ok([norm(MODEL_NORM)?, norm("norm")?])).transpose()?,
            received: backend.tensor(1, kind.width(hidden), kind.usage())?,
            states: backend.tensor(1, hidden, Use::Exact)?,
            normed: backend.tensor(1, hidden, Use::Exact)?,
            joined: backend.tensor(1, 2 * hidden, Use::Operand)?,
        })
    }

    /// `own` is the wanted rows of its last step's residual.
    pub fn follow(&mut self, backend: &B, input: HeadInput<B::Tensor>, own: &B::Tensor) {
        match (input, &self.final_norms) {
            (HeadInput::Model { states, rows }, norms) => {
                backend.gather_rows(states, rows, &mut self.received);
                match norms {
                    Some([of_model, _]) => backend.post_norm(&self.received, of_model, &mut self.states, None),
                    None => self.product.store(backend, &self.received, &mut self.states),
                }
            }
            (HeadInput::Own { rows }, Some([_, own_norm])) => {
                backend.slice_rows(own, 0..rows, &mut self.received);
                backend.post_norm(&self.received, own_norm, &mut self.states, None);
            }
            (HeadInput::Own { rows }, None) => backend.slice_rows(own, 0..rows, &mut self.states),
            (HeadInput::InBlock { .. }, _) => unreachable!("it drafts no blocks"),
        }
    }

    /// `residual` comes with the embeddings. It returns the first block's input, if that is not a norm of the residual.
    pub fn run(&mut self, backend: &B, step: &B::Step, residual: &mut B::Tensor) -> Option<&B::Tensor> {
        backend.fit_to_step(step, &mut self.states);
        for (x, norm, column) in [(&*residual, &self.embedding_norm, 0), (&self.states, &self.hidden_norm, self.hidden)]
        {
            backend.post_norm(x, norm, &mut self.normed, None);
            backend.copy_columns(&self.normed, 0..self.hidden, column, &mut self.joined);
        }
        let Join::Eagle3 { has_normed_residual, .. } = self.kind else {
            self.product.store(backend, &self.joined, residual);
            return None;
        };
        backend.copy_columns(
            if has_normed_residual { &self.normed } else { &self.states },
            0..self.hidden,
            0,
            residual,
        );
        Some(&self.joined)
    }
}
