//! Hyper-connections: the residual is several streams, side by side in one row, and each token gates them its own way.

use crate::Backend;

pub const MAX_STREAMS: usize = 8;

/// A row's gates are one to read each stream, one to write each, and one from each stream to each. The connection
/// that ends a model has only the first.
pub struct Connection<Vector> {
    pub streams: usize,
    /// A row for each gate.
    pub weights: Vector,
    pub biases: Vector,
    /// One for each kind of gate.
    pub scales: Vector,
    pub sinkhorn_rounds: usize,
    pub norm_epsilon: f32,
    pub epsilon: f32,
}

pub trait HyperConnections: Backend {
    /// Works out each row's gates.
    fn gate_streams(&self, streams: &Self::Tensor, connection: &Connection<Self::Vector>, gates: &mut Self::Tensor);

    /// Mixes each row's streams into one. With no gates, that is the first.
    fn read_streams(&self, streams: &Self::Tensor, gates: Option<&Self::Tensor>, out: &mut Self::Tensor);

    /// Mixes the streams with each other and with `x`. With no gates, each becomes a copy of `x`.
    fn write_streams(&self, x: &Self::Tensor, gates: Option<&Self::Tensor>, streams: &mut Self::Tensor);
}
