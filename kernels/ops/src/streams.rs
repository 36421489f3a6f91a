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

/// How half a layer gets its input from the streams.
pub struct Reading<'a, Tensor, Vector> {
    pub by: ReadingGates<'a, Tensor>,
    pub norm: &'a Vector,
    pub epsilon: f32,
    /// A back end may work in it.
    pub mixed: &'a mut Tensor,
    pub out: &'a mut Tensor,
}

pub enum ReadingGates<'a, Tensor> {
    /// Those that have just been worked out.
    New,
    /// As [`HyperConnections::read_streams`] takes them.
    Given(Option<&'a Tensor>),
}

pub trait HyperConnections: Backend {
    /// Works out each row's gates.
    fn gate_streams(&self, streams: &Self::Tensor, connection: &Connection<Self::Vector>, gates: &mut Self::Tensor);

    /// Mixes each row's streams into one. With no gates, that is the first.
    fn read_streams(&self, streams: &Self::Tensor, gates: Option<&Self::Tensor>, out: &mut Self::Tensor);

    /// [`Self::gate_streams`], [`Self::read_streams`] and [`Self::rms_norm`], which a back end may do as one.
    fn gate_and_read_streams(
        &self,
        streams: &Self::Tensor,
        connection: &Connection<Self::Vector>,
        gates: &mut Self::Tensor,
        Reading { by, norm, epsilon, mixed, out }: Reading<Self::Tensor, Self::Vector>,
    ) {
        self.gate_streams(streams, connection, gates);
        self.read_streams(streams, if let ReadingGates::Given(given) = by { given } else { Some(gates) }, mixed);
        self.rms_norm(mixed, norm, epsilon, out);
    }

    /// Mixes the streams with each other and with `x`. With no gates, each becomes a copy of `x`.
    fn write_streams(&self, x: &Self::Tensor, gates: Option<&Self::Tensor>, streams: &mut Self::Tensor);
}
