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

/// How the streams pass from one half of a layer to the next.
pub struct Passage<'a, Tensor, Vector> {
    /// What the last half made. A back end may then work in it.
    pub single: &'a mut Tensor,
    /// The last half's gates, unless `single` has been written to the streams already.
    pub written_by: Option<&'a Tensor>,
    pub read_by: ReadingGates<'a, Tensor>,
    pub norm: &'a Vector,
    pub epsilon: f32,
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

    /// [`Self::write_streams`], [`Self::gate_streams`], [`Self::read_streams`] and [`Self::rms_norm`], which a back
    /// end may do as one.
    fn pass_streams(
        &self,
        streams: &mut Self::Tensor,
        connection: &Connection<Self::Vector>,
        gates: &mut Self::Tensor,
        Passage { single, written_by, read_by, norm, epsilon, out }: Passage<Self::Tensor, Self::Vector>,
    ) {
        if written_by.is_some() {
            self.write_streams(single, written_by, streams);
        }
        self.gate_streams(streams, connection, gates);
        let read_by = if let ReadingGates::Given(given) = read_by { given } else { Some(&*gates) };
        self.read_streams(streams, read_by, single);
        self.rms_norm(single, norm, epsilon, out);
    }

    /// Mixes the streams with each other and with `x`. With no gates, each becomes a copy of `x`.
    fn write_streams(&self, x: &Self::Tensor, gates: Option<&Self::Tensor>, streams: &mut Self::Tensor);
}
