//! Normalises heads, and turns the pairs at their ends.

use bulkhead_ops::{HeadNorm, Pairing, Rotation};

use crate::norm::inverse_rms;
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::Vector;

/// Each pair's cosine and sine at one position.
pub(super) struct Turn(Vec<(f32, f32)>);

impl Turn {
    pub const NONE: Self = Self(Vec::new());

    /// The angles are rounded as those of plain attention are.
    pub fn new(Rotation { frequencies, magnitude, .. }: &Rotation<Vec<f32>>, position: usize) -> Self {
        let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
        Self(angles.map(|angle| (angle.cos() as f32 * magnitude, angle.sin() as f32 * magnitude)).collect())
    }

    pub fn back(mut self) -> Self {
        self.0.iter_mut().for_each(|(_, sin)| *sin = -*sin);
        self
    }

    pub fn move_pairs(&self, head: &mut [f32], pairing: Pairing) {
        if pairing != Pairing::default() {
            let given = head.to_vec();
            for (index, pair) in head.as_chunks_mut().0.iter_mut().enumerate() {
                *pair = pairing.sources(index, given.len(), self.0.len()).map(|source| given[source]);
            }
        }
    }

    #[inline(always)]
    pub fn apply(&self, head: &mut [f32]) {
        let kept = head.len() - 2 * self.0.len();
        for ([a, b], (cos, sin)) in head[kept..].as_chunks_mut().0.iter_mut().zip(&self.0) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

pub(super) struct Heads<'a> {
    pub heads: &'a mut [Vector],
    pub size: usize,
    pub norm: &'a HeadNorm<'a, Vec<f32>>,
    pub turn: &'a Turn,
}

impl Kernel for Heads<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for head in self.heads.chunks_exact_mut(self.size / LANES) {
            if let HeadNorm::Plain { epsilon } | HeadNorm::Weighted { epsilon, .. } = *self.norm {
                let scale = inverse_rms(simd, head, epsilon);
                for x in &mut *head {
                    *x = simd.store(simd.mul(simd.load(x), scale));
                }
            }
            if let HeadNorm::Weighted { weights, .. } = *self.norm {
                head.as_flattened_mut().iter_mut().zip(weights).for_each(|(x, weight)| *x *= weight);
            }
            self.turn.apply(head.as_flattened_mut());
        }
    }
}
