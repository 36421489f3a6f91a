//! Recurrent layers: a convolution over the last few tokens, a scan through each head's state, and a gated norm.

mod convolution;
mod scan;

use bulkhead_ops::{Batch, Recurrence, RecurrentLayers, RecurrentScratch, Ring, Rule, Span};

use crate::norm::{inverse_rms, scale_in_place};
use crate::simd::math::silu;
use crate::simd::{Kernel, LANES, Simd};
use crate::tensor::{Form, Tensor, Vector};
use crate::{Cpu, KvPages};

type Layer = Recurrence<Vec<f32>>;

/// One group of one span.
#[derive(Clone, Copy)]
struct Sequence<'a> {
    layer: &'a Layer,
    pages: &'a KvPages,
    projected: &'a Tensor,
    span: &'a Span,
    first_row: usize,
    /// Counted from this rank's first.
    group: usize,
}

impl Sequence<'_> {
    fn row_of(&self, position: usize) -> usize {
        self.first_row + position - self.span.positions.start
    }

    /// One of the group's rows of a ring. Its bounds are checked.
    fn state(&self, ring: Ring, row: usize) -> *mut [Vector] {
        let together = self.layer.heads.groups_per_cache_head;
        let row = self.group % together * (ring.rows / together) + row;
        let (page, start) = ring.locate(row, self.pages.shape().head_bytes);
        let start =
            self.pages.bytes(self.span.table.state()[page], self.group / together, start..start + ring.row_bytes());
        std::ptr::slice_from_raw_parts_mut(start.cast(), ring.size / LANES)
    }
}

impl RecurrentLayers for Cpu {
    fn recur(
        &self,
        projected: &Tensor,
        layer: &Layer,
        batch: &Batch,
        scratch: RecurrentScratch<Tensor>,
        out: &mut Tensor,
    ) {
        let RecurrentScratch { convolved, scanned } = scratch;
        let path = self.path;
        let mut sequences = Vec::new();
        let mut first_row = 0;
        for span in &batch.spans {
            let sequence = |group| Sequence { layer, pages: &self.pages, projected, span, first_row, group };
            sequences.extend((0..layer.heads.groups.len()).map(sequence));
            first_row += span.positions.len();
        }

        convolved.set_rows(projected.rows());
        let all = convolved.split();
        self.pool.run(sequences.len(), &|task| path.run(convolution::Task { sequence: sequences[task], out: all }));

        scanned.set_rows(projected.rows());
        let all = scanned.split();
        let heads = layer.heads.heads_per_group;
        self.pool.run(sequences.len() * heads, &|task| {
            path.run(scan::Task { sequence: sequences[task / heads], head: task % heads, convolved, out: all });
        });

        out.form = Form::F32;
        out.fill_rows(&self.pool, projected.rows(), |row, out| {
            let first = layer.heads.groups.start * layer.heads.group_values() / LANES;
            let out = &mut out[first..][..scanned.width()];
            out.copy_from_slice(scanned.row_vectors(row));
            path.run(GatedNorm {
                layer,
                gates: &projected.row_vectors(row)[layer.columns.gates / LANES + first..],
                out,
            });
        });
    }
}

struct GatedNorm<'a> {
    layer: &'a Layer,
    gates: &'a [Vector],
    out: &'a mut [Vector],
}

impl Kernel for GatedNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, gates, out } = self;
        let is_delta = matches!(layer.rule, Rule::Delta { .. });
        if !is_delta {
            gate(simd, out, gates);
        }
        let width = if is_delta { layer.heads.value_size } else { layer.heads.group_values() } / LANES;
        for (together, weights) in out.chunks_exact_mut(width).zip(layer.norm_weights.as_chunks().0.chunks_exact(width))
        {
            scale_in_place(simd, together, inverse_rms(simd, together, layer.epsilon), Some(weights));
        }
        if is_delta {
            gate(simd, out, gates);
        }
    }
}

#[inline(always)]
fn gate<S: Simd>(simd: S, x: &mut [Vector], gates: &[Vector]) {
    for (x, gate) in x.iter_mut().zip(gates) {
        *x = simd.store(simd.mul(simd.load(x), silu(simd, simd.load(gate))));
    }
}
