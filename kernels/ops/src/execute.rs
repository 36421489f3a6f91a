//! How a device runs a model, a step at a time.

use std::cell::Ref;
use std::ops::Range;

use crate::{Aborted, AdaptedRows, Backend, Batch, Collective, Halt, HeadInput, SampleSpec, Sampled};

/// All that a model may know of a step. The rest reaches only the operations, so a device can record a forward pass
/// once and replay it for other tokens.
pub trait Step {
    /// Whether this rank does, or another may that needs its experts.
    fn wants_logits(&self) -> bool;

    /// With any padding.
    fn rows(&self) -> usize;
}

impl Step for Batch {
    fn wants_logits(&self) -> bool {
        !self.wanted.is_empty() || self.joint.is_some()
    }

    fn rows(&self) -> usize {
        self.tokens.len()
    }
}

/// One rank's share of a model, on a back end.
pub trait Model<B: Backend> {
    /// Computes a step and writes its KV. Only the wanted rows are carried to the end.
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted>;

    /// For some of the last forward pass's wanted rows, and at most [`Backend::SAMPLE_ROWS`]: see
    /// [`Backend::gather_logits`]. A model that is pooled gives their final states instead.
    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted>;

    /// For a model that a head drafts for: one for each row of the last forward pass.
    fn hidden_states(&self) -> Option<Ref<'_, B::Tensor>> {
        None
    }

    /// For a stage of a pipeline. Before a forward pass they are filled with the last stage's, and afterwards they hold
    /// the next stage's.
    fn stage_tensors(&mut self) -> Vec<&mut B::Tensor> {
        Vec::new()
    }

    /// For the next forward pass alone. Each adapter is named by its file, which is read when it is first used.
    fn use_adapters(&mut self, _: &B, _: Vec<AdaptedRows>) -> std::io::Result<()> {
        Err(std::io::Error::other("this model takes no adapters"))
    }

    /// For a head that drafts, before each forward pass.
    fn follow(&mut self, _: &B, _: HeadInput<B::Tensor>) {}
}

/// Each step takes `forward`, `sample` and `collect`, in that order. The next step's `forward` may come before this
/// one's `collect`, so a device that works in the background is never without work.
pub trait Executor: Backend + Sized {
    /// Begins an epoch with a new communicator, and drops any step that is under way. A rank that is not alone in its
    /// group must do so before its first step. It may return a warning for the log.
    fn join(&mut self, model: &mut dyn Model<Self>, collective: Box<dyn Collective>) -> Result<Option<String>, Halt>;

    /// The largest step that `forward` queues at once while an earlier one is under way, if it queues any.
    fn most_queued_rows(&self) -> Option<usize>;

    fn forward(&mut self, model: &mut dyn Model<Self>, batch: Batch) -> Result<(), Halt>;

    /// There is a sample for each wanted row.
    fn sample(&mut self, model: &mut dyn Model<Self>, samples: &[SampleSpec]) -> Result<(), Halt>;

    /// Waits until the step's tokens are picked and its pages written. It is `None` if `is_interrupted` comes true
    /// first, and can then be called again.
    fn collect(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<Option<Vec<Sampled>>, Halt>;

    /// Brings [`Model::logits`] to the host, for a model that is pooled. No step may be under way.
    fn read_states(&mut self, model: &mut dyn Model<Self>, rows: Range<usize>) -> Result<Vec<f32>, Halt>;

    /// Queues [`Model::follow`].
    fn follow(&mut self, model: &mut dyn Model<Self>, input: HeadInput<Self::Tensor>) -> Result<(), Halt>;

    /// One whole step, with nothing beside it.
    fn run(&mut self, model: &mut dyn Model<Self>, batch: Batch, samples: &[SampleSpec]) -> Result<Vec<Sampled>, Halt> {
        self.forward(model, batch)?;
        self.sample(model, samples)?;
        Ok(self.collect(&mut || false)?.expect("nothing interrupts it"))
    }
}

/// Moves whole tensors from the host, between steps.
pub trait Fill: Backend {
    /// Gives `out` these rows, before any operation of the step runs.
    fn fill(&self, values: &[f32], out: &mut Self::Tensor) -> Result<(), Halt>;
}

/// And to the host.
pub trait Inspect: Backend {
    /// The first rows, once their step has been collected.
    fn values(&self, tensor: &Self::Tensor, rows: usize) -> Result<Vec<f32>, Halt>;
}
