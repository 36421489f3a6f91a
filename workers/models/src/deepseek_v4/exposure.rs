//! Leaves the hidden states that a head drafts from: all the streams at the end, or their mean before a few layers.

use std::cell::{Ref, RefCell};
use std::io;

use bulkhead_ops::{AllOperations, Connection, Use};

use super::shape::Shape;
use crate::decoder::Exposed;

pub struct Exposure<B: AllOperations> {
    exposed: Exposed,
    layers: usize,
    hidden: usize,
    /// Its gates are all the same, and add up to one.
    mean: Connection<B::Vector>,
    gates: B::Tensor,
    single: B::Tensor,
    states: RefCell<B::Tensor>,
}

impl<B: AllOperations> Exposure<B> {
    pub fn new(backend: &B, shape: &Shape, exposed: &Exposed) -> io::Result<Self> {
        let &Shape { streams, hidden, .. } = shape;
        let states = match exposed {
            Exposed::Final => backend.tensor(1, streams * hidden, Use::Exact),
            Exposed::Before(layers) => backend.tensor(1, layers.len() * hidden, Use::Operand),
        };
        let mean = Connection {
            streams,
            weights: backend.load_vector(vec![0.0; streams * streams * hidden])?,
            biases: backend.load_vector(vec![-(streams as f32 - 1.0).ln(); streams])?,
            scales: backend.load_vector(vec![0.0])?,
            sinkhorn_rounds: 1,
            norm_epsilon: 1.0,
            epsilon: 0.0,
        };
        Ok(Self {
            exposed: exposed.clone(),
            layers: shape.layers.len(),
            hidden,
            mean,
            gates: backend.tensor(1, shape.gates(), Use::Exact)?,
            single: backend.tensor(1, hidden, Use::Exact)?,
            states: RefCell::new(states?),
        })
    }

    /// It is asked before each layer, and once more after the last.
    pub fn reads_before(&self, layer: usize) -> bool {
        match &self.exposed {
            Exposed::Final => layer == self.layers,
            Exposed::Before(layers) => layers.contains(&layer),
        }
    }

    pub fn before(&mut self, backend: &B, layer: usize, streams: &B::Tensor) {
        let states = self.states.get_mut();
        match &self.exposed {
            Exposed::Final => backend.copy_columns(streams, 0..self.mean.streams * self.hidden, 0, states),
            Exposed::Before(layers) => {
                for (part, _) in layers.iter().enumerate().filter(|(_, wanted)| **wanted == layer) {
                    backend.gate_streams(streams, &self.mean, &mut self.gates);
                    backend.read_streams(streams, Some(&self.gates), &mut self.single);
                    backend.copy_columns(&self.single, 0..self.hidden, part * self.hidden, states);
                }
            }
        }
    }

    pub fn states(&self) -> Ref<'_, B::Tensor> {
        self.states.borrow()
    }
}
