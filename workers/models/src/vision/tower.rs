//! Runs a vision tower, on a back end of its own.
//!
//! Every rank has the whole tower, and takes one whole image at a time. So an image's features depend on nothing else.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bulkhead_ops::{Batch, FullBackend, Halt, PageTable, Span, Use};

use super::layers::{Features, Layers, Shared};
use super::resize::Pixels;
use super::shape::{Family, Vision, padded};
use super::{gemma, qwen};
use crate::architecture::CachePrecision;
use crate::checkpoint::Checkpoint;
use crate::weights::Loader;
use crate::workspace::Workspace;

pub trait ImageEncoder {
    fn vision(&self) -> &Vision;

    /// The image has a size that the processor chose.
    fn encode(&mut self, image: Pixels) -> Result<Features, Halt>;
}

pub struct Tower<B: FullBackend> {
    layers: Box<dyn Layers<B>>,
    shared: Shared<B>,
    backend: B,
}

impl<B: FullBackend> Tower<B> {
    /// It takes one small image, so that no kernel is left to be compiled.
    pub(crate) fn load(
        vision: &Vision,
        (checkpoint, precision): (&Checkpoint, CachePrecision),
        backend: B,
        progress: Arc<AtomicU64>,
    ) -> io::Result<Self> {
        let loader = &Loader {
            backend: &backend,
            checkpoint,
            progress,
            is_int8: false,
            has_fp8_activations: false,
            workspace: Workspace::new(&backend),
        };
        let heads = vision.attention_heads();
        let cache = vision.cache(precision.values).map().layers[0][0];
        let layers: Box<dyn Layers<B>> = match &vision.family {
            Family::Qwen { frames, deepstack } => {
                Box::new(qwen::Loaded::load(vision, (*frames, deepstack), cache, loader)?)
            }
            Family::Gemma { standardises } => Box::new(gemma::Loaded::load(vision, *standardises, cache, loader)?),
        };
        let tensor = |columns, usage| backend.tensor(1, columns, usage);
        let shared = Shared {
            vision: vision.clone(),
            rotation: loader.rotation(&vision.rotation())?,
            pixels: tensor(padded(vision.patch_values()), Use::Operand)?,
            residual: tensor(vision.hidden, Use::Exact)?,
            spare: tensor(vision.hidden, Use::Exact)?,
            normed: tensor(vision.hidden, Use::Operand)?,
            qkv: tensor(heads.columns().width, Use::Exact)?,
            attended: tensor(vision.heads * heads.size, Use::Operand)?,
            activated: tensor(padded(vision.intermediate), Use::Operand)?,
        };
        let mut tower = Self { layers, shared, backend };
        let side = vision.processor.unit();
        tower.encode(Pixels { size: [side as u32; 2], rgb: &vec![0; 3 * side * side] })?;
        Ok(tower)
    }
}

impl<B: FullBackend> ImageEncoder for Tower<B> {
    fn vision(&self) -> &Vision {
        &self.shared.vision
    }

    fn encode(&mut self, image: Pixels) -> Result<Features, Halt> {
        let Self { layers, shared, backend } = self;
        let Vision { processor, .. } = &shared.vision;
        let patches = Vec::from_iter(processor.patches(image.size));
        let padding = padded(shared.vision.patch_values()) - shared.vision.patch_values();
        let values =
            patches.iter().flat_map(|patch| processor.values(image, *patch).chain(std::iter::repeat_n(0.0, padding)));
        backend.fill(&Vec::from_iter(values), &mut shared.pixels)?;
        let [columns, rows] = image.size.map(|side| side / processor.patch as u32);
        backend.fill(&layers.position_embeddings(&patches, [rows, columns]), &mut shared.residual)?;
        let pages = 0..patches.len().div_ceil(bulkhead_ops::SUBPAGE_TOKENS) as u32;
        let batch = Batch {
            tokens: vec![0; patches.len()],
            spans: vec![Span::new(0..patches.len(), &PageTable::new([], pages))],
            coordinates: patches,
            ..Batch::default()
        };
        layers.run(backend, shared, &batch)
    }
}
