//! Convolves one group's query, key and values over the last few tokens.

use bulkhead_ops::{Rule, UNIT_EPSILON};

use super::Sequence;
use crate::norm::{scale_in_place, sum_of_squares};
use crate::simd::math::silu;
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::{Split, Vector};

pub struct Task<'a> {
    pub sequence: Sequence<'a>,
    pub out: Split<'a>,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { sequence, out } = self;
        let layer = sequence.layer;
        let heads = &layer.heads;
        let width = heads.group_channels() / LANES;
        let key_width = heads.key_size / LANES;
        let weights = &layer.convolution.as_chunks().0[sequence.group * (heads.taps + 1) * width..];
        for position in sequence.span.positions.clone() {
            let own = sequence.group * width..(sequence.group + 1) * width;
            // SAFETY: each group of each row belongs to one task.
            let out = unsafe { out.part(sequence.row_of(position), own) };
            out.copy_from_slice(&weights[heads.taps * width..][..width]);
            for earlier in (position + 1).saturating_sub(heads.taps)..=position {
                let mut at = 0;
                let weights = &weights[(earlier + heads.taps - 1 - position) * width..];
                for part in sequence.channels(earlier) {
                    for ((out, x), weight) in out[at..].iter_mut().zip(part).zip(&weights[at..]) {
                        *out = simd.store(simd.mul_add(simd.load(x), simd.load(weight), simd.load(out)));
                    }
                    at += part.len();
                }
            }
            for out in &mut *out {
                *out = simd.store(silu(simd, simd.load(out)));
            }
            if let Rule::Delta { .. } = layer.rule {
                for (x, length) in out.chunks_exact_mut(key_width).zip([(heads.key_size as f32).sqrt().recip(), 1.0]) {
                    let scale = length / (sum_of_squares(simd, x) + UNIT_EPSILON).sqrt();
                    scale_in_place(simd, x, simd.splat(scale), None);
                }
            }
        }
        for position in sequence.span.kept().rev().take(heads.taps - 1) {
            // SAFETY: each group of each sequence belongs to one task, which has read all that it needs of these.
            let mut kept = unsafe { &mut *sequence.recent(position) };
            for part in sequence.channels(position) {
                kept.split_off_mut(..part.len()).expect("a row has all the channels").copy_from_slice(part);
            }
        }
    }
}

impl Sequence<'_> {
    fn recent(&self, position: usize) -> *mut [Vector] {
        self.state(self.layer.recent, position % (self.layer.heads.taps - 1))
    }

    /// Those of a token of this step, or of one of the last before it, in up to three parts.
    #[inline(always)]
    fn channels(&self, position: usize) -> [&[Vector]; 3] {
        if position < self.span.positions.start {
            // SAFETY: only this task writes it, and not while it uses the result.
            return [unsafe { &*self.recent(position) }, &[], &[]];
        }
        let (heads, columns) = (&self.layer.heads, self.layer.columns);
        let row = self.projected.row_vectors(self.row_of(position));
        let group = heads.groups.start + self.group;
        [(columns.queries, heads.key_size), (columns.keys, heads.key_size), (columns.values, heads.group_values())]
            .map(|(first, size)| &row[(first + group * size) / LANES..][..size / LANES])
    }
}
