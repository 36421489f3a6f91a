//! Takes one head's state through a span's tokens.
//!
//! The state lies in strips of 16 values, with a vector for each dimension of the key. No strip depends on another, so
//! each goes through all the tokens while it is in the first-level cache.

use bulkhead_ops::Rule;

use super::Sequence;
use crate::simd::math::{scalar_sigmoid, scalar_softplus};
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::{Split, Tensor, Vector};

/// A sum over the key is made in this many parts, so that its additions overlap.
const PARTS: usize = 4;

pub struct Task<'a> {
    pub sequence: Sequence<'a>,
    /// Counted from its group's first.
    pub head: usize,
    pub convolved: &'a Tensor,
    pub out: Split<'a>,
}

/// What one token does to the state.
struct Update {
    decay: f32,
    /// Of what is written.
    strength: f32,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { sequence, head, convolved, out } = self;
        let layer = sequence.layer;
        let heads = &layer.heads;
        let own_head = sequence.group * heads.heads_per_group + head;
        let rows = sequence.first_row..sequence.first_row + sequence.span.positions.len();
        let updates = Vec::from_iter(rows.clone().map(|row| self.update(row, own_head)));
        // SAFETY: each head of each sequence belongs to one task.
        let state = unsafe { &mut *sequence.state(layer.states, head) };
        if sequence.span.positions.start == 0 {
            state.fill([0.0; LANES]);
        }
        let first_draft_row = rows.end - sequence.span.draft_tokens;
        let mut copy = Vec::new();
        for (strip, kept) in state.chunks_exact_mut(heads.key_size).enumerate() {
            for (row, &Update { decay, strength }) in rows.clone().zip(&updates) {
                if row == first_draft_row {
                    kept.clone_into(&mut copy);
                }
                let state = if row < first_draft_row { &mut *kept } else { &mut *copy };
                let channels = &convolved.row_vectors(row)[sequence.group * heads.group_channels() / LANES..];
                let (query, key) = channels.as_flattened()[..2 * heads.key_size].split_at(heads.key_size);
                let value = simd.load(&channels[(2 * heads.key_size + head * heads.value_size) / LANES + strip]);
                let (written, skipped) = match &layer.rule {
                    Rule::Delta { .. } => (simd.mul_add(recall(simd, state, key), simd.splat(-decay), value), 0.0),
                    Rule::StateSpace { skips, .. } => (value, skips[own_head]),
                };
                let read = write_and_read(simd, state, decay, (key, simd.mul(written, simd.splat(strength))), query);
                let column = own_head * heads.value_size / LANES + strip;
                // SAFETY: each head of each row belongs to one task.
                unsafe {
                    out.part(row, column..column + 1)[0] = simd.store(simd.mul_add(value, simd.splat(skipped), read))
                };
            }
        }
    }
}

impl Task<'_> {
    fn update(&self, row: usize, own_head: usize) -> Update {
        let layer = self.sequence.layer;
        let row = self.sequence.projected.row(row);
        let head = layer.heads.groups.start * layer.heads.heads_per_group + own_head;
        let step = scalar_softplus(row[layer.columns.steps + head] + layer.step_biases[own_head]) as f32;
        let (step, strength) = match layer.rule {
            Rule::Delta { strengths } => (step, scalar_sigmoid(row[strengths + head])),
            Rule::StateSpace { step_limits: [least, most], .. } => (step.clamp(least, most), step.clamp(least, most)),
        };
        // A subnormal factor would make every multiplication by it slow.
        let decay = f64::from(layer.rates[own_head] * step).exp() as f32;
        Update { decay: if decay < 1e-20 { 0.0 } else { decay }, strength }
    }
}

#[inline(always)]
fn recall<S: Simd>(simd: S, state: &[Vector], key: &[f32]) -> S::Floats {
    let mut sums = [simd.splat(0.0); PARTS];
    for (state, key) in state.as_chunks::<PARTS>().0.iter().zip(key.as_chunks::<PARTS>().0) {
        for part in 0..PARTS {
            sums[part] = simd.mul_add(simd.load(&state[part]), simd.splat(key[part]), sums[part]);
        }
    }
    total(simd, sums)
}

#[inline(always)]
fn write_and_read<S: Simd>(
    simd: S,
    state: &mut [Vector],
    decay: f32,
    (key, written): (&[f32], S::Floats),
    query: &[f32],
) -> S::Floats {
    let mut sums = [simd.splat(0.0); PARTS];
    let inputs = key.as_chunks::<PARTS>().0.iter().zip(query.as_chunks::<PARTS>().0);
    for (state, (key, query)) in state.as_chunks_mut::<PARTS>().0.iter_mut().zip(inputs) {
        for part in 0..PARTS {
            let kept = simd.mul(simd.load(&state[part]), simd.splat(decay));
            let next = simd.mul_add(written, simd.splat(key[part]), kept);
            state[part] = simd.store(next);
            sums[part] = simd.mul_add(next, simd.splat(query[part]), sums[part]);
        }
    }
    total(simd, sums)
}

#[inline(always)]
fn total<S: Simd>(simd: S, [a, b, c, d]: [S::Floats; PARTS]) -> S::Floats {
    simd.add(simd.add(a, b), simd.add(c, d))
}
