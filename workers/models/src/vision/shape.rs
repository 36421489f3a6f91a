//! A vision tower's sizes, and what follows from them.

use anyhow::ensure;
use bulkhead_ops::{
    Axes, COLUMN_UNIT, CacheShape, CacheSpec, HeadNorms, Heads, Mask, Precision, Rotation, SLAB_INPUTS,
};

use super::processor::{ImageProcessor, MAX_TOKENS};
use crate::architecture::{Kind, Spec};

#[derive(Clone, Debug)]
pub struct Vision {
    pub processor: ImageProcessor,
    pub(super) family: Family,
    pub(super) layers: usize,
    pub(crate) hidden: usize,
    pub(super) intermediate: usize,
    pub(super) heads: usize,
    pub(super) head_size: usize,
    pub(super) rope_theta: f64,
    pub(super) epsilon: f32,
    /// The rows of each table of positions.
    pub(super) positions: usize,
    /// The language model's width.
    pub output: usize,
    pub(crate) tensors: Vec<Spec>,
}

#[derive(Clone, Debug)]
pub(super) enum Family {
    Qwen {
        /// An image stands for this many frames of a video.
        frames: usize,
        /// What these layers make is added after the language model's first layers.
        deepstack: Vec<usize>,
    },
    Gemma {
        standardises: bool,
    },
}

/// To the size that every back end's kernels take.
pub(super) fn padded(size: usize) -> usize {
    size.next_multiple_of(SLAB_INPUTS)
}

impl Vision {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let Self { hidden, head_size, processor: ImageProcessor { most_tokens, .. }, .. } = *self;
        ensure!(hidden.is_multiple_of(COLUMN_UNIT), "its vision tower's width is not a multiple of {COLUMN_UNIT}");
        ensure!(
            head_size.is_multiple_of(4) && (4..=2 * Axes::MAX_PAIRS).contains(&head_size),
            "its vision tower's heads of {head_size} are not supported"
        );
        ensure!((1..=MAX_TOKENS).contains(&most_tokens), "its images must have from 1 to {MAX_TOKENS} tokens");
        let is_known =
            matches!(self.family, Family::Qwen { .. }) || most_tokens * self.processor.merge <= self.positions;
        ensure!(is_known, "its vision tower has too few positions for images of {most_tokens} tokens");
        Ok(())
    }

    /// An image's features come once for the embedding, and once for each layer that adds more.
    pub fn levels(&self) -> usize {
        if let Family::Qwen { deepstack, .. } = &self.family { 1 + deepstack.len() } else { 1 }
    }

    /// Whether an image's tokens have coordinates of their own in the language model.
    pub fn has_coordinates(&self) -> bool {
        matches!(self.family, Family::Qwen { .. })
    }

    pub(super) fn patches_per_token(&self) -> usize {
        self.processor.merge.pow(2)
    }

    pub(super) fn patch_values(&self) -> usize {
        3 * self.processor.patch.pow(2)
    }

    pub fn most_patches(&self) -> usize {
        self.processor.most_tokens * self.patches_per_token()
    }

    pub fn attention_heads(&self) -> Heads {
        let norms = if self.has_coordinates() { HeadNorms::None } else { HeadNorms::EachHead { values_too: true } };
        Heads { mask: Mask::Bidirectional, norms, ..Heads::plain(0..self.heads, 1, padded(self.head_size)) }
    }

    /// Every layer uses the same one.
    pub(super) fn cache(&self, precision: Precision) -> CacheSpec {
        CacheSpec::attention(1, &self.attention_heads(), precision)
    }

    /// The pool that its back end needs, and the pages in it.
    pub fn pool(&self, precision: Precision) -> (CacheShape, usize) {
        let shape = self.cache(precision).map().shape;
        (shape, self.most_patches().div_ceil(shape.page_tokens))
    }

    /// Half of a head's pairs turn with one coordinate, and half with the other.
    pub(super) fn rotation(&self) -> Rotation {
        let each = self.head_size / 4;
        let frequency = |pair: usize| self.rope_theta.powf(-((pair % each) as f64) / each as f64) as f32;
        let [first, second] = [0, each].map(|start| (u64::MAX >> (Axes::MAX_PAIRS - each)) << start);
        let axes = if self.has_coordinates() {
            Axes { down: first, across: second }
        } else {
            Axes { across: first, down: second }
        };
        Rotation { frequencies: (0..2 * each).map(frequency).collect(), magnitude: 1.0, axes }
    }

    /// The products for each token of an image, and for each pair of its tokens.
    pub(crate) fn products(&self) -> [f64; 2] {
        let matrices = self.tensors.iter().filter(|spec| matches!(spec.kind, Kind::Matrix { .. }));
        let patches = self.patches_per_token() as f64;
        let for_pair = 2 * self.layers * self.heads * padded(self.head_size);
        [patches * matrices.map(|spec| spec.values() as f64).sum::<f64>(), patches * patches * for_pair as f64]
    }

    /// Each rank has all of them, in bf16.
    pub(crate) fn weight_bytes(&self) -> u64 {
        let padding = 4 * self.layers * self.hidden * self.heads * (padded(self.head_size) - self.head_size);
        2 * (self.tensors.iter().map(Spec::values).sum::<u64>() + padding as u64)
    }

    /// What the largest image takes, where an operand has values of this size.
    pub fn workspace_bytes(&self, operand_bytes: usize) -> u64 {
        let attended = self.heads * padded(self.head_size);
        let intermediate = padded(self.intermediate);
        let exact = 2 * self.hidden + 3 * attended + if self.has_coordinates() { intermediate } else { 0 };
        let operands = padded(self.patch_values()) + self.hidden + attended + intermediate;
        (self.most_patches() * (4 * exact + operand_bytes * operands + 4 * attended)) as u64
    }
}
