//! What the layers of every family's tower are made of.

use std::ops::Range;

use bulkhead_ops::{
    Aborted, AttentionLayer, Batch, Coordinates, FullBackend, Halt, Model, Output, PageTable, Rotation, Span,
};

use super::shape::Vision;

/// For each of [`Vision::levels`], a row for each of an image's tokens.
pub type Features = Vec<Vec<f32>>;

/// What one family's tower does in its own way.
pub(super) trait Layers<B: FullBackend> {
    /// A row for each patch of a grid of so many rows and columns.
    fn position_embeddings(&self, patches: &[Coordinates], grid: [u32; 2]) -> Vec<f32>;

    /// Begins with the pixels and the position embeddings in place.
    fn run(&mut self, backend: &mut B, shared: &mut Shared<B>, batch: &Batch) -> Result<Features, Halt>;
}

/// What they all work in.
pub(super) struct Shared<B: FullBackend> {
    pub vision: Vision,
    pub rotation: Rotation<B::Vector>,
    pub pixels: B::Tensor,
    pub residual: B::Tensor,
    /// A block's result, or a copy of its input.
    pub spare: B::Tensor,
    pub normed: B::Tensor,
    pub qkv: B::Tensor,
    pub attended: B::Tensor,
    pub activated: B::Tensor,
}

pub(super) struct Attention<B: FullBackend> {
    pub qkv: B::Matrix,
    pub layer: AttentionLayer<B::Vector>,
    pub output: B::Matrix,
}

impl<B: FullBackend> Shared<B> {
    pub fn prepare(&self, backend: &B, step: &B::Step) -> B::Prepared {
        backend.prepare(step, &self.rotation)
    }

    /// From `normed` to `attended`.
    pub fn attend(&mut self, backend: &B, attention: &Attention<B>, prepared: &B::Prepared) {
        backend.linear(&self.normed, &attention.qkv, Output::Store(0), &mut self.qkv);
        backend.rotate_and_cache(&mut self.qkv, &attention.layer, prepared);
        backend.attend(&self.qkv, &attention.layer, prepared, &mut self.attended);
    }
}

/// A model that is only some operations.
struct Operations<F>(F);

impl<B: FullBackend, F: FnMut(&B, &B::Step)> Model<B> for Operations<F> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        (self.0)(backend, step);
        Ok(())
    }

    fn logits(&mut self, _: &B, _: Range<usize>) -> Result<&B::Tensor, Aborted> {
        unreachable!("nothing is sampled")
    }
}

/// Makes a step of them, and waits for it.
pub(super) fn run<B: FullBackend>(
    backend: &mut B,
    batch: &Batch,
    operations: impl FnMut(&B, &B::Step),
) -> Result<(), Halt> {
    backend.run(&mut Operations(operations), batch.clone(), &[]).map(drop)
}

/// For operations that look at no other row.
pub(super) fn run_on_rows<B: FullBackend>(backend: &mut B, mut operations: impl FnMut(&B)) -> Result<(), Halt> {
    let batch = Batch { tokens: vec![0], spans: vec![Span::new(0..1, &PageTable::new([], [0]))], ..Batch::default() };
    run(backend, &batch, |backend, _| operations(backend))
}
